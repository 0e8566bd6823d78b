import pytest

from asyncflow.jit.target import targeting
from tests.jit.native import runnable_targets


@pytest.fixture(params=runnable_targets())
def target(request):
    """Runs the test once for each vector width and tile shape that this machine can execute."""
    chosen = runnable_targets()[request.param]
    with targeting(chosen):
        yield chosen
