"""Exports the models of `benchmarks.tensorflow_import`, with inputs for them. This needs TensorFlow."""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

random = np.random.default_rng(0)
BATCHES = (1, 32)
COUNTRIES = [f"country {number}" for number in range(200)]


def _weights(*shape: int) -> tf.Variable:
    return tf.Variable(random.standard_normal(shape, np.float32) * shape[0] ** -0.5)


def small_keras(folder: Path) -> list[dict[str, np.ndarray]]:
    layers = keras.layers
    hidden = layers.Dense(128, "relu"), layers.Dropout(0.2), layers.Dense(64, "relu")
    model = keras.Sequential([keras.Input((32,), name="features"), *hidden, layers.Dense(10, "softmax")])
    model.export(folder, verbose=False)
    return [{"features": random.standard_normal((batch, 32), np.float32)} for batch in BATCHES]


def _example() -> bytes:
    example = tf.train.Example()
    feature = example.features.feature
    feature["age"].float_list.value.append(random.random())
    feature["position"].float_list.value.extend(random.random(2))
    feature["country"].bytes_list.value.append(random.choice(COUNTRIES).encode())
    feature["tags"].bytes_list.value.extend(
        b"tag %d" % tag for tag in random.integers(5000, size=random.integers(7))
    )
    feature["clicks"].int64_list.value.extend(random.integers(10_000, size=random.integers(11)))
    return example.SerializeToString()


def wide_and_deep(folder: Path) -> list[dict[str, np.ndarray]]:
    """Serialised Examples in: dense features, a vocabulary, hashed tags, and two embedding bags."""
    model = tf.Module()
    numbers = tf.lookup.KeyValueTensorInitializer(COUNTRIES, np.arange(1, len(COUNTRIES) + 1))
    model.countries = tf.lookup.StaticHashTable(numbers, 0)
    model.wide, model.tags = _weights(10_000, 1), _weights(1000, 16)
    model.hidden, model.out = _weights(len(COUNTRIES) + 20, 64), _weights(64, 1)
    features = {
        "age": tf.io.FixedLenFeature([1], tf.float32, [0.35]),
        "position": tf.io.FixedLenFeature([2], tf.float32),
        "country": tf.io.FixedLenFeature([], tf.string, "unknown"),
        "tags": tf.io.VarLenFeature(tf.string),
        "clicks": tf.io.VarLenFeature(tf.int64),
    }

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        given = tf.io.parse_example(examples, features)
        tags = given["tags"].with_values(tf.strings.to_hash_bucket_fast(given["tags"].values, 1000))
        bag = tf.nn.safe_embedding_lookup_sparse(model.tags, tags, combiner="mean")
        country = tf.one_hot(model.countries.lookup(given["country"]), len(COUNTRIES) + 1)
        deep = tf.nn.relu(tf.concat([given["age"], given["position"], country, bag], 1) @ model.hidden)
        wide = tf.nn.safe_embedding_lookup_sparse(model.wide, given["clicks"], combiner="sum")
        return {"probability": tf.sigmoid(deep @ model.out + wide)}

    tf.saved_model.save(model, str(folder), serve)
    return [{"examples": np.array([_example() for _ in range(batch)], object)} for batch in BATCHES]


if __name__ == "__main__":
    for export in (small_keras, wide_and_deep):
        home = Path(sys.argv[1], export.__name__)
        for size, inputs in zip(BATCHES, export(home)):
            (home / f"inputs{size}.pickle").write_bytes(pickle.dumps(inputs))
