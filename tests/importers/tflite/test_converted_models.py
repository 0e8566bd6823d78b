"""Models from TensorFlow's own converter agree with LiteRT's reference kernels."""

import copy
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


def cut_at_products(content):
    """Two copies of a dynamically quantised model, which also give each product's input as an output.

    In the second, the product takes that value from an input of the same name instead.
    """
    from ai_edge_litert import schema_py_generated as schema
    from tensorflow.lite.tools.flatbuffer_utils import convert_object_to_bytearray

    for is_fed in (False, True):
        model = schema.ModelT.InitFromPackedBuf(content, 0)
        (graph,), (signature,) = model.subgraphs, model.signatureDefs
        products = [
            op
            for op in graph.operators
            if model.operatorCodes[op.opcodeIndex].builtinCode == schema.BuiltinOperator.FULLY_CONNECTED
            and graph.tensors[op.inputs[1]].type == schema.TensorType.INT8
        ]
        for at, op in enumerate(products):
            name, source = f"product_{at}", op.inputs[0]
            graph.outputs = [*graph.outputs, source]
            signature.outputs.append(schema.TensorMapT(name, source))
            if is_fed:
                op.inputs, graph.inputs = (
                    [len(graph.tensors), *op.inputs[1:]],
                    [*graph.inputs, len(graph.tensors)],
                )
                signature.inputs.append(schema.TensorMapT(name, len(graph.tensors)))
                graph.tensors.append(copy.copy(graph.tensors[source]))
        yield bytes(convert_object_to_bytearray(model))


def loaded(content, folder):
    (folder / "model.tflite").write_bytes(content)
    return af.load(folder / "model.tflite")


def assert_close(results, wanted):
    assert results.keys() == wanted.keys()
    for key, want in wanted.items():
        np.testing.assert_allclose(results[key], np.asarray(want), rtol=1e-3, atol=1e-4, strict=True)


def check_between_products(content, calls, folder):
    """A last bit can move an activation by a whole step, so LiteRT's products are given our inputs."""
    showing, fed = cut_at_products(content)
    whole, ours = (loaded(each, folder)["serving_default"] for each in (content, showing))
    interpreter = reference_interpreter(fed)
    theirs = interpreter.get_signature_runner()
    for arguments in calls:
        results = ours(**arguments) | whole(**arguments)
        inputs = {name: value for name, value in results.items() if name.startswith("product_")}
        assert_close(results, theirs(**arguments, **inputs))
        interpreter.reset_all_variables()


@pytest.mark.parametrize(("name", "form"), [(name, form) for name in MODELS for form in MODELS[name]])
def test_a_converted_model_agrees_with_litert(name, form, tmp_path):
    from tests.importers.tflite import models

    models.keras.utils.set_random_seed(0)
    module, calls = getattr(models, name)()
    content = converted(tmp_path / "source", module, calls, form)
    if form in ("dynamic", "int8", "int16"):
        calls = {signature: list(shuffled(arguments, 200)) for signature, arguments in calls.items()}
    if form == "dynamic":
        return check_between_products(content, calls["serving_default"], tmp_path)
    ours = loaded(content, tmp_path)
    for signature, arguments, wanted in answers(content, module, calls, form):
        assert_close(ours[signature](**arguments), wanted)
