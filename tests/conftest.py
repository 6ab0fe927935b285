import zlib

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("quantemu", derandomize=True, deadline=None, database=None)
settings.load_profile("quantemu")


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name, so that each test has its own data and the same on every run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
