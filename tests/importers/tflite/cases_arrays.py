"""Builtins that move elements, and control flow."""

import numpy as np
from flatbuffers import flexbuffers

from tests.importers.tflite.building import like, one, steps, text
from tests.importers.tflite.writer import Operator, Subgraph, Tensor, fixed, given


def shapes(n):
    for x in (lambda: n.normal(2, 1, 3, 2), lambda: n.quantised("int8", 2, 1, 3, 2)):
        yield one("RESHAPE", x(), [-1, 3])
        yield one("RESHAPE", x(), np.int32([3, 4]))
        yield one("RESHAPE", x(), new_shape=[4, 3])
        yield one("SQUEEZE", x(), axes=[-3, 1])
        yield one("EXPAND_DIMS", x(), -1)
        yield one("TRANSPOSE", x(), [3, 0, 1, 2])
        yield one("TILE", x(), [1, 2, 1, 2])
        yield one("BROADCAST_TO", x(), [2, 2, 2, 3, 2])
        yield one("REVERSE_V2", x(), [2])
        yield one("SHAPE", x(), out="int64", output_type=4)
        yield one("RANK", x(), out="int32")
    yield one("RESHAPE", n.normal(1), new_shape=[0])
    yield one("RESHAPE", text("a", "bc"), [2, 1])
    yield one("RESHAPE", n.normal(0, 4), [2, 0])
    yield one("TRANSPOSE", n.normal(2, 3, 4), [-1, 0, 1])
    yield one("TILE", n.normal(2, 2), np.int64([0, 2]))
    yield one("BROADCAST_ARGS", np.int32([3, 1]), np.int32([2, 1, 4]))
    yield one("FILL", np.int32([2, 3]), n.normal(), out="float32")
    yield one("FILL", [2], fixed(text("x").reshape(())), out="string")
    yield one("RANGE", *(np.array(bound, np.int32) for bound in (9, -2, -3)))
    yield one("RANGE", np.array(0.5, np.float32), 2.0, 0.25)
    yield one("MATRIX_DIAG", n.normal(2, 3))
    yield one("MATRIX_SET_DIAG", n.normal(2, 3, 4), n.normal(2, 3))
    for axis in (-1, 0, 1):
        yield one("ONE_HOT", n.integers(-1, 5, 2, 3), 4, 2.0, -1.0, out="float32", axis=axis)
    yield one("DILATE", n.normal(2, 3), [2, 3], -1.0)


def joining(n):
    for axis in (0, -1):
        yield one("CONCATENATION", n.normal(2, 2), n.normal(2, 2), fixed(n.normal(2, 2)), axis=axis)
        yield one("PACK", n.normal(2, 3), n.normal(2, 3), count=2, axis=axis)
        yield one("UNPACK", n.normal(2, 3, 2), out=["float32"] * 2, count=2, axis=axis)
        yield one("SPLIT", axis, n.normal(4, 6), out=["float32"] * 2, count=2)
        yield one("SPLIT_V", n.normal(4, 6), [1, -1, 0], axis, out=["float32"] * 3, count=3)
    yield one("CONCATENATION", n.normal(0, 2), n.normal(3, 2), axis=0)
    yield one("CONCATENATION", n.quantised("int8", 2, 3), n.quantised("int8", 2, 1), axis=1)
    yield one(
        "CONCATENATION",
        n.quantised("uint8", 8, 8),
        n.quantised("uint8", 8, 8, scale=0.05),
        out=steps("uint8"),
        axis=1,
    )
    yield one("SPLIT", 1, x := n.quantised("int8", 2, 6), out=[like(x), like(x)], count=2)
    yield one("PAD", n.normal(2, 3), [[1, 0], [2, 1]])
    yield one("PAD", n.normal(2, 3), np.int64([[1, 0], [2, 1]]))
    yield one("PAD", n.quantised("int8", 1, 2, 2, 1), [[0, 0], [1, 0], [2, 1], [0, 0]])
    yield one("PADV2", n.normal(2, 3), [[1, 0], [0, 1]], 7.0)
    for mode in ("reflect", "symmetric"):
        yield one("MIRROR_PAD", n.normal(3, 3), [[1, 2], [2, 0]], mode=mode)


