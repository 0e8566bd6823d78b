"""What an op's traits promise, its NumPy kernel does."""

import random
from contextlib import suppress

import numpy as np
import pytest

from asyncflow import ops
from asyncflow.backends.cpu.rows.arithmetic import OPERATIONS
from asyncflow.backends.cuda.expressions import RULES
from asyncflow.loops.lowering import SHARED_RULES
from asyncflow.ops import Trait, having
from asyncflow.ops.builder import RULE_ERRORS
from asyncflow.ops.registry import constant_value, plain
from tests.ops.test_type_rules import CASES, Operands


def by_name(definitions):
    ordered = sorted(definitions, key=lambda definition: definition.name)
    return pytest.mark.parametrize("definition", ordered, ids=lambda definition: definition.name)


def uses(definition):
    """Operands of numbers that the type rule takes, with their attributes."""
    rng, found = random.Random(definition.name), []
    while len(found) < 30:
        operands, attributes = CASES[definition](Operands(rng))
        operands = [*map(plain, operands)]
        with suppress(*RULE_ERRORS):
            definition.infer(*map(constant_value, operands), **attributes)
            if all(x.size and not x.dtype.hasobject for x in operands):
                found.append((operands, attributes))
    return found


@by_name(having(Trait.VIEW))
def test_a_view_copies_nothing_and_a_reshape_keeps_the_order(definition):
    for operands, attributes in uses(definition):
        result = definition.compute(operands, attributes)
        assert np.shares_memory(result, operands[0]) or not result.size
        if Trait.RESHAPE in definition.traits:
            np.testing.assert_array_equal(result.ravel(), operands[0].ravel())


@by_name(having(Trait.INFALLIBLE) & CASES.keys())
def test_whether_an_infallible_op_fails_depends_on_shapes_alone(definition):
    for operands, attributes in uses(definition):
        data, successes = operands[: definition.first_size], 0
        for number in -1, 0, 99:
            given = [np.full(x.shape, number).astype(x.dtype) for x in data]
            with suppress(ValueError):
                definition.compute(given + operands[len(data) :], attributes)
                successes += 1
        assert successes in (0, 3)


@by_name(having(Trait.ALIAS))
def test_an_alias_gives_its_operand_itself(definition):
    x, attributes = np.arange(1), {"message": ""} if definition.name == "ensure" else {}
    assert definition.kernel(x, np.int64(1), **attributes) is x


@by_name(having(Trait.REDUCTION))
def test_a_reduction_combines_by_the_op_that_it_names(definition):
    x = np.array([True, False]) if "logical" in definition.combine else np.array([3, 5])
    assert definition(x, axes=None, keepdims=False) == ops.registry.lookup(definition.combine)(*x)


def test_the_renderers_compile_the_same_elementwise_ops():
    names = {definition.name for definition in having(Trait.ELEMENTWISE)} - SHARED_RULES.keys()
    assert names & OPERATIONS.keys() == names & RULES.keys()
