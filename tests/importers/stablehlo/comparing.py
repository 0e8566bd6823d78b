"""Runs a function in JAX and, exported, in asyncflow."""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.extend
import numpy as np
from jax import export

import asyncflow as af
from asyncflow.frontend.module import program_of
from asyncflow.ir.dtypes import DTYPES, is_float
from asyncflow.passes.rows import prove_rows

# The symbolic sizes, in each call. `b` is the batch.
SIZES = [{"b": 3, "t": 7, "w": 6}, {"b": 1, "t": 4, "w": 9}]
_NAMES = {"f": "float", "i": "int", "u": "uint", "c": "complex", "bf": "bfloat"}
_SPECIAL = [0.0, -0.0, np.nan, np.inf, -np.inf, 1.0, -1.0, 0.5, -2.5, 1.5, 3e9, -3e9]


@dataclass
class Case:
    """Each input is as "f32[b,4]", and then perhaps "low:high", or "special" for NaN, ties and extremes."""

    function: Callable
    inputs: tuple[str, ...]
    # Whether the rows must be proved independent.
    rows: bool = False
    symbolic: bool = True
    tolerance: float = 2e-5

    def arguments(self, sizes):
        random = np.random.default_rng(zlib.crc32(repr((self.inputs, sizes)).encode()))
        return [_sample(random, sizes, *_parts(text)) for text in self.inputs]

    def specs(self):
        scope = export.SymbolicScope(
            [f"{name} >= 4" for name in "tw" if re.search(rf"\b{name}\b", str(self.inputs))]
        )
        return [
            jax.ShapeDtypeStruct(export.symbolic_shape(shape, scope=scope), dtype)
            for dtype, shape, _ in map(_parts, self.inputs)
        ]

    @property
    def is_wide(self):
        return any(re.match(r"[fiu]64|c128", text) for text in self.inputs)


def _parts(text):
    kind, bits, shape, values = re.fullmatch(r"([a-z]+)(\d*)\[(.*)\] ?(.*)", text).groups()
    return DTYPES[_NAMES.get(kind, kind) + bits], shape, values


def _sample(random, sizes, dtype, shape, values):
    shape = [eval(size, dict(sizes)) for size in shape.split(",") if size]
    if values == "special":
        if is_float(dtype):
            with np.errstate(over="ignore"):
                return np.resize(random.permutation(_SPECIAL * 3), shape).astype(dtype)
        limits = np.iinfo(dtype)
        return random.choice(
            np.array([0, 1, 2, 7, 33, limits.max, limits.min, -1 & limits.max, max(-1, limits.min)], dtype),
            shape,
        )
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    low, high = map(float, values.split(":")) if values else (0, 9) if dtype.kind == "u" else (-3, 3)
    if dtype.kind == "c":
        return (random.uniform(low, high, shape) + 1j * random.uniform(low, high, shape)).astype(dtype)
    return np.asarray(
        random.uniform(low, high, shape) if is_float(dtype) else random.integers(low, high, shape)
    ).astype(dtype)


def assert_same(got, wanted, tolerance):
    got, wanted = list(got.values()), [np.asarray(leaf) for leaf in jax.tree.leaves(wanted)]
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in wanted]
    for own, other in zip(got, wanted):
        if is_float(other.dtype) or other.dtype.kind == "c":
            wide = np.complex128 if other.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(own.astype(wide), other.astype(wide), tolerance, tolerance)
        else:
            np.testing.assert_array_equal(own, other)


def row_obstacle(function):
    return prove_rows(program_of({"main": function}).signatures["main"].traces[0]).obstacle


def check_fixed(case, folder, jit):
    """The text that `lower` prints, in which CHLO's ops are still whole."""
    with jax.enable_x64(case.is_wide):
        arguments = case.arguments(SIZES[0])
        lowered = jax.jit(case.function, keep_unused=True).lower(*arguments)
        (folder / "model.mlir").write_text(lowered.as_text())
        wanted = lowered.compile()(*arguments)
    assert_same(af.load(folder / "model.mlir", jit=jit)["main"](*arguments), wanted, case.tolerance)


def check_symbolic(case, folder, jit, calls=SIZES):
    """The portable artefact, through a saved file."""
    with jax.enable_x64(case.is_wide):
        function = jax.jit(case.function, keep_unused=True)
        (folder / "model.mlir").write_bytes(export.export(function)(*case.specs()).mlir_module_serialized)
        af.save(folder / "model.afb", af.load(folder / "model.mlir"))
        main = af.load(folder / "model.afb", jit=jit)["main"]
        for arguments in map(case.arguments, calls):
            assert_same(main(*arguments), function(*arguments), case.tolerance)
    if case.rows:
        assert row_obstacle(main) is None


def check_written(text, case, folder, jit):
    arguments, backend = case.arguments({}), jax.extend.backend.get_backend()
    executable = backend.compile_and_load(text, backend.devices()[:1])
    wanted = executable.execute(list(map(jax.device_put, arguments)))
    (folder / "model.mlir").write_text(text)
    assert_same(af.load(folder / "model.mlir", jit=jit)["main"](*arguments), wanted, case.tolerance)


def sources_of(case):
    with jax.enable_x64(case.is_wide):
        function = jax.jit(case.function, keep_unused=True)
        yield function.lower(*case.arguments(SIZES[0])).as_text().encode()
        if case.symbolic:
            yield export.export(function)(*case.specs()).mlir_module_serialized
