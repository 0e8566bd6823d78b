import pytest

from tests.backends.cpu.random_graphs import check_programs


def test_random_programs_and_gradients_agree_with_numpy_between_guard_pages():
    assert check_programs(range(20)) > 40


@pytest.mark.slow
def test_many_more_do():
    assert check_programs(range(20, 1000)) > 2000
