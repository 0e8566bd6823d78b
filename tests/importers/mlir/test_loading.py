"""MLIR text in each form that TensorFlow prints, and text that can't be loaded."""

from pathlib import Path

import numpy as np
import pytest

import asyncflow as af

HERE = Path(__file__).parent
NEWTON = (HERE / "corpus" / "newton" / "model.mlir").read_text()


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "model.mlir").write_bytes(text if isinstance(text, bytes) else text.encode())
        return af.load(tmp_path / "model.mlir", jit=False)

    return load


def constant(literal, type):
    return f"""func.func @main() -> tensor<{type}> {{
      %c = "tf.Const"() <{{value = {literal} : tensor<{type}>}}> : () -> tensor<{type}>
      return %c : tensor<{type}>
    }}"""


@pytest.mark.parametrize(
    ("literal", "type", "wanted"),
    [
        ("dense<[[1, -2], [3, 4]]>", "2x2xi64", np.int64([[1, -2], [3, 4]])),
        ("dense<2.500000e-01>", "3xf32", np.float32([0.25] * 3)),
        ("dense<[1.5, 0x7C00, 0xFE00]>", "3xf16", np.float16([1.5, np.inf, np.nan])),
        ("dense<0xFF800000>", "f32", np.float32(-np.inf)),
        ('dense<"0x0000803F000000C0">', "2xf32", np.float32([1, -2])),
        ('dense<"0x010001">', "3xi1", np.array([True, False, True])),
        ('dense<"0x0502">', "10xi1", np.array([1, 0, 1, 0, 0, 0, 0, 0, 0, 1], bool)),
        ("dense<[true, false]>", "2xi1", np.array([True, False])),
        ("dense<255>", "1xui8", np.uint8([255])),
        ("dense<>", "0x2xf32", np.zeros((0, 2), np.float32)),
        ("dense<[(1.0,2.0), (0.0,-1.0)]>", "2xcomplex<f32>", np.complex64([1 + 2j, -1j])),
        (r'dense<["a\22>\0A\FF", "\\"]>', "2x!tf_type.string", np.array([b'a">\n\xff', b"\\"], object)),
        ('dense<"0x41">', "!tf_type.string", np.array(b"0x41", object)),
    ],
)
def test_a_constant_is_read_exactly(load, literal, type, wanted):
    np.testing.assert_array_equal(load(constant(literal, type))["main"]()["output_0"], wanted, strict=True)


def test_a_converted_graph_def_takes_its_placeholders_and_returns_what_nothing_uses():
    main = af.load(HERE / "named_nodes.mlir")["main"]
    assert main(**{"x:0": np.float32([1, 2])})["out:0"].tolist() == [2, 4]


def test_switch_merge_and_loop_frames_run():
    main = af.load(HERE / "dataflow.mlir")["main"]
    assert main(input_0=np.float32([1, 2]))["output_0"].tolist() == [16, 24]
    assert main(input_0=np.float32([-1]))["output_0"].tolist() == [-16]


def test_an_island_runs_only_if_it_is_fetched(load):
    text = """
    func @f(%x: tensor<i1>) -> tensor<i1> attributes {tf.entry_function = {inputs = "x", outputs = "y"}} {
      %0 = tf_executor.graph {
        %y, %done = tf_executor.island {
          %1 = "tf.LogicalNot"(%x) : (tensor<i1>) -> tensor<i1>
          tf_executor.yield %1 : tensor<i1>
        }
        %checked = tf_executor.island(%done) wraps "tf.Assert"(%x, %x) : (tensor<i1>, tensor<i1>) -> ()
        tf_executor.fetch %y, CONTROL : tensor<i1>, !tf_executor.control
      }
      return %0 : tensor<i1>
    }"""
    assert load(text.replace("CONTROL", "%done"))["main"](x=False)["y"]
    with pytest.raises(af.OpError, match=r"model\.mlir:8"):
        load(text.replace("CONTROL", "%checked"))["main"](x=False)


