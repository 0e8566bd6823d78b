"""A test double for the parts of CuPy and cuBLAS that the CUDA device uses. There is no GPU behind it.

It follows CuPy 14's source, and is stricter. A stream does nothing until something waits for it. Memory is
rubbish before it is written, and again once its stream has passed the point where it was freed. Nothing may
use the default stream, or the wrong device. Generated kernels run only with `runs_kernels`, which takes g++.
CuPy's own kernels are computed by NumPy, so it can't show that the two agree.
"""

import ctypes
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import numpy as np

from tests.backends.cuda import kernel_checks

RUBBISH, GUARD_BYTES = 0xA5, 512
DEVICES = 2


# `blocks` has the size at each address, and `sources` the source of each piece of machine code.
machine = SimpleNamespace(
    lock=threading.RLock(),
    runs_kernels=False,
    free_bytes=2**30,
    calls=Counter(),
    blocks={},
    pools=defaultdict(list),
    sources={},
    loaded=[],
    opened=set(),
    streams={},
)


class Current(threading.local):
    def __init__(self):
        # The device whose context the thread has, if any.
        self.context, self.streams = None, []

    @property
    def device(self):
        """Any call of the runtime opens the thread's device, which is the first until another is set."""
        set_device(self.context or 0)
        return self.context

    @property
    def stream(self):
        assert self.streams, "the default stream would wait for all the others"
        assert self.streams[-1].device == self.device
        return self.streams[-1]


current = Current()


def set_device(index):
    current.context = index
    machine.opened.add(index)


def synchronise_device():
    machine.calls["synchronise"] += 1
    for stream in [*machine.streams.values()]:
        if stream.device == current.device:
            stream.run()


class Device:
    compute_capability = "90"

    def __init__(self, index):
        self.index = index


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.device, self.is_timed, self.stream, self.time = (
            current.device,
            not disable_timing,
            None,
            None,
        )

    @property
    def done(self):
        return current.device is not None and self.time is not None

    def synchronize(self):
        self.stream.run(until=lambda: self.done)


class Stream:
    def __init__(self, *, non_blocking):
        self.device, self.ptr = current.device, 2**40 + len(machine.streams)
        self.jobs, self.captured = deque(), None
        machine.streams[self.ptr] = self

    def __enter__(self):
        assert self.device == current.device
        current.streams.append(self)

    def __exit__(self, *error):
        current.streams.pop()

    def enqueue(self, job):
        assert self.device == current.device
        (self.jobs if self.captured is None else self.captured).append(job)

    def run(self, until=lambda: False):
        with machine.lock:
            while self.jobs and not until():
                self.jobs.popleft()()

    def record(self, event=None):
        event = event or Event()
        assert self.captured is None and event.device == self.device
        event.stream = self
        self.enqueue(lambda: setattr(event, "time", time.perf_counter()))
        return event

    def wait_event(self, event):
        assert self.captured is None
        self.enqueue(event.synchronize)

    def begin_capture(self):
        assert self.captured is None
        self.captured = []

    def end_capture(self):
        jobs, self.captured = self.captured, None

        def launch(stream):
            machine.calls["graph"] += 1
            stream.enqueue(lambda: [job() for job in jobs])

        return SimpleNamespace(launch=launch)


def get_elapsed_time(start, end):
    assert start.is_timed and end.is_timed
    return (end.time - start.time) * 1000


class Allocation:
    def __init__(self, size):
        self.size, self.stream = 0, None
        stream = current.stream
        assert stream.captured is None, "a graph would keep the address"
        with machine.lock:
            if size > machine.free_bytes:
                raise MemoryError(f"Out of memory allocating {size:,} bytes")
            machine.free_bytes -= size
            pool = machine.pools[stream, size]
            self.block = pool.pop() if pool else np.full(size + 2 * GUARD_BYTES, RUBBISH, np.uint8)
        self.size, self.stream, self.bytes = size, stream, self.block[GUARD_BYTES : GUARD_BYTES + size]
        machine.blocks[self.block.ctypes.data + GUARD_BYTES] = size

    def __del__(self, machine=machine):
        if self.stream is not None:
            block = self.block

            def spoil():
                guards = np.concatenate([block[:GUARD_BYTES], block[-GUARD_BYTES:]])
                assert (guards == RUBBISH).all(), "something wrote outside its buffer"
                block.fill(RUBBISH)

            machine.free_bytes += self.size
            self.stream.jobs.append(spoil)
            machine.pools[self.stream, self.size].append(block)


