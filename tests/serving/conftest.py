import pytest

from tests.serving import kernels
from tests.serving.daemons import daemon
from tests.serving.samples import fill_repository


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One daemon with default settings, for the tests that change nothing in it."""
    folder = tmp_path_factory.mktemp("repository")
    fill_repository(folder)
    with daemon(folder, "--ops", kernels.__file__) as running:
        yield running
