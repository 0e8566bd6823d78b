"""Models from the real exporters, in varied styles, agree with ONNX Runtime as imported and as saved."""

import numpy as np
import onnx
import pytest

import asyncflow as af
from tests.importers.onnx.exported import classical_models, torch_models
from tests.importers.onnx.peer import as_matrix, session_of
from tests.importers.onnx.standard_cases import assert_matches

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("ignore")]

MODELS = classical_models.MODELS | torch_models.MODELS


def output_pairs(export, folder):
    """Each output of each call, with the peer's: compiled, and then saved and run by the NumPy kernels."""
    model, calls = export()
    onnx.save(model, folder / "model.onnx")
    module, peer = af.load(folder / "model.onnx"), session_of(model)
    af.save(folder / "model.afb", module)
    for main in module["main"], af.load(folder / "model.afb", jit=False)["main"]:
        for inputs in calls:
            got = main(
                **{
                    name: (list(x), list(x.values())) if isinstance(x, dict) else x
                    for name, x in inputs.items()
                }
            )
            for output, want in zip(peer.get_outputs(), peer.run(None, inputs), strict=True):
                yield got[output.name], as_matrix(want)


@pytest.mark.parametrize("name", MODELS)
def test_agrees(name, tmp_path):
    for got, want in output_pairs(MODELS[name], tmp_path):
        assert_matches(got, want, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", torch_models.COARSE_MODELS)
def test_agrees_but_for_rounding(name, tmp_path):
    for got, want in output_pairs(torch_models.COARSE_MODELS[name], tmp_path):
        assert_matches(got, want, rtol=0, atol=0.03 * np.abs(want).max())
