"""Where ops run, and what is copied."""

import functools
import gc
import pickle
import subprocess
import sys

import numpy as np
import pytest

import asyncflow as af
from asyncflow.backends import names
from asyncflow.backends.simulated import SimulatedStream

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4) / 8
X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


def plan_of(function):
    """Its lines, without their locations."""
    return [
        line.strip().split("  ")[0] for line in function._compiled[0].executable.describe().splitlines()[1:]
    ]


@pytest.fixture
def uploads(monkeypatch):
    shapes, upload = [], SimulatedStream.upload
    monkeypatch.setattr(SimulatedStream, "upload", lambda self, x: shapes.append(x.shape) or upload(self, x))
    return shapes


def test_arithmetic_on_shapes_stays_on_the_host_and_splits_no_fusion():
    flatten = af.function(lambda y: y.reshape(y.shape[0] * y.shape[1]) / y.shape[0])
    f = af.function(lambda x: flatten(x @ WEIGHTS).sum(), device="stream:0").trace(
        af.Spec(["n", 3], "float32")
    )
    assert plan_of(f) == [
        "transfer to stream:0: float32[n, 3]",
        "stream:0, 4 ops fused: matmul, reshape, divide, reduce_sum",
        "transfer to cpu: float32[]",
    ]
    for x in X, X[:1], X[:0]:
        np.testing.assert_allclose(f(x), (x @ WEIGHTS).sum() / max(len(x), 1), atol=1e-6)


def test_a_size_that_no_type_can_express_is_worked_out_between_two_plans(device, handed_back):
    def top(x):
        y = x @ WEIGHTS
        return y[: np.sqrt(y.shape[0]).astype(int)] + 1

    f = af.function(top, device=device).trace(af.Spec(["n", 3], "float32"))
    assert [line.split("  ")[0] for line in plan_of(f) if line.startswith(device)] == [
        f"{device}, 1 op fused: matmul",
        f"{device} kernel slice",
        f"{device}, 1 op fused: add",
    ]
    for x in X, np.tile(X, (5, 1)):
        np.testing.assert_allclose(f(x), top(x), rtol=1e-6)
    assert not handed_back


def test_an_op_that_the_device_lacks_runs_on_the_host_and_the_plan_shows_it(tmp_path):
    f = af.function(lambda x: np.argwhere(x * 2 > 0) + 1)
    wanted = f(X)
    af.save(tmp_path / "f.afb", f)
    np.testing.assert_array_equal(af.load(tmp_path / "f.afb", device="stream:0")["main"](X), wanted)
    command = [
        sys.executable,
        "-m",
        "asyncflow",
        "inspect",
        tmp_path / "f.afb",
        "--plan",
        "--device",
        "stream:0",
    ]
    plan = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    steps = ["transfer to stream:0", "stream:0, 2 ops fused", "transfer to cpu", "fallback argwhere"]
    assert [plan.index(step) for step in steps] == sorted(plan.index(step) for step in steps)


def test_a_function_is_split_across_devices_and_saved_so(device, second_device, tmp_path):
    @af.function
    def f(x):
        with af.device(device):
            hidden = np.tanh(x @ WEIGHTS)
            with af.device("cpu"):
                bias = np.cumsum(x, axis=1)[:, -1:]
        with af.device(second_device):
            return hidden @ WEIGHTS.T + bias

    wanted = np.tanh(X @ WEIGHTS) @ WEIGHTS.T + X.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(f(X), wanted, rtol=1e-5)
    af.save(tmp_path / "f.afb", f)
    for copy in (
        af.load(tmp_path / "f.afb")["main"],
        pickle.loads(pickle.dumps(af.load(tmp_path / "f.afb")))["main"],
    ):
        np.testing.assert_allclose(copy(X), wanted, rtol=1e-5)
        assert f"{device}, 2 ops fused: matmul, tanh" in plan_of(copy)
        assert any(line.startswith("kernel") and "cumsum" in line for line in plan_of(copy))
        assert f"{second_device}, 2 ops fused: matmul, add" in plan_of(copy)


