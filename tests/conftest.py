import os
import random
import zlib
from collections import Counter, defaultdict
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import settings

# The markers whose tests run only on request, and how to ask.
ON_REQUEST = {
    "slow": "exhaustive, huge or long: add --slow",
    "model": "in need of a model from the hub: run them with -m model",
}
# Optional packages: the tests that skip without each, and the extra that has it.
OPTIONAL = {
    "torch": ("the torch_npu stand-in and .pt files", "torch"),
    "transformers": ("the studies", "study"),
    "distributed": ("studies on Dask", "dask"),
    "en_dtypes": ("the cross-checks of HiFloat8 and E1M2", "dev"),
}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the exhaustive, huge and long tests")
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run one in N of each test's parameter sets")
    parser.addoption("--sample", default="", metavar="SEED", help="any text; it chooses the sets that --one-in runs")


def pytest_configure(config):
    examples = max(100 // config.getoption("one_in"), 10)
    settings.register_profile("quantemu", max_examples=examples, derandomize=True, deadline=None, database=None)
    settings.register_profile(
        "thorough", max_examples=5000, derandomize=False, deadline=None, database=None, print_blob=True
    )
    settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quantemu"))


def skip_unless_requested(config, items):
    for marker, reason in ON_REQUEST.items():
        if not (marker in config.getoption("markexpr") or config.getoption(marker, False)):
            for item in items:
                if item.get_closest_marker(marker):
                    item.add_marker(pytest.mark.skip(reason))


def keep_a_sample(config, items):
    families = defaultdict(list)
    for item in items:
        families[item.nodeid.partition("[")[0]].append(item)
    dropped = set()
    for name, family in families.items():
        # A stride would fall in step with the parameter lists, and never meet some of their values.
        random.Random(name + config.getoption("sample")).shuffle(family)
        dropped.update(family[-(-len(family) // config.getoption("one_in")) :])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    skip_unless_requested(config, items)
    keep_a_sample(config, items)


def pytest_terminal_summary(terminalreporter, config):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    lines = [f"{count} test(s), {why}" for why in ON_REQUEST.values() if (count := reasons[f"Skipped: {why}"])]
    for package, (tests, extra) in OPTIONAL.items():
        if not find_spec(package):
            lines.append(f"{tests}, which need {package}: run `tools/setup {extra}` once")
    if (one_in := config.getoption("one_in")) > 1:
        lines.append(f"all but one in {one_in} parameter sets, chosen by --sample={config.getoption('sample')!r}")
    for line in lines:
        terminalreporter.write_line(f"Left out: {line}")


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name, so that each test has its own data and the same on every run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
