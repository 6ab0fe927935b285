"""Cases: one call of an operator as files, to run, to compare with a dump and to pass on."""

from quantemu.cases.case import Case, Tolerance
from quantemu.cases.case_file import case_files, save_case
from quantemu.cases.errors import CaseError
from quantemu.cases.loading import load_case, read_dump, read_tensor
from quantemu.cases.tensors import CaseTensor

__all__ = [
    "Case",
    "CaseError",
    "CaseTensor",
    "Tolerance",
    "case_files",
    "load_case",
    "read_dump",
    "read_tensor",
    "save_case",
]
