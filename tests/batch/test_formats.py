"""Every format in and out, and the places that files can be in."""

import csv
import datetime
import decimal
import functools
import gzip
import json
import os
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
import pytest

import asyncflow as af
from asyncflow import batch
from asyncflow.batch.readers import text
from tests.batch.models import double, people, scores, traced, weigh

GATHERED = {"x": ["a", "b", "c"]}
TEXT_ID = pyarrow.csv.ConvertOptions(column_types={"id": pa.string()})


def _arrays(table):
    return {name: np.array(table[name].to_pylist()) for name in table.column_names}


def _ipc(new):
    def write(table, path):
        with new(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=7)

    return write


WRITE = {
    "parquet": functools.partial(pq.write_table, row_group_size=30),
    "arrow": _ipc(pa.ipc.new_file),
    "arrows": _ipc(pa.ipc.new_stream),
    "csv": pyarrow.csv.write_csv,
    "tsv": lambda table, path: pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(delimiter="\t")),
    "jsonl": lambda table, path: Path(path).write_text("\n".join(map(json.dumps, table.to_pylist()))),
    "npz": lambda table, path: np.savez_compressed(path, **_arrays(table)),
    "npy": lambda table, path: np.save(
        path, np.rec.fromarrays(_arrays(table).values(), names=table.column_names)
    ),
}
READ = {
    "parquet": lambda file: pq.read_table(file).to_pydict(),
    "arrow": lambda file: pa.ipc.open_file(file).read_all().to_pydict(),
    "arrows": lambda file: pa.ipc.open_stream(file).read_all().to_pydict(),
    "csv": lambda file: pyarrow.csv.read_csv(file, convert_options=TEXT_ID).to_pydict(),
    "tsv": lambda file: pyarrow.csv.read_csv(
        file, None, pyarrow.csv.ParseOptions(delimiter="\t"), TEXT_ID
    ).to_pydict(),
    "jsonl": lambda file: (
        pyarrow.json.read_json(file).to_pydict() if file.peek() else {"id": [], "score": []}
    ),
    "npz": lambda file: {name: array.tolist() for name, array in np.load(file).items()},
}


def expected(count):
    return {"id": people(count)["id"].to_pylist(), "score": scores(range(count))}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("format", WRITE)
def test_each_format_is_read(score, format, zipped):
    path = Path(f"in.{format}")
    WRITE[format](people(100), str(path))
    if zipped:
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert score(weigh, f"{path}{'.gz' * zipped}", columns=GATHERED, keep="id") == expected(100)


@pytest.mark.parametrize("format", WRITE)
def test_each_format_is_read_from_any_row(score, format, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 200)
    WRITE[format](people(100), f"in.{format}")
    checked = traced(lambda user: (af.check((user != 77).all(), "bad"), user)[1], user="int64")
    monkeypatch.setattr("asyncflow.batch.job.pace.MAX_CHUNK_ROWS", 8)
    with pytest.raises(batch.JobError, match="bad"):
        batch.run(checked, f"in.{format}", "out.npy")
    assert batch.run(checked, f"in.{format}", "out.npy", rejects="rejects.csv").resumed == 72
    assert np.load("out.npy").tolist() == [user for user in range(100) if user != 77]


