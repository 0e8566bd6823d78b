"""Exports a pretrained model to ONNX for `benchmarks.cpu`: `python -m benchmarks.exports NAME FILE [SOURCE]`.

It runs in the environment that has PyTorch and Transformers.
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.generation_export import write_onnx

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
    "resnet": ("microsoft/resnet-50", {"pixel_values": torch.zeros(1, 3, 224, 224)}, ["batch"]),
    "whisper_encoder": ("openai/whisper-base", {"input_features": torch.zeros(1, 80, 3000)}, ["batch"]),
    "wav2vec2": ("facebook/wav2vec2-base-960h", {"input_values": torch.zeros(1, 16000)}, ["batch", "length"]),
}


class HiddenStates(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(inputs[0], **dict(zip(self.names[1:], inputs[1:]))).last_hidden_state


def export_decoder(path: str) -> None:
    write_onnx(transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32), Path(path))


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
