"""Convolution, pooling, resizing, boxes, colours, quantisation and recurrent cells."""

import io
from itertools import product

import numpy as np
import tensorflow as tf
from PIL import Image

from tests.importers.tensorflow.ops.building import FLOATS, apply, f32, graph, i32, op, texts

PADDINGS = ("SAME", "VALID")
EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 1, 0, 0]}


def _each(*sizes):
    return [1, *sizes, 1]


def _channels_first(name, x, *operands, **attributes):
    """TensorFlow's CPU kernels lack most of these, so XLA answers."""
    compiled = tf.function(lambda *fed: apply(name, *fed, **attributes), jit_compile=True)
    return graph(name, compiled, x, *operands).never_empty()


def convolutions(n):
    x, volume = n(2, 7, 6, 4), n(2, 4, 5, 4, 3)
    for padding, (stride, rate) in product(PADDINGS, [(1, 1), (2, 1), (1, 2)]):
        geometry = {"strides": _each(stride, stride), "dilations": _each(rate, rate), "padding": padding}
        yield op("Conv2D", x, n(3, 2, 4, 5), **geometry)
        if rate == 1:
            yield op("DepthwiseConv2dNative", x, n(3, 2, 4, 2), **geometry)
            yield op("Conv3D", volume, n(3, 2, 1, 3, 4), strides=_each(stride, 1, stride), padding=padding)
    yield op("Conv2D", x, n(3, 3, 4, 5), strides=_each(3, 1), **EXPLICIT)
    yield op("DepthwiseConv2dNative", x, n(3, 3, 4, 1), strides=_each(1, 1), **EXPLICIT)
    yield op("Conv2D", x, n(3, 3, 2, 6), strides=_each(1, 1), padding="SAME").never_empty()
    yield op("Conv2D", x, n(3, 3, 3, 6), strides=_each(1, 1), padding="SAME").failing()
    for dtype in (*FLOATS[1:], "int32"):
        yield op(
            "Conv2D",
            n(2, 3, 3, 1, dtype=dtype),
            n(1, 2, 1, 3, dtype=dtype),
            strides=_each(1, 1),
            padding="SAME",
        )
    yield op("Conv", x, n(3, 3, 4, 3), strides=_each(2, 1), padding="SAME")
    yield op(
        "Conv", n(2, 3, 4, 4, 1), n(3, 3, 1, 3), strides=_each(1, 1), padding="VALID", batch_dims=2
    ).never_empty()
    # One image only: with more, TensorFlow's fused kernels disagree with its own plain ones.
    mirrored = {"mode": "REFLECT", "strides": _each(2, 1), "padding": "VALID"}
    yield op(
        "FusedPadConv2D", x[:1], [[0, 0], [1, 2], [2, 0], [0, 0]], n(3, 3, 4, 3), **mirrored
    ).never_empty()
    for aligned in (False, True):
        widths = [[0, 0], [1, 1], [0, 1], [0, 0]]
        yield op(
            "FusedResizeAndPadConv2D",
            x[:1],
            [9, 8],
            widths,
            n(3, 3, 4, 3),
            resize_align_corners=aligned,
            **mirrored,
        ).never_empty()
    first = {"strides": [1, 1, 2, 2], "padding": "SAME", "data_format": "NCHW"}
    yield _channels_first("Conv2D", n(2, 4, 5, 6), n(3, 2, 4, 3), **first)
    yield _channels_first("DepthwiseConv2dNative", n(2, 4, 5, 6), n(3, 2, 4, 2), **first)
    yield _channels_first("MaxPool", n(2, 4, 5, 6), ksize=[1, 1, 3, 2], **first)
    yield _channels_first("AvgPool", n(2, 4, 5, 6), ksize=[1, 1, 3, 2], **first)
    yield _channels_first("DepthToSpace", n(2, 8, 2, 3), block_size=2, data_format="NCHW")
    yield _channels_first(
        "DepthwiseConv2dNative", x, n(3, 2, 4, 2), strides=[1] * 4, dilations=_each(2, 2), padding="SAME"
    )


