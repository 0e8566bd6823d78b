"""The devices that the suite runs on."""

import pytest

import asyncflow as af

# `stream` also compiles, for sm_90, the CUDA that a GPU would run. `double` runs that CUDA on the host.
DEVICES = [
    "stream",
    "stream-delayed",
    pytest.param("double", marks=pytest.mark.slow),
    pytest.param("cuda", marks=pytest.mark.gpu),
    *dict.fromkeys(name.partition(":")[0] for name in af.devices() if not name.startswith(("cpu", "cuda"))),
]
