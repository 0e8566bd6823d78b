"""Kernels for the daemons under test, which import this file with --ops."""

import os
import sys

import numpy as np
import trio

import asyncflow as af

# Each model imports this file afresh, so what two of them count together is kept outside it.
_naps = vars(sys).setdefault("serving_naps", {"started": 0, "cancelled": 0})


@af.op(returns=lambda seconds: seconds, name="serving_nap")
async def nap(seconds):
    _naps["started"] += 1
    try:
        await trio.sleep(float(seconds.max()))
    except trio.Cancelled:
        _naps["cancelled"] += 1
        raise
    return seconds


@af.op(returns=af.Spec([3], "int64"), name="serving_report", effects="report")
def report(ignored):
    return np.array([_naps["started"], _naps["cancelled"], os.getpid()])


def functions():
    return {
        "nap": af.function(lambda seconds: nap(seconds)).trace(af.Spec(["n"], "float32")),
        "report": af.function(lambda ignored: report(ignored)).trace(af.Spec([], "int64")),
    }


def naps(daemon):
    started, cancelled, _ = daemon.predict("report", 0)
    return np.array([started, cancelled])
