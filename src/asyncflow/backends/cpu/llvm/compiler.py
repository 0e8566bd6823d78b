"""Turns generated modules into code that this process can call, once each, and gives back LLVM's memory."""

import ctypes
import hashlib
import itertools
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from asyncflow.backends import code_cache as disk
from asyncflow.backends.cpu.llvm.emit import ENTRY, Module, Recipe
from asyncflow.backends.cpu.llvm.generation import Crew, Job
from asyncflow.backends.cpu.processor import Processor
from asyncflow.heap import trim_heap
from asyncflow.scopes import setting

# Code outlives its last user for this many more loads, since programs often come back.
KEPT_UNUSED = 1024
# Part of every cache key. Change it when `generation` makes other code.
_PIPELINE = "1"
_LIBRARY = "libllvmlite"
_C_LIBRARY = ctypes.CDLL(None)


@dataclass(eq=False)
class Code:
    """A module's entry function, which stays in memory as long as this object does."""

    address: int


@dataclass
class Counts:
    compiled: int = 0
    loaded: int = 0


counts = Counts()
lock = threading.RLock()
_loaded: weakref.WeakValueDictionary[tuple[Any, ...], Code] = weakref.WeakValueDictionary()
_recent: deque[Code] = deque(maxlen=KEPT_UNUSED)
# Libraries to unload. That waits for the next load, since a finaliser may run while LLVM is busy.
_unused: list[Any] = []
_names = itertools.count()

# A child must not inherit LLVM halfway through a job.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class _Batch:
    def __init__(self) -> None:
        self.crew = Crew()
        # By recipe: its code, its name in the cache, its job and its imports.
        self.pending: dict[tuple[Any, ...], tuple[Code, str, Job, Mapping[str, int]]] = {}


_BATCH: ContextVar[_Batch | None] = ContextVar("batch", default=None)


@contextmanager
def together() -> Iterator[_Batch]:
    """What is loaded inside this block compiles on all cores, and has its address only afterwards."""
    if (outer := _BATCH.get()) is not None:
        yield outer
        return
    batch = _Batch()
    with lock, setting(_BATCH, batch):
        try:
            yield batch
        finally:
            batch.crew.finish()
        for key, (code, name, job, imports) in batch.pending.items():
            disk.write(name, image := job.result())
            counts.compiled += 1
            _link(key, code, image, imports)


def load(recipe: Recipe, cpu: Processor, imports: Mapping[str, int] | None = None) -> Code:
    """The code for a recipe. Names that `imports` lacks are looked up in the C library."""
    key = (type(recipe), recipe, cpu)
    with together() as batch:
        if (code := batch.pending[key][0] if key in batch.pending else _loaded.get(key)) is None:
            code, source = Code(0), source_of(recipe, cpu)
            identity = (_PIPELINE, llvmlite.__version__, llvm.llvm_version_info, tuple(cpu), source)
            name = hashlib.sha256(repr(identity).encode()).hexdigest()
            if (image := disk.read(name)) is not None:
                _link(key, code, image, imports or {})
            else:
                _initialise()
                batch.crew.add(job := Job(source, cpu))
                batch.pending[key] = code, name, job, imports or {}
        return code


def source_of(recipe: Recipe, cpu: Processor) -> str:
    module = Module(cpu)
    recipe.emit(module)
    return str(module)


def release_memory() -> None:
    """Gives back what LLVM has read and freed, which running the code doesn't need."""
    with lock:
        unmap_clean_pages(_LIBRARY)
        trim_heap()


def _link(key: tuple[Any, ...], code: Code, image: bytes, imports: Mapping[str, int]) -> None:
    while _unused:
        _unused.pop().close()
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(ENTRY)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    library = builder.link(_linker(), f"asyncflow{next(_names)}")
    code.address = library[ENTRY]
    weakref.finalize(code, _unused.append, library).atexit = False
    counts.loaded += 1
    _loaded[key] = code
    _recent.append(code)


@cache
def _linker() -> Any:
    _initialise()
    return llvm.create_lljit_compiler(use_jit_link=True)


@cache
def _initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    release_memory()  # Much of what loading LLVM reads is never needed again.


def unmap_clean_pages(library: str) -> None:
    """A page that is needed again comes back from the file. The library must never be unloaded."""
    for start, end in _clean_ranges(library):
        _C_LIBRARY.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@cache
def _clean_ranges(library: str) -> tuple[tuple[int, int], ...]:
    with suppress(OSError):
        return tuple(_read_only_mappings(Path("/proc/self/smaps").read_text(errors="replace"), library))
    return ()


def _read_only_mappings(smaps: str, library: str) -> Iterator[tuple[int, int]]:
    candidate = None
    for line in smaps.splitlines():
        first, *fields = line.split(maxsplit=5)
        if not first.endswith(":"):
            is_wanted = "w" not in fields[0] and fields[-1].rpartition("/")[2].startswith(library)
            candidate = first if is_wanted else None
        # A read-only mapping may have been relocated before it was sealed. Its changes would be lost.
        elif candidate and first == "Anonymous:" and fields[0] != "0":
            candidate = None
        elif candidate and first == "Swap:" and fields[0] == "0":
            start, end = candidate.split("-")
            yield int(start, 16), int(end, 16)
