"""Exports a pretrained model to ONNX for `benchmarks.cpu`: `python -m benchmarks.exports NAME FILE`.

It runs in the environment that has PyTorch and Transformers.
"""

import sys
from typing import Any

import torch
import transformers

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


def export(name: str, path: str) -> None:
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
    export(*sys.argv[1:])
