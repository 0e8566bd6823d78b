"""Reads a SavedModel folder as TensorFlow Serving does: its graph, its restore op and its init op."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from asyncflow.errors import Error, FormatError, UnsupportedError
from asyncflow.importers.common.folding import importing
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.checkpoint import Checkpoint
from asyncflow.importers.tensorflow.conversion import Conversion
from asyncflow.importers.tensorflow.decoding import Library, constant_of, edge_of
from asyncflow.importers.tensorflow.graph_def import placeholder_default
from asyncflow.importers.tensorflow.initialisation import defer
from asyncflow.importers.tensorflow.messages import messages, read_message
from asyncflow.importers.tensorflow.model import Edge, Entry, Function, Node, Tensor
from asyncflow.importers.tensorflow.program import build_program
from asyncflow.ir import INT64, Program, TensorType, tensor
from asyncflow.protos import Message
from asyncflow.protos.tensorflow import data_type_name, data_type_of, dtype_of, shape_of

# What holds a SavedModel's graph, in order of preference.
_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_SPARSE_PARTS = ("indices", "values", "dense_shape")


def read(folder: Path, tags: Sequence[str] | None = None) -> Program:
    path = _model_file(folder)
    with importing(folder):
        return _program(folder, path, tags)


def _program(folder: Path, path: Path, tags: Sequence[str] | None) -> Program:
    meta_graph = _tagged(path, read_message(path, "SavedModel").meta_graphs, tags)
    conversion = Conversion(folder.resolve().name, path)
    conversion.aliases = dict(meta_graph.meta_info_def.function_aliases)
    with conversion.blaming("the graph"):
        nodes = Library(meta_graph.graph_def.library, meta_graph.object_graph_def).nodes(
            meta_graph.graph_def.node
        )
        assets = _assets(conversion, folder, meta_graph)
        _restore(conversion, folder, meta_graph.saver_def, nodes, assets)
        if meta_graph.HasField("object_graph_def"):
            _restore_from_copies(conversion, nodes)
        defer(conversion, _running(nodes, assets, _init_ops(meta_graph)), list(assets.values()))

    entries, refused = {}, {}
    for name, signature in sorted(meta_graph.signature_def.items()):
        if not name.startswith("__saved_model_"):
            try:
                with conversion.blaming(f"the signature '{name}'"):
                    entries[name] = _entry(name, signature, nodes)
            except UnsupportedError as error:
                refused[name] = error
    if not entries and not refused:
        raise UnsupportedError(
            f"{path}: it has no signature. In TensorFlow, load it with tf.saved_model.load, "
            "and pass the function to call as `signatures=` to tf.saved_model.save"
        )
    return build_program(conversion, entries, refused)


def _model_file(folder: Path) -> Path:
    for name in _MODEL_FILES:
        if (folder / name).is_file():
            return folder / name
    if (folder / "saved_model.cpb").is_file():
        raise UnsupportedError(f"{folder / 'saved_model.cpb'}: save it without `experimental_image_format`")
    inner = sorted(folder.glob(f"*/{_MODEL_FILES[0]}"))
    hint = f"did you mean {inner[-1].parent}?" if inner else "it is not a SavedModel, or it is half copied"
    raise FormatError(f"{folder / _MODEL_FILES[0]}: it is missing; {hint}")


def _tagged(path: Path, meta_graphs: Sequence[Message], tags: Sequence[str] | None) -> Message:
    """The graph with exactly these tags. By default, the only one, or else the one for serving."""
    if tags is None and len(meta_graphs) == 1:
        return meta_graphs[0]
    wanted = {"serve"} if tags is None else set(tags)
    for meta_graph in meta_graphs:
        if set(meta_graph.meta_info_def.tags) == wanted:
            return meta_graph
    offered = " or ".join(str(sorted(meta_graph.meta_info_def.tags)) for meta_graph in meta_graphs)
    raise Error(f"{path}: no graph has the tags {sorted(wanted)}; pass tags={offered}")


def _running(nodes: Mapping[str, Node], feeds: Mapping[Edge, Tensor], targets: Sequence[str]) -> Function:
    return Function(
        ", ".join(targets), nodes, tuple(feeds), (), tuple(edge_of(name).node for name in targets)
    )


def _assets(conversion: Conversion, folder: Path, meta_graph: Message) -> dict[Edge, Tensor]:
    """The file name to feed to each tensor that stands for an asset."""
    assets = list(meta_graph.asset_file_def)
    if not assets and "saved_model_assets" in meta_graph.collection_def:
        packed = meta_graph.collection_def["saved_model_assets"].any_list.value
        try:
            assets = [messages.AssetFileDef.FromString(item.value) for item in packed]
        except DecodeError as error:
            raise ValueError(f"its list of assets is damaged: {error}") from None
    feeds = {}
    for asset in assets:
        relative = Path(os.path.normpath(Path("assets", asset.filename)))
        if relative.parts[:1] != ("assets",):
            raise ValueError(f"the asset '{asset.filename}' lies outside the folder 'assets'")
        name = relative.as_posix().encode()
        conversion.assets[name] = folder / relative
        feeds[edge_of(asset.tensor_info.name)] = np.array(name, object)
    return feeds


def _restore(
    conversion: Conversion,
    folder: Path,
    saver: Message,
    nodes: Mapping[str, Node],
    assets: Mapping[Edge, Tensor],
) -> None:
    if saver.restore_op_name:
        prefix = folder / "variables" / "variables"
        # A model without variables may have lost its checkpoint harmlessly, so absence is reported on use.
        conversion.checkpoint = cache(partial(Checkpoint, prefix))
        if any(prefix.parent.glob("variables.*")):
            conversion.checkpoint()
        feeds = {**assets, edge_of(saver.filename_tensor_name): np.array(b"variables", object)}
        defer(conversion, _running(nodes, feeds, [saver.restore_op_name]), list(feeds.values()))


def _restore_from_copies(conversion: Conversion, nodes: Mapping[str, Node]) -> None:
    """`tf.saved_model.save` of a Keras 3 model restores only a copy of each variable."""
    for node in nodes.values():
        if node.op != "AssignVariableOp" or (read := nodes[node.inputs[1].node]).op != "ReadVariableOp":
            continue
        makers = nodes[read.inputs[0].node], nodes[node.inputs[0].node]
        if all(
            maker.op == "VarHandleOp" and isinstance(maker.attributes["dtype"], np.dtype) for maker in makers
        ):
            original, copy = (conversion.convert(maker, []).flat[0] for maker in makers)
            if copy.steps and not original.steps:
                original.steps.append(partial(original.take_value_of, copy))


def _init_ops(meta_graph: Message) -> list[str]:
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return [info.name for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    present = (name for name in _INIT_COLLECTIONS if name in meta_graph.collection_def)
    return next((list(meta_graph.collection_def[name].node_list.value) for name in present), [])


def _entry(name: str, signature: Message, nodes: Mapping[str, Node]) -> Entry:
    inputs, outputs = dict(_flattened(signature.inputs)), dict(_flattened(signature.outputs))
    feeds = tuple(edge_of(info.name) for info in inputs.values())
    function = Function(name, nodes, feeds, tuple(edge_of(info.name) for info in outputs.values()))
    defaults = {key: constant_of(value) for key, value in signature.defaults.items()}
    for key, feed in zip(inputs, feeds):
        if (value := placeholder_default(nodes, feed)) is not None:
            defaults.setdefault(key, value)
    attributes = {
        "method_name": signature.method_name,
        "input_tensors": tuple((key, info.name) for key, info in inputs.items()),
        "output_tensors": tuple((key, info.name) for key, info in outputs.items()),
    }
    types = {key: _input_type(key, info) for key, info in inputs.items()}
    return Entry(function, types, tuple(outputs), defaults, attributes, is_ordered=False)


def _flattened(infos: Mapping[str, Message]) -> Iterator[tuple[str, Message]]:
    """Each dense tensor, in order of name. A sparse or ragged one gives its parts, as "name.part"."""
    for key, info in sorted(infos.items()):
        if info.HasField("coo_sparse"):
            rank = -1 if info.tensor_shape.unknown_rank else len(info.tensor_shape.dim)
            int64 = data_type_of(INT64)
            for part, dtype, shape in zip(
                _SPARSE_PARTS, (int64, info.dtype, int64), ([-1, rank], [-1], [rank])
            ):
                sizes = {"dim": [{"size": size} for size in shape]}
                name = getattr(info.coo_sparse, f"{part}_tensor_name")
                yield f"{key}.{part}", type(info)(name=name, dtype=dtype, tensor_shape=sizes)
        elif info.HasField("composite_tensor"):
            components = info.composite_tensor.components
            parts = _component_names(info.composite_tensor.type_spec, len(components))
            yield from ((f"{key}.{part}", component) for part, component in zip(parts, components))
        else:
            yield key, info


def _component_names(spec: Message, count: int) -> Sequence[str]:
    if spec.type_spec_class == spec.SPARSE_TENSOR_SPEC:
        return _SPARSE_PARTS
    if spec.type_spec_class == spec.RAGGED_TENSOR_SPEC:
        return ["values", *(f"row_splits_{level}" for level in range(count - 1))]
    return [str(position) for position in range(count)]


def _input_type(key: str, info: Message) -> TensorType:
    try:
        dtype = dtype_of(info.dtype)
    except ValueError:
        raise Unsupported(f"its input '{key}' is a {data_type_name(info.dtype)}, not an array") from None
    return tensor(shape_of(info.tensor_shape) if info.HasField("tensor_shape") else None, dtype)
