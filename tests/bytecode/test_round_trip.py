import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncflow as af
from asyncflow import bytecode, ops
from asyncflow.ir import CHAIN, STRING, Graph, Location, Resource, SequenceType, TensorType, dims, tensor
from asyncflow.ir.dtypes import DTYPES, frozen
from asyncflow.ops.builder import Builder
from tests.bytecode.programs import (
    HOME,
    everything,
    exported,
    held,
    holding,
    main_of,
    opened,
    through_bytes,
    through_text,
)

both_forms = pytest.mark.parametrize("reloaded", [through_bytes, through_text])
FLOAT32 = DTYPES["float32"]

texts = st.text(st.characters(exclude_categories=()), max_size=6) | st.sampled_from(
    ["\ud83d\ude00", "a//b", "nan"]
)
floats = st.binary(min_size=8, max_size=8).map(lambda bits: struct.unpack("d", bits)[0]) | st.floats()
sizes = st.integers(0, 2**63 - 1) | texts.map(dims.symbol)
tensor_types = st.builds(
    tensor, st.none() | st.lists(sizes, max_size=3), st.sampled_from(list(DTYPES.values()))
)
attributes = st.recursive(
    st.one_of(
        st.sampled_from(
            [None, True, False, CHAIN, SequenceType(tensor([2], STRING), True), *DTYPES.values()]
        ),
        st.integers(-(2**63), 2**64 - 1),
        floats,
        texts,
        st.binary(max_size=6),
        tensor_types,
    ),
    lambda items: st.lists(items, max_size=3).map(tuple),
    max_leaves=8,
)


def exactly(value):
    if isinstance(value, tuple):
        return [exactly(item) for item in value]
    return type(value), struct.pack("d", value) if isinstance(value, float) else value


@both_forms
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(attributes)
def test_an_attribute_comes_back_bit_for_bit(reloaded, attribute):
    assert exactly(held(reloaded(holding(attribute)))) == exactly(attribute)


@both_forms
@pytest.mark.parametrize("name", [name for name in DTYPES if name != "string"])
def test_a_tensor_comes_back_bit_for_bit_and_frozen(reloaded, name):
    dtype, random = DTYPES[name], np.random.default_rng(0)
    arrays = [np.ones((2, 3), dtype), np.zeros((0, 4), dtype), np.ones((9, 8), dtype).T[::2]]
    for shape in [(), (), (1,), (2, 2), (5, 9)]:
        raw = random.integers(0, 2 if name == "bool" else 256, (*shape, dtype.itemsize), np.uint8)
        arrays.append(raw.view(dtype).reshape(shape))
    for array, back in zip(arrays, held(reloaded(holding(tuple(arrays)))), strict=True):
        assert (back.dtype, back.shape, back.tobytes()) == (dtype, array.shape, array.tobytes())
        assert frozen(back) is back


@both_forms
def test_nan_payloads_and_signed_zeros_survive(reloaded):
    array = np.array([0x7FC00000, 0xFFC00000, 0x7F800001, 0x80000000, 1], np.uint32).view(np.float32)
    assert held(reloaded(holding(array))).tobytes() == array.tobytes()


@both_forms
@pytest.mark.parametrize("shape", [(), (0,), (2, 2), (3, 20)])
def test_strings_hold_any_bytes(reloaded, shape):
    items = [b"\0\xff\0", b"", bytes(range(256)), 'é"\\\r\n'.encode()] * 15
    array = np.array(items[: int(np.prod(shape))], object).reshape(shape)
    back = held(reloaded(holding(array)))
    assert (back.shape, back.tolist()) == (shape, array.tolist())
    assert frozen(back) is back


@both_forms
def test_saving_what_was_loaded_gives_the_same_file(reloaded):
    program = everything()
    assert bytecode.encode(reloaded(program)) == bytecode.encode(program)
    assert bytecode.to_text(reloaded(program)) == bytecode.to_text(program)


@both_forms
@pytest.mark.parametrize("name", ["", "main", "a b", "x#2", '"', "\n", "return"])
def test_names_need_not_be_unique_or_identifiers(reloaded, name):
    state = frozen(np.zeros(1, np.float32))
    first, second = (Resource("variable", (tensor([1], FLOAT32),), (state,), name) for _ in range(2))
    graphs = Graph(name, (), (), ()), Graph(name, (), (), (), {name: 1})
    a, b, c, f, g = held(reloaded(holding((first, second, first, *graphs))))
    assert a is c and a is not b and a is not first
    assert [each.name for each in (a, b, f, g)] == [name] * 4
    assert (f.attributes, g.attributes) == ({}, {name: 1})


@both_forms
def test_locations_and_devices_are_kept_and_size_expressions_are_not(reloaded):
    builder, n = Builder("main"), dims.symbol("n")
    x = builder.parameter(TensorType((n, n + 1, n + 1), FLOAT32))
    where = Location("C:\\é\\a.py", 7, "layer/0")
    graph = builder.finish(builder.add(ops.transpose, [x], {"axes": (2, 1, 0)}, where, "cuda:1").results)
    (op,) = main_of(reloaded(exported(graph))).ops
    assert (op.location, op.device) == (where, "cuda:1")
    a, b, c = op.result.shape
    assert c == n and a != b and a.name is None


def test_equal_tensors_are_stored_once_and_load_as_aligned_arrays():
    weights = np.arange(1001, dtype=np.float32)
    file = bytecode.encode(holding((weights, weights.copy(), weights.view(np.int32), weights[:3])))
    assert len(opened(file)[0]["tensors"]) == 3
    arrays = held(bytecode.decode(file))
    assert arrays[0] is arrays[1]
    assert all(array.ctypes.data % 64 == 0 for array in arrays)


def test_numpy_scalars_and_lists_are_stored_as_plain_attributes():
    assert exactly(held(through_bytes(holding([np.int64(3), np.True_])))) == exactly((3, True))


@pytest.mark.parametrize("static", [len, frozenset([1]), np.float32(1), 2**70, (1, (range(2),))])
def test_a_static_argument_that_no_file_can_hold_is_refused_by_name(static):
    function = af.function(lambda x, mode: x, static="mode").trace(af.Spec([], "int64"), static)
    with pytest.raises(af.FormatError, match=r"signature 'f'.*argument 'mode' is fixed to"):
        bytecode.encode(af.frontend.module.program_of({"f": function}))


@pytest.mark.parametrize("name", ["everything.afb", "everything.aft"])
def test_files_of_version_1_still_run(name):
    path = HOME / "v1" / name
    assert bytecode.fingerprint(bytecode.read(path)) == (
        "fecede2d9f04e2563e53b3b75d32c7f22ae3c905c084030decb556babc7773ef"
    )
    module = af.load(path, jit=False)
    result = module["score"](
        np.array([[0, 1, 0]], np.float32), mode=("fast", 1, -0.0, None, b"\xff", DTYPES["int8"])
    )
    assert result["y"].tolist() == [list(range(4, 49, 4))]
    assert result["extra"].count == 1
    assert result["extra"].tags[0].tolist() == [b"", "é\n".encode(), b"\0\xff"]
    ids, untouched, length, empty = module["look up"](np.array(["dog", "emu"]), None, None)
    assert (ids.tolist(), untouched, length, len(empty)) == ([5, -1], 7, 0, 0)