@pytest.mark.parametrize("format", ["parquet", "arrow", "npz", "npy", "csv.gz"])
def test_a_file_that_is_cut_short_is_named(score, format):
    path = Path(f"in.{format.removesuffix('.gz')}")
    WRITE[path.suffix[1:]](people(100), str(path))
    data = gzip.compress(path.read_bytes()) if format.endswith(".gz") else path.read_bytes()
    Path(f"cut.{format}").write_bytes(data[: len(data) // 2])
    with pytest.raises(af.Error, match=f"can't read cut.{format}"):
        score(double, f"cut.{format}")


@pytest.mark.parametrize("count", [0, 100])
@pytest.mark.parametrize("format", [*READ, "csv.gz", "parquet.gz", "npz.gz"])
def test_each_format_is_written(format, count):
    pq.write_table(people(count).cast(people(1).schema), "in.parquet")
    batch.run(weigh, "in.parquet", f"out.{format}", columns=GATHERED, keep="id")
    with (gzip.open if format.endswith(".gz") else open)(f"out.{format}", "rb") as file:
        assert READ[format.removesuffix(".gz")](file) == expected(count)
    assert sorted(os.listdir()) == ["in.parquet", f"out.{format}"]


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_lone_array_goes_in_and_out(order):
    x = np.arange(30, dtype=">f8").reshape(10, 3)
    np.save("rows.npy", np.asarray(x, order=order))
    batch.run(traced(lambda x: x[:, ::-1], x=(["n", 3], "float32")), "rows.npy", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), x[:, ::-1].astype("float32"), strict=True)


def test_what_numpys_files_cant_hold_is_refused(score):
    pq.write_table(pa.table({"user": [1, 2], "gap": [1, None]}), "in.parquet")
    with pytest.raises(af.Error, match=r"holds one array.*\.npz"):
        batch.run(double, "in.parquet", "out.npy", keep="user")
    with pytest.raises(af.Error, match="column 'gap' holds a null"):
        batch.run(double, "in.parquet", "out.npz", keep="gap")
    np.save("objects.npy", np.array([1, None]))
    with pytest.raises(af.Error, match="pickled"):
        score(double, "objects.npy")


@pytest.mark.parametrize("format", ["csv", "tsv", "jsonl", "parquet", "arrow", "npz"])
def test_an_output_reads_back_as_an_input(format):
    x = np.array([[[0.1, np.inf], [1e-30, -np.inf]], [[np.nan, 3], [-0.0, 3e38]]], "float32")
    same = traced(lambda x: {"x": x}, x=(["n", 2, 2], "float32"))
    np.save("x.npy", x)
    batch.run(same, "x.npy", f"middle.{format}")
    batch.run(same, f"middle.{format}", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), x, strict=True)


KEPT = pa.table(
    {
        "user": [1, 2],
        "big": [2**62 + 1, None],
        "day": [datetime.date(2024, 2, 1), None],
        "price": [decimal.Decimal("1.10"), None],
        "raw": [b"\xff", None],
        "tags": [["a", None], None],
        "point": [{"x": 1.0, "y": 'a"b'}, None],
        "pairs": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int64())),
        "nothing": [None, None],
    }
)


def test_kept_columns_keep_their_types_and_values(score):
    pq.write_table(KEPT, "in.parquet")
    batch.run(double, "in.parquet", "out.parquet", keep="*")
    assert pq.read_table("out.parquet").drop_columns("output").equals(pq.read_table("in.parquet"))
    first = [
        1,
        2**62 + 1,
        "2024-02-01",
        1.1,
        "/w==",
        ["a", None],
        {"x": 1.0, "y": 'a"b'},
        [{"key": "k", "value": 1}],
    ]
    assert list(zip(*score(double, "in.parquet", keep="*").values())) == [
        (*first, None, 2),
        (2, *[None] * 8, 4),
    ]
    batch.run(double, "in.parquet", "out.csv", keep="big,price,tags")
    assert Path("out.csv").read_text() == f'big,price,tags,output\n{2**62 + 1},1.10,"[""a"", null]",2\n,,,4\n'


def test_kept_json_values_of_several_kinds_stay_as_they_are(score):
    ids = ["007", 7, 10**30, {"a": [1]}, None, "2024-02-01"]
    Path("in.jsonl").write_text("".join(json.dumps({"id": id, "user": 1}) + "\n" for id in ids))
    assert score(double, "in.jsonl", keep="id")["id"] == ids


