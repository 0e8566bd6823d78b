"""Variables of both kinds, and the ops that restore them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from asyncflow import ops
from asyncflow.frontend.trace.recording import current_tracing
from asyncflow.importers.common.operands import product
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.conversion import Conversion, MissingOp
from asyncflow.importers.tensorflow.converters import indexing, shapes
from asyncflow.importers.tensorflow.initialisation import Lazy
from asyncflow.importers.tensorflow.model import Node, StaticShape, Tensor
from asyncflow.importers.tensorflow.operands import nonnegative
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.importers.tensorflow.resources import Variable, dereferenced, identity_of
from asyncflow.ir import DType, tensor
from asyncflow.ir.dtypes import INT32
from asyncflow.ops.flow.state import ScatterUpdate, Update, variable_scatter


@converts("VarHandleOp", "VariableV2", "Variable")
def variable(*, dtype: DType | str, shape: StaticShape, node: Node, conversion: Conversion) -> Tensor:
    if isinstance(dtype, str):
        raise Unsupported(f"a variable can't hold a {dtype}")
    key, name = identity_of(node, shares_by_name=True)
    if key not in conversion.handles:
        conversion.handles[key] = Variable(name, tensor(shape, dtype), node.op != "VarHandleOp")
    return conversion.handles[key]


converts("ReadVariableOp", access="read")(lambda variable: variable.read())
converts("DisableCopyOnRead", access="read")(lambda variable: None)


@converts("VarIsInitializedOp", "IsVariableInitialized", access="read")
def is_initialised(variable: Variable) -> Tensor:
    return variable.settled().has_value


@converts("VariableShape", access="read")
def variable_shape(variable: Variable, *, out_type: DType = INT32) -> Tensor:
    return shapes.shape(variable.read(), out_type=out_type)


@converts("ResourceGather", access="read")
def gather(variable: Variable, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    axis = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    return indexing.gather(variable.read(), dereferenced(indices), np.array(axis), batch_dims=axis)


converts("ResourceGatherNd", access="read")(lambda variable, at: indexing.gather_nd(variable.read(), at))


def _assignment(combine: Update) -> Callable[..., Tensor]:
    def assign(variable: Variable, value: Tensor, *, node: Node, conversion: Conversion) -> Tensor:
        # Keras on JAX writes every statistic and seed back after each call, changed or not.
        if combine == "set" and current_tracing() is not None and variable.always_holds(value):
            return value if variable.is_reference else None
        if not node.attributes.get("validate_shape", True) and variable.is_reference:
            variable.allow_any_shape(dereferenced(value))
        new = variable.write(conversion.guarded(dereferenced(value)), combine)
        return new if variable.is_reference else None

    return assign


converts("AssignVariableOp", "Assign", access="write")(_assignment("set"))
converts("AssignAddVariableOp", "AssignAdd", access="write")(_assignment("add"))
converts("AssignSubVariableOp", "AssignSub", access="write")(_assignment("subtract"))


def _scatter(combine: ScatterUpdate, is_nd: bool) -> Callable[..., Tensor]:
    def convert(
        variable: Variable, indices: Tensor, updates: Tensor, *, node: Node, conversion: Conversion
    ) -> Tensor:
        if node.attributes.get("bad_indices_policy") == "IGNORE":
            raise Unsupported("it can't ignore bad indices")
        indices, updates = nonnegative(dereferenced(indices)), conversion.guarded(dereferenced(updates))
        variable.for_reading()
        if is_nd and indices.ndim == 1:
            indices = ops.expand_dims(indices, axes=(1,))
        picked = indexing.coordinates_of(indices) if is_nd else [indices]
        new = variable_scatter(updates, *picked, resource=variable.for_writing(), combine=combine)
        return new if variable.is_reference else None

    return convert


_SCATTERS: dict[str, ScatterUpdate] = {
    "Update": "set", "Add": "add", "Sub": "subtract", "Max": "maximum", "Min": "minimum", "Mul": "multiply",
    "Div": "divide",
}  # fmt: skip
for _name, _combine in _SCATTERS.items():
    converts(f"ResourceScatter{_name}", f"Scatter{_name}", access="write")(_scatter(_combine, is_nd=False))
    if _name not in ("Mul", "Div"):
        converts(f"ResourceScatterNd{_name}", f"ScatterNd{_name}", access="write")(
            _scatter(_combine, is_nd=True)
        )


@converts("ResourceStridedSliceAssign", "StridedSliceAssign", access="write")
def assign_slice(
    variable: Variable,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    value: Tensor,
    *,
    node: Node,
    conversion: Conversion,
) -> Tensor:
    sizes = variable.read().shape
    targets = indexing.strided_positions(sizes, begin, end, strides, node)
    picked = [targets // product(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]
    value = conversion.guarded(dereferenced(value))
    new = variable_scatter(value, *picked, resource=variable.for_writing(), combine="set")
    return new if variable.is_reference else None


@converts("RestoreV2")
def restore(prefix: Tensor, names: Tensor, parts: Tensor, *, conversion: Conversion) -> list[Lazy]:
    """Reads the model's own checkpoint, whatever the prefix."""
    checkpoint = conversion.checkpoint
    if checkpoint is None or current_tracing() is not None:
        raise MissingOp(conversion.file, "RestoreV2")

    def read(name: bytes, part: bytes) -> Tensor:
        with conversion.blaming(f"the saved tensor {name!r}"):
            return checkpoint().read(name, part)

    return [Lazy(partial(read, name, part)) for name, part in zip(names, parts, strict=True)]
