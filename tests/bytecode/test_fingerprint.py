import subprocess
import sys

import numpy as np
import pytest

import asyncflow as af
from asyncflow import bytecode
from asyncflow.ir import Graph, Resource, tensor
from tests.bytecode.programs import EVERYTHING, HOME, everything, holding, through_bytes, through_text


def edited(old, new):
    assert old in EVERYTHING
    return bytecode.fingerprint(bytecode.from_text(EVERYTHING.replace(old, new)))


ORIGINAL = bytecode.fingerprint(everything())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1e-3", "2e-3"),
        ("add(%x, %x)", "subtract(%x, %x)"),
        ("multiply(%p, %scale)", "multiply(%scale, %p)"),
        ('combine = "add"', 'combine = "set"'),
        ("resource = $calls#2", "resource = $calls"),
        ("$calls#2 = variable(int64[] = int64[](7))", "$calls#2 = variable(int64[] = int64[](8))"),
        ('"cat"', '"cow"'),
        ("float32[](2)", "float32[](3)"),
        ("-0.0", "0.0"),
        ('"y": _', '"z": _'),
        ("scale: weak", "scale"),
        ('"look up"', "lookup"),
        ('on "stream:0"', ""),
        ("initialiser @reset", ""),
    ],
)
def test_it_changes_with_what_the_program_does(old, new):
    assert edited(old, new) != ORIGINAL


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('loc("model.py", 12)', ""),
        ("@double", "@twice"),
        ('$"the words"', "$words"),
        ('resource = $calls, combine = "add"', 'combine = "add", resource = $calls'),
    ],
)
def test_it_ignores_labels_and_locations(old, new):
    assert edited(old, new) == ORIGINAL


def test_it_ignores_which_arrays_and_functions_are_shared():
    array = np.arange(3)
    variable = Resource("variable", (tensor([3], array.dtype),), (array,))
    f, g = (Graph("f", (), (), (), {"uses": variable}) for _ in range(2))
    shared, separate = holding((array, array, f, f)), holding((array, array.copy(), f, g))
    assert bytecode.fingerprint(shared) == bytecode.fingerprint(separate)


@pytest.mark.parametrize("reloaded", [through_bytes, through_text])
def test_a_traced_function_keeps_it_through_a_file(reloaded):
    inner = af.function(lambda a, b: a + b)
    outer = af.function(lambda x: inner(x[1:], x[:-1])).trace(af.Spec([None, "m"], "float32"))
    program = af.frontend.module.program_of({"main": outer})
    assert bytecode.fingerprint(reloaded(program)) == bytecode.fingerprint(program)


def test_it_is_the_same_in_another_process():
    script = "import sys; from asyncflow.bytecode import *; print(fingerprint(read(sys.argv[1])))"
    output = subprocess.check_output(
        [sys.executable, "-c", script, HOME / "v1" / "everything.aft"], text=True
    )
    assert output.strip() == ORIGINAL
