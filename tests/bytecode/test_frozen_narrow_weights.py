"""The layout of narrow weights is part of the format. These answers come from the codes alone."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow.ir.dtypes import BFLOAT16
from tests.bytecode.programs import HOME

DEPTH, COLUMNS, BLOCK = 40, 35, 16
K, N = np.ogrid[:DEPTH, :COLUMNS]
CODES, SCALES, ZEROS = (7 * K + 29 * N) % 256, (1 + K // BLOCK + N) / 64, (K // BLOCK + 2 * N) % 16
LEVELS = np.arange(16.0) ** 2 - 50
X = np.sin(np.arange(3 * DEPTH, dtype=np.float32)).reshape(1, 3, DEPTH)


def in_steps(x):
    blocks = np.split(x, range(BLOCK, DEPTH, BLOCK), -1)
    units = [np.abs(block).max(-1, keepdims=True) / 127 for block in blocks]
    return np.concatenate([np.rint(block / unit) * unit for block, unit in zip(blocks, units)], -1)


@pytest.mark.parametrize("jit", [True, False])
def test_a_frozen_file_gives_the_same_answers(jit):
    rounded, by_column = X.astype(BFLOAT16).astype(float), (CODES - 128) * SCALES[:1]
    expected = {
        "nibbles": X @ ((CODES % 16 - ZEROS) * SCALES),
        "levels": X @ (LEVELS[CODES % 16] * SCALES),
        "bytes": in_steps(X) @ by_column,
        "bfloat16": rounded @ (CODES / 8),
        # Both taps have the same weights.
        "conv": (in_steps(X)[:, :-1] + in_steps(X)[:, 1:]) @ by_column,
        "rounded": rounded,
    }
    results = af.load(HOME / "v1" / "narrow.afb", jit=jit)["main"](X)
    assert results.keys() == expected.keys()
    for name, wanted in expected.items():
        np.testing.assert_allclose(results[name], wanted, 0, 1e-5 * np.abs(wanted).max(), err_msg=name)
