import tracemalloc

import msgpack
import numpy as np
import pytest

import asyncflow as af
from asyncflow import bytecode
from asyncflow.bytecode.attributes import declared_attributes
from asyncflow.ir.stored import MAX_CALL_DEPTH, MAX_NESTING
from asyncflow.ops.registry import all_definitions
from tests.bytecode.programs import (
    EVERYTHING,
    held,
    holding,
    main_of,
    opened,
    sealed,
    through_bytes,
    through_text,
)


def one_op(op):
    return bytecode.from_text(f"func @main(%x: float32[n, 3]) {{\n  %y = {op}\n  return %y\n}}")


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        ("negative(%x) : float64[n, 3]", r"float32\[n, 3\], not float64"),
        ("negative(%x) : float32[n, 4]", "as declared"),
        ("negative(%x) : float32[n]", "as declared"),
        ("negative(%x) : float32[5, 3]", "as declared"),
        ("negative(%x) : chain", "as declared"),
        ("negative(%x, %x)", "negative"),
        ("transpose(%x)", "lacks the attribute axes"),
        ("transpose(%x) {axes = (1, 0), fast = true}", "no attribute 'fast'"),
        ("transpose(%x) {axes = (1.0, 0)}", r"must be \(int, ...\), not \(1.0, 0\)"),
        ("transpose(%x) {axes = (true, false)}", "must be"),
        ("transpose(%x) {axes = (0, 0)}", "not a permutation"),
        ('cast(%x) {dtype = "int8"}', "must be dtype"),
        ("call(%x) {function = 3}", "must be function"),
        ('check(%x) {message = "m"}', "takes booleans"),
    ],
)
def test_an_op_that_does_not_fit_is_refused_with_its_place(op, reason):
    with pytest.raises(af.FormatError, match=f"line 2, column 8: function 'main', op 0.*{reason}"):
        one_op(op)


@pytest.mark.parametrize("declared", ["float32[n, 3]", "float32[?, ?]", "float32[n, m]", "float32[...]"])
def test_a_vaguer_declared_type_gives_way_to_the_inferred_one(declared):
    assert str(main_of(one_op(f"negative(%x) : {declared}")).results[0].type) == "float32[n, 3]"


def test_a_claim_that_cannot_be_checked_is_not_believed():
    text = "func @main(%x: int8[?]) { %y = negative(%x) : int8[4096] return %y }"
    assert str(main_of(bytecode.from_text(text)).results[0].type) == "int8[?]"


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('combine = "add"', 'combine = "load"', 'must be "set" | "add"'),
        ("%y = call(%q)", "%y, %z = call(%q)", "gives 1 results, not 2"),
        ("%y = add(%x, %x)", "%y = call(%x) {function = @double}", "calls itself"),
        ('implements = "double"', "gradient = (@score,)", "calls itself"),
        ("initialiser @reset", "initialiser @double", "can't take parameters"),
        ("@double(x) -> _", "@double(x, y) -> _", "2 arguments, but function 'double' has 1"),
        ("@double(x) -> _", "@double(x) -> [_, _]", "2 results"),
        ("@double(x) -> _", '@double(x) -> {"a": _, "a": ()}', "wrong keys"),
        ("@double(x) -> _", '@double(x) -> namedtuple {"a b": _}', "wrong keys"),
        ("@double(x) -> _", "@double(x, x: ()) -> _", "one name"),
        ("@double(x) -> _", "@double(**k: {}, x) -> _", "out of order"),
        ("@double(x) -> _", "@double(*x) -> _", "must be a tuple"),
        ("(float32[](2))", "(int8[](2))", "default of 'scale' is int8"),
        ('fixed("ok")', "fixed(@double)", "fixed to a Graph"),
        ("(float32[](2))", "()", "must have 1 tensors"),
        ("$calls = variable(int64[] = int64[](7))", "$calls = variable(int64[] = int8[](7))", "holds int8"),
        ("$calls = variable(int64[] = int64[](7))", "$calls = variable(chain = int8[](7))", "declared chain"),
        ("$calls = variable", "$calls = table", "holds 2 tensors"),
        ("int32[2](4, 5)", "int32[1](4)", "one value for each key"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(old, new, reason):
    assert old in EVERYTHING
    with pytest.raises(af.FormatError, match=rf"line \d+, column \d+: .*({reason})"):
        bytecode.from_text(EVERYTHING.replace(old, new))


def test_all_unknown_ops_are_listed_at_once():
    with pytest.raises(af.UnsupportedError, match=r"'grind' \(line .*'polish' \(line "):
        bytecode.from_text(EVERYTHING.replace("matmul(", "polish(").replace("add(", "grind("))


SMALL = """func @main(%x: bool[2]) {
  %c = constant() {value = bool[2](true, false)}
  %d = constant() {value = string[1]("abc")}
  %y = logical_and(%x, %c)
  return %y
}"""


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        (("functions", 0, 4, 2, 1, 0), 3, "no value yet in register 3"),
        (("functions", 0, 4, 2, 1, 0), -1, "register -1"),
        (("functions", 0, 4, 2, 1, 0), True, "expected int"),
        (("functions", 0, 4, 2, 1, 0), 2, "logical_and"),
        (("functions", 0, 4, 2, 3, 0), 1, "as declared"),
        (("functions", 0, 4, 2, 0), 9, "no kernel 9"),
        (("functions", 0, 5, 0), 4, "no register 4"),
        (("functions", 0, 2), 2**40, "declares"),
        (("functions", 0, 1), {"f": msgpack.ExtType(3, bytes(4))}, "calls itself"),
        (("functions", 0, 1), {"f": msgpack.ExtType(3, b"\5\0\0\0")}, "function 5"),
        (("functions", 0, 1), {"f": {"a": 1}}, "can't hold a dict"),
        (("functions", 0, 1), {"f": msgpack.Timestamp(1)}, "can't hold a Timestamp"),
        (("types", 0, 2), [-1], "not a possible size"),
        (("types", 0, 2), [1] * 33, "rank 33"),
        (("tensors", 0, 1), [2**40], "don't take 2 bytes"),
        (("tensors", 1, 1), [2**40], "strings don't fit"),
        (("tensors", 1, 2), 0, "overlap"),
        (("tensors", 1, 3), 2**40, "outside the file"),
        (("tensors", 1, 3), 10, "offset is out of range"),
    ],
)
def test_a_wrong_field_is_refused_though_the_checksums_hold(path, value, reason):
    sections, data = opened(bytecode.encode(bytecode.from_text(SMALL)))
    parent = sections
    for step in path[:-1]:
        parent = parent[step]
    parent[path[-1]] = value
    with pytest.raises(af.FormatError, match=reason):
        bytecode.decode(sealed(sections, data))


