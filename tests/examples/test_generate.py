"""The generation example, from its saved file to an HTTP client, against Transformers' greedy tokens."""

import json
from pathlib import Path

import numpy as np
import pytest

import asyncflow as af
from examples import generate

TINY = Path(__file__).parent / "tiny_llama"


def assert_answers(file, answers, tokenizer):
    with generate.served(file) as connection:
        for question, (limit, tokens) in answers.items():
            pieces = list(generate.ask(connection, file.stem, question, limit))
            assert "".join(pieces) == tokenizer.decode(np.array(tokens)).item().decode()
            assert len(pieces) > len(tokens) / 3
            body = json.dumps({"text_input": question, "max_tokens": limit})
            connection.request("POST", f"/v2/models/{file.stem}/generate", body)
            assert json.load(connection.getresponse())["tokens"] == tokens


def test_a_tiny_llama_streams_the_tokens_that_transformers_gave(tmp_path):
    (first, ended), (second, cut) = json.loads((TINY / "answers.json").read_text()).items()
    # One answer comes to this token, and the other to its limit.
    end_id = next(token for token in ended[20:] if token not in cut + ended[:20] and token < 94)
    tokenizer, empty_cache = af.Tokenizer(TINY), ((np.zeros((1, 2, 0, 8), np.float32),) * 2,) * 2
    function = generate.chat(af.load(TINY / "step.afb")["step"], tokenizer, empty_cache, end_id)
    af.save(file := tmp_path / "tiny.afb", {"generate": function})
    assert_answers(file, {first: (100, ended[: ended.index(end_id)]), second: (40, cut)}, tokenizer)


@pytest.mark.pretrained
def test_smollm2_streams_the_tokens_that_transformers_gives(tmp_path):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(generate.MODEL, dtype="float32")
    theirs, answers = AutoTokenizer.from_pretrained(generate.MODEL), {}
    for question in ("What is the capital of France?", "Why is the sky blue?"):
        turns = [{"role": "user", "content": question}]
        given = theirs.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        made = model.generate(**given, max_new_tokens=60, do_sample=False)[0, given["input_ids"].shape[1] :]
        answers[question] = 60, [token for token in made.tolist() if token != model.config.eos_token_id]
    generate.build(file := tmp_path / "smollm2.afb")
    assert_answers(file, answers, af.Tokenizer(hf_hub_download(generate.MODEL, "tokenizer.json")))
