"""StableHLO that JAX doesn't emit, but other exporters may. XLA runs the same text for the answers."""

import re

from tests.importers.stablehlo.comparing import Case

TEXTS = {}
_ELEMENTS = {"bool": "i1", "u8": "ui8", "u32": "ui32", "u64": "ui64", "c64": "complex<f32>"}


def written(name, body, *inputs):
    """The inputs are %a, %b and so on, and `f32[2,3]` stands for `tensor<2x3xf32>`."""
    arguments = ", ".join(f"%{letter}: {text.split()[0]}" for letter, text in zip("abcdef", inputs))
    results = body.rpartition("func.return")[2].partition(":")[2].strip()
    text = f"func.func @main({arguments}) -> ({results}) {{{body}\n}}"
    TEXTS[name] = (
        re.sub(r"\b(f32|i32|i64|bool|u8|u32|u64|c64)\[([\d,]*)\]", _tensor, text),
        Case(None, inputs),
    )


def _tensor(match):
    return f"tensor<{'x'.join([*filter(None, match[2].split(',')), _ELEMENTS.get(match[1], match[1])])}>"


written(
    "old-forms",
    """
    %0 = stablehlo.dot %a, %b : (f32[2,3], f32[3,4]) -> f32[2,4]
    %1 = stablehlo.broadcast %0, sizes = [5] : (f32[2,4]) -> f32[5,2,4]
    %2 = stablehlo.broadcast_in_dim %a, dims = [2, 0] : (f32[2,3]) -> f32[3,4,2]
    %3 = stablehlo.einsum %a, %b, config = "ij,jk->ki" : (f32[2,3], f32[3,4]) -> f32[4,2]
    %4 = stablehlo.imag %a : f32[2,3]
    func.return %1, %2, %3, %4 : f32[5,2,4], f32[3,4,2], f32[4,2], f32[2,3]""",
    "f32[2,3]",
    "f32[3,4]",
)
written(
    "batch-norm",
    """
    %0 = "stablehlo.batch_norm_inference"(%a, %b, %c, %b, %c) {epsilon = 0.01 : f32, feature_index = 1 : i64}
        : (f32[2,3,4], f32[3], f32[3], f32[3], f32[3]) -> f32[2,3,4]
    %1:3 = "stablehlo.batch_norm_training"(%a, %b, %c) {epsilon = 0.01 : f32, feature_index = 1 : i64}
        : (f32[2,3,4], f32[3], f32[3]) -> (f32[2,3,4], f32[3], f32[3])
    func.return %0, %1#0, %1#1, %1#2 : f32[2,3,4], f32[2,3,4], f32[3], f32[3]""",
    "f32[2,3,4]",
    "f32[3]",
    "f32[3] 0.5:2",
)
written(
    "map-if-tuples",
    """
    %token = stablehlo.after_all : !stablehlo.token
    %0 = "stablehlo.map"(%a, %a) ({
    ^bb0(%x: f32[], %y: f32[]):
      %s = stablehlo.logistic %x : f32[]
      %p = stablehlo.subtract %s, %y : f32[]
      stablehlo.return %p : f32[]
    }) {dimensions = array<i64: 0>} : (f32[3], f32[3]) -> f32[3]
    %1 = "stablehlo.if"(%b) ({
      stablehlo.return %0 : f32[3]
    }, {
      stablehlo.return %a : f32[3]
    }) : (bool[]) -> f32[3]
    %t = stablehlo.tuple %0, %1 : tuple<f32[3], f32[3]>
    %2 = stablehlo.get_tuple_element %t[1] : (tuple<f32[3], f32[3]>) -> f32[3]
    func.return %2 : f32[3]""",
    "f32[3]",
    "bool[]",
)
written(
    "reversed-window",
    """
    %0 = stablehlo.convolution(%a, %b) dim_numbers = [b, 1, 0, f]x[o, 0, 1, i]->[f, b, 0, 1],
        window = {reverse = [true, false]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
        : (f32[2,4,5,3], f32[2,3,2,3]) -> f32[2,2,3,3]
    func.return %0 : f32[2,2,3,3]""",
    "f32[2,4,5,3]",
    "f32[2,3,2,3]",
)
written(
    "index-vectors-first",
    """
    %0 = "stablehlo.gather"(%a, %b) {slice_sizes = array<i64: 2, 1, 1, 2>,
        dimension_numbers = #stablehlo.gather<
        offset_dims = [1, 3], collapsed_slice_dims = [2], operand_batching_dims = [1],
        start_indices_batching_dims = [2], start_index_map = [2, 0], index_vector_dim = 0>}
        : (f32[4,3,5,3], i32[2,6,3]) -> f32[6,2,3,2]
    %1 = "stablehlo.scatter"(%a, %b, %0) ({
    ^bb0(%x: f32[], %y: f32[]):
      %s = stablehlo.add %y, %x : f32[]
      stablehlo.return %s : f32[]
    }) {scatter_dimension_numbers = #stablehlo.scatter<
        update_window_dims = [1, 3], inserted_window_dims = [2], input_batching_dims = [1],
        scatter_indices_batching_dims = [2], scatter_dims_to_operand_dims = [2, 0], index_vector_dim = 0>}
        : (f32[4,3,5,3], i32[2,6,3], f32[6,2,3,2]) -> f32[4,3,5,3]
    func.return %0, %1 : f32[6,2,3,2], f32[4,3,5,3]""",
    "f32[4,3,5,3]",
    "i32[2,6,3] -1:5",
)
written(
    "scatter-pairs",
    """
    %n = stablehlo.negate %a : f32[3]
    %0:2 = "stablehlo.scatter"(%a, %n, %b, %c, %c) ({
    ^bb0(%x: f32[], %y: f32[], %u: f32[], %v: f32[]):
      %s = stablehlo.add %x, %u : f32[]
      %m = stablehlo.maximum %y, %v : f32[]
      stablehlo.return %s, %m : f32[], f32[]
    }) {scatter_dimension_numbers = #stablehlo.scatter<
        inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}
        : (f32[3], f32[3], i32[7], f32[7], f32[7]) -> (f32[3], f32[3])
    func.return %0#0, %0#1 : f32[3], f32[3]""",
    "f32[3]",
    "i32[7] -1:4",
    "f32[7]",
)
for length in (1, 2, 13):
    written(
        f"any-comparator-{length}",
        f"""
        %0:2 = "stablehlo.sort"(%a, %b) ({{
        ^bb0(%x: i32[], %y: i32[], %u: f32[], %v: f32[]):
          %zero = stablehlo.constant dense<0> : i32[]
          %d = stablehlo.subtract %x, %y : i32[]
          %p = stablehlo.compare GT, %d, %zero : (i32[], i32[]) -> bool[]
          stablehlo.return %p : bool[]
        }}) {{dimension = 0 : i64, is_stable = true}}
            : (i32[{length},3], f32[{length},3]) -> (i32[{length},3], f32[{length},3])
        func.return %0#0, %0#1 : i32[{length},3], f32[{length},3]""",
        f"i32[{length},3]",
        f"f32[{length},3]",
    )
