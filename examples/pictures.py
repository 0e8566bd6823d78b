"""Classifies a folder of pictures with ResNet-50 and the batch runner.

    python examples/pictures.py PHOTOS/ labels.csv

It needs the `torch`, `images` and `batch` extras, and `transformers`. The first run downloads the model
(100 MB) and writes classifier.afb, which needs neither PyTorch nor this script:

    asyncflow batch classifier.afb PHOTOS/ --format files --keep path -o labels.csv
"""

import sys
from pathlib import Path

import numpy as np

import asyncflow as af
from asyncflow import batch

FILE = Path("classifier.afb")
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def convert() -> None:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    resnet = af.from_torch(model, pixel_values=af.Spec(["n", 3, 224, 224], "float32"))
    labels = np.array([label for _, label in sorted(model.config.id2label.items())])

    @af.function
    def classify(data):
        pixels = af.decode_image(data, size=(256, 256))[:, 16:240, 16:240].astype(np.float32) / 255
        logits = resnet(((pixels - MEAN) / DEVIATION).transpose(0, 3, 1, 2))["logits"]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return {"label": labels[logits.argmax(axis=1)], "chance": 1 / odds.sum(axis=1)}

    af.save(FILE, classify.trace(af.Spec(["n"], "string")))


if __name__ == "__main__":
    folder, output = sys.argv[1:]
    if not FILE.exists():
        convert()
    print(batch.run(FILE, folder, output, format="files", keep=["path"], rejects="unreadable.csv"))
