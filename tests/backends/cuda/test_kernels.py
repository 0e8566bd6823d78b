"""Generated CUDA at the sizes where its form changes. `stream` compiles it, and `double` runs it."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.backends.cuda import libraries, source
from asyncflow.backends.cuda.expressions import RULES
from asyncflow.backends.plans import DevicePlan, Gemm
from tests.backends.cuda import kernel_checks
from tests.frontend.numpy.comparing import assert_same


def floats(*shape, dtype=np.float32):
    return (np.random.default_rng(len(shape)).integers(-8, 9, shape) / 4).astype(dtype)


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def attention(x, weights):
    q, k, v = (np.reshape(x @ w + 1, (*x.shape[:2], 2, -1)).transpose(0, 2, 1, 3) for w in weights)
    mixed = (softmax(q @ k.mT / 8) @ v).transpose(0, 2, 1, 3).reshape(x.shape) + x
    return (mixed - mixed.mean(axis=-1, keepdims=True)) / np.sqrt(mixed.var(axis=-1, keepdims=True) + 1e-5)


def convolved(groups):
    geometry = {"strides": (2, 1), "dilations": (1, 2), "padding": ((1, 0), (2, 1)), "groups": groups}
    return lambda x, filters: ops.conv(x, filters, **geometry)


def pooled(reduce):
    geometry = {"window": (3, 2), "strides": (2, 1), "dilations": (1, 2), "padding": ((1, 0), (2, 1))}
    return lambda x: ops.pool(x, reduce=reduce, **geometry)


CASES = {
    **{f"softmax-{n}": (softmax, floats(11, n)) for n in (2, 5, 127, 129, 1030)},
    "long-sum": (lambda x: (x.sum(), x.max(axis=1), x[:, :20480].sum(axis=1)), floats(2, 21001)),
    "column-sums": (lambda x: (x.sum(axis=0), x.argmax(axis=0), x.min(axis=(0, 2))), floats(5, 3, 7)),
    "unrolled": (lambda x, bias: np.tanh(x + bias)[::-1], floats(257, 1025), floats(1025)),
    "strided": (lambda x: x.transpose(2, 0, 1)[::-2, :, 1:] * np.arange(2), floats(4, 3, 5)),
    "joined": (lambda x: np.pad(np.concatenate([x, x * 2], axis=1), ((1, 0), (0, 2))), floats(3, 4)),
    "indexed": (lambda x, i: (x[i].sum(axis=-1), x[i, i], x[:, i[0]]), floats(5, 40), np.array([[4, -5, 0]])),
    "empty-cache": (
        lambda past, x: np.concatenate([past.mT * 2, x], axis=1) + 1,
        floats(2, 3, 0),
        floats(2, 4, 3),
    ),
    "empty-result": (lambda x: (x[:0] @ x.T, x[:, 5:], x + 1), floats(2, 3)),
    "attention": (attention, floats(2, 5, 8), list(floats(3, 8, 8))),
    "one-row": (attention, floats(1, 1, 8), list(floats(3, 8, 8))),
    "transposed-products": (
        lambda a, b: (a.T @ b, b.T @ a[:, ::2], a[::-1] @ a.T),
        floats(4, 6),
        floats(4, 3),
    ),
    "stacked-products": (
        lambda a, b: (a @ b, b.mT @ a.mT),
        *(floats(*s, dtype=float) for s in [(2, 1, 3, 4), (5, 4, 2)]),
    ),
    "integer-product": (lambda a: (a @ a.T, a @ a[0]), floats(3, 4, dtype=np.int8) * 50),
    **{f"conv-{g}": (convolved(g), floats(2, 6, 5, 4), floats(3, 2, 4 // g, 8)) for g in (1, 2, 4)},
    **{f"pool-{reduce}": (pooled(reduce), floats(2, 6, 5, 4)) for reduce in ("max", "sum")},
}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_gives_numpys_answer(name, device, handed_back):
    function, *arguments = CASES[name]
    assert_same(af.function(function, device=device)(*arguments), function(*arguments))
    assert not handed_back


def test_a_sample_of_the_kernels_runs_on_the_double(running_double, handed_back):
    """The slow tests run every case there. As one function, these take g++ only one run."""
    sample = [
        CASES[name] for name in ("softmax-129", "long-sum", "strided", "indexed", "attention", "conv-2")
    ]

    def all_of_them(arguments):
        return [function(*own) for (function, *_), own in zip(sample, arguments)]

    arguments = [own for _, *own in sample]
    assert_same(af.function(all_of_them, device="cuda:0")(arguments), all_of_them(arguments))
    assert running_double.calls["kernel"] > len(sample) and not handed_back


@pytest.fixture
def plans(monkeypatch):
    made, make = [], DevicePlan.__init__
    monkeypatch.setattr(DevicePlan, "__init__", lambda self, *given: made.append(self) or make(self, *given))
    return made


def test_one_plan_serves_every_batch_and_length(device, handed_back, plans):
    weights = list(floats(3, 8, 8))
    f = af.function(lambda x: attention(x, weights), device=device).trace(af.Spec(["b", "n", 8], "float32"))
    for shape in (2, 5), (1, 1), (3, 40), (1, 7):
        assert_same(f(floats(*shape, 8)), attention(floats(*shape, 8), weights))
    assert len(plans) == 1 and not handed_back


def test_long_rows_and_stretched_sizes_each_take_one_more_plan(device, handed_back, plans):
    f = af.function(lambda x, y: (x * y).sum(axis=1), device=device)
    f.trace(af.Spec(["n", "m"], "float32"), af.Spec(["k", "m"], "float32"))
    for n, k, m, count in (
        (2, 2, 9, 1),
        (0, 0, 9, 1),
        (2, 2, 0, 1),
        (2, 2, 20480, 2),
        (3, 3, 17001, 2),
        (3, 1, 5, 3),
        (4, 1, 6, 3),
    ):
        x, y = floats(n, m), floats(k, m)
        assert_same(f(x, y), (x * y).sum(axis=1))
        assert len(plans) == count
    assert not handed_back


def test_indices_may_be_64_bits_wide(device, monkeypatch):
    monkeypatch.setattr(source, "MAX_NARROW_INDEX", 0)
    assert_same(af.function(softmax, device=device)(floats(3, 9)), softmax(floats(3, 9)))


def test_subnormal_floats_survive_a_fused_kernel(device):
    tiny = np.array([1e-40, -1e-45], np.float32)
    np.testing.assert_array_equal(af.function(lambda x: x * 2, device=device)(tiny), tiny * 2)


def launches_of(function, *shapes):
    traced = af.function(function).trace(*(af.Spec(shape, "float32") for shape in shapes))
    plan = DevicePlan(RULES, traced._compiled[0].executable.lowered, frozenset(), frozenset())
    return kernel_checks.launches_of(plan, measure=int)


def test_a_layer_is_a_product_and_one_kernel_whatever_the_batch():
    def layer(x, w):
        return softmax(np.tanh(x @ w + 1))

    small, large = (launches_of(layer, (rows, 8), (8, 300)) for rows in (2, 5000))
    assert (small[0], large[0], len(small), len(large)) == (Gemm, Gemm, 2, 2)
    assert small[1].source == large[1].source


def test_a_huge_array_gets_wide_indices_and_a_long_sum_many_blocks():
    (launch,) = launches_of(lambda x: x + 1, (2**32,))
    assert {type(number) for number in launch.arguments} == {source.Pointer, np.int64}
    kernel_checks.compile_for_hopper([launch.source])
    assert [launch.grid for launch in launches_of(lambda x: x.sum(), (2**24,))] == [(4096,), (1,)]


def test_nvrtc_refuses_what_is_not_cuda():
    with pytest.raises(af.Error, match=r"(?s)NVRTC refused.*undefined"):
        libraries.cubin("__global__ void f() { nonsense(); }", "sm_90")
