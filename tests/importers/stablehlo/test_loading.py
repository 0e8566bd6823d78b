"""The files that hold StableHLO, their names and their refusals. jaxlib runs in its own process here."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import asyncflow as af
from tests.importers.stablehlo.comparing import row_obstacle
from tests.importers.tensorflow.recorded import Recorded

# Written by `tests.importers.stablehlo.models.exporting`.
SAVED_MODEL = Recorded(Path(__file__).parent / "exported" / "selective_state_space")


@pytest.fixture(scope="module")
def exported():
    row = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    total = jax.jit(lambda order, tax: {"total": order["price"] * (1 + tax)})
    return jax.export.export(total)({"price": row}, row)


def load(path, data):
    path.write_bytes(data)
    return af.load(path, jit=False)["main"]


def test_a_saved_model_from_jax_needs_jaxlib_only_to_convert(tmp_path, monkeypatch):
    af.save(tmp_path / "model.afb", SAVED_MODEL.load())
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    module = af.load(tmp_path / "model.afb", jit=False)
    SAVED_MODEL.replay(module)
    assert row_obstacle(module["serving_default"]) is None
    with pytest.raises(af.Error, match=r"\[stablehlo\]"):
        SAVED_MODEL.load()


def test_an_artefact_keeps_its_names_and_its_assertions(exported, tmp_path):
    main = load(tmp_path / "model.mlirbc", exported.mlir_module_serialized)
    assert main(**{"order.price": [10.0], "tax": [0.5]})["total"].tolist() == [15]
    with pytest.raises(af.OpError, match="do not match the polymorphic shapes"):
        main([10.0], [0.5, 0.5])


def test_a_file_that_is_cut_short_is_called_damaged_and_a_sound_one_is_not(exported, tmp_path):
    with pytest.raises(af.FormatError, match="damaged"):
        load(tmp_path / "model.mlir", exported.mlir_module_serialized[:200])
    with pytest.raises(af.FormatError, match=r"Save `jax\.export\.deserialize"):
        load(tmp_path / "model.mlir", exported.serialize())


def test_a_callback_is_refused_by_name(in_process, tmp_path):
    text = jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).lower(np.ones(2, "float32")).as_text()
    with pytest.raises(af.UnsupportedError, match=r"the custom call @\w*callback"):
        load(tmp_path / "model.mlir", text.encode())


def test_a_module_for_a_tpu_runs_too(in_process, tmp_path):
    filled = jax.jit(lambda x: jax.lax.empty((2, 2), x.dtype).at[0].set(x).at[1].set(-x))
    text = filled.trace(np.ones(2, "float32")).lower(lowering_platforms=("tpu",)).as_text()
    assert "@AllocateBuffer" in text
    assert load(tmp_path / "model.mlir", text.encode())([1.0, 2.0])["output_0"].tolist() == [[1, 2], [-1, -2]]


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is set on Linux")
def test_a_number_in_the_file_cant_make_jaxlib_take_all_memory(tmp_path):
    text = """func.func @main(%a: tensor<1x1x1xf32>) {
        %0 = stablehlo.convolution(%a, %a) dim_numbers = [b, 1000000000, f]x[o, 0, i]->[b, 0, f]
    }"""
    with pytest.raises(af.FormatError, match="jaxlib ran out of memory"):
        load(tmp_path / "model.mlir", text.encode())
