"""The proof that rows are independent: what it accepts, what it refuses, and that it is never wrong."""

import itertools
import random
from contextlib import suppress

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.ir import tensor
from asyncflow.ops.flow import sequences
from asyncflow.passes.rows import prove_rows

ROWS = af.Spec([None, 4], "float64")
WEIGHTS = np.linspace(-1, 1, 16).reshape(4, 4)
TABLE = af.Table([0, 1], [10.0, 20.0], -1.0)
SCALE = af.Variable(np.float64(2))


@af.op(returns=lambda x: af.Spec([None, 4], "float64"), per_row=True)
def rows_doubled(x):
    return x * 2


@af.op(returns=lambda x: x)
def rows_centred(x):
    return x - x.mean(axis=0)


@af.op(returns=lambda x: x, per_row=True, effects="log")
def rows_logged(x):
    return x


def proof(f, *specs):
    (trace,) = signature_of(af.function(f).trace(*specs or [ROWS])).traces
    return prove_rows(trace)


def count(x):
    return x.shape[0]


def zeros(*shape):
    return ops.broadcast_to(0.0, *shape)


def assert_splits(f, x):
    whole = f(x)
    for cuts in ([1], [2, 3], range(1, len(x))):
        np.testing.assert_allclose(np.concatenate([f(part) for part in np.split(x, cuts)]), whole, atol=1e-9)


def recurrent(x):
    def step(t, state):
        return t + 1, np.tanh(state @ WEIGHTS + x[:, t][:, None])

    return af.while_loop(lambda t, state: t < 4, step, (0, zeros(count(x), 4)))[1]


def through_a_sequence(x):
    columns, item = sequences.sequence_unstack(x.T), tensor([None], x.dtype)

    def step(t, seen):
        return t + 1, sequences.sequence_insert(seen, t, sequences.sequence_get(columns, t) * t)

    _, seen = af.while_loop(lambda t, _: t < 4, step, (0, sequences.sequence(item=item, optional=False)))
    return sequences.sequence_stack(seen, item=item).T


def through_index_tuples(x):
    pairs = np.stack([ops.iota(count(x)), ops.argmax(x, axis=1, keepdims=False)], -1)
    return ops.gather(x, pairs[..., 0], pairs[..., 1])


def folded_pick(x):
    return ops.gather(x, ops.iota(count(x)), (x[:, 0] > 0) * 1)


def flat_pick(x, columns):
    """As PyTorch's older exporter writes `x[arange(n)[:, None], columns]`."""
    return ops.take(x.reshape(-1), ops.iota(count(x))[:, None] * x.shape[1] + columns, axis=0)


def checked(x):
    af.check((x < 100).all(), "too large")
    af.check(x > -100, "too small")
    return x + 1


def one_hot(x, below=np.less, most=3):
    """As Keras encodes categories."""
    codes = (x > 0) * 2
    greatest = ops.pad(codes, -9, 0, 1, 0, 0, mode="constant").max()
    af.check(below(greatest, 3) & (codes.min() >= 0), "out of range")
    depth = np.minimum(most, np.maximum(3, greatest + 1))
    return ops.scatter(zeros(count(x), depth), 1.0, ops.iota(count(x))[:, None], codes, combine="set")


