"""The attributes that TensorFlow's dialect leaves out, as they follow from an operation's types."""

from collections.abc import Sequence
from typing import Any

from asyncflow.importers.mlir_syntax.attributes import Type
from asyncflow.importers.mlir_syntax.parser import Operation
from asyncflow.ir.dtypes import DTYPES

# Attributes that are the element type of the result at some position.
_RESULT_TYPES = {
    **dict.fromkeys(["DstT", "Tcomplex", "Tout", "Treal", "dtype", "out_type", "output_type", "type"], 0),
    **dict.fromkeys(["Targmax", "index_type", "out_idx"], 1),
}
_RESULT_COUNTS = ("num", "num_partitions", "num_split")
_HANDLE_TYPES = ("resource", "variant")


def element_of(type: Type) -> Any:
    """A dtype, or the name of a type that has none."""
    return DTYPES.get(type.element, type.element)


def derived_attributes(op: str, operation: Operation) -> dict[str, Any]:
    """More than the op has: a converter takes only those that it names."""
    operands, results = operation.operand_types, operation.result_types
    derived: dict[str, Any] = dict.fromkeys(_RESULT_COUNTS, len(results))
    derived.update({name: element_of(results[at]) for name, at in _RESULT_TYPES.items() if at < len(results)})
    derived["_output_shapes"] = tuple(result.shape for result in results)
    if operands:
        derived["T"] = element_of(operands[0])
    if op.startswith(("TensorList", "EmptyTensorList")):
        derived.update(_list_attributes(operands, results))
    elif op == "VarHandleOp" and results and results[0].subtypes:
        derived.update(dtype=element_of(results[0].subtypes[0]), shape=results[0].subtypes[0].shape)
    return derived


def _list_attributes(operands: Sequence[Type], results: Sequence[Type]) -> dict[str, Any]:
    held = [subtype for type in (*results, *operands) for subtype in type.subtypes]
    held += [type for type in results if type.element not in _HANDLE_TYPES]
    return {"element_dtype": element_of(held[0])} if held else {}
