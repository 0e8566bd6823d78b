"""Functions and rows for the batch runner's tests. The command can load this file too."""

import os
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import trio

import asyncflow as af

WEIGHTS = np.array([1, 10, 100], "float32")


def traced(python, **specs):
    """Each spec is a dtype, for one value a row, or a shape and a dtype."""
    specs = {name: (["n"], spec) if isinstance(spec, str) else spec for name, spec in specs.items()}
    return af.function(python, jit=False).trace(**{name: af.Spec(*spec) for name, spec in specs.items()})


def with_lookup(kernel, **options):
    """`{"found": kernel(user)}`."""
    lookup = af.op(kernel, returns=lambda user: af.Spec(user.shape, "int64"), **{"per_row": True, **options})
    return traced(lambda user: {"found": lookup(user)}, user="int64")


def people(count, start=0):
    user = np.arange(start, start + count)
    return pa.table(
        {"id": [f"{each:05}" for each in user], "user": user, "a": user / 4, "b": user % 7, "c": user % 2}
    )


def scores(users):
    return [user / 4 + 10 * (user % 7) + 100 * (user % 2) for user in users]


def _weigh(x):
    return {"score": x @ WEIGHTS}


weigh = traced(_weigh, x=(["n", 3], "float32"))
double = traced(lambda user: user * 2, user="int64")


@af.op(returns=lambda user: af.Spec(user.shape, "int64"), per_row=True, name="batch_test_slow")
async def slow(user):
    """Notes each batch in `calls`. A file `SIGKILL-120` sends that signal, once, when user 120 comes."""
    folder = Path(os.environ["BATCH_TEST_FOLDER"])
    with open(folder / "calls", "a") as calls:
        print(os.getpid(), user[0], len(user), file=calls)
    await trio.sleep(0.01)
    for order in folder.glob("SIG*"):
        name, _, victim = order.name.partition("-")
        if int(victim) in user:
            order.unlink()
            os.kill(os.getpid(), getattr(signal, name))
            await trio.sleep_forever()
    if (user % 1000 == 999).any():
        raise KeyError("no such user")
    return user * 3


def _interruptible(user):
    found = slow(user)
    # Depends on the other rows of the batch, so a batch that moved would show.
    return {"found": found, "rank": found - found.min()}


interruptible = traced(_interruptible, user="int64")
