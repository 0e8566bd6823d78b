"""`af.grad` as users meet it: arguments, errors, custom rules, effects, files and imported models."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import asyncflow as af
from tests.frontend.gradients.differences import check_gradient, floats

X = np.array([1.0, 2.0, 3.0])
calls = []


@af.op(returns=lambda x: x, per_row=True)
def gradients_cube(x):
    calls.append(x)
    return x**3


@af.op(returns=af.Spec([], "float64"))
def gradients_weight(key):
    calls.append(key)
    if key < 0:
        raise KeyError("no such weight")
    return np.float64(10 * len(calls))


@pytest.fixture(autouse=True)
def no_calls_yet():
    calls.clear()


def test_gradients_have_the_structure_of_the_chosen_arguments():
    def loss(model, x, unused, power=2):
        return ((model["w"] * x + model["b"][0]) ** power).sum()

    value, (of_model, of_unused) = af.value_and_grad(loss, (0, -2))({"w": 2.0, "b": [1.0]}, X, X, power=2)
    assert (value, of_model, of_unused.tolist()) == (83, {"w": 68, "b": [30]}, [0, 0, 0])


def test_static_arguments_stay_static():
    f = af.function(lambda x, times: sum(x * x for _ in range(times)), static=["times"])
    assert af.grad(f)(3.0, 4) == 24


def test_an_inner_gradient_keeps_its_argument_apart_from_the_same_value_outside():
    assert af.grad(lambda x: x * af.grad(lambda y: x + y)(x))(1.0) == 1
    assert af.grad(lambda x: af.grad(lambda y: x * y * y)(x))(3.0) == 12


def test_everyday_numpy_with_closed_over_arrays():
    table = floats(4, 3)

    def f(x, ids):
        padded = np.zeros((x.shape[0] + 1, 3))
        padded[1:] = x * table[ids]
        return np.dot(padded, np.arange(3.0)).sum()

    ids = np.array([3, 0])
    np.testing.assert_allclose(af.grad(f)(floats(2, 3), ids), table[ids] * np.arange(3.0))


@pytest.mark.parametrize(
    ("f", "argnums", "x", "message"),
    [
        (np.sin, 0, X, r"one float, but 'sin' returns float64\[3\]"),
        (lambda x: (x, x), 0, 1.0, "returns a tuple of 2"),
        (lambda x: x > 0, 0, 1.0, "returns bool"),
        (lambda x: x * 1.0, 0, 1, "holds int64"),
        (lambda x: x, 1, 1.0, "argnums has 1"),
        (
            lambda x: gradients_cube(x).sum(),
            0,
            X,
            r"test_transform.py:\d+: the Python kernel 'gradients_cube'",
        ),
        (lambda x: af.map(gradients_cube, x).sum(), 0, X, "'gradients_cube' has no gradient"),
    ],
)
def test_mistakes_are_named(f, argnums, x, message):
    with pytest.raises(af.TraceError, match=message):
        af.grad(f, argnums)(x)


@af.custom_gradient
def cube(x):
    return gradients_cube(x), lambda g: 3 * g * x * x


def test_a_custom_gradient_for_a_kernel():
    assert cube(X).tolist() == [1, 8, 27]
    assert af.grad(lambda x: cube(x).sum())(X).tolist() == [3, 12, 27]
    assert af.grad(af.grad(cube))(np.array(2.0)) == 12


def test_a_kernel_in_a_loop_runs_once_for_each_trip():
    assert af.grad(lambda x: (af.map(cube, x) ** 2).sum())(X).tolist() == (6 * X**5).tolist()
    assert len(calls) == 3


def test_a_rule_that_uses_the_result_gives_higher_derivatives_by_the_rule():
    @af.custom_gradient
    def root(x):
        y = af.stop_gradient(np.sqrt(x))
        return y, lambda g: g / (2 * y)

    assert af.grad(af.grad(root))(4.0) == -1 / 32


def test_a_custom_gradient_with_nests_and_integers():
    @af.custom_gradient
    def f(pair, count, ignored):
        result = {"sum": pair[0] + pair[1] + ignored, "count": count}
        return result, lambda g: ((g["sum"] * count, 7.0), None, None)

    found = af.grad(lambda a, b, c, n: f((a, b), n, c)["sum"].sum(), (0, 1, 2))(X, X, X, 5)
    assert [each.tolist() for each in found] == [[5] * 3, [7] * 3, [0] * 3]


def test_a_custom_gradient_may_not_hide_a_dependence():
    def f(x, w):
        return af.custom_gradient(lambda x: (x * w, lambda g: g * w))(x)

    assert af.grad(f)(2.0, 3.0) == 3
    with pytest.raises(af.TraceError, match="not a positional argument"):
        af.grad(f, 1)(2.0, 3.0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x, r"must return \(result, backward\)"),
        (lambda x: (x, lambda g: (g, g)), "one cotangent for each"),
        (lambda x: (x, lambda g: g[:2]), r"returns float64\[2\] for an argument that is float64\[3\]"),
    ],
)
def test_a_malformed_custom_gradient(body, message):
    with pytest.raises(af.TraceError, match=message):
        af.grad(lambda x: af.custom_gradient(body)(x).sum())(X)


def test_a_custom_gradient_may_index_closed_over_arrays():
    table = floats(4)
    scaled = af.custom_gradient(lambda x, ids: (x * table[ids], lambda g: (-g * table[ids], None)))
    ids = np.array([3, 0, 1])
    np.testing.assert_allclose(af.grad(lambda x, ids: scaled(x, ids).sum())(X, ids), -table[ids])


def test_stop_gradient():
    assert af.grad(lambda x: x * af.stop_gradient({"x": x, "k": 1})["x"])(3.0) == 3


def test_variables_are_read_at_each_call():
    scale = af.Variable(2.0)
    gradient = af.grad(lambda x: x * scale.read())
    assert gradient(1.0) == 2
    scale.assign(5.0)
    assert gradient(1.0) == 5


def test_writes_in_loops_and_branches_happen_once_and_reads_keep_their_values():
    counter = af.Variable(1.0)

    def f(x):
        def step(i, y):
            return i + 1, af.cond(i != 1, lambda: y * x * counter.assign_add(1.0), lambda: y)

        return af.while_loop(lambda i, y: i < 4, step, (0, 1.0))[1]

    assert (af.value_and_grad(f)(2.0), counter.read()) == ((24 * 8, 24 * 12), 4)
    assert (af.grad(af.grad(f))(2.0), counter.read()) == (5 * 6 * 7 * 12, 7)


@pytest.mark.parametrize("in_loop", [False, True])
def test_no_silent_zero_through_a_variable(in_loop):
    stored = af.Variable(0.0)

    def f(x):
        stored.assign(x * x)
        return stored.read()

    with pytest.raises(af.TraceError, match="through a write to a variable"):
        af.grad(lambda x: af.map(f, x).sum() if in_loop else f(x[0]))(X)


def test_a_variable_may_record_what_is_being_differentiated():
    seen = af.Variable(0.0)

    def step(x):
        seen.assign_add(x)
        return x * x

    assert (af.grad(lambda x: af.map(step, x).sum())(X).tolist(), seen.read()) == ([2, 4, 6], 6)


def test_failures_in_a_loop_stay_with_their_trip_and_keep_their_cause():
    def weighted(x, keys, fallback):
        return af.map(lambda row: row[0] * fallback(gradients_weight(row[1])), (x, keys), 1).sum()

    keys = np.array([1, -1, 2])
    found = af.grad(lambda x, keys: weighted(x, keys, lambda weight: af.recover(weight, 0.5)))(X, keys)
    assert found.tolist() == [10, 0.5, 30]
    with pytest.raises(af.OpError, match="no such weight"):
        af.grad(lambda x, keys: weighted(x, keys, lambda weight: weight))(X, keys)


def test_the_gradient_goes_to_the_default_only_where_it_is_used():
    gradient = af.grad(lambda x, key: af.recover(gradients_weight(key), x * 3))
    assert (gradient(np.array(1.0), 1), gradient(np.array(1.0), -1)) == (0, 3)


@pytest.mark.parametrize("suffix", ["afb", "aft"])
def test_gradients_and_custom_rules_are_saved(tmp_path, suffix):
    scale = af.Variable(2.0)
    clipped = af.custom_gradient(lambda x: (x, lambda g: np.clip(g, -1, 1)))

    @af.function
    def f(x):
        grow = lambda a: np.concatenate([a, a[:1] * scale.read()])  # noqa: E731
        return (af.while_loop(lambda a: a.shape[0] < 5, grow, (x,))[0] ** 2).sum() + (clipped(x) * 9).sum()

    spec, path = af.Spec(["n"], "float64"), tmp_path / f"f.{suffix}"
    af.save(path, {"f": f.trace(spec), "gradient": af.grad(f).trace(spec)})
    module = af.load(path)
    assert module["gradient"](X).tolist() == af.grad(module["f"])(X).tolist() == [19, 5, 7]


def test_through_an_imported_model(tmp_path):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Sigmoid", ["product"], ["hidden"]),
        helper.make_node("Softmax", ["hidden"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["n", 3]) for name in "xy")
    graph = helper.make_graph(nodes, "model", [x], [y], [numpy_helper.from_array(floats(3, 3), "w")])
    (tmp_path / "model.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    model = af.load(tmp_path / "model.onnx")["main"]
    check_gradient(lambda x: model(x=x)["y"], floats(2, 3))


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_custom_gradient_cannot_use_its_argument_by_another_way_too(by_keyword):
    def loss(w):
        @af.custom_gradient
        def scaled(x, *, factor=None):
            factor = w if factor is None else factor
            return x * factor, lambda g: g * factor

        return (scaled(w, factor=w) if by_keyword else scaled(w)).sum()

    with pytest.raises(af.TraceError, match="not a positional argument"):
        af.grad(loss)(np.float64([3]))
