"""The numbers that the TFLite schema gives to types, operators and their options."""

from typing import NamedTuple

IDENTIFIER = b"TFL3"
VERSION = 3

# By `TensorType`. All but "resource" and "variant" are names of dtypes.
TENSOR_TYPES = [
    "float32", "float16", "int32", "uint8", "int64", "string", "bool", "int16", "complex64", "int8",
    "float64", "complex128", "uint64", "resource", "variant", "uint32", "uint16", "int4", "bfloat16", "int2",
    "uint4", "float8_e4m3fn", "float8_e5m2",
]  # fmt: skip

_OPERATORS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP
    FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
    LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX
    SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD
    UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE
    UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX
    DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER
    GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL
    NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT
    LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE
    RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2
    ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND
    HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY
    SEGMENT_SUM BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D
    IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
    CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL
    BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR
    RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM
    STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION
    STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE
    STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR
    STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH
    STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE
    STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL
    STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE
    STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT
    STABLEHLO_CASE
"""
# By `BuiltinOperator`.
OPERATORS = _OPERATORS.split()

ENUMS = {
    "padding": ["SAME", "VALID"],
    "activation": ["NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT"],
    "mirror": ["reflect", "symmetric"],
}


class Field(NamedTuple):
    """`kind` is a scalar type, a key of `ENUMS`, "text", or a scalar type followed by "[]"."""

    name: str
    kind: str
    default: int


class Options(NamedTuple):
    """An options table: its number in the first union, or in the second, and its fields by slot."""

    number: int
    fields: tuple[Field, ...]
    second_union: bool = False


def _options(number: int, fields: str, second_union: bool = False) -> Options:
    """A field is written `name:kind=default`. It is an int32 that defaults to 0 unless it says otherwise."""
    parsed = []
    for field in fields.split():
        declaration, _, default = field.partition("=")
        name, _, kind = declaration.partition(":")
        parsed.append(Field(name, kind or (name if name in ENUMS else "int32"), int(default or 0)))
    return Options(number, tuple(parsed), second_union)


_POOL = _options(5, "padding stride_w stride_h window_w window_h activation")
_CONV_3D = _options(
    106, "padding stride_d stride_w stride_h activation dilation_d=1 dilation_w=1 dilation_h=1"
)
_REDUCER = _options(27, "keep_dims:bool")
_RANDOM = _options(114, "seed:int64 seed2:int64")
_CLIPS = "activation cell_clip:float32 projection_clip:float32"

OPTIONS = {
    "ADD": _options(11, "activation power_of_two_scale:bool=1"),
    "ARG_MAX": _options(40, "output_type:int8"),
    "ARG_MIN": _options(57, "output_type:int8"),
    "AVERAGE_POOL_2D": _POOL,
    "BATCH_MATMUL": _options(101, "adjoint_x:bool adjoint_y:bool asymmetric:bool"),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _options(69, f"{_CLIPS} merge:bool time_major:bool=1 asymmetric:bool"),
    "BIDIRECTIONAL_SEQUENCE_RNN": _options(70, "time_major:bool activation merge:bool asymmetric:bool"),
    "BUCKETIZE": _options(115, "boundaries:float32[]"),
    "CALL_ONCE": _options(103, "subgraph"),
    "CONCATENATION": _options(10, "axis activation"),
    "CONV_2D": _options(1, "padding stride_w stride_h activation dilation_w=1 dilation_h=1"),
    "CONV_3D": _CONV_3D,
    "CONV_3D_TRANSPOSE": _CONV_3D,
    "CUMSUM": _options(102, "exclusive:bool reverse:bool"),
    "DEPTHWISE_CONV_2D": _options(
        2, "padding stride_w stride_h depth_multiplier activation dilation_w=1 dilation_h=1"
    ),
    "DEPTH_TO_SPACE": _options(94, "block_size"),
    "DIV": _options(29, "activation"),
    "FAKE_QUANT": _options(58, "min:float32 max:float32 bits narrow_range:bool"),
    "FULLY_CONNECTED": _options(8, "activation weights_format:int8 keep_dims:bool asymmetric:bool"),
    "GATHER": _options(23, "axis batch_dims"),
    "GELU": _options(116, "approximate:bool"),
    "HASHTABLE": _options(107, "table_id key_type:int8 value_type:int8"),
    "IF": _options(92, "then_subgraph else_subgraph"),
    "L2_NORMALIZATION": _options(12, "activation"),
    "L2_POOL_2D": _POOL,
    "LEAKY_RELU": _options(75, "alpha:float32"),
    "LOCAL_RESPONSE_NORMALIZATION": _options(13, "radius bias:float32 alpha:float32 beta:float32"),
    "LSTM": _options(14, f"{_CLIPS} is_basic:bool asymmetric:bool"),
    "MAX_POOL_2D": _POOL,
    "MEAN": _REDUCER,
    "MIRROR_PAD": _options(77, "mode:mirror"),
    "MUL": _options(21, "activation"),
    "MULTINOMIAL": _RANDOM,
    "ONE_HOT": _options(61, "axis"),
    "PACK": _options(59, "count axis"),
    "RANDOM_STANDARD_NORMAL": _RANDOM,
    "RANDOM_UNIFORM": _RANDOM,
    "REDUCE_ALL": _REDUCER,
    "REDUCE_ANY": _REDUCER,
    "REDUCE_MAX": _REDUCER,
    "REDUCE_MIN": _REDUCER,
    "REDUCE_PROD": _REDUCER,
    "RESHAPE": _options(17, "new_shape:int32[]"),
    "RESIZE_BILINEAR": _options(15, "height width align_corners:bool half_pixel_centers:bool"),
    "RESIZE_NEAREST_NEIGHBOR": _options(74, "align_corners:bool half_pixel_centers:bool"),
    "REVERSE_SEQUENCE": _options(87, "sequence_axis batch_axis"),
    "RNN": _options(7, "activation asymmetric:bool"),
    "SHAPE": _options(55, "output_type:int8"),
    "SOFTMAX": _options(9, "beta:float32"),
    "SPACE_TO_DEPTH": _options(19, "block_size"),
    "SPARSE_TO_DENSE": _options(50, "validate_indices:bool"),
    "SPLIT": _options(35, "count"),
    "SPLIT_V": _options(79, "count"),
    "SQUEEZE": _options(30, "axes:int32[]"),
    "STABLEHLO_CASE": _options(23, "subgraphs:int32[]", second_union=True),
    "STABLEHLO_COMPOSITE": _options(21, "name:text subgraph attributes:uint8[]", second_union=True),
    "STABLEHLO_GATHER": _options(
        16,
        "offset_dims:int64[] collapsed_slice_dims:int64[] start_index_map:int64[] index_vector_dim:int64 "
        "slice_sizes:int64[]",
        second_union=True,
    ),
    "STABLEHLO_PAD": _options(
        10, "edge_padding_low:int64[] edge_padding_high:int64[] interior_padding:int64[]", second_union=True
    ),
    "STABLEHLO_REDUCE_WINDOW": _options(
        13,
        "window_dimensions:int64[] window_strides:int64[] base_dilations:int64[] window_dilations:int64[] "
        "padding:int64[] subgraph",
        second_union=True,
    ),
    "STABLEHLO_SCATTER": _options(
        7,
        "is_sorted:bool update_window_dims:int64[] inserted_window_dims:int64[] "
        "scatter_dims_to_operand_dims:int64[] index_vector_dim:int64 unique_indices:bool subgraph",
        second_union=True,
    ),
    "STRIDED_SLICE": _options(
        32, "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset:bool"
    ),
    "SUB": _options(28, "activation power_of_two_scale:bool=1"),
    "SUM": _REDUCER,
    "SVDF": _options(6, "rank activation asymmetric:bool"),
    "TRANSPOSE_CONV": _options(49, "padding stride_w stride_h activation"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _options(71, f"{_CLIPS} time_major:bool asymmetric:bool diagonal:bool"),
    "UNIDIRECTIONAL_SEQUENCE_RNN": _options(31, "time_major:bool activation asymmetric:bool"),
    "UNIQUE": _options(80, "index_type:int8=2"),
    "UNPACK": _options(64, "count axis"),
    "VAR_HANDLE": _options(111, "container:text name:text"),
    "WHILE": _options(93, "cond_subgraph body_subgraph"),
}
