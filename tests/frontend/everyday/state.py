"""Functions that read settings, weights and files which change between calls."""

import argparse
import configparser
import contextlib
import contextvars
import json
import os
import runpy
import tempfile
import threading
import types
from collections import ChainMap, defaultdict, deque
from pathlib import Path
from unittest import mock

import numpy as np

X = np.array([0.5, -1.0, 2.0, 3.5])
TEMPERATURE = 1.0
CONFIG = {}
TABLE = None
TRAINING = True
PRECISION = contextvars.ContextVar("precision", default=3)


def case_global_temperature_annealed(wrap):
    global TEMPERATURE
    TEMPERATURE = 2.0

    @wrap
    def softmax(x):
        e = np.exp((x - x.max()) / TEMPERATURE)
        return e / e.sum()

    out = []
    for _ in range(4):
        out.append(softmax(X))
        TEMPERATURE *= 0.5
    return out


def _penalty(w):
    reg = CONFIG["loss"]["reg"]
    return reg["weight"] * (np.abs(w).sum() if reg["kind"] == "l1" else (w**2).sum())


def case_nested_config_read_by_helper(wrap):
    CONFIG["loss"] = {"reg": {"kind": "l2", "weight": 0.1}}
    loss = wrap(lambda w: w.mean() + _penalty(w))
    out = [loss(X)]
    CONFIG["loss"]["reg"]["kind"] = "l1"
    out.append(loss(X))
    CONFIG["loss"] = {"reg": {"kind": "l1", "weight": 0.7}}
    return [*out, loss(X)]


def case_optional_key_comes_and_goes(wrap):
    options = {}

    @wrap
    def activate(x):
        if "cap" in options:
            x = np.minimum(x, options["cap"])
        return x * options.get("gain", 1.0)

    out = [activate(X)]
    options.update(cap=1.0, gain=3.0)
    out.append(activate(X))
    del options["cap"]
    return [*out, activate(X)]


def case_argparse_flags_parsed_again(wrap):
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--signed", action="store_true")
    args = parser.parse_args([])
    step = wrap(lambda g: -args.lr * (np.sign(g) if args.signed else g))
    out = [step(X)]
    vars(args).update(lr=0.5)
    out.append(step(X))
    args = parser.parse_args(["--signed"])
    return [*out, step(X)]


def case_chainmap_overrides(wrap):
    defaults, overrides = {"scale": 1.0, "shift": 0.0}, {}
    settings = ChainMap(overrides, defaults)
    affine = wrap(lambda x: x * settings["scale"] + settings["shift"])
    out = [affine(X)]
    defaults["shift"] = 2.0
    out.append(affine(X))
    overrides["scale"] = -3.0
    out.append(affine(X))
    settings.maps.insert(0, {"shift": 9.0})
    return [*out, affine(X)]


def case_environment_scale(wrap):
    scale = wrap(lambda x: x * float(os.getenv("EVERYDAY_SCALE", "1")))
    with mock.patch.dict(os.environ):
        os.environ.pop("EVERYDAY_SCALE", None)
        out = [scale(X)]
        for value in ("2.5", "4"):
            os.environ["EVERYDAY_SCALE"] = value
            out.append(scale(X))
        del os.environ["EVERYDAY_SCALE"]
        return [*out, scale(X)]


def case_environment_scanned_by_prefix(wrap):
    @wrap
    def boost(x):
        return x + sum(float(v) for k, v in os.environ.items() if k.startswith("EVERYDAY_BOOST_"))

    out = [boost(X)]
    with mock.patch.dict(os.environ, EVERYDAY_BOOST_A="1.5"):
        out.append(boost(X))
        os.environ["EVERYDAY_BOOST_B"] = "4"
        out.append(boost(X))
    return [*out, boost(X)]


def case_closure_with_setter(wrap):
    def make_relu(slope):
        def set_slope(value):
            nonlocal slope
            slope = value

        return wrap(lambda x: np.where(x > 0, x, slope * x)), set_slope

    (first, set_first), (second, _) = make_relu(0.1), make_relu(0.2)
    out = [first(X), second(X)]
    set_first(0.9)
    return [*out, first(X), second(X)]


def case_eval_mode_context_manager(wrap):
    global TRAINING
    TRAINING = True

    @contextlib.contextmanager
    def evaluating():
        global TRAINING
        TRAINING = False
        yield
        TRAINING = True

    dropout = wrap(lambda x, keep: x * keep * 2 if TRAINING else x * 1.0)
    keep = np.array([True, False, False, True])
    out = [dropout(X, keep)]
    with evaluating():
        out.append(dropout(X, keep))
    return [*out, dropout(X, ~keep)]


def case_context_variable_precision(wrap):
    thirds = wrap(lambda x: np.round(x / 3, PRECISION.get()))
    out = [thirds(X)]
    token = PRECISION.set(1)
    try:
        out.append(thirds(X))
    finally:
        PRECISION.reset(token)
    return [*out, thirds(X)]


def case_thread_local_loss_scale(wrap):
    local = threading.local()
    scaled = wrap(lambda x: x * getattr(local, "scale", 1.0))
    out = [scaled(X)]
    local.scale = 128.0
    out.append(scaled(X))
    worker = threading.Thread(target=lambda: out.append(scaled(X)))
    worker.start()
    worker.join()
    return [*out, scaled(X)]


