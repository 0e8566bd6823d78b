"""Small files that ask for endless memory or work. Each is refused, or loads without doing that work."""

import struct
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import asyncflow as af
from asyncflow.importers.common import limits
from asyncflow.importers.tensorflow.checkpoint import Checkpoint
from asyncflow.importers.tensorflow.crc32c import masked_crc32c
from asyncflow.importers.tensorflow.messages import messages
from tests.importers.onnx.peer import parsed
from tests.importers.tflite.writer import Operator, Subgraph, Tensor, fixed, write

HUGE = 2**40
WIDE = 2**15
MOST_MEMORY = 2**25


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a file's contents, and fails if that takes much memory. Small allowances keep it short."""
    monkeypatch.setattr(limits, "FREE_BYTES", 2**22)
    monkeypatch.setattr(limits, "FREE_STEPS", 1500)
    monkeypatch.setattr(limits, "STEPS_PER_BYTE", 0)

    def load(suffix, data, **options):
        path = tmp_path / f"model.{suffix}"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        tracemalloc.start()
        try:
            return af.load(path, jit=False, **options)["main"]
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < MOST_MEMORY

    return load


def onnx_model(nodes, inputs="", functions="", **constants):
    model = parsed(f"main({inputs}) => (float y) {{ {nodes} }} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return model


def one_node(op, domain, type=onnx.TensorProto.FLOAT, **attributes):
    x, y = (helper.make_tensor_value_info(name, type, [1, 2]) for name in "xy")
    graph = helper.make_graph(
        [helper.make_node(op, ["x"], ["y"], "it", domain=domain, **attributes)], "", [x], [y]
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets).SerializeToString()


def node(name, op, *inputs, **attributes):
    listed = [f'input: "{source}"' for source in inputs]
    listed += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attributes.items()]
    return f'node {{ name: "{name}" op: "{op}" {" ".join(listed)} }}\n'


def const(name, kind, shape, *values):
    sizes = " ".join(f"dim {{ size: {size} }}" for size in shape)
    field = {"INT32": "int"}.get(kind, kind.lower())
    listed = " ".join(f"{field}_val: {value}" for value in values)
    return node(name, "Const", value=f"tensor {{ dtype: DT_{kind} tensor_shape {{ {sizes} }} {listed} }}")


def function(name, body, result):
    arguments = 'input_arg { name: "x" type: DT_FLOAT } output_arg { name: "y" type: DT_FLOAT }'
    return (
        f'function {{ signature {{ name: "{name}" {arguments} }} {body.replace("node {", "node_def {")} '
        f'ret {{ key: "y" value: "{result}" }} }}'
    )


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ConstantOfShape(sizes)",
        "y = Expand(one, sizes)",
        "y = Tile(row, sizes)",
        "y = Range(zero, huge, one)",
        "pads = Concat<axis = 0>(sizes, sizes) y = Pad(row, pads)",
        "y = OneHot(row, wide, sizes)",
        "y = EyeLike(square)",
        "y = Trilu(square)",
        "column = Transpose(row) y = Div(row, column)",
        "column = Transpose(row) y = Pow(row, column)",
        "column = Transpose(row) y = Mean(row, column)",
        "column = Transpose(row) y = PRelu(row, column)",
        "column = Transpose(row) y = MatMul(column, row)",
        'y = Einsum<equation = "ab,cd->bd">(row, row)',
        "y = MelWeightMatrix(wide, wide, wide, zero, one)",
        f"y = MaxPool<kernel_shape = [1], pads = [0, {HUGE}], strides = [{HUGE}]>(image)",
    ],
)
def test_a_huge_onnx_constant_waits_until_the_model_runs(load, nodes):
    constants = {"zero": 0, "one": 1, "wide": WIDE, "huge": HUGE, "sizes": [WIDE, WIDE], "axis": [0]}
    constants["image"] = np.ones((1, 1, 1), np.float32)
    nodes = f"steps = Range(zero, wide, one) reals = Cast<to = 1>(steps) row = Unsqueeze(reals, axis) {nodes}"
    assert load("onnx", onnx_model(nodes, f"float[{WIDE}, {WIDE}] square", **constants).SerializeToString())


