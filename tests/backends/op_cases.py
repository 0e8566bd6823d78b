"""Each op that a device may run, checked against its NumPy kernel."""

import itertools
import random
from contextlib import suppress

import numpy as np

import asyncflow as af
from asyncflow import ops
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.ops.builder import RULE_ERRORS
from asyncflow.ops.flow import checks
from asyncflow.ops.registry import all_definitions
from asyncflow.runtime import Options
from tests.frontend.numpy.comparing import assert_same
from tests.ops import test_type_rules as drawn

DTYPES = [
    np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8")
]
CONVERSIONS = [ops.cast, ops.bitcast]
# So a new elementwise op is checked on every device with no case of its own.
ELEMENTWISE = [
    each
    for each in all_definitions().values()
    if ops.Trait.ELEMENTWISE in each.traits and each is not ops.where
]


def _condition(operands):
    return operands.array(operands.near(), "bool", operands.pick(0, 1), 1)


SHAPED = {
    **{definition: draw for definition, draw in drawn.CASES.items() if definition not in ELEMENTWISE},
    ops.reduce_min: drawn.reduction,
    ops.reduce_all: drawn.reduction,
    ops.argmin: drawn.CASES[ops.argmax],
    ops.check: lambda o: ([_condition(o)], {"message": "no"}),
    checks.ensure: lambda o: ([o.array(), _condition(o)], {"message": "no"}),
}


def moved(function, device, **options):
    """A traced function on another device, without tracing it again."""
    return af.Function("moved", signature_of(function), Options(device, **options))


def hard_numbers(dtype):
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, limits.bits, limits.max, limits.min, *([-1, -3, -7] * (dtype.kind == "i"))]
    elif dtype.kind == "f":
        numbers = [0, -0.0, 0.5, 1, -1, 1.5, 2.5, -3, 7, np.nan, np.inf, -np.inf]
    else:
        numbers = [0, 1, 1 + 2j, -0.5j] if dtype.kind == "c" else [False, True]
    return np.array(numbers, dtype)


def elementwise_uses(dtype):
    """Each op that takes the dtype, with its attributes."""
    uses = [(each, {}) for each in ELEMENTWISE if each not in CONVERSIONS]
    uses += [(each, {"dtype": target}) for each in CONVERSIONS for target in DTYPES]
    for definition, attributes in uses:
        with suppress(*RULE_ERRORS):
            numbers = hard_numbers(dtype)
            definition(*[numbers] * getattr(definition.kernel, "nin", 1), **attributes)
            yield definition, attributes


def check_elementwise(dtype, device, jit):
    """Every op on every pair of hard numbers."""
    uses, numbers = list(elementwise_uses(dtype)), hard_numbers(dtype)

    def apply_all(a, b, always):
        # With a computed operand in common the ops fuse, so there are few kernels to compile.
        a, b = ops.where(always, a, b), ops.where(always, b, a)
        # What a float outside an integer's range becomes is up to the processor.
        tame = np.where((a.real >= 0) & (a.real < 100), a, np.zeros((), dtype)) if dtype.kind in "fc" else a
        results = []
        for definition, attributes in uses:
            first = tame if definition is ops.cast and attributes["dtype"].kind in "iu" else a
            results.append(definition(*(first, b)[: getattr(definition.kernel, "nin", 1)], **attributes))
        return results

    pairs = np.repeat(numbers, len(numbers)), np.tile(numbers, len(numbers))
    arguments = *pairs, np.ones(len(numbers) ** 2, bool)
    results = af.function(apply_all, device=device, jit=jit)(*arguments)
    with np.errstate(invalid="ignore"):
        wanted = apply_all(*arguments)
    for (definition, attributes), result, expected in zip(uses, results, wanted, strict=True):
        try:
            assert_same(result, expected)
        except AssertionError as error:
            error.add_note(f"{definition.name} {attributes}")
            raise


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except af.OpError as error:
        return f"{error.op}: {error.reason}"


def assert_agrees(on_host, device, *arguments, jit=True):
    """Returns the outcome."""
    got, wanted = (outcome(each, *arguments) for each in (moved(on_host, device, jit=jit), on_host))
    if isinstance(wanted, str) or isinstance(got, str):
        assert got == wanted
    else:
        assert_same(got, wanted)
    return wanted


def check_shaped(definition, device, handed_back, successes, modes=(True, False)):
    """Draws operands until enough have run where they were placed. Those that don't fit must fail alike."""
    rng = random.Random(definition.name)
    for _ in range(100 * successes):
        operands, attributes = SHAPED[definition](drawn.Operands(rng))
        arrays = [operand for operand in operands if isinstance(operand, np.ndarray)]
        try:
            on_host = _traced(definition, operands, attributes)
        except af.TraceError:
            continue
        handed_back.clear()
        for jit in modes:
            wanted = assert_agrees(on_host, device, *arrays, jit=jit)
        if not (handed_back or isinstance(wanted, str)) and all(array.size for array in (*arrays, *wanted)):
            successes -= 1
            if not successes:
                return
    raise AssertionError("too few operands fitted")


def _traced(definition, operands, attributes):
    """The op as a function of its arrays, whose sizes it doesn't know."""

    def apply(*arrays):
        given = list(arrays)
        result = definition(
            *(given.pop(0) if flag else x for x, flag in zip(operands, is_array)), **attributes
        )
        return [] if definition is ops.check else [result]

    is_array = [isinstance(operand, np.ndarray) for operand in operands]
    specs = [af.Spec([None] * x.ndim, x.dtype) for x in itertools.compress(operands, is_array)]
    return af.function(apply, jit=False).trace(*specs)
