"""Compiles a nest, and runs it."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from asyncflow.backends.cpu.llvm import compiler
from asyncflow.backends.cpu.llvm.emit import Module
from asyncflow.backends.cpu.nests import context, control
from asyncflow.backends.cpu.nests.preparing import prepared
from asyncflow.backends.cpu.nests.rules import constants_in, rule_for
from asyncflow.backends.cpu.nests.scopes import MAX_BYTES, Nest, Scope
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.ir import Array, Graph, Op, Value
from asyncflow.ir.graph import tally
from asyncflow.loops.lowering import arrays
from asyncflow.ops.registry import definition_of

# It keeps the GIL, which the nest releases itself; and it raises what a callback has.
_Entry = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int64)
_Memory, _Objects = ctypes.c_char * MAX_BYTES, ctypes.py_object * MAX_BYTES


class _Source(NamedTuple):
    """As a recipe, the code itself: a graph would keep its weights alive in the cache."""

    text: str

    def emit(self, module: Module) -> None:
        module.declarations["nest"] = self.text


class NestCode:
    def __init__(self, graph: Graph) -> None:
        inputs, constants = graph.parameters, constants_in(graph)
        self._inputs, self._results = inputs, arrays(graph.results)
        self._constants = [np.require(value.constant, requirements="CA") for value in constants]
        module, given = Module(current_processor()), [*constants, *inputs]
        context.emit_routines(module)
        f = module.function("nest", 1)
        nest = Nest(f, rule_for, {}, exchange=context.INPUTS + len(given))
        items = [nest.from_numpy(f.word(context.INPUTS + at), value) for at, value in enumerate(given)]
        nest.constants = {id(value.constant): item for value, item in zip(constants, items)}
        scope = Scope(nest)
        control.hand_to_python(scope, scope.run(prepared(graph), dict(zip(inputs, items[len(constants) :]))))

        self._requests, self._exchange = nest.requests, nest.exchange
        self._start = np.zeros(nest.exchange + nest.exchanged, np.int64)
        self._start[context.INPUTS :][: len(constants)] = list(map(id, self._constants))
        functions = {name: ctypes.pythonapi[name] for name in context.PYTHON_FUNCTIONS}
        imports = {name: ctypes.cast(each, ctypes.c_void_p).value or 0 for name, each in functions.items()}
        self._code = compiler.load(_Source(str(module)), module.cpu, imports)
        self._entry = _Entry(self._code.address)
        self.lines = ["nest of loops"] + [f"  on NumPy: {tally(op.name for op in nest.requests)}"] * bool(
            nest.requests
        )

    def run(self, inputs: Sequence[Any], poll: Callable[[], None]) -> list[Array] | None:
        """The results, or None if anything is amiss."""
        words, held = self._start.copy(), list[Array]()

        def callback() -> None:
            if (request := words[context.REQUEST]) == context.POLL:
                poll()
            elif (results := self._computed(self._requests[request], words)) is not None:
                held[:] = results
                words[self._exchange :][: len(held)], words[context.REQUEST] = (
                    list(map(id, held)),
                    context.POLL,
                )

        # A copy holds the strings, whatever another thread does with the caller's array.
        given = [
            np.array(x, value.dtype, order="C", copy=value.dtype.hasobject or None)
            for x, value in zip(inputs, self._inputs)
        ]
        words[self._exchange - len(given) : self._exchange] = list(map(id, given))
        words[context.CALLBACK] = id(callback)
        try:
            if self._entry(words, context.RUN):
                return None
            return [array.copy() for array in self._laid_out(words, self._results)]
        finally:
            self._entry(words, context.FREE)

    def _laid_out(self, words: Array, values: Sequence[Value]) -> Iterator[Array]:
        """Views of the nest's own memory."""
        rest = iter(words[self._exchange :].tolist())
        for value in values:
            address, shape = next(rest), [next(rest) for _ in value.shape]
            if value.dtype.hasobject:
                yield np.array(_Objects.from_address(address)[: prod(shape)], object).reshape(shape)
            else:
                yield np.ndarray(shape, value.dtype, _Memory.from_address(address))

    def _computed(self, op: Op, words: Array) -> list[Array] | None:
        definition = definition_of(op)
        try:
            with np.errstate(all="ignore"):
                results = definition.kernel(*self._laid_out(words, op.operands), **op.attributes)
        except Exception:
            return None
        pairs = zip(results if definition.multiple else [results], op.results)
        return [np.asarray(result, value.dtype, order="C") for result, value in pairs]
