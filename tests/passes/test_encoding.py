"""A loaded model holds each matrix once, and nothing that reads it can tell."""

import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest

import asyncflow as af
from asyncflow import bytecode
from asyncflow.backends.cpu import weights
from asyncflow.backends.cpu.processor import compiling_for
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.ir.encoded import Encoded
from asyncflow.passes.rows import prove_rows
from tests.backends.cpu.native import random, runnable_processors, spec

TABLE, HIDDEN, IDS = random(301, 200), random(200, 200) / 14, np.array([[0, 300, -1], [33, 7, -301]])


def language_model(ids):
    return np.tanh(TABLE[ids] @ HIDDEN) @ TABLE.T


def onnx_model(body, **arrays):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> main {body}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    return model


@pytest.fixture
def path(tmp_path):
    body = """(int64[n, m] ids) => (float[n, m, 301] y) {
        rows = Gather(table, ids)  mixed = MatMul(rows, hidden)  state = Tanh(mixed)  y = MatMul(state, head)
    }"""
    onnx.save(onnx_model(body, table=TABLE, hidden=HIDDEN, head=TABLE.T), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def encoded_shapes(function):
    held = (op.attributes.get("value") for op in signature_of(function).traces[0].graph.ops)
    return sorted({each.shape for each in held if isinstance(each, Encoded)})


def test_products_and_look_ups_read_the_only_copy(path):
    function = af.load(path)["main"]
    assert encoded_shapes(function) == [(200, 200), (301, 200)]
    np.testing.assert_allclose(function(IDS)["y"], language_model(IDS), atol=1e-4)
    constants = [op.result.constant for op in function._compiled[0].executable.lowered.ops if not op.operands]
    assert sum(array.nbytes for array in {id(x): x for x in constants}.values()) < 1.2 * (
        TABLE.nbytes + HIDDEN.nbytes
    )
    assert prove_rows(signature_of(function).traces[0]).independent


def test_the_originals_are_freed(path, tmp_path, monkeypatch):
    af.save(tmp_path / "model.afb", af.load(path))
    program = bytecode.read(tmp_path / "model.afb")
    large = [op.result.constant for op in program.graphs()[0].ops if op.name == "constant"]
    owners = [weakref.ref(array.base) for array in large if array.size > 1000]
    del large
    monkeypatch.setattr(bytecode, "read", lambda path: program)
    function = af.load(tmp_path / "model.afb")["main"]
    function(IDS)
    gc.collect()
    assert len(owners) >= 2 and not any(owner() is not None for owner in owners)


def test_a_save_a_pickle_and_the_fingerprint_are_as_without_packing(path, tmp_path):
    packed, plain = af.load(path), af.load(path, jit=False)
    assert not encoded_shapes(plain["main"])
    path.write_bytes(b"overwritten")
    result = packed["main"](IDS)["y"]
    for name, module in {"packed.afb": packed, "plain.afb": plain}.items():
        af.save(tmp_path / name, module)
    assert (tmp_path / "packed.afb").read_bytes() == (tmp_path / "plain.afb").read_bytes()
    assert packed.fingerprint == plain.fingerprint
    again = pickle.loads(pickle.dumps(packed["main"]))
    assert encoded_shapes(again)
    np.testing.assert_array_equal(again(IDS)["y"], result)


def test_numpy_still_gives_the_exact_error_and_empty_results(path):
    function = af.load(path)["main"]
    with pytest.raises(af.OpError, match=r"Gather rows.*301"):
        function(IDS + 1)
    assert function(IDS[:0])["y"].shape == (0, 3, 301)


@pytest.mark.parametrize("options", [{}, {"jit": False}, {"device": "stream:0"}, {"precision": "bfloat16"}])
def test_another_function_may_call_it(path, options):
    inner = af.load(path)["main"]
    outer = af.function(lambda ids: inner(ids)["y"], **options)
    error = np.abs(outer(IDS) - language_model(IDS)).max()
    assert 1e-2 < error < 0.3 if "precision" in options else error < 1e-4


def test_models_that_differ_only_in_their_weights_are_told_apart(tmp_path):
    for name, layer in {"a.afb": lambda x: x @ HIDDEN, "b.afb": lambda x: x @ HIDDEN.T}.items():
        af.save(tmp_path / name, af.function(layer).trace(spec("n", 200)))
    layers = [af.load(tmp_path / name)["main"] for name in ("a.afb", "b.afb")]
    function = af.function(lambda rows: sum(layer(x) for layer, x in zip(layers, rows.values())))
    x, y = random(2, 3, 200)
    np.testing.assert_allclose(function({"x": x, "y": y}), x @ HIDDEN + y @ HIDDEN.T, atol=1e-4)
    np.testing.assert_allclose(function({"y": y, "x": x}), y @ HIDDEN + x @ HIDDEN.T, atol=1e-4)


def test_it_runs_on_a_processor_with_other_panels(path):
    function = af.load(path)["main"]
    with compiling_for(runnable_processors()["sse2" if "sse2" in runnable_processors() else "avx512-tiles"]):
        np.testing.assert_allclose(function(IDS)["y"], language_model(IDS), atol=1e-4)


def test_gradients_and_other_uses_get_the_elements(tmp_path):
    af.save(tmp_path / "layer.afb", af.function(lambda x: x @ HIDDEN).trace(spec("n", 200)))
    layer, x = af.load(tmp_path / "layer.afb")["main"], random(3, 200)
    assert encoded_shapes(layer)
    slope = af.function(af.grad(lambda x: (layer(x) * x).sum()))(x)
    np.testing.assert_allclose(slope, x @ (HIDDEN + HIDDEN.T), atol=1e-4)
    af.save(tmp_path / "both.afb", af.function(lambda x: (x @ HIDDEN, HIDDEN * x[0])).trace(spec("n", 200)))
    assert not encoded_shapes(af.load(tmp_path / "both.afb")["main"])


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_rounding_at_load_is_rounding_afterwards(path, precision):
    wide = af.load(path, jit=False)["main"]
    np.testing.assert_array_equal(
        af.load(path, precision=precision)["main"](IDS)["y"],
        af.function(lambda ids: wide(ids)["y"], precision=precision)(IDS),
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory in other units")
@pytest.mark.parametrize("name", ["model.onnx", "model.afb"])
def test_peak_memory_is_the_weights_and_150_mib(tmp_path, name):
    layers = "".join(f" x{at + 1} = Gemm<transB = 1>(x{at}, w{at})" for at in range(100))
    arrays = {f"w{at}": random(1024, 1024, seed=at) / 32 for at in range(100)}
    onnx.save(
        onnx_model(f"(float[n, 1024] x0) => (float[n, 1024] x100) {{{layers}}}", **arrays),
        tmp_path / "model.onnx",
    )
    af.save(tmp_path / "model.afb", af.load(tmp_path / "model.onnx", jit=False))
    script = (
        "import re, sys, numpy, asyncflow; asyncflow.load(sys.argv[1])['main'](numpy.ones((4, 1024), 'f'));"
        "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script, tmp_path / name])) < (400 + 150) * 1024


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_matrix_is_freed_as_it_is_packed_only_if_nothing_else_has_it(
    tmp_path, monkeypatch, is_shared, is_transposed
):
    matrix, x = random(9000, 40) if is_transposed else random(40, 9000), random(3, 40)
    body = f"(float[n, 40] x) => (float[n, 9000] y) {{ y = Gemm<transB = {int(is_transposed)}>(x, w) }}"
    onnx.save(onnx_model(body, w=matrix), tmp_path / "model.onnx")
    monkeypatch.setattr("asyncflow.importers.onnx.values._LARGE_BYTES", 0)
    af.save(tmp_path / "model.afb", af.load(tmp_path / "model.onnx", jit=False))
    program, freed, discard = bytecode.read(tmp_path / "model.afb"), [], weights.discard
    held = [op.result.constant[1:] for op in program.graphs()[0].ops if is_shared and op.name == "constant"]
    monkeypatch.setattr(bytecode, "read", lambda path: program)
    monkeypatch.setattr(weights, "_PART_BYTES", 1)
    monkeypatch.setattr(weights, "discard", lambda *span: freed.append(span) or discard(*span))
    loaded = af.load(tmp_path / "model.afb")["main"]
    assert encoded_shapes(loaded) == [matrix.shape] and bool(freed) != is_shared
    np.testing.assert_allclose(loaded(x)["y"], x @ (matrix.T if is_transposed else matrix), atol=1e-4)
    assert all(np.array_equal(part, matrix[1:]) for part in held)
