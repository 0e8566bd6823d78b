"""The ONNX models that `benchmarks.cpu` times, and their inputs.

MiniLM and those in `EXPORTED` are pretrained models. The others have the published architectures with
seeded random weights, which take the same time and need no download.
"""

import itertools
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Feeds = dict[str, np.ndarray]
EXPORTED = "bert", "vit", "resnet", "whisper_encoder", "wav2vec2", "smollm2", "smollm2_4bit"


class Network:
    """Builds a graph: `net.Relu(x)` adds a node. An operand is a value's name, or an array."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initialisers: list[onnx.TensorProto] = []
        self.names = (f"v{number}" for number in itertools.count())
        self.random = np.random.default_rng(0)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def add(*operands: Any, results: int = 1, **attributes: Any) -> Any:
            names = [next(self.names) for _ in range(results)]
            self.nodes.append(helper.make_node(op, list(map(self._named, operands)), names, **attributes))
            return names[0] if results == 1 else names

        return add

    def _named(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        self.initialisers.append(numpy_helper.from_array(array, next(self.names)))
        return self.initialisers[-1].name

    def weights(self, *shape: int, fan_in: float = 100) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32) / np.float32(math.sqrt(fan_in))

    def conv(self, x: str, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> str:
        """With its batch norm folded in, as exporters write it."""
        filters = self.weights(outputs, inputs // groups, size, size, fan_in=inputs // groups * size * size)
        geometry = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": groups}
        return self.Conv(x, filters, self.weights(outputs), **geometry)

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        return self.Add(self.MatMul(x, self.weights(inputs, outputs, fan_in=inputs)), self.weights(outputs))

    def classify(self, x: str, channels: int) -> str:
        return self.dense(self.Flatten(self.GlobalAveragePool(x)), channels, 1000)

    def save(self, path: Path, inputs: dict[str, tuple[int, list[int | str]]], outputs: list[str]) -> None:
        given = [helper.make_tensor_value_info(name, *type) for name, type in inputs.items()]
        made = [helper.make_tensor_value_info(name, FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, path.stem, given, made, self.initialisers)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
IMAGES: dict[str, tuple[int, list[int | str]]] = {"x": (FLOAT, ["batch", 3, 224, 224])}


def mobilenet_v2(path: Path) -> None:
    net = Network()
    x, channels = net.Clip(net.conv("x", 3, 32, 3, 2), 0.0, 6.0), 32
    stages = [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]
    for expansion, outputs, blocks, stride in stages:
        for block in range(blocks):
            wide = channels * expansion
            y = net.Clip(net.conv(x, channels, wide, 1), 0.0, 6.0) if expansion > 1 else x
            y = net.Clip(net.conv(y, wide, wide, 3, 1 if block else stride, groups=wide), 0.0, 6.0)
            y = net.conv(y, wide, outputs, 1)
            x, channels = net.Add(x, y) if block else y, outputs
    net.save(path, IMAGES, [net.classify(net.Clip(net.conv(x, channels, 1280, 1), 0.0, 6.0), 1280)])


def mlp(path: Path) -> None:
    net = Network()
    hidden = net.Relu(net.dense(net.Relu(net.dense("x", 32, 64)), 64, 64))
    net.save(path, {"x": (FLOAT, ["batch", 32])}, [net.dense(hidden, 64, 8)])


def mobilenet_v2_int8(path: Path) -> None:
    """Quantised ahead of time by ONNX Runtime's tool, into integer operators."""
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.left = iter([{"x": floats(1, 3, 224, 224)}])

        def get_next(self) -> Feeds | None:
            return next(self.left, None)

    quantization.quantize_static(
        built(mobilenet_v2, path.parent),
        path,
        Samples(),
        quantization.QuantFormat.QOperator,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def lstm(path: Path) -> None:
    net = Network()
    states = net.LSTM(
        "x",
        net.weights(1, 1024, 128),
        net.weights(1, 1024, 256, fan_in=256),
        net.weights(1, 2048),
        hidden_size=256,
    )
    net.save(path, {"x": (FLOAT, ["steps", "batch", 128])}, [states])


def distilgpt2_step(path: Path) -> None:
    """One new token, given the keys and values of those before it."""
    net = Network()
    inputs: dict[str, tuple[int, list[int | str]]] = dict.fromkeys(
        ["token", "position"], (INT64, ["batch", 1])
    )
    embeddings, presents = net.weights(50257, 768), []

    def normalised(x: str) -> Any:
        return net.LayerNormalization(x, 1 + net.weights(768), net.weights(768))

    x = net.Add(net.Gather(embeddings, "token"), net.Gather(net.weights(1024, 768), "position"))
    for layer in range(6):
        parts = net.Split(net.dense(normalised(x), 768, 2304), axis=2, results=3)
        query, *new = (net.Transpose(net.Reshape(part, [0, 1, 12, 64]), perm=[0, 2, 1, 3]) for part in parts)
        pasts = [f"key{layer}", f"value{layer}"]
        inputs.update(dict.fromkeys(pasts, (FLOAT, ["batch", 12, "past", 64])))
        keys, values = (net.Concat(past, own, axis=2) for past, own in zip(pasts, new))
        presents += [keys, values]
        scores = net.Softmax(net.Div(net.MatMul(query, net.Transpose(keys, perm=[0, 1, 3, 2])), 8.0))
        mixed = net.Reshape(net.Transpose(net.MatMul(scores, values), perm=[0, 2, 1, 3]), [0, 1, 768])
        x = net.Add(x, net.dense(mixed, 768, 768))
        y = net.dense(normalised(x), 768, 3072)
        curve = net.Tanh(net.Mul(net.Add(y, net.Mul(net.Pow(y, 3.0), 0.044715)), math.sqrt(2 / math.pi)))
        x = net.Add(x, net.dense(net.Mul(net.Mul(y, 0.5), net.Add(curve, 1.0)), 3072, 768))
    net.save(path, inputs, [net.MatMul(normalised(x), embeddings.T), *presents])


def _published_minilm(name: str) -> bytes:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")).read_bytes()


def minilm(path: Path) -> None:
    path.write_bytes(_published_minilm("model"))


def minilm_int8(path: Path) -> None:
    path.write_bytes(_published_minilm("model_quantized"))


def built(model: Callable[[Path], None], folder: Path) -> Path:
    path = folder / f"{model.__name__}.onnx"
    if not path.exists():
        partial = path.with_suffix(".partial.onnx")
        model(partial)
        partial.replace(path)
    return path


def exported(name: str, folder: Path, python: str) -> Path:
    """By `benchmarks.exports`, in an interpreter that has PyTorch."""
    path = folder / f"{name}.onnx"
    if not path.exists():
        sources = [exported(name.removesuffix("_4bit"), folder, python)] if name.endswith("_4bit") else []
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            command = [python, "-m", "benchmarks.exports", name, Path(draft, path.name), *sources]
            subprocess.run(command, check=True, cwd=Path(__file__).parent.parent, stdout=sys.stderr)
            # Weights that are in a file of their own go first.
            for file in sorted(Path(draft).iterdir(), reverse=True):
                file.replace(folder / file.name)
    return path


def floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def sentences(batch: int, length: int) -> Feeds:
    ids = np.random.default_rng(1).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def decoding_state(past: int) -> Feeds:
    pasts = {f"{kind}{layer}": floats(1, 12, past, 64) for layer in range(6) for kind in ("key", "value")}
    return {"token": np.array([[42]]), "position": np.array([[past]]), **pasts}


def decoder_feeds(ids: np.ndarray, past: int) -> Feeds:
    """For SmolLM2-135M, with made-up keys and values for the tokens before these."""
    end, cache = past + ids.shape[1], floats(30, 2, 1, 3, past, 64)
    pasts = {
        f"past_key_values.{layer}.{kind}": array
        for layer, pair in enumerate(cache)
        for kind, array in zip(("key", "value"), pair)
    }
    mask, positions = np.ones((1, end), np.int64), np.arange(past, end)[None]
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **pasts}
