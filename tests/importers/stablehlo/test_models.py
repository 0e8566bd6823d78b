"""Whole models, freshly exported through TensorFlow, agree with JAX."""

import subprocess
import sys

import pytest

import asyncflow as af
from tests.importers.stablehlo.comparing import row_obstacle
from tests.importers.stablehlo.models import exporting
from tests.importers.tensorflow.recorded import IMPORTERS, Recorded

pytestmark = pytest.mark.tensorflow

NAMES = [name for names in exporting.MODELS.values() for name in names]
MIXING_ROWS = (
    "cached_decoder",  # It stops when every row has ended.
    "message_passing",  # Its rows are the nodes of one graph.
    "speech_recogniser",  # Keras clips decibels by the loudest of the whole batch.
    "twin_network",  # Keras exports its random flips, whose seed is a variable.
)
# Its rows are independent, but its solver steps until all of them are done, which the proof doesn't follow.
UNPROVED = ("hamiltonian_flow",)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    subprocess.run([sys.executable, "-m", exporting.__name__, folder], cwd=IMPORTERS.parents[1], check=True)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_a_model_agrees(name, exported, tmp_path):
    recorded = Recorded(exported / name)
    module = recorded.load()
    af.save(tmp_path / "model.afb", module)  # Before a call moves a random seed on.
    recorded.replay(module)
    recorded.replay(af.load(tmp_path / "model.afb", jit=False))
    assert (row_obstacle(module["serving_default"]) is None) == (name not in MIXING_ROWS + UNPROVED)
