"""Which kernel a name means, and who keeps its `needs=` open.

A file holds only names. The process has one scope, and a model version or a batch job has its own on top of
that. A function belongs to the scope that was active when it was made.
"""

from __future__ import annotations

import inspect
import os
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from asyncflow.errors import Error, UnsupportedError
from asyncflow.ir import Graph, Op
from asyncflow.runtime.waiting.kernels import KernelName, RegisteredKernel, python_ops
from asyncflow.runtime.waiting.limits import Limit
from asyncflow.scopes import setting

if TYPE_CHECKING:
    from asyncflow.runtime.waiting.fresh_imports import FreshModules

# The file that a kernel's code is in, and the one that was running when it was registered. A notebook has no
# file, so its module's name stands in.
Origin = tuple[str, str]


class KernelScope:
    def __init__(self) -> None:
        self.defined: dict[str, dict[Origin, RegisteredKernel]] = {}
        self._needy: weakref.WeakKeyDictionary[RegisteredKernel, None] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return active_scope, ()

    def active(self) -> AbstractContextManager[None]:
        return setting(_ACTIVE, self)

    def import_source(self, source: str | os.PathLike[str]) -> ModuleType:
        """Imports a `.py` file or a module afresh, with its neighbours, once for this scope."""
        with self.active():
            return self._modules.import_source(os.fspath(source))

    @property
    def files(self) -> Mapping[str, str]:
        """The SHA-256 of each file that `import_source` has read, by its path."""
        return dict(self._modules.digests)

    def candidates(self, name: str) -> dict[Origin, RegisteredKernel]:
        if isinstance(name, KernelName):
            return {("", ""): name.kernel}
        own = self.defined.get(name, {})
        files = {file for file, _ in own}
        return {at: each for at, each in PROCESS.defined.get(name, {}).items() if at[0] not in files} | own

    def kernels_of(self, graphs: Iterable[Graph]) -> dict[str, RegisteredKernel]:
        return {kernel.name: kernel for kernel in self._resolved(python_ops(graphs))}

    def bind(self, ops: Sequence[Op]) -> list[RegisteredKernel]:
        """Fixes the kernel of each op, which must be one function's own copy."""
        kernels = self._resolved(ops)
        for op, kernel in zip(ops, kernels):
            op.attributes = {**op.attributes, "kernel": KernelName.of(kernel, self)}
            if kernel.needs is not None:
                self._needy[kernel] = None
        return kernels

    async def open(self) -> None:
        """Enters what the kernels that are bound so far need, on the loops where `acall` would run them."""
        if self._needy:
            from asyncflow.runtime.waiting import event_loops, needs  # trio is slow to import.

            await event_loops.with_trio(partial(needs.open_all, list(self._needy), self))

    async def close(self) -> None:
        """Leaves what no other scope needs, and lets go of the modules."""
        from asyncflow.runtime.waiting import event_loops, needs

        try:
            await event_loops.with_trio(partial(needs.close_all, self))
        finally:
            self._modules.forget()

    @cached_property
    def _modules(self) -> FreshModules:
        from asyncflow.runtime.waiting.fresh_imports import FreshModules

        return FreshModules(self)

    def _resolved(self, ops: Sequence[Op]) -> list[RegisteredKernel]:
        found = [self.candidates(op.attributes["kernel"]) for op in ops]
        if missing := sorted({op.attributes["kernel"] for op, each in zip(ops, found) if not each}):
            raise UnsupportedError(
                f"this function needs Python kernels that are not registered: {', '.join(map(repr, missing))}"
                f". Define each with @af.op(name={missing[0]!r}, returns=...) before the call, "
                "or give the command --ops FILE.py"
            )
        return [_only(op, each) for op, each in zip(ops, found)]


PROCESS = KernelScope()
_ACTIVE: ContextVar[KernelScope] = ContextVar("kernel scope", default=PROCESS)
# Scopes that imported the very same file share its kernels' limits, which hold for the whole process.
_LIMITS: weakref.WeakValueDictionary[tuple[Any, ...], Limit] = weakref.WeakValueDictionary()


def active_scope() -> KernelScope:
    return _ACTIVE.get()


def register(kernel: RegisteredKernel) -> KernelName:
    """It takes the place of an earlier one from the same module, as when a notebook's cell runs again."""
    running = _running_module()
    scope, function = active_scope(), inspect.unwrap(kernel.function)
    origin = _file_of(getattr(function, "__globals__", running)), _file_of(running)
    if (modules := getattr(running.get("__loader__"), "modules", None)) is not None:
        scope = modules.owner
        if kernel.limit is not None and kernel.limit.capacity is not None:
            key = kernel.name, kernel.limit.capacity, origin, *map(modules.digests.get, origin)
            kernel = replace(kernel, limit=_LIMITS.setdefault(key, kernel.limit))
    elif getattr(running.get("__spec__"), "_initializing", False):
        scope = PROCESS  # An installed module runs only once, whichever scope imports it first.
    others = {at: each for at, each in scope.defined.get(kernel.name, {}).items() if at != origin}
    kept = {at: each for at, each in others.items() if each.function is not kernel.function}
    scope.defined[kernel.name] = {**kept, origin: kernel}
    return KernelName.of(kernel, scope)


def require_current(ops: Sequence[Op]) -> None:
    """A file stores only names, so a kernel that another has replaced would come back as that one."""
    for name in (op.attributes["kernel"] for op in ops):
        if isinstance(name, KernelName) and isinstance(name.scope, KernelScope):
            functions = [each.function for each in name.scope.candidates(str(name)).values()]
            if functions and name.kernel.function not in functions:
                raise Error(
                    f"another kernel has since been named {str(name)!r}, and a file would call that one. "
                    "Give each its own name with @af.op(name=...), or trace the function again"
                )


def _running_module() -> dict[str, Any]:
    """The globals of the innermost module whose body is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return vars(sys.modules["__main__"]) if frame is None else frame.f_globals


def _file_of(names: Mapping[str, Any]) -> str:
    file = names.get("__file__")
    return os.path.realpath(file) if isinstance(file, str) else str(names.get("__name__"))


def _only(op: Op, candidates: Mapping[Origin, RegisteredKernel]) -> RegisteredKernel:
    kernel, *others = candidates.values()
    if others:
        files = [file for file, _ in candidates]
        places = files if len(set(files)) > 1 else [running for _, running in candidates]
        raise UnsupportedError(
            f"this function needs the Python kernel {kernel.name!r}, which is defined by both "
            f"{' and '.join(dict.fromkeys(places))}. Import only one of them, or give each kernel its own "
            "name with @af.op(name=...) and save the function again"
        )
    # The function's order of effects, and its batching, rest on what was declared when it was traced.
    if set(kernel.effects) - set(op.attributes["effects"]) or op.attributes["per_row"] > kernel.per_row:
        raise UnsupportedError(
            f"this function was traced with kernel {kernel.name!r} declared effects="
            f"{list(op.attributes['effects'])}, per_row={op.attributes['per_row']}. "
            "Register it in the same way, or trace and save the function again"
        )
    return kernel
