"""Fourier transforms over the last one, two or three axes."""

import numpy as np

from asyncflow.importers.common.operands import cast
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import integers, rank_of
from asyncflow.importers.tensorflow.registry import converts


def _define_transforms(suffix: str, count: int) -> None:
    def axes(x: Tensor) -> list[int]:
        return list(range(rank_of(x) - count, x.ndim))

    @converts(f"FFT{suffix}")
    def forward(x: Tensor) -> Tensor:
        return cast(np.fft.fftn(x, axes=axes(x)), x.dtype)

    @converts(f"IFFT{suffix}")
    def inverse(x: Tensor) -> Tensor:
        return cast(np.fft.ifftn(x, axes=axes(x)), x.dtype)

    @converts(f"RFFT{suffix}")
    def from_real(x: Tensor, lengths: Tensor) -> Tensor:
        return cast(np.fft.rfftn(x, integers(lengths, count), axes(x)), np.result_type(x.dtype, np.complex64))

    @converts(f"IRFFT{suffix}")
    def to_real(x: Tensor, lengths: Tensor) -> Tensor:
        return cast(np.fft.irfftn(x, integers(lengths, count), axes(x)), np.finfo(x.dtype).dtype)


for _count, _suffix in enumerate(["", "2D", "3D"], 1):
    _define_transforms(_suffix, _count)
