"""A random op without a seed repeats in no other load, and writes no variable."""

import numpy as np
import pytest

import asyncflow as af
from tests.bytecode.programs import HOME
from tests.importers.onnx.peer import parsed


def onnx_file(folder, seed):
    seeded = ", seed = 3.0" if seed else ""
    model = parsed(f"g () => (float[8] y) {{ y = RandomUniform <shape = [8]{seeded}> () }}")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def graph_def(folder, seed):
    (folder / "m.pbtxt").write_text(f"""
        node {{ name: "shape" op: "Const" attr {{ key: "value" value {{
            tensor {{ dtype: DT_INT32 tensor_shape {{ dim {{ size: 1 }} }} int_val: 8 }} }} }} }}
        node {{ name: "y" op: "RandomUniform" input: "shape"
            attr {{ key: "dtype" value {{ type: DT_FLOAT }} }}
            attr {{ key: "seed" value {{ i: {seed} }} }} }}""")
    return folder / "m.pbtxt"


def first_draw(path):
    return tuple(*af.load(path, jit=False)["main"]().values())


@pytest.mark.parametrize("write", [onnx_file, graph_def])
@pytest.mark.parametrize("seed", [0, 3])
def test_only_a_seeded_op_repeats_at_each_load_even_of_a_saved_file(tmp_path, write, seed):
    path = write(tmp_path, seed)
    af.save(tmp_path / "m.afb", af.load(path))
    assert len({first_draw(each) for each in (path, tmp_path / "m.afb") * 2}) == (1 if seed else 4)


def test_a_frozen_file_draws_anew_and_keeps_its_fingerprint():
    module = af.load(HOME / "v1" / "entropy.afb")
    before = module.fingerprint
    assert not np.array_equal(module["main"]()["y"], module["main"]()["y"])
    assert module.fingerprint == before
