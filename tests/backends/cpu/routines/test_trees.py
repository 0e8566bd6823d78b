"""Tree ensembles."""

import pickle

import numpy as np
import pytest

import asyncflow as af
from asyncflow.ops.models.decision_trees import tree_ensemble
from tests.backends.cpu.native import Native, random, spec

FEATURES = 6
SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 1.0, -1.0]


def forest(trees, branches=60, leaf_width=1, width=1, combine="add", dtype="float32"):
    """Unbalanced trees that share nodes. Some roots are leaves, and thresholds take every special value."""
    generator, leaves = np.random.default_rng(trees), 30
    nodes = branches + leaves
    children = generator.integers(np.arange(branches)[:, None] + 1, nodes, (branches, 2))
    return {
        "roots": generator.integers(0, nodes, trees).astype(np.int32),
        "columns": generator.integers(0, width - leaf_width + 1, trees).astype(np.int32),
        "features": (np.arange(branches) % FEATURES).astype(np.int32),
        "thresholds": generator.choice(SPECIAL + [0.5, -0.3] * 5, branches).astype(dtype),
        "missing_goes_left": generator.random(branches) < 0.5,
        "children": children.astype(np.int32),
        # Whole numbers add up exactly in any order.
        "leaves": generator.integers(-1000, 1000, (leaves, leaf_width)).astype(dtype),
        "width": width,
        "combine": combine,
    }


def rows(count, dtype="float32"):
    x, generator = random(count, FEATURES, dtype=dtype), np.random.default_rng(count)
    return np.where(generator.random(x.shape) < 0.5, generator.choice(SPECIAL, x.shape).astype(dtype), x)


def ensemble(tables):
    """Tracing would take a closure's arrays for operands, so these travel as bytes."""
    frozen = pickle.dumps(tables)
    return lambda x: tree_ensemble(x, **pickle.loads(frozen))


def native_forest(tables, dtype="float32", **options):
    return Native(ensemble(tables), spec("n", "f", dtype=dtype), **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("trees", [1, 7, 8, 9, 300])
def test_any_number_of_trees_and_rows(trees, dtype):
    native = native_forest(forest(trees, dtype=dtype), dtype)
    for count in (0, 1, 2, 7, 8, 9, 2049 if trees < 10 else 65):
        native.check_between_guards(rows(count, dtype), tolerance=0)


@pytest.mark.parametrize(
    ("leaf_width", "width", "combine"),
    [(1, 5, "add"), (2, 2, "minimum"), (3, 4, "maximum"), (4, 4, "add"), (5, 17, "add"), (1, 40, "minimum")],
)
def test_leaves_combine_into_their_own_columns(leaf_width, width, combine):
    tables = forest(21, leaf_width=leaf_width, width=width, combine=combine)
    tables["leaves"][3] = np.nan
    native_forest(tables).check_between_guards(rows(33), tolerance=0)


@pytest.mark.parametrize("missing_goes_left", [False, True])
def test_every_special_value_against_every_special_threshold(missing_goes_left):
    count = len(SPECIAL)
    stumps = forest(count, branches=count, width=count) | {
        "roots": np.arange(count, dtype=np.int32),
        "columns": np.arange(count, dtype=np.int32),
        "thresholds": np.array(SPECIAL, np.float32),
        "missing_goes_left": np.full(count, missing_goes_left),
        "children": np.full((count, 2), [count, count + 1], np.int32),
    }
    x = np.array(SPECIAL, np.float32)[:, None].repeat(FEATURES, 1)
    native_forest(stumps).check_between_guards(x, tolerance=0)


def test_trees_without_branches_need_no_features():
    native_forest(forest(5, branches=0)).check_between_guards(random(3, 0), tolerance=0)


def test_rows_may_be_strided_and_later_ops_join_the_kernel(target):
    predict = ensemble(forest(20, width=3))
    native = Native(lambda x: np.tanh(predict(x.T[::-1]) / 900), spec(FEATURES, "n"))
    assert len(native.kernels) == 1
    native.check_between_guards(rows(19).T.copy())


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads():
    tables, x = forest(100), rows(700)
    tables["leaves"] = random(*tables["leaves"].shape)
    (whole,), alone = native_forest(tables, threads=5)(x), native_forest(tables, threads=1)
    for count in (1, 9, 700):
        np.testing.assert_array_equal(alone(x[:count])[0], whole[:count])


def test_too_few_features_are_an_error():
    tables = forest(9)
    assert native_forest(tables)(random(4, FEATURES - 1)) is None
    function = af.function(ensemble(tables)).trace(spec("n", "f"))
    with pytest.raises(af.Error, match="the trees use 6 features, but the rows have 5"):
        function(random(4, FEATURES - 1))


@pytest.mark.parametrize(
    ("table", "value"),
    [("roots", -1), ("roots", 90), ("children", 0), ("children", 90), ("columns", 1), ("features", -1)],
)
def test_a_bad_index_never_reaches_the_kernel(table, value):
    tables = forest(9)
    tables[table][0] = value
    with pytest.raises(af.Error, match=r"out of range|negative"):
        native_forest(tables)
