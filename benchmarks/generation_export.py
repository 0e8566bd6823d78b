"""Writes a Llama-style model as ONNX and as GGUF: `python -m benchmarks.generation_export NAME FOLDER`.

It runs in the environment that has PyTorch and Transformers. The ONNX is PyTorch's plain export.
"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers


class Step(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]) -> Any:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def write_onnx(model: Any, path: Path) -> None:
    config = model.config
    names = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in names]
    ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
    new = {0: "batch", 1: "sequence"}
    torch.onnx.export(
        Step(model).eval(),
        (ids, mask, torch.arange(5, 8).repeat(2, 1), past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{x}" for x in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [{0: "batch", 2: "past"}] * len(names)),
        verbose=False,
    )


def write_gguf(model: Any, path: Path) -> None:
    """In float32, and without a vocabulary, since the benchmark gives it token ids."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weights = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp turns neighbouring pairs of a head's elements, where Transformers pairs its halves.
            halves = weights.reshape(-1, 2, config.head_dim // 2, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    loaded = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    for file, write in (("model.onnx", write_onnx), ("float32.gguf", write_gguf)):
        if not Path(sys.argv[2], file).exists():
            write(loaded, Path(sys.argv[2], file))
