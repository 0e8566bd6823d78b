"""Converts the TFLite models of `benchmarks.layers`, which have random weights. This needs TensorFlow."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras

layers = keras.layers
random = np.random.default_rng(0)


def _converted(module: tf.Module, function: object, shape: tuple[int | None, ...], in_int8: bool) -> bytes:
    traced = tf.function(function).get_concrete_function(tf.TensorSpec(shape, name="x"))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], module)
    if in_int8:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: [[random.standard_normal(shape, np.float32)]] * 4
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
        converter._experimental_variable_quantization = True
    return converter.convert()


def wake_word() -> bytes:
    """A frame of 40 features at a call. Each layer keeps the frames that its window still needs."""
    module = tf.Module()
    module.stack = [
        layers.Conv2D(width, (taps, 1), activation="relu")
        for taps, width in [(5, 32)] + [(3, 24), (1, 32), (5, 24), (1, 64)] * 3
    ]
    module.head = layers.Dense(1, "sigmoid")
    widths = [40, *(layer.filters for layer in module.stack)]
    lengths = [*(layer.kernel_size[0] - 1 for layer in module.stack), 73]
    module.pasts = {
        str(at): tf.Variable(tf.zeros((1, length, 1, width)))
        for at, (length, width) in enumerate(zip(lengths, widths))
        if length
    }

    def remembered(at: int, x: tf.Tensor) -> tf.Tensor:
        if str(at) in module.pasts:
            x = tf.concat([module.pasts[str(at)], x], 1)
            module.pasts[str(at)].assign(x[:, 1:])
        return x

    def step(x: tf.Tensor) -> tf.Tensor:
        for at, layer in enumerate(module.stack):
            x = layer(remembered(at, x))
        return module.head(tf.reshape(remembered(len(module.stack), x), (1, -1)))

    return _converted(module, step, (1, 1, 1, 40), in_int8=True)


def dilated() -> bytes:
    """For images of any size. The converter spells a dilation as moves between space and the batch."""
    stack = [
        layers.Conv2D(32, 3, padding="same", dilation_rate=rate, activation="relu") for rate in (2, 4, 6)
    ]
    network = keras.Sequential([keras.Input((None, None, 8)), *stack])
    return _converted(network, lambda x: network(x), (None, None, None, 8), in_int8=False)


def mobilenet_v2() -> bytes:
    network, shape = (
        keras.applications.MobileNetV2(weights=None, classifier_activation=None),
        (1, 224, 224, 3),
    )
    # Batch norms take the statistics of a sample, so that the signal survives the random weights.
    for layer in network.submodules:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    network(random.standard_normal(shape, np.float32), training=True)
    return _converted(network, lambda x: network(x), shape, in_int8=True)


if __name__ == "__main__":
    name, path = sys.argv[1:]
    keras.utils.set_random_seed(0)
    Path(path).write_bytes({each.__name__: each for each in (wake_word, dilated, mobilenet_v2)}[name]())
