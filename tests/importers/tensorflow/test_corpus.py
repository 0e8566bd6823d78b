"""Each kind of model gives its own runtime's answers, as imported and after a save."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import asyncflow as af
from tests.importers.tensorflow.recorded import CORPUS


def test_the_corpus_has_every_format():
    assert {case.model.suffix for case in CORPUS.values()} == {"", ".pb", ".pbtxt", ".tflite", ".mlir"}


@pytest.mark.parametrize("name", CORPUS)
def test_a_model_gives_the_recorded_answers(name):
    CORPUS[name].replay(CORPUS[name].load())


@pytest.mark.parametrize("name", CORPUS)
def test_a_saved_copy_needs_nothing_of_the_original(name, tmp_path):
    copy = CORPUS[name].copied_to(tmp_path)
    module = copy.load(jit=False)
    shutil.rmtree(copy.folder)
    for file in ("model.afb", "model.aft"):
        af.save(tmp_path / file, module)
        loaded = af.load(tmp_path / file, jit=False)
        assert loaded.fingerprint == module.fingerprint
        CORPUS[name].replay(loaded)
    assert str(tmp_path) not in (tmp_path / "model.aft").read_text()


@pytest.mark.parametrize("name", ["stateful_accumulator", "tf1_saved_model"])
def test_variables_are_saved_with_their_current_values(name):
    module = CORPUS[name].load(jit=False)
    CORPUS[name].replay(module, slice(2))
    CORPUS[name].replay(pickle.loads(pickle.dumps(module)), slice(2, None))


def test_each_load_has_its_own_variables():
    for _ in range(2):
        CORPUS["stateful_accumulator"].replay(CORPUS["stateful_accumulator"].load(jit=False))


def test_an_imported_model_composes_and_differentiates():
    classify = CORPUS["keras3_mlp"].load()["serving_default"]

    def confidence(x):
        return classify(features=x)["output_0"][:, 0].sum()

    x = np.linspace(-1, 1, 8, dtype=np.float32)[None]
    steps = 1e-3 * np.eye(8, dtype=np.float32)
    slopes = [(confidence(x + step) - confidence(x - step)) / 2e-3 for step in steps]
    np.testing.assert_allclose(af.function(af.grad(confidence), jit=False)(x)[0], slopes, atol=2e-3)


def test_aliased_functions_keep_their_names(tmp_path):
    af.save(tmp_path / "model.aft", CORPUS["function_aliases"].load(jit=False))
    assert "encode" in (tmp_path / "model.aft").read_text()


def test_loading_leaves_protobufs_default_pool_to_tensorflow():
    script = """
import sys, asyncflow as af
from google.protobuf import descriptor_pool
af.load(sys.argv[1])
assert "tensorflow" not in sys.modules
try:
    descriptor_pool.Default().FindMessageTypeByName("tensorflow.GraphDef")
except KeyError:
    print("free")
"""
    command = [sys.executable, "-c", script, CORPUS["keras3_mlp"].model]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "free\n"


def test_a_sparse_lookup_in_a_variable_becomes_one_op(tmp_path):
    af.save(tmp_path / "model.aft", CORPUS["wide_and_deep"].load(jit=False))
    assert (tmp_path / "model.aft").read_text().count("row_bags") == 2