def alloc_pinned_memory(size):
    """Spoilt when it is released, whatever copies are still to come."""
    pool = machine.pools["pinned", size]
    block = pool.pop() if pool else np.empty(size, np.uint8)
    memory = (ctypes.c_char * size).from_buffer(block)
    weakref.finalize(memory, lambda: (block.fill(RUBBISH), pool.append(block)))
    return memory


class ndarray:
    """Has only what CuPy's has, of what a fallback kernel might use."""

    def __init__(self, values, allocation, base=None):
        self.values, self.allocation, self.base = values, allocation, base
        self.shape, self.dtype, self.flags = values.shape, values.dtype, values.flags
        self.ndim, self.nbytes = values.ndim, values.nbytes
        self.data = SimpleNamespace(ptr=values.ctypes.data if values.size else 0)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if method != "__call__" and ufunc not in (np.add, np.multiply):
            raise NotImplementedError(f"`cupy_{ufunc.__name__}.{method}` is not supported yet")
        return _computed(getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function, types, args, options):
        known = "argmax argmin broadcast_to concatenate expand_dims imag real squeeze where"
        return _computed(function, *args, **options) if function.__name__ in known.split() else NotImplemented

    def __getattr__(self, name):
        if name not in ("all", "any", "astype", "max", "min", "reshape", "transpose"):
            raise AttributeError(name)
        return lambda *args, **options: _computed(getattr(np.ndarray, name), self, *args, **options)

    def __getitem__(self, index):
        assert all(isinstance(each, slice) for each in index), "CuPy wraps an index that is out of range"
        return _computed(lambda x: x[index], self)

    def __matmul__(self, other):
        return _computed(np.matmul, self, other)

    def view(self):
        return ndarray(self.values, self.allocation, self)

    def copy(self):
        return _computed(np.array, self)

    def sort(self, axis):
        current.stream.run()
        self.values.sort(axis, stable=True)

    def argsort(self, axis):
        return _computed(np.argsort, self, axis, stable=True)

    def __dlpack_device__(self):
        return 2, self.allocation.stream.device

    def __dlpack__(self, **options):
        return self


def _computed(function, *args, **options):
    arrays = []

    def unwrapped(operand):
        if isinstance(operand, np.ndarray):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        if isinstance(operand, ndarray):
            arrays.append(operand)
            return operand.values
        return type(operand)(map(unwrapped, operand)) if isinstance(operand, tuple | list) else operand

    current.stream.run()
    with np.errstate(all="ignore"):
        values = np.asarray(function(*map(unwrapped, args), **options))
    for array in arrays:
        if np.may_share_memory(values, array.values):
            return ndarray(values, array.allocation, array)
    result = empty(values.shape, values.dtype)
    current.stream.run()
    result.values[...] = values
    return result


def empty(shape, dtype):
    allocation = Allocation(int(np.prod(shape, dtype=object)) * dtype.itemsize)
    return ndarray(allocation.bytes.view(dtype).reshape(shape), allocation)


def from_dlpack(array):
    shared = array.__dlpack__(stream=current.stream.ptr)
    return ndarray(shared.values, shared.allocation, shared)


def _on_device(address, size):
    return any(
        start <= address and address + size <= start + length for start, length in [*machine.blocks.items()]
    )


def memcpy_async(target, source, size, kind, stream):
    assert (
        kind == runtime.memcpyDefault and size > 0 and (_on_device(target, size) or _on_device(source, size))
    )
    machine.calls["copy"] += 1
    machine.streams[stream].enqueue(lambda: ctypes.memmove(target, source, size))


def memset_async(target, value, size, stream):
    assert _on_device(target, size)
    machine.streams[stream].enqueue(lambda: ctypes.memset(target, value, size))