def case_lazy_global_table(wrap):
    global TABLE
    TABLE = None

    def get_table():
        global TABLE
        if TABLE is None:
            TABLE = np.linspace(0, 1, 4)
        return TABLE

    encode = wrap(lambda x: x + get_table())
    out = [encode(X), encode(X * 2)]
    TABLE = np.full(4, 7.0)
    out.append(encode(X))
    TABLE = None
    return [*out, encode(X), TABLE is None]


def case_small_weights_updated_in_place(wrap):
    w = np.ones(4)
    predict = wrap(lambda x: x @ (w / np.linalg.norm(w)))
    out = [predict(X)]
    w -= 0.1 * X
    out.append(predict(X))
    w[2] = 0.0
    return [*out, predict(X)]


def case_large_weights_with_one_entry_edited(wrap):
    w = np.random.default_rng(0).normal(size=(200, 200)) / 20
    x = np.linspace(-1, 1, 200)
    layer = wrap(lambda x: np.tanh(x @ w.T))
    out = [layer(x), layer(x)]
    w[137, 61] += 2.0
    out.append(layer(x))
    w[[3, 4]] = w[[4, 3]]
    return [*out, layer(x)]


def case_large_weights_summarised_inside(wrap):
    embeddings = np.random.default_rng(1).normal(size=(200, 200))
    centre = wrap(lambda x: (x - embeddings.mean(axis=0)) / float(np.abs(embeddings).max()))
    x = np.ones(200)
    out = [centre(x)]
    embeddings[71, 113] = 50.0
    out.append(centre(x))
    np.clip(embeddings, -1, 1, out=embeddings)
    return [*out, centre(x)]


def case_layers_are_views_of_flat_parameters(wrap):
    flat = np.linspace(-1, 1, 10)
    w, b = flat[:8].reshape(4, 2), flat[8:]
    forward = wrap(lambda x: x @ w + b)
    out = [forward(X)]
    flat *= 0.5
    out.append(forward(X))
    flat[::3] = 2.0
    return [*out, forward(X)]


def case_json_file_read_each_call(wrap):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "calibration.json"
        calibrate = wrap(lambda x: x * json.loads(path.read_text())["gain"])
        out = []
        for gain in (1.5, 2.5, 2.5, 3.5):
            path.write_text(json.dumps({"gain": gain}))
            out.append(calibrate(X))
        return out


def case_checkpoint_used_when_present(wrap):
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "bias.npy")
        predict = wrap(lambda x: x + (np.load(path) if os.path.exists(path) else 0.0))
        out = [predict(X)]
        for value in (1.0, 2.0):
            np.save(path, np.full(4, value))
            out.append(predict(X))
        os.remove(path)
        return [*out, predict(X)]


def case_memory_mapped_weights(wrap):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "weights.npy"
        np.save(path, np.ones(4))
        reader, writer = np.load(path, mmap_mode="r"), np.load(path, mmap_mode="r+")
        score = wrap(lambda x: (x * np.asarray(reader)).sum())
        out = [score(X)]
        for i in (0, 2):
            writer[i] = 5.0
            writer.flush()
            out.append(score(X))
        return out


def case_plugin_hot_reloaded(wrap):
    plugin = types.ModuleType("plugin")
    features = wrap(lambda x: plugin.transform(x) + plugin.OFFSET)
    out = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "plugin.py"
        for offset, body in [(0, "x * 2"), (0, "x * 3"), (5, "x * 3")]:
            path.write_text(f"OFFSET = {offset}\ndef transform(x):\n    return {body}\n")
            vars(plugin).update(runpy.run_path(str(path), run_name="plugin"))
            out.append(features(X))
    return out


def case_notebook_autoreload_swaps_code(wrap):
    def feature(x, power=2):
        return x**power

    def edited(x, power=2):
        return x**power - x

    model = wrap(lambda x: feature(x).sum())
    out = [model(X)]
    feature.__code__ = edited.__code__
    out.append(model(X))
    feature.__defaults__ = (3,)
    return [*out, model(X)]


def case_ini_settings(wrap):
    ini = configparser.ConfigParser()
    ini.read_string("[DEFAULT]\nlimit = 1.0\n[clip]\n")
    clip = wrap(lambda x: np.minimum(x, ini.getfloat("clip", "limit")))
    out = [clip(X)]
    ini["DEFAULT"]["limit"] = "2.5"
    out.append(clip(X))
    ini.set("clip", "limit", "0.25")
    return [*out, clip(X)]


def case_rolling_baseline_in_deque(wrap):
    recent = deque([1.0], maxlen=2)
    advantage = wrap(lambda reward: reward - sum(recent) / len(recent))
    out = []
    for value in (3.0, 8.0, -2.0, 0.0):
        out.append(advantage(X))
        recent.append(value)
    return out


def case_defaultdict_gains_keys_on_reading(wrap):
    bias = defaultdict(float, alice=1.0)
    rate = wrap(lambda x, user: x + bias[user], static=["user"])
    out = [rate(X, "alice"), rate(X, "bob")]
    bias["bob"] += 0.5
    out.append(rate(X, "bob"))
    bias.clear()
    return [*out, rate(X, "alice"), dict(bias)]


def case_frozen_layers_in_a_set(wrap):
    frozen = {"encoder"}
    update = wrap(lambda params: {k: v * (1.0 if k in frozen else 0.9) for k, v in params.items()})
    params = {"encoder": X, "head": X + 1}
    out = [update(params)]
    frozen.symmetric_difference_update({"encoder", "head"})
    out.append(update(params))
    frozen.clear()
    return [*out, update(params)]
