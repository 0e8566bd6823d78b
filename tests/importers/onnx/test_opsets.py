"""Each opset's own meaning of an op, and corners that the standard's cases leave out."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow import onnx_backend
from asyncflow.importers.onnx.registry import NEWEST_OPSETS
from tests.importers.onnx.peer import assert_agrees, case, floats, ints, one_node, reals, texts, whole

CUBE, IMAGE = floats(2, 3, 4), floats(2, 4, 7, 6)
CHANNELS = [np.abs(floats(4, seed=seed)) for seed in range(4)]
NONE = reals()


def recurrent(op, gates, directions=1, **settings):
    weights = [floats(directions, gates * 3, size) / 2 for size in (4, 3)]
    rest = floats(directions, gates * 6), ints(5, 0, 2, dtype=np.int32), floats(directions, 3, 3)
    return case(op, floats(5, 3, 4), *weights, *rest, hidden_size=3, outputs=2 + (op == "LSTM"), **settings)


OLDER = [
    *(case(op, CUBE, opset=11) for op in ("Softmax", "LogSoftmax", "Hardmax")),
    case("Softmax", IMAGE, opset=7, axis=2),
    case("Softmax", CUBE, opset=12, axis=0),
    case("Softmax", CUBE, opset=13, axis=1),
    case("Clip", CUBE, opset=7, min=-0.5),
    case("Clip", CUBE, None, np.float32(0.5), opset=11),
    case("Slice", CUBE, opset=9, starts=[1, -3], ends=[1000, -1], axes=[0, 2]),
    case("Slice", CUBE, ints(-1), ints(-1000), ints(1), ints(-2), opset=10),
    case("Pad", CUBE, opset=7, pads=[0, 1, -1, 1, 0, 2], value=1.5),
    case("Pad", CUBE, opset=10, pads=[0, 1, 2, 0, 2, 1], mode="reflect"),
    case("Split", CUBE, opset=7, outputs=2, axis=2, split=[1, 3]),
    case("Split", CUBE, opset=13, outputs=2, axis=-1),
    case("Split", CUBE, opset=18, outputs=2, axis=1, num_outputs=2),
    case("Squeeze", floats(1, 3, 1), opset=11, axes=[-1]),
    case("Squeeze", floats(1, 3, 1), opset=7),
    case("Unsqueeze", CUBE, opset=11, axes=[-1, 0]),
    case("TopK", CUBE, opset=9, outputs=2, k=2, axis=1),
    case("TopK", CUBE, ints(3), opset=10, outputs=2),
    *(
        case(f"Reduce{kind}", np.abs(CUBE), opset=11, axes=[-1, 0], keepdims=0)
        for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
    ),
    case("ReduceMean", CUBE, opset=13),
    case("Dropout", CUBE, opset=7, ratio=0.9),
    case("OneHot", ints(0, -1, 2, 5), np.int64(3), reals(-1, 2), opset=11, axis=0),
    case("Scatter", floats(3, 3), ints([1, 0, 2]), floats(1, 3), opset=9),
    case("BatchNormalization", IMAGE, *CHANNELS, opset=7),
    case("BatchNormalization", CUBE, *(np.abs(floats(3, 4, seed=n)) for n in range(4)), opset=7, spatial=0),
    case("GroupNormalization", IMAGE, *CHANNELS[:2], opset=21, num_groups=2),
    case("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 1.5]),
    case("Upsample", IMAGE, reals(1, 1, 2.5, 3), opset=9, mode="linear"),
    case("Resize", IMAGE, reals(1, 1, 0.6, 1.7), opset=10),
    case("Resize", IMAGE, reals(1, 1, 0.6, 1.7), opset=10, mode="linear"),
    case("Resize", IMAGE, NONE, NONE, ints(2, 4, 3, 11), opset=11),
    case(
        "Resize",
        IMAGE,
        NONE,
        reals(1, 1, 2, 0.5),
        opset=11,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    ),
    case("RoiAlign", IMAGE, reals([0, 1, 4, 5], [2, 2, 2.5, 9]), ints(1, 0), opset=10, output_height=2),
    case("RoiAlign", IMAGE, reals([0, 1, 4, 5], [2, 2, 2.5, 9]), ints(1, 0), opset=16, output_height=2),
    # Regions of no width, of many samples, and outside the image.
    case("RoiAlign", IMAGE, reals([1, 1, 1, 4], [0, 0, 5, 6], [20, 9, 22, 12]), ints(1, 0, 1), opset=16),
    case("GridSample", IMAGE, floats(2, 3, 3, 2), opset=16, mode="bilinear"),
    case("GridSample", IMAGE, floats(2, 3, 3, 2), opset=16, mode="bicubic", padding_mode="border"),
    case("DFT", floats(2, 6, 4, 1), opset=17),
    case("DFT", floats(2, 6, 4, 1), opset=20),
    case("DepthToSpace", IMAGE, opset=7, blocksize=2),
    case("QuantizeLinear", CUBE, np.float32(0.01), opset=10),
    case("MeanVarianceNormalization", IMAGE, opset=9, axes=[1, 2]),
    case("MeanVarianceNormalization", IMAGE, opset=8),
    case("MeanVarianceNormalization", IMAGE, opset=8, across_channels=1),
    case("MeanVarianceNormalization", IMAGE, opset=8, normalize_variance=0),
    case("Shrink", CUBE, opset=9, bias=0.2),
    *(case(op, CUBE, opset=8, alpha=2.0, beta=0.5) for op in ("Affine", "ScaledTanh", "ParametricSoftplus")),
    case("Scale", CUBE, opset=8, scale=3.0),
    case("ImageScaler", IMAGE, opset=8, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0]),
    case("Crop", IMAGE, opset=8, border=[1, 2, 0, 3]),
    case("Crop", IMAGE, opset=8, border=[1, 2, 0, 0], scale=[3, 2]),
    case("DynamicSlice", CUBE, ints(1), ints(-1), ints(2), opset=9),
]
CORNERS = [
    case("Div", ints(7, -7, 7, -7), ints(2, 2, -2, -2), given=2),
    case("Pow", ints(3, -2, 2), ints(3, 3, 0), given=2),
    case("Cast", reals(1.5, -2.7, 1e10, np.nan, -np.inf), to=8),
    case("Cast", texts("1.5", "-3e2", "INF"), to=1),
    case("Reshape", floats(0, 4), ints(0, 2, 2)),
    case("Reshape", CUBE, ints(0, -1), given=2),
    case("Expand", floats(3, 1), ints(2, 1, 0), given=2),
    case("Tile", CUBE, ints(2, 0, 1), given=2),
    case("Range", np.int64(10), np.int64(3), np.int64(-3), given=3),
    case("Gather", texts("a", "", "é"), ints([-1, 0]), given=2),
    case("Gather", floats(3, 2), np.zeros((0, 2), np.int64), given=2),
    case("ReduceMax", floats(2, 0), ints(1)),
    case("ReduceSum", CUBE, ints(-1, 0), given=1, keepdims=0),
    case("ReduceMean", ints([-7, 2], [3, 4]), ints(1)),
    case("ArgMax", reals([1, 3, 3], [2, 2, 1]), axis=1, select_last_index=1),
    case("TopK", ints([2, 1, 2, 1]), ints(3), outputs=2, largest=0),
    case("Unique", texts("b", "a", "b"), outputs=4, sorted=0),
    case("MatMul", floats(4), floats(2, 4, 3), given=2),
    case("MatMul", floats(2, 0), floats(0, 3), given=2),
    case("Einsum", floats(2, 3, 3), floats(3, 4), equation="...ii, ik -> ...k"),
    case("Conv", IMAGE, floats(6, 2, 3, 2), floats(6), group=2, strides=[2, 3], auto_pad="SAME_LOWER"),
    case(
        "Conv",
        floats(1, 2, 4, 5, 3),
        floats(3, 2, 2, 2, 1),
        given=2,
        kernel_shape=[2, 2, 1],
        dilations=[2, 1, 1],
        pads=[1, 0, 0, 0, 2, 1],
    ),
    case(
        "ConvTranspose",
        IMAGE,
        floats(4, 3, 3, 2),
        group=2,
        strides=[2, 3],
        output_padding=[1, 2],
        pads=[1, 0, 2, 1],
    ),
    case("ConvTranspose", IMAGE, floats(4, 1, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", IMAGE, floats(4, 1, 3, 3), strides=[2, 2], output_shape=[14, 12]),
    case("MaxPool", IMAGE, outputs=2, kernel_shape=[3, 2], strides=[2, 3], pads=[1, 1, 1, 0], ceil_mode=1),
    case(
        "AveragePool",
        IMAGE,
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
        ceil_mode=1,
        count_include_pad=1,
    ),
    case("AveragePool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    case("Resize", IMAGE, None, None, ints(3, 4), axes=[2, 3], mode="cubic", antialias=1),
    case("LayerNormalization", IMAGE.astype(np.float16), floats(7, 6).astype(np.float16), axis=2),
    case("MatMulInteger", whole(np.uint8, 3, 600), whole(np.uint8, 600, 2), np.uint8(3), np.uint8(250)),
    case("AffineGrid", floats(1, 2, 3), ints(1, 3, 4, 1)),
    case("AffineGrid", floats(1, 3, 4), ints(1, 3, 4, 2, 3), align_corners=1),
    case("Attention", floats(1, 2, 1, 4), *floats(2, 1, 1, 3, 4), opset=23, given=3),
    case(
        "Attention",
        *floats(3, 1, 3, 8),
        floats(1, 1, 3, 3) > -1,
        opset=23,
        given=4,
        q_num_heads=2,
        kv_num_heads=2,
    ),
    case(
        "Attention",
        *floats(3, 2, 1, 1, 4),
        None,
        *floats(2, 2, 1, 5, 4),
        opset=23,
        given=6,
        outputs=3,
        is_causal=1,
    ),
    case("RotaryEmbedding", floats(1, 1, 1, 4), *floats(2, 5, 2), ints([3]), opset=23, given=4),
    case("SoftmaxCrossEntropyLoss", floats(1, 3, 1), ints([2]), given=2, reduction="none"),
    case("CenterCropPad", floats(1, 5), ints(4, 1), given=2),
    case("MaxRoiPool", IMAGE, reals([1, 0, 1, 4, 5], [0, 2, 2, 2, 9]), pooled_shape=[2, 3]),
    recurrent("RNN", 1, activations=["Relu"], clip=1.0),
    recurrent("GRU", 3, direction="reverse"),
    recurrent("GRU", 3, 2, direction="bidirectional", linear_before_reset=1, opset=7),
    recurrent("LSTM", 4, 2, direction="bidirectional"),
    recurrent(
        "LSTM",
        4,
        input_forget=1,
        activations=["HardSigmoid", "Tanh", "Softsign"],
        activation_alpha=[0.3],
        activation_beta=[0.4],
    ),
]


@pytest.mark.parametrize(("op", "inputs", "settings"), OLDER + CORNERS)
def test_agrees_with_onnx_runtime(op, inputs, settings):
    tolerance = 2e-3 if inputs[0].dtype == np.float16 else 1e-4
    assert_agrees(*one_node(op, *inputs, **settings), rtol=tolerance)


def run(*inputs, **settings):
    return onnx_backend.run_model(*one_node(*inputs, **settings), jit=False)[0]


def test_group_normalisation_had_a_scale_per_group_until_opset_21():
    scale, bias = reals(2, 3), reals(-1, 1)
    np.testing.assert_allclose(
        run("GroupNormalization", IMAGE, scale, bias, num_groups=2, opset=18),
        run("GroupNormalization", IMAGE, scale.repeat(2), bias.repeat(2), num_groups=2, opset=21),
    )


def test_one_hot_had_no_negative_indices_until_opset_11():
    assert run("OneHot", ints(-1, 1), np.int64(2), ints(0, 1), opset=9).tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(("k", "given"), [(5, 1), (5, 2), (-1, 2)])
def test_top_k_says_when_k_does_not_fit_the_axis(k, given, jit):
    with pytest.raises(af.Error, match="k must be from 0 to the size of the axis"):
        onnx_backend.run_model(*one_node("TopK", CUBE, ints(k), outputs=2, given=given), jit=jit)


def test_the_broadcasting_from_before_opset_7_is_refused():
    with pytest.raises(
        af.UnsupportedError, match=r"attribute '(axis|broadcast)' is not supported at opset 6"
    ):
        run("Add", floats(3, 3), floats(3), opset=6, broadcast=1, axis=0)


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(af.UnsupportedError, match="Relu of opset 999"):
        run("Relu", CUBE, opset=999)


def test_a_newer_opset_is_refused_only_for_the_ops_that_it_changed(monkeypatch):
    monkeypatch.setitem(NEWEST_OPSETS, "", 13)
    assert run("Neg", reals(2), opset=14).tolist() == [-2]
    with pytest.raises(af.UnsupportedError, match="Relu of opset 14"):
        run("Relu", CUBE, opset=14)


@pytest.mark.parametrize("op", ["Relu", "Mish"], ids=["converter", "function_body"])
def test_an_unknown_attribute_is_refused(op):
    with pytest.raises(af.UnsupportedError, match="attribute 'slope'"):
        run(op, CUBE, slope=0.1)
