"""The Python kernels that users register, and the checks around each call of one."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from asyncflow.errors import Error, UnsupportedError
from asyncflow.ir import STRING, Dim, Graph, Op, TensorType, Type
from asyncflow.ir.dtypes import conformed
from asyncflow.ops.registry import Form, definition_of
from asyncflow.runtime.results import exported
from asyncflow.runtime.waiting.limits import Limit


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    function: Callable[..., Any]
    runs_on: Literal["caller", "thread", "trio", "asyncio"]
    effects: tuple[str, ...]
    per_row: bool
    timeout: float | None
    limit: Limit | None
    # For arguments of these types, a function that takes apart what the kernel returns.
    splitter: Callable[[Sequence[Type]], Callable[[Any], Sequence[Any]]]

    @property
    def needs_event_loop(self) -> bool:
        return self.runs_on != "caller" or self.limit is not None


class KernelName(str):
    """A name that knows its kernel, so that a trace keeps it when another is registered under that name."""

    kernel: Kernel


KERNELS: dict[str, Kernel] = {}


def register(kernel: Kernel) -> KernelName:
    KERNELS[kernel.name] = kernel
    name = KernelName(kernel.name)
    name.kernel = kernel
    return name


def python_ops(graphs: Iterable[Graph]) -> list[Op]:
    return [op for graph in graphs for op in graph.ops if definition_of(op).form is Form.PYTHON]


def kernel_of(op: Op) -> Kernel | None:
    name = op.attributes["kernel"]
    return name.kernel if isinstance(name, KernelName) else KERNELS.get(name)


def require_kernels(ops: Sequence[Op]) -> list[Kernel]:
    """The kernel of each op. Raises one error for all that are missing."""
    missing = sorted({op.attributes["kernel"] for op in ops if kernel_of(op) is None})
    if missing:
        raise UnsupportedError(
            f"this function needs Python kernels that are not registered: {', '.join(map(repr, missing))}. "
            f"Define each with @af.op(name={missing[0]!r}, returns=...) before the call, "
            "or give the command --ops FILE.py"
        )
    kernels = [kernel for kernel in map(kernel_of, ops) if kernel is not None]
    for op, kernel in zip(ops, kernels):
        # The function's order of effects, and its batching, rest on what was declared when it was traced.
        if set(kernel.effects) - set(op.attributes["effects"]) or op.attributes["per_row"] > kernel.per_row:
            raise UnsupportedError(
                f"this function was traced with kernel {kernel.name!r} declared effects="
                f"{list(op.attributes['effects'])}, per_row={op.attributes['per_row']}. "
                "Register it in the same way, or trace and save the function again"
            )
    return kernels


def require_distinct_names(ops: Sequence[Op]) -> None:
    """A file stores only names, so two kernels that share one would come back as the same."""
    kernels: dict[str, Kernel | None] = {}
    for op in ops:
        if kernels.setdefault(op.attributes["kernel"], kernel_of(op)) is not kernel_of(op):
            raise Error(
                f"two different kernels are named {op.attributes['kernel']!r}; "
                "give each its own with @af.op(name=...)"
            )


class KernelUse:
    """A kernel used with certain types: what it is handed, and what it must hand back."""

    def __init__(self, kernel: Kernel, parameters: tuple[Type, ...], results: tuple[Type, ...]) -> None:
        self.kernel, self._parameters, self._results = kernel, parameters, results
        self.is_plain_async = kernel.runs_on == "trio" and kernel.limit is None and kernel.timeout is None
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
        return arguments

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


_USES: weakref.WeakValueDictionary[tuple[Any, ...], KernelUse] = weakref.WeakValueDictionary()


def kernel_use(op: Op) -> KernelUse:
    """Ops that are alike share one, which keeps a wide function's working set small."""
    key = require_kernels([op])[0], op.attributes["parameters"], op.attributes["results"]
    return _USES.get(key) or _USES.setdefault(key, KernelUse(*key))
