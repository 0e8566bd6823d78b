"""Verifies every op with extreme operands and attributes, and prints those that take too much.

It caps its own memory and time, so run it as a script: python -m tests.bytecode.hostile_ops TRIES
"""

import inspect
import random
import resource
import signal
import sys
from typing import get_args

import numpy as np

from asyncflow.bytecode.attributes import declared_attributes
from asyncflow.bytecode.verifier import verified
from asyncflow.errors import FormatError
from asyncflow.ir import CHAIN, Graph, Op, Resource, SequenceType, Value, dims, tensor
from asyncflow.ir.dtypes import DTYPES
from asyncflow.ir.stored import UNDECLARED
from asyncflow.ops.registry import all_definitions
from tests.bytecode.programs import exported

SPARE_BYTES = 1 << 28
CPU_SECONDS = 2

NUMBERS = [0, 0, 1, 1, 1, 2, 3, -1, -1, 2**31, 2**40, 2**62, -(2**62)]
SIZES = [0, 1, 1, 2, 3, 64, 2**31, 2**62, dims.symbol("n"), dims.symbol("m")]
KINDS = [DTYPES[name] for name in ("float32", "float32", "int64", "int64", "bool", "string", "uint8")]
VARIABLE = Resource("variable", (tensor(None, KINDS[0]),), (np.zeros(2, KINDS[0]),))


class TooSlow(BaseException):
    pass


def operand(chance, dtype, rank, parameters, ops):
    if chance.random() < 0.35:
        array = np.array(
            chance.choice([chance.choice(NUMBERS)] * 2 + [chance.choices(NUMBERS, k=rank)]), np.int64
        )
        ops.append(Op("constant", (), {"value": array}, (Value(UNDECLARED),)))
        return ops[-1].result
    type = tensor(
        chance.choices(SIZES, k=chance.choice([rank, rank, rank, 0, 1])), chance.choice([dtype] * 9 + KINDS)
    )
    parameters.append(Value(chance.choice([type] * 12 + [tensor(None, dtype), SequenceType(type), CHAIN])))
    return parameters[-1]


def attribute(chance, kind, annotation, rank):
    numbers = tuple(chance.choices(NUMBERS, k=chance.choice([0, 1, rank, max(rank - 2, 0)])))
    type = tensor(chance.choices(SIZES, k=rank), KINDS[0])
    choices = [
        *get_args(annotation), chance.choice(NUMBERS), numbers, tuple(zip(numbers, numbers)),
        np.array(numbers, np.int64), np.array(numbers, np.float32), 1e300, None, True, "", b"", ("a",),
        chance.choice(KINDS), type, (type,), VARIABLE,
    ]  # fmt: skip
    return chance.choice([choice for choice in choices if kind.allows(choice)] or [None])


def hostile_program(definition, chance):
    dtype, rank, parameters, ops = chance.choice(KINDS), chance.choice([0, 1, 2, 3, 4, 4, 32]), [], []
    signature = inspect.signature(definition.infer, eval_str=True).parameters
    counts = {
        inspect.Parameter.POSITIONAL_OR_KEYWORD: 1,
        inspect.Parameter.VAR_POSITIONAL: chance.choice([1, rank]),
    }
    count = sum(counts.get(parameter.kind, 0) for parameter in signature.values())
    operands = tuple(operand(chance, dtype, rank, parameters, ops) for _ in range(count))
    attributes = {
        name: attribute(chance, kind, signature[name].annotation, rank)
        for name, kind in declared_attributes(definition).kinds.items()
    }
    ops.append(Op(definition.name, operands, attributes, (Value(UNDECLARED),)))
    return exported(Graph("main", tuple(parameters), tuple(ops), ()))


def runs_away(program):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        verified(program)
    except FormatError as error:
        return isinstance(error.__context__, MemoryError)
    except TooSlow:
        return True
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return False


def give_up(number, frame):
    raise TooSlow


def main(tries):
    definitions = all_definitions()
    with open("/proc/self/statm") as status:
        limit = int(status.read().split()[0]) * resource.getpagesize() + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    signal.signal(signal.SIGPROF, give_up)
    for name, definition in definitions.items():
        for seed in range(tries):
            program = hostile_program(definition, random.Random(f"{name} {seed}"))
            if runs_away(program):
                op = program.graphs()[0].ops[-1]
                print(name, [str(value.type) for value in op.operands], op.attributes)
                break


if __name__ == "__main__":
    main(int(sys.argv[1]))
