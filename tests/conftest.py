import pytest

from asyncflow.runtime.waiting.kernel_scope import PROCESS


def _forgetting_kernels():
    """Two modules that define one name clash, so a test's kernels go when it does."""
    before = dict(PROCESS.defined)
    yield
    PROCESS.defined = before


forgetting_a_tests_kernels = pytest.fixture(autouse=True)(_forgetting_kernels)
