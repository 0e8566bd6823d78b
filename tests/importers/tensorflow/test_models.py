"""Whole models, freshly exported, agree with TensorFlow."""

import importlib

import numpy as np
import pytest

pytestmark = pytest.mark.tensorflow

MODELS = {
    "perception": [
        "encoded_image_classifier", "keyword_spotter", "segmenter_of_any_size", "anchor_detector",
        "half_precision_vision_transformer", "video_forecaster", "saliency_map", "handwriting_reader",
    ],
    "records": [
        "beam_search", "two_tower_retrieval", "feature_columns", "graph_attention", "kalman_filter",
        "sampled_mixture_of_experts", "name_matcher",
    ],
}  # fmt: skip


@pytest.fixture
def numbers():
    import keras
    import tf_keras

    from tests.importers.tensorflow.ops.building import Numbers

    for library in (keras, tf_keras):
        library.utils.set_random_seed(0)
    return Numbers("models")


@pytest.mark.parametrize(("family", "name"), [(family, name) for family in MODELS for name in MODELS[family]])
def test_a_model_agrees(family, name, numbers, tmp_path):
    from tests.importers.tensorflow.models.exporting import answers, assert_agrees, eager_answers

    export, folder = (
        getattr(importlib.import_module(f"{__package__}.models.{family}"), name),
        str(tmp_path / "model"),
    )
    # A session can't restore a Keras 3 model that `tf.saved_model.save` wrote.
    oracle = eager_answers if name == "encoded_image_classifier" else answers
    assert_agrees(folder, export(folder, numbers), 5e-3 if "half_precision" in name else 2e-4, oracle)


@pytest.mark.parametrize("name", ["MobileNetV2", "EfficientNetB0", "ResNet50"])
def test_a_full_size_keras_application_agrees(name, numbers, tmp_path):
    import keras

    from tests.importers.tensorflow.models.exporting import assert_agrees

    network = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    images = numbers.between(0, 255, 3, 224, 224, 3) * np.float32([0.2, 0.6, 1])[:, None, None, None]
    # With the statistics of a sample, the signal survives the random weights.
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    network(images, training=True)
    network.export(tmp_path / "model", verbose=False)
    calls = [{network.input.name: batch} for batch in (images[:2], images[2:])]
    (logits,) = assert_agrees(str(tmp_path / "model"), calls, 2e-3)[0].values()
    assert np.abs(logits[0] - logits[1]).mean() > 0.01
