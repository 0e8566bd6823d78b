"""How many rows go in a batch and in a chunk, and how many chunks are scored at once.

A chunk is cut where its rows would take more than a set number of bytes, in the file or in the function's
largest tensor. Both follow the rows that it has, so memory doesn't depend on where the long ones are.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from asyncflow.backends.cores import usable_cores
from asyncflow.batch.readers.source import Source
from asyncflow.frontend.interface import Interface
from asyncflow.ir import STRING, Array, Graph, TensorType

# By default a batch's largest tensor is about this big, which spreads the cost of a call thinly enough.
BATCH_BYTES = 8 << 20
# Narrow rows stay in the processor's cache in batches of this many, and pass between threads in chunks.
MAX_BATCH_ROWS = 1 << 12
MAX_CHUNK_ROWS = 1 << 15
# Each column of a chunk costs as much as reading a few kilobytes, so a wide table has larger chunks.
CHUNK_BYTES_PER_COLUMN = 8 << 10
MAX_CHUNK_BYTES = 32 << 20
# A kernel's batch is often one request to a service.
MAX_KERNEL_BATCH_ROWS = 1 << 10
MAX_BATCHES_IN_FLIGHT = 32
MAX_BYTES_IN_FLIGHT = 256 << 20
# Without kernels nothing waits, and the function has threads of its own.
MAX_COMPUTING_BATCHES = 4
# For a size that the rows don't show.
USUAL_LENGTH = 64
BYTES_PER_STRING = 64


@dataclass(frozen=True)
class Growth:
    """A row's share of the largest tensor, if each size that varies but the first is the row's length."""

    # By the power of the length.
    factors: Mapping[int, int]

    @staticmethod
    def of(graphs: Iterable[Graph]) -> Growth:
        factors = {0: 1}
        for each in graphs:
            for value in (*each.parameters, *(result for op in each.ops for result in op.results)):
                if isinstance(value.type, TensorType) and value.type.shape:
                    fixed = [size for size in value.type.shape if isinstance(size, int)]
                    item = BYTES_PER_STRING if value.dtype == STRING else value.dtype.itemsize
                    if (power := len(value.type.shape) - len(fixed) - 1) >= 0:
                        factors[power] = max(factors.get(power, 1), item * math.prod(fixed))
        return Growth(factors)

    def bytes_at(self, lengths: Array | int) -> Array:
        sizes = [factor * np.asarray(lengths, float) ** power for power, factor in self.factors.items()]
        largest: Array = np.maximum.reduce(sizes)
        return largest


@dataclass(frozen=True)
class Pace:
    # At most.
    batch_size: int
    # Rows that are read and converted together, at most. A chunk begins at each multiple of it.
    chunk_size: int
    # A chunk is cut short only at a multiple of this: the batch size, if the user gave it.
    step: int
    # Chunks that are scored at once.
    concurrency: int
    # About how much of a file a chunk takes.
    chunk_bytes: int

    @staticmethod
    def of(
        interface: Interface, row_bytes: int, columns: int, batch_size: int | None, concurrency: int | None
    ) -> Pace:
        def rows_in(size: int) -> int:
            return 1 << (max(1, min(MAX_CHUNK_ROWS, size // row_bytes)).bit_length() - 1)

        usual = rows_in(BATCH_BYTES)
        chunk_bytes = max(BATCH_BYTES, min(MAX_CHUNK_BYTES, columns * CHUNK_BYTES_PER_COLUMN))
        step = batch_size or 1
        batch_size = batch_size or min(usual, MAX_KERNEL_BATCH_ROWS if interface.kernels else MAX_BATCH_ROWS)
        # The batches of a chunk run one after another, which is no way to wait for a kernel.
        chunk_size = batch_size * (1 if interface.kernels else max(1, rows_in(chunk_bytes) // batch_size))
        if concurrency is None and interface.has_effects:
            concurrency = 1
        elif concurrency is None:
            useful = (
                MAX_BATCHES_IN_FLIGHT if interface.kernels else min(usable_cores(), MAX_COMPUTING_BATCHES)
            )
            concurrency = max(1, min(useful, MAX_BYTES_IN_FLIGHT // (chunk_size * row_bytes)))
        return Pace(batch_size, chunk_size, step, concurrency, chunk_bytes)

    def stops(self, source: Source, start: int, stop: int) -> Iterator[int]:
        """Where a file's chunks end, by what its rows take in the file."""
        rows, sizes = np.asarray(source.sizes[0], float), np.asarray(source.sizes[1], float)
        while start < stop:
            end = min(stop, start - start % self.chunk_size + self.chunk_size)
            before, after = np.interp([start, end], rows, sizes)
            # Twice, since `chunk_size` is for average rows and most chunks should have that many.
            if after - before > 2 * self.chunk_bytes:
                fitting = int(np.interp(before + self.chunk_bytes, sizes, rows))
                end = min(end, self._whole_steps(start, fitting))
            yield (start := end)

    def cuts(self, costs: Array, is_padded: bool) -> Iterator[slice]:
        """A chunk's parts, by what each row takes in the function.

        Padded rows all take what the longest does.
        """
        start, window = 0, 16
        while start < len(costs):
            ahead = costs[start : start + window]
            totals = (
                np.maximum.accumulate(ahead) * np.arange(1, len(ahead) + 1) if is_padded else ahead.cumsum()
            )
            count = int(totals.searchsorted(BATCH_BYTES, "right"))
            if count == window:
                window *= 8
                continue
            stop = (
                len(costs)
                if count == len(ahead)
                else min(len(costs), self._whole_steps(start, start + count))
            )
            yield slice(start, stop)
            start, window = stop, 2 * count + 16

    def _whole_steps(self, start: int, stop: int) -> int:
        return start + max(1, (stop - start) // self.step) * self.step
