"""Writes LLVM IR as text, so that a generator reads like the loops that it emits.

Every function takes int64s and returns one. Addresses travel as int64s too, as C's do on 64-bit machines.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from asyncflow.backends.cpu.llvm.values import Operand, Pointer, Val, literal_text, type_name
from asyncflow.backends.cpu.processor import Processor
from asyncflow.ir import BOOL, INT64, DType

# The function that a module is compiled for. Any others are private to it.
ENTRY = "entry"


class Module:
    def __init__(self, cpu: Processor) -> None:
        self.cpu = cpu
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}

    def function(self, name: str, parameters: int) -> Function:
        self.functions[name] = Function(self, name, parameters)
        return self.functions[name]

    def __str__(self) -> str:
        outside = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*outside, *map(str, self.functions.values())])


class Recipe(Protocol):
    """A hashable, complete description of a module. Equal recipes give equal code."""

    def emit(self, module: Module) -> None: ...

    def __hash__(self) -> int: ...


class Variable:
    """A value that changes. LLVM turns it into a register."""

    def __init__(self, function: Function, initial: Val) -> None:
        self._initial = initial
        self._place = function.reserve(initial.type)
        self.value = initial

    @property
    def value(self) -> Val:
        like = self._initial
        return like.function.value(like.dtype, like.lanes, f"load {like.type}, ptr {self._place}")

    @value.setter
    def value(self, value: Operand) -> None:
        like = self._initial
        like.function.add(f"store {like.like(value).spread(like.lanes)}, ptr {self._place}")


class Function:
    def __init__(self, module: Module, name: str, parameters: int) -> None:
        self.module = module
        self.cpu = module.cpu
        self.name = name
        self.parameters = [Val(self, INT64, 1, f"%p{index}") for index in range(parameters)]
        self._frame: list[str] = []
        self._words: dict[int, str] = {}
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        linkage = "" if self.name == ENTRY else "internal "
        signature = f"define {linkage}i64 @{self.name}({', '.join(map(str, self.parameters))})"
        words = (text for _, text in sorted(self._words.items()))
        return "\n".join([f"{signature} nounwind {{", *self._frame, *words, *self._lines, "ret i64 0", "}"])

    def add(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def value(self, dtype: DType, lanes: int, instruction: str) -> Val:
        return Val(self, dtype, lanes, self.assign(instruction))

    def literal(self, number: float, dtype: DType = INT64, lanes: int = 1) -> Val:
        text = literal_text(number, dtype)
        return Val(self, dtype, lanes, text if lanes == 1 else f"splat ({type_name(dtype)} {text})")

    def integer(self, number: Val | int) -> Val:
        return number if isinstance(number, Val) else self.literal(number)

    def lane_numbers(self, lanes: int, dtype: DType = INT64) -> Val:
        items = ", ".join(f"{type_name(dtype)} {lane}" for lane in range(lanes))
        return Val(self, dtype, lanes, f"<{items}>" if lanes > 1 else "0")

    def reserve(self, type: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._frame.append(f"{name} = alloca {type}")
        return name

    def word(self, at: int) -> Val:
        """An int64 of the array that the first parameter points to. It is read once, on entry."""
        place = f"%a{at} = inttoptr i64 %p0 to ptr\n%g{at} = getelementptr i64, ptr %a{at}, i64 {at}"
        self._words[at] = f"{place}\n%w{at} = load i64, ptr %g{at}, align 1"
        return Val(self, INT64, 1, f"%w{at}")

    def variable(self, initial: Val | int) -> Variable:
        return Variable(self, self.integer(initial))

    def array(self, count: Val | int, dtype: DType = INT64) -> Pointer:
        """Uninitialised elements on the stack, from the start of a cache line."""
        if isinstance(count, Val):
            return Pointer(self, dtype, self.assign(f"alloca {type_name(dtype)}, {count}, align 64"))
        return Pointer(self, dtype, self.reserve(f"[{count * dtype.itemsize} x i8], align 64"))

    def call(
        self,
        callee: str | Val,
        *arguments: Val | Pointer | int | str,
        returns: DType | None = None,
        lanes: int = 1,
    ) -> Val:
        """Calls a name or an address. An argument that is a string is LLVM's own text."""
        texts = [str(self.literal(item) if isinstance(item, int) else item) for item in arguments]
        result = "void" if returns is None else type_name(returns, lanes)
        if isinstance(callee, str):
            types = (text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in texts)
            self.module.declarations[callee] = f"declare {result} @{callee}({', '.join(types)})"
        name = f"@{callee}" if isinstance(callee, str) else callee.pointer().text
        instruction = f"call {result} {name}({', '.join(texts)})"
        if returns is None:
            self.add(instruction)
            return self.literal(0)
        return self.value(returns, lanes, instruction)

    def address_of(self, name: str) -> Val:
        """Where a function of this module, or an imported symbol, lies."""
        self.module.declarations.setdefault(name, f"@{name} = external global i8")
        return Pointer(self, INT64, f"@{name}").address

    def checked(self, operation: str, a: Val, b: Val) -> tuple[Val, Val]:
        """An int64 `add` or `mul`, and whether it overflowed."""
        name = f"llvm.s{operation}.with.overflow.i64"
        self.module.declarations[name] = f"declare {{i64, i1}} @{name}(i64, i64)"
        pair = self.assign(f"call {{i64, i1}} @{name}({a}, {b})")
        part = f"extractvalue {{i64, i1}} {pair}"
        return self.value(INT64, 1, f"{part}, 0"), self.value(BOOL, 1, f"{part}, 1")

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _jump(self, to: str, then_start: str) -> None:
        self._lines += [f"br label %{to}", f"{then_start}:"]

    def _branch(self, condition: Val, yes: str, no: str, then_start: str) -> None:
        self._lines += [f"br {condition}, label %{yes}, label %{no}", f"{then_start}:"]

    def give(self, result: Val | int) -> None:
        """Returns from the function."""
        self._lines += [f"ret {self.integer(result)}", f"{self._label()}:"]

    def fail_if(self, condition: Val) -> None:
        """A kernel or a nest that returns 1 has given up, and NumPy runs its ops instead."""
        with self.when(condition):
            self.give(1)

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        inside, after = self._label(), self._label()
        self._branch(condition, inside, after, inside)
        yield
        self._jump(after, after)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Val], None]]:
        """An endless loop. Yields a function that leaves it if a condition holds."""
        top, after = self._label(), self._label()

        def leave_if(condition: Val) -> None:
            onward = self._label()
            self._branch(condition, after, onward, onward)

        self._jump(top, top)
        yield leave_if
        self._jump(top, after)

    @contextmanager
    def loop(self, start: Val | int, stop: Val | int, step: Val | int = 1) -> Iterator[Val]:
        counter = self.variable(start)
        with self.repeat() as leave_if:
            index = counter.value
            leave_if(index >= stop)
            yield index
            counter.value = index.binary("add nsw", step)

    def cases(self, selector: Val, numbers: Iterable[int]) -> Iterator[int]:
        """A switch: the body of a `for` over this is emitted once for each number."""
        labels, after = {number: self._label() for number in numbers}, self._label()
        table = " ".join(f"i64 {int(number)}, label %{label}" for number, label in labels.items())
        self.add(f"switch {selector}, label %{after} [{table}]")
        for number, label in labels.items():
            self.add(f"{label}:")
            yield number
            self.add(f"br label %{after}")
        self.add(f"{after}:")
