"""How many rows go in a batch and in a chunk, and how many chunks are scored at once."""

from __future__ import annotations

import math
from dataclasses import dataclass

from asyncflow.backends.cores import usable_cores
from asyncflow.frontend.calling.compiled_function import Function, signature_of
from asyncflow.frontend.interface import Interface
from asyncflow.ir import STRING, TensorType
from asyncflow.ir.graph import reachable

# By default a batch's largest tensor is about this big, which spreads the cost of a call thinly enough.
BATCH_BYTES = 8 << 20
# Narrow rows stay in the processor's cache in batches of this many, and pass between threads in chunks.
MAX_BATCH_ROWS = 1 << 12
MAX_CHUNK_ROWS = 1 << 15
# A kernel's batch is often one request to a service.
MAX_KERNEL_BATCH_ROWS = 1 << 10
MAX_BATCHES_IN_FLIGHT = 32
MAX_BYTES_IN_FLIGHT = 256 << 20
# Without kernels nothing waits, and the function has threads of its own.
MAX_COMPUTING_BATCHES = 4
# For a size that the rows don't show, such as the number of words in a text.
USUAL_LENGTH = 64
BYTES_PER_STRING = 64


@dataclass(frozen=True)
class Pace:
    batch_size: int
    # Rows that are read and converted together: whole batches.
    chunk_size: int
    # Chunks that are scored at once.
    concurrency: int

    @staticmethod
    def of(interface: Interface, row_bytes: int, batch_size: int | None, concurrency: int | None) -> Pace:
        usual = 1 << (max(1, min(MAX_CHUNK_ROWS, BATCH_BYTES // row_bytes)).bit_length() - 1)
        batch_size = batch_size or min(usual, MAX_KERNEL_BATCH_ROWS if interface.kernels else MAX_BATCH_ROWS)
        # The batches of a chunk run one after another, which is no way to wait for a kernel.
        chunk_size = batch_size * (1 if interface.kernels else max(1, usual // batch_size))
        if concurrency is None and interface.has_effects:
            concurrency = 1
        elif concurrency is None:
            useful = (
                MAX_BATCHES_IN_FLIGHT if interface.kernels else min(usable_cores(), MAX_COMPUTING_BATCHES)
            )
            concurrency = max(1, min(useful, MAX_BYTES_IN_FLIGHT // (chunk_size * row_bytes)))
        return Pace(batch_size, chunk_size, concurrency)


def bytes_per_row(function: Function, length: int | None) -> int:
    """A guess at a row's share of the largest tensor, if each size that varies but the first is `length`."""
    largest = 1
    for graph in reachable([signature_of(function).traces[0].graph]):
        for value in (*graph.parameters, *(result for op in graph.ops for result in op.results)):
            if isinstance(value.type, TensorType) and value.type.shape:
                fixed = [size for size in value.type.shape if isinstance(size, int)]
                varying = len(value.type.shape) - len(fixed)
                item = BYTES_PER_STRING if value.dtype == STRING else value.dtype.itemsize
                if varying:
                    largest = max(
                        largest, item * math.prod(fixed) * (length or USUAL_LENGTH) ** (varying - 1)
                    )
    return largest