@pytest.mark.parametrize(
    ("op", "first"), [("Concat<axis = 0>", np.ones(1, np.float32)), ("StringConcat", np.array(["a"], object))]
)
def test_a_constant_that_doubles_at_each_node_stops_being_folded(load, op, first):
    nodes = " ".join(f"v{at + 1} = {op}(v{at}, v{at})" for at in range(40))
    assert load("onnx", onnx_model(f"{nodes} y = Identity(v40)", v0=first).SerializeToString())


def test_what_is_too_large_to_fold_still_gives_the_right_answer(load):
    nodes = " ".join(f"v{at + 1} = Concat<axis = 0>(v{at}, v{at})" for at in range(21))
    model = onnx_model(f"{nodes} y = ReduceSum<keepdims = 0>(v21)", v0=np.array([3], np.int64))
    assert load("onnx", model.SerializeToString())()["y"] == 3 * 2**21


def test_weights_that_many_layers_share_are_not_copied_past_the_budget(load, monkeypatch):
    monkeypatch.setattr(limits, "BYTES_PER_BYTE", 1)
    nodes = " ".join(f"y{at} = RNN<hidden_size = 1>(x, w, r)" for at in range(12))
    weights = {"w": np.full((1, 1, 2**17), 2**-17, np.float32), "r": np.zeros((1, 1, 1), np.float32)}
    model = onnx_model(f"{nodes} y = Add(y0, y11)", f"float[1, 1, {2**17}] x", **weights)
    y = load("onnx", model.SerializeToString())(np.ones((1, 1, 2**17), np.float32))["y"]
    np.testing.assert_allclose(y.item(), 2 * np.tanh(1), 1e-6)


def test_a_huge_sparse_onnx_tensor_is_refused(load):
    model = onnx_model("y = Identity(table)")
    values, indices = numpy_helper.from_array(np.ones(1), "table"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [WIDE, WIDE]))
    cause = f"model.onnx: the sparse tensor 'table' takes {8 * WIDE**2} bytes.* stored in full"
    with pytest.raises(af.UnsupportedError, match=cause):
        load("onnx", model.SerializeToString())


def test_onnx_tensors_that_all_name_the_same_external_bytes_are_refused(load, tmp_path):
    (tmp_path / "weights").write_bytes(bytes(2**16))
    model = onnx_model(f"y = Max({', '.join(f'w{at}' for at in range(1000))})")
    for at in range(1000):
        weights = model.graph.initializer.add(name=f"w{at}", data_type=2, dims=[2**16], data_location=1)
        weights.external_data.add(key="location", value="weights")
    with pytest.raises(af.UnsupportedError, match=r"the tensor 'w\d+' takes 65536 bytes"):
        load("onnx", model.SerializeToString())


LEAF = {f"nodes_{name}": [0] for name in ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")}
LEAF |= {"nodes_modes": ["LEAF"], "nodes_values": [0.0], "target_ids": [0, 1], "target_weights": [1.0, 1.0]}
LEAF |= {"target_treeids": [0, 0], "target_nodeids": [0, 0]}
NGRAMS = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "mode": "TFIDF", "weights": [1.0]}
NGRAMS |= {"ngram_counts": [0], "pool_int64s": [7]}
CLASSES = {"classlabels_ints": range(200), "vectors_per_class": [1] * 200, "rho": [0.0]}
CLASSES |= {"coefficients": [0.0], "support_vectors": [0.0]}


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (one_node("TreeEnsembleRegressor", "ai.onnx.ml", n_targets=HUGE, **LEAF), f"by {HUGE} targets"),
        (one_node("TfIdfVectorizer", "", 7, ngram_indexes=[HUGE], **NGRAMS), "the weights of its columns"),
        (one_node("SVMClassifier", "ai.onnx.ml", **CLASSES), "its pairs of classes"),
    ],
    ids=["trees", "n-grams", "classes"],
)
def test_a_huge_table_is_refused_at_its_node(load, model, cause):
    with pytest.raises(af.UnsupportedError, match=rf"at \w+ it, .*{cause}"):
        load("onnx", model)


