"""The readers of what isn't a model, in the form that `readers` wants: each ends by giving no signatures."""

import io
import json

import numpy as np
import PIL.Image

import asyncflow as af
from asyncflow import batch
from asyncflow.serving.models.triton_config import config_in
from tests.frontend.test_tokenizer import definition
from tests.serving.test_triton_config import FULL

_SCORE = af.function(lambda x, day, name: (x + day, name), jit=False)
_SCORE.trace(af.Spec(["n"], "float32"), af.Spec(["n"], "int64"), af.Spec(["n"], "string"))
_DECODE = af.function(lambda data: af.decode_image(data, size=(4, 4)), jit=False)
TABLES = {
    "csv": [
        b"x,day,name\n1,2026-02-13,a\n",
        b'Title\n\nX;Day;Name\r\n"1.234,5";13.02.2026 10:00;"a ""b""\nc"\r\n;;\r\n2,5;May 1, 2026;=1\r\n',
        b"\xef\xbb\xbfx\tday\tname\n1e3\t2026-02-13T01:02:03+01:00\t[1]\nnan\t2/13/2026 1:00 PM\t\xc3\xa9\n",
    ],
    "jsonl": [
        b'{"x": 1, "day": "2026-02-13", "name": "a"}\n',
        b'{"x": NaN, "day": 3, "name": "\\u00e9", "b": {"a": [null]}}\n\n{"x": 2.5, "day": 4, "name": ""}\n',
    ],
}


def table(suffix):
    def score(data, folder):
        (folder / f"in.{suffix}").write_bytes(data)
        options = {"keep": "*", "time_unit": "s", "overwrite": True, "progress": False}
        rejects = folder / "rejects.csv" if len(data) % 2 else None
        summary = batch.run(
            _SCORE, folder / f"in.{suffix}", folder / "out.parquet", rejects=rejects, **options
        )
        assert summary.read == summary.written + summary.rejected
        return {}

    return score


def picture(data, folder):
    assert _DECODE(np.array([data], object)).shape == (1, 4, 4, 3)
    return {}


def pictures():
    image, exif = PIL.Image.linear_gradient("L").resize((9, 7)), PIL.Image.Exif()
    exif[0x0112] = 6
    for format in ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF"):
        for mode in ("L", "RGB"):
            image.convert(mode).save(file := io.BytesIO(), format, exif=exif)
            yield file.getvalue()


def tokenizer(data, folder):
    (folder / "tokenizer.json").write_bytes(data)
    loaded = af.Tokenizer(folder / "tokenizer.json")
    af.function(lambda x: loaded.decode(loaded.encode(x, "milk")["input_ids"]), jit=False)(
        np.array(["Tea", "é"])
    )
    return {}


def tokenizers():
    truncation = {"max_length": 6, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    return [json.dumps(each).encode() for each in (definition(), definition(truncation=truncation))]


def triton_config(data, folder):
    (folder / "config.pbtxt").write_bytes(data)
    (folder / "labels.txt").write_text("a\nb\n")
    if problem := config_in(folder).problem:
        raise af.Error(problem)
    return {}


def triton_configs():
    step = '{ model_name: "a" model_version: -1 input_map { key: "x" value: "in" } }'
    return [FULL.encode(), f'platform: "ensemble" ensemble_scheduling {{ step [ {step} ] }}'.encode()]
