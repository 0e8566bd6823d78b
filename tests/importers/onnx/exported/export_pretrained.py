"""Exports pretrained models with PyTorch: `python export_pretrained.py NAME OUT.onnx`."""

import sys

import torch
import transformers


class Wrapper(torch.nn.Module):
    def __init__(self, model, run):
        super().__init__()
        self.model, self.run = model.eval(), run

    def forward(self, inputs):
        return self.run(self.model, *inputs)


def export(model, run, inputs, outputs, path):
    """`inputs` maps each name to an example, and the names of its free axes."""
    torch.onnx.export(
        Wrapper(model, run).eval(),
        ([example for example, _ in inputs.values()],),
        path,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=([axes for _, axes in inputs.values()],),
        verbose=False,
    )


def resnet(path):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    inputs = {"pixel_values": (torch.randn(2, 3, 64, 64), {0: "batch", 2: "height", 3: "width"})}
    export(model, lambda model, pixels: model(pixels).logits, inputs, ["logits"], path)


def distilgpt2(path):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    slots = [f"{layer}.{kind}" for layer in range(model.config.n_layer) for kind in ("key", "value")]

    def run(model, ids, mask, positions, *past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2])))
        logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    inputs = {
        "input_ids": (torch.ones(2, 3, dtype=torch.int64), {0: "batch", 1: "new"}),
        "attention_mask": (torch.ones(2, 8, dtype=torch.int64), {0: "batch", 1: "total"}),
        "position_ids": (torch.arange(5, 8).repeat(2, 1), {0: "batch", 1: "new"}),
        **{f"past.{slot}": (torch.randn(2, 12, 5, 64), {0: "batch", 2: "past"}) for slot in slots},
    }
    export(model, run, inputs, ["logits", *(f"present.{slot}" for slot in slots)], path)


def whisper(path):
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")

    def run(model, features, ids):
        return model(input_features=features, decoder_input_ids=ids, use_cache=False).logits

    inputs = {
        "input_features": (torch.randn(2, 80, 3000), {0: "batch"}),
        "decoder_input_ids": (torch.ones(2, 4, dtype=torch.int64), {0: "batch", 1: "tokens"}),
    }
    export(model, run, inputs, ["logits"], path)


if __name__ == "__main__":
    {"resnet": resnet, "distilgpt2": distilgpt2, "whisper": whisper}[sys.argv[1]](sys.argv[2])