def test_onnx_functions_that_double_at_each_level_are_refused(load):
    def calling(level):
        body = f"t = local.f{level + 1}(x) y = local.f{level + 1}(t)" if level < 30 else "y = Neg(x)"
        return f'<domain: "local", opset_import: ["" : 20, "local" : 1]> f{level} (x) => (y) {{ {body} }}'

    model = onnx_model("y = local.f0(x)", "float x", " ".join(map(calling, range(31))))
    with pytest.raises(af.UnsupportedError, match=r"steps to convert.* with loops"):
        load("onnx", model.SerializeToString())


def test_nested_onnx_loops_that_are_each_traced_twice_are_refused(load):
    def looping(level):
        """The state's size changes, so the body is traced again for any size."""
        inner = looping(level + 1) if level < 10 else ""
        grown = f"t{level} = Concat<axis = 0>(s{level}, s{level})"
        body = f"b(int64 i{level}, bool c{level}, float[] s{level}) => (bool c{level}, float[] t{level})"
        return f"y{level} = Loop(n, , x) <body = {body} {{ {inner} {grown} }}>"

    model = onnx_model(f"{looping(0)} y = Identity(y0)", "int64 n, float[1] x")
    with pytest.raises(af.UnsupportedError, match=r"at \w+ \w+, .*steps to convert"):
        load("onnx", model.SerializeToString())


def test_an_onnx_node_with_a_case_for_every_rank_of_many_inputs_is_refused(load):
    names = [f"x{at}" for at in range(12)]
    nodes = f'y = Einsum<equation = "{",".join(["..."] * 12)}">({", ".join(names)})'
    model = onnx_model(nodes, ", ".join(f"float[] {name}" for name in names))
    with pytest.raises(af.UnsupportedError, match=r"steps to convert.* a shape for each input"):
        load("onnx", model.SerializeToString())


def test_a_huge_table_of_one_number_loads(load):
    ids = node("ids", "Placeholder", dtype="type: DT_INT32", shape="shape { dim { size: 1 } }")
    graph = const("table", "FLOAT", [2**30, 4], 1.5) + ids + node("y", "Gather", "table", "ids")
    assert load("pbtxt", graph)


def test_a_short_list_for_a_huge_tensorflow_constant_is_refused(load):
    with pytest.raises(af.UnsupportedError, match=f"at table, a constant takes {4 * HUGE} bytes"):
        load("pbtxt", const("table", "FLOAT", [HUGE], 1, 2) + node("y", "Neg", "table"))


def test_a_long_string_that_fills_a_tensorflow_constant_is_refused(load):
    graph = const("words", "STRING", [WIDE], '"a"', f'"{"b" * 1000}"')
    with pytest.raises(af.UnsupportedError, match="at words, a constant takes"):
        load("pbtxt", graph + node("y", "StringLower", "words"))


def test_an_input_of_too_high_a_rank_is_refused(load):
    with pytest.raises(af.UnsupportedError, match="input 'x': rank 33 is over the limit of 32"):
        load("onnx", onnx_model("y = Identity(x)", f"float[{','.join('1' * 33)}] x").SerializeToString())
    x = node("x", "Placeholder", dtype="type: DT_FLOAT", shape=f"shape {{ {'dim { size: 1 }' * 33} }}")
    with pytest.raises(af.FormatError, match="the rank of 'x:0' is 33"):
        load("pbtxt", x + node("y", "Identity", "x"))


def test_an_mlir_string_that_never_closes_is_read_only_once(load):
    with pytest.raises(af.FormatError, match=r"line 1: a string .* never closes"):
        load("mlir", "#place = loc(" + '"\\' * 1000)


