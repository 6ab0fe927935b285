"""What a model loses on a chip: swap its linear layers for emulated ones, and measure."""

from quantemu.study.checkpoints import load_checkpoint
from quantemu.study.errors import StudyError
from quantemu.study.files import load_report, save_report
from quantemu.study.records import Estimate, Layer, Report, Row
from quantemu.study.runner import run_study
from quantemu.study.schemes import SCHEMES
from quantemu.study.summary import difference, worst_first
from quantemu.study.swap import Swap, swap_layers
from quantemu.study.tables import markdown

__all__ = [
    "SCHEMES",
    "Estimate",
    "Layer",
    "Report",
    "Row",
    "StudyError",
    "Swap",
    "difference",
    "load_checkpoint",
    "load_report",
    "markdown",
    "run_study",
    "save_report",
    "swap_layers",
    "worst_first",
]