written(
    "total-order",
    """
    %0 = stablehlo.compare LT, %a, %b, TOTALORDER : (f32[36], f32[36]) -> bool[36]
    %1 = stablehlo.compare EQ, %a, %b, TOTALORDER : (f32[36], f32[36]) -> bool[36]
    func.return %0, %1 : bool[36], bool[36]""",
    *["f32[36] special"] * 2,
)
written(
    "integer-power",
    """
    %0 = stablehlo.power %a, %b : i32[60]
    func.return %0 : i32[60]""",
    *["i32[60] -3:4"] * 2,
)
written(
    "matrices",
    """
    %g = stablehlo.dot_general %a, %a, contracting_dims = [0] x [0] : (f32[9,3], f32[9,3]) -> f32[3,3]
    %u = stablehlo.cholesky %g, lower = false : f32[3,3]
    %0 = "stablehlo.triangular_solve"(%u, %a) {left_side = false, lower = false, unit_diagonal = false,
        transpose_a = #stablehlo<transpose TRANSPOSE>} : (f32[3,3], f32[9,3]) -> f32[9,3]
    func.return %0 : f32[9,3]""",
    "f32[9,3]",
)
written(
    "chlo",
    """
    %0 = chlo.broadcast_add %a, %b {broadcast_dimensions = array<i64: 1>} : (f32[2,3], f32[3]) -> f32[2,3]
    %1 = chlo.is_inf %0 : f32[2,3] -> bool[2,3]
    %2 = "chlo.constant_like"(%a) {value = 2.0 : f32} : (f32[2,3]) -> f32[2,3]
    func.return %0, %1, %2 : f32[2,3], bool[2,3], f32[2,3]""",
    "f32[2,3] special",
    "f32[3]",
)
written(
    "philox",
    """
    %state = stablehlo.constant dense<[7, 18446744073709551614, 5]> : u64[3]
    %0:2 = stablehlo.rng_bit_generator %state, algorithm = PHILOX : (u64[3]) -> (u64[3], u32[11])
    %1:2 = stablehlo.rng_bit_generator %0#0, algorithm = PHILOX : (u64[3]) -> (u64[3], u32[11])
    %2 = stablehlo.xor %0#1, %a : u32[11]
    func.return %1#1, %2 : u32[11], u32[11]""",
    "u32[11]",
)
for name in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "sinh", "tan"):
    written(
        f"mhlo.{name}",
        f"""
        %0 = stablehlo.custom_call @mhlo.{name}(%a) {{mhlo.attributes = {{}}, mhlo.version = 1 : i64}}
            : (f32[5]) -> f32[5]
        func.return %0 : f32[5]""",
        "f32[5] 1:3" if name == "acosh" else "f32[5] -1:1",
    )
written(
    "bounded-size",
    """
    %two = stablehlo.constant dense<2> : i32[]
    %zero = stablehlo.constant dense<0.0> : f32[]
    %cut = stablehlo.set_dimension_size %a, %two, dim = 0
        : (f32[5], i32[]) -> tensor<?xf32, #stablehlo.bounds<5>>
    %0 = stablehlo.reduce(%cut init: %zero) applies stablehlo.add across dimensions = [0]
        : (tensor<?xf32, #stablehlo.bounds<5>>, f32[]) -> f32[]
    %t = chlo.tan %a : f32[5] -> f32[5]
    func.return %0, %t : f32[], f32[5]""",
    "f32[5] -1:1",
)
