"""A loaded model holds each filter and integer weight once, and gets it back exactly."""

import gc
import weakref

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.backends.cpu.machine import memory
from asyncflow.backends.cpu.processor import compiling_for
from asyncflow.backends.cpu.windows.rules import winograd_method
from asyncflow.backends.cpu.windows.winograd_filters import Transformed
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.ir.encoded import Encoded
from asyncflow.passes.lower import lower
from tests.backends.cpu.native import Native, integer_processors, random, spec, spec_of
from tests.backends.cpu.windows.test_convolution import convolve

SAME = {"padding": ((1, 1), (1, 1))}
# The form that is wanted, the image, the filters and the geometry.
FLOAT_LAYERS = {
    "pointwise": ("Panels", (2, 3, 5, 500), (1, 1, 500, 67), {}),
    "strided": ("Panels", (1, 7, 6, 57), (3, 3, 57, 65), SAME | {"strides": (2, 2)}),
    "grouped": ("Panels", (2, 40, 60), (17, 20, 3 * 35), {"groups": 3, "padding": ((8, 8),)}),
    "square": ("Transformed", (2, 9, 8, 57), (3, 3, 57, 65), SAME),
    "line": ("Transformed", (1, 90, 70), (7, 70, 67), {"dilations": (2,)}),
    "column": ("Transformed", (1, 90, 1, 100), (5, 1, 100, 67), {}),
}
TARGETS = [pytest.param(x, marks=[pytest.mark.slow] * (x != "host")) for x in integer_processors()]


def reloaded(function, tmp_path, *specs):
    af.save(tmp_path / "model.afb", af.function(function).trace(*specs))
    return af.load(tmp_path / "model.afb")["main"]


def graph_of(function):
    return signature_of(function).traces[0].graph


def forms(function):
    held = (op.attributes.get("value") for op in graph_of(function).ops)
    return [type(each.form).__name__ for each in held if isinstance(each, Encoded)]


def check_held_once(layer, x, tmp_path, monkeypatch):
    """Gives the bits of the function that was saved, packs nothing more, and saves the same file again."""
    (wanted,), loaded = Native(layer, spec_of(x)).check(x), reloaded(layer, tmp_path, spec_of(x))
    if forms(loaded):
        monkeypatch.delattr(memory.Packer, "panels")
    np.testing.assert_array_equal(Native(loaded, spec_of(x)).check_between_guards(x)[0], wanted)
    af.save(tmp_path / "again.afb", loaded)
    assert (tmp_path / "again.afb").read_bytes() == (tmp_path / "model.afb").read_bytes()
    return forms(loaded)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("form", "image", "shape", "options"), FLOAT_LAYERS.values(), ids=FLOAT_LAYERS)
def test_filters(tmp_path, monkeypatch, target, form, image, shape, options):
    filters = af.constant(random(*shape))
    with compiling_for(integer_processors()[target]):
        held = check_held_once(lambda x: convolve(x, filters, options), random(*image), tmp_path, monkeypatch)
    assert held == [form]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "dtype", "zero"),
    [
        ((501, 67), "int8", 0),
        ((501, 67), "uint8", None),
        ((3, 3, 57, 65), "int8", None),
        ((3, 3, 3, 1300), "uint8", 128),
        ((1, 1, 8, 4100), "int8", -3),
    ],
)
def test_integer_weights(tmp_path, monkeypatch, target, shape, dtype, zero):
    weights = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
    each_column = random(*[1] * (len(shape) - 1), shape[-1], dtype=dtype)
    others = af.constant(weights), np.uint8(7), each_column if zero is None else np.array(zero, dtype)

    def layer(x):
        if len(shape) == 2:
            return ops.integer_matmul(x, *others)
        return ops.integer_conv(x, *others, strides=(1, 1), dilations=(1, 1), groups=1, **SAME)

    with compiling_for(cpu := integer_processors()[target]):
        held = check_held_once(layer, random(2, 3, 4, shape[-2], dtype="uint8"), tmp_path, monkeypatch)
    assert held == ["IntegerPanels"] * cpu.has("avx2")


