"""A real transformer, from our bytecode, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import asyncflow as af
from asyncflow.backends.cpu.llvm.compiler import counts
from asyncflow.runtime.segments.instructions import Native

SHAPES = [(1, 1), (1, 16), (3, 37), (16, 128)]


def padded_sentences(batch, length):
    generator = np.random.default_rng([batch, length])
    lengths = generator.integers(1, max(length, 2), batch)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = generator.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


@pytest.fixture(scope="module")
def original():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture(scope="module")
def bytecode(original, tmp_path_factory):
    path = tmp_path_factory.mktemp("minilm") / "minilm.afb"
    af.save(path, af.load(original))
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def expected(original):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(original, options, ["CPUExecutionProvider"])
    return {shape: session.run(["last_hidden_state"], padded_sentences(*shape))[0] for shape in SHAPES}


@pytest.mark.parametrize(
    ("jit", "shapes"),
    [(True, SHAPES), (False, SHAPES[:-1]), pytest.param(False, SHAPES[-1:], marks=pytest.mark.slow)],
)
def test_it_agrees_with_onnx_runtime(bytecode, expected, jit, shapes):
    encode = af.load(bytecode, jit=jit)["main"]
    for shape in shapes:
        result = encode(**padded_sentences(*shape))["last_hidden_state"]
        np.testing.assert_allclose(result, expected[shape], rtol=0, atol=1e-4, strict=True)


def test_a_new_size_compiles_nothing_and_stays_native(bytecode, monkeypatch):
    monkeypatch.setattr(Native, "_fallback", property(lambda self: pytest.fail("ops ran on NumPy")))
    encode = af.load(bytecode)["main"]
    encode(**padded_sentences(2, 9))
    (instruction,) = encode._compiled[0].executable._direct.instructions
    before = counts.compiled, counts.loaded, len(instruction.cluster._programs)
    for shape in [(1, 1), (1, 16), (3, 37), (7, 1), (1, 512)]:
        assert encode(**padded_sentences(*shape))["last_hidden_state"].shape == (*shape, 384)
    assert (counts.compiled, counts.loaded, len(instruction.cluster._programs)) == before
