import sys

import pytest
from click.testing import CliRunner

from asyncflow.cli import main
from asyncflow.runtime.waiting.kernel_scope import PROCESS

MODEL = """\
import numpy as np
import trio
import asyncflow as af

WEIGHTS = np.arange(6, dtype="float32").reshape(3, 2)
calls = af.Variable(np.int64(0))


@af.op(returns=lambda user: af.Spec([user.shape[0]], "float32"), name="cli_test_bias")
async def bias(user):
    await trio.lowlevel.checkpoint()
    return user.astype("float32")


@af.function
def rank(user, x):
    af.check((user >= 0).all(), "a user's id is negative")
    calls.assign_add(np.int64(1))
    return {"score": (x @ WEIGHTS).sum(axis=1) + bias(user), "calls": calls.read()}


rank.trace(af.Spec(["n"], "int64"), af.Spec(["n", 3], "float32"))


def plain(x, scale=2):
    return x * scale, x.sum()


def broken(x):
    return x + undefined


@af.function(static=("axes", "mode"))
def options(x, *more, axes, mode):
    return (x + more[0]).sum(axis=axes) * (mode == "on")


options.trace(af.Spec([2, 2], "int64"), af.Spec([], "int64"), axes=(0, 1), mode="on")
echo = af.function(lambda text, half: {"file": text, "half": {"twice": half + half}})
echo.trace(af.Spec(None, "string"), af.Spec([1], "bfloat16"))
nested = af.function(lambda row: (row["a"] - row["b"][0], row["a"] - row["a"].mean()))
nested.trace({"a": af.Spec(["n"], "float32"), "b": [af.Spec([], "float32")]})
both = {"rank": rank, "echo": echo}
"""


@pytest.fixture
def asyncflow(tmp_path, monkeypatch):
    """Runs the command in a folder that holds `scoring.py`, and checks how it exits."""
    (tmp_path / "scoring.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, exits=0):
        result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
        assert result.exit_code == exits, result.output
        return result

    yield run
    # The command has a process to itself, and so imports the user's files once.
    if (modules := vars(PROCESS).pop("_modules", None)) is not None:
        modules.forget()
