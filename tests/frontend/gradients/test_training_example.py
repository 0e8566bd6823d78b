"""The example trains a classifier that works once it is saved."""

import runpy
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import asyncflow as af

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_classifier.py"


def test_the_saved_classifier_reads_digits(tmp_path, capsys):
    runpy.run_path(str(EXAMPLE))["main"](tmp_path / "digits.afb")
    assert float(capsys.readouterr().out.split("accuracy ")[1].split()[0]) > 0.95
    pixels, digits = load_digits(return_X_y=True)
    predicted = af.load(tmp_path / "digits.afb")["classify"](pixels.astype("float32"))["digit"]
    assert np.mean(predicted == digits) > 0.95
