import pytest

from asyncflow.backends.cpu.processor import targeting
from tests.backends.cpu.native import runnable_targets


@pytest.fixture(params=runnable_targets())
def target(request):
    """Runs the test once for each vector width and tile shape that this machine can execute."""
    chosen = runnable_targets()[request.param]
    with targeting(chosen):
        yield chosen
