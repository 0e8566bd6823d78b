"""A PyTorch module as a function, through PyTorch's own exporter and the ONNX importer.

The module is exported at some example sizes, and its answer is then compared with ours at other sizes, which
shows a size or a branch that the exporter froze.
"""

import contextlib
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnxscript  # noqa: F401  # The exporter needs it, and says so less clearly.
import torch

from asyncflow.errors import Error, OpError, SignatureError, UnsupportedError
from asyncflow.frontend import nests
from asyncflow.frontend.calling.compiled_function import Function, signature_of
from asyncflow.frontend.calling.python_function import TracedFunction
from asyncflow.frontend.module import Module
from asyncflow.frontend.spec import Spec
from asyncflow.importers import onnx
from asyncflow.ir import STRING, Array, Tree
from asyncflow.ir.dtypes import dtype_name, is_float, portable
from asyncflow.ops.flow.checks import ensure
from asyncflow.runtime import Options

# A free size's first example, on the first axis and on the others, and the step to the next. The exporter
# freezes sizes of 0 and 1, and an image model needs large ones that halve well.
_EXAMPLE_SIZES = ((2, 9, 2), (2, 64, 32))
# Of an output's largest magnitude, by the bytes in its narrowest float.
_TOLERANCES = {2: 5e-2, 4: 1e-3, 8: 1e-3}
# A greater bound on a size comes from PyTorch's own kernels, not from the module.
_NO_BOUND = 2**16 - 1


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """The module, with flat tensors in and out. A call notes the form of its results."""

    def __init__(self, module: Any, arguments: Tree, leaves: Sequence[Any]) -> None:
        super().__init__()
        self.module = module
        self.call = _Call(arguments, leaves)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        args, kwargs = self.call.arguments(tensors)
        return self.call.flattened(self.module(*args, **kwargs))


class _Call:
    def __init__(self, arguments: Tree, leaves: Sequence[Any]) -> None:
        self._arguments, self._leaves = arguments, leaves
        self.results: Any = None

    def arguments(self, tensors: Sequence[Any]) -> Any:
        given = iter(tensors)
        return nests.unflatten(self._arguments, (next(given) if _is_spec(x) else x for x in self._leaves))

    def flattened(self, results: Any) -> tuple[Any, ...]:
        tensors, self.results = nests.split(_tensors_in(results))
        return tuple(tensors)