INDEPENDENT = {
    "one-hot": lambda x: one_hot(x),
    "dense layer": lambda x: np.tanh(x @ WEIGHTS + WEIGHTS[0]),
    "layer norm": lambda x: x - x.mean(axis=1, keepdims=True),
    "folded into the batch and back": lambda x: (x.reshape(-1, 2) @ WEIGHTS[:2]).reshape(count(x), -1),
    "time-major and flattened": lambda x: np.exp(x.T.reshape(-1)).reshape(4, -1).T,
    "a shape vector": lambda x: ops.reshape_to(x, np.concatenate([ops.shape(x)[:1], np.array([2, 2])])),
    "zeros for each row": lambda x: np.concatenate([x, zeros(count(x), 2)], axis=1),
    "a whole slice": lambda x: x[: count(x)],
    "each row picks from itself": lambda x: ops.gather(x, ops.iota(count(x)), (x[:, 0] > 0) * 2),
    "each row writes to itself": lambda x: ops.scatter(x, x[:, 1], ops.iota(count(x)), 0, combine="set"),
    "folded rows pick from themselves": lambda x: folded_pick(x.reshape(-1, 2)).reshape(-1, 2),
    "flat indices": lambda x: flat_pick(x, ops.argmax(x, axis=1, keepdims=False)[:, None]),
    "flat indices of every column": lambda x: flat_pick(x, ops.iota(x.shape[1])[::-1]),
    "index tuples": through_index_tuples,
    "embedding": lambda x: ops.take(WEIGHTS, (x > 0) * 1, axis=0),
    "table": lambda x: TABLE.lookup((x > 0) * 1),
    "variable": lambda x: x * SCALE.read(),
    "branch on a variable": lambda x: af.cond(SCALE.read() > 0, np.sin, np.cos, x),
    "per_row kernel": lambda x: rows_doubled(x) + x,
    "recurrent loop": recurrent,
    "sequence": through_a_sequence,
    "map over columns": lambda x: af.map(np.sin, x.T).T,
    "map over rows": lambda x: af.map(lambda row: af.cond(row[0] > 0, np.sin, rows_centred, row), x),
    "checks": checked,
    "gradient of a sum": af.grad(lambda x: np.tanh(x @ WEIGHTS).sum()),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_proved(name):
    assert proof(INDEPENDENT[name]).obstacle is None
    assert_splits(af.function(INDEPENDENT[name]).trace(ROWS), np.random.default_rng(0).normal(size=(5, 4)))


def counted(x):
    SCALE.assign_add(1.0)
    return x


def limited(x):
    af.check(count(x) < 3, "too many")
    return x


def running_total(x):
    return af.while_loop(lambda i, y: i < count(x), lambda i, y: (i + 1, y + x), (0, x))[1]


DEPENDENT = {
    "centred": (lambda x: x - x.mean(axis=0), "reduce_sum"),
    "divided by the batch size": (lambda x: x / count(x), "cast"),
    "batch size as an integer": (lambda x: (x > 0) * count(x), "multiply"),
    "numbered rows": (lambda x: (x > 0) + ops.iota(count(x))[:, None], "add"),
    "rolled by index": (lambda x: ops.take(x, ops.iota(count(x)) - 1, axis=0), "subtract"),
    "flat index past the row": (lambda x: flat_pick(x, ops.iota(x.shape[1] + 1)), "add"),
    "flat index of unknown size": (lambda x: flat_pick(x, x.astype(int)), "add"),
    "flat index down the columns": (
        lambda x: ops.take(x.T.reshape(-1), ops.iota(count(x)) * 4, axis=0),
        "take",
    ),
    "diagonal": (lambda x: ops.gather(x, ops.iota(count(x)), ops.iota(count(x))), "gather"),
    "batch-sized constant": (lambda x: x + WEIGHTS, "add"),
    "slice of a constant": (lambda x: x + af.constant(WEIGHTS)[: count(x)], "slice"),
    "reshape across rows": (lambda x: x.reshape(4, -1).T, "reshape"),
    "pairs of rows": (lambda x: x.reshape(-1, 8), "reshape"),
    "reversed": (lambda x: x[::-1], "slice"),
    "first row": (lambda x: x - x[0], "take"),
    "similarity": (lambda x: x @ x.T, "matmul"),
    "outer sum": (lambda x: x[:, :1] + x[:, 0], "add"),
    "two rows for each": (lambda x: x.reshape(-1, 2), "reshape"),
    "one result for all": (lambda x: SCALE.read(), "variable_read"),
    "any row": (lambda x: np.where((x > 0).all(), x, -x), "where"),
    "branch on the batch size": (lambda x: af.cond(count(x) > 2, np.sin, np.cos, x), "switch"),
    "loop over the batch size": (running_total, "loop"),
    "map that sees all rows": (lambda x: af.map(lambda row: (row * x).sum(axis=1), x), "loop"),
    "map with ragged results": (lambda x: af.map(ops.argwhere, x), "loop"),
    "depth of the greatest code": (lambda x: one_hot(x, most=4), "broadcast_to"),
    "check that some row is large": (lambda x: one_hot(x, below=np.greater), "greater"),
    "write": (counted, "variable_assign"),
    "check of the batch size": (limited, "check"),
    "kernel": (rows_centred, "python"),
    "kernel with an effect": (rows_logged, "python"),
    "recover": (lambda x: af.recover(rows_doubled(x), x), "recover"),
    "recover of a waiting value": (lambda x: x + af.recover(af.after(1.0, rows_doubled(x)), 0.0), "recover"),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_refused_with_the_op_and_its_line(name):
    f, op = DEPENDENT[name]
    obstacle = proof(lambda x: f(x)).obstacle
    assert (obstacle.op, obstacle.location.file) == (op, __file__)
    assert str(obstacle).startswith(f"{op} at {__file__}:")


@pytest.mark.parametrize("sizes", [(None, None), ("a", "b"), ("n", "n")])
def test_first_sizes_are_one_whatever_their_names(sizes):
    found = proof(lambda a, b, k: a * b * k, *(af.Spec([size, 4], "float64") for size in sizes), 2.0)
    assert (found.independent, found.batched) == (True, (True, True, False))


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ([3, 4], "no argument has a first size"),
        (None, "rank of argument 'x'"),
        (["n", "n"], "as another size"),
    ],
)
def test_a_signature_without_rows(shape, reason):
    assert reason in str(proof(lambda x: -x, af.Spec(shape, "float64")).obstacle)


