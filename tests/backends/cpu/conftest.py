import pytest

from asyncflow.backends.cpu.processor import compiling_for
from tests.backends.cpu.native import runnable_processors


@pytest.fixture(params=runnable_processors())
def target(request):
    """Runs the test once for each vector width and tile shape that this machine can execute."""
    chosen = runnable_processors()[request.param]
    with compiling_for(chosen):
        yield chosen
