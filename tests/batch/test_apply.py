"""Tables in memory."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import asyncflow as af
from asyncflow import batch
from tests.batch.models import double, traced, weigh

COLUMNS = {"id": ["007", "008"], "a": [1.0, 2.0], "b": [0, 1], "c": [True, False]}


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("make", [pa.table, pa.record_batch, pd.DataFrame, pl.DataFrame])
def test_a_table_comes_back_as_its_own_kind(make, count):
    table = make(COLUMNS)[:count]
    scored = batch.apply(weigh, table, columns={"x": "a,b,c"}, keep="id")
    assert type(scored) is type(table)
    assert pa.table(scored).to_pydict() == {"id": ["007", "008"][:count], "score": [101, 12][:count]}


def test_pandas_keeps_its_index_and_its_types():
    index = pd.MultiIndex.from_tuples([("b", 1), ("b", 1), ("a", 0)], names=["shop", "day"])
    columns = {"user": [1, np.nan, 3], "kind": pd.Categorical(["x", "y", "x"]), 5: [object(), 1, "a"]}
    frame = pd.DataFrame(columns, index)
    with pytest.raises(batch.JobError, match="row 2: column 'user' is null"):
        batch.apply(double, frame)
    assert batch.apply(double, frame, fill={"user": 0})["output"].equals(pd.Series([2, 0, 6], index))
    scored = batch.apply(double, frame, keep="sort=kind", rejects="rejects.jsonl")
    expected = pd.DataFrame({"sort": frame["kind"], "output": [2, 0, 6]}).iloc[[0, 2]]
    pd.testing.assert_frame_equal(scored, expected)
    assert json.loads(Path("rejects.jsonl").read_text())["row"] == 2


def test_a_cell_may_be_an_array():
    flipped = traced(lambda x: x[:, ::-1, 0], x=(["n", 2, 1], "int64"))
    scored = batch.apply(flipped, pd.DataFrame({"x": [np.array([[1], [2]]), np.array([[3], [4]])]}))
    assert np.stack(scored["output"]).tolist() == [[2, 1], [4, 3]]


def test_polars_keeps_its_types():
    frame = pl.DataFrame({"user": [1, 2], "kind": pl.Series(["x", "y"], dtype=pl.Enum(["y", "x"]))})
    assert batch.apply(double, frame, keep="*").equals(frame.with_columns(output=pl.col("user") * 2))


def test_anything_else_is_refused():
    with pytest.raises(af.Error, match="not dict"):
        batch.apply(double, COLUMNS)
    with pytest.raises(af.Error, match=r"no column 'user'.*'id', 'a'"):
        batch.apply(double, pd.DataFrame(COLUMNS))


@pytest.mark.parametrize("last", [[0.0, 4.0], [4.0], [0.0, 0.0]])
def test_what_fills_a_short_batch_never_reaches_a_result(last):
    table, four = pa.table({"x": [1.0, 2.0, 3.0, 4.0, *last]}), af.Spec([4], "float64")
    doubled = batch.apply(af.function(lambda x: x * 2).trace(four), table, batch_size=4)
    assert doubled["output"].to_pylist()[4:] == [x * 2 for x in last]
    with pytest.raises(batch.JobError, match=r"row 5: .* depend on what fills it up"):
        batch.apply(af.function(lambda x: x - x.sum()).trace(four), table, batch_size=4)


def test_a_short_batch_repeats_no_effect():
    total = af.Variable(0.0)
    add = af.function(lambda x: x + total.assign_add(x.sum())).trace(af.Spec([4], "float64"))
    with pytest.raises(batch.JobError, match=r"row 5: .* repeat its effects"):
        batch.apply(add, pa.table({"x": np.ones(6)}), batch_size=4)
    assert total.read() == 4