def convert(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function:
    if not isinstance(module, torch.nn.Module):
        raise Error(f"af.from_torch takes a torch.nn.Module, not a {type(module).__name__}")
    name = type(module).__name__
    leaves, tree = nests.split((tuple(args), dict(kwargs)))
    specs = [leaf for leaf in leaves if _is_spec(leaf)]
    if not specs or not all(_is_spec(leaf) or isinstance(leaf, bool | int | float) for leaf in leaves):
        raise SignatureError(f"af.from_torch takes an af.Spec for each tensor that {name} is called with")
    if any(spec.shape is None or spec.dtype == STRING for spec in specs):
        raise SignatureError("af.from_torch needs each argument's rank, and PyTorch has no strings")
    named = _named_arguments(module, args, kwargs)
    with _evaluating(module):
        flat = _Flat(module, tree, leaves).eval()
        example, check, expected = _trial(name, flat, specs, _paths(named))
        imported = _exported(name, flat, specs, example)
    function = _with_signature(name, imported, named, flat.call.results)
    _compare(name, function, named, check, expected)
    return function


def _is_spec(leaf: Any) -> bool:
    return isinstance(leaf, Spec)


def _tensors_in(results: Any) -> Any:
    """Plain containers, without what isn't a tensor, such as a cache or a None."""
    if isinstance(results, Mapping):
        kept = {key: _tensors_in(item) for key, item in results.items()}
        return {key: item for key, item in kept.items() if item is not None}
    if isinstance(results, tuple | list):
        items = [_tensors_in(item) for item in results]
        return type(results)(*items) if hasattr(results, "_fields") else tuple(items)
    return results if isinstance(results, torch.Tensor) else None


def _named_arguments(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those that have tensors, by name and in the order given. The others are constants."""
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise SignatureError(f"{type(module).__name__}.forward{signature}: {error}") from None
    names = [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += [f"input_{at}" for at in range(len(names), len(args))]
    named = {**dict(zip(names, args)), **kwargs}
    return {name: value for name, value in named.items() if any(map(_is_spec, nests.split(value)[0]))}


def _paths(named: Mapping[str, Any]) -> list[str]:
    found = nests.leaves_like(nests.split(named)[1], named, "")
    return [path for path, _, leaf in found if _is_spec(leaf)]


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(each, each.training) for each in module.modules()]
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            module.eval()
            yield
    finally:
        logger.setLevel(level)
        for each, mode in modes:
            each.training = mode


def _examples(
    specs: Sequence[Spec], paths: Sequence[str], plan: tuple[int, int, int], shift: int
) -> list[Array]:
    """Integers are 0 or 1, which any embedding or mask takes; and token types 0, as some models have one."""
    (rows, first, step), random = plan, np.random.default_rng(shift)
    sizes: dict[str | int, int] = {}
    arrays = []
    for spec, path in zip(specs, paths):
        shape = []
        for axis, size in enumerate(spec.shape or ()):
            # Unnamed sizes on one axis are most often equal.
            fresh = first + step * (len(sizes) + shift) if axis else rows + 2 * len(sizes) + shift
            shape.append(size if isinstance(size, int) else sizes.setdefault(size or axis, fresh))
        values = random.random(shape) if is_float(spec.dtype) else random.random(shape) < 0.7
        if "mask" in path and shape:
            values = np.ones(shape)
            values[1:, ..., shape[-1] // 2 + 1 :] = 0 if len(shape) > 1 else 1
        arrays.append(np.asarray(values * ("type" not in path)).astype(spec.dtype))
    return arrays


def _tensors(arrays: Sequence[Array]) -> tuple[Any, ...]:
    return tuple(
        torch.tensor(x.astype(portable(x.dtype))).to(getattr(torch, dtype_name(x.dtype))) for x in arrays
    )


def _trial(
    name: str, flat: _Flat, specs: Sequence[Spec], paths: Sequence[str]
) -> tuple[list[Array], list[Array], list[Array]]:
    """Arguments to export with, others to check with, and the module's answer to those."""
    failures = []
    for plan in _EXAMPLE_SIZES:
        example, check = (_examples(specs, paths, plan, shift) for shift in (0, 1))
        try:
            flat(*_tensors(example))
            answers = flat(*_tensors(check))
        except Exception as error:
            failures.append((error, [x.shape for x in example], [x.shape for x in check]))
            continue
        if not answers:
            raise UnsupportedError(f"{name} returns no tensor, alone or in tuples, lists or dicts")
        return example, check, [(x.double() if x.is_floating_point() else x).numpy() for x in answers]
    cause, *shapes = failures[-1]
    raise SignatureError(
        f"{name} fails on arguments that the specs allow, of shapes {shapes[0]} or {shapes[1]}: {cause}. "
        "Give a number for each size that it fixes, and one name to sizes that must be equal"
    ) from cause


def _exported(name: str, flat: _Flat, specs: Sequence[Spec], example: Sequence[Array]) -> Callable[..., Any]:
    free = [
        [axis for axis, size in enumerate(spec.shape or ()) if not isinstance(size, int)] for spec in specs
    ]
    inputs = [f"input_{at}" for at in range(len(specs))]
    try:
        program = torch.onnx.export(
            flat,
            _tensors(example),
            dynamic_shapes=(tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free),),
            input_names=inputs,
            dynamo=True,
            verbose=False,
        )
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnsupportedError(f"PyTorch can't export {name}: {reason}") from error
    model, ranges = program.model_proto, _ranges(program.exported_program, len(specs))
    declared = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    for at, axes in enumerate(free):
        for axis in axes if inputs[at] in declared else ():
            if not declared[inputs[at]][axis].dim_param:
                raise UnsupportedError(
                    f"PyTorch's exporter fixed axis {axis} of {name}'s argument {specs[at]}, since the "
                    "module uses that size as a Python number. Give a number for it in the spec"
                )
    function = Module(onnx.convert(model), Options())["main"]
    outputs = [value.name for value in model.graph.output]

    def call(arrays: Sequence[Any]) -> list[Any]:
        arrays = list(arrays)
        for at, axis, least, most in ranges:
            size, span = arrays[at].shape[axis], f"from {least}" + ("" if most is None else f" to {most}")
            fits = size >= least if most is None else np.logical_and(size >= least, size <= most)
            message = f"{name} was exported for sizes {span} on axis {axis} of its tensor argument {at}"
            arrays[at] = ensure(arrays[at], fits, message=message)
        results = function(**{input: x for input, x in zip(inputs, arrays) if input in declared})
        return [results[output] for output in outputs]

    return call


def _ranges(exported: Any, count: int) -> list[tuple[int, int, int, int | None]]:
    """Each argument and axis on whose size the module branches, and the sizes of the exported branch."""
    found = []
    for at, node in enumerate([node for node in exported.graph.nodes if node.op == "placeholder"][-count:]):
        for axis, size in enumerate(node.meta["val"].shape):
            span = None if isinstance(size, int) else exported.range_constraints.get(size.node.expr)
            if span is not None:
                # The exporter supposes that every size is at least 2.
                least = int(span.lower) if span.lower > 2 else 0
                most = int(span.upper) if span.upper < _NO_BOUND else None
                found += [(at, axis, least, most)] if least or most is not None else []
    return found


def _with_signature(
    name: str, imported: Callable[..., Any], named: Mapping[str, Any], results: Tree
) -> Function:
    def call(*args: Any) -> Any:
        return nests.unflatten(results, iter(imported(nests.split(args)[0])))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(call)["__signature__"] = inspect.Signature([inspect.Parameter(each, kind) for each in named])
    call.__name__ = name
    return Function(name, signature_of(TracedFunction(call, (), Options()).trace(*named.values())), Options())


def _compare(
    name: str, function: Function, named: Mapping[str, Any], check: Sequence[Array], expected: Sequence[Array]
) -> None:
    # Without the JIT, so that converting compiles nothing that may never be used.
    plain = Function(name, signature_of(function), Options(jit=False))
    try:
        results = plain(*nests.unflatten(nests.split(tuple(named.values()))[1], iter(check)))
    except OpError as error:
        raise UnsupportedError(f"the export of {name} doesn't hold at other sizes: {error.reason}") from error
    for (path, _, ours), theirs in zip(
        nests.leaves_like(nests.split(results)[1], results, "result"), expected
    ):
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) if is_float(ours.dtype) else 0
        tolerance = _TOLERANCES.get(ours.itemsize, 0) * scale
        ours = ours.astype(theirs.dtype)
        if ours.shape != theirs.shape or not np.allclose(
            ours, theirs, rtol=0, atol=tolerance, equal_nan=True
        ):
            raise UnsupportedError(
                f"the export of {name} gives another {path} than the module does, on random arguments of "
                f"shapes {[x.shape for x in check]}. Its forward may be random, keep state or test a size"
            )
