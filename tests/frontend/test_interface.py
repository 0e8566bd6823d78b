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


def test_a_chain_among_the_parameters_does_not_shift_which_inputs_have_rows(tmp_path):
    (tmp_path / "f.aft").write_text("""
        func @main(%ready: chain, %x: float32[n, 2], %w: float32[2]) {
          %y = multiply(%x, %w)
          return %y
        }
    """)
    interface = Interface(af.load(tmp_path / "f.aft")["main"])
    assert interface.why_not_per_row is None
    assert interface.shared_inputs == {"w"}
    assert interface.rows_in({"x": np.ones((5, 2), "float32"), "w": np.ones(2, "float32")}) == 5


def test_an_input_that_only_a_later_trace_takes_may_be_given():
    function = af.function(lambda x, shift=None: x if shift is None else x - shift.mean())
    rows = af.Spec(["n"], "float32")
    interface = Interface(function.trace(rows).trace(rows, rows))
    x = np.float32([10, 20])
    assert (list(interface.inputs), list(interface.overrides)) == (["x"], ["shift"])
    assert interface.call({"x": x})["output"].tolist() == [10, 20]
    assert interface.call({"x": x, "shift": np.float32([1, 3])})["output"].tolist() == [8, 18]
    assert (interface.rows_in({"x": x}), interface.rows_in({"x": x, "shift": x})) == (2, None)
    assert interface.supplying(["x"]) is interface
    assert interface.why_not_per_row is None and interface.supplying(["shift"]).why_not_per_row
