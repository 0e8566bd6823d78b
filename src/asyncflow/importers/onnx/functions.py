"""Function bodies, the model's own and the standard's; and which ops have neither a body nor a converter."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import onnx

from asyncflow.errors import FormatError, UnsupportedError
from asyncflow.importers.common.limits import spend_steps
from asyncflow.importers.onnx import tensors
from asyncflow.importers.onnx.registry import NEWEST_OPSETS, converter_for
from asyncflow.ir import Type
from asyncflow.ir.stored import MAX_NESTING

Key = tuple[str, str, str]

# Its weights are in blocks of a size that the file doesn't record.
_BLOCKED_LAYOUT = "com.microsoft.nchwc"


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in proto.opset_import}


def subgraphs_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


@lru_cache(maxsize=1024)
def _schema(domain: str, name: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(name, min(opset, 2**31 - 1), domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def _predates(domain: str, opset: int) -> bool:
    return domain == "" and opset > onnx.defs.onnx_opset_version()


def schema_with_body(domain: str, name: str, opset: int) -> Any:
    """The op's schema, if the standard defines the op as a function of others.

    For an opset that it predates, the installed `onnx` would give an earlier body, which may mean otherwise.
    """
    if _predates(domain, opset):
        return None
    schema = _schema(domain, name, opset)
    return schema if schema and (schema.has_function or schema.has_context_dependent_function) else None


def require_attribute_types(node: onnx.NodeProto, opset: int) -> None:
    schema = _schema(domain_of(node), node.op_type, opset) if node.attribute else None
    declared = schema.attributes if schema else {}
    for attribute in node.attribute:
        wanted = declared[attribute.name].type if attribute.name in declared else None
        if not attribute.ref_attr_name and wanted is not None and attribute.type != int(wanted):
            raise ValueError(f"its attribute '{attribute.name}' must be of type {wanted.name}")


def _is_too_new(domain: str, name: str, opset: int) -> bool:
    """Whether the op may have changed since the newest opset here. A later `onnx` can tell that it hasn't."""
    newest = NEWEST_OPSETS.get(domain, opset)
    if opset <= newest:
        return False
    schema = _schema(domain, name, opset)
    return domain != "" or _predates(domain, opset) or not schema or schema.since_version > newest


class Functions:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._local = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self._sizes: dict[Key, int] = {}
        self._missing: Counter[str] = Counter()

    def local(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._local.get((domain_of(node), node.op_type, node.overload))

    def standard(
        self, node: onnx.NodeProto, opset: int, types: Sequence[Type | None]
    ) -> tuple[onnx.FunctionProto, list[onnx.AttributeProto]]:
        """The body that the standard gives for a node with inputs of these types, and its defaults."""
        schema = schema_with_body(domain_of(node), node.op_type, opset)
        if schema is None:
            raise UnsupportedError(f"the op {node.op_type} is not supported")
        for unknown in {attribute.name for attribute in node.attribute} - schema.attributes.keys():
            raise UnsupportedError(f"the attribute '{unknown}' is not supported at opset {opset}")
        versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
        version = max((version for version in versions if version <= opset), default=min(versions))
        if schema.has_context_dependent_function:
            protos = [onnx.TypeProto() if type is None else tensors.type_proto(type) for type in types]
            try:
                body = schema.get_context_dependent_function_with_opset_version(
                    version, node.SerializeToString(), [proto.SerializeToString() for proto in protos]
                )
            except (RuntimeError, onnx.shape_inference.InferenceError) as error:
                raise ValueError(str(error)) from error
        else:
            body = schema.get_function_with_opset_version(version)
        function = onnx.FunctionProto.FromString(body)
        if not function.node:
            raise ValueError("the standard doesn't define it for these inputs and attributes")
        defaults = [attribute.default_value for attribute in schema.attributes.values()]
        return function, [default for default in defaults if default.name]

    def require_supported(self, graph: onnx.GraphProto, opsets: Mapping[str, int]) -> None:
        """Raises one error that lists every op that the model needs and that is missing."""
        size = self._survey(graph.node, opsets, ())
        if self._missing:
            listed = ", ".join(
                name + f" ({count} nodes)" * (count > 1) for name, count in sorted(self._missing.items())
            )
            remedy = f"Export the model with standard ONNX ops, at opset {NEWEST_OPSETS['']} or lower"
            if _predates("", opsets.get("", 1)):
                remedy += f", and upgrade onnx: version {onnx.__version__} doesn't know opset {opsets['']}"
            if _BLOCKED_LAYOUT in listed:
                remedy = "ONNX Runtime wrote them for one processor. Optimise at ORT_ENABLE_EXTENDED instead"
            raise UnsupportedError(f"these ops are not supported: {listed}. {remedy}")
        spend_steps(size)  # Functions that expand too far are refused before any is traced.

    def _survey(
        self, nodes: Sequence[onnx.NodeProto], opsets: Mapping[str, int], path: tuple[Any, ...]
    ) -> int:
        """Notes the missing ops, and returns how many nodes there are once functions are expanded."""
        if len(path) > MAX_NESTING:
            raise FormatError(f"its functions and subgraphs are recursive, or nest over {MAX_NESTING} deep")
        size = len(nodes)
        for node in nodes:
            size += sum(self._survey(graph.node, opsets, (*path, graph)) for graph in subgraphs_of(node))
            domain, function = domain_of(node), self.local(node)
            opset, name = opsets.get(domain, 1), f"{domain}.{node.op_type}".lstrip(".")
            if function is not None:
                key = (domain, node.op_type, node.overload)
                if key not in self._sizes:
                    self._sizes[key] = self._survey(
                        function.node, {**opsets, **opsets_of(function)}, (*path, key)
                    )
                size += self._sizes[key]
            elif _is_too_new(domain, node.op_type, opset):
                self._missing[f"{name} of opset {opset}"] += 1
            elif not (
                converter_for(domain, node.op_type, opset) or schema_with_body(domain, node.op_type, opset)
            ):
                self._missing[name] += 1
        return size
