"""Trains and exports the two SavedModels beside this file, and records what TensorFlow answers with them.

This is the part that a TF Serving user has already. It needs tensorflow and tensorflow-serving-api.
"""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

HERE = Path(__file__).parent
# Kilometres to go, kilograms, and the hour of the order.
PARCELS = [[12.0, 0.4, 9.0], [640.0, 2.5, 17.0], [880.0, 21.0, 22.0]]


def trained(epochs: int) -> keras.Model:
    """Predicts whether a parcel will be late, from a made-up history."""
    keras.utils.set_random_seed(0)
    history = np.random.default_rng(0).uniform(0, [1000, 30, 24], (4000, 3))
    late = history @ [0.004, 0.05, 0.1] + np.random.default_rng(1).normal(size=4000) > 4.5
    scaling = keras.layers.Normalization()
    scaling.adapt(history)
    layers = [scaling, keras.layers.Dense(8, "relu"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input([3]), *layers])
    model.compile("adam", "binary_crossentropy")
    model.fit(history, late, epochs=epochs, verbose=0)
    return model


def export(model: keras.Model, folder: Path) -> None:
    def regress(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        features = {name: tf.io.FixedLenFeature([], tf.float32) for name in ("km", "kg", "hour")}
        parsed = tf.io.parse_example(inputs, features)
        return {"outputs": model(tf.stack([parsed[name] for name in features], axis=1))}

    archive = keras.export.ExportArchive()
    archive.track(model)
    parcels = tf.TensorSpec([None, 3], tf.float32, "parcel")
    archive.add_endpoint("serving_default", lambda parcel: {"late": model(parcel)}, [parcels])
    archive.add_endpoint("regress", regress, [tf.TensorSpec([None], tf.string, "inputs")])
    shutil.rmtree(folder, ignore_errors=True)
    archive.write_out(str(folder), verbose=False)

    log = prediction_log_pb2.PredictionLog()
    log.predict_log.request.inputs["parcel"].CopyFrom(tf.make_tensor_proto(PARCELS, tf.float32))
    (folder / "assets.extra").mkdir()
    with tf.io.TFRecordWriter(str(folder / "assets.extra" / "tf_serving_warmup_requests")) as writer:
        writer.write(log.SerializeToString())


if __name__ == "__main__":
    answers = {}
    for version, epochs in ((1, 3), (2, 20)):
        export(trained(epochs), folder := HERE / "parcels" / str(version))
        loaded = tf.saved_model.load(str(folder))
        late = loaded.signatures["serving_default"](parcel=tf.constant(PARCELS))["late"]
        answers[version] = late.numpy().ravel().tolist()
    (HERE / "answers.json").write_text(json.dumps({"parcels": PARCELS, "late": answers}) + "\n")
