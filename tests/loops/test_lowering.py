"""The loop IR on its own, with no renderer."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow.loops.buffers import slots_for
from asyncflow.loops.conditions import ones_among
from asyncflow.loops.fusion import grouped
from asyncflow.loops.lowering import Lowering
from asyncflow.loops.pipelines import with_pipelines
from asyncflow.loops.rules import rules_for

RULES = rules_for(dict.fromkeys(["add", "divide", "exp", "subtract", "tanh"], "f"))


def graph_of(function, *shapes):
    specs = [af.Spec(shape, "float32") for shape in shapes]
    return af.function(function).trace(*specs)._compiled[0].executable.lowered


def lowered(graph, assumed=frozenset()):
    lowering = Lowering(RULES, graph.parameters, assumed)
    values = dict(zip(graph.parameters, lowering.inputs))
    lowering.run(graph.ops, values)
    for result in graph.results:
        lowering.output(lowering.view(values[result]))
    return lowering, grouped(lowering.needed_nodes(), lowering.output_buffers.keys())


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def test_the_example_in_the_architecture_is_one_group_that_stores_one_buffer():
    _, (group,) = lowered(graph_of(lambda x: np.tanh(x.T + 1).sum(axis=0), ["n", 8]))
    assert str(group) == "kernel over 8*n0000 elements, 8 a row: add, tanh, reduce_add"
    assert len(group.stored) == 1


def test_attention_is_one_pipeline():
    lowering, groups = lowered(graph_of(lambda q, k, v: softmax(q @ k.mT) @ v, *[[4, "n", 16]] * 3))
    (pipeline,) = with_pipelines(groups, lowering.output_buffers.keys())
    assert [stage.has_product for stage in pipeline.stages] == [True, False, True]


def test_a_chain_of_layers_takes_turns_in_two_slots():
    lowering, groups = lowered(graph_of(lambda x, w: x @ w @ w @ w @ w @ w, ["n", 8], [8, 8]))
    assert [len(slot.buffers) for slot in slots_for(groups, lowering.output_buffers)] == [2, 2]


@pytest.mark.parametrize(
    ("rows", "general", "with_ones"), [(3, True, True), (1, False, True), (2, False, False)]
)
def test_the_conditions_refuse_a_stretched_size_unless_it_was_assumed(rows, general, with_ones):
    graph, given = graph_of(lambda x, y: x + y, ["n"], ["m"]), [np.zeros(3), np.zeros(rows)]
    for assumed, fits in (frozenset(), general), (ones_among(graph.parameters, given), with_ones):
        assert (lowered(graph, assumed)[0].conditions.met_by(given) is not None) == fits


def test_an_op_that_a_renderer_cant_write_is_not_supported():
    supported = [RULES.supports_all(graph_of(f, [3])) for f in (lambda x: np.tanh(x), lambda x: np.sin(x))]
    assert supported == [True, False]