def test_a_huge_default_for_a_placeholder_is_refused(load):
    graph = const("zeros", "FLOAT", [HUGE]) + node(
        "x", "PlaceholderWithDefault", "zeros", dtype="type: DT_FLOAT"
    )
    with pytest.raises(af.UnsupportedError, match=rf"a constant of shape \({HUGE},\)"):
        load("pbtxt", graph + node("y", "Neg", "x"), inputs=["x"])


@pytest.mark.parametrize(
    "last",
    [
        node("y", "SquaredDifference", "row", "column"),
        node("y", "ClipByValue", "row", "column", "column"),
        node("y", "AddN", "row", "column"),
        node("y", "RFFT", "row", "lengths"),
        node("y", "MatrixDiag", "row"),
        node("y", "RaggedRange", "zero", "lengths", "one"),
    ],
    ids=lambda text: text.split('"')[3],
)
def test_a_huge_tensorflow_constant_waits_until_the_model_runs(load, last):
    graph = const("row", "FLOAT", [WIDE], 1, 2) + const("column", "FLOAT", [WIDE, 1], 1, 2)
    graph += (
        const("lengths", "INT32", [1], 2**30) + const("zero", "INT32", [], 0) + const("one", "INT32", [], 1)
    )
    assert load("pbtxt", graph + last)


def test_a_table_that_is_filled_with_a_huge_range_is_refused(load):
    graph = const("zero", "INT64", [], 0) + const("huge", "INT64", [], HUGE) + const("one", "INT64", [], 1)
    graph += node("table", "HashTableV2", key_dtype="type: DT_INT64", value_dtype="type: DT_INT64")
    graph += node("keys", "Range", "zero", "huge", "one") + node(
        "fill", "InitializeTableV2", "table", "keys", "keys"
    )
    with pytest.raises(af.UnsupportedError, match="at keys, the result of iota takes"):
        load("pbtxt", graph + node("y", "LookupTableFindV2", "table", "one", "zero"))


def test_tensorflow_functions_that_double_at_each_level_are_refused(load):
    library = [
        function(f"f{at}", node("a", f"f{at + 1}", "x") + node("b", f"f{at + 1}", "a"), "b")
        for at in range(30)
    ]
    graph = const("x", "FLOAT", [], 1) + node("y", "f0", "x")
    with pytest.raises(af.UnsupportedError, match="steps to convert"):
        load("pbtxt", f"{graph} library {{ {' '.join(library)} {function('f30', '', 'x')} }}")


def test_a_function_that_binds_itself_anew_at_each_call_is_refused(load):
    library = function("f", node("again", "f", "x", T="type: DT_FLOAT"), "again")
    with pytest.raises(af.UnsupportedError, match="recurs"):
        load("pbtxt", const("x", "FLOAT", [], 1) + node("y", "f", "x") + f"library {{ {library} }}")


def test_a_long_chain_of_initialisers_is_refused(load):
    graph = const("v0", "INT64", [1], 0) + "".join(node(f"v{at + 1}", "Neg", f"v{at}") for at in range(400))
    graph += node("table", "HashTableV2", key_dtype="type: DT_INT64", value_dtype="type: DT_INT64")
    graph += node("fill", "InitializeTableV2", "table", "v400", "v0")
    with pytest.raises(af.UnsupportedError, match="nested too deeply"):
        load("pbtxt", graph + node("y", "LookupTableFindV2", "table", "v0", "v0"))


def mlir_constant(sizes):
    type = f"tensor<{sizes}xf32>"
    constant = f'%0 = "tf.Const"() {{value = dense<1.5> : {type}}} : () -> {type}'
    return f"func.func @main() -> {type} {{\n {constant}\n return %0 : {type}\n}}"


def test_a_huge_mlir_splat_loads(load):
    assert load("mlir", mlir_constant(f"{WIDE}x{WIDE}"))


@pytest.mark.parametrize("sizes", ["9" * 5000, "x".join("1" * 33)], ids=["digits", "rank"])
def test_an_impossible_mlir_shape_is_refused(load, sizes):
    with pytest.raises(af.FormatError, match="line 1: a shape may have 32 sizes"):
        load("mlir", mlir_constant(sizes))


