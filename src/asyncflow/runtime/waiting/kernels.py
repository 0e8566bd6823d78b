"""The Python kernels that users register, and the checks around each call of one."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from asyncflow.errors import Error
from asyncflow.ir import STRING, Array, Dim, Graph, Op, SequenceType, TensorType, Type
from asyncflow.ir.dtypes import conformed
from asyncflow.ops.registry import Form, definition_of
from asyncflow.runtime.results import exported
from asyncflow.runtime.waiting import kernel_strings
from asyncflow.runtime.waiting.limits import Limit
from asyncflow.scopes import setting

# Converting this many for a kernel holds an event loop up for about a millisecond.
MANY_STRINGS = 4096


@dataclass(frozen=True, eq=False)
class RegisteredKernel:
    name: str
    function: Callable[..., Any]
    runs_on: Literal["caller", "thread", "trio", "asyncio"]
    effects: tuple[str, ...]
    per_row: bool
    timeout: float | None
    # A blocking kernel always has one, for its threads.
    limit: Limit | None
    needs: Callable[[], Any] | None
    text: bool
    # For arguments of these types, a function that takes apart what the kernel returns.
    splitter: Callable[[Sequence[Type]], Callable[[Any], Sequence[Any]]]

    @property
    def needs_event_loop(self) -> bool:
        return self.runs_on != "caller" or self.limit is not None

    @cached_property
    def convert_strings(self) -> Callable[[Array], Array]:
        return kernel_strings.converter(self.function, self.text)


class KernelName(str):
    """A name that knows its kernel, so that a trace keeps it when another is registered under that name."""

    kernel: RegisteredKernel
    # The kernel scope that keeps its `needs` open.
    scope: object

    @classmethod
    def of(cls, kernel: RegisteredKernel, scope: object) -> Self:
        name = cls(kernel.name)
        name.kernel, name.scope = kernel, scope
        return name


# Given a kernel's name, what to enter round its call.
Watch = Callable[[str], AbstractContextManager[Any]]
WATCH: ContextVar[Watch | None] = ContextVar("watch on kernels", default=None)


def observing_kernels(watch: Watch) -> AbstractContextManager[None]:
    """For the calls made inside the block. The watch sees each kernel's waits, and its exception."""
    return setting(WATCH, watch)


def python_ops(graphs: Iterable[Graph]) -> list[Op]:
    return [op for graph in graphs for op in graph.ops if definition_of(op).form is Form.PYTHON]


def require_distinct_names(ops: Sequence[Op]) -> None:
    """A file stores only names, so two kernels that share one would come back as the same."""
    kernels: dict[str, RegisteredKernel] = {}
    for name in (op.attributes["kernel"] for op in ops):
        if isinstance(name, KernelName) and kernels.setdefault(name, name.kernel) is not name.kernel:
            raise Error(f"two different kernels are named {name!r}; give each its own with @af.op(name=...)")


class KernelUse:
    """A kernel used with certain types: what it is handed, and what it must hand back."""

    def __init__(
        self, kernel: RegisteredKernel, scope: object, parameters: tuple[Type, ...], results: tuple[Type, ...]
    ) -> None:
        self.kernel, self.scope, self._parameters, self._results = kernel, scope, parameters, results
        self._strings = [at for at, type in enumerate(parameters) if _holds_strings(type)]
        is_bare = kernel.limit is None and kernel.timeout is None and kernel.needs is None
        self.is_plain_async = kernel.runs_on == "trio" and is_bare and not self._strings
        self._split = kernel.splitter(parameters)
        self._size_sources = {
            size.key: (index, axis)
            for index, type in enumerate(self._parameters)
            if isinstance(type, TensorType)
            for axis, size in enumerate(type.shape or ())
            if isinstance(size, Dim)
        }
        # The usual result is one array of a fixed type, which is quick to check.
        self._usual: tuple[Any, Any] | None = None
        if len(self._results) == 1 and isinstance(result := self._results[0], TensorType):
            self._usual = None if result.dtype == STRING else (result.shape, result.dtype)

    def call(self, inputs: Sequence[Any]) -> list[Any]:
        """Runs a plain kernel on this thread."""
        if (watch := WATCH.get()) is not None:
            with watch(self.kernel.name):
                return self._call(inputs)
        return self._call(inputs)

    def _call(self, inputs: Sequence[Any]) -> list[Any]:
        arguments = self.arguments(inputs)
        if self.kernel.needs is None:
            return self.results(self.kernel.function(*arguments), arguments)
        from asyncflow.runtime.waiting.needs import value_now  # trio is slow to import.

        return self.results(self.kernel.function(value_now(self.kernel, self.scope), *arguments), arguments)

    def has_many_strings(self, inputs: Sequence[Any]) -> bool:
        return sum([getattr(inputs[at], "size", 0) for at in self._strings]) > MANY_STRINGS

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        """Read-only views, because other ops may be reading the same arrays."""
        arguments: list[Any] = []
        for type in self._parameters:
            value = inputs[len(arguments)]
            if isinstance(type, TensorType):
                value = np.asarray(value).view()
                value.setflags(False)  # type: ignore[call-arg]  # By keyword it takes twice as long.
            else:
                value = exported(value, type)
            arguments.append(value)
        for at in self._strings:
            arguments[at] = self._converted(arguments[at])
        return arguments

    def _converted(self, strings: Any) -> Any:
        if not isinstance(strings, np.ndarray):
            return strings and [self._converted(item) for item in strings]
        strings = self.kernel.convert_strings(strings)
        strings.flags.writeable = False
        return strings

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Any]:
        """Checked copies, because the kernel may keep its arrays and change them."""
        if type(returned) is np.ndarray and (returned.shape, returned.dtype) == self._usual:
            return [returned.copy()]
        values = self._split(returned)
        if len(values) != len(self._results):
            raise TypeError(f"it returned {len(values)} results, but was traced with {len(self._results)}")
        free: dict[str, int] = {}
        return [self._checked(value, type, arguments, free) for value, type in zip(values, self._results)]

    def _checked(self, value: Any, type: Type, arguments: Sequence[Any], free: dict[str, int]) -> Any:
        if not isinstance(type, TensorType):
            return None
        if value is None:
            raise TypeError(f"it returned None, but declares {type}")
        array = conformed(value, type.dtype)
        wanted = array.shape
        if type.shape is not None:
            wanted = ()
            for axis, size in enumerate(type.shape):
                if isinstance(size, Dim):
                    source = self._size_sources.get(size.key)
                    if source is not None:
                        size = arguments[source[0]].shape[source[1]]
                    elif axis < array.ndim:
                        size = free.setdefault(size.key, array.shape[axis])
                wanted += (size,)
        if array.dtype != type.dtype or array.shape != wanted:
            given, declared = TensorType(array.shape, array.dtype), TensorType(wanted, type.dtype)
            raise TypeError(f"it returned {given}, but declares {declared}")
        return array.copy()


def _holds_strings(type: Type) -> bool:
    if isinstance(type, SequenceType):
        return _holds_strings(type.item)
    return isinstance(type, TensorType) and type.dtype == STRING


_USES: weakref.WeakValueDictionary[tuple[Any, ...], KernelUse] = weakref.WeakValueDictionary()


def kernel_use(op: Op) -> KernelUse:
    """Ops that are alike share one, which keeps a wide function's working set small."""
    name: KernelName = op.attributes["kernel"]
    key = name.kernel, name.scope, op.attributes["parameters"], op.attributes["results"]
    return _USES.get(key) or _USES.setdefault(key, KernelUse(*key))
