"""Every op agrees with TensorFlow."""

import inspect

import numpy as np
import pytest

import asyncflow as af
from asyncflow.importers.tensorflow.decoding import Library
from asyncflow.importers.tensorflow.messages import messages
from asyncflow.importers.tensorflow.model import Edge, Function
from asyncflow.importers.tensorflow.program import reached_ops
from asyncflow.importers.tensorflow.registry import all_converters
from asyncflow.importers.tensorflow.schedule import BAGS, FORWARD
from tests.importers.tensorflow import op_table
from tests.importers.tensorflow.ops.recording import recorded

GRAPHS = recorded()
# These work only while a SavedModel is restored. `test_saved_models.py` checks that its models hold them.
IN_SAVED_MODELS = {
    "AnonymousMutableDenseHashTable", "AnonymousMutableHashTable", "AnonymousMutableHashTableOfTensors",
    "InitializeTableFromTextFile", "InitializeTableFromTextFileV2", "ReadFile", "RestoreV2",
}  # fmt: skip
# Its cases are in `tests/importers/stablehlo`.
FROM_JAX = "XlaCallModule"


def ops_of(graph):
    definition = messages.GraphDef.FromString(graph.content)
    results = tuple(Edge(f"y{at}") for at in range(graph.results))
    return reached_ops([Function("main", Library(definition.library).nodes(definition.node), (), results)])


def test_every_converter_has_a_case():
    reached = set().union(*map(ops_of, GRAPHS.values()))
    assert all_converters().keys() - reached - {BAGS, FORWARD, FROM_JAX} == IN_SAVED_MODELS


@pytest.mark.parametrize("name", [name for name in GRAPHS if name.startswith("embeddings-")])
def test_only_a_plain_sparse_lookup_becomes_one_op(name, folder):
    (folder / "model.pb").write_bytes(GRAPHS[name].in_form("any sizes", GRAPHS[name].calls[0].inputs))
    af.save(folder / "model.aft", af.load(folder / "model.pb", jit=False))
    assert ("row_bags" in (folder / "model.aft").read_text()) == ("plain" in name)


@pytest.mark.parametrize("name", GRAPHS)
def test_an_op_gives_the_recorded_answers(name, folder):
    graph = GRAPHS[name]
    graph.check(folder, "exact" if graph.may_refuse("any batch") else "any batch")


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPHS)
def test_an_op_gives_the_recorded_answers_when_saved_and_compiled(name, folder):
    graph = GRAPHS[name]
    assert graph.check(folder, "any sizes", jit=True, saved=True) or graph.check(
        folder, "exact", jit=True, saved=True
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs")


@pytest.fixture(scope="module")
def cases():
    from tests.importers.tensorflow.ops.catalogue import all_cases

    return all_cases()


@pytest.mark.tensorflow
def test_every_case_is_recorded(cases):
    assert cases.keys() == GRAPHS.keys(), "run: python -m tests.importers.tensorflow.ops.recording"


@pytest.mark.tensorflow
@pytest.mark.parametrize("name", GRAPHS)
def test_an_op_agrees_with_tensorflow_in_every_form(name, cases, folder):
    graph = cases[name].answered()
    for form in graph.forms:
        graph.check(folder, form)


@pytest.mark.tensorflow
def test_the_converters_defaults_are_tensorflows():
    from tensorflow.python.framework import op_def_registry

    for op, converter in all_converters().items():
        parameters = inspect.signature(converter.function).parameters
        for attribute in getattr(op_def_registry.get(op), "attr", ()):
            if attribute.name in converter.keywords and attribute.HasField("default_value"):
                node = messages.NodeDef(name="node", op=op)
                node.attr[attribute.name].ParseFromString(attribute.default_value.SerializeToString())
                want = Library(messages.FunctionDefLibrary()).nodes([node])["node"].attributes[attribute.name]
                got = parameters[attribute.name].default
                assert (np.float32(got) if isinstance(want, float) else got) == want, (op, attribute.name)


def test_the_tables_in_the_docs_are_current():
    assert op_table.PAGE.read_text("utf-8") == op_table.current_page(), op_table.__doc__
