"""Full-size pretrained models agree with ONNX Runtime.

Three are exported with PyTorch, each in a process of its own, and cached.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from transformers import PreTrainedTokenizerFast

import asyncflow as af
from tests.importers.onnx.peer import session_of

pytestmark = [pytest.mark.pretrained, pytest.mark.parametrize("jit", [False, True], ids=["numpy", "jit"])]

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "asyncflow-tests")


def exported(name):
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        script = Path(__file__).with_name("export_pretrained.py")
        subprocess.run([sys.executable, script, name, path], check=True)
    return path


def both(path, jit):
    """A function that gives our outputs and the peer's, each by name."""
    ours, theirs = af.load(path, jit=jit)["main"], session_of(str(path))
    names = [output.name for output in theirs.get_outputs()]
    return lambda **inputs: (ours(**inputs), dict(zip(names, theirs.run(None, inputs))))


def assert_close(got, want, tolerance):
    """`tolerance` is a share of each output's largest magnitude."""
    assert got.keys() == want.keys()
    for name, array in want.items():
        np.testing.assert_allclose(got[name], array, 0, tolerance * np.abs(array).max(), strict=True)


def sentences():
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=file, pad_token="[PAD]")
    texts = ["The cat sat on the mat.", "Shares fell sharply on Monday, after a week of gains."]
    return dict(tokenizer(texts, padding=True, return_token_type_ids=True, return_tensors="np"))


def test_minilm(jit):
    assert_close(
        *both(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), jit)(**sentences()), 1e-5
    )


def test_quantised_minilm(jit):
    """A last-bit difference can move an activation by a whole step, so directions are compared."""
    run = both(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), jit)
    got, want = (outputs["last_hidden_state"] for outputs in run(**sentences()))
    cosines = (got * want).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(want, axis=-1)
    assert cosines.mean() > 0.995 and cosines.min() > 0.98


def test_resnet(jit):
    run, rng = both(exported("resnet"), jit), np.random.default_rng(0)
    for shape in (1, 3, 224, 224), (2, 3, 97, 130):
        assert_close(*run(pixel_values=rng.standard_normal(shape, np.float32)), 1e-4)


def test_distilgpt2_decodes_with_its_cache(jit):
    run = both(exported("distilgpt2"), jit)
    slots = [f"{layer}.{kind}" for layer in range(6) for kind in ("key", "value")]
    past = {f"past.{slot}": np.zeros((1, 12, 0, 64), np.float32) for slot in slots}
    ids, total = np.array([[464, 3139, 286, 4881, 318]]), 5
    for _ in range(6):
        places = np.arange(total - ids.shape[1], total)[None]
        got, want = run(
            input_ids=ids, attention_mask=np.ones((1, total), np.int64), position_ids=places, **past
        )
        assert_close(got, want, 1e-4)
        ids, total = got["logits"][:, -1:].argmax(-1), total + 1
        assert ids.item() == want["logits"][0, -1].argmax()
        past = {f"past.{slot}": got[f"present.{slot}"] for slot in slots}


def test_whisper(jit):
    features = np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)
    prompt = np.array([[50258, 50259, 50359, 50363, 440]])
    assert_close(*both(exported("whisper"), jit)(input_features=features, decoder_input_ids=prompt), 1e-4)


def test_piper_voice_without_noise(jit):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    settings = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{voice}.json")).read_text("utf-8"))
    ids = np.array(
        [
            [
                number
                for sound in "^_h_ə_l_ˈ_o_ʊ_ _w_ˈ_ɜ_ː_l_d_$"
                for number in settings["phoneme_id_map"][sound]
            ]
        ]
    )
    run = both(hf_hub_download("rhasspy/piper-voices", voice), jit)
    got, want = run(input=ids, input_lengths=np.array([ids.shape[1]]), scales=np.array([0, 1, 0], np.float32))
    assert np.abs(want["output"]).max() > 0.05
    assert_close(got, want, 1e-3)


def test_kokoro(jit, tmp_path):
    """It takes the phase of bins that hold only rounding error, so both engines go on from one spectrum."""
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    style = np.float32(np.random.default_rng(0).standard_normal((1, 256)) / 10)
    ids = np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 0]])
    inputs = {"input_ids": ids, "style": style, "speed": np.float32([1])}
    assert np.isfinite(af.load(path, jit=jit)["main"](**inputs)["waveform"]).all()

    model = onnx.load(path)
    (transform,) = (node for node in model.graph.node if node.op_type == "STFT")
    fed, transform.output[0] = transform.output[0], "spectrum"
    model.graph.input.append(onnx.helper.make_tensor_value_info(fed, 1, [1, None, 11, 2]))
    model.graph.output.add(name="spectrum")
    onnx.save(model, tmp_path / "cut.onnx")
    spectrum = np.float32(np.random.default_rng(0).standard_normal((1, 5761, 11, 2)) / 10)
    got, want = both(tmp_path / "cut.onnx", jit)(**inputs, **{fed: spectrum})
    # The sines before the transform have phases of thousands of radians.
    assert_close({"spectrum": got.pop("spectrum")}, {"spectrum": want.pop("spectrum")}, 1e-2)
    assert_close(got, want, 1e-3)
