"""How far each element of a result may be from NumPy's, judged by what that element is made from.

The function is evaluated again with every arithmetic step off by the tolerance, up or down at random. An
element may differ by as much as that moves it: little if it comes from small numbers, and more if large
ones cancel.
"""

from dataclasses import replace

import numpy as np

from asyncflow.ops import Trait, definition_of, has_trait
from asyncflow.ops.arrays.narrow import Weights, geometry_of
from asyncflow.runtime.reference import Evaluator

# Steps that add up many terms, and so are off by a share of those and not of their total.
SUMS = {"matmul", "conv", "conv_transpose", "pool", "reduce_sum", "sum_to", "cumsum"}
# These give one of their operands exactly, and gradients compare the two.
CHOICES = {"maximum", "minimum", "fmax", "fmin", "where"}
MAX_TRIALS = 12


def _widened(op, x, *weights):
    attributes = geometry_of(op.attributes) if op.name == "narrow_conv" else {}
    plain = replace(op, name=op.name.removeprefix("narrow_"), attributes=attributes)
    return plain, [x, Weights.of(weights, op.attributes).widened()]


class _Noisy(Evaluator):
    def __init__(self, tolerance, seed):
        super().__init__(call_kernel=None)
        self.tolerance, self.rng = tolerance, np.random.default_rng(seed)

    def _kernel(self, op, operands):
        results = super()._kernel(op, operands)
        if op.name == "constant":
            return [np.asarray(results[0])]  # A loaded model's may be encoded.
        if op.name.startswith("narrow_"):
            op, operands = _widened(op, *operands)
        is_arithmetic = op.name in SUMS or has_trait(op, Trait.ELEMENTWISE) or definition_of(op).combine
        is_arithmetic = is_arithmetic and CHOICES.isdisjoint([op.name, definition_of(op).combine])
        if not (is_arithmetic and isinstance(exact := results[0], np.ndarray) and exact.dtype.kind == "f"):
            return results
        size = np.abs(exact)
        if op.name in SUMS:
            squares = [np.square(x, dtype=np.float64) if x.dtype.kind == "f" else x for x in operands]
            size = np.maximum(size, np.sqrt(np.abs(definition_of(op).compute(squares, op.attributes))))
        noise = self.rng.choice([-1, 1], exact.shape) * self.tolerance * np.where(np.isfinite(size), size, 0)
        return [np.asarray(exact + noise, exact.dtype), *results[1:]]


def assert_within_rounding(results, wanted, graph, arguments, tolerance, least_scale=0):
    """Nor may any element be off by more than the tolerance's share of the largest."""
    errors, allowed = [], []
    with np.errstate(all="ignore"):
        for result, expected in zip(results, map(np.asarray, wanted), strict=True):
            is_inexact = expected.dtype.kind == "f" and tolerance > 0
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=least_scale) if is_inexact else 0
            if is_inexact:
                np.testing.assert_allclose(result, expected, tolerance, tolerance * scale, strict=True)
            else:
                np.testing.assert_array_equal(result, expected, strict=True)
            errors.append(_gap(result, expected) if is_inexact else 0)
            allowed.append(tolerance * np.abs(expected) + np.finfo(expected.dtype).tiny if is_inexact else 0)
        for seed in range(MAX_TRIALS + 1):
            beyond = [int(np.sum(error > limit)) for error, limit in zip(errors, allowed)]
            if not any(beyond):
                return
            assert seed < MAX_TRIALS, f"{beyond} elements are further from NumPy's than rounding explains"
            moved = _Noisy(tolerance, seed).run(graph, arguments)
            allowed = [np.fmax(limit, _gap(x, y)) for limit, x, y in zip(allowed, moved, wanted)]


def _gap(a, b):
    return np.abs(np.asarray(a, np.float64) - b)
