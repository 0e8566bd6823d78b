"""The standard `onnx.backend` interface."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from asyncflow.errors import Error, SignatureError, needs_extra
from asyncflow.frontend.module import Module
from asyncflow.frontend.trace.tracer import type_of
from asyncflow.runtime import Options

with needs_extra("onnx", "asyncflow.onnx_backend"):
    import onnx
    from onnx.backend.base import Backend, BackendRep, namedtupledict

    from asyncflow.importers import onnx as importer
    from asyncflow.importers.onnx.registry import NEWEST_OPSETS
    from asyncflow.importers.onnx.tensors import type_proto

__all__ = [
    "AsyncflowBackend",
    "PreparedModel",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

Model = onnx.ModelProto | bytes | str | os.PathLike[str]


class PreparedModel(BackendRep):
    def __init__(self, module: Module, graph: onnx.GraphProto) -> None:
        self._function = module["main"]
        self._absent = {value.name: None for value in graph.input if value.type.HasField("optional_type")}
        self._outputs = [value.name for value in graph.output]
        self._results = namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a dict by name, or one array.

        The outputs can be read by position or by name. Strings are `str`, and sequences are lists.
        """
        if isinstance(inputs, Mapping):
            results = self._function(**self._absent | {name: _as_argument(x) for name, x in inputs.items()})
        else:
            results = self._function(
                *map(_as_argument, inputs if isinstance(inputs, list | tuple) else [inputs])
            )
        return self._results(*(_as_onnx_gives(results[name]) for name in self._outputs))


def _as_argument(value: Any) -> Any:
    if isinstance(value, Mapping):
        return list(value.keys()), list(value.values())
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _as_onnx_gives(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_onnx_gives(item) for item in value]
    if value is None or not value.dtype.hasobject:
        return value
    texts = [item.decode("utf-8", "surrogateescape") for item in value.flat]
    return np.array(texts, object).reshape(value.shape)


class AsyncflowBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper().partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except Error:
            return False
        return True

    @classmethod
    def prepare(
        cls, model: Model, device: str = "CPU", *, threads: int | None = None, jit: bool = True, **kwargs: Any
    ) -> PreparedModel:
        """`model` may also be a path, or a model's bytes. `threads` and `jit` are as for `af.load`."""
        if not cls.supports_device(device):
            raise Error(f"the ONNX backend runs on 'CPU', not '{device}'; af.load takes other devices")
        path = Path(model) if isinstance(model, str | os.PathLike) else None
        proto = model if isinstance(model, onnx.ModelProto) else importer.parse(path or model)
        module = Module(importer.convert(proto, path), Options("cpu", threads, jit))
        return PreparedModel(module, proto.graph)

    @classmethod
    def run_model(cls, model: Model, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node, at `opset_version` if that is given and otherwise at the newest opset."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise SignatureError(f"the node takes {len(names)} inputs, not {len(inputs)}")
        given = dict(inputs if isinstance(inputs, Mapping) else zip(names, inputs))
        types = {name: type_of(tuple(x) if isinstance(x, list) else x) for name, x in given.items()}
        declared = [onnx.helper.make_value_info(name, type_proto(type)) for name, type in types.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        version = kwargs.pop("opset_version", NEWEST_OPSETS.get(node.domain, 1))
        opsets = {"": NEWEST_OPSETS[""], node.domain: version}
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, outputs),
            opset_imports=[onnx.helper.make_opsetid(*entry) for entry in opsets.items()],
        )
        return cls.run_model(model, given, device, **kwargs)


is_compatible = AsyncflowBackend.is_compatible
prepare = AsyncflowBackend.prepare
run_model = AsyncflowBackend.run_model
run_node = AsyncflowBackend.run_node
supports_device = AsyncflowBackend.supports_device
