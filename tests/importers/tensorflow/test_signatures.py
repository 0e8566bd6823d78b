"""How a SavedModel's signatures are called, and what becomes of one that can't run."""

import re

import cramjam
import numpy as np
import pytest
from click.testing import CliRunner
from google.protobuf import text_format

import asyncflow as af
from asyncflow import batch
from asyncflow.cli import main
from asyncflow.importers.tensorflow.crc32c import masked_crc32c
from asyncflow.importers.tensorflow.messages import messages
from asyncflow.protos.tensorflow import read_varints
from tests.importers.tensorflow.recorded import CORPUS
from tests.ops.test_batched_text import varint

FLOAT = 'attr { key: "dtype" value { type: DT_FLOAT } }'
ONE = 'attr { key: "value" value { tensor { dtype: DT_FLOAT float_val: 1 } } }'
GRAPH = f"""
    node {{ name: "price" op: "Placeholder" {FLOAT} }}
    node {{ name: "discount" op: "Placeholder" {FLOAT} }}
    node {{ name: "one" op: "Const" {ONE} }}
    node {{ name: "bonus" op: "PlaceholderWithDefault" input: "one" {FLOAT} }}
    node {{ name: "total" op: "Sub" input: "price" input: "discount" }}
    node {{ name: "less" op: "Sub" input: "price" input: "bonus" }}
    node {{ name: "rate" op: "VariableV2" {FLOAT} attr {{ key: "shape" value {{ shape {{ }} }} }} }}
    node {{ name: "init" op: "Assign" input: "rate" input: "one" }}
    node {{ name: "scaled" op: "Mul" input: "price" input: "rate" }}
    node {{ name: "step" op: "AssignAdd" input: "rate" input: "price" }}
    node {{ name: "train" op: "ApplyUnheardOf" input: "step" }}
"""


def saved_model(folder, **signatures):
    """Each signature is its inputs' nodes, and then its output's."""
    saved = messages.SavedModel()
    graph = saved.meta_graphs.add()
    text_format.Parse(GRAPH, graph.graph_def)
    graph.collection_def["legacy_init_op"].node_list.value.append("init")
    for name, (*inputs, output) in signatures.items():
        for node in inputs:
            info = graph.signature_def[name].inputs[node]
            info.name, info.dtype = f"{node}:0", 1
        graph.signature_def[name].outputs["y"].name = f"{output}:0"
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    return folder


@pytest.fixture(params=["imported", ".afb", ".aft"])
def load(request, tmp_path):
    def load(path):
        if request.param != "imported":
            af.save(tmp_path / f"saved{request.param}", af.load(path))
            path = tmp_path / f"saved{request.param}"
        return af.load(path, jit=False)

    return load


def test_inputs_with_no_order_must_be_named(load, tmp_path):
    total = load(saved_model(tmp_path, total=["price", "discount", "total"]))["total"]
    assert total(price=10.0, discount=3.0)["y"] == 7
    for args, kwargs in [((10.0, 3.0), {}), ((10.0,), {"price": 3.0})]:
        with pytest.raises(af.SignatureError, match="by name: discount=, price="):
            total(*args, **kwargs)


def test_the_only_required_input_may_come_by_position(load, tmp_path):
    less = load(saved_model(tmp_path, less=["price", "bonus", "less"]))["less"]
    assert [less(10.0)["y"], less(10.0, bonus=4.0)["y"]] == [9, 6]
    with pytest.raises(af.SignatureError, match="by name: bonus="):
        less(10.0, 4.0)


def test_a_graphs_feeds_have_an_order_only_if_the_user_lists_them(tmp_path):
    (tmp_path / "g.pbtxt").write_text(GRAPH)
    listed = af.load(tmp_path / "g.pbtxt", inputs=["discount", "price"], outputs=["total"], jit=False)
    assert listed["main"](3.0, 10.0)["total"] == 7
    with pytest.raises(af.SignatureError, match="by name"):
        af.load(tmp_path / "g.pbtxt", outputs=["total"])["main"](3.0, 10.0)