def transposed_convolutions(n):
    for padding, stride, size in product(PADDINGS, [1, 2], [6, 7]):
        small = -(-(size - 2 * (padding == "VALID")) // stride)
        geometry = {"strides": _each(stride, stride), "padding": padding}
        yield op(
            "Conv2DBackpropInput", [2, size, size, 3], n(3, 3, 3, 4), n(2, small, small, 4), **geometry
        ).never_empty()
        yield op(
            "DepthwiseConv2dNativeBackpropInput",
            [1, size, size, 3],
            n(3, 3, 3, 2),
            n(1, small, small, 6),
            **geometry,
        ).never_empty()
    yield op(
        "Conv2DBackpropInput",
        i32([1, 4, 5, 3]),
        n(3, 3, 3, 4),
        n(1, 5, 4, 4),
        strides=_each(1, 1),
        **EXPLICIT,
    )
    yield op("Conv2DBackpropInput", [6, 6], n(1, 1, 3, 4), n(2, 2, 2, 4), strides=_each(3, 3), padding="SAME")
    yield op(
        "Conv3DBackpropInputV2",
        [1, 4, 3, 4, 2],
        n(3, 2, 2, 2, 3),
        n(1, 2, 3, 2, 3),
        strides=_each(2, 1, 2),
        padding="SAME",
    ).never_empty()


def pools(n):
    x, volume = n(2, 7, 6, 4), n(2, 4, 5, 4, 3)
    for padding, stride in product(PADDINGS, [1, 2]):
        geometry = {"strides": _each(stride, 3), "padding": padding}
        for name in ("MaxPool", "AvgPool"):
            yield op(name, x, ksize=_each(3, 2), **geometry)
            yield op(f"{name}3D", volume, ksize=_each(3, 2, 2), strides=_each(stride, 2, 1), padding=padding)
        yield op("MaxPoolV2", x, _each(2, 3), **geometry)
        yield op(
            "MaxPoolWithArgmax", x, ksize=_each(3, 2), include_batch_in_index=stride == 1, **geometry
        ).never_empty()
        yield op("ExtractImagePatches", x, ksizes=_each(3, 2), rates=_each(stride, 1), **geometry)
        yield op("Dilation2D", x, n(3, 2, 4), rates=_each(1, stride), **geometry)
        yield op(
            "ExtractVolumePatches",
            volume,
            ksizes=_each(2, 3, 1),
            strides=_each(stride, 1, 2),
            padding=padding,
        )
    for dtype in ("float16", "float64", "int32", "uint8"):
        yield op(
            "MaxPool", n(1, 3, 3, 2, dtype=dtype), ksize=_each(2, 2), strides=_each(2, 2), padding="SAME"
        )
    yield op(
        "AvgPool", n(1, 3, 3, 2, dtype="float16"), ksize=_each(2, 2), strides=_each(2, 2), padding="SAME"
    )
    yield op("MaxPool", x, ksize=_each(3, 3), strides=_each(2, 2), **EXPLICIT)
    yield op("MaxPool", x, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID").never_empty()
    yield op("LRN", x)
    yield op("LRN", x, depth_radius=1, bias=2.0, alpha=0.1, beta=0.75)


def blocks(n):
    for dtype in ("float32", "int32"):
        yield op("SpaceToDepth", n(2, 4, 6, 3, dtype=dtype), block_size=2)
        yield op("DepthToSpace", n(2, 2, 3, 8, dtype=dtype), block_size=2)
    yield op("SpaceToDepth", n(1, 3, 4, 1), block_size=2).failing()
    yield op("SpaceToBatchND", n(2, 5, 4, 3), [3, 2], [[1, 0], [0, 2]])
    yield op("SpaceToBatchND", n(1, 5, 3), [2], i32([[0, 1]]))
    yield op("BatchToSpaceND", n(12, 2, 3, 3), [3, 2], i32([[1, 0], [0, 2]]))
    yield op("SpaceToBatch", n(2, 3, 4, 1), [[1, 0], [0, 0]], block_size=2)
    yield op("BatchToSpace", n(4, 2, 2, 3), [[0, 1], [1, 0]], block_size=2)


def resizing(n):
    x = n(2, 5, 4, 3)
    for name, size in product(["ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor"], [[9, 3], [1, 8]]):
        for centres in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
            yield op(name, x, size, **centres)
    for name in ("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor", "ResizeArea"):
        yield op(name, n(1, 3, 7, 1, dtype="uint8"), i32([5, 3]))
        yield op(name, x, i32([0, 3])).failing()
    yield op("ResizeArea", x, [3, 7], align_corners=True)
    kernels = [
        "lanczos1",
        "lanczos3",
        "lanczos5",
        "gaussian",
        "box",
        "triangle",
        "keyscubic",
        "mitchellcubic",
    ]
    for kernel, antialias in product(kernels, [True, False]):
        yield op(
            "ScaleAndTranslate",
            x,
            [3, 7],
            f32([0.6, 1.75]),
            f32([0.2, -0.6]),
            kernel_type=kernel,
            antialias=antialias,
        )
    boxes = f32([[0, 0, 1, 1], [0.2, 0.9, 0.7, 0.1], [-0.3, 0.1, 1.2, 0.6]])
    for method, size in product(["bilinear", "nearest"], [[3, 4], [1, 2]]):
        yield op("CropAndResize", x, boxes, i32([1, 0, 1]), size, method=method, extrapolation_value=2.0)
    yield op("CropAndResize", x, boxes, i32([2, 0, 1]), [2, 2]).failing()
    turns = f32([[0.9, -0.42, 1.1, 0.42, 0.9, -2.3, 0, 0], [1.3, 0.1, -5.2, 0, 1.1, 3.3, 0.02, 0.01]])
    for how, mode in product(["NEAREST", "BILINEAR"], ["CONSTANT", "REFLECT", "WRAP", "NEAREST"]):
        yield op("ImageProjectiveTransformV3", x, turns, [6, 5], f32(3), interpolation=how, fill_mode=mode)
    yield op("ImageProjectiveTransformV2", x, turns[:1], [4, 4], interpolation="BILINEAR")


def _file(pixels, format, mode=None, **options):
    frames, file = [Image.fromarray(frame) for frame in pixels], io.BytesIO()
    frames[0].convert(mode).save(file, format, append_images=frames[1:], save_all=len(frames) > 1, **options)
    return texts(file.getvalue())


def files(n):
    colour, grey, clear = (n.below(256, 1, 11, 18, *depth, dtype="uint8") for depth in [(3,), (), (4,)])
    photo, film = _file(colour, "JPEG"), _file(n.below(256, 3, 4, 5, 3, dtype="uint8"), "GIF")
    for options in ({}, {"channels": 1}, {"dct_method": "INTEGER_ACCURATE"}, {"fancy_upscaling": False}):
        yield op("DecodeJpeg", photo, **options)
    yield op("DecodeJpeg", _file(colour, "JPEG", progressive=True, subsampling=0), channels=3)
    for channels in (0, 3):
        yield op("DecodeJpeg", _file(grey, "JPEG"), channels=channels)
    pictures = [_file(pixels, "PNG") for pixels in (colour, grey, clear, grey.astype("uint16") * 251)]
    for picture, channels in product(
        [*pictures, _file(colour, "PNG", "P"), _file(clear, "PNG", "LA")], [0, 1, 3, 4]
    ):
        yield op("DecodePng", picture, channels=channels)
    yield op("DecodeJpeg", pictures[0], channels=3)
    yield op("DecodeBmp", _file(colour, "BMP"))
    yield op("DecodeGif", film)
    for file, expand in product(
        [photo, film, pictures[2], _file(colour, "WEBP", lossless=True)], [True, False]
    ):
        yield op("DecodeImage", file, channels=3, expand_animations=expand)
    for file, dtype in product([photo, pictures[0], film, _file(colour, "BMP")], ["float32", "uint16"]):
        yield op("DecodeImage", file, dtype=dtype)
    for damaged in (b"", b"not an image", photo.item()[:-200], pictures[0].item()[:-200]):
        yield op("DecodeImage", texts(damaged), channels=3).failing()


def colours(n):
    x = n.between(0, 1, 2, 3, 4, 3)
    x[0, 0, :2] = [[0, 0, 0], [0.5, 0.5, 0.5]]
    yield op("RGBToHSV", x)
    yield op("HSVToRGB", x)
    for amount in (0.3, -0.8):
        yield op("AdjustHue", x, f32(amount))
        yield op("AdjustSaturation", x, f32(1 + amount))
        yield op("AdjustContrastv2", x, f32(1 + amount))


def boxes(n):
    corners = n.between(0, 0.6, 2, 20, 3, 2)
    every, scores = (
        np.concatenate([corners, corners + n.between(0.2, 0.6, 2, 20, 3, 2)], -1),
        n.between(0, 1, 2, 20, 3),
    )
    some = every[0, :, 0], scores[0, :, 0]
    yield op("NonMaxSuppression", *some, i32(5), iou_threshold=0.3)
    yield op("NonMaxSuppressionV2", some[0][:, [2, 3, 0, 1]], some[1], 50, f32(0.2))
    yield op("NonMaxSuppressionV3", *some, 50, 0.4, f32(0.5))
    yield op("NonMaxSuppressionV3", *some, 50, f32(1.5), 0.0).failing()
    for padded in (False, True):
        yield op("NonMaxSuppressionV4", *some, 15, 0.2, 0.1, pad_to_max_output_size=padded)
        for sigma in (0.0, 0.5):
            yield op("NonMaxSuppressionV5", *some, 18, 0.3, 0.2, sigma, pad_to_max_output_size=padded)
        for own in (every, every[:, :, :1]):
            yield op(
                "CombinedNonMaxSuppression",
                own,
                scores,
                3,
                12,
                0.3,
                0.2,
                pad_per_class=padded,
                clip_boxes=padded,
            ).never_empty()
    yield op("NonMaxSuppressionWithOverlaps", n.between(0, 1, 6, 6), n(6), 4, 0.6, -1.0)


def quantisation(n):
    x = 3 * n(5, 3)
    for bits in ({}, {"num_bits": 4, "narrow_range": True}):
        yield op("FakeQuantWithMinMaxArgs", x, **bits)
        yield op("FakeQuantWithMinMaxVars", x, f32(-0.7), f32(2.1), **bits)
        yield op("FakeQuantWithMinMaxVarsPerChannel", x, f32([-1, 0.5, -3]), f32([1, 2, -1]), **bits)
        for name in ("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4"):
            yield op(name, x, 0.0, 0.0, **bits).never_empty()
            yield op(name, x, f32(-1), f32(2), range_given=True, **bits)
            yield op(name, x, [0.0] * 3, [0.0] * 3, axis=1, **bits).never_empty()
    yield op(
        "QuantizeAndDequantizeV2", x, 0.0, 4.0, range_given=True, signed_input=False, round_mode="HALF_UP"
    )
    yield op("QuantizeAndDequantizeV3", x, -2.0, 3.0, i32(5))


def cells(n):
    def lstm():
        return n(2, 4), n(2, 4), n(7, 16), n(4), n(4), n(4), n(16)

    for options in ({}, {"use_peephole": True, "cell_clip": 0.5}):
        yield op("LSTMBlockCell", n(2, 3), *lstm(), **options).never_empty()
        yield op("BlockLSTM", 5, n(5, 2, 3), *lstm(), forget_bias=0.5, **options)
        yield op("BlockLSTMV2", 5, n(5, 2, 3), *lstm(), **options)
    yield graph("BlockLSTM", lambda *fed: apply("BlockLSTM", 3, *fed).h, n(5, 2, 3), *lstm()).never_empty()
    yield op("GRUBlockCell", n(2, 3), n(2, 4), n(7, 8), n(7, 4), n(8), n(4)).never_empty()


def random_numbers(n):
    seed, key, counter = i32([7, -3]), np.uint64([12345]), np.uint64([2**64 - 2, 5])
    for name, dtype in product(["Uniform", "Normal"], FLOATS):
        yield op(f"StatelessRandom{name}", [3, 3], seed, dtype=dtype)
        yield op(f"StatelessRandom{name}V2", i32([2, 3, 5]), key, counter, 1, dtype=dtype).never_empty()
    for dtype in ("int32", "int64"):
        low, high = np.array(-5, dtype), np.array(1000, dtype)
        yield op("StatelessRandomUniformInt", [7], seed, low, high)
        yield op("StatelessRandomUniformIntV2", [7], key, counter, 3, low, high)
        yield op("StatelessRandomUniformFullInt", [5], seed, dtype=dtype)
        yield op("StatelessRandomUniformFullIntV2", [5], key, counter, 1, dtype=dtype)
        yield op("RandomUniformInt", [7], low, high, seed=1, seed2=2)
    for name in ("RandomUniform", "RandomStandardNormal"):
        yield op(name, i32([3, 5]), dtype=tf.float32, seed=4, seed2=9).never_empty()
    yield op("Multinomial", n(1, 5), 9, seed=1, seed2=2)
    yield op("StatelessMultinomial", n(3, 5), 9, [1, 2], output_dtype=tf.int32)
    yield op("StatelessRandomGetAlg")
    yield op("StatelessRandomGetKeyCounter", seed)
    yield op("StatelessRandomGetKeyCounterAlg", seed)