def test_every_argument_whose_first_size_varies_is_taken_to_have_rows():
    specs = ROWS, af.Spec(["items", 4], "float64")
    assert not proof(lambda x, items: x @ items.T, *specs).independent


def flat_indices(rng, x, width):
    columns = [ops.iota(width), ops.argmax(x, axis=-1, keepdims=True), rng.choice([0, 1, 3, 4, -1])]
    return ops.iota(x.shape[0])[:, None] * width + rng.choice(columns) + rng.choice([0, 0, 0, 1])


def random_step(rng, x, values):
    """One op on `x`, with no care for which axis has the rows."""
    other, axis = rng.choice(values), rng.randrange(x.ndim)
    size = rng.choice(rng.choice(values).shape)
    bound = rng.choice([0, 1, -1, size])
    steps = [
        lambda: np.sin(x) + other,
        lambda: x * size,
        lambda: x + ops.iota(size),
        lambda: x + np.arange(rng.choice([1, 2, 4, 6])),
        lambda: x @ np.swapaxes(other, -1, axis % other.ndim),
        lambda: x.sum(axis=axis, keepdims=x.ndim == 1 or rng.random() < 0.5),
        lambda: np.swapaxes(x, 0, axis),
        lambda: np.expand_dims(x, axis),
        lambda: x.reshape(*rng.sample([-1, size, 2, 1], 4)[: rng.randint(2, 4)]),
        lambda: x.reshape(-1),
        lambda: x.reshape(size, -1),
        lambda: x.reshape(-1, size),
        lambda: ops.reshape_to(x, ops.shape(other)),
        lambda: ops.broadcast_to(x, size, *x.shape),
        lambda: ops.cumsum(x, axis=axis),
        lambda: ops.sort(x, axis=axis),
        lambda: ops.concatenate(x, other, axis=axis),
        lambda: ops.slice_axis(x, rng.choice([0, 1]), bound, axis=axis, step=1),
        lambda: ops.update_slice(x, other, 0, bound, axis=axis, step=1),
        lambda: ops.pad(x, 0.0, *[rng.choice([0, 0, 0, 1]) for _ in range(2 * x.ndim)], mode="wrap"),
        lambda: ops.take(x, (other > 0) * -1, axis=axis),
        lambda: ops.take(x, ops.iota(size), axis=axis),
        lambda: ops.take_along_axis(x, (other > 0) * -1, axis=axis),
        lambda: ops.gather(x, *rng.sample([ops.iota(size), (other > 0) * -1], 2)),
        lambda: ops.scatter(x, 1.0, *rng.sample([ops.iota(size), (other > 0) * -1], 2), combine="add"),
        lambda: ops.take(x, ops.iota(x.shape[axis]), axis=axis),
        lambda: ops.take(x.reshape(-1), flat_indices(rng, x, size), axis=0),
        lambda: ops.take(x.reshape(-1), flat_indices(rng, x, x.shape[-1]), axis=0),
        lambda: ops.ensure_shape(x, *[rng.choice([-1, -1, size, 4]) for _ in x.shape]),
        lambda: af.cond(size > 2, lambda: x, lambda: other * 2),
        lambda: af.cond(SCALE.read() > rng.choice([0, 99]), lambda: x, lambda: other * 2),
        lambda: af.while_loop(lambda i, y: i < size, lambda i, y: (i + 1, np.sin(y.T)), (0, x))[1],
        lambda: af.map(lambda row: np.cos(row) + rng.choice([row.sum(), other]), x),
    ]
    return rng.choice(steps)()


