"""Transforms filters for Winograd's methods, and gets them back exactly.

A transform is a matrix from some taps to more points, and its results are rounded. Its inverse therefore
gives only an estimate of each tap, but nearly always one within a few floats of it. A loaded program keeps
that distance in a byte, and lists the few taps that are further, so it needs no copy of the filters.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from asyncflow.backends.cpu.machine.memory import Arrangement, Pool, fill_panels
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.backends.cpu.products.tiles import panel_width
from asyncflow.ir import Array
from asyncflow.ir.dtypes import FLOAT32, INT32
from asyncflow.passes.rewrite.quantisation import are_whole

# Outputs are made this many at a time, so that all the points' products stay in the cache.
CHUNK = 64
# A smaller estimate counts as zero, so that none depends on whether the processor flushes subnormal numbers.
_LEAST_ESTIMATE = 2.0**-60


def may_transform(filters: Array) -> bool:
    fits = filters.dtype.kind == "f" and CHUNK % panel_width(current_processor(), filters.dtype) == 0
    # Quantised models rely on sums of whole numbers being exact.
    return fits and not are_whole(filters) and bool(np.isfinite(filters).all())


@dataclass(frozen=True, eq=False)
class Transform:
    """Cuts each run of `across` taps into pieces, which lie one after another along each point's depth."""

    across: int
    matrix: Array  # [point, tap]
    inverse: Array  # [tap, point]

    def arrangement(self, filters: Array) -> Arrangement:
        """As `[chunk, point, depth, CHUNK]`."""
        points, taps = self.matrix.shape
        depth = math.prod(filters.shape[:-1]) // self.across * -(-self.across // taps)
        return Arrangement(filters.dtype, (-(-filters.shape[-1] // CHUNK), points, depth, CHUNK), self._all)

    def _all(self, filters: Array) -> Array:
        return np.stack([self.points(chunk) for chunk in self.chunks(filters)])

    def chunks(self, filters: Array) -> Iterator[Array]:
        """Each as `[tap, depth, CHUNK]`, filled up with zeros."""
        runs, taps = filters.reshape(-1, self.across, *filters.shape[-2:]), len(self.inverse)
        for own in np.split(runs, range(CHUNK, runs.shape[-1], CHUNK), -1):
            whole = np.pad(own, [(0, 0), (0, -self.across % taps), (0, 0), (0, CHUNK - own.shape[-1])])
            yield whole.reshape(-1, taps, *whole.shape[-2:]).swapaxes(0, 1).reshape(taps, -1, CHUNK)

    def joined(self, chunks: list[Array], shape: tuple[int, ...]) -> Array:
        """Undoes `chunks`."""
        (channels, outputs), taps = shape[-2:], np.concatenate(chunks, -1)
        pieces = taps[..., :outputs].reshape(len(taps), -1, channels, outputs).swapaxes(0, 1)
        runs = pieces.reshape(math.prod(shape[:-2]) // self.across, -1, channels, outputs)
        return runs[:, : self.across].reshape(shape)

    def points(self, taps: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.tensordot(self.matrix, taps, 1).astype(taps.dtype)

    def estimated_bits(self, points: Array) -> Array:
        """Those of a chunk of float32. BLAS might not give the same ones twice, so it has no part in this."""
        taps = np.zeros((len(self.inverse), *points.shape[1:]), FLOAT32)
        with np.errstate(all="ignore"):
            for tap, point in np.argwhere(self.inverse):
                taps[tap] += points[point] * np.float32(self.inverse[tap, point])
            return taps.view(INT32) * (np.abs(taps) >= _LEAST_ESTIMATE)


class _Errors(NamedTuple):
    """What to add to the bits of a chunk's estimates."""

    near: Array
    far_places: Array
    far: Array


@dataclass(frozen=True, eq=False, repr=False)
class Transformed:
    """A loaded program's filters, as the panels of their transform."""

    words: Array
    shape: tuple[int, ...]
    transform: Transform
    errors: list[_Errors]

    dtype = FLOAT32

    @classmethod
    def of(cls, filters: Array, transform: Transform, pool: Pool) -> "Transformed":
        width, errors = panel_width(current_processor(), FLOAT32), []
        words = pool.panels(transform.arrangement(filters).shape, width, FLOAT32)
        for panels, taps in zip(words, transform.chunks(filters)):
            fill_panels(panels, points := transform.points(taps))
            error = (taps.view(INT32) - transform.estimated_bits(points)).ravel()
            places = np.flatnonzero((near := error.astype(np.int8)) != error)
            errors.append(_Errors(near, places.astype(np.min_scalar_type(error.size)), error[places]))
        return cls(words, filters.shape, transform, errors)

    def widened(self) -> Array:
        chunks = []
        for panels, (near, far_places, far) in zip(self.words, self.errors):
            bits = self.transform.estimated_bits(panels.swapaxes(1, 2).reshape(len(panels), -1, CHUNK))
            error = near.astype(INT32)
            error[far_places] = far
            chunks.append((bits + error.reshape(bits.shape)).view(FLOAT32))
        return self.transform.joined(chunks, self.shape)
