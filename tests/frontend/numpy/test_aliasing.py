"""In-place updates and views mean what they do in NumPy, or are refused."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncflow as af
from tests.frontend.numpy.comparing import assert_as_numpy, assert_same, plainly

X = np.arange(12.0).reshape(3, 4)
TABLE = np.arange(4.0)

DERIVATIONS = [
    "{}[1:]", "{}[::-1]", "{}[..., ::2]", "{}[None]", "{}.T", "{}.reshape(-1)", "{}.ravel()", "{}.flatten()",
    "{}.copy()", "{} * 2", "np.asarray({})", "np.array({})", "{}[[0, 0]]", "{}[..., [0]]", "np.flip({})",
    "np.atleast_2d({})[0]", "{}.astype(float, copy=False)", "np.ascontiguousarray({})", "{}.real",
    "np.array_split({}, 1)[0]", "np.round({})", "{}.reshape(-1, 1)", "np.einsum('...', {})",
    "np.zeros_like({})", "{}.conj()", "np.diff({}, 0)", "np.require({})", "np.float64({})",
    "np.atleast_1d(x, {})[1]", "np.meshgrid({}.ravel())[0]",
    "np.meshgrid({}.ravel(), sparse=True, copy=False)[0]",
]  # fmt: skip
WRITES = [
    "{}[...] = x[0, 1]", "{} += x.sum()", "{}[:1] = -1", "{}[..., -1:] *= 3", "{0}[1:] += {0}[:-1]",
    "{0}[{0} > 5] = x[1, 1]", "np.negative({0}, out={0})", "{}.sort()", "{}.fill(7)",
]  # fmt: skip


@st.composite
def programs(draw):
    lines, names = (
        ["a = x + 0", "b = np.arange(6.0).reshape(2, 3)", "c = np.ones((2, 3), order='F')"],
        [*"abc"],
    )
    for step in range(draw(st.integers(2, 8))):
        source = draw(st.sampled_from(names[::-1]))
        if draw(st.booleans()):
            lines.append(draw(st.sampled_from(WRITES)).format(source))
        else:
            names.append(f"v{step}")
            lines.append(f"{names[-1]} = {draw(st.sampled_from(DERIVATIONS)).format(source)}")
    return f"def program(x): {'; '.join(lines)}; return {', '.join(names)}"


def check_random_programs(examples):
    answered = []

    @settings(max_examples=examples, deadline=None, database=None, derandomize=True)
    @given(programs(), st.booleans())
    def check(source, symbolic):
        scope = {"np": np}
        exec(source, scope)
        try:
            expected = plainly(scope["program"], X)
        except IndexError:
            return
        compiled = af.function(scope["program"], jit=False)
        try:
            actual = (compiled.trace(af.Spec(["n", "m"], float)) if symbolic else compiled)(X)
        except af.TraceError as error:
            assert "may or may not share memory" in str(error)
            answered.append(False)
        else:
            assert_same(actual, expected)
            answered.append(True)

    check()
    assert np.mean(answered) > 0.85


def test_random_views_and_writes_never_give_another_answer():
    check_random_programs(150)


@pytest.mark.slow
def test_many_random_views_and_writes_never_give_another_answer():
    check_random_programs(5000)


def test_a_scalar_is_replaced_and_an_array_without_axes_is_changed():
    def f(x):
        total = before = x.sum()
        total += 1
        boxed = same = np.array(x[0, 0])
        boxed += 5
        y = x.copy()
        element = y[0, 1]
        y[0, 1] = -1
        return total, before, same, element

    assert_as_numpy(f, X)


def test_a_view_keeps_the_index_that_it_was_made_with():
    def f(x, row):
        y, index = x.copy(), np.array([0, 1])
        view, picked = y[row], y[index]
        row += 1
        index[0] = 2
        view[:] = 0
        return y, picked, row

    assert_as_numpy(f, X, 1)


def test_a_buffer_used_before_a_write_keeps_its_old_contents_there():
    def f(x):
        buffer = np.zeros(4)
        early = x + buffer
        buffer[1] = 5
        return early, x + buffer

    assert_as_numpy(f, X)


def test_the_parts_of_a_complex_array_are_views():
    def f(x):
        z = x * 1j
        part = z.imag
        z.real = x + 1
        part[0] = np.inf
        z[1] = 0
        return z.real, part

    assert_as_numpy(f, X)


def test_a_view_first_read_in_a_branch_is_still_good_after_it():
    def f(x):
        y = x.copy()
        row = y[0]
        y += 1
        return af.cond(x[0, 0] < 1, lambda: row * 2, lambda: row * 3), row

    assert_as_numpy(f, X)


def test_the_side_of_a_doubtful_reshape_that_was_written_may_be_used():
    def f(x):
        merged = (x * 2).T.reshape(-1)
        merged += 1
        return merged

    assert_as_numpy(f, X)


def write_argument(x):
    x[0] = 1


def add_to_argument(x):
    x += 1


def write_view_of_argument(x):
    np.asarray(x).T[0].sort()


def write_out_argument(x):
    np.exp(x, out=x)


@pytest.mark.parametrize(
    "function", [write_argument, add_to_argument, write_view_of_argument, write_out_argument]
)
def test_a_write_to_an_argument_reaches_the_caller(function):
    own, plain = X[::-1].copy(), X[::-1].copy()
    af.function(function, jit=False)(own)
    function(plain)
    assert_same(own, plain)


def write_closed_over(x):
    TABLE[1:][0] = 5


def add_at_closed_over(x):
    np.add.at(TABLE, [0], 1)


def write_broadcast(x):
    np.broadcast_to(x + 1, (2, 3, 4))[0] = 1


def write_outer_in_branch(x):
    return af.cond(x[0, 0] > 0, (x + 1).fill, np.zeros(3).fill, 1)


def write_outer_in_loop(x):
    return af.map(lambda row, seen=np.zeros(3): seen.fill(1), x)  # noqa: B008


def narrow_in_place(x):
    np.zeros((3, 4), int).__iadd__(x)


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (write_closed_over, "af.Variable"),
        (add_at_closed_over, "af.Variable"),
        (write_broadcast, "read-only"),
        (write_outer_in_branch, "from outside it"),
        (write_outer_in_loop, "from outside it"),
        (narrow_in_place, "can't store float64"),
    ],
)
def test_a_write_that_cant_be_kept_is_an_error_at_its_line(function, remedy):
    x = X.copy()
    with pytest.raises(af.TraceError, match=remedy) as raised:
        af.function(function)(x)
    assert f"test_aliasing.py:{function.__code__.co_firstlineno + 1}:" in str(raised.value)
    assert_same((x, TABLE), (X, np.arange(4.0)))