def random_program(seed):
    """Steps are added one at a time, and one that doesn't fit the shapes is left out."""

    def traced(steps):
        def program(x):
            values = [x]
            for step in steps:
                values.append(random_step(random.Random(step), values[-1], values))
                if not values[-1].value.ranked or not 0 < values[-1].ndim < 5:
                    values.pop()
            # Where the rows have ended up on another axis, bring that one to the front.
            rows = (at for at, size in enumerate(values[-1].value.shape) if size == x.value.shape[0])
            return np.swapaxes(values[-1], 0, next(rows, 0))

        return af.function(program, jit=False).trace(spec)

    rng = random.Random(seed)
    spec, steps = af.Spec(["n", rng.choice([4, "k"])], "float64"), ()
    function = traced(steps)
    for step in [rng.random() for _ in range(rng.randint(1, 6))]:
        with suppress(af.TraceError, ValueError):
            function, steps = traced((*steps, step)), (*steps, step)
    return function


def outcome(f, x):
    try:
        return f(x)
    except af.OpError:
        return None


@pytest.mark.parametrize("programs", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_proved_random_program_gives_the_same_rows_however_they_are_batched(programs):
    x, proved = np.random.default_rng(1).normal(size=(6, 4)), 0
    for seed in range(programs):
        f = random_program(seed)
        if not prove_rows(signature_of(f).traces[0]).independent:
            continue
        proved += 1
        alone = [outcome(f, x[at : at + 1]) for at in range(len(x))]
        for start, stop in itertools.pairwise([0, 4, 6]):
            together = outcome(f, x[start:stop])
            assert (together is None) == any(row is None for row in alone[start:stop]), f"seed {seed}"
            if together is not None:
                expected = np.concatenate(alone[start:stop])
                np.testing.assert_allclose(together, expected, atol=1e-9, strict=True, err_msg=f"seed {seed}")
    assert programs * 0.15 < proved < programs * 0.85


@pytest.mark.pretrained
@pytest.mark.parametrize(("file", "independent"), [("model.onnx", True), ("model_quantized.onnx", False)])
def test_minilm_is_proved_unless_it_is_dynamically_quantised(file, independent):
    from huggingface_hub import hf_hub_download

    model = af.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), jit=False)["main"]
    assert {prove_rows(trace).independent for trace in signature_of(model).traces} == {independent}
