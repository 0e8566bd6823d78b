"""Writes `scorer/`, a Keras model of the chance of a click. It is checked in: only this needs TensorFlow.

The clicks are simulated, from how well an article fits the query and how popular it is.
"""

from pathlib import Path

import keras
import numpy as np

keras.utils.set_random_seed(0)
chance = np.random.default_rng(0)
similarity, click_rate = chance.uniform(-0.1, 0.9, (20_000, 1)), chance.beta(1, 8, (20_000, 1))
clicked = chance.random((20_000, 1)) < 1 / (1 + np.exp(4 - 8 * similarity - 4 * click_rate))

inputs = {name: keras.Input([1], name=name) for name in ("similarity", "click_rate")}
hidden = keras.layers.Dense(8, "tanh")(keras.layers.Concatenate()(list(inputs.values())))
model = keras.Model(inputs, {"click": keras.layers.Dense(1, "sigmoid")(hidden)})
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
model.fit({"similarity": similarity, "click_rate": click_rate}, {"click": clicked}, 256, epochs=10, verbose=0)
model.export(Path(__file__).parent / "scorer", verbose=False)
