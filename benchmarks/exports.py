"""Exports a pretrained model to ONNX for `benchmarks.cpu`: `python -m benchmarks.exports NAME FILE [SOURCE]`.

It runs in the environment that has PyTorch and Transformers.
"""

import sys
from functools import partial
from typing import Any

import torch
import transformers

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_IDS = torch.ones(1, 8, dtype=torch.int64)
# The model on the hub, an example of each input, and the names of the inputs' free axes.
EXPORTS: dict[str, tuple[str, dict[str, torch.Tensor], list[str]]] = {
    "bert": (
        "google-bert/bert-base-uncased",
        {"input_ids": _IDS, "attention_mask": _IDS.clone(), "token_type_ids": _IDS * 0},
        ["batch", "length"],
    ),
    "vit": ("google/vit-base-patch16-224", {"pixel_values": torch.zeros(1, 3, 224, 224)}, ["batch"]),
    "whisper_encoder": ("openai/whisper-base", {"input_features": torch.zeros(1, 80, 3000)}, ["batch"]),
    "wav2vec2": ("facebook/wav2vec2-base-960h", {"input_values": torch.zeros(1, 16000)}, ["batch", "length"]),
}


class HiddenStates(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs))).last_hidden_state


class Step(torch.nn.Module):
    """The logits for some new tokens, given the keys and values of those before them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]) -> Any:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        result = self.model(input_ids, attention_mask, position_ids, past_key_values=cache, use_cache=True)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export_decoder(path: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    names = [
        f"{layer}.{kind}" for layer in range(model.config.num_hidden_layers) for kind in ("key", "value")
    ]
    ids, past = torch.ones(2, 3, dtype=torch.int64), [torch.zeros(2, 3, 5, 64) for _ in names]
    new = {0: "batch", 1: "sequence"}
    torch.onnx.export(
        Step(model).eval(),
        (ids, torch.ones(2, 8, dtype=torch.int64), torch.arange(5, 8).repeat(2, 1), past),
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{x}" for x in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [{0: "batch", 2: "past"}] * len(names)),
        verbose=False,
    ).save(path, external_data=False)


def export_in_4_bits(path: str, source: str) -> None:
    """As ONNX Runtime's tool writes it by default, but in blocks of 32."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantiser.process()
    quantiser.model.save_model_to_file(path)


def export_encoder(name: str, path: str) -> None:
    source, inputs, axes = EXPORTS[name]
    model = transformers.AutoModel.from_pretrained(source, attn_implementation="eager")
    torch.onnx.export(
        HiddenStates(model.encoder if name.endswith("_encoder") else model, list(inputs)).eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["states"],
        dynamic_axes={name: dict(enumerate(axes)) for name in inputs},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    name, *paths = sys.argv[1:]
    {"smollm2": export_decoder, "smollm2_4bit": export_in_4_bits}.get(name, partial(export_encoder, name))(
        *paths
    )