def test_text_in_csv_is_never_a_formula():
    texts = ["=1+1", "@SUM(A1)", "+cmd|x", "-2+3", " =1", "\t1", "a;=1", "-1.5", "+44", "007", 'a"\nb', ""]
    pq.write_table(pa.table({"=name": texts}), "in.parquet")
    echo = traced(lambda text: text, text="string")
    assert batch.run(echo, "in.parquet", "out.csv", columns={"text": "=name"}, keep="=name").escaped == 13
    with open("out.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "output"]
    assert rows == [[text, text] for text in [f"'{text}" for text in texts[:6]] + texts[6:]]
    assert '"a;=1"' in Path("out.csv").read_text()


def test_folders_and_globs_are_read_in_order(score):
    Path("data/b").mkdir(parents=True)
    pq.write_table(people(10), "data/a.parquet")
    pyarrow.csv.write_csv(people(10, 10).select(["c", "b", "a", "id"]), "data/b/part.csv")
    WRITE["jsonl"](people(10, 20), "data/c.jsonl")
    for name in ("data/_SUCCESS", "data/.a.parquet.crc", "data/notes.txt", "data/d.jsonl"):
        Path(name).touch()
    for inputs in ("data", ["data/*.parquet", "data/b", Path("data/c.jsonl")]):
        assert score(weigh, inputs, columns={"x": "?"}, keep="id") == expected(30)


def test_a_file_cant_be_read_twice_or_be_written():
    pq.write_table(people(3), "in.parquet")
    with pytest.raises(af.Error, match="twice"):
        batch.run(double, ["in.parquet", "*.parquet"], "out.csv")
    with pytest.raises(af.Error, match="among the inputs"):
        batch.run(double, ".", "in.parquet", overwrite=True)


@pytest.mark.parametrize("format", ["parquet", "csv", "npz"])
def test_urls_are_read_and_written(folder, format):
    memory, root = fsspec.filesystem("memory"), f"memory://{folder.name}"
    WRITE[format](people(100), f"in.{format}")
    memory.put_file(f"in.{format}", f"{root}/in/0.{format}")
    batch.run(weigh, f"{root}/in", f"{root}/out.{format}", columns=GATHERED, keep="id")
    assert READ[format](memory.open(f"{root}/out.{format}")) == expected(100)
    assert memory.find(root) == [f"/{folder.name}/in/0.{format}", f"/{folder.name}/out.{format}"]
    memory.rm(root, recursive=True)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_a_record_array_keeps_names_beyond_latin_1(score):
    np.save("rows.npy", np.array([(1, 2)], [("user", "int64"), ("město", "int64")]))
    assert score(double, "rows.npy", keep="*")["město"] == [2]


@pytest.mark.parametrize("damage", [b"(", b"'''", b"\n x\n"])
def test_an_array_with_a_damaged_header_is_refused(score, damage):
    np.save("rows.npy", np.arange(3))
    Path("rows.npy").write_bytes(
        Path("rows.npy").read_bytes().replace(b"}" + b" " * len(damage), b"}" + damage)
    )
    with pytest.raises(af.Error, match=r"rows\.npy"):
        score(double, "rows.npy")


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_an_arrow_file_cant_point_beyond_its_buffers(score, new):
    table = pa.table({"user": [1, 2], "name": ["abc", "defg"]})
    with new("rows.arrow", table.schema) as writer:
        writer.write(table)
    sound, astray = (np.int32([0, middle, 7]).tobytes() for middle in (3, 4000))
    Path("rows.arrow").write_bytes(Path("rows.arrow").read_bytes().replace(sound, astray))
    with pytest.raises(af.Error, match=r"can't read rows\.arrow.*[Oo]ffset"):
        score(double, "rows.arrow", keep="name")


def test_an_array_that_is_cut_short_is_refused_before_any_row_is_scored():
    np.save("rows.npy", np.arange(100))
    Path("rows.npy").write_bytes(Path("rows.npy").read_bytes()[:-1])
    with pytest.raises(af.Error, match="ends before the 100 rows"):
        batch.run(double, "rows.npy", "out.parquet")
    assert [each.name for each in Path().iterdir()] == ["rows.npy"]


def test_a_kept_value_that_parquet_cant_hold_is_named(score):
    table = pa.table({"user": [1], "when": pa.array([2**60], pa.timestamp("s"))})
    with pa.ipc.new_file("rows.arrow", table.schema) as writer:
        writer.write(table)
    with pytest.raises(af.Error, match=r"can't hold a kept value.*Write \.arrow"):
        batch.run(double, "rows.arrow", "out.parquet", keep="when")
