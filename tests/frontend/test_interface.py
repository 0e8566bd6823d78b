import numpy as np

import asyncflow as af
from asyncflow.frontend.interface import Interface


def shape_shown(function, folder):
    af.save(folder / "f.afb", function)
    return Interface(af.load(folder / "f.afb")["main"]).inputs["x"].spec.shape


def test_a_function_that_was_tried_out_is_shown_by_its_registered_trace(tmp_path):
    f = af.function(lambda x: x + 1)
    f(np.zeros(3))
    f.trace(af.Spec(["n"], "float64"))
    f(np.zeros((2, 2)))
    assert shape_shown(f, tmp_path) == ("n",)


def test_a_function_with_no_registered_trace_is_shown_by_its_most_general(tmp_path):
    f = af.function(lambda x: x + 1)
    f(np.zeros((3, 2))), f(np.zeros((4, 2)))
    rows, columns = shape_shown(f, tmp_path)
    assert not isinstance(rows, int)
    assert columns == 2
