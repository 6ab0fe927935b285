"""The options and the summary of a run."""

import time
from importlib.metadata import version
from pathlib import Path

import cpuinfo
import pytest
import threadpoolctl
from rich.console import Console

import quantemu

from . import report
from .rows import MEASUREMENTS, ROWS
from .workloads import THREADS

TIMINGS, PEAKS, MEMORY, SUMMARY, BASELINE, START = (pytest.StashKey() for _ in range(6))
PASSES = 3
SECONDS_FOR_PASSES = 360  # on a slow CPU the later passes stop here, unless --passes asks for them


def pytest_addoption(parser):
    group = parser.getgroup("ratios")
    group.addoption("--save-baseline", type=Path, metavar="FILE", help="save this run's ratios")
    group.addoption("--baseline", type=Path, metavar="FILE", help="fail if a ratio has fallen below the saved one")
    group.addoption("--tolerance", type=float, default=0.15, help="the share by which it may fall (default 0.15)")
    group.addoption("--passes", type=int, help=f"how often to go through the measurements (default {PASSES})")
    group.addoption("--targets", action="store_true", help="also show rates, the project's targets and verdicts")


def pytest_generate_tests(metafunc):
    """A shared machine's speed drifts within seconds. Several passes give each side a chance at a quiet moment."""
    if "side" in metafunc.fixturenames:
        passes = 1 if metafunc.config.getoption("benchmark_disable") else metafunc.config.getoption("passes") or PASSES
        metafunc.parametrize(
            ("side", "label", "earlier_passes"),
            [
                pytest.param(
                    side,
                    label,
                    number,
                    id=f"{side.name}: {label}, pass {number + 1}",
                    marks=[pytest.mark.model] * side.needs_model,
                )
                for number in range(passes)
                for side, label in MEASUREMENTS
            ],
        )


def pytest_runtest_setup(item):
    config = item.config
    is_late = time.monotonic() - config.stash[START] > SECONDS_FOR_PASSES and not config.getoption("passes")
    if is_late and hasattr(item, "callspec") and item.callspec.params.get("earlier_passes"):
        pytest.skip("out of time for more passes")


def pytest_configure(config):
    config.stash[TIMINGS], config.stash[PEAKS], config.stash[SUMMARY] = [], {}, []
    config.stash[MEMORY], config.stash[START] = {}, time.monotonic()
    if path := config.getoption("baseline"):
        try:
            config.stash[BASELINE] = report.read_baseline(path)
        except (OSError, ValueError) as error:
            raise pytest.UsageError(f"--baseline {path}: {error}") from error


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Let `-k` pick a row of the table, with both of its sides."""
    for item in items:
        if hasattr(item, "callspec") and (side := item.callspec.params.get("side")):
            item.extra_keyword_matches.update(row.key for row in ROWS if side.name in (row.ours.name, row.peer.name))


@pytest.fixture
def timings(pytestconfig):
    """What the table is made from."""
    return pytestconfig.stash[TIMINGS]


@pytest.fixture
def peaks(pytestconfig):
    """The CPU's highest rate so far, for each kind of instruction."""
    return pytestconfig.stash[PEAKS]


@pytest.fixture
def memory(pytestconfig):
    """The bytes that each call needed beyond its inputs and outputs."""
    return pytestconfig.stash[MEMORY]


def _describe_machine(cpu, peaks):
    blas = [library for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"]
    kernels = ", ".join(f"{each['internal_api']} {each['version']} ({each.get('architecture')})" for each in blas)
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "torch", "torchao", "onnxruntime"))
    lines = [
        f"- CPU: {cpu.get('brand_raw', cpu['arch'])}; code path `{quantemu.get_isa()}`; {THREADS} threads",
        f"- Peers: {versions}; BLAS: {kernels}",
    ]
    if peaks:
        rates = ", ".join(f"{kind} {rate / 1e9:.0f} Gop/s" for kind, rate in peaks.items())
        lines.append(f"- Peak of the innermost instruction, on registers alone: {rates}")
    return lines


def pytest_sessionfinish(session):
    config = session.config
    found, lines = report.results(config.stash[TIMINGS]), config.stash[SUMMARY]
    machine = []
    if found:
        cpu, peaks = cpuinfo.get_cpu_info(), config.stash[PEAKS]
        machine = _describe_machine(cpu, peaks)
        has_amx = "amx_int8" in cpu.get("flags", ())
        lines[:0] = [*machine, *report.tables(found, peaks, has_amx, config.getoption("targets"))]
    if config.stash[MEMORY]:
        lines += report.memory_table(config.stash[MEMORY])
    faults = []
    if BASELINE in config.stash:
        faults = report.regressions(found, config.stash[BASELINE], config.getoption("tolerance"))
        lines += [f"Baseline: {line.removeprefix('- ')}" for line in config.stash[BASELINE].get("machine", ())]
    if path := config.getoption("save_baseline"):
        if found and not faults and session.exitstatus == pytest.ExitCode.OK:
            report.write_baseline(path, found, machine)
        else:
            faults.append(f"{path} was not written, because the run failed or timed no ratio")
    lines += [f"FAILED: {fault}" for fault in faults]
    if faults and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    console = Console(width=220, markup=False, highlight=False, color_system=None)
    with console.capture() as captured:
        console.print(*config.stash[SUMMARY], sep="\n")
    terminalreporter.write("".join(f"{line.strip()}\n" for line in captured.get().splitlines()))
