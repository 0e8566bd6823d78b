"""The CUDA device's own Python, against a test double of CuPy. None of this shows that a GPU agrees."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import asyncflow as af
from asyncflow.backends import names
from asyncflow.backends.cuda import launches
from benchmarks import gpu_engines
from tests.backends.cuda import cupy_double
from tests.backends.op_cases import SHAPED, check_elementwise, check_shaped
from tests.frontend.numpy.comparing import assert_same

WEIGHTS = np.random.default_rng(0).integers(-1, 2, (12, 4, 4)).astype(np.float32)
X = np.arange(8, dtype=np.float32).reshape(2, 4)


def products(x):
    """Needs no generated kernel, so the double computes it without g++."""
    for weights in WEIGHTS:
        x = x @ weights
    return x


def layers(ids):
    x = WEIGHTS[0][ids]
    for weights in WEIGHTS:
        x = np.tanh(x @ weights + 0.5)
    return x


@pytest.mark.parametrize(
    ("cupy", "reason"), [(None, r'pip install ".\[cuda\]"'), (cupy_double.cupy, "no GPU, or no driver")]
)
def test_asking_for_cuda_without_it_says_why(cupy, reason, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(cupy_double.runtime, "getDeviceCount", cupy_double.no_driver)
    monkeypatch.setattr(names, "_drivers", {})
    assert "cuda:0" not in af.devices()
    with pytest.raises(af.Error, match=f"there is no device 'cuda': .*{reason}"):
        af.function(products, device="cuda")


def test_a_driver_that_is_too_old_names_the_remedy(double, monkeypatch):
    monkeypatch.setattr(cupy_double.runtime, "getDeviceCount", cupy_double.no_driver)
    monkeypatch.setattr(cupy_double.runtime, "driverGetVersion", lambda: 12040)
    monkeypatch.setattr(names, "_drivers", {})
    with pytest.raises(af.Error, match=r"driver is for CUDA 12.*Update it.*\[cuda12\]"):
        af.function(products, device="cuda")


def test_the_double_shows_a_missing_event(double, monkeypatch):
    monkeypatch.setattr(cupy_double.Stream, "wait_event", lambda self, event: None)
    assert not np.array_equal(af.function(products, device="cuda:0")(X), products(X))


def test_naming_a_gpu_allocates_nothing(double, monkeypatch):
    monkeypatch.setattr(names, "_drivers", {})
    before = len(double.streams), double.free_bytes
    af.function(products, device="cuda:1").trace(X)._compiled[0].executable.prepare()
    assert af.devices()[:3] == ["cpu", "cuda:0", "cuda:1"]
    assert len(double.streams) == before[0] and double.free_bytes >= before[1]


def test_using_the_second_gpu_doesnt_open_the_first(double, monkeypatch):
    def work():
        with af.profile():
            return np.asarray(af.function(products, device="cuda:1", keep_on_device=True)(X))

    monkeypatch.setattr(double, "opened", set())
    with ThreadPoolExecutor(1) as new_thread:
        np.testing.assert_array_equal(new_thread.submit(work).result(), products(X))
    assert double.opened == {1}


def test_a_thread_that_has_a_gpu_keeps_it(double):
    cupy_double.set_device(0)
    af.function(products, device="cuda:1")(X)
    assert cupy_double.current.context == 0


def test_lent_memory_is_not_reused_while_the_borrower_has_yet_to_read_it(double):
    f = af.function(products, device="cuda:0", keep_on_device=True)
    borrower, seen = names.driver("cuda:0").device.stream(), np.zeros_like(X)
    with borrower.current():
        borrower.download(cupy_double.from_dlpack(f(X)), seen)
    for _ in range(3):
        f(X + 1)
    borrower.record().wait()
    np.testing.assert_array_equal(seen, products(X))
    assert double.calls["synchronise"] == 1


@pytest.mark.parametrize("total", [np.sum, np.cumsum])
def test_float16_is_added_up_as_on_the_host(total, double):
    """Down a column, NumPy adds one row at a time, and so the double rounds at each step as CuPy would."""
    ones = np.ones((4096, 2), np.float16)
    result = af.function(lambda x: total(x, axis=0), device="cuda:0")(ones)
    np.testing.assert_array_equal(result, af.function(lambda x: total(x, axis=0))(ones))


def test_running_out_of_pinned_memory_is_a_memory_error(double, monkeypatch):
    def refuse(size):
        raise cupy_double.CUDARuntimeError(2)

    monkeypatch.setattr(cupy_double.cupy.cuda, "alloc_pinned_memory", refuse)
    with pytest.raises(af.OpError, match=r"MemoryError.*pinned memory"):
        af.function(products, device="cuda:0")(X)


def test_cupys_kernels_are_given_only_what_cupy_takes(double, handed_back):
    """The double computes these with NumPy, so this shows nothing of CuPy's own arithmetic."""
    for dtype in "bool", "int8", "float16", "complex64":
        check_elementwise(np.dtype(dtype), "cuda:0", jit=False)
    for definition in SHAPED:
        check_shaped(definition, "cuda:1", handed_back, successes=2, modes=[False])
    assert double.calls["copy"] and not double.calls["kernel"]


