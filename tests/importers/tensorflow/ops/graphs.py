"""A small GraphDef with TensorFlow's answers, and the forms in which asyncflow must agree with them."""

import pickle
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import asyncflow as af
from asyncflow.importers.tensorflow.messages import messages

# What the graph says of its inputs.
FORMS = ("exact", "constant", "any batch", "any sizes", "any rank")
_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float64": 1e-9, "complex128": 1e-9}


class Call(NamedTuple):
    inputs: list
    # None if TensorFlow fails.
    outputs: list | None


class Graph(NamedTuple):
    """Its placeholders are `x0`, `x1`..., and its results `y0`, `y1`..."""

    content: bytes
    results: int
    # A first call, and perhaps one with an empty batch.
    calls: list[Call]
    tolerance: float | None
    forms: tuple[str, ...]

    def in_form(self, form, inputs):
        graph = messages.GraphDef.FromString(self.content)
        fed = {f"x{at}": array for at, array in enumerate(inputs)}
        for node in graph.node:
            if node.name in fed:
                is_fixed = form == "any batch" and fed[node.name].shape[:1] != inputs[0].shape[:1]
                _declare(node, fed[node.name], "exact" if is_fixed else form)
        return graph.SerializeToString()

    def may_refuse(self, form):
        """A refusal is allowed where little is known of the shapes. A wrong answer never is."""
        return form in ("any sizes", "any rank") or (form == "any batch" and len(self.calls) == 1)

    def check(self, folder, form, jit=False, saved=False):
        """Returns whether asyncflow took the graph in this form."""
        for inputs, outputs in self.calls:
            (folder / "model.pb").write_bytes(self.in_form(form, inputs))
            if outputs is None:
                with pytest.raises(af.Error):
                    self._run(folder, form, inputs, jit, saved)
                continue
            try:
                results = self._run(folder, form, inputs, jit, saved)
            except af.UnsupportedError:
                if self.may_refuse(form):
                    return False
                raise
            for at, (got, want) in enumerate(zip(results, outputs, strict=True)):
                assert_same(got, want, self.tolerance, f"result {at}, {form}, of {[x.shape for x in inputs]}")
        return True

    def _run(self, folder, form, inputs, jit, saved):
        fed = [] if form == "constant" else inputs
        names = {
            "inputs": [f"x{at}" for at in range(len(fed))],
            "outputs": [f"y{at}" for at in range(self.results)],
        }
        module = af.load(folder / "model.pb", jit=jit, **names)
        results = (pickle.loads(pickle.dumps(module)) if saved else module)["main"](*fed)
        return [results[name] for name in names["outputs"]]


def _declare(node, array, form):
    if form == "constant":
        node.op = "Const"
        tensor = node.attr["value"].tensor
        tensor.dtype = node.attr["dtype"].type
        for size in array.shape:
            tensor.tensor_shape.dim.add(size=size)
        if array.dtype == object:
            tensor.string_val.extend(array.flat)
        else:
            tensor.tensor_content = array.tobytes()
        return
    shape = node.attr["shape"].shape
    shape.Clear()
    shape.unknown_rank = form == "any rank"
    for axis, size in enumerate(() if form == "any rank" else array.shape):
        shape.dim.add(size=-1 if form == "any sizes" or (form == "any batch" and axis == 0) else size)


def assert_same(got, want, tolerance=None, what=""):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), what
    if want.dtype.kind in "fc" or want.dtype == ml_dtypes.bfloat16:
        limit = max(tolerance or 0, _TOLERANCES.get(want.dtype.name, 2e-5))
        wide = complex if want.dtype.kind == "c" else float
        np.testing.assert_allclose(got.astype(wide), want.astype(wide), limit, limit, err_msg=what)
    else:
        np.testing.assert_array_equal(got, want, what)
