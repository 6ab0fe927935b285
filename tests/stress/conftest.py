import pytest
from support.public_calls import digests


@pytest.fixture(scope="session")
def usual_digests():
    """What every public call gives in an undisturbed process."""
    return digests()