def picking(n):
    yield one("SLICE", n.normal(4, 5), [1, 2], [2, -1])
    yield one("SLICE", n.quantised("int8", 4, 5), np.int32([0, 2]), np.int32([0, 3]))
    x = n.normal(3, 4, 5)
    yield one("STRIDED_SLICE", x, [0, -1, 1], [9, 0, 5], [1, -2, 2])
    yield one(
        "STRIDED_SLICE", x, [1, 1, 1], [2, 3, 2], [1, 1, -1], begin_mask=2, end_mask=4, shrink_axis_mask=1
    )
    yield one("STRIDED_SLICE", x, [0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsis_mask=2, new_axis_mask=1)
    yield one("STRIDED_SLICE", x, np.int32([1, 1, 2]), [1, 2, 2], [1, 1, 1], offset=True)
    yield one("GATHER", n.normal(4, 3), n.integers(0, 4, 2, 2))
    yield one("GATHER", n.quantised("int8", 2, 4), n.integers(0, 4, dtype="int64"), axis=-1)
    yield one("GATHER", n.normal(2, 3, 4), n.integers(0, 4, 2, 5), axis=2, batch_dims=1)
    yield one("GATHER", fixed(text("a", "", "ccc")), n.integers(0, 3, 4))
    yield one("GATHER_ND", n.normal(3, 4, 2), fixed(n.integers(0, 3, 5, 2)))
    yield one("EMBEDDING_LOOKUP", n.integers(0, 5, 3), fixed(n.normal(5, 4)), out="float32")
    for weights in (n.weights(5, 4), n.weights(5, 4, axis=0), n.weights(5, 4, axis=0, type="int4")):
        yield one("EMBEDDING_LOOKUP", n.integers(0, 5, 3), weights, out="float32")
    yield one("WHERE", n.flags(3, 4), out="int64")
    yield one("WHERE", np.float32([0, 2, 0]), out="int64")
    yield one("REVERSE_SEQUENCE", n.normal(3, 4, 2), np.int32([4, 0, 2]), sequence_axis=1, batch_axis=0)


def placing(n):
    yield one("SCATTER_ND", [[1], [3], [1]], n.normal(3, 2), [4, 2], out="float32")
    yield one("SPARSE_TO_DENSE", [[0, 1], [2, 0]], [3, 2], n.normal(2), -1.0, out="float32")
    yield one("SPARSE_TO_DENSE", np.int32([3, 1]), [5], 4, 0, out="int32")
    yield one("SEGMENT_SUM", n.normal(4, 2), np.int32([0, 0, 1, 2]))
    for name in ("SUM", "PROD", "MAX", "MIN"):
        yield one(f"UNSORTED_SEGMENT_{name}", n.normal(5, 2), np.int32([2, 0, -1, 2, 0]), 4)
    for starts in ([0, 1, 1], [5, -2, 9]):
        yield one("DYNAMIC_UPDATE_SLICE", n.normal(2, 4, 3), n.normal(2, 2, 1), np.int32(starts))


def _unary_subgraph(name):
    x, y = Tensor("float32", (1, 3), dynamic=(0,)), Tensor("float32", (1, 3), dynamic=(0,))
    return Subgraph([x], [y], [Operator(name, [x], [y])])


def _growing_loop(n, trips):
    """Appends a row, and hands its weights on untouched."""

    def state():
        return [Tensor("int32", ()), Tensor("float32", (1, 3), dynamic=(0,)), Tensor("float32", (1, 3))]

    seen, flag = state(), Tensor("bool", ())
    condition = Subgraph(seen, [flag], [Operator("LESS", [seen[0], fixed(trips)], [flag])])
    (count, rows, weights), (next_count, next_rows, _) = state(), state()
    scaled = Tensor("float32", (1, 3), dynamic=(0,))
    operators = [
        Operator("ADD", [count, fixed(1)], [next_count]),
        Operator("MUL", [rows, weights], [scaled]),
        Operator("CONCATENATION", [scaled, weights], [next_rows], {"axis": 0}),
    ]
    body = Subgraph([count, rows, weights], [next_count, next_rows, weights], operators)
    first = np.array(0, np.int32), n.normal(2, 3), fixed(n.normal(1, 3))
    return [*one("WHILE", *first, out=state(), cond_subgraph=1, body_subgraph=2), condition, body]


def control_flow(n):
    branches = [_unary_subgraph("NEG"), _unary_subgraph("EXP")]
    for flag in (True, False):
        main = one("IF", np.array([flag]), n.normal(1, 3), out="float32", then_subgraph=1, else_subgraph=2)
        yield [*main, *branches]
    for index in (0, 1, -1):
        main = one(
            "STABLEHLO_CASE", np.array(index, np.int32), n.normal(1, 3), out="float32", subgraphs=[1, 2]
        )
        yield [*main, *branches]
    main = one("STABLEHLO_COMPOSITE", n.normal(1, 3), subgraph=1, attributes=list(flexbuffers.Dumps({})))
    main[0].operators[0].options["name"] = "example.negate"
    yield [*main, branches[0]]
    for trips in (0, 3):
        yield _growing_loop(n, trips)


def accumulator(n):
    """Adds its input to a variable, which starts at (1, 2), and returns the new total."""

    def handle():
        made = Tensor("resource", ())
        return made, Operator("VAR_HANDLE", [], [made], {"name": "total"})

    (first, make_first), (variable, make) = handle(), handle()
    start = Subgraph([], [], [make_first, Operator("ASSIGN_VARIABLE", [first, fixed([1.0, 2.0])], [])])
    x, old, new = given(n.normal(2)), Tensor("float32", (2,)), Tensor("float32", (2,))
    operators = [
        Operator("CALL_ONCE", [], [], {"subgraph": 1}),
        make,
        Operator("READ_VARIABLE", [variable], [old]),
        Operator("ADD", [old, x], [new]),
        Operator("ASSIGN_VARIABLE", [variable, new], []),
    ]
    return [Subgraph([x], [new], operators), start]


def resources(n):
    yield accumulator(n)
    words, numbers = text("a", "bb", ""), np.int64([7, 8, 9])
    for keys, values, wanted in [(words, numbers, text("bb", "x", "")), (numbers, words, np.int64([[9, 1]]))]:
        codes = (5, 4) if keys is words else (4, 5)
        options = {"table_id": 3, "key_type": codes[0], "value_type": codes[1]}
        first, table = Tensor("resource", (1,)), Tensor("resource", (1,))
        fill = Operator("HASHTABLE_IMPORT", [first, fixed(keys), fixed(values)], [])
        x, found, size = given(wanted), like(fixed(values)), Tensor("int64")
        operators = [
            Operator("CALL_ONCE", [], [], {"subgraph": 1}),
            Operator("HASHTABLE", [], [table], options),
            Operator("HASHTABLE_FIND", [table, x, fixed(values[:1])], [found]),
            Operator("HASHTABLE_SIZE", [table], [size]),
        ]
        start = Subgraph([], [], [Operator("HASHTABLE", [], [first], options), fill])
        yield [Subgraph([x], [found, size], operators), start]


def sparse_weights(n):
    def compressed(segments, indices):
        kind = "uint8", 1
        return {0: ("int8", 1), 2: kind, 3: {0: np.int32(segments)}, 4: kind, 5: {0: np.int32(indices)}}

    def dense(size):
        return {1: ("int32", size)}

    by_element = {0: np.int32([0, 1]), 2: [dense(4), compressed([0, 2, 2, 3, 4], [0, 3, 1, 2])]}
    levels = [dense(2), compressed([0, 1, 3], [1, 0, 1]), dense(2), dense(2)]
    by_block = {0: np.int32([0, 1, 2, 3]), 1: np.int32([0, 1]), 2: levels}
    for count, sparsity in [(4, by_element), (12, by_block)]:
        yield one("DENSIFY", Tensor("float32", (4, 4), constant=n.normal(count), sparsity=sparsity))


def stablehlo(n):
    for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"):
        yield one(f"STABLEHLO_{name}", n.normal(2, 3), n.normal(2, 3))
    for name in ("AND", "SHIFT_LEFT"):
        yield one(f"STABLEHLO_{name}", n.integers(-99, 99, 2, 3), n.integers(0, 9, 2, 3))
    widths = {"edge_padding_low": [1, -1], "edge_padding_high": [0, 2], "interior_padding": [2, 0]}
    yield one("STABLEHLO_PAD", n.normal(2, 3), 7.0, **widths)
    axes = {"offset_dims": [1], "collapsed_slice_dims": [0], "start_index_map": [0, 1], "index_vector_dim": 1}
    yield one(
        "STABLEHLO_GATHER",
        n.normal(4, 5),
        np.int32([[3, 1], [0, 4]]),
        out=Tensor("float32", (2, 2)),
        slice_sizes=[1, 2],
        **axes,
    )

    def body(name):
        a, b, result = (Tensor("float32", ()) for _ in range(3))
        return (
            Subgraph([a, b], [result], [Operator(name, [a, b], [result])])
            if name
            else Subgraph([a, b], [b], [])
        )

    axes = {"update_window_dims": [1], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0]}
    for name in ("STABLEHLO_ADD", "STABLEHLO_MAXIMUM", None):
        operands = n.normal(4, 3), np.int32([[2], [0], [2 if name else 3]]), n.normal(3, 3)
        yield [*one("STABLEHLO_SCATTER", *operands, index_vector_dim=1, subgraph=1, **axes), body(name)]
    window = {"window_dimensions": [2, 3], "window_strides": [1, 2], "padding": [1, 0, 1, 1], "subgraph": 1}
    for name, first, gaps in [("STABLEHLO_ADD", 0.0, [1, 1]), ("STABLEHLO_MAXIMUM", -0.5, [2, 1])]:
        dilations = {"base_dilations": gaps, "window_dilations": gaps[::-1]}
        yield [*one("STABLEHLO_REDUCE_WINDOW", n.normal(4, 7), first, **window, **dilations), body(name)]


def random(n):
    for name in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"):
        yield one(name, [3, 5], out="float32", seed=7, seed2=11)
    for dtype in ("int32", "int64"):
        yield one("MULTINOMIAL", n.normal(3, 5), 6, out=dtype, seed=7, seed2=11)
