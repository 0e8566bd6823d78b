"""Numbers and arrays from outside: folded into the graph, or passed to it on each call."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.reads import Input, Read
from asyncflow.frontend.rebinding.session import Session
from asyncflow.frontend.trace.aliasing import CLOSED_OVER, known
from asyncflow.frontend.trace.tracer import Layout, Tracer, is_weak
from asyncflow.ir import Array, TensorType
from asyncflow.ir.dtypes import DTYPES

_NUMERIC = {dtype for dtype in DTYPES.values() if not dtype.hasobject}
# Not bools, which Python mostly tests, and which need only two traces.
_NUMBERS = {int, float, complex} | {dtype.type for dtype in _NUMERIC if dtype.kind != "b"}


def number(read: Read, session: Session) -> Tracer | None:
    """A traced value for a number that keeps changing, and None for anything else."""
    value = read.value
    if type(value) not in _NUMBERS or (type(value) is int and not -(2**63) <= value < 2**63):
        return None
    if not session.reads.is_input(read.path):
        return None
    if id(read) not in session.stand_ins:
        tracer = session.tracing.parameter(TensorType((), np.asarray(value).dtype), is_weak(value))
        session.reads.inputs.append(Input(tracer.value, read.path, read))
        session.stand_ins[id(read)], session.originals[id(tracer)] = (read, tracer), (tracer, value)
    return session.stand_ins[id(read)][1]  # type: ignore[no-any-return]


def array(x: Array, session: Session) -> Any:
    noted = session.reads
    if id(x) in session.made:
        return _read_only(x)
    noted.replaceable.add(id(x))
    size = x.nbytes if noted.treatment.passes_large_arrays and reads.mutable(x) else 0
    if x.dtype not in _NUMERIC or not noted.is_input(noted.path_of(x), size):
        return _folded(x, session)
    noted.note_whole(reads.array_type, x)
    transposed = x.flags.f_contiguous and not x.flags.c_contiguous
    tracer = session.tracing.parameter(TensorType((x.T if transposed else x).shape, x.dtype))
    noted.inputs.append(Input(tracer.value, noted.path_of(x), x, transposed))
    if transposed:
        with session.tracing.active():
            tracer = ops.transpose(tracer, axes=tuple(range(x.ndim))[::-1])
    tracer.refusal, tracer.is_array, tracer.fold = CLOSED_OVER, True, lambda: _folded(x, session)
    tracer.layout = Layout.UNKNOWN if x.ndim > 1 else Layout.STRIDED
    return tracer


def _folded(x: Array, session: Session) -> Any:
    compared = session.reads.note_array(x)
    if type(compared) is bytes and x.dtype in _NUMERIC and x.flags.c_contiguous and x.size:
        # The graph then shares the copy that calls compare with.
        x = np.frombuffer(compared, x.dtype).reshape(x.shape)
    return _read_only(x)


def _read_only(x: Array) -> Any:
    view = x.view(np.ndarray)
    view.flags.writeable = False
    return known(view, CLOSED_OVER)
