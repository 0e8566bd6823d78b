"""The processor that code is made for, and the vector and tile sizes that follow from its features."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

from asyncflow.scopes import setting

# Of the cache.
LINE_BYTES = 64


class Processor(NamedTuple):
    triple: str
    name: str
    features: str  # In LLVM's form: "+avx2,-avx512f".
    vector_bytes: int
    # A matrix product keeps this many rows by this many vectors of sums in registers.
    tile_rows: int
    tile_vectors: int
    has_fma: bool

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has(self, feature: str) -> bool:
        return f"+{feature}," in self.features + ","


def processor_for(triple: str, name: str, features: str) -> Processor:
    plain = Processor(triple, name, features, vector_bytes=16, tile_rows=6, tile_vectors=2, has_fma=False)
    if not plain.is_x86:
        return plain._replace(tile_vectors=4, has_fma=True)  # NEON has 32 registers.
    if plain.has("avx512f") and plain.has("avx512bw"):
        # More rows would fit the vector registers, but their addresses wouldn't fit the others.
        return plain._replace(vector_bytes=64, tile_rows=8, has_fma=True)
    return plain._replace(vector_bytes=32 if plain.has("avx2") else 16, has_fma=plain.has("fma"))


@cache
def host_processor() -> Processor:
    import llvmlite.binding as llvm  # Takes a tenth of a second.

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""  # LLVM can't tell on some systems; the processor's name then implies them.
    return processor_for(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


_override: ContextVar[Processor | None] = ContextVar("processor", default=None)


def current_processor() -> Processor:
    return _override.get() or host_processor()


def compiling_for(cpu: Processor) -> AbstractContextManager[None]:
    """Clusters that first run inside this block are compiled for `cpu`, which the host must support."""
    return setting(_override, cpu)
