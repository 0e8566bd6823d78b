"""float16, which kernels hold as float32."""

import numpy as np

from tests.backends.cpu.native import Native, check, random, spec

EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)


def test_every_value_is_read_and_rounded_as_numpy_does(target):
    def arithmetic(a, b):
        return a.astype(np.float32), -a, (a + b) - a, a * b / 3, np.where(a * a > b, a, b)

    others = np.random.default_rng(0).permutation(EVERY_HALF)
    native = Native(arithmetic, *[spec("n", dtype="float16")] * 2)
    _, negated, *_ = native.check(EVERY_HALF, others, tolerance=0)
    np.testing.assert_array_equal(np.signbit(negated), ~np.signbit(EVERY_HALF))


def test_ties_and_their_neighbours_round_to_even(target):
    with np.errstate(all="ignore"):
        steps = np.append(EVERY_HALF[:0x7C00].astype(np.float32), np.float32(2**16))
    ties = (steps[1:] + steps[:-1]) / 2
    x = np.concatenate([ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf), np.float32([1e38, 1e-40])])
    Native(lambda x: x.astype(np.float16), spec("n")).check(x, tolerance=0)


def test_a_layer_with_half_weights_is_one_cluster():
    table, weights = random(50, 24, dtype="float16"), random(24, 37, dtype="float16")

    def layer(ids, skip):
        x = np.tanh(table[ids] @ weights / 5) + skip.T
        x = x.reshape(-1)[::-1].reshape(x.shape)
        return x, np.exp(x - x.max(-1, keepdims=True)).sum(-1)

    check(layer, np.array([3, 49, 0, -1, 7]), random(37, 5, dtype="float16"), tolerance=4e-3)
