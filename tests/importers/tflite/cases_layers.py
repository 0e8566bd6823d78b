"""Dense, convolutional, recurrent, image and detection layers, in every precision."""

import itertools

import numpy as np
from flatbuffers import flexbuffers

from tests.importers.tflite.building import one, parameters, steps
from tests.importers.tflite.writer import Tensor, fixed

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


def _state(*shape, type="float32", **quantisation):
    return Tensor(type, shape, is_state=True, **quantisation)


def _lstm_weights(n, matrix, coupled=False, peepholes=False, outputs=4):
    """For 3 inputs and 4 cells."""

    def per_gate(make, count=4):
        return [None if coupled and gate == 0 else make() for gate in range(count)]

    return [
        *per_gate(lambda: matrix(4, 3)),
        *per_gate(lambda: matrix(4, outputs)),
        *per_gate(lambda: matrix(4) if peepholes else None, 3),
        *per_gate(lambda: fixed(n.normal(4))),
        *([None, None] if outputs == 4 else [matrix(outputs, 4), fixed(n.normal(outputs))]),
    ]


def recurrent(n):
    for matrix in (lambda *shape: fixed(n.normal(*shape)), n.weights):
        for time_major in (False, True):
            x = n.normal(*((5, 2, 3) if time_major else (2, 5, 3)))
            options = {"time_major": time_major, "activation": "TANH", "asymmetric": time_major}
            forwards, backwards = (
                [matrix(4, 3), matrix(4, 4), fixed(n.normal(4)), _state(2, 4)] for _ in "fb"
            )
            both = {"out": ["float32"] * (2 - time_major), "merge": time_major, **options}
            yield one("UNIDIRECTIONAL_SEQUENCE_RNN", x, *forwards, **options)
            # LiteRT 2.4 crashes on this layer when it is both quantised and time-major.
            if not (time_major and forwards[0].scale is not None):
                yield one("BIDIRECTIONAL_SEQUENCE_RNN", x, *forwards, *backwards, None, None, None, **both)
            states = [_state(2, 4) for _ in range(4)]
            yield one("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *_lstm_weights(n, matrix), *states[:2], **options)
            weights = [*_lstm_weights(n, matrix), *_lstm_weights(n, matrix, peepholes=True)]
            yield one("BIDIRECTIONAL_SEQUENCE_LSTM", x, *weights, *states, *[None] * 9, **both)
        weights = _lstm_weights(n, matrix, coupled=True, peepholes=True, outputs=2)
        norms = [None, *(fixed(n.normal(4)) for _ in range(3))]
        options = {"activation": "TANH", "cell_clip": 0.6, "projection_clip": 0.9}
        yield one(
            "UNIDIRECTIONAL_SEQUENCE_LSTM",
            n.normal(2, 5, 3),
            *weights,
            _state(2, 2),
            _state(2, 4),
            *norms,
            **options,
        )


def within_a_step(n):
    """LiteRT approximates an integer LSTM's activations in fixed point."""
    for coupled in (False, True):
        x, weights = n.quantised("int8", 2, 6, 3), _lstm_weights(n, n.weights, coupled)
        weights[11:15] = [each and n.bias(x, each, 4) for each in weights[:4]]
        scale, zero_point = parameters("int8", 0.006, 5)
        states = (
            _state(2, 4, type="int8", scale=scale, zero_point=zero_point),
            _state(2, 4, type="int16", scale=2**-12),
        )
        inner = [*(Tensor("float32", (0,)) for _ in range(4)), Tensor("int8", (0,), scale, zero_point)]
        options = {"activation": "TANH", "cell_clip": 10.0, "intermediates": inner}
        yield one(
            "UNIDIRECTIONAL_SEQUENCE_LSTM",
            x,
            *weights,
            *states,
            *[None] * 4,
            out=steps("int8", 0.006, 5),
            **options,
        )
