"""Models from TensorFlow's own converter agree with LiteRT's reference kernels."""

import itertools

import numpy as np
import pytest

import asyncflow as af
from tests.importers.tflite.cases import reference_interpreter

pytestmark = pytest.mark.tensorflow

MODELS = {
    "mobilenet_v2": ["float16", "int8"],
    "mobilenet_v3": ["float", "int8"],
    "unet": ["float", "int8"],
    "transformer": ["float", "dynamic", "int8"],
    "temporal_convolutions": ["sparse", "int8", "int16"],
    "fused_lstm": ["float", "dynamic", "int8"],
    "gru_loop": ["float"],
    "lstm_of_any_batch": ["flex"],
    "video": ["float"],
    "spectrogram": ["float"],
    "detector": ["float"],
    "greedy_decoder": ["float"],
    "recommender": ["dynamic"],
    "vocabulary": ["float"],
    "running_statistics": ["float"],
    "any_rank": ["float"],
}


def converted(folder, module, calls, form):
    import tensorflow as tf

    tf.saved_model.save(module, str(folder), {name: getattr(module, name) for name in calls})
    converter, sets = tf.lite.TFLiteConverter.from_saved_model(str(folder)), tf.lite.OpsSet
    if form == "flex":
        converter.target_spec.supported_ops = [sets.TFLITE_BUILTINS, sets.SELECT_TF_OPS]
        converter._experimental_lower_tensor_list_ops = False
    elif form != "float":
        optimise = tf.lite.Optimize
        converter.optimizations = [optimise.EXPERIMENTAL_SPARSITY if form == "sparse" else optimise.DEFAULT]
    if form == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if form in ("int8", "int16"):
        converter.representative_dataset = lambda: calls["serving_default"]
    if form == "int16":
        converter.target_spec.supported_ops = [
            sets.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        ]
    return converter.convert()


def answers(content, module, calls, form):
    """LiteRT can't run Flex ops, so TensorFlow answers for those."""
    interpreter = None if form == "flex" else reference_interpreter(content)
    for name, arguments in calls.items():
        function = interpreter.get_signature_runner(name) if interpreter else getattr(module, name)
        for given in arguments:
            yield name, given, function(**given)
            if interpreter:
                interpreter.reset_all_variables()


def shuffled(arguments, count):
    """Other inputs from the same distribution, as the model's scales were fitted to it."""
    random = np.random.default_rng(0)
    for given in itertools.islice(itertools.cycle(arguments), count):
        yield {key: random.permutation(x.ravel()).reshape(x.shape) for key, x in given.items()}


@pytest.mark.parametrize(("name", "form"), [(name, form) for name in MODELS for form in MODELS[name]])
def test_a_converted_model_agrees_with_litert(name, form, tmp_path):
    from tests.importers.tflite import models

    models.keras.utils.set_random_seed(0)
    module, calls = getattr(models, name)()
    content = converted(tmp_path / "source", module, calls, form)
    (tmp_path / "model.tflite").write_bytes(content)
    loaded = af.load(tmp_path / "model.tflite")
    if form in ("dynamic", "int8", "int16"):
        calls = {signature: list(shuffled(arguments, 200)) for signature, arguments in calls.items()}
    differences = []
    for signature, arguments, wanted in answers(content, module, calls, form):
        results = loaded[signature](**arguments)
        assert results.keys() == wanted.keys()
        for key, want in wanted.items():
            want = np.asarray(want)
            assert (results[key].dtype, results[key].shape) == (want.dtype, want.shape)
            slack = 0
            if form == "dynamic":
                # A last bit can move an activation by a whole step. In a few rows, that is allowed to
                # matter as much as quantising does.
                slack = np.abs(want - getattr(module, signature)(**arguments)[key]).max()
                differences += np.abs(results[key] - want).ravel().tolist()
            np.testing.assert_allclose(results[key], want, rtol=1e-3, atol=1e-4 + slack)
    assert form != "dynamic" or np.median(differences) < 1e-4
