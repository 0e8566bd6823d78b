import os
import re
from pathlib import Path

import numpy as np
import pytest

LAYERS = """\
import numpy as np
import asyncflow as af

W = np.random.default_rng(0).standard_normal((128, 256), np.float32)


def untraced(x):
    return {"scores": x @ W}


layer = af.function(untraced).trace(af.Spec(["n", 128], "float32"))
narrow = af.function(untraced, precision="int4").trace(af.Spec(["n", 128], "float32"))


def same(x):
    return {"y": x, "label": x.argmax()}


def off(x):
    return {"y": x + np.array([0, 0.5]), "label": x.argmax()}


def relabelled(x):
    return {"y": x, "label": x.argmin()}


def undefined(x):
    return {"y": np.sqrt(x - 3), "label": x.argmax()}


def shorter(x):
    return {"y": x[:1], "label": x.argmax()}


def renamed(x):
    return {"z": x, "label": x.argmax()}
"""


@pytest.fixture
def compare(asyncflow):
    Path("layers.py").write_text(LAYERS)
    return lambda *arguments, exits=0: asyncflow("compare", *arguments, "--seconds", 0, exits=exits).output


def test_a_narrowed_file_is_smaller_and_near(asyncflow, compare):
    asyncflow("compile", "layers.py:layer", "-o", "wide.afb")
    asyncflow("compile", "wide.afb", "--precision", "int8", "-o", "narrow.afb")
    assert os.path.getsize("narrow.afb") < 0.3 * os.path.getsize("wide.afb")
    np.save("x.npy", np.random.default_rng(1).standard_normal((5, 128), np.float32))
    printed = compare("wide.afb", "narrow.afb", "x=x.npy", "--tolerance", 0.03)
    error = re.search(r"scores +(\S+)", printed)[1]
    assert 0.001 < float(error) < 0.03
    sizes = [int(size.replace(",", "")) for size in re.findall(r"\.afb .*s +([\d,]+) bytes", printed)]
    assert sizes == pytest.approx([os.path.getsize("wide.afb"), os.path.getsize("narrow.afb")], abs=128)
    assert "tolerance of 0.001 in scores" in compare("wide.afb", "narrow.afb", "--tolerance", 0.001, exits=1)
    for source in ("wide.afb", "layers.py:layer", "layers.py:untraced"):
        assert f"scores  {error} " in compare("wide.afb", source, "x=x.npy", "--precision", "int8")


def test_a_function_is_not_narrowed_twice(compare):
    assert "precision='int4'" in compare(
        "layers.py:layer", "layers.py:narrow", "--precision", "int8", exits=2
    )


@pytest.mark.parametrize(
    ("other", "tolerance", "exits", "line"),
    [
        ("same", 0, 0, "y +0 +0 +1.000000"),
        ("off", 0.125, 0, "y +0.125 +0.5 "),
        ("off", 0.12, 1, "y +0.125 +0.5 "),
        ("relabelled", 0.5, 1, "label +1 +1 of 1 differ"),
        ("undefined", 9, 1, "y +inf +NaN"),
        ("shorter", None, 1, r"float64\[2\] against float64\[1\]"),
        ("renamed", None, 1, "z +inf +only in B"),
        ("same", "nan", 2, "0 or more"),
    ],
)
def test_errors_and_exit_codes(compare, other, tolerance, exits, line):
    options = () if tolerance is None else ("--tolerance", tolerance)
    assert re.search(
        line, compare("layers.py:same", f"layers.py:{other}", "x=[2.0, 4.0]", *options, exits=exits)
    )


def test_equal_nans_are_no_error(compare):
    compare("layers.py:undefined", "layers.py:undefined", "x=[2.0, 4.0]", "--tolerance", 0)
