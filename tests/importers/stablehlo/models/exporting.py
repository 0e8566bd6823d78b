"""`python -m tests.importers.stablehlo.models.exporting FOLDER [NAME ...]` saves models, with JAX's answers.

It is a process of its own because Keras settles its backend when it is first imported.
"""

import importlib
import json
import os
import sys
from pathlib import Path

import numpy as np

MODELS = {
    "plain": ["cached_decoder", "routed_experts", "message_passing", "kalman_filter", "keyword_spotter"],
    "with_flax": ["vision_transformer", "residual_network", "masked_tagger", "denoising_unet", "rotary_llm"],
    "with_keras": [
        "translator", "recurrent_classifier", "segmenter", "video_forecaster", "quantised_ranker",
    ],
    "further": [
        "selective_state_space", "beam_search", "viterbi_tagger", "box_detector", "hamiltonian_flow",
        "gaussian_process", "shifted_windows", "radiance_field", "boosted_forest", "audio_codec",
        "speech_recogniser", "twin_network",
    ],
}  # fmt: skip


def floats(*shape, scale=1.0):
    return (scale * np.random.default_rng(sum(shape)).normal(size=shape)).astype(np.float32)


def ids(limit, *shape):
    return np.random.default_rng(sum(shape)).integers(0, limit, shape, np.int32)


def save(folder, function, parameters, shapes, calls, **options):
    """`function(parameters, **inputs)` gives a dict. Returns each call's inputs and outputs."""
    import jax
    import tensorflow as tf
    from jax.experimental import jax2tf

    names, module = list(shapes), tf.Module()
    leaves, tree = jax.tree.flatten(parameters)
    module.weights = [tf.Variable(leaf) for leaf in leaves]
    converted = jax2tf.convert(
        lambda leaves, *inputs: function(tree.unflatten(leaves), **dict(zip(names, inputs))),
        polymorphic_shapes=[None, *shapes.values()],
        **{"with_gradient": False, **options},
    )
    specs = [
        tf.TensorSpec(
            [int(size) if size.isdigit() else None for size in shapes[name].split(",") if size], x.dtype, name
        )
        for name, x in calls[0].items()
    ]
    serve = tf.function(lambda *inputs: converted(list(module.weights), *inputs), autograph=False)
    tf.saved_model.save(module, str(folder), serve.get_concrete_function(*specs))
    return [(call, jax.jit(function)(parameters, **call)) for call in calls]


def _encoded(tensors):
    arrays = {name: np.asarray(x) for name, x in tensors.items()}
    return {
        name: {"dtype": x.dtype.name, "shape": x.shape, "data": x.ravel().tolist()}
        for name, x in arrays.items()
    }


def main(parent, *chosen):
    # Without tracebacks, the files hold no path of the machine that wrote them.
    os.environ.update(KERAS_BACKEND="jax", TF_CPP_MIN_LOG_LEVEL="3", JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0")
    for family, names in MODELS.items():
        for name in (name for name in names if name in chosen or not chosen):
            folder = Path(parent, name)
            answers = getattr(importlib.import_module(f"{__package__}.{family}"), name)(folder / "model")
            calls = [
                {"signature": "serving_default", "inputs": _encoded(inputs), "outputs": _encoded(outputs)}
                for inputs, outputs in answers
            ]
            case = {"model": "model", "rtol": 2e-4, "atol": 2e-5, "calls": calls}
            (folder / "case.json").write_text(json.dumps(case))


if __name__ == "__main__":
    main(*sys.argv[1:])
