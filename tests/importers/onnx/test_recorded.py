"""Small models from real exporters give the answers that ONNX Runtime gave.

Each folder of corpus/ holds a model, and `calls.npz` with arrays named `CALL/inputs|outputs/NAME`.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import asyncflow as af
from tests.importers.onnx.standard_cases import assert_matches

CORPUS = Path(__file__).with_name("corpus")


def assert_replays(module, folder):
    arrays, calls = dict(np.load(folder / "calls.npz")), defaultdict(lambda: defaultdict(dict))
    rtol, atol = arrays.pop("tolerances")
    for key, array in arrays.items():
        call, role, name = key.split("/", 2)
        calls[call][role][name] = array
    assert calls
    for call in calls.values():
        got = module["main"](**call["inputs"])
        assert got.keys() == call["outputs"].keys()
        for name, want in call["outputs"].items():
            assert_matches(got[name], want, rtol, atol)


@pytest.mark.parametrize("name", sorted(folder.name for folder in CORPUS.iterdir()))
def test_as_imported_and_as_saved(name, tmp_path):
    module = af.load(CORPUS / name / "model.onnx")
    assert_replays(module, CORPUS / name)
    for saved in tmp_path / "model.afb", tmp_path / "model.aft":
        af.save(saved, module)
        assert str(CORPUS.parents[3]).encode() not in saved.read_bytes()
        reloaded = af.load(saved, jit=False)
        assert reloaded.fingerprint == module.fingerprint
    assert_replays(reloaded, CORPUS / name)