@pytest.mark.parametrize("window", [(3, 3), (3,), (4,), (2, 5), (11,)])
def test_any_finite_filters_come_back_from_their_transform_bit_for_bit(window):
    shape, generator = (*window, 33, 70), np.random.default_rng(0)
    layer = af.function(lambda x, w: convolve(x, w, {})).trace(spec(1, *[99] * len(window), 33), spec(*shape))
    transform = winograd_method(graph_of(layer).ops[-1]).transform
    any_bits = generator.integers(0, 2**32, shape, np.uint32).view(np.float32)
    pruned = random(*shape) * (generator.random(shape) < 0.3)
    for filters in (
        np.where(np.isfinite(any_bits), any_bits, 0),
        pruned,
        random(*shape) * 1e-40,
        random(*shape),
    ):
        form = Transformed.of(filters, transform, memory.Pool(0))
        assert form.widened().tobytes() == filters.tobytes()
    assert sum(len(errors.far) for errors in form.errors) < filters.size / 10


def test_numpy_a_gradient_and_other_sizes_get_the_filters(tmp_path):
    filters, x = af.constant(random(3, 3, 64, 64) / 24), random(1, 8, 8, 64)

    def layer(x):
        return convolve(x, filters, SAME)

    def slope(function):
        return af.function(af.grad(lambda x: (function(x) * x).sum())).trace(spec_of(x))

    loaded = reloaded(layer, tmp_path, spec("b", "h", "w", 64))
    assert forms(loaded) == ["Transformed"]
    np.testing.assert_array_equal(slope(loaded)(x), slope(layer)(x))
    turned = [op.operands[1] for op in lower(graph_of(slope(loaded))).ops if op.name == "conv_transpose"]
    assert turned and all(value.constant is not None for value in turned)
    small = af.function(lambda x: loaded(x[:, :2, :2]))(x)
    np.testing.assert_allclose(small, layer(x[:, :2, :2]), atol=1e-5)
    x[0, 3, 3, 0] = np.inf
    np.testing.assert_array_equal(loaded(x), layer(x))


def test_an_error_names_the_models_own_op(tmp_path):
    filters = af.constant(random(1, 1, 512, 64))
    loaded = reloaded(lambda x: convolve(x, filters, {}), tmp_path, spec(1, 2, 2, "c"))
    assert forms(loaded) == ["Panels"]
    with pytest.raises(af.OpError, match=r"^conv failed.*don't fit the channels"):
        loaded(random(1, 2, 2, 3))


def test_filters_are_packed_only_if_one_form_suits_all_their_uses(tmp_path):
    filters, x = af.constant(random(3, 3, 64, 64) / 24), random(1, 16, 16, 64)
    for second, wanted in ((SAME, ["Transformed"]), ({"strides": (2, 2)}, [])):

        def layers(x, second=second):
            return convolve(convolve(x, filters, SAME), filters, second)

        loaded = reloaded(layers, tmp_path, spec_of(x))
        assert forms(loaded) == wanted
        np.testing.assert_allclose(loaded(x), layers(x), atol=1e-4)


def test_what_was_made_only_to_be_packed_is_freed(monkeypatch):
    sources, panels = [], memory.Packer.panels
    monkeypatch.setattr(
        memory.Packer,
        "panels",
        lambda self, x, *how: sources.append(weakref.ref(x.base)) or panels(self, x, *how),
    )
    filters, steps = random(4, 16, 32), {"strides": (2,), "dilations": (1,), "groups": 1}
    native = Native(lambda x: ops.conv_transpose(x, filters, **steps), spec(1, 9, 16))
    native.check(random(1, 9, 16))
    gc.collect()
    assert sources and not any(source() is not None for source in sources)
