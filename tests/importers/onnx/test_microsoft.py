"""The `com.microsoft` ops, which ONNX Runtime's optimisers and quantisers write."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow import onnx_backend
from tests.importers.onnx.peer import assert_agrees, case, floats, ints, one_node, reals, session_of, whole

TOKENS, IMAGE, VECTOR = floats(2, 3, 16), floats(2, 4, 5, 6), floats(16)
OTHERS = [floats(2, 3, 16, seed=seed) for seed in (1, 2)]
MASK = ints([1, 1, 1], [1, 1, 0], dtype=np.int32)
IDS = ints([1, 4, 2], [0, 3, 3], dtype=np.int32)
PROJECTION = floats(16, 48) / 4, floats(48)
TURNS = np.cos(floats(9, 4)), np.sin(floats(9, 4))
BYTES = whole(np.uint8, 2, 4, 5, 6)
UNITS = np.float32(0.05), np.uint8(120)
WIDER = np.float32(0.11), np.uint8(100)
# Seven bits keep the peer's int8 kernels from saturating on older processors.
WEIGHTS = whole(np.int8, 16, 48) // 2


def ms(op, *inputs, **settings):
    return case(f"com.microsoft.{op}", *inputs, **settings)


def grouped(new, past, *later, **settings):
    """Four query heads on two key heads."""
    rows = 1 if new > 1 and past else 2
    heads = [floats(rows, new, count * 16, seed=seed) for seed, count in enumerate((4, 2, 2))]
    cache = [floats(rows, 2, past, 16, seed=seed) for seed in (0, 1)]
    lengths = np.full(rows, past + new - 1, np.int32), np.int32(past + new)
    return ms(
        "GroupQueryAttention",
        *heads,
        *cache,
        *lengths,
        *later,
        num_heads=4,
        kv_num_heads=2,
        outputs=3,
        given=7,
        **settings,
    )


FLOATS = [
    ms("Gelu", TOKENS),
    *(ms(op, TOKENS, VECTOR) for op in ("BiasGelu", "FastGelu")),
    ms("QuickGelu", TOKENS, alpha=1.5),
    ms("FusedMatMul", TOKENS, OTHERS[0], alpha=0.5, transB=1),
    ms("FusedMatMul", floats(3, 2, 4), floats(2, 3, 5), transA=1, transBatchA=1),
    ms("FusedGemm", TOKENS[0], *PROJECTION, activation="LeakyRelu", activation_alpha=0.2),
    ms("FusedConv", IMAGE, floats(3, 4, 2, 2), floats(3), floats(2, 3, 4, 5), activation="Relu"),
    ms("FusedConv", IMAGE, floats(3, 4, 2, 2), activation="Clip", activation_params=[0.0, 2.0]),
    ms("NhwcMaxPool", BYTES, kernel_shape=[2, 2]),
    ms(
        "SkipLayerNormalization", TOKENS, OTHERS[0], VECTOR, VECTOR / 2, -VECTOR, outputs=["y", "", "", "sum"]
    ),
    ms("SkipSimplifiedLayerNormalization", TOKENS, OTHERS[0], VECTOR, outputs=["y", "", "", "sum"]),
    case("SimplifiedLayerNormalization", TOKENS, VECTOR, axis=-1, epsilon=1e-3),
    ms(
        "EmbedLayerNormalization",
        IDS,
        MASK,
        *(floats(n, 16) for n in (5, 4, 2)),
        VECTOR,
        -VECTOR,
        MASK,
        outputs=2,
    ),
    ms(
        "QEmbedLayerNormalization",
        IDS,
        MASK,
        *(whole(np.uint8, *n, 16) for n in ([5], [4], [2], [], [])),
        MASK,
        *[UNITS[0]] * 5,
        *[UNITS[1]] * 5,
        outputs=2,
    ),
    ms("Attention", TOKENS, *PROJECTION, num_heads=2),
    ms("Attention", TOKENS, *PROJECTION, MASK, None, floats(2, 2, 3, 3), num_heads=2, scale=0.2),
    ms("Attention", TOKENS, *PROJECTION, MASK.sum(1, np.int32), num_heads=4),
    ms("Attention", TOKENS, *PROJECTION, ints(3, 2, 1, 0, dtype=np.int32), num_heads=4),
    ms(
        "Attention",
        TOKENS,
        *PROJECTION,
        None,
        floats(2, 2, 2, 4, 8),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    ms(
        "QAttention",
        whole(np.uint8, 2, 3, 16),
        WEIGHTS,
        floats(48),
        *reals(0.01, 0.01),
        MASK,
        UNITS[1],
        np.int8(0),
        num_heads=2,
    ),
    ms("MultiHeadAttention", TOKENS, *OTHERS, floats(48), MASK, num_heads=2),
    ms("MultiHeadAttention", TOKENS, floats(2, 2, 5, 8), floats(2, 2, 5, 8, seed=1), num_heads=2),
    ms(
        "MultiHeadAttention",
        TOKENS,
        *OTHERS,
        None,
        None,
        None,
        *floats(2, 2, 2, 4, 8),
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    ms("RotaryEmbedding", TOKENS, IDS.astype(np.int64), *TURNS),
    ms("RotaryEmbedding", floats(2, 2, 3, 8), ints(2), *TURNS, interleaved=1),
    ms("RotaryEmbedding", TOKENS, ints(2), *TURNS, num_heads=1, rotary_embedding_dim=8),
    grouped(3, 0),
    grouped(1, 4, softcap=2.0),
    grouped(3, 4, local_window_size=2),
    grouped(1, 4, np.cos(floats(9, 8)), np.sin(floats(9, 8)), do_rotary=1),
    ms("MatMulNBits", TOKENS, whole(np.uint8, 5, 1, 8), floats(5), K=16, N=5, block_size=16),
    ms(
        "MatMulNBits",
        floats(2, 40),
        whole(np.uint8, 5, 3, 8),
        floats(15),
        whole(np.uint8, 10),
        K=40,
        N=5,
        block_size=16,
    ),
    *(
        ms(
            "MatMulBnb4",
            floats(2, 9),
            whole(np.uint8, 23),
            floats(3),
            K=9,
            N=5,
            block_size=16,
            quant_type=kind,
        )
        for kind in (0, 1)
    ),
    ms("GatherBlockQuantized", whole(np.uint8, 5, 16), IDS, floats(5, 2), given=2, block_size=16),
    ms(
        "MatMulIntegerToFloat",
        whole(np.uint8, 3, 16),
        WEIGHTS,
        UNITS[0],
        floats(48),
        UNITS[1],
        None,
        floats(48),
    ),
    ms("DynamicQuantizeMatMul", TOKENS, WEIGHTS, floats(48) / 50, None, floats(48)),
    ms(
        "QGemm",
        whole(np.uint8, 3, 16),
        *UNITS,
        WEIGHTS,
        np.float32(0.01),
        np.int8(0),
        whole(np.int16, 48).astype(np.int32),
    ),
    ms("CDist", TOKENS[0], OTHERS[0][0], metric="euclidean"),
    ms("Inverse", floats(2, 3, 3)),
    ms("Pad", TOKENS, ints(0, 1, 0, 0, 0, 2), reals(3)),
    ms("Unique", reals(2, 1, 1, 3, 2), outputs=3),
    ms("Trilu", TOKENS, upper=0),
]
# Rounding may differ by a step.
QUANTISED = [
    *(ms(op, BYTES, *UNITS, BYTES[0, 0], *WIDER, *WIDER) for op in ("QLinearAdd", "QLinearMul")),
    ms("QLinearSigmoid", BYTES, *UNITS, np.float32(1 / 256), np.uint8(0)),
    ms("QLinearSoftmax", BYTES, *UNITS, np.float32(1 / 256), np.uint8(0), axis=1),
    ms("QLinearLeakyRelu", BYTES, *UNITS, *WIDER, alpha=0.2),
    ms("QLinearGlobalAveragePool", BYTES, *UNITS, *UNITS, channels_last=1),
    ms("QLinearAveragePool", BYTES, *UNITS, *WIDER, kernel_shape=[2, 3], pads=[1, 0, 0, 1]),
    ms("QLinearConcat", *WIDER, BYTES, *UNITS, BYTES, *WIDER, axis=1),
    ms("QLinearWhere", BYTES > 99, BYTES, *UNITS, BYTES, *WIDER, *WIDER),
]


@pytest.mark.parametrize(("op", "inputs", "settings"), FLOATS)
def test_agrees_with_onnx_runtime(op, inputs, settings):
    assert_agrees(*one_node(op, *inputs, **settings))


@pytest.mark.parametrize(("op", "inputs", "settings"), QUANTISED)
def test_is_within_a_step_of_onnx_runtime(op, inputs, settings):
    model, arguments = one_node(op, *inputs, **settings)
    if op.endswith("Softmax"):
        model.graph.node[0].attribute.add(name="opset", i=13, type="INT")
    (got,), (want,) = (
        onnx_backend.run_model(model, arguments, jit=False),
        session_of(model).run(None, arguments),
    )
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got.astype(int), want.astype(int), 0, 1, strict=True)


def test_an_option_that_is_missing_is_refused():
    model, _ = one_node("com.microsoft.Attention", TOKENS, *PROJECTION, num_heads=2, do_rotary=1)
    with pytest.raises(af.UnsupportedError, match="'do_rotary' is not supported"):
        onnx_backend.prepare(model)


def test_a_model_optimised_for_one_processor_is_refused_with_the_remedy():
    with pytest.raises(af.UnsupportedError, match=r"nchwc\.ReorderInput.*ORT_ENABLE_EXTENDED"):
        onnx_backend.prepare(one_node("com.microsoft.nchwc.ReorderInput", IMAGE)[0])
