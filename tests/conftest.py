import os
import zlib
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import settings


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run one in N of each test's parameter sets")


def pytest_configure(config):
    examples = max(100 // config.getoption("one_in"), 10)
    settings.register_profile("quantemu", max_examples=examples, derandomize=True, deadline=None, database=None)
    settings.register_profile(
        "thorough", max_examples=5000, derandomize=False, deadline=None, database=None, print_blob=True
    )
    settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quantemu"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    families = defaultdict(list)
    for item in items:
        families[item.nodeid.partition("[")[0]].append(item)
    dropped = set()
    for family in families.values():
        # A stride would fall in step with the parameter lists, and never meet some of their values.
        family.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        dropped.update(family[-(-len(family) // config.getoption("one_in")) :])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name, so that each test has its own data and the same on every run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
