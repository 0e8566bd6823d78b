"""Products that read a matrix from before it was repeated or scaled."""

import numpy as np
import pytest
from onnx import parser

import asyncflow as af
from tests.backends.cpu.conftest import target  # noqa: F401
from tests.backends.cpu.native import Native, random, spec


def repeated(x, count):
    batch, heads, length, size = x.shape
    wide = np.broadcast_to(x[:, :, None], (batch, heads, count, length, size))
    return wide.reshape(batch, heads * count, length, size)


def attention(q, k, v):
    scores = (q * 0.5) @ (repeated(k, 3).transpose(0, 1, 3, 2) * 0.5)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return (powers / powers.sum(-1, keepdims=True)) @ repeated(v, 3)


def test_grouped_queries_copy_neither_keys_nor_values(target):  # noqa: F811
    native = Native(attention, spec("b", 6, "s", 24), *[spec("b", 2, "t", 24)] * 2)
    scaling, pipeline = native.kernels
    assert pipeline.startswith("pipeline") and "copy" not in scaling + pipeline
    for batch, new, seen in [(1, 1, 1), (2, 1, 33), (1, 2, 1031), (3, 17, 70)]:
        keys, values = (random(batch, 2, seen, 24, seed=seed) for seed in (1, 2))
        native.check_between_guards(random(batch, 6, new, 24), keys, values)


def with_a_row_set(x):
    x = x.copy()
    x[0] = 7
    return x


OTHERS = {
    "tiled": lambda a, b: (
        a @ np.broadcast_to(b[:, None], (b.shape[0], 3, *b.shape[1:])).reshape(a.shape[0], 6, *b.shape[2:])
    ),
    "repeated rows": lambda a, b: a[:, :2] @ np.repeat(b[:, :, :4], 2, axis=2),
    "one matrix on the left": lambda a, b: a[:1, :1] @ repeated(b, 3),
    "a part of the copy": lambda a, b: a[:, 1:] @ repeated(b, 3)[:, 1:],
    "written after the copy": lambda a, b: a @ with_a_row_set(repeated(b, 3)),
    "scaled and used again": lambda a, b: (lambda x: (a[:, :2] @ x, x))(b * 3),
    "scaled by a row": lambda a, b: a[:, :2] @ (b * np.arange(9, dtype="f4")),
    "scaled into range": lambda a, b: (a[:, :2] * 1e25) @ ((b * 1e25) * 1e-30),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_copies_and_scales_give_numpys_answer(name):
    arrays = random(2, 6, 5, 8), random(2, 2, 8, 9)
    Native(OTHERS[name], spec(2, 6, "m", 8), spec(2, 2, 8, 9)).check_between_guards(*arrays)


def test_an_expand_to_another_inputs_size_stays_in_one_run_of_native_code(tmp_path):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        main (float[a, 4] x, float[b, 4] y) => (float[c, 4] z) {
            size = Shape(y)
            first = Exp(x)
            wide = Expand(first, size)
            z = Tanh(wide)
        }""")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    f = af.load(tmp_path / "m.onnx")["main"]
    assert f._compiled[0].executable.describe().count("native") == 1
    for a, b in [(3, 3), (1, 3), (3, 1)]:
        expected = np.tanh(np.exp(random(a, 4))) + np.zeros((b, 4))
        np.testing.assert_allclose(f(random(a, 4), random(b, 4))["z"], expected, rtol=1e-5)
    with pytest.raises(af.OpError, match="broadcast"):
        f(random(2, 4), random(3, 4))
