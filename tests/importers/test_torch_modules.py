"""`af.from_torch`, against the modules themselves."""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import asyncflow as af
from asyncflow.frontend.interface import Interface

TOKENS, ROWS = af.Spec(["n", "length"], "int64"), af.Spec(["n", 4], "float32")


def module(forward, **layers):
    import torch

    made = type("Made", (torch.nn.Module,), {"forward": forward})()
    for name, layer in layers.items():
        made.add_module(name, layer)
    return made


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-4, strict=True)


def test_without_pytorch_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    monkeypatch.delitem(sys.modules, "asyncflow.importers.torch_modules", raising=False)
    monkeypatch.delattr("asyncflow.importers.torch_modules", raising=False)
    with pytest.raises(af.Error, match=r"\[torch\]"):
        af.from_torch(object(), ROWS)


@pytest.mark.pretrained
def test_arguments_and_results_keep_their_names_and_nesting(tmp_path):
    import torch

    def forward(self, features, unused, scale=1.0, *, shift):
        hidden = self.drop(self.dense(features["x"])) * scale + shift
        return {"hidden": hidden, "both": (hidden.sum(1), features["ids"] + 1), "cache": None}

    model = module(forward, dense=torch.nn.Linear(4, 3), drop=torch.nn.Dropout())
    f = af.from_torch(model, {"x": ROWS, "ids": TOKENS}, ROWS, scale=2.0, shift=af.Spec([], "float32"))
    assert model.training and model.drop.training
    af.save(tmp_path / "f.afb", f)
    for rows in (1, 5):
        x, ids = torch.randn(rows, 4), torch.ones(rows, rows, dtype=torch.int64)
        ours = af.load(tmp_path / "f.afb")["main"]({"x": x.numpy(), "ids": ids.numpy()}, x.numpy(), shift=1.0)
        theirs = model.eval()({"x": x, "ids": ids}, x, 2.0, shift=1.0)
        assert list(ours) == ["hidden", "both"]
        for pair in zip([ours["hidden"], *ours["both"]], [theirs["hidden"], *theirs["both"]]):
            assert_close(*pair)


@pytest.mark.pretrained
def test_an_image_model_may_leave_its_height_and_width_free():
    import torch

    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 7, 2), torch.nn.BatchNorm2d(4), torch.nn.MaxPool2d(4))
    f, x = af.from_torch(model, af.Spec([None, 3, None, None], "float32")), torch.randn(1, 3, 40, 50)
    assert_close(f(x.numpy()), model.eval()(x))


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: sum(row for row in x), "other sizes"),
        (lambda self, x: x if x.sum() > 0 else -x, "can't export"),
        (lambda self, x: x + np.random.rand(), "another result|can't export"),
        (lambda self, x: x if x.shape[0] > 2 else -x, "other sizes"),
        (lambda self, x: x.reshape(7, 4), "fails on arguments that the specs allow"),
        (lambda self, x, y: x + y, "missing a required argument: 'y'"),
    ],
)
def test_a_module_that_the_export_would_change_is_refused(forward, message):
    with pytest.raises(af.Error, match=message):
        af.from_torch(module(forward), ROWS)


@pytest.mark.pretrained
def test_a_size_that_would_take_another_branch_is_an_error_not_a_wrong_answer():
    f = af.from_torch(module(lambda self, x: x + 1 if x.shape[1] <= 100 else -x), TOKENS)
    assert f(np.ones((1, 1), int)).tolist() == [[2]]
    with pytest.raises(af.OpError, match="sizes from 0 to 100 on axis 1"):
        f(np.ones((1, 101), int))


@pytest.mark.pretrained
@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_a_reranker_over_several_candidates_for_each_row_is_batched(family):
    import torch
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(transformers, f"{family}Config")(vocab_size=50, num_labels=1, **sizes)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    f = af.from_torch(model, input_ids=TOKENS, attention_mask=TOKENS)

    @af.function
    def rerank(ids):
        flat = ids.reshape(-1, ids.shape[2])
        return f(flat, (flat > 1).astype(np.int64))["logits"].reshape(ids.shape[:2])

    ids = torch.randint(2, 50, (2, 3, 7)).index_fill(2, torch.tensor([6]), 1)
    rerank.trace(af.Spec(["n", "k", "length"], "int64"))
    assert_close(rerank(ids.numpy()), model(ids.flatten(0, 1), ids.flatten(0, 1) > 1).logits.reshape(2, 3))
    assert Interface(rerank).why_not_per_row is None


@pytest.mark.pretrained
def test_the_example_labels_a_folder_of_pictures(tmp_path):
    import torch
    from PIL import Image
    from sklearn.datasets import load_sample_image
    from transformers import AutoModelForImageClassification

    (tmp_path / "photos").mkdir()
    Image.fromarray(load_sample_image("flower.jpg")).save(tmp_path / "photos/flower.jpg")
    (tmp_path / "photos/broken.jpg").write_text("not a picture")
    example = Path(__file__).parents[2] / "examples/pictures.py"
    subprocess.run([sys.executable, example, "photos", "labels.csv"], cwd=tmp_path, check=True)
    (row,) = csv.DictReader((tmp_path / "labels.csv").read_text().splitlines())
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    pixels = np.array(Image.open(tmp_path / row["path"]).resize((256, 256), Image.BILINEAR))[16:240, 16:240]
    pixels = torch.tensor((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    chance, label = model(pixels.permute(2, 0, 1)[None]).logits.softmax(1)[0].detach().max(0)
    assert row["label"] == model.config.id2label[int(label)]
    assert float(row["chance"]) == pytest.approx(float(chance), abs=1e-4)
    assert "broken.jpg" in (tmp_path / "unreadable.csv").read_text()
