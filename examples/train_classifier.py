"""Trains a small network to read handwritten digits, and saves it.

    python examples/train_classifier.py digits.afb

The data is scikit-learn's copy of Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

import asyncflow as af

PIXELS, HIDDEN, CLASSES = 64, 48, 10
EPOCHS, BATCH_SIZE, LEARNING_RATE = 30, 32, 0.2

rng = np.random.default_rng(0)
variables = {
    "w1": af.Variable(rng.normal(0, PIXELS**-0.5, (PIXELS, HIDDEN)).astype("float32")),
    "b1": af.Variable(np.zeros(HIDDEN, "float32")),
    "w2": af.Variable(rng.normal(0, HIDDEN**-0.5, (HIDDEN, CLASSES)).astype("float32")),
    "b2": af.Variable(np.zeros(CLASSES, "float32")),
}


def current_weights():
    return {name: variable.read() for name, variable in variables.items()}


def log_probabilities(weights, pixels):
    hidden = np.maximum(pixels / 16 @ weights["w1"] + weights["b1"], 0)
    scores = hidden @ weights["w2"] + weights["b2"]
    scores = scores - scores.max(axis=1, keepdims=True)
    return scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))


def loss(weights, pixels, digits):
    return -np.take_along_axis(log_probabilities(weights, pixels), digits[:, None], axis=1).mean()


@af.function
def train_step(pixels, digits):
    value, gradients = af.value_and_grad(loss)(current_weights(), pixels, digits)
    for name, variable in variables.items():
        variable.assign_add(-LEARNING_RATE * gradients[name])
    return value


@af.function
def classify(pixels):
    scores = log_probabilities(current_weights(), pixels)
    return {"digit": scores.argmax(axis=1), "probabilities": np.exp(scores)}


def main(path):
    pixels, digits = load_digits(return_X_y=True)
    pixels = pixels.astype("float32")
    held_out, training = np.split(rng.permutation(len(digits)), [360])

    train_step.trace(af.Spec(["n", PIXELS], "float32"), af.Spec(["n"], "int64"))
    for epoch in range(1, EPOCHS + 1):
        batches = np.array_split(rng.permutation(training), len(training) // BATCH_SIZE)
        losses = [train_step(pixels[batch], digits[batch]) for batch in batches]
        if epoch % 10 == 0:
            print(f"epoch {epoch}: loss {np.mean(losses):.3f}")

    af.save(path, {"classify": classify.trace(af.Spec(["n", PIXELS], "float32"))})
    predicted = af.load(path)["classify"](pixels[held_out])["digit"]
    print(f"{path}: accuracy {np.mean(predicted == digits[held_out]):.3f} on {len(held_out)} held-out images")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "digits.afb")