def test_a_signature_that_cannot_run_fails_alone(load, tmp_path):
    module = load(saved_model(tmp_path, learn=["price", "train"], score=["price", "scaled"]))
    assert list(module) == ["score"] and "learn" not in module
    assert module["score"](3.0)["y"] == 3
    with pytest.raises(af.UnsupportedError, match=r"'learn' can't run: .*ApplyUnheardOf"):
        module["learn"]
    assert str(tmp_path) not in module.refused["learn"]


def test_no_signature_stands_in_for_a_default_that_cannot_run(tmp_path):
    model = saved_model(tmp_path, serving_default=["price", "train"], score=["price", "scaled"])
    (tmp_path / "rows.csv").write_text("price\n3\n")
    reason = r"serving_default'? can't run: .*ApplyUnheardOf"
    with pytest.raises(af.UnsupportedError, match=reason):
        batch.run(model, tmp_path / "rows.csv", tmp_path / "out.csv")
    for command, *arguments in (["run", "price=3"], ["bench"], ["inspect"]):
        result = CliRunner().invoke(main, [command, str(model), *arguments])
        assert re.search(reason, result.output) and result.exit_code == (0 if command == "inspect" else 2)


def test_what_only_a_refused_signature_writes_stays_constant(tmp_path):
    af.save(
        tmp_path / "m.aft",
        af.load(saved_model(tmp_path, learn=["price", "train"], score=["price", "scaled"])),
    )
    assert "variable_read" not in (tmp_path / "m.aft").read_text()


def test_a_model_with_no_signature_that_can_run_does_not_load(tmp_path):
    with pytest.raises(af.UnsupportedError, match="not supported: ApplyUnheardOf"):
        af.load(saved_model(tmp_path, learn=["price", "train"]))


def compressed(table, pack=cramjam.snappy.compress_raw):
    """An index of one block of records, as the TensorFlow inside Google writes it."""

    def block(content):
        packed = bytes(pack(content)) + b"\x01"
        return packed + masked_crc32c(packed).to_bytes(4, "little")

    (_, _, offset, _), _ = read_varints(table, len(table) - 48, 4)
    (_, key_length, _), at = read_varints(table, offset, 3)
    (_, size), _ = read_varints(table, at + key_length, 2)
    records = block(table[:size])
    handle = varint(0) + varint(len(records) - 5)
    index = block(bytes([0, 1, len(handle), 255]) + handle + np.int32([0, 1]).tobytes())
    footer = bytes(2) + varint(len(records)) + varint(len(index) - 5)
    return records + index + footer.ljust(40, b"\0") + table[-8:]


def test_a_checkpoint_index_may_be_compressed(tmp_path):
    case = CORPUS["keras3_mlp"].copied_to(tmp_path)
    index = case.model / "variables" / "variables.index"
    plain = index.read_bytes()
    index.write_bytes(compressed(plain))
    case.replay(case.load(jit=False))
    index.write_bytes(compressed(plain, lambda content: bytes(cramjam.snappy.compress_raw(content))[:-3]))
    with pytest.raises(af.FormatError, match=r"variables\.index: it is damaged"):
        case.load()
    index.write_bytes(compressed(plain, lambda content: varint(2**32 - 1) + content))
    with pytest.raises(af.UnsupportedError, match="index takes 4294967295 bytes"):
        case.load()


def test_a_meta_graph_loads_as_the_graph_inside_it(tmp_path):
    meta = messages.MetaGraphDef(meta_info_def={"tags": ["serve"]})
    text_format.Parse(GRAPH, meta.graph_def)
    for name, content in [("m.pb", meta.SerializeToString()), ("m.pbtxt", str(meta).encode())]:
        (tmp_path / name).write_bytes(content)
        assert af.load(tmp_path / name, outputs=["less"], jit=False)["main"](3.0)["less"] == 2


def test_assigning_the_first_value_again_resets_a_variable_that_another_signature_changes(load, tmp_path):
    module = load(saved_model(tmp_path, a_reset=["init"], b_step=["price", "step"]))
    assert module["b_step"](2.0)["y"] == 3
    module["a_reset"]()
    assert module["b_step"](5.0)["y"] == 6
