"""Runs a function's ops as native code alone, between guard pages, and compares with the NumPy kernels."""

import ctypes
import mmap
from contextlib import contextmanager
from unittest import mock

import numpy as np

import asyncflow as af
from asyncflow.backends.cpu.clusters import LoopCluster, fuse
from asyncflow.backends.cpu.machine import memory
from asyncflow.backends.cpu.machine.assembler import Assembler, Instruction
from asyncflow.backends.cpu.processor import host_processor, processor_for
from asyncflow.ir import Op
from asyncflow.loops.lowering import arrays as arrays_of
from asyncflow.ops.registry import definition_of
from asyncflow.passes.lower import lower
from tests.backends.cpu.rounding import assert_within_rounding
from tests.backends.op_cases import moved

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def runnable_processors():
    """The host, and every other vector width and tile shape that it can execute."""
    host = host_processor()
    # LLVM splits these vectors into the host's own, so the indexing for wide tiles runs anywhere.
    targets = {
        "host": host,
        "neon-tiles": host._replace(vector_bytes=16, tile_rows=6, tile_vectors=4),
    }
    if host.is_x86:
        targets["sse2"] = processor_for(host.triple, "x86-64", "")
    if host.has("avx512f"):
        targets["avx2"] = processor_for(host.triple, "haswell", "+avx2,+fma")
    else:
        targets["avx512-tiles"] = host._replace(vector_bytes=64, tile_rows=8, tile_vectors=2)
    return targets


def integer_processors():
    """Also each other set of instructions for narrow integers that the host can execute."""
    host, targets = host_processor(), runnable_processors()
    if host.has("avx512vnni"):
        targets["avx512-without-vnni"] = processor_for(
            host.triple, "skylake-avx512", "+avx2,+avx512f,+avx512bw"
        )
    if host.has("avx512f") and host.has("avxvnni"):
        targets["avx2-vnni"] = processor_for(host.triple, "alderlake", "+avx2,+fma,+avxvnni")
    return targets


def protect(address, size, access):
    assert _libc.mprotect(address, size, access) == 0


def guarded(array, at_end=True):
    """A copy that ends, or starts, right at a page that may not be touched."""
    array, page = np.asarray(array), mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for fence in (0, inner + page):
        protect(pages.ctypes.data + fence, page, 0)
    start = page + (inner - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, pages, start)
    copy[...] = array
    return copy


@contextmanager
def _outputs_as_inputs():
    """Programs compiled here write into arrays that the caller appends to the inputs."""

    def output(assembler, dtype, shape):
        address, sizes = assembler.input(dtype, len(shape))
        for size, wanted in zip(sizes, shape):
            assembler.require(Instruction.REQUIRE_EQUAL, size, wanted)
        return address

    with mock.patch.object(Assembler, "output", output):
        yield


def _guarded_arena(size):
    return guarded(np.full(size, 0xFF, np.uint8))


def check_fenced(cluster, inputs, expected):
    """Runs a cluster, which must be used for nothing else, with its arrays against guard pages."""
    for at_end in (True, False):
        outputs = [guarded(np.zeros_like(array), at_end) for array in expected]
        with (
            _outputs_as_inputs(),
            mock.patch.multiple(memory, borrow_arena=_guarded_arena, return_arena=lambda arena: None),
        ):
            given = [*(guarded(array, at_end) for array in inputs), *outputs]
            assert cluster.run(given, lambda: None) is not None
        assert [output.tobytes() for output in outputs] == [array.tobytes() for array in expected]


class Native:
    """A function traced for these specs. Only ops named in `on_numpy`, and free views, may stay on NumPy."""

    FREE = frozenset(
        ["reshape", "transpose", "slice", "squeeze", "expand_dims", "broadcast_to", "dim", "shape", "join"]
    )

    def __init__(self, function, *specs, threads=2, on_numpy=()):
        # As it would be saved, so that the arrays that it closes over are constants.
        self.reference = moved(af.function(function).trace(*specs), "cpu", jit=False)
        self.graph = lower(self.reference._compiled[0].trace.graph)
        self.threads = threads
        self.steps = self._fused()
        self.clusters = [step for step in self.steps if not isinstance(step, Op)]
        left = {step.name for step in self.steps if isinstance(step, Op) and step.results[0].sizes is None}
        assert self.clusters and left <= self.FREE | set(on_numpy), left
        self._fenced_steps = None

    def _fused(self):
        ops = [op for op in self.graph.ops if op.name != "constant"]
        with mock.patch("asyncflow.backends.cpu.clusters._AS_GOOD_ALONE", ()):
            return fuse(ops, set(self.graph.results), self.threads)

    @property
    def kernels(self):
        return [line for cluster in self.clusters for line in cluster.describe()]

    def __call__(self, *arrays, poll=lambda: None):
        """The results, or None if a cluster declined."""
        values = self._values(arrays, poll)
        return values and [values.get(result, result.constant) for result in arrays_of(self.graph.results)]

    def _values(self, arrays, poll):
        values = dict(zip(self.graph.parameters, arrays))
        for step in self.steps:
            inputs = [values.get(value, value.constant) for value in step.inputs]
            if isinstance(step, Op):
                values[step.result] = definition_of(step).compute(
                    inputs[: len(step.operands)], step.attributes
                )
            elif (results := step.run(inputs, poll)) is None:
                return None
            else:
                values.update(zip(step.outputs, results))
        return values

    def check(self, *arrays, tolerance=1e-5, least_scale=0):
        """Compares with NumPy. Returns the results."""
        expected = self.reference(*arrays)
        expected = list(expected) if isinstance(expected, tuple | list) else [expected]
        results = self(*arrays)
        assert results is not None, self.kernels
        graph = self.reference._compiled[0].trace.graph
        assert_within_rounding(results, expected, graph, [*map(np.asarray, arrays)], tolerance, least_scale)
        return results

    def check_between_guards(self, *arrays, **closeness):
        """Also runs with every input, output and arena against a guard page, and demands the same bits."""
        results = self.check(*arrays, **closeness)
        values = self._values(arrays, lambda: None)
        if self._fenced_steps is None:
            self._fenced_steps = [step for step in self._fused() if not isinstance(step, Op | LoopCluster)]
        for cluster in self._fenced_steps:
            inputs, outputs = (
                [values[v] for v in arrays_of(own)] for own in (cluster.inputs, cluster.outputs)
            )
            check_fenced(cluster, inputs, outputs)
        return results


def spec(*shape, dtype="float32"):
    return af.Spec(shape, dtype)


def spec_of(array):
    return af.Spec(array.shape, array.dtype)


def random(*shape, dtype="float32", seed=0):
    generator = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind == "f":
        return np.asarray(generator.standard_normal(shape), dtype)
    return np.asarray(generator.integers(-100, 100, shape)).astype(dtype)


def check(function, *arrays, tolerance=1e-5, on_numpy=()):
    """Checks a function with its sizes fixed, and with them all left to run time."""
    Native(function, *map(spec_of, arrays), on_numpy=on_numpy).check_between_guards(
        *arrays, tolerance=tolerance
    )
    free = [af.Spec([size if size == 1 else f"n{size}" for size in a.shape], a.dtype) for a in arrays]
    Native(function, *free, on_numpy=on_numpy).check_between_guards(*arrays, tolerance=tolerance)