def test_steady_shapes_replay_as_a_graph(double):
    f = af.function(products, device="cuda:0").trace(af.Spec(["n", 4], "float32"))
    for at in range(6):
        for x in X + at, X[:1] - at:  # Their graphs share a workspace.
            np.testing.assert_array_equal(f(x), products(x))
    assert double.calls["graph"] == 2 * (6 - launches.RUNS_BEFORE_CAPTURE)
    assert double.calls["product"] == 2 * len(WEIGHTS) * (launches.RUNS_BEFORE_CAPTURE + 1)


def test_generated_kernels_are_launched_and_captured_with_the_arguments_that_they_declare(double):
    f = af.function(layers, device="cuda:0")
    for _ in range(5):
        f(np.array([1, 2]))
    assert (double.calls["kernel"], double.calls["graph"]) == (3 * (1 + len(WEIGHTS)), 3)


def test_a_replay_notices_a_bad_index_and_the_next_one_works(device):
    f = af.function(layers, device=device)
    results = [f(np.array([1, 2])) for _ in range(5)]
    assert_same(results[0], layers(np.array([1, 2])))
    assert len({result.tobytes() for result in results}) == 1
    with pytest.raises(af.OpError, match="index 4 is out of bounds"):
        f(np.array([1, 4]))
    assert_same(f(np.array([3, 0])), layers(np.array([3, 0])))


def test_a_capture_that_fails_warns_once_and_the_function_goes_on(double, monkeypatch):
    def refuse(stream):
        stream.captured = None
        raise cupy_double.CUDARuntimeError(901)

    monkeypatch.setattr(cupy_double.Stream, "end_capture", refuse)
    f = af.function(products, device="cuda:0")
    with pytest.warns(UserWarning, match="no CUDA graph") as warned:
        for _ in range(5):
            np.testing.assert_array_equal(f(X), products(X))
    assert len(warned) == 1


@pytest.mark.parametrize(("setting", "mode"), [(None, 0), ("0", 0), ("1", 3)])
def test_tf32_is_off_unless_asked_for(setting, mode, double, monkeypatch):
    monkeypatch.setattr(names, "_drivers", {})
    monkeypatch.setattr("asyncflow.backends.cuda.libraries.CUBLAS_WORKSPACE_BYTES", 256)
    monkeypatch.delenv("CUPY_TF32", raising=False)
    if setting is not None:
        monkeypatch.setenv("CUPY_TF32", setting)
    af.function(products, device="cuda:0")(X)
    assert cupy_double.cublas.handles[-1].mode == mode


@pytest.mark.parametrize("spare", [0, X.nbytes])
def test_running_out_of_memory_is_an_op_error_and_the_next_call_works(spare, double, monkeypatch):
    f = af.function(products, device="cuda:0")
    f(X)
    with monkeypatch.context() as patch:
        patch.setattr(double, "free_bytes", spare)
        with pytest.raises(af.OpError, match=r"failed at .*test_device.py.*Out of memory"):
            f(X)
    np.testing.assert_array_equal(f(X), products(X))


@pytest.mark.parametrize("memory", [2, 13], ids=["the GPU's own", "managed"])
def test_a_foreign_array_comes_in_without_a_copy_after_the_work_that_makes_it(memory, double):
    stream = names.driver("cuda:1").device.stream()
    foreign = stream.upload(X)
    foreign.__dlpack_device__ = lambda: (memory, 1)
    f = af.function(products, device="cuda:1", keep_on_device=True)
    f(X)
    double.calls.clear()
    with stream.current():
        kept = f(foreign)
    assert not double.calls["copy"] and kept.__dlpack_device__() == (2, 1)
    np.testing.assert_array_equal(kept.__dlpack__().values, products(X))


def test_two_gpus_reduce_and_are_profiled(double):
    f = af.replicate(lambda x: af.all_reduce(x @ WEIGHTS[0], "sum"), ["cuda:0", "cuda:1"]).trace(X)
    with af.profile() as profile:
        result = af.function(lambda x: f(x), jit=False)(X)
    np.testing.assert_array_equal(result, np.tile((X @ WEIGHTS[0]).sum(axis=0), (2, 1)))
    assert {"cuda:0 compute", "cuda:1 compute"} <= {event.lane for event in profile._events}


@pytest.mark.slow
def test_the_benchmarks_jobs_give_the_hosts_answers(running_double):
    for job, sizes in (gpu_engines.minilm, (2, 8)), (gpu_engines.pipeline, (5000,)):
        on_gpu, on_host = (job("asyncflow", device, *sizes) for device in ("cuda:0", "cpu"))
        for _ in range(launches.RUNS_BEFORE_CAPTURE + 1):
            assert_same(np.asarray(on_gpu()), np.asarray(on_host()))
    assert running_double.calls["graph"] == 1