def test_a_file_placed_on_a_missing_device_loads_and_its_call_says_what_is_missing(tmp_path):
    def f(x):
        with af.device("stream:7"):
            return x + 1

    af.save(tmp_path / "f.aft", af.function(f).trace(X))
    text = (tmp_path / "f.aft").read_text()
    for name, reason in ("tpu:0", "the kinds of device are"), ("stream:99", "has 64"), ("cuda:99", ""):
        (tmp_path / "moved.aft").write_text(text.replace("stream:7", name))
        loaded = af.load(tmp_path / "moved.aft")["main"]
        with pytest.raises(af.Error, match=f"there is no device '{name}': .*{reason}"):
            loaded(X)


def test_an_imported_models_devices_are_only_hints(tmp_path):
    dtype = "value { type: DT_DOUBLE } }"
    (tmp_path / "model.pbtxt").write_text(f"""
        node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" {dtype} }}
        node {{ name: "y" op: "Neg" input: "x" device: "/device:GPU:7" attr {{ key: "T" {dtype} }}
    """)
    module = af.load(tmp_path / "model.pbtxt", inputs=["x:0"], outputs=["y:0"])
    assert module["main"](np.ones(2))["y:0"].tolist() == [-1, -1]


@pytest.mark.parametrize("name", ["gpu:0", "stream:-1", "stream:", "", "cpu:1", "cuda:999", 0, None])
def test_a_bad_name_is_refused_at_once(name):
    with pytest.raises(af.Error, match="device"):
        af.function(np.negative, device=name)


def test_af_device_belongs_inside_a_function():
    with pytest.raises(af.TraceError, match="pass device='stream:0'"), af.device("stream"):
        pass


def test_weights_go_up_once_and_leave_with_their_function(uploads):
    residents = names.driver("stream:0")._residents
    gc.collect()
    before = len(residents)
    f = af.function(lambda x: x @ WEIGHTS, device="stream:0", jit=False).trace(af.Spec(["n", 3], "float32"))
    for x in X, X[:1], X:
        np.testing.assert_array_equal(f(x), x @ WEIGHTS)
    assert sorted(uploads) == [(1, 3), (2, 3), (2, 3), (3, 4)]
    del f
    gc.collect()
    assert len(residents) == before


def test_a_variable_goes_up_again_only_when_it_has_changed(uploads):
    weights = af.Variable(WEIGHTS)
    f = af.function(lambda x: x @ weights.read(), device="stream:0")
    f(X), f(X)
    assert uploads.count((3, 4)) == 1
    weights.assign(-WEIGHTS)
    np.testing.assert_array_equal(f(X), X @ -WEIGHTS)
    assert uploads.count((3, 4)) == 2


def test_a_loop_keeps_its_state_on_the_device_and_its_counter_on_the_host(uploads):
    def f(x, y):
        with af.device("stream:0"):
            return af.while_loop(lambda i, x: i < 100, lambda i, x: (i + 1, x + y), (0, x))[1]

    np.testing.assert_array_equal(af.function(f)(WEIGHTS, WEIGHTS), WEIGHTS * 101)
    assert uploads == [(3, 4), (3, 4)]


def test_gradients_follow_their_ops(device):
    def loss(x):
        with af.device(device):
            return np.square(x @ WEIGHTS).sum()

    gradient = af.function(af.grad(loss))
    np.testing.assert_allclose(gradient(X), 2 * X @ WEIGHTS @ WEIGHTS.T, rtol=1e-5)
    assert not [line for line in plan_of(gradient) if "matmul" in line and not line.startswith(device)]


def test_the_host_path_loads_no_device():
    script = """
import sys, numpy as np, asyncflow as af
af.function(lambda x: x + 1, jit=False)(np.ones(3))
devices = "cupy", "asyncflow.backends.cuda", "asyncflow.backends.simulated"
print([name for name in sys.modules if name.startswith(devices)])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_a_model_that_is_loaded_while_tracing_does_not_take_the_device(tmp_path):
    load = functools.cache(lambda: af.load("tests/importers/mlir/corpus/mlp/model.mlir"))

    def load_lazily(x):
        with af.device("stream:0"):
            load()
        return x

    af.function(load_lazily)(np.ones(2))
    af.save(tmp_path / "model.aft", load())
    assert "stream:0" not in (tmp_path / "model.aft").read_text()
