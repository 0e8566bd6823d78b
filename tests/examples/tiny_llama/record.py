"""Makes a Llama with random weights and a tokenizer of single bytes, and records Transformers' greedy tokens.

.venv-pretrained/bin/python -m tests.examples.tiny_llama.record
"""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM

import asyncflow as af
from examples import generate

HERE = Path(__file__).parent
QUESTIONS = ["Why is the sky blue?", "¿Qué hora es?"]

if __name__ == "__main__":
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(HERE / "tokenizer.json"), pretty=False)

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=258, num_hidden_layers=2, initializer_range=0.3, eos_token_id=None, **sizes
    )
    model = LlamaForCausalLM(config).eval()
    af.save(HERE / "step.afb", {"step": generate.converted(model)[0]})
    answers = {}
    for question in QUESTIONS:
        ids = torch.tensor([tokenizer.encode(generate.BEFORE + question + generate.AFTER).ids])
        answers[question] = model.generate(ids, max_new_tokens=40, do_sample=False)[
            0, ids.shape[1] :
        ].tolist()
    (HERE / "answers.json").write_text(json.dumps(answers) + "\n")
