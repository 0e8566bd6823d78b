"""Compiles CUDA C++ to a GPU's machine code, with no GPU needed.

CuPy could, but it always flushes subnormal floats to zero, and NumPy doesn't.
"""

import hashlib
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from typing import Any

from asyncflow.backends import code_cache as cache
from asyncflow.backends.cuda.libraries import library
from asyncflow.errors import Error

# NumPy rounds a product before it adds it. Fused kernels wait for memory, not for arithmetic.
OPTIONS = ("--std=c++17", "--fmad=false")


def cubin(source: str, architecture: str) -> bytes:
    """The code for an architecture such as `sm_90`, from the compile cache if it is there."""
    nvrtc, major, minor = library("nvrtc"), c_int(), c_int()
    nvrtc.nvrtcVersion(byref(major), byref(minor))
    options = [*OPTIONS, f"--gpu-architecture={architecture}"]
    key = hashlib.sha256(repr((source, options, major.value, minor.value)).encode()).hexdigest()
    code = cache.read(key)
    if code is None:
        code = _compile(nvrtc, source, options)
        cache.write(key, code)
    return code


def _compile(nvrtc: Any, source: str, options: list[str]) -> bytes:
    program = c_void_p()
    _check(nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"fused.cu", 0, None, None))
    try:
        words = (c_char_p * len(options))(*(option.encode() for option in options))
        if nvrtc.nvrtcCompileProgram(program, len(options), words):
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise Error(f"NVRTC refused a kernel (jit=False avoids it): {log[:-1].decode(errors='replace')}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _fetch(program: c_void_p, get_size: Any, get: Any) -> bytes:
    size = c_size_t()
    _check(get_size(program, byref(size)))
    data = create_string_buffer(size.value)
    _check(get(program, data))
    return data.raw


def _check(status: int) -> None:
    if status:
        raise Error(f"NVRTC failed with status {status}")
