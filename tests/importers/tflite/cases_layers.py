"""Dense, convolutional, recurrent, image and detection layers, in every precision."""

import itertools
import struct

import numpy as np
from flatbuffers import flexbuffers

from tests.importers.tflite.building import one, steps
from tests.importers.tflite.writer import Operator, Subgraph, Tensor, fixed, given

GEOMETRIES = [
    {"padding": "SAME", "stride_h": 1, "stride_w": 1},
    {"padding": "SAME", "stride_h": 2, "stride_w": 3, "activation": "RELU6"},
    {"padding": "VALID", "stride_h": 2, "stride_w": 1, "activation": "RELU"},
]
DILATED = {"padding": "SAME", "stride_h": 1, "stride_w": 1, "dilation_h": 2, "dilation_w": 3}


def _precisions(n, x_shape, weights_shape, axis):
    """An input, weights, a bias and a result for each way in which a layer is quantised."""
    count = weights_shape[axis]
    for weights in (fixed(n.normal(*weights_shape)), n.weights(*weights_shape, axis=axis)):
        yield n.normal(*x_shape), weights, fixed(n.normal(count)), "float32"
    for dtype, weights_type in [("int8", "int8"), ("int16", "int8"), ("int8", "int4")]:
        x, weights = n.quantised(dtype, *x_shape), n.weights(*weights_shape, axis=axis, type=weights_type)
        yield x, weights, n.bias(x, weights, count), steps(dtype)
    x, weights = n.quantised("uint8", *x_shape), fixed(n.stored("uint8", *weights_shape), 0.004, 120)
    yield x, weights, n.bias(x, weights, count), steps("uint8")


def dense(n):
    for options in [{}, {"activation": "RELU", "keep_dims": True, "asymmetric": True}]:
        for x, weights, bias, out in _precisions(n, (4, 3, 16), (12, 16), 0):
            yield one("FULLY_CONNECTED", x, weights, bias, out=out, **options)
    yield one("FULLY_CONNECTED", n.normal(2, 2, 3), n.normal(4, 6), None)
    yield one("FULLY_CONNECTED", n.normal(6), fixed(n.normal(4, 6)), None, keep_dims=True)
    yield one("FULLY_CONNECTED", np.zeros((2, 6), np.float32), n.weights(4, 6), None, asymmetric=True)
    yield one("FULLY_CONNECTED", n.normal(3, 6), n.weights(4, 6), None)
    yield one("FULLY_CONNECTED", n.quantised("int8", 16, 6), n.weights(16, 6), None, out=steps("int8"))
    for adjoint_x, adjoint_y in itertools.product((False, True), repeat=2):
        yield one(
            "BATCH_MATMUL", n.normal(2, 1, 3, 3), n.normal(4, 3, 3), adjoint_x=adjoint_x, adjoint_y=adjoint_y
        )
        yield one(
            "BATCH_MATMUL", n.normal(2, 5, 5), n.weights(5, 5), adjoint_x=adjoint_x, asymmetric=adjoint_y
        )
    for dtype in ("int8", "int16"):
        yield one(
            "BATCH_MATMUL", n.quantised(dtype, 2, 9, 8), n.quantised(dtype, 2, 8, 7), out=steps(dtype, 0.3)
        )
    yield one("RFFT2D", n.normal(2, 3, 6), [4, 4], out="complex64")


def ties(n):
    """Rows of a quantised table, whose zero points and steps often fall halfway."""
    rows = n.integers(-127, 128, 64, 16).astype(np.float32)
    rows[::2, :2] = -127, 127
    rows *= np.abs(n.normal(64, 1))
    for asymmetric in (False, True):
        yield one("FULLY_CONNECTED", rows, n.weights(4, 16), None, asymmetric=asymmetric)


def convolutions(n):
    for geometry in [*GEOMETRIES, DILATED]:
        for x, weights, bias, out in _precisions(n, (2, 5, 6, 3), (4, 3, 2, 3), 0):
            yield one("CONV_2D", x, weights, bias, out=out, **geometry)
        for x, weights, bias, out in _precisions(n, (2, 5, 6, 2), (1, 3, 2, 4), 3):
            yield one("DEPTHWISE_CONV_2D", x, weights, bias, out=out, depth_multiplier=2, **geometry)
    yield one("CONV_2D", n.normal(2, 4, 4, 3), n.weights(4, 2, 2, 3), fixed(n.normal(4)), **GEOMETRIES[0])
    yield one(
        "CONV_2D", n.normal(1, 4, 4, 4), fixed(n.normal(6, 2, 2, 2)), fixed(n.normal(6)), **GEOMETRIES[0]
    )
    for geometry in [*GEOMETRIES, DILATED]:
        yield one(
            "CONV_3D",
            n.normal(1, 3, 4, 5, 2),
            fixed(n.normal(2, 3, 2, 2, 3)),
            fixed(n.normal(3)),
            stride_d=2,
            **geometry,
        )