def test_tflite_calls_that_double_at_each_level_are_refused(load):
    def calling(index):
        x, y, z = (Tensor("float32", (1,)) for _ in range(3))
        calls = [Operator("STABLEHLO_COMPOSITE", [a], [b], {"subgraph": index}) for a, b in ((x, y), (y, z))]
        return Subgraph([x], [z], calls)

    last = Tensor("float32", (1,))
    with pytest.raises(af.UnsupportedError, match="with calls inlined"):
        load("tflite", write([*map(calling, range(1, 41)), Subgraph([last], [last], [])]))


def test_tflite_tables_that_all_lead_to_one_are_refused(load):
    count = 500

    def table(vtable, at):
        """A table whose one field is a vector that leads `count` times to what follows it."""
        offsets = range(4 * count, 0, -4)
        return struct.pack(f"<iII{count}I", at - vtable, 4, count, *offsets)

    # Three lists of fields: the version and the subgraphs; the tensors; none.
    vtables = struct.pack("<6H4H2H", 10, 12, 4, 0, 8, 0, 6, 8, 4, 0, 4, 4)
    root = struct.pack(f"<iIII{count}I", 32 - 8, 3, 4, count, *range(4 * count, 0, -4))
    data = struct.pack("<I4s", 32, b"TFL3") + vtables + root
    data += table(20, len(data))
    with pytest.raises(af.UnsupportedError, match="steps to convert"):
        load("tflite", data + struct.pack("<i", len(data) - 28))


@pytest.mark.parametrize(
    "tensor",
    [
        Tensor("float32", (WIDE, WIDE), is_state=True),
        Tensor("float32", (WIDE, WIDE), constant=np.float32([1]), sparsity={0: np.int32([0, 1])}),
    ],
    ids=["state", "sparse"],
)
def test_a_huge_tflite_tensor_is_refused(load, tensor):
    y = Tensor("float32")
    with pytest.raises(af.UnsupportedError, match=f"takes {4 * WIDE**2} bytes"):
        load("tflite", write([Subgraph([], [y], [Operator("NEG", [tensor], [y])])]))


def test_a_tflite_initialiser_that_never_ends_is_refused(load):
    x, y, seen, kept = (Tensor("float32", (1,)) for _ in range(4))
    always = Tensor("bool", (), constant=np.array(True))
    loop = Operator("WHILE", [fixed([1.0])], [y], {"cond_subgraph": 2, "body_subgraph": 3})
    main = Subgraph([x], [x], [Operator("CALL_ONCE", [], [], {"subgraph": 1})])
    called = [Subgraph([], [], [loop]), Subgraph([seen], [always], []), Subgraph([kept], [kept], [])]
    with pytest.raises(af.UnsupportedError, match=r"at WHILE .*steps to convert"):
        load("tflite", write([main, *called]))


def test_a_checkpoint_whose_slices_claim_a_huge_tensor_is_refused(tmp_path):
    def block(records):
        """Records that share no part of their keys, no restart points, a flag and a checksum."""
        body = b"".join(bytes([0, len(key), len(value)]) + key + value for key, value in records) + bytes(5)
        return body + struct.pack("<I", masked_crc32c(body))

    entry = messages.BundleEntryProto(dtype=1, shape={"dim": [{"size": HUGE}]}, slices=[{}])
    entries = block([(b"", b""), (b"w", entry.SerializeToString())])
    index = block([(b"w", bytes([0, len(entries) - 5]))])
    footer = struct.pack("<2x2B36xQ", len(entries), len(index) - 5, 0xDB4775248B80FB57)
    (tmp_path / "saved.index").write_bytes(entries + index + footer)
    with pytest.raises(af.UnsupportedError, match=f"b'w' takes {4 * HUGE} bytes"), limits.budgeted(tmp_path):
        Checkpoint(tmp_path / "saved").read(b"w")
