"""Large initialisers are read from the file one by one."""

import io
from contextlib import suppress

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

import asyncflow as af
from asyncflow.importers.onnx.large_tensors import without_large_tensors
from tests.backends.cpu.native import random
from tests.passes.test_encoding import onnx_model

A, B, SMALL, X = random(200, 100), random(100, 200, seed=1), random(100), random(3, 200)
BODY = """(float[n, 200] x) => (float[n, 100] y, float[200, 100] kept) {
    first = Gemm<transB = 1>(x, b, small)  second = MatMul(first, b)  y = MatMul(second, a)
    kept = Identity(a)
}"""


def model():
    return onnx_model(BODY, a=A, small=SMALL, b=B)


def test_the_parts_make_up_the_model(tmp_path):
    onnx.save(model(), tmp_path / "model.onnx")
    with open(tmp_path / "model.onnx", "rb") as file:
        rest, readers = without_large_tensors(file)
        assert len(rest) < 1000 and readers.keys() == {0, 2}
        parsed = onnx.ModelProto.FromString(rest)
        for at, read in readers.items():
            parsed.graph.initializer[at].raw_data = read().tobytes()
    assert parsed == model()


@pytest.mark.parametrize("is_in_two_messages", [False, True])
def test_a_weight_may_be_needed_again_after_it_was_dropped(tmp_path, is_in_two_messages):
    first, second = model(), onnx.ModelProto()
    if is_in_two_messages:
        second.graph.initializer.append(first.graph.initializer.pop())
    (tmp_path / "model.onnx").write_bytes(first.SerializeToString() + second.SerializeToString())
    results = af.load(tmp_path / "model.onnx", jit=False)["main"](X)
    np.testing.assert_allclose(results["y"], (X @ B.T + SMALL) @ B @ A, 1e-4, 0.1)
    np.testing.assert_array_equal(results["kept"], A)


def test_damage_is_reported(tmp_path):
    whole, short = model().SerializeToString(), model()
    short.graph.initializer[0].raw_data = A.tobytes()[:-4]
    for content, reason in [(whole[:-1000], "cut short"), (short.SerializeToString(), "'a' is damaged")]:
        (tmp_path / "model.onnx").write_bytes(content)
        with pytest.raises(af.FormatError, match=reason):
            af.load(tmp_path / "model.onnx")


def test_a_damaged_file_is_never_read_otherwise_than_by_protobuf():
    whole, chance = model().SerializeToString(), np.random.default_rng(0)
    places = [whole.index(array.tobytes()) + at for array in (A, B) for at in range(-24, 0)]
    compared = 0
    for place in [*places, *range(16), *range(-16, 0)] * 3:
        damaged = bytearray(whole)
        damaged[place] = chance.integers(256)
        with suppress(ValueError, DecodeError):
            rest, readers = without_large_tensors(io.BytesIO(damaged))
            parsed = onnx.ModelProto.FromString(rest)
            for at, read in readers.items():
                parsed.graph.initializer[at].raw_data = read().tobytes()
            compared += 1
            assert parsed == onnx.ModelProto.FromString(bytes(damaged))
    assert compared > 20
