"""Feeds and fetches, and graphs that are refused."""

import numpy as np
import pytest

import asyncflow as af
from tests.importers.tensorflow.recorded import CORPUS


def node(name, op, *inputs, **attributes):
    edges = "".join(f' input: "{edge}"' for edge in inputs)
    values = "".join(f' attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attributes.items())
    return f'node {{ name: "{name}" op: "{op}"{edges}{values} }}\n'


def text(name, value):
    return node(name, "Const", value=f'tensor {{ dtype: DT_STRING string_val: "{value}" }}')


def function(name, *nodes, returns):
    body = "".join(line.replace("node {", "node_def {", 1) for line in nodes)
    return f"""library {{ function {{
        signature {{ name: "{name}" input_arg {{ name: "a" }} output_arg {{ name: "b" }} }}
        {body} ret {{ key: "b" value: "{returns}" }} }} }}"""


X = node("x", "Placeholder", dtype="type: DT_FLOAT", shape="shape { dim { size: -1 } }")
CHAIN = X, node("negated", "Neg", "x"), node("y", "Square", "negated")


@pytest.fixture
def load(tmp_path):
    def load(*parts, **options):
        (tmp_path / "model.pbtxt").write_text("".join(parts))
        return af.load(tmp_path / "model.pbtxt", jit=False, **options)["main"]

    return load


def test_by_default_placeholders_are_fed_and_unused_nodes_fetched(load):
    assert load(*CHAIN)(**{"x:0": np.float32([3])}) == {"y:0": [9]}


def test_an_inner_tensor_can_be_fed(load):
    assert load(*CHAIN, inputs=["negated"], outputs=["y"])(negated=np.float32([4])) == {"y": [16]}


def test_feeding_an_unsupported_op_cuts_it_off(load):
    nodes = X, node("odd", "Unheard", "x", T="type: DT_FLOAT"), node("y", "Neg", "odd")
    assert load(*nodes, inputs=["odd"])(np.float32([4])) == {"y:0": [-4]}


def test_a_misspelt_fetch_suggests_the_name(load):
    with pytest.raises(af.Error, match=r"no node 'negate'.*negated"):
        load(*CHAIN, outputs=["negate"])


def test_a_placeholder_left_out_of_the_feeds_is_named(load):
    with pytest.raises(af.Error, match=r"also need \['x:0'\]"):
        load(*CHAIN, inputs=[], outputs=["y"])


def test_a_device_that_the_machine_lacks_is_only_a_hint(load):
    assert load(X, 'node { name: "y" op: "Neg" input: "x" device: "/device:GPU:7" }')([1.0]) == {"y:0": [-1]}


def test_wrong_tags_list_those_that_there_are():
    with pytest.raises(af.Error, match=r"pass tags=\['serve'\]"):
        CORPUS["tf1_saved_model"].load(tags=["train"])


def test_one_error_lists_every_missing_op_that_is_reached(load):
    with pytest.raises(
        af.UnsupportedError, match=r"model\.pbtxt: .* supported: First, Inner, Second\."
    ) as error:
        load(
            X,
            node("a", "First", "x"),
            node("b", "PartitionedCall", "a", f='func { name: "f" }'),
            node("y", "Second", "b"),
            node("spare", "Unreached", "x"),
            function("f", node("c", "Inner", "a"), returns="c:y:0"),
            outputs=["y"],
        )
    assert "Unreached" not in str(error.value)


def test_an_op_that_nothing_reaches_is_no_obstacle(load):
    assert load(*CHAIN, node("spare", "Unheard", "x"), outputs=["y"])([2.0]) == {"y": [4]}


@pytest.mark.parametrize(
    "op",
    [
        "PyFunc",
        "PyFuncStateless",
        "EagerPyFunc",
        "ReadFile",
        "WriteFile",
        "MatchingFiles",
        "SaveV2",
        "RestoreV2",
    ],
)
def test_files_and_python_are_refused(load, op, tmp_path):
    target = tmp_path / "notes.txt"
    target.write_text("kept")
    operands = ["path"] * {"WriteFile": 2, "RestoreV2": 3}.get(op, 1)
    with pytest.raises(af.UnsupportedError, match=f"use files or call Python.*: {op}\\."):
        load(text("path", target.as_posix()), node("y", op, *operands), outputs=["y"])
    assert target.read_text() == "kept"


def test_a_table_reads_no_file_but_a_saved_models_asset(load, tmp_path):
    (tmp_path / "words.txt").write_text("word\n")
    with pytest.raises(af.UnsupportedError, match=r"words\.txt.*not among the assets"):
        load(
            text("path", (tmp_path / "words.txt").as_posix()),
            node("table", "HashTableV2", key_dtype="type: DT_STRING", value_dtype="type: DT_INT64"),
            node(
                "fill",
                "InitializeTableFromTextFileV2",
                "table",
                "path",
                key_index="i: -2",
                value_index="i: -1",
            ),
            node("y", "LookupTableSizeV2", "table"),
        )


def test_printing_to_a_file_writes_nothing(load, tmp_path):
    log = tmp_path / "log.txt"
    printing = node("print", "PrintV2", "words", output_stream=f's: "file://{log.as_posix()}"')
    assert load(X, text("words", "hello"), printing, node("y", "Neg", "x", "^print"))([1.0]) == {"y:0": [-1]}
    assert not log.exists()


def test_a_variable_without_a_value_asks_for_a_frozen_graph(load):
    weight = node("weight", "VariableV2", dtype="type: DT_FLOAT", shape="shape {}")
    with pytest.raises(af.UnsupportedError, match=r"'weight' has no value.*freeze"):
        load(X, weight, node("y", "Mul", "x", "weight"))


def test_a_function_that_calls_itself_is_refused(load):
    with pytest.raises(af.UnsupportedError, match="'f' recurs"):
        load(X, node("y", "f", "x"), function("f", node("c", "f", "a"), returns="c:b:0"))


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([node("y", "Neg", "gone")], "'gone' that it doesn't have"),
        ([node("y", "Neg", "x"), node("y", "Abs", "x")], "two nodes are called 'y'"),
        ([node("y", "Neg", "z"), node("z", "Neg", "y")], "cycle"),
        ([node("z", "Neg", "x"), node("y", "Neg", "z:1")], "no output"),
        ([node("y", "MatMul", "x", "x")], "MatMul 'y'.*rank 2"),
        ([node("y", "Unpack", "x", num="i: 4000000000")], "num is 4000000000"),
        ([node("y", "FakeQuantWithMinMaxArgs", "x", num_bits="i: 4000000000")], "num_bits is 4000000000"),
        ([node("y", "Cast", "x")], "Cast 'y'.*DstT"),
        ([node("y", "PartitionedCall", "x", f='func { name: "gone" }')], "function 'gone'"),
    ],
)
def test_a_graph_that_makes_no_sense_says_where(load, nodes, reason):
    with pytest.raises(af.FormatError, match=f"model.pbtxt.*{reason}"):
        load(X, *nodes, outputs=["y"])


def test_a_failure_at_run_time_names_the_node(load):
    index = node("i", "Placeholder", dtype="type: DT_INT32")
    main = load(X, index, node("pick", "Gather", "x", "i"))
    for bad in (-1, 2):
        with pytest.raises(af.OpError, match=r"model\.pbtxt.*pick"):
            main(**{"x:0": np.float32([1, 2]), "i:0": np.int32(bad)})


def test_leftovers_inside_a_loop_are_not_fetched():
    case = CORPUS["tf1_while_loop"]
    assert set(af.load(case.model, jit=False)["main"](**case.first_inputs)) >= set(
        case.case["import"]["outputs"]
    )


def test_an_imported_model_holds_no_path_of_its_caller(tmp_path):
    af.save(tmp_path / "model.aft", CORPUS["frozen_text_control_edges"].load())
    assert "recorded.py" not in (tmp_path / "model.aft").read_text()