def test_a_bool_is_zero_or_one():
    sections, data = opened(bytecode.encode(bytecode.from_text(SMALL)))
    with pytest.raises(af.FormatError, match="0 or 1"):
        bytecode.decode(sealed(sections, b"\2" + data[1:]))
    assert held(through_bytes(holding(np.array([0, 2], np.uint8).view(bool)))).tobytes() == b"\0\1"


def test_arrays_that_only_claim_to_be_long_allocate_nothing():
    sections, data = opened(bytecode.encode(holding(1)))
    file = sealed(sections | {"types": b"\xdd\0\1\0\0" * 500 + bytes(70_000)}, data)
    tracemalloc.start()
    try:
        with pytest.raises(af.FormatError, match="msgpack"):
            bytecode.decode(file)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def nested_calls(depth, fan_out):
    lines = ["func @f1(%x: int8[]) { return %x }"]
    for level in range(2, depth + 1):
        calls = " ".join(f"%{at} = call(%x) {{function = @f{level - 1}}}" for at in range(fan_out))
        lines.append(f"func @f{level}(%x: int8[]) {{ {calls} return %0 }}")
    return "\n".join([*lines, f"signature main = @f{depth}"])


def test_calls_nest_up_to_the_limit(tmp_path):
    bytecode.write(tmp_path / "deep.afb", through_text(bytecode.from_text(nested_calls(MAX_CALL_DEPTH, 1))))
    assert af.load(tmp_path / "deep.afb", jit=False)["main"](np.int8(3)) == 3
    for depth in (MAX_CALL_DEPTH + 1, 2000):
        with pytest.raises(af.FormatError, match="calls nest over 64 deep"):
            bytecode.from_text(nested_calls(depth, 1))


def test_a_small_file_cannot_stand_for_an_enormous_program():
    with pytest.raises(af.FormatError, match="inlined, it is over the limit"):
        bytecode.from_text(nested_calls(60, 2))


@pytest.mark.parametrize("reloaded", [through_bytes, through_text])
def test_attributes_nest_up_to_the_limit(reloaded):
    attribute = 1
    for _ in range(MAX_NESTING):
        attribute = (attribute,)
    assert held(reloaded(holding(attribute))) == attribute
    with pytest.raises(af.FormatError, match="nests over 32 deep"):
        reloaded(holding((attribute,)))


def test_every_attribute_of_every_op_has_an_annotation_to_check():
    unchecked = [
        f"{name}.{attribute}"
        for name, definition in all_definitions().items()
        for attribute, kind in declared_attributes(definition).kinds.items()
        if kind.allows(object())
    ]
    assert unchecked == []
