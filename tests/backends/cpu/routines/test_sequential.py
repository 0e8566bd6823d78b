"""Running totals, scatters and the best of a row give NumPy's very bits."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.ops.arrays.searching import top_indices
from tests.backends.cpu.native import Native, check, random, spec, spec_of


def test_running_totals_at_every_width(target):
    native = Native(lambda x: (np.cumsum(x, 1), np.cumprod(x, 2)), spec("a", "b", "c"))
    for columns in (1, 2, 7, 8, 9, 15, 16, 17, 255, 256, 257):
        native.check_between_guards(random(3, 5, columns), tolerance=0)
    native.check_between_guards(random(40, 1, 600), tolerance=0)
    assert native(random(2, 0, 3)) is None


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float64"])
def test_running_totals_of_other_dtypes_and_layouts(dtype):
    def totals(x):
        views = x, x.transpose(2, 0, 1), x[:, ::-2], np.broadcast_to(x[:1], x.shape)
        return [ops.cumsum(view, axis=axis) for view in views for axis in (0, -1)]

    check(totals, random(3, 5, 19, dtype=dtype), tolerance=0)


def test_a_running_total_starts_with_the_first_element_itself():
    (totals,) = Native(np.cumsum, spec(3)).check(np.array([-0.0, -0.0, 1], np.float32))
    assert np.signbit(totals).tolist() == [True, True, False]


def test_float16_totals_round_at_every_step():
    x = np.ones(3000, np.float16)
    assert af.function(lambda x: np.cumsum(x * x) + x)(x)[-1] == 2048


def test_a_scatter_at_every_width(target):
    def scatters(x, updates, rows):
        return [ops.scatter(x, updates, rows, combine=combine) for combine in ("set", "add")]

    native = Native(scatters, spec("m", "n"), spec("k", "n"), spec("k", dtype="int64"))
    for columns in (1, 2, 7, 8, 9, 15, 16, 17, 40):
        for picks in (0, 1, 30):
            rows = random(picks, dtype="int64") // 20
            native.check_between_guards(random(5, columns), random(picks, columns), rows, tolerance=0)


@pytest.mark.parametrize("combine", ["set", "add", "multiply", "minimum", "maximum"])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float64"])
def test_a_scatter_with_indices_and_updates_that_broadcast(combine, dtype):
    def scatters(x, updates, rows, columns):
        return (
            ops.scatter(x, updates, rows[:, None], columns, combine=combine),
            ops.scatter(x, updates[1], rows[0], combine=combine),
            ops.scatter(x, updates[:, 0], rows[1], columns, np.arange(9) % 3, combine=combine),
        )

    x, updates = random(5, 4, 3, dtype=dtype), random(9, 3, dtype=dtype)
    indices = random(7, dtype="int8") // 20, random(9, dtype="uint64") % 4
    check(scatters, x, updates, *indices, tolerance=0)


@pytest.mark.parametrize("index", [5, -6, 2**62])
def test_a_scatter_out_of_range_gives_numpys_error(index):
    def scattered(x, rows):
        return ops.scatter(x + 1, x[0], rows, combine="add")

    x, rows = random(5, 3), np.array([0, index])
    assert Native(scattered, spec_of(x), spec_of(rows))(x, rows) is None
    with pytest.raises(af.OpError, match="out of bounds"):
        af.function(scattered)(x, rows)


def test_a_scatter_leaves_its_operand_for_other_readers():
    def both(x, rows):
        y = np.tanh(x)
        return ops.scatter(y, y[::-1], rows, combine="add") * y

    check(both, random(6, 20), np.array([0, 0, 1, 5, 5, 5]))


def best(x, count, largest):
    """By Python's own stable sort."""
    rank = [(value != value, 0 if value != value else value) for value in x.tolist()]
    return sorted(range(len(rank)), key=rank.__getitem__, reverse=largest)[:count]


def awkward(rows, columns, dtype):
    """With many ties, and the dtype's extremes."""
    if np.dtype(dtype).kind == "f":
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40]
    else:
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    pool = np.concatenate([np.array(special, dtype), random(20, dtype=dtype)])
    x = np.random.default_rng(columns).choice(pool, (rows, columns))
    x[0], x[1], x[2] = special[0], np.sort(x[1]), np.sort(x[2])[::-1]
    return x


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint16", "int64", "uint64"])
@pytest.mark.parametrize("largest", [False, True])
def test_the_best_of_a_row_come_in_order_and_ties_go_to_the_earlier(dtype, largest):
    def top(x, like):
        return top_indices(x, like.shape[0], axis=1, largest=largest)

    native = Native(top, spec("m", "n", dtype=dtype), spec("k"))
    for columns, count in [(1, 1), (2, 5), (16, 1), (17, 1), (18, 2), (33, 33), (300, 7), (300, 70)]:
        x = awkward(9, columns, dtype)
        (found,) = native.check_between_guards(x, random(count))
        assert found.tolist() == [best(row, count, largest) for row in x]


def test_the_best_of_a_row_at_every_length(target):
    native = Native(lambda x: top_indices(x, 2, axis=1, largest=True), spec("m", "n"))
    for columns in range(1, 36):
        native.check_between_guards(awkward(4, columns, "float32"))


def test_the_best_along_any_axis(target):
    check(lambda x: [top_indices(x, 3, axis=axis, largest=True) for axis in (0, 1, -1)], random(5, 70, 41))


def test_none_of_the_best_is_an_empty_array():
    top = af.function(lambda x, like: top_indices(x * 2, like.shape[0], axis=0, largest=True))
    assert top.trace(spec("n"), spec("k"))(random(9), random(0)).shape == (0,)
