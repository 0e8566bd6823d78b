"""The pieces that the cases are written in. Their numbers are the same on every machine."""

import zlib

import numpy as np

from tests.importers.tflite.writer import Operator, Subgraph, Tensor, fixed, given


class Numbers:
    """Arrays from a generator whose stream NumPy never changes."""

    def __init__(self, seed):
        self.random = np.random.RandomState(zlib.crc32(seed.encode()))

    def normal(self, *shape, scale=1.0):
        return np.asarray(self.random.standard_normal(shape) * scale, np.float32)

    def positive(self, *shape):
        return np.asarray(self.random.uniform(0.1, 3, shape), np.float32)

    def integers(self, low, high, *shape, dtype="int32"):
        return np.asarray(self.random.randint(low, high, shape, dtype=np.int64), dtype)

    def flags(self, *shape):
        return self.integers(0, 2, *shape, dtype=bool)

    def stored(self, dtype, *shape):
        return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape, dtype=dtype)

    def quantised(self, dtype, *shape, scale=0.031, shift=-11):
        """An input that covers the range of its dtype."""
        return given(self.stored(dtype, *shape), *parameters(dtype, scale, shift))

    def weights(self, *shape, axis=None, scale=0.004, type="int8"):
        """Symmetric weights, with a scale for each index along `axis`."""
        most = 7 if type == "int4" else 127
        scales = self.random.uniform(0.5, 1.5, () if axis is None else shape[axis]) * scale * 127 / most
        return fixed(self.integers(-most, most + 1, *shape, dtype="int8"), scales, type=type, axis=axis or 0)

    def bias(self, x, weights, count):
        scales = np.float32(x.scale) * np.float32(weights.scale)
        if x.type == "int16":
            return fixed(self.integers(-(10**6), 10**6, count, dtype="int64"), scales)
        return fixed(self.integers(-5000, 5000, count), scales)


def parameters(dtype, scale=0.031, shift=-11):
    """The scale and zero point that give this dtype the range of an int8 with `scale` and `shift`."""
    return {"int8": (scale, shift), "uint8": (scale, shift + 128), "int16": (scale / 256, 0)}[dtype]


def steps(dtype, scale=0.047, shift=7):
    """A quantised result."""
    return Tensor(dtype, None, *parameters(dtype, scale, shift))


def like(tensor):
    return Tensor(tensor.type, None, tensor.scale, tensor.zero_point)


def text(*items):
    return np.array([item.encode() for item in items], object)


def one(name, *operands, out=None, intermediates=(), custom_options=b"", **options):
    """A model of one operator. Arrays are its inputs, and numbers and lists constants.

    `out` has a tensor or a type's name for each result. By default there is one, like the first operand.
    """
    tensors = [_tensor(operand) for operand in operands]
    declared = [like(tensors[0])] if out is None else out if isinstance(out, list) else [out]
    results = [Tensor(item) if isinstance(item, str) else item for item in declared]
    inputs = [tensor for tensor in tensors if tensor and tensor.example is not None]
    operator = Operator(name, tensors, results, options, list(intermediates), custom_options)
    return [Subgraph(inputs, results, [operator])]


def _tensor(operand):
    if operand is None or isinstance(operand, Tensor):
        return operand
    return given(operand) if isinstance(operand, np.ndarray) else fixed(operand)
