"""Random bits from the operating system, for the random ops of a model that gives them no seed."""

import os

import numpy as np

from asyncflow.ir import INT64, tensor
from asyncflow.ops.registry import Effects, define

# Two new words at each call. It keeps no state, so no two loads, workers or forks repeat each other. Its
# effect stops calls from being merged or folded.
entropy = define(
    "entropy",
    lambda: tensor([2], INT64),
    lambda: np.frombuffer(os.urandom(16), INT64).copy(),
    effects=lambda: Effects(writes=("<entropy>",)),
)