def transposed_convolutions(n):
    for geometry, size in zip(GEOMETRIES, [(3, 4), (5, 12), (8, 5)]):
        for x, weights, bias, out in _precisions(n, (2, 3, 4, 2), (3, 3, 2, 2), 0):
            if weights.type != "int4":
                yield one("TRANSPOSE_CONV", [2, *size, 3], weights, x, bias, out=out, **geometry)
        filters, x = fixed(n.normal(1, 3, 2, 3, 2)), n.normal(2, 2, 3, 4, 2)
        yield one("CONV_3D_TRANSPOSE", [2, 3, *size, 3], filters, x, out="float32", stride_d=2, **geometry)
    yield one(
        "TRANSPOSE_CONV",
        np.int32([2, 5, 12, 3]),
        fixed(n.normal(3, 3, 2, 2)),
        n.normal(2, 3, 4, 2),
        out="float32",
        **GEOMETRIES[1],
    )


def pooling(n):
    for geometry in GEOMETRIES:
        window = {"window_h": 3, "window_w": 2, **geometry}
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
            for x in (
                n.normal(2, 5, 6, 2),
                *(n.quantised(t, 2, 5, 6, 2) for t in ("int8", "uint8", "int16")),
            ):
                yield one(name, x, **window)
        yield one("L2_POOL_2D", n.normal(2, 5, 6, 2), **window)


def images(n):
    for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        for options in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
            for x in (
                n.normal(2, 4, 5, 2),
                n.quantised("int8", 2, 4, 5, 2),
                n.quantised("int16", 1, 4, 5, 1),
            ):
                yield one(name, x, [7, 3], **options)
            yield one(name, n.normal(1, 4, 5, 1), np.int32([1, 9]), **options)
        yield one(name, n.quantised("uint8", 1, 3, 3, 2), [6, 6], half_pixel_centers=True)
    for x in (lambda: n.normal(4, 2, 4, 4), lambda: n.quantised("int8", 4, 2, 4, 4)):
        yield one("SPACE_TO_DEPTH", x(), block_size=2)
        yield one("DEPTH_TO_SPACE", x(), block_size=2)
        yield one("SPACE_TO_BATCH_ND", x(), [2, 3], [[1, 1], [0, 2]])
        yield one("BATCH_TO_SPACE_ND", x(), [2, 2], [[1, 0], [2, 1]])
    yield one("SPACE_TO_BATCH_ND", n.normal(2, 5, 2), [3], [[1, 0]])
    yield one("BATCH_TO_SPACE_ND", n.normal(6, 2, 2), [3], [[0, 1]])


def detection(n):
    corners = n.positive(20, 2)
    boxes, scores = np.concatenate([corners, corners + n.positive(20, 2)], 1), n.positive(20)
    for limit in (4, 30):
        yield one("NON_MAX_SUPPRESSION_V4", boxes, scores, limit, 0.2, 0.5, out=["int32", "int32"])
        for sigma in (0.0, 0.3):
            yield one(
                "NON_MAX_SUPPRESSION_V5",
                boxes,
                scores,
                limit,
                0.4,
                0.5,
                sigma,
                out=["int32", "float32", "int32"],
            )
    for regular, per_box, total in [(False, 1, 5), (False, 2, 3), (True, 1, 5), (True, 1, 40)]:
        options = {
            "max_detections": total, "max_classes_per_detection": per_box, "detections_per_class": 4,
            "use_regular_nms": regular, "nms_score_threshold": 0.8, "nms_iou_threshold": 0.3,
            "num_classes": 3, "y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0,
        }  # fmt: skip
        operands = n.normal(1, 20, 4), n.positive(1, 20, 4), fixed(n.positive(20, 4))
        custom = bytes(flexbuffers.Dumps(options))
        yield one(
            "CUSTOM:TFLite_Detection_PostProcess", *operands, out=["float32"] * 4, custom_options=custom
        )


def block_wise(n):
    def weights(rows, columns):
        scales = fixed((n.positive(rows, columns // 32) / 50).astype(np.float16))
        return fixed(n.integers(-8, 8, rows, columns, dtype="int8"), type="int4", blocks=(scales, 32))

    yield one("FULLY_CONNECTED", n.normal(3, 96), weights(8, 96), fixed(n.normal(8)))
    yield one("FULLY_CONNECTED", n.normal(2, 2, 64), weights(4, 64), None, keep_dims=True, asymmetric=True)
    yield one("EMBEDDING_LOOKUP", np.int32([4, 0, 4]), weights(5, 64), out="float32")


def segmenters(n):
    """MediaPipe's ops, which LiteRT runs through XNNPACK."""
    for padding in (1, 2):
        operands = n.normal(1, 3, 4, 2), fixed(n.normal(3, 2, 2, 2)), fixed(n.normal(3))
        options, out = struct.pack("<3I", padding, 2, 2), Tensor("float32", (1, 6, 8, 3))
        yield one("CUSTOM:Convolution2DTransposeBias", *operands, out=out, custom_options=options)
    x, y = given(n.normal(1, 4, 6, 2)), Tensor("float32", (1, 4, 6, 2))
    pooled, options = (
        [Tensor("float32", (1, 2, 3, 2)) for _ in range(2)],
        struct.pack("<10I", 2, 2, 2, 2, 2, *[0] * 5),
    )
    operators = [
        Operator("CUSTOM:MaxPoolingWithArgmax2D", [x], pooled, custom_options=options),
        Operator("CUSTOM:MaxUnpooling2D", pooled, [y], custom_options=options),
    ]
    yield [Subgraph([x], [y], operators)]
