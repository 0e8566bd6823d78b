"""A damaged or half-copied model is a FormatError that names the file."""

import re

import numpy as np
import pytest

import asyncflow as af
from asyncflow.importers.tensorflow.messages import messages
from tests.importers.tensorflow.recorded import CORPUS

GRAPH, INDEX, ASSET = "saved_model.pb", "variables/variables.index", "assets/vocab.txt"
DATA = "variables/variables.data-00000-of-00001"


@pytest.fixture
def model(tmp_path):
    return CORPUS["asset_vocabulary"].copied_to(tmp_path).model


def assert_blamed(model, file, reason="", **options):
    with pytest.raises(af.FormatError, match=f"{re.escape(str(file))}.*{reason}"):
        af.load(model, jit=False, **options)


@pytest.mark.parametrize("name", [GRAPH, INDEX, DATA, ASSET])
def test_a_missing_file(model, name):
    (model / name).unlink()
    assert_blamed(model, model / name)


def test_a_missing_checkpoint(model):
    for name in (INDEX, DATA):
        (model / name).unlink()
    assert_blamed(model, model / INDEX, "copy the whole model again")


@pytest.mark.parametrize("name", [GRAPH, INDEX, DATA])
def test_a_file_cut_short(model, name):
    content = (model / name).read_bytes()
    for length in {*range(0, len(content), len(content) // 25), len(content) - 1}:
        (model / name).write_bytes(content[:length])
        assert_blamed(model, model / name)


@pytest.mark.parametrize("name", [GRAPH, INDEX, DATA])
def test_a_file_whose_space_was_reserved_but_never_filled(model, name):
    (model / name).write_bytes(bytes((model / name).stat().st_size))
    assert_blamed(model, model / name)


@pytest.mark.parametrize("name", [INDEX, DATA])
def test_one_changed_bit_in_a_checkpoint(model, name):
    content = bytearray((model / name).read_bytes())
    content[20] ^= 1
    (model / name).write_bytes(content)
    assert_blamed(model, model / name, "checksum")


@pytest.mark.parametrize("name", [GRAPH, INDEX, DATA, ASSET])
def test_a_git_lfs_pointer(model, name):
    (model / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert_blamed(model, model / name, "git lfs pull")


def test_another_models_checkpoint(model):
    for name in (INDEX, DATA):
        (model / name).write_bytes((CORPUS["keras3_mlp"].model / name).read_bytes())
    assert_blamed(model, model / INDEX, "another model")


def test_an_empty_vocabulary(model):
    (model / ASSET).write_text("")
    assert_blamed(model, model / ASSET, "0 lines")


def test_an_asset_outside_the_model(model):
    saved = messages.SavedModel.FromString((model / GRAPH).read_bytes())
    (model.parent / "outside.txt").write_text("word\n")
    saved.meta_graphs[0].asset_file_def[0].filename = "../../outside.txt"
    (model / GRAPH).write_bytes(saved.SerializeToString())
    assert_blamed(model, model / GRAPH, "outside the folder")


def test_the_folder_above_a_version_points_to_it(model):
    assert_blamed(model.parent, model.parent / GRAPH, "did you mean .*model")


@pytest.mark.parametrize("name", ["frozen_cnn", "frozen_text_control_edges"])
def test_a_graph_def_cut_short(name, tmp_path):
    case = CORPUS[name].copied_to(tmp_path)
    content = case.model.read_bytes()
    for length in range(0, len(content) - 50, len(content) // 25):
        case.model.write_bytes(content[:length])
        assert_blamed(case.model, case.model, **case.case["import"])


@pytest.mark.parametrize("count", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_graph_with_changed_bytes_loads_or_gives_our_own_error(model, count):
    content, random, refused = (model / GRAPH).read_bytes(), np.random.default_rng(0), 0
    for _ in range(count):
        changed = bytearray(content)
        for at in random.integers(0, len(content), 3):
            changed[at] = random.integers(128)
        (model / GRAPH).write_bytes(changed)
        try:
            af.load(model, jit=False)
        except af.Error as error:
            assert str(model) in str(error)
            refused += 1
    assert refused > count // 4
