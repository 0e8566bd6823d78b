"""Recurrent layers, in every precision."""

import itertools
from functools import partial

from tests.importers.tflite.building import like, one, steps
from tests.importers.tflite.writer import Subgraph, Tensor, fixed, given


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


def single_steps(n):
    """Two ops share the state, so that the second starts from what the first left."""

    def twice(name, make_input, *operands, **options):
        (first,), (second,) = (one(name, make_input(), *operands, **options) for _ in range(2))
        return [Subgraph(first.inputs + second.inputs, second.outputs, first.operators + second.operators)]

    for matrix, asymmetric in [
        (lambda *shape: fixed(n.normal(*shape)), False),
        (n.weights, False),
        (n.weights, True),
    ]:
        options = {"activation": "TANH", "asymmetric": asymmetric}
        x = partial(n.normal, 2, 3)
        yield twice("RNN", x, matrix(4, 3), matrix(4, 4), fixed(n.normal(4)), _state(2, 4), **options)
        yield twice("LSTM", x, *_lstm_weights(n, matrix), _state(2, 4), _state(2, 4), **options)
        weights = _lstm_weights(n, matrix, coupled=True, peepholes=True, outputs=2)
        norms = [None, *(fixed(n.normal(4)) for _ in range(3))]
        yield twice("LSTM", x, *weights, _state(2, 2), _state(2, 4), *norms, cell_clip=0.6, **options)
        for rank, bias in [(1, None), (2, fixed(n.normal(3)))]:
            yield twice("SVDF", x, matrix(6, 3), matrix(6, 5), bias, _state(2, 30), rank=rank, **options)
    times, bias = fixed(n.stored("int16", 6, 5) // 8, 0.001), fixed(n.integers(-9999, 9999, 3), 1e-6)
    operands = n.weights(6, 3), times, bias, _state(2, 30, type="int16", scale=0.001)
    yield twice(
        "SVDF", partial(n.quantised, "int8", 2, 3), *operands, rank=2, activation="RELU", out=steps("int8")
    )


def _integer_lstm(n, name, x, coupled, peepholes, outputs, norms, cell_scale=2**-12, is_narrow=False):
    weights = _lstm_weights(n, n.weights, coupled, peepholes, outputs)
    weights[8:11] = [each and fixed(n.stored("int16", 4), 2e-5) for each in weights[8:11]]
    spread = 10**7 if norms else 5000
    weights[11:15] = [each and fixed(n.integers(-spread, spread, 4), 1e-7) for each in weights[:4]]
    weights[16] = weights[16] and fixed(n.integers(-999, 999, outputs), 1e-5)
    gains = [each and fixed(n.stored("int16", 4), 4e-5) if norms else None for each in weights[:4]]
    hidden = _state(2, outputs, type="int8", scale=0.006, zero_point=5)
    inner = [Tensor("int16", (0,), 2e-4) if norms else Tensor("float32", (0,)) for _ in range(4)]
    inner.append(Tensor("int8", (0,), *((0.006, 5) if outputs == 4 else (0.007, -9))))
    if is_narrow:
        inner = [Tensor("int8", (0,), (3e-4, 0.02, 0.004)[at % 3], at - 5) for at in range(12)]
    operands = x, *weights, hidden, _state(2, 4, type="int16", scale=cell_scale), *gains
    options = {"activation": "TANH", "cell_clip": 1.5, "projection_clip": 0.4, "intermediates": inner}
    return one(name, *operands, out=steps("int8", 0.006, 5), **options)


def integer_lstms(n):
    sequence = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    for extras in itertools.product((False, True), (False, True), (4, 3), (False, True)):
        yield _integer_lstm(n, sequence, n.quantised("int8", 2, 6, 3), *extras)
    for cell_scale in (2**-15, 2**-11, 2**-9):
        yield _integer_lstm(n, sequence, n.quantised("int8", 2, 6, 3), False, False, 4, False, cell_scale)
    yield _integer_lstm(n, "LSTM", n.quantised("int8", 2, 3), False, True, 4, True)
    yield _integer_lstm(n, "LSTM", n.quantised("int8", 2, 3), True, False, 3, True, 2**-15, is_narrow=True)


def basic_cells(n):
    options = {"activation": "TANH", "is_basic": True}
    operands = n.normal(2, 3), n.normal(2, 4), fixed(n.normal(16, 7)), fixed(n.normal(16)), n.normal(2, 4)
    yield one("LSTM", *operands, out=["float32"] * 4, **options)
    x, hidden = (given(n.stored("uint8", 2, size), 2**-7, 128) for size in (3, 4))
    weights, cell = fixed(n.stored("uint8", 16, 7), 0.02, 120), given(n.stored("int16", 2, 4) // 4, 2**-11)
    results = [like(hidden), like(cell), like(x), Tensor("int16", None, 2**-12)]
    yield one("LSTM", x, hidden, weights, n.bias(x, weights, 16), cell, out=results, **options)
