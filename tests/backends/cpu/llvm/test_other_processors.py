"""Every kind of kernel compiles for processors that the tests can't run on."""

from unittest import mock

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.backends.cpu.llvm import compiler
from asyncflow.backends.cpu.llvm.generation import Job
from asyncflow.backends.cpu.machine.interpreter import Machine
from asyncflow.backends.cpu.processor import compiling_for, processor_for
from asyncflow.ops.arrays.searching import top_indices
from asyncflow.passes.rounding import rounded_weights
from tests.backends.cpu.native import Native, random, spec
from tests.backends.cpu.products.test_narrow import layer, rounded_product
from tests.backends.cpu.routines.test_trees import ensemble, forest
from tests.backends.cpu.rows.test_elementwise import applicable
from tests.backends.cpu.windows.test_convolution import convolve

X86, AVX512 = (
    "x86_64-unknown-linux-gnu",
    "+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512vnni,+avx512bf16",
)
# With the ELF or Mach-O number of each one's machine, and where that lies in an object file.
PROCESSORS = {
    "avx512": (processor_for(X86, "znver4", AVX512), 18, 62),
    "aarch64 linux": (processor_for("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+dotprod"), 18, 183),
    "aarch64 macos": (processor_for("arm64-apple-darwin", "apple-m1", ""), 4, 12),
}
UFUNCS = list(applicable("float32"))
predict = ensemble(forest(9, leaf_width=3, width=4))


def everything(x, image, indices, small):
    scores = np.exp(x @ x.T - (x @ random(24, 40)).max(1, keepdims=True))
    depthwise = convolve(image, random(3, 3, 1, 24), {"groups": 24, "padding": ((1, 1), (1, 1))})
    return (
        (scores / scores.sum(1, keepdims=True)) @ x,
        convolve(depthwise, random(3, 3, 24, 32), {"padding": ((1, 1), (1, 1))}),
        np.stack([np.take(x, indices, 1), np.take(x.T, indices, 0).T], -1).astype(np.int32).argmax(1),
        small.astype(np.int32) @ random(24, 9, dtype="int32"),
        np.tanh(x).T,
        np.tanh(x[1:] @ x.T) @ x,
        layer(rounded_weights(random(24, 40), 8), rounds=True)(rounded_product(x[2:] @ x.T, x)),
        predict(x),
        np.cumsum(x, 0),
        ops.scatter(x, x[0], indices, combine="add"),
        top_indices(x, 3, axis=1, largest=True),
        np.pad(x.reshape(-1, 3).T, ((1, 1), (0, 0))),
        [ufunc(*[x] * ufunc.nin) for ufunc in UFUNCS],
        af.while_loop(lambda n: n % 7 != 0, lambda n: (n // 3,), (indices[0],)),
    )


@pytest.mark.parametrize("name", PROCESSORS)
def test_every_kind_of_kernel_compiles(name):
    target, place, machine = PROCESSORS[name]
    specs = spec("n", 24), spec(1, 16, 16, 24), spec("k", dtype="int64"), spec("n", 24, dtype="int8")
    native, recipes, load = (
        Native(everything, *specs, on_numpy=["remainder"]),
        {Machine(): None},
        compiler.load,
    )

    def record(recipe, chosen, imports=None):
        if chosen != target:
            return load(recipe, chosen, imports)
        recipes[recipe] = None
        return compiler.Code(0)

    with compiling_for(target), mock.patch.object(compiler, "load", record):
        assert not any("fallback" in line for line in native.kernels)
    compiler._initialise()
    kinds = {
        "Machine",
        "Tiles",
        "FewRows",
        "NarrowTiles",
        "RecordKernel",
        "RowKernel",
        "TransposeKernel",
        "PipelineKernel",
        "ProductKernel",
        "ScalarLoopKernel",
        "WinogradKernel",
        "TreeKernel",
        "ScanKernel",
        "ScatterKernel",
        "TopKernel",
        "WeaveKernel",
        "DepthwiseKernel",
    }
    assert {type(recipe).__name__ for recipe in recipes} == kinds
    for recipe in recipes:
        (job := Job(compiler.source_of(recipe, target), target)).run()
        assert job.result()[place] == machine
