import numpy as np
import pytest

import asyncflow as af
from asyncflow import bytecode
from tests.bytecode.programs import EVERYTHING, HOME, everything, holding

SCALED = """\
asyncflow 1.0

signature main {
  @main(x) -> _
}

func @main(%x: float32[n, 2]) {
  %1 = constant() {value = float32[2](0.1, -2.0)} : float32[2]
  %2 = multiply(%x, %1) : float32[n, 2]
  return %2
}
"""


def test_a_hand_written_function_needs_no_header_signature_or_result_types(tmp_path):
    (tmp_path / "scale.aft").write_text("""
        // Scales each column.
        func @main(%x: float32[n,2]) {
          %scale = constant() {value = float32[2](.1, -2,)}  // A comma may trail.
          %y = multiply(%x, %scale)
          return %y
        }""")
    assert bytecode.to_text(bytecode.read(tmp_path / "scale.aft")) == SCALED
    assert af.load(tmp_path / "scale.aft", jit=False)["main"](x=[[10, 1]]).tolist() == [[1, -2]]


def test_a_large_tensor_goes_to_the_end_once():
    text = bytecode.to_text(holding((np.zeros(99, np.int8), np.zeros(99, np.int8))))
    assert "{held = (#0, #0)}" in text
    assert text.endswith(f'\n#0 = int8[99](base64 "{"A" * 132}")\n')


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "m.aft").write_bytes(EVERYTHING.replace("\n", newline).encode(encoding))
    assert bytecode.encode(bytecode.read(tmp_path / "m.aft")) == bytecode.encode(everything())


@pytest.mark.parametrize(
    ("encoding", "place"), [("cp1252", "line 2, column 7"), ("utf-16", "line 1, column 1")]
)
def test_another_encoding_is_refused_with_the_place(tmp_path, encoding, place):
    (tmp_path / "m.aft").write_bytes("// A\n// café".encode(encoding))
    with pytest.raises(af.FormatError, match=rf"m\.aft: {place}: .*Save the file as UTF-8"):
        bytecode.read(tmp_path / "m.aft")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.0", "2.0", "it has format version 2.0"),
        ("(%x, %1)", "(%x %1)", "line 9, column 20: expected ',' or ')', found '%1'"),
        ("(%x, %1)", "(%x, %2)", "line 9, column 21: %2 has not been assigned yet"),
        ("%2 = m", "%1 = m", "line 9, column 3: %1 is assigned twice"),
        ("  return %2\n", "", "line 10, column 1: expected an op or 'return', found '}'"),
        ("%2\n}\n", "%2", "line 10, column 12: expected '}', found the end of the text"),
        ("@main(x)", "@mian(x)", "line 4, column 3: @mian is not defined"),
        ("%x: float32", "%x: f32", "line 7, column 16: expected a type"),
        ("%x: float32[n", "%x: float32[-1", "line 7, column 16: -1 is not a possible size"),
        ("0.1, -2.0", "0.1", "line 8, column 38: float32[2] has 2 elements, not 1"),
        ("float32[2](0.1", "int8[2](128", "line 8, column 36: 128 is not a possible int8"),
        ("float32[2](0.1", "int8[2](1.5", "line 8, column 36: 1.5 is not a possible int8"),
        ("0.1, -2.0", 'base64 "AAAA"', "2 float32 elements don't take 3 bytes"),
        ("float32[2](0.1, -2.0)", "#w", "line 8, column 28: #w is not defined"),
        ("float32[2](0.1, -2.0)", '"open', "line 8, column 28: this string has no closing quote"),
        ("float32[2](0.1, -2.0)", '"C:\\dir"', "\\d is not an escape"),
        ("float32[2](0.1, -2.0)", "(" * 5000, "nest too deeply"),
        (SCALED, "// nothing\n", "the text is empty"),
        (SCALED, "func @f() { return }", "add a signature, or name a function @main"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named_with_its_line_and_column(old, new, message):
    assert old in SCALED
    with pytest.raises(af.FormatError) as caught:
        bytecode.from_text(SCALED.replace(old, new))
    assert message in str(caught.value)


def test_the_example_in_the_specification_runs(tmp_path):
    page = (HOME / "text.md").read_text(encoding="utf-8")
    (tmp_path / "m.aft").write_text(page.split("```aft\n")[1].split("```")[0])
    y, count = af.load(tmp_path / "m.aft", jit=False)["main"]([[4, 4]])
    assert (y.tolist(), count) == ([[2, -8]], 1)


def test_a_file_cut_short_is_refused():
    for length in range(len(SCALED.rstrip())):
        if SCALED[:length].strip() != "asyncflow 1.0":  # That much is the empty program.
            with pytest.raises(af.FormatError):
                bytecode.from_text(SCALED[:length])


def test_other_spaces_may_part_tokens_but_never_change_a_string():
    assert bytecode.to_text(bytecode.from_text(SCALED.replace(" ", "\xa0"))) == SCALED
    text = 'func @main() {\n%s = constant() {value = string[]("New York")}\nreturn %s }'
    with pytest.raises(af.FormatError, match=r"line 2, column 35: the file is spaced with U\+00A0"):
        bytecode.from_text(text.replace(" ", "\xa0"))
    meant = bytecode.from_text(text.replace("New York", "New\xa0York"))
    assert r'"New\xa0York"' in bytecode.to_text(meant)
