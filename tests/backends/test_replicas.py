import numpy as np
import pytest
import trio

import asyncflow as af

X = np.arange(1.0, 15.0).reshape(7, 2)
TABLE = np.arange(10.0)


@pytest.fixture
def devices(device, second_device):
    return [device, second_device, "cpu"]


@pytest.mark.parametrize("rows", [7, 6, 2])
def test_rows_are_dealt_as_array_split_deals_them(rows, devices):
    def f(batch, *, scale):
        return {"rows": batch["x"] * scale, "count": batch["x"].shape[0], "all": af.all_gather(batch["x"])}

    result = af.replicate(f, devices)({"x": X[:rows]}, scale=2.0)
    np.testing.assert_array_equal(result["rows"], X[:rows] * 2)
    assert result["count"].tolist() == [len(part) for part in np.array_split(X[:rows], 3)]
    np.testing.assert_array_equal(result["all"], np.tile(X[:rows], (3, 1)))


def test_each_reduction(devices):
    names = ["sum", "prod", "min", "max", "mean"]
    f = af.replicate(lambda x: [af.all_reduce(x[:1], name) for name in names], devices)
    for x in X, X.astype(np.int64):
        for name, result in zip(names, f(x)):
            wanted = getattr(np, name)(x[[0, 3, 5]], axis=0)
            assert result.dtype == wanted.dtype
            np.testing.assert_allclose(result, np.tile(wanted, (3, 1)))


def test_it_is_saved_for_any_number_of_rows_and_runs_where_it_says(tmp_path):
    f = af.replicate(lambda x: x - af.all_reduce(x.sum(axis=0), "sum"), ["stream:0", "stream:1"])
    af.save(tmp_path / "f.afb", f.trace(af.Spec(["n", 2], "float64")))
    loaded = af.load(tmp_path / "f.afb")["main"]
    for x in X, X[:4], X[:1]:
        np.testing.assert_array_equal(loaded(x=x), x - x.sum(axis=0))
    plan = loaded._compiled[0].executable.describe()
    assert "stream:0, " in plan and "stream:1, " in plan


def test_a_loaded_function_is_replicated(tmp_path):
    af.save(tmp_path / "f.afb", af.function(lambda x: np.tanh(x)).trace(af.Spec(["n", 2], "float64")))
    f = af.replicate(af.load(tmp_path / "f.afb")["main"], ["stream:0", "stream:1"])
    np.testing.assert_allclose(f(x=X), np.tanh(X))


def test_collectives_work_inside_calls_branches_and_loops(devices):
    total = af.function(lambda x: af.all_reduce(x.sum(), "sum"))

    def f(x):
        halved = af.while_loop(lambda x: total(x) > 10, lambda x: (x / 2,), (x,))[0]
        return af.cond(total(x) > 0, lambda: halved - total(halved), lambda: halved)

    np.testing.assert_allclose(af.replicate(f, devices)(X), X / 16 - X.sum() / 16)


def test_replicas_that_disagree_about_a_collective_fail():
    def f(x):
        return af.cond(x[0, 0] > 1, lambda: af.all_reduce(x.sum(), "sum"), lambda: x.sum())

    with pytest.raises(af.OpError, match="the replicas disagree"):
        af.replicate(f, ["stream:0", "stream:1"])(X)
    with pytest.raises(af.TraceError, match="same collectives"):
        af.replicate(lambda x: af.all_reduce(x) if len(x) == 4 else x, ["stream:0", "stream:1"])(X)


def test_shapes_that_differ_are_not_broadcast():
    f = af.replicate(af.all_reduce, ["stream:0", "stream:1"]).trace(af.Spec(["n", 2], "float64"))
    with pytest.raises(af.OpError, match="expected shape"):
        f(X[:3])


@pytest.mark.parametrize("name", ["sum", "prod", "min", "max", "mean", "gather"])
def test_gradients_inside_and_outside_agree(name):
    devices, x = ["stream:0", "stream:1", "cpu"], np.array([[2.0, 0.0], [3.0, 5.0], [-1.0, 4.0]])

    def loss(x):
        shared = af.all_gather(x) if name == "gather" else af.all_reduce(x, name)
        return ((shared + 1) ** 2 * x).sum()

    replicated = af.replicate(loss, devices)
    steps = 1e-6 * np.eye(6).reshape(6, 3, 2)
    slopes = np.reshape(
        [(replicated(x + step) - replicated(x - step)).sum() / 2e-6 for step in steps], (3, 2)
    )
    np.testing.assert_allclose(af.replicate(af.grad(loss), devices)(x), slopes, atol=1e-5)
    np.testing.assert_allclose(af.function(af.grad(lambda x: replicated(x).sum()))(x), slopes, atol=1e-5)


def test_a_failed_replica_frees_the_others(devices):
    f = af.replicate(lambda ids: af.all_reduce(TABLE[ids].sum(), "sum"), devices)
    with pytest.raises(af.OpError, match=r"take failed.*index 10"):
        f(np.array([1, 10, 2]))
    assert f(np.array([1, 9, 2])).tolist() == [12] * 3


async def test_a_cancelled_replica_frees_the_others():
    @af.op(returns=lambda x: x)
    async def stall_if_negative(x):
        if x[0] < 0:
            scope.cancel()
            await trio.sleep_forever()
        return x

    f = af.replicate(lambda x: af.all_reduce(stall_if_negative(x) * 2, "sum"), ["stream:0", "stream:1"])
    with trio.CancelScope() as scope:
        await f.acall(np.array([1.0, -1.0]))
    assert scope.cancelled_caught
    assert (await f.acall(np.array([1.0, 2.0]))).tolist() == [6, 6]


def test_mistakes_are_named():
    with pytest.raises(af.TraceError, match=r"only in a function that is given to af\.replicate"):
        af.function(af.all_gather)(X)
    with pytest.raises(af.TraceError, match="takes one of"):
        af.replicate(lambda x: af.all_reduce(x, "median"), ["cpu"])(X)
    for devices in [], "stream:0", ["gpu:0"]:
        with pytest.raises(af.Error, match="device"):
            af.replicate(np.negative, devices)
