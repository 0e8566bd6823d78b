"""Folders as Spark, Hive and Delta Lake leave them."""

import datetime
import json
import os
import struct
import uuid
import zlib
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import asyncflow as af
from asyncflow import batch
from asyncflow.batch.job import pipeline
from tests.batch.models import double, traced, with_lookup


def stored(name, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), name)
    return name


@pytest.mark.parametrize("inputs", ["t", "t/", "t/*/*/*.parquet", "t/**", ["t/shop=007", "t/shop=a%2Fb%20c"]])
def test_folders_named_key_and_value_are_columns(score, inputs):
    stored("t/shop=007/_user=1/part.parquet", id=["a"])
    stored("t/shop=007/_user=__HIVE_DEFAULT_PARTITION__/part.parquet", id=["b"])
    stored("t/shop=a%2Fb%20c/_user=3/part.parquet", id=["c"])
    stored("t/_temporary/0/part.parquet", id=["d"])
    assert score(double, inputs, columns={"user": "_user"}, keep="*", fill={"_user": 5}) == {
        "id": ["a", "b", "c"],
        "shop": ["007", "007", "a/b c"],
        "_user": ["1", None, "3"],
        "output": [2, 10, 6],
    }


def test_a_files_own_column_comes_before_its_folders(score):
    Path("t/user=1/day=2").mkdir(parents=True)
    Path("t/user=1/day=2/a.csv").write_text("A title\nUser\n4\n")
    Path("t/user=1/day=2/b.csv").touch()
    assert score(double, "t", keep="day") == {"day": ["2"], "output": [8]}


def test_the_columns_are_those_of_all_files(score):
    stored("t/a.parquet", user=[1])
    stored("t/b.parquet", User=[2], coupon=["X"])
    Path("c.csv").write_text("note,user\nhello,3\n")
    assert score(double, "t", keep="*") == {"user": [1, 2], "coupon": [None, "X"], "output": [2, 4]}
    found = score(double, ["t", "c.csv"], keep="coupon,note")
    assert found == {"coupon": [None, "X", None], "note": [None, None, "hello"], "output": [2, 4, 6]}


def test_a_file_without_a_fed_column_needs_a_value_for_it(score):
    stored("t/a.parquet", f0=[1])
    stored("t/b.parquet", f0=[1], f1=[2])
    total = traced(lambda x: x.sum(axis=1), x=(["n", "k"], "int64"))
    with pytest.raises(af.Error, match=r"a\.parquet: there is no column 'f1'.*--fill f1=VALUE"):
        score(total, "t", columns={"x": "f*"})
    assert score(total, "t", columns={"x": "f*"}, fill={"f1": 10}) == {"output": [11, 3]}


@pytest.mark.parametrize("before", [1, 60_000])
def test_a_key_may_first_come_on_any_line(score, before):
    bill = af.function(lambda price, discount=0.0: price - discount, jit=False).trace(
        af.Spec(["n"], "float64")
    )
    late = '{"price": 10, "discount": 4, "coupon": {"code": "X"}}\n'
    Path("in.jsonl").write_text('{"price": 10.5}\n' * before + late + '{"price": 1}\n')
    found = score(bill, "in.jsonl", keep="c*")
    assert found["output"][-3:] == [10.5, 6, 1]
    assert found["coupon"][-3:] == [None, {"code": "X"}, None]


@pytest.mark.parametrize("inputs", ["t", "t/*"])
def test_a_data_file_is_never_left_out(score, inputs):
    stored("t/20260101_000000_00001_abcde", user=[1])
    stored("t/part-0.snappy.parquet", user=[2])
    for name in ("_SUCCESS", "_committed_1", "README.md", ".part-0.crc"):
        Path("t", name).write_text("{}")
    with pytest.raises(af.Error, match=r"format of t/20260101_000000_00001_abcde.*--format"):
        score(double, inputs)
    assert score(double, inputs, format="parquet") == {"output": [2, 4]}
    os.symlink("gone", "t/z.parquet")
    with pytest.raises(af.Error, match=r"z\.parquet"):
        score(double, inputs, format="parquet")


@pytest.mark.parametrize("name", ["_late.parquet", "_2026/a.parquet", "a/_b/c/d.parquet", "_00001"])
def test_a_name_that_starts_with_an_underscore_loses_no_rows(score, name):
    stored(f"t/{name}", user=[1])
    stored("t/z.parquet", user=[2])
    for marker in ("_metadata", "_common_metadata", "_started_7", "_temporary/0/a.parquet", "_tmp.-ext-1/a"):
        stored(f"t/{marker}", user=[3])
    Path("t/_notes").mkdir()
    Path("t/_notes/README.md").write_text("Not rows")
    Path("t/_DONE").touch()
    with pytest.raises(af.Error, match=f"t/{name} may hold rows.*glob"):
        score(double, "t", format="parquet")
    glob = "t/**/*.parquet" if "." in name else "t/*"
    assert score(double, glob, format="parquet") == {"output": [2, 4]}


