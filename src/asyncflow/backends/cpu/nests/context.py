"""What a running nest has beside its registers: blocks of memory, and a way to call Python.

A block counts its references, so that an update can see whether it may be made in place. All blocks are in
one ring, so that they can be freed wherever the nest gives up. The context's first words are the ring's head,
which also stands as the block of every input: its count never falls to one.
"""

from asyncflow.backends.cpu.llvm.emit import ENTRY, Function, Module
from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.machine import pool
from asyncflow.ir import INT64

# The words of a block's header, and then the rest of the context's. The inputs follow.
REFERENCES, END, NEXT, PREVIOUS, CALLBACK, THREAD, REQUEST, DEADLINE, INPUTS = range(9)
# The request that only lets Python cancel the call. Any other is the number of an op.
POLL = -1
RUN, FREE = range(2)
POLL_NANOSECONDS = 20_000_000
PYTHON_FUNCTIONS = ("PyEval_RestoreThread", "PyEval_SaveThread", "PyObject_CallNoArgs", "Py_DecRef")

_HEADER_BYTES, _ALIGNMENT = 32, 64


def data_of(block: Val) -> Val:
    return (block + (_HEADER_BYTES + _ALIGNMENT - 1)) & -_ALIGNMENT


def emit_routines(module: Module) -> None:
    """All but `nest(context)`, which returns 1 if it gives up. The entry also takes RUN or FREE."""
    _emit_allocate(module.function("allocate", 2))
    _emit_release(module.function("release", 1))
    _emit_python(module.function("python", 2))
    _emit_poll(module.function("poll_python", 1))
    f = module.function(ENTRY, 2)
    address = f.parameters[0]
    context = address.pointer()
    with f.when(f.parameters[1].equals(FREE)):
        with f.repeat() as leave_if:
            block = context[NEXT]
            leave_if(block.equals(address) | block.equals(0))
            context[NEXT] = block.pointer()[NEXT]
            f.call("free", block.pointer())
        f.give(0)
    context[REFERENCES], context[NEXT], context[PREVIOUS] = 2**62, address, address
    context[THREAD] = f.call("PyEval_SaveThread", returns=INT64)
    failed = f.call("nest", address, returns=INT64)
    f.call("PyEval_RestoreThread", context[THREAD])
    f.give(failed)


def _emit_allocate(f: Function) -> None:
    """A block with one reference, or 0."""
    address, size = f.parameters
    block = f.call("malloc", size + (_HEADER_BYTES + _ALIGNMENT), returns=INT64)
    with f.when(block.differs(0)):
        header, first = block.pointer(), address.pointer()[NEXT]
        header[REFERENCES], header[END] = 1, data_of(block) + size
        header[NEXT], header[PREVIOUS] = first, address
        first.pointer()[PREVIOUS] = address.pointer()[NEXT] = block
    f.give(block)


def _emit_release(f: Function) -> None:
    header = f.parameters[0].pointer()
    header[REFERENCES] -= 1
    with f.when(header[REFERENCES].equals(0)):
        header[NEXT].pointer()[PREVIOUS], header[PREVIOUS].pointer()[NEXT] = header[PREVIOUS], header[NEXT]
        f.call("free", header)


def _emit_python(f: Function) -> None:
    """Returns 1 if the callback raised, or left a request. An exception stays set, for the entry's caller."""
    context = f.parameters[0].pointer()
    context[REQUEST] = f.parameters[1]
    f.call("PyEval_RestoreThread", context[THREAD])
    result = f.call("PyObject_CallNoArgs", context[CALLBACK], returns=INT64)
    f.call("Py_DecRef", result)
    context[THREAD] = f.call("PyEval_SaveThread", returns=INT64)
    f.give((result.equals(0) | context[REQUEST].differs(POLL)).to(INT64))


def _emit_poll(f: Function) -> None:
    context, time = f.parameters[0].pointer(), pool.now(f)
    with f.when(context[DEADLINE].equals(0)):
        context[DEADLINE] = time + POLL_NANOSECONDS
    with f.when(time > context[DEADLINE]):
        context[DEADLINE] = 0
        f.give(f.call("python", f.parameters[0], POLL, returns=INT64))
