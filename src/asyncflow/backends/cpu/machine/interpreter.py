"""A small register machine, as generated code, that runs a whole cluster in one call from Python.

Its programs check the arguments, work out every size, allocate the results and launch the kernels. So
only kernels are ever compiled, and nothing is kept for each shape.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from asyncflow.backends.cpu.llvm import compiler
from asyncflow.backends.cpu.llvm.emit import ENTRY, Function, Module
from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.machine import pool
from asyncflow.backends.cpu.machine.assembler import MAX_ARGUMENTS, Header, Instruction
from asyncflow.backends.cpu.machine.cpython import DATA, DTYPE, FLAGS, RANK, SIZES, TYPE, addresses_of, field
from asyncflow.backends.cpu.processor import host_processor
from asyncflow.backends.cpu.rows.arithmetic import floor_divide
from asyncflow.ir import INT64, Array
from asyncflow.ir.dtypes import INT32, UINT8
from asyncflow.ir.types import MAX_RANK

# An arena this small lies on the stack.
STACK_BYTES = 16384
# Work is counted in simple steps on one element, of which a core does about ten in a nanosecond.
# Below this, handing out tasks costs more than it saves, and so does releasing the GIL.
MIN_SHARED_WORK = 60_000
# A loop returns to Python this often, so that it can be cancelled.
SLICE_NANOSECONDS = 4_000_000

# From NumPy's C API and Python's.
_CONTIGUOUS_AND_ALIGNED = 0x101
_NEW_FROM_DESCR = 94
_METH_FASTCALL = 0x80

_PYTHON_FUNCTIONS = (
    "PyEval_RestoreThread", "PyEval_SaveThread", "PyLong_FromLongLong", "PySequence_GetItem", "PyTuple_New",
    "PyTuple_SetItem", "Py_DecRef", "Py_IncRef", *pool.PYTHON_FUNCTIONS,
)  # fmt: skip


class Machine(NamedTuple):
    """The recipe: `entry(program, (inputs, arena), 2)`, a CPython function."""

    def emit(self, module: Module) -> None:
        pool.emit_pool(module)
        _Interpreter(module.function(ENTRY, 3)).emit()


class _Interpreter:
    def __init__(self, f: Function) -> None:
        self.f = f
        program = field(f.parameters[0], DATA).pointer()
        self.inputs, self.given_arena = f.parameters[1].pointer()[0], f.parameters[1].pointer()[1]
        size, outputs, self.threads, self.cores = (program[at] for at in range(len(Header._fields)))
        self.registers = f.array(size)
        self.job = f.array((self.threads + 1) * pool.LINE)
        self.arguments = f.array(MAX_ARGUMENTS)
        start = program + len(Header._fields)
        f.call("memcpy", self.registers, start, size * 8, returns=INT64)
        self.counter = f.variable((start + size).address)
        self.results = f.call("PyTuple_New", outputs, returns=INT64)
        with f.when(self.results.equals(0)):
            f.give(0)
        self.thread_state = f.variable(0)  # Not zero while the GIL is released.
        self.work_done = f.variable(0)
        self.deadline = f.variable(0)
        self.answer = f.variable(0)

    def word(self) -> Val:
        word = self.counter.value.pointer()[0]
        self.counter.value += 8
        return word

    def operand(self) -> Val:
        return self.registers[self.word()]

    def emit(self) -> None:
        f = self.f
        with f.repeat() as self.leave_if:
            for instruction in map(Instruction, f.cases(self.word(), Instruction)):
                if instruction <= Instruction.MIN:
                    self.calculate(instruction)
                else:
                    getattr(self, instruction.name.lower())()
        with f.when(self.thread_state.value.differs(0)):
            pool.callers(f).fetch_add(-1)
            f.call("PyEval_RestoreThread", self.thread_state.value)
        with f.when(self.answer.value.differs(self.results)):
            f.call("Py_DecRef", self.results)
        for name in ("None", "False", "NotImplemented"):
            with f.when(self.answer.value.equals(f.address_of(name))):
                f.call("Py_IncRef", self.answer.value)
        f.give(self.answer.value)

    def answer_if(self, condition: Val, answer: Val | int) -> None:
        self.answer.value = answer
        self.leave_if(condition)

    def give_up_if(self, condition: Val) -> None:
        self.answer_if(condition, self.f.address_of("None"))

    def calculate(self, instruction: Instruction) -> None:
        place, a, b = self.word(), self.operand(), self.operand()
        if instruction is Instruction.FLOOR_DIVIDE:
            self.give_up_if(b.equals(0) | a.equals(-(2**63)))
            result = floor_divide(a, b)
        elif instruction in (Instruction.MAX, Instruction.MIN):
            result = a.at_least(b) if instruction is Instruction.MAX else a.at_most(b)
        else:
            result, overflowed = self.f.checked(instruction.name.lower(), a, b)
            self.give_up_if(overflowed)
        self.registers[place] = result

    def require_equal(self) -> None:
        self.give_up_if(self.operand().differs(self.operand()))

    def require_at_most(self) -> None:
        self.give_up_if(self.operand() > self.operand())

    def input(self) -> None:
        f = self.f
        place, index, dtype, rank = self.word(), self.word(), self.word(), self.word()
        array = f.call("PySequence_GetItem", self.inputs, index, returns=INT64)
        self.answer_if(array.equals(0), 0)
        f.call("Py_DecRef", array)  # The caller's list keeps it alive.
        self.answer_if(field(array, TYPE).differs(f.address_of("ndarray")), f.address_of("NotImplemented"))
        plain = (field(array, FLAGS) & _CONTIGUOUS_AND_ALIGNED).equals(_CONTIGUOUS_AND_ALIGNED)
        self.leave_if(~plain | field(array, DTYPE).differs(dtype))
        self.give_up_if(field(array, RANK).to(INT32).to(INT64).differs(rank))
        self.registers[place] = field(array, DATA)
        with f.loop(0, rank) as axis:
            self.registers[place + 1 + axis] = field(array, SIZES).pointer()[axis]

    def read(self) -> None:
        place, address, index, width = self.word(), self.operand(), self.word(), self.word()
        for itemsize in self.f.cases(width, (1, 4, 8)):
            self.registers[place] = address.pointer(np.dtype(f"i{itemsize}"))[index].to(INT64)

    def arena(self) -> None:
        f = self.f
        place, needed = self.word(), self.operand()
        self.registers[place] = f.array(STACK_BYTES, UINT8).address
        with f.when(needed > STACK_BYTES):
            with f.when(field(self.given_arena, SIZES).pointer()[0] < needed):
                request = f.call("PyLong_FromLongLong", needed, returns=INT64)
                self.answer_if(needed > 0, request)
            self.registers[place] = field(self.given_arena, DATA)

    def output(self) -> None:
        f = self.f
        place, index, dtype, rank = self.word(), self.word(), self.word(), self.word()
        sizes = f.array(MAX_RANK + 1)
        with f.loop(0, rank) as axis:
            sizes[axis] = self.operand()
        f.call("Py_IncRef", dtype)
        arguments = (f.address_of("ndarray"), dtype, rank.to(INT32), sizes, 0, 0, "i32 0", 0)
        array = f.call("PyArray_NewFromDescr", *arguments, returns=INT64)
        self.answer_if(array.equals(0), 0)
        f.call("PyTuple_SetItem", self.results, index, array, returns=INT32)
        self.registers[place] = field(array, DATA)

    def launch(self) -> None:
        f = self.f
        kernel, tasks, work = self.operand(), self.operand(), self.operand()
        scratch, scratch_bytes = self.operand(), self.operand()
        with f.loop(0, self.word()) as index:
            self.arguments[index] = self.operand() + self.word()
        with f.when(self.thread_state.value.equals(0)):
            self.work_done.value += work.at_most(MIN_SHARED_WORK) + 100
            with f.when(self.work_done.value >= MIN_SHARED_WORK):
                self.thread_state.value = f.call("PyEval_SaveThread", returns=INT64)
                pool.callers(f).fetch_add(1)
        shared = (work >= MIN_SHARED_WORK) & (tasks > 1) & (self.threads > 1)
        with f.when(shared):
            self.job[pool.KERNEL], self.job[pool.ARGUMENTS] = kernel, self.arguments.address
            self.job[pool.SCRATCH], self.job[pool.SCRATCH_BYTES] = scratch, scratch_bytes
            failed = f.call("share", self.job.address, tasks, self.threads, self.cores, returns=INT64)
            self.answer_if(failed.differs(0), f.address_of("False"))
        with f.when(~shared), f.loop(0, tasks) as task:
            failed = f.call(kernel, self.arguments.address, task, scratch, returns=INT64)
            self.answer_if(failed.differs(0), f.address_of("False"))

    def copy(self) -> None:
        self.f.call(
            "memcpy", self.operand().pointer(), self.operand().pointer(), self.operand(), returns=INT64
        )

    def repeat(self) -> None:
        f = self.f
        back, flag, count, limit = self.word(), self.operand(), self.operand().pointer(), self.operand()
        count[0] += 1
        time = pool.now(f)
        with f.when(self.deadline.value.equals(0)):
            self.deadline.value = time + SLICE_NANOSECONDS
        with f.when(flag.pointer(UINT8)[0].differs(0) & (count[0] < limit) & (time < self.deadline.value)):
            self.counter.value -= back * 8

    def stop(self) -> None:
        self.answer_if(self.results.differs(0), self.results)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    # Not `pythonapi`'s own attribute, whose declared types every library in the process shares.
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


@cache
def _method() -> _MethodDef:
    get_pointer = _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    numpy_api = get_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    state = (ctypes.c_int64 * (pool.STATE_WORDS + pool.LINE))()
    line_bytes = pool.LINE * 8
    imports = {
        **addresses_of(_PYTHON_FUNCTIONS),
        "PyArray_NewFromDescr": ctypes.c_int64.from_address(numpy_api + 8 * _NEW_FROM_DESCR).value,
        "ndarray": id(np.ndarray),
        "None": id(None),
        "False": id(False),
        "NotImplemented": id(NotImplemented),
        "pool_state": -(-ctypes.addressof(state) // line_bytes) * line_bytes,
    }
    code = compiler.load(Machine(), host_processor(), imports)
    method = _MethodDef(b"run_cluster", code.address, _METH_FASTCALL, None)
    # Workers may still be using these while the interpreter shuts down, so they are never freed.
    _python_function("Py_IncRef", None, ctypes.py_object)((code, state, method))
    # A child has no workers, and starts its own when it needs them.
    os.register_at_fork(after_in_child=lambda: ctypes.memset(state, 0, ctypes.sizeof(state)))
    return method


def as_function(program: Array) -> Callable[[Any, Array], Any]:
    """The program as `function(inputs, arena)`, where the arena is a vector of bytes. That returns:

    - a tuple of the outputs;
    - None, if a requirement on sizes isn't met;
    - False, if a kernel met a bad index or a failed check;
    - NotImplemented, if an input isn't a plain, contiguous array of the very dtype;
    - the number of bytes that the arena needs, if it has fewer.
    """
    types = (ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    with compiler.lock:
        method = _method()
    function: Callable[[Any, Array], Any] = _python_function("PyCFunction_NewEx", *types)(
        ctypes.addressof(method), program, None
    )
    return function