def test_regions_use_the_values_around_them(load):
    text = """
    func.func @f(%x: tensor<i32>, %limit: tensor<i32>) -> tensor<i32> {
      %0 = "tf.WhileRegion"(%x) <{is_stateless = true}> ({
      ^bb0(%a: tensor<i32>):
        %1 = "tf.Less"(%a, %limit) : (tensor<i32>, tensor<i32>) -> tensor<i1>
        "tf.Yield"(%1) : (tensor<i1>) -> ()
      }, {
      ^bb0(%a: tensor<i32>):
        %1 = "tf.IfRegion"(%a) ({
          %2 = func.call @add(%a, %x) : (tensor<i32>, tensor<i32>) -> tensor<i32>
          "tf.Yield"(%2) : (tensor<i32>) -> ()
        }, {
          "tf.Yield"(%limit) : (tensor<i32>) -> ()
        }) : (tensor<i32>) -> tensor<i32>
        "tf.Yield"(%1) : (tensor<i32>) -> ()
      }) : (tensor<i32>) -> tensor<i32>
      return %0 : tensor<i32>
    }
    func.func private @add(%a: tensor<i32>, %b: tensor<i32>) -> tensor<i32> {
      %0 = "tf.AddV2"(%a, %b) : (tensor<i32>, tensor<i32>) -> tensor<i32>
      return %0 : tensor<i32>
    }"""
    main = load(text)["main"]
    assert [main(start, 10)["output_0"] for start in (3, 0)] == [12, 10]


@pytest.mark.parametrize(
    "text",
    [
        NEWTON.replace("\n", "\r\n"),
        NEWTON.encode("utf-8-sig"),
        f"// Saved\n{NEWTON}\n\n",
    ],
    ids=["crlf", "bom", "comment"],
)
def test_text_as_editors_save_it_gives_the_same_answer(load, text):
    np.testing.assert_allclose(load(text)["main"](x=np.float32([9]))["identity_RetVal"], [3], rtol=1e-4)


def test_every_missing_op_is_listed(load):
    text = NEWTON.replace("tf.Abs", "tf.Unheard").replace("tf.RealDiv", "mhlo.divide")
    text = text.replace('"tf.OnesLike"(%arg0)', "stablehlo.negate %arg0")
    with pytest.raises(af.UnsupportedError, match=r"Unheard, mhlo\.divide, stablehlo\.negate"):
        load(text)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (
            NEWTON.replace(
                "@__inference_newton_100(%arg0: tensor<?xf32>", "@f(%arg0: tensor<!tf_type.resource>"
            ),
            "Freeze",
        ),
        ("module {\n  func.func @main() {\n    return\n  }\n}", "pass_pipeline"),
        (constant("dense_resource<__elided__>", "2xf32"), "line 2: dense_resource"),
    ],
    ids=["variable", "pruned", "elided"],
)
def test_what_the_text_leaves_out_is_explained(load, text, reason):
    with pytest.raises(af.UnsupportedError, match=reason):
        load(text)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (NEWTON.replace("(%1#2)", "(%9)"), "line 7: the value %9"),
        (NEWTON.replace("body = @while_body_580", "body = @gone"), "line 6: there is no function @gone"),
        (NEWTON.replace('inputs = "x"', 'inputs = "x,y"'), "line 2: tf.entry_function names 2 inputs"),
        (constant("dense<[1, 2, 3]>", "2xi32"), "line 2: the elements"),
        (constant("dense<[1, oops, 2]>", "2xi32"), "is no number"),
        (NEWTON.replace("%1:", "%1:99999999"), "expected a count"),
        (b"ML\xefR\x00tf\x00", "bytecode"),
        ("module {" * 2000, "nested too deeply"),
    ],
    ids=["value", "function", "names", "count", "number", "results", "bytecode", "depth"],
)
def test_wrong_text_is_a_format_error_that_says_where(load, text, reason):
    with pytest.raises(af.FormatError, match=f"model.mlir.*{reason}"):
        load(text)


def test_a_half_copied_file_is_a_format_error(load):
    for length in range(0, len(NEWTON.rstrip()), 41):
        with pytest.raises(af.FormatError, match=r"model\.mlir"):
            load(NEWTON[:length])


def test_text_with_a_piece_missing_loads_or_gives_our_own_error(load):
    text, random, refused = (HERE / "dataflow.mlir").read_text(), np.random.default_rng(0), 0
    for start in random.integers(0, len(text), 150):
        try:
            load(text[:start] + text[start + random.integers(1, 30) :])
        except (af.FormatError, af.UnsupportedError):
            refused += 1
    assert refused > 75


def test_a_placeholder_that_no_result_needs_may_be_left_out(load):
    main = load("""
    func.func @main() {
      %x = "tf.Placeholder"() : () -> tensor<2xf32> loc("x")
      %labels = "tf.Placeholder"() : () -> tensor<?xi32> loc("labels")
      %y = "tf.Neg"(%x) : (tensor<2xf32>) -> tensor<2xf32> loc("y")
      return
    }""")["main"]
    assert main(np.float32([1, 2]))["y:0"].tolist() == [-1, -2]
    assert main(**{"x:0": np.float32([1, 2]), "labels:0": np.int32([7])})["y:0"].tolist() == [-1, -2]
