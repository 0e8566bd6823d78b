"""Another package's device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import asyncflow as af

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_device.py"


def test_the_example_runs():
    printed = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=True).stdout
    assert "slate:0" in printed.splitlines()[0] and "3 kernels ran" in printed


def test_an_entry_point_adds_a_device_and_a_broken_one_harms_no_other(tmp_path):
    (info := tmp_path / "slate-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: slate\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[asyncflow.devices]\nslate = custom_device:Slate\nlost = no_module:Lost\n"
    )
    script = """
import sys, numpy as np, asyncflow as af
assert "custom_device" not in sys.modules
f = af.function(lambda x: np.abs(x + x), device="slate", jit=False)
print(f(-np.ones(2)), sys.modules["custom_device"].Slate.launches)
print([name for name in af.devices() if not name.startswith("cuda")])
af.function(abs, device="lost:0")
"""
    path = os.pathsep.join([str(tmp_path), str(EXAMPLE.parent), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path}
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert ended.stdout == "[2. 2.] 1\n['cpu', 'slate:0']\n"
    assert "no device 'lost:0': loading no_module:Lost failed with ModuleNotFoundError" in ended.stderr


def test_a_kind_needs_a_plain_name():
    for kind in "cpu", "a:b":
        with pytest.raises(ValueError, match="plain name"):
            type("Bad", (af.Device,), {}, kind=kind)
