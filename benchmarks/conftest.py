"""The options and the summary of a run."""

from importlib.metadata import version
from pathlib import Path

import cpuinfo
import pytest
import threadpoolctl
from rich.console import Console

import quantemu

from . import report
from .measurements import MEASUREMENTS
from .targets import TARGETS, THREADS

TIMINGS, PEAKS, SUMMARY, BASELINE = (pytest.StashKey() for _ in range(4))


def pytest_addoption(parser):
    group = parser.getgroup("ratios")
    group.addoption("--save-baseline", type=Path, metavar="FILE", help="save this run's ratios")
    group.addoption("--baseline", type=Path, metavar="FILE", help="fail if a ratio has fallen below the saved one")
    group.addoption("--tolerance", type=float, default=0.15, help="the share by which it may fall (default 0.15)")
    group.addoption("--passes", type=int, default=3, help="how often to go through the measurements (default 3)")


def pytest_generate_tests(metafunc):
    """A shared machine's speed drifts within seconds. Several passes give each side a chance at a quiet moment."""
    if "measurement" in metafunc.fixturenames:
        passes = 1 if metafunc.config.getoption("benchmark_disable") else metafunc.config.getoption("passes")
        metafunc.parametrize(
            "measurement",
            [
                pytest.param(each, id=f"{each.name}: {each.label}, pass {number + 1}")
                for number in range(passes)
                for each in MEASUREMENTS
            ],
        )


def pytest_configure(config):
    config.stash[TIMINGS], config.stash[PEAKS], config.stash[SUMMARY] = [], {}, []
    if path := config.getoption("baseline"):
        try:
            config.stash[BASELINE] = report.read_baseline(path)
        except (OSError, ValueError) as error:
            raise pytest.UsageError(f"--baseline {path}: {error}") from error


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Let `-k` pick a row of the table, with both of its sides."""
    for item in items:
        if hasattr(item, "callspec") and (measurement := item.callspec.params.get("measurement")):
            item.extra_keyword_matches.update(row.key for row in TARGETS if measurement.name in (row.ours, row.peer))


@pytest.fixture
def timings(pytestconfig):
    """What the table is made from."""
    return pytestconfig.stash[TIMINGS]


@pytest.fixture
def peaks(pytestconfig):
    """The CPU's highest rate so far, for each kind of instruction."""
    return pytestconfig.stash[PEAKS]


@pytest.fixture
def summary(pytestconfig):
    """The lines printed at the end of the run."""
    return pytestconfig.stash[SUMMARY]


def _describe_machine(cpu, peaks):
    blas = [library for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"]
    kernels = ", ".join(f"{each['internal_api']} {each['version']} ({each.get('architecture')})" for each in blas)
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "torch", "torchao", "onnxruntime"))
    return [
        f"CPU: {cpu.get('brand_raw', cpu['arch'])}; path {quantemu.get_isa()}; {THREADS} threads",
        "Measured peak: " + ", ".join(f"{kind} {rate / 1e9:.0f} Gop/s" for kind, rate in peaks.items()),
        f"BLAS (kernel): {kernels}",
        f"Peers: {versions}",
    ]


def pytest_sessionfinish(session):
    config = session.config
    found, lines = report.results(config.stash[TIMINGS]), config.stash[SUMMARY]
    machine = []
    if found:
        cpu, peaks = cpuinfo.get_cpu_info(), config.stash[PEAKS]
        machine = _describe_machine(cpu, peaks)
        lines[:0] = [report.ratio_table(found, peaks, "amx_int8" in cpu.get("flags", ())), *machine]
    faults = []
    if BASELINE in config.stash:
        faults = report.regressions(found, config.stash[BASELINE], config.getoption("tolerance"))
        lines += [f"Baseline's {line}" for line in config.stash[BASELINE].get("machine", ())]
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
    terminalreporter.write(captured.get())