@pytest.mark.parametrize("inputs", ["lake", "lake/t", "lake/t/data", "lake/t/data/*.parquet"])
@pytest.mark.parametrize(
    ("record", "kind"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")]
)
def test_other_table_formats_are_refused_by_name(score, inputs, record, kind):
    stored("lake/t/data/a.parquet", user=[1])
    stored(f"lake/t/{record}", user=[1])
    with pytest.raises(af.Error, match=f"lake/t is an? {kind} table"):
        score(double, inputs)


@pytest.mark.parametrize("from_spark", [False, True])
def test_int96_timestamps_keep_their_values_in_a_type_that_spark_reads(from_spark):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1, 0, 0, 0, 5), None]
    table = pa.table({"user": [1, 2, 3], "at": times, "more": [[time] for time in times]})
    with pq.ParquetWriter(
        "in.parquet", table.schema, use_deprecated_int96_timestamps=True, store_schema=False
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"org.apache.spark.version": "3.5.0"} if from_spark else {})
    batch.run(double, "in.parquet", "out.parquet", keep="at,more")
    out = pq.read_table("out.parquet")
    assert out["at"].type == pa.timestamp("us", "UTC" if from_spark else None)
    assert out["at"].cast(pa.timestamp("us")).to_pylist() == times
    assert out["more"].to_pylist() == table["more"].to_pylist()


def test_int96_nanoseconds_are_not_dropped():
    table = pa.table({"user": [1], "at": pa.array([-1_000_000_001], pa.timestamp("ns"))})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    batch.run(double, "in.parquet", "out.parquet", keep="at")
    assert pq.read_table("out.parquet")["at"].equals(table["at"])


