"""A composite runs its own body, unless something has replaced the op that it names."""

import contextlib

import numpy as np
import pytest

import asyncflow as af

X = np.array([1.0, 2.0, 3.0])


@af.composite("test.scale")
def scale(x, *, by=2):
    return x * by


def model():
    return af.function(lambda x: scale(x) + af.map(lambda item: scale(item, by=10), x))


@contextlib.contextmanager
def replaced(replacement):
    withdraw = af.replace_composite("test.scale", replacement)
    try:
        yield
    finally:
        withdraw()


def test_the_body_runs_by_default_and_is_differentiated():
    assert scale(X).tolist() == [2, 4, 6]
    assert model()(X).tolist() == [12, 24, 36]
    assert af.grad(lambda x: model()(x).sum())(X).tolist() == [12] * 3


@pytest.mark.parametrize("suffix", ["afb", "aft"])
def test_a_replacement_applies_to_a_saved_program_and_may_decline(tmp_path, suffix):
    path = tmp_path / f"model.{suffix}"
    with replaced(lambda x, by: x + by if by == 10 else NotImplemented):
        af.save(path, {"main": model().trace(af.Spec([None], "float64"))})
        assert af.load(path)["main"](X).tolist() == [13, 16, 19]
    assert af.load(path)["main"](X).tolist() == [12, 24, 36]


def test_a_replacement_may_be_a_python_kernel():
    negate = af.op(returns=lambda x: x, name="composites_negate")(lambda x: -x)
    with replaced(lambda x, by: negate(x)):
        assert model().trace(af.Spec([None], "float64"))(X).tolist() == [-2, -4, -6]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [(lambda x, by: x > 0, r"returns \(bool\[3\]\), but"), (lambda x, by: scale(x), "calls that op")],
)
def test_a_replacement_that_cannot_stand_in(replacement, message):
    with replaced(replacement), pytest.raises(af.Error, match=message):
        model()(X)


def test_everything_that_a_composite_uses_is_an_operand_or_a_setting():
    with pytest.raises(af.TraceError, match="'by' is a setting"):
        af.function(lambda x: scale(x, by=x))(X)
    with pytest.raises(af.TraceError, match="isn't an argument"):
        af.function(lambda x, y: af.composite("test.add")(lambda x: x + y)(x))(X, X)
    with pytest.raises(af.TraceError, match="takes the name of an op"):
        af.composite(np.sin)
