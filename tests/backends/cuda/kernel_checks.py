"""Two checks of generated CUDA that need no GPU: NVRTC compiles it for sm_90, and g++ runs it on the host."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from asyncflow.backends.cuda import libraries
from asyncflow.backends.cuda.source import KERNEL_NAME, KernelSource
from asyncflow.backends.plans import Gemm
from asyncflow.ir import BOOL
from asyncflow.loops.views import Buffer

SHIM = Path(__file__).with_name("cuda_on_host.h")
# Undefined behaviour stops the run, since a GPU's compiler may do anything with it.
SANITISERS = "signed-integer-overflow,shift,integer-divide-by-zero,float-cast-overflow"

_compiled = set()


def launches_of(plan, measure):
    """What a GPU would launch for a plan, with `Gemm` for each product."""
    launches = (
        Gemm if isinstance(group.leader, Gemm) else KernelSource(group, Buffer(BOOL, 1)).launch(measure)
        for group in plan.groups
    )
    return [launch for launch in launches if launch is Gemm or not launch.is_empty]


def _together(sources):
    """One compilation for many kernels is several times quicker."""
    return "".join(
        f"namespace k{at} {{\n{source.replace(f' {KERNEL_NAME}(', f' kernel{at}(')}}}\n"
        for at, source in enumerate(sources)
    )


def compile_for_hopper(sources):
    new = [source for source in dict.fromkeys(sources) if source not in _compiled]
    if new:
        code = libraries.cubin(_together(new), "sm_90")
        assert code.startswith(b"\x7fELF") and f"kernel{len(new) - 1}".encode() in code
        _compiled.update(new)


def parameter_types(source):
    """The NumPy scalar type that each of a kernel's arguments must have."""
    index = {"int": np.int32, "long long": np.int64}[re.match(r"typedef ([a-z ]+) I;", source)[1]]
    return [np.uint64 if "*" in parameter else index for parameter in _parameters(source)]


def _parameters(source):
    return re.search(rf" {KERNEL_NAME}\((.*)\) {{", source)[1].split(", ")


def on_host(sources):
    """For each source, a function of (grid, block, arguments)."""
    text = f'#include "{SHIM}"\n{_together(sources)}'
    for at, source in enumerate(sources):
        types = [each.rsplit(" ", 1)[0].replace("__restrict__", "") for each in _parameters(source)]
        call = f"kernel{at}({', '.join(f'*({type}*)a[{n}]' for n, type in enumerate(types))})"
        has_barriers = int("= across_row(" in source)
        text += f"""namespace k{at} {{
            extern "C" int run{at}(unsigned blocks, unsigned x, unsigned y, void** a) {{
                return run([](void** a) {{ {call}; }}, {has_barriers}, blocks, x, y, a);
            }}
        }}\n"""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++17", "-ffp-contract=off", f"-fsanitize={SANITISERS}", "-fno-sanitize-recover=all"]
        command = ["g++", *flags, "-shared", "-fPIC", "-x", "c++", "-", "-o", f"{folder}/kernels.so"]
        subprocess.run(command, input=text, text=True, check=True)
        library = ctypes.PyDLL(f"{folder}/kernels.so")
    return [_runner(library[f"run{at}"]) for at in range(len(sources))]


def _runner(function):
    def run(grid, block, arguments):
        values = [np.array(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        assert function(*grid, *block, pointers) == 0, "the threads of a block reach different barriers"

    return run