def test_each_file_may_be_a_row(score):
    for name, data in {
        "cat/_DSC1.JPG": b"\xff\0",
        "cat/b": b"",
        "dog/_old/c.csv": b"abc",
        ".DS_Store": b"x",
    }.items():
        path = Path("pets", f"kind={name}" if "/" in name else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def size(data):
        return np.array([6 // len(each) for each in data])

    sized = af.op(
        size, returns=lambda data: af.Spec(data.shape, "int64"), per_row=True, name="batch_test_size"
    )
    found = score(
        traced(lambda data: sized(data), data="string"),
        "pets",
        format="files",
        keep="path,kind",
        rejects="bad.jsonl",
    )
    paths = ["pets/kind=cat/_DSC1.JPG", "pets/kind=dog/_old/c.csv"]
    assert found == {"path": paths, "kind": ["cat", "dog"], "output": [3, 2]}
    assert json.loads(Path("bad.jsonl").read_text())["file"] == "pets/kind=cat/b"


def rows_of(found):
    return sorted(zip(*found.values()), key=lambda row: row[-1])


@pytest.mark.parametrize("mapping", ["none", "name"])
@pytest.mark.parametrize("in_a_store", [False, True])
def test_a_delta_table_is_read_as_it_now_stands(score, folder, mapping, in_a_store):
    day = datetime.date(2026, 1, 2)
    table = pa.table(
        {"user": [1, 2, 3], "shop": ["007", "a b/%", None], "day": [day] * 3, "tags": [[{"k": 1}]] * 3}
    )
    options = {"partition_by": ["shop", "day"], "configuration": {"delta.columnMapping.mode": mapping}}
    write_deltalake("t", table.set_column(0, "user", [[7, 8, 9]]), **options)
    write_deltalake("t", table, mode="overwrite")
    DeltaTable("t").create_checkpoint()
    DeltaTable("t").delete('"user" = 1')
    memory, url = fsspec.filesystem("memory"), f"memory://{folder.name}/t"
    if in_a_store:
        memory.put("t", url, recursive=True)
    found = score(double, url if in_a_store else "t", keep="shop,day,tags")
    assert rows_of(found) == [("a b/%", "2026-01-02", [{"k": 1}], 4), (None, "2026-01-02", [{"k": 1}], 6)]
    if in_a_store:
        memory.rm(f"/{folder.name}", recursive=True)


def test_a_delta_table_may_gain_a_column_or_lose_every_row(score):
    write_deltalake("t", pa.table({"user": [1]}))
    write_deltalake("t", pa.table({"user": [2], "more": [5]}), mode="append", schema_mode="merge")
    assert rows_of(score(double, "t", columns={"user": "more"}, keep="more", fill={"more": 1})) == [
        (None, 2),
        (5, 10),
    ]
    DeltaTable("t").delete()
    assert batch.run(double, "t", "out.parquet", keep="more").read == 0
    with pytest.raises(af.Error, match="old rows of the Delta table"):
        score(double, "t/*.parquet")


def _z85(data):
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = struct.unpack(f">{len(data) // 4}I", data)
    return "".join(digits[word // 85**power % 85] for word in words for power in range(4, -1, -1))


@pytest.mark.parametrize("in_a_store", [False, True])
def test_rows_in_a_deletion_vector_are_not_scored(score, folder, in_a_store):
    """`deltalake` reads these but doesn't write them, so this one is put together from the protocol."""
    write_deltalake(
        "t", pa.table({"user": range(100)}), configuration={"delta.enableDeletionVectors": "true"}
    )
    actions = map(json.loads, Path("t/_delta_log", f"{0:020}.json").read_text().splitlines())
    added = next(action["add"] for action in actions if "add" in action)
    pq.write_table(pa.table({"user": range(100)}), f"t/{added['path']}", row_group_size=10)
    gone, id = [0, 9, *range(20, 30), 57], uuid.UUID(int=1)
    bitmap = struct.pack(f"<IQIIIHHI{len(gone)}H", 1681511377, 1, 0, 12346, 1, 0, len(gone) - 1, 16, *gone)
    stored_bitmap = struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    Path(f"t/deletion_vector_{id}.bin").write_bytes(stored_bitmap)
    vector = {"storageType": "u", "pathOrInlineDv": _z85(id.bytes), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": len(gone)}
    actions = [
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": {**added, "deletionVector": vector}},
    ]
    Path("t/_delta_log", f"{1:020}.json").write_text("\n".join(map(json.dumps, actions)))
    memory, url = fsspec.filesystem("memory"), f"memory://{folder.name}/t"
    if in_a_store:
        memory.put("t", url, recursive=True)
    found = score(double, url if in_a_store else "t", batch_size=7)
    assert found == {"output": [2 * user for user in range(100) if user not in gone]}
    if in_a_store:
        memory.rm(f"/{folder.name}", recursive=True)


def test_a_resumed_job_keeps_its_version_of_a_delta_table(monkeypatch):
    monkeypatch.setattr(pipeline, "PIECE_BYTES", 1)
    down = [True]

    async def lookup(user):
        if 15 in user and down:
            raise KeyError(15)
        return user

    def run(output, **options):
        batch.run(function, "t", output, batch_size=10, concurrency=1, **options)
        return pq.read_table(output)["found"].to_pylist()

    function = with_lookup(lookup)
    write_deltalake("t", pa.table({"user": range(30)}))
    for output in ("a.parquet", "b.parquet"):
        with pytest.raises(batch.JobError):
            run(output)
    down.clear()
    write_deltalake("t", pa.table({"user": [99]}), mode="overwrite")
    assert run("a.parquet") == list(range(30))
    DeltaTable("t").vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(af.Error, match=r"can't resume.*--overwrite"):
        run("b.parquet")
    assert run("b.parquet", overwrite=True) == [99]


def test_a_part_that_a_spark_stream_hasnt_committed_stops_the_job(score):
    Path("t/_spark_metadata").mkdir(parents=True)
    for log, users in {"0": [0], "1.compact": [0, 1], "2": [2]}.items():
        paths = [stored(f"t/day=1/part-0-{user}.parquet", user=[user]) for user in users]
        entries = [json.dumps({"path": f"s3a://b/{path}", "size": 1, "action": "add"}) for path in paths]
        Path("t/_spark_metadata", log).write_text("\n".join(["v1", *entries]))
    assert rows_of(score(double, "t")) == [(0,), (2,), (4,)]
    stored("t/day=1/part-0-retried.parquet", user=[2])
    with pytest.raises(af.Error, match=r"part-0-retried\.parquet isn't among the parts"):
        score(double, "t")
    assert len(rows_of(score(double, "t/*/*.parquet"))) == 4


@pytest.mark.parametrize(
    ("marker", "record"),
    [("_started_8", ""), ("_committed_8", []), ("_committed_9", ["part-0-tid-8-b.parquet"])],
)
def test_a_part_that_databricks_disowns_stops_the_job(score, marker, record):
    stored("t/part-0-tid-6-old.parquet", user=[1])
    stored("t/part-0-tid-7-a.parquet", user=[2])
    Path("t/_started_7").touch()
    Path("t/_committed_7").write_text(json.dumps({"added": ["part-0-tid-7-a.parquet"], "removed": []}))
    assert rows_of(score(double, "t")) == [(2,), (4,)]
    stored("t/part-0-tid-8-b.parquet", user=[3])
    Path("t", marker).write_text(json.dumps({"added": [], "removed": record}))
    with pytest.raises(af.Error, match=r"tid-8-b\.parquet isn't among the parts"):
        score(double, "t")