class Module:
    def load(self, cubin):
        assert type(cubin) is bytes
        self.source, self.device, self.run = machine.sources[cubin], current.device, None
        machine.loaded.append(self)

    def get_function(self, name):
        assert f" {name}(" in self.source
        types = kernel_checks.parameter_types(self.source)

        def launch(grid, block, args, shared_mem=0, stream=None):
            assert type(grid) is type(block) is tuple and stream.device == self.device
            assert (
                0 < min(grid) <= max(grid) < 2**31 and 0 < np.prod(block) <= 1024 and np.prod(block) % 32 == 0
            )
            assert list(map(type, args)) == types
            machine.calls["kernel"] += 1
            if machine.runs_kernels:
                stream.enqueue(lambda: self._runnable()(grid, block, args))

        return launch

    def _runnable(self):
        if self.run is None:
            waiting, machine.loaded[:] = [*machine.loaded], []
            for module, run in zip(waiting, kernel_checks.on_host([module.source for module in waiting])):
                module.run = run
        return self.run


class Cublas:
    """The functions of the C library, with its checks of their arguments."""

    def __init__(self):
        self.handles = []

    def cublasCreate_v2(self, handle):
        self.handles.append(SimpleNamespace(workspace=None, mode=0))
        handle._obj.value = len(self.handles)
        return 0

    def cublasSetStream_v2(self, handle, stream):
        vars(self.handles[handle.value - 1]).update(stream=machine.streams[stream.value], workspace=None)
        return 0

    def cublasSetWorkspace_v2(self, handle, address, size):
        self.handles[handle.value - 1].workspace = address.value, size.value
        return 0 if _on_device(address.value, size.value) else 7

    def cublasSetMathMode(self, handle, mode):
        self.handles[handle.value - 1].mode = mode
        return 0

    def cublasSgemmStridedBatched(self, *arguments):
        return self._multiply(ctypes.c_float, *arguments)

    def cublasDgemmStridedBatched(self, *arguments):
        return self._multiply(ctypes.c_double, *arguments)

    def _multiply(self, number, handle, transpose_a, transpose_b, m, n, k, alpha, *rest):
        (*a, a_stride), (*b, b_stride), beta, (*c, c_stride), count = (
            rest[:3],
            rest[3:6],
            rest[6],
            rest[7:10],
            rest[10],
        )
        assert all(type(size) is int and 0 <= size < 2**31 for size in (m, n, k, a[1], b[1], c[1], count))
        assert {type(a_stride), type(b_stride), type(c_stride)} == {ctypes.c_longlong}
        assert (type(alpha._obj), alpha._obj.value, type(beta._obj), beta._obj.value) == (
            number,
            1,
            number,
            0,
        )
        dtype, own = np.dtype(number), self.handles[handle.value - 1]
        assert own.workspace is not None

        def stack(address, leading, stride, rows, columns, is_transposed):
            """Column-major, as BLAS has it."""
            rows, columns = (columns, rows) if is_transposed else (rows, columns)
            size = ((count - 1) * stride.value + (columns - 1) * leading + rows) * dtype.itemsize
            assert leading >= rows and _on_device(address.value, size)
            steps = np.array([stride.value, 1, leading]) * dtype.itemsize
            memory = (ctypes.c_char * size).from_address(address.value)
            matrices = np.ndarray((count, rows, columns), dtype, memory, strides=steps)
            return matrices.mT if is_transposed else matrices

        left, right = stack(*a, a_stride, m, k, transpose_a), stack(*b, b_stride, k, n, transpose_b)
        result = stack(*c, c_stride, m, n, False)

        def job():
            with np.errstate(all="ignore"):
                result[...] = left @ right

        machine.calls["product"] += 1
        own.stream.enqueue(job)
        return 0


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


def no_driver():
    """What `getDeviceCount` does on a machine without one."""
    raise CUDARuntimeError(35)


runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    deviceSynchronize=synchronise_device,
    driverGetVersion=lambda: 0,
    getDevice=lambda: current.context or 0,
    setDevice=set_device,
    getDeviceCount=lambda: DEVICES,
    memcpyAsync=memcpy_async,
    memcpyDefault=4,
    memsetAsync=memset_async,
)
cupy = SimpleNamespace(
    empty=empty,
    from_dlpack=from_dlpack,
    cuda=SimpleNamespace(
        Device=Device,
        Event=Event,
        Module=Module,
        Stream=Stream,
        alloc_pinned_memory=alloc_pinned_memory,
        driver=SimpleNamespace(ctxGetCurrent=lambda: 0 if current.context is None else 1 + current.context),
        get_current_stream=lambda: current.streams[-1] if current.streams else Stream(non_blocking=False),
        get_elapsed_time=get_elapsed_time,
        runtime=runtime,
    ),
)
cublas = Cublas()
