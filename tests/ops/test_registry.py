"""Every op is declared whole."""

import importlib
import inspect

import numpy as np
import pytest

from asyncflow import ops
from asyncflow.ops.registry import Form, all_definitions

CORE = """arrays.shapes arrays.elementwise arrays.indexing arrays.reductions arrays.products arrays.windows
    flow.sequences flow.control flow.checks flow.state"""
# They have no float operand, or no float result; or they call functions, which are looked into.
NEED_NO_GRADIENT = """argmax argmin argsort argwhere call check check_reporting constant dim fail iota join
    loop reduce_all reduce_any sequence_length shape switch variable_read"""
HAVE_NO_DERIVATIVE = """bitcast python table_entries table_insert table_lookup table_remove variable_scatter
    view_as"""
# They mix or have no rows, or the proof knows them by name.
NEED_NO_ROW_RULE = """argwhere call check check_reporting constant dim fail iota join loop recover sequence
    sequence_add sequence_concatenate sequence_erase sequence_get sequence_insert sequence_length sequence_set
    sequence_stack sequence_unstack shape switch table_entries table_insert table_remove variable_assign
    variable_read variable_scatter"""


def core_ops():
    modules = {f"asyncflow.ops.{name}" for name in CORE.split()}
    values = (value for module in modules for value in vars(importlib.import_module(module)).values())
    return {value for value in values if isinstance(value, ops.OpDef)} | set(ops.UFUNCS.values())


def maps_floats_to_floats(ufunc):
    return any(
        "d" in operands and "d" in results for operands, results in (t.split("->") for t in ufunc.types)
    )


def test_no_core_op_lacks_a_gradient_by_oversight():
    integral = {
        definition.name for ufunc, definition in ops.UFUNCS.items() if not maps_floats_to_floats(ufunc)
    }
    lacking = {definition.name for definition in core_ops() if definition.gradient is None}
    assert lacking - integral == {*NEED_NO_GRADIENT.split(), *HAVE_NO_DERIVATIVE.split()}


def test_no_core_op_lacks_a_row_rule_by_oversight():
    assert {definition.name for definition in core_ops() if definition.rows is None} == set(
        NEED_NO_ROW_RULE.split()
    )


def accepts(function, names):
    parameters = inspect.signature(function).parameters
    return set(names) <= set(parameters) or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def test_every_rule_takes_the_attributes_that_the_type_rule_declares():
    for name, definition in all_definitions().items():
        declared = [
            p for p in inspect.signature(definition.infer).parameters.values() if p.kind is p.KEYWORD_ONLY
        ]
        assert all(parameter.annotation is not parameter.empty for parameter in declared), name
        rules = [definition.sizes, definition.gradient, definition.effects]
        rules += [definition.kernel] if definition.form is Form.KERNEL else []
        for rule in filter(inspect.isfunction, rules):
            assert accepts(rule, [parameter.name for parameter in declared]), f"{name}: {rule}"


def test_a_name_is_defined_once():
    with pytest.raises(ValueError, match="defined twice"):
        ops.define("add", lambda x: x.type, np.negative)
