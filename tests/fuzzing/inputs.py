"""The readers of what isn't a model, in the form that `readers` wants: each ends by giving no signatures."""

import io
import json

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq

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
_ROWS = pa.table({"x": [1.5, None], "day": pa.array([3, 4], pa.timestamp("s")), "name": ["a", "é"]})
_BINARY_SUFFIXES = ["parquet", "arrow", "arrows", "npz", "npy"]


def _score(source, rejecting):
    options = {"keep": "*", "time_unit": "s", "overwrite": True, "progress": False}
    rejects = source.with_name("rejects.csv") if rejecting else None
    summary = batch.run(_SCORE, source, source.with_name("out.parquet"), rejects=rejects, **options)
    assert summary.read == summary.written + summary.rejected
    return {}


def table(suffix):
    def score(data, folder):
        (folder / f"in.{suffix}").write_bytes(data)
        return _score(folder / f"in.{suffix}", len(data) % 2)

    return score


def binary_table(data, folder):
    """The first byte chooses the format."""
    return table(_BINARY_SUFFIXES[sum(data[:1]) % len(_BINARY_SUFFIXES)])(data[1:], folder)


def binary_tables():
    full = _ROWS.slice(0, 1)
    nested = _ROWS.append_column("tags", [[[{"k": 1}], None]]).append_column(
        "kind", pa.array(["a", "a"]).dictionary_encode()
    )
    arrays = {"x": np.float32([1, 2]), "day": np.array([3, 4]), "name": np.array(["a", "é"])}
    files = []
    for rows in (full, nested):
        files.append((0, io.BytesIO()))
        pq.write_table(rows, files[-1][1], row_group_size=1, compression="none")
        for at, new in ((1, pa.ipc.new_file), (2, pa.ipc.new_stream)):
            files.append((at, io.BytesIO()))
            with new(files[-1][1], rows.schema) as writer:
                writer.write(rows)
    for at, save in (
        (3, lambda file: np.savez(file, **arrays)),
        (3, lambda file: np.savez_compressed(file, **arrays)),
        (4, lambda file: np.save(file, np.rec.fromarrays(arrays.values(), names=list(arrays)))),
    ):
        files.append((at, io.BytesIO()))
        save(files[-1][1])
    return [bytes([at]) + file.getvalue() for at, file in files]


def delta_log(data, folder):
    (folder / "table" / "_delta_log").mkdir(parents=True, exist_ok=True)
    pq.write_table(_ROWS.slice(0, 1).select(["x", "day"]), folder / "table" / "part.parquet")
    (folder / "table" / "_delta_log" / f"{0:020}.json").write_bytes(data)
    return _score(folder / "table", len(data) % 2)


def delta_logs():
    types = {"x": "double", "day": "timestamp_ntz", "name": "string"}
    fields = [{"name": name, "type": type, "nullable": True, "metadata": {}} for name, type in types.items()]
    features = {"readerFeatures": ["timestampNtz"], "writerFeatures": ["timestampNtz"]}
    table = {"id": "1", "format": {"provider": "parquet", "options": {}}, "configuration": {}}
    table |= {"schemaString": json.dumps({"type": "struct", "fields": fields}), "partitionColumns": ["name"]}
    file = {"path": "part.parquet", "size": 1, "modificationTime": 1, "dataChange": True}
    actions = [
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"metaData": table},
        {"add": file | {"partitionValues": {"name": "a"}}},
    ]
    return ["\n".join(map(json.dumps, actions)).encode()]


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
