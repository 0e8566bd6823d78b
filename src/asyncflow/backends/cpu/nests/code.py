"""Compiles a nest, and runs it."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from asyncflow.backends.cpu.llvm import compiler
from asyncflow.backends.cpu.llvm.emit import Module
from asyncflow.backends.cpu.machine.cpython import addresses_of
from asyncflow.backends.cpu.nests import context, control
from asyncflow.backends.cpu.nests.preparing import prepared
from asyncflow.backends.cpu.nests.rules import constants_in, rule_for
from asyncflow.backends.cpu.nests.scopes import MAX_BYTES, Nest, Scope
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.ir import Array, Graph, Value
from asyncflow.ir.graph import tally
from asyncflow.loops.lowering import arrays
from asyncflow.ops.registry import definition_of

MAX_TEXT_BYTES = 2**27
BYTES_OF_AN_ARRAY = 200

_NOTHING = nullcontext()
# It keeps the GIL, which the nest releases itself; and it raises what a callback has.
_Entry = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_Memory: Any = ctypes.c_char * MAX_BYTES
_Objects = ctypes.py_object * MAX_BYTES


class _Source(NamedTuple):
    """As a recipe, the code itself: a graph would keep its weights alive in the cache."""

    text: str

    def emit(self, module: Module) -> None:
        module.declarations["nest"] = self.text


class NestCode:
    def __init__(self, graph: Graph) -> None:
        inputs, constants = graph.parameters, constants_in(graph)
        self._dtypes, self._results = [value.dtype for value in inputs], arrays(graph.results)
        self._constants = [np.asarray(value.constant, order="C") for value in constants]
        module, given = Module(current_processor()), [*constants, *inputs]
        context.emit_routines(module)
        f = module.function("nest", 1)
        nest = Nest(f, rule_for, {}, exchange=context.INPUTS + len(given))
        items = [nest.from_numpy(f.word(context.INPUTS + at), value) for at, value in enumerate(given)]
        nest.constants = {id(value.constant): item for value, item in zip(constants, items)}
        scope = Scope(nest)
        control.hand_to_python(scope, scope.run(prepared(graph), dict(zip(inputs, items[len(constants) :]))))

        self._requests = [(op, partial(definition_of(op).kernel, **op.attributes)) for op in nest.requests]
        self._exchange = nest.exchange
        self._start = array("q", [0] * context.INPUTS + list(map(id, self._constants)))
        self._rest = array("q", [0] * nest.exchanged)
        self._code = compiler.load(_Source(str(module)), module.cpu, addresses_of(context.PYTHON_FUNCTIONS))
        self._entry = _Entry(self._code.address)
        self.lines = ["nest of loops"]
        self.lines += [f"  on NumPy: {tally(op.name for op in nest.requests)}"] * bool(nest.requests)

    def run(self, inputs: Sequence[Any], poll: Callable[[], None]) -> list[Array] | None:
        """The results, or None if anything is amiss."""
        # A copy holds the strings, whatever another thread does with the caller's array.
        given = [
            np.array(x, dtype, order="C") if dtype.hasobject else np.asarray(x, dtype, order="C")
            for x, dtype in zip(inputs, self._dtypes)
        ]
        words = self._start + array("q", map(id, given)) + self._rest
        # The results of the last request; and every string that was made, as the nest may still have it.
        held, texts = list[Array](), _Texts()

        def callback() -> None:
            if (request := words[context.REQUEST]) == context.POLL:
                poll()
            elif (results := self._computed(request, words)) is not None and texts.keep(results):
                held[:] = results
                for at, result in enumerate(results, self._exchange):
                    words[at] = id(result)
                words[context.REQUEST] = context.POLL

        words[context.CALLBACK], (address, _) = id(callback), words.buffer_info()
        try:
            with np.errstate(all="ignore") if self._requests else _NOTHING:
                if self._entry(address, context.RUN):
                    return None
            return [each.copy() for each in self._laid_out(words, self._results)]
        finally:
            self._entry(address, context.FREE)

    def _laid_out(self, words: "array[int]", values: Sequence[Value]) -> list[Array]:
        """Views of the nest's own memory."""
        at, views = self._exchange, []
        for value in values:
            type: Any = value.type
            address, shape = words[at], words[at + 1 : (at := at + 1 + len(type.shape))]
            if type.dtype.hasobject:
                views.append(np.array(_Objects.from_address(address)[: prod(shape)], object).reshape(shape))
            else:
                views.append(np.ndarray(shape, type.dtype, _Memory.from_address(address)))
        return views

    def _computed(self, request: int, words: "array[int]") -> list[Array] | None:
        op, kernel = self._requests[request]
        try:
            results = kernel(*self._laid_out(words, op.operands))
        except Exception:
            return None
        pairs = zip(results if definition_of(op).multiple else [results], op.results)
        return [np.asarray(result, value.dtype, order="C") for result, value in pairs]


class _Texts:
    def __init__(self) -> None:
        self._kept: list[Array] = []
        self._bytes = 0

    def keep(self, results: Sequence[Array]) -> bool:
        """False once they are too many, as when a long text grows by one letter at a time."""
        for each in results:
            if each.dtype.hasobject:
                self._kept.append(each.copy())
                self._bytes += sum(map(len, each.flat)) + BYTES_OF_AN_ARRAY
        return self._bytes < MAX_TEXT_BYTES
