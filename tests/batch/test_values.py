"""Times, and what nulls stand for."""

import datetime
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncflow as af
from tests.batch.models import traced

NOON = datetime.datetime(2026, 2, 13, 12, 30, tzinfo=datetime.UTC)
SECONDS, MIDNIGHT = int(NOON.timestamp()), int(NOON.timestamp()) - 45_000
whole, real, text = (traced(lambda x: x, x=dtype) for dtype in ("int64", "float64", "string"))


def stored(*values, type=None):
    pq.write_table(pa.table({"x": pa.array(values, type)}), "in.parquet")
    return "in.parquet"


def cells(*values):
    Path("in.csv").write_text("id,x\n" + "".join(f'1,"{value}"\n' for value in values))
    return "in.csv"


@pytest.mark.parametrize(
    ("value", "type", "seconds", "iso"),
    [
        (NOON, pa.timestamp("ns"), SECONDS, "2026-02-13T12:30:00"),
        (NOON, pa.timestamp("ms", "Asia/Tokyo"), SECONDS, "2026-02-13T12:30:00Z"),
        (-500, pa.timestamp("ms"), -0.5, "1969-12-31T23:59:59.500"),
        (NOON.date(), pa.date32(), MIDNIGHT, "2026-02-13"),
    ],
)
def test_a_time_feeds_a_number_or_a_string(score, value, type, seconds, iso):
    with pytest.raises(af.Error, match=r"column 'x' holds.*--time-unit"):
        score(whole, stored(value, type=type), rejects="rejects.csv")
    assert score(whole, "in.parquet", time_unit="s") == {"output": [seconds // 1]}
    assert score(whole, "in.parquet", time_unit="ns") == {"output": [int(seconds * 10**9)]}
    assert score(real, "in.parquet", time_unit="s") == {"output": [seconds]}
    assert score(text, "in.parquet") == {"output": [iso]}


def test_a_time_never_wraps_round(score):
    with pytest.raises(af.Error, match="too far from 1970"):
        score(whole, stored(datetime.date(9999, 12, 31)), time_unit="ns")


def test_times_are_read_in_their_usual_spellings(score):
    noons = [
        "2026-02-13T12:30:00Z",
        "2026-02-13 12:30",
        "2026-02-13 12:30:00.000000000 UTC",
        "13.02.2026 12:30",
    ]
    noons += [
        "2026-02-13T13:30:00+01:00",
        "2026-02-13 07:00:00-0530",
        "2/13/2026 12:30 PM",
        "Fri, 13 Feb 2026 12:30:00 GMT",
    ]
    days = [
        "2026-02-13",
        "2026/02/13",
        "13/02/2026",
        "13-Feb-2026",
        "February 13, 2026",
        "2/13/2026 12:00 am",
    ]
    expected = [SECONDS] * len(noons) + [MIDNIGHT] * len(days)
    assert score(whole, cells(*noons, *days), time_unit="s") == {"output": expected}
    for spelt in (noons[0], noons[1], days[0]):
        Path("in.jsonl").write_text(json.dumps({"x": spelt}))
        assert score(real, "in.jsonl", time_unit="ms") == {
            "output": [1000 * (SECONDS if spelt in noons else MIDNIGHT)]
        }


def test_the_order_of_day_and_month_is_shown_by_the_file_or_given(score):
    first = MIDNIGHT - 12 * 86400
    assert score(whole, cells("01/02/2026", "13/02/2026"), time_unit="s") == {"output": [first, MIDNIGHT]}
    assert score(whole, cells("2-1-2026", "2-13-2026"), time_unit="s") == {"output": [first, MIDNIGHT]}
    assert score(whole, stored("2/1/2026"), time_unit="s", date_order="mdy") == {"output": [first]}
    with pytest.raises(af.Error, match=r"line 4.*--date-order"):
        score(whole, cells("13/02/2026", "02/13/2026", "01/02/2026"), time_unit="s")
    with pytest.raises(af.Error, match="'13/02/2026', but the dates are in the order mdy"):
        score(whole, cells("13/02/2026"), time_unit="s", date_order="mdy")


def test_a_date_in_doubt_stops_the_job_and_a_stray_one_is_a_bad_row(score):
    with pytest.raises(af.Error, match=r"line 2.*'01/02/2026'.*day or the month"):
        score(whole, cells("01/02/2026"), time_unit="s", rejects="rejects.csv")
    with pytest.raises(af.Error, match="--time-unit"):
        score(whole, cells("2026-01-02", "2026-01-03"), rejects="rejects.csv")
    assert score(whole, cells("2026-01-02", 5), rejects="rejects.csv") == {"output": [5]}
    assert score(whole, cells("2026-02-30", 5), time_unit="s", rejects="rejects.csv") == {"output": [5]}


def test_a_null_takes_the_value_that_is_given_and_is_kept_as_a_null(score):
    large = 2**62 + 1
    assert score(whole, stored(large, None), fill={"x": -1}, keep="x") == {
        "x": [large, None],
        "output": [large, -1],
    }
    assert score(whole, stored(None, None), fill={"X": "7"}) == {"output": [7, 7]}
    assert score(whole, stored(NOON, None), fill={"x": NOON.date()}, time_unit="s") == {
        "output": [SECONDS, MIDNIGHT]
    }
    assert score(text, stored("", None), fill={"x": "?"}) == {"output": ["", "?"]}
    assert score(text, cells("a", ""), fill={"x": "?"}) == {"output": ["a", "?"]}
    assert score(real, cells("1,5", "", " "), fill={"x": 0.5}) == {"output": [1.5, 0.5, 0.5]}
    Path("in.jsonl").write_text('{"x": 1}\n{"x": null}\n{}\n')
    assert score(whole, "in.jsonl", fill={"x": 9}) == {"output": [1, 9, 9]}


def test_a_null_may_be_a_list_or_in_one(score):
    pairs, ragged = (traced(lambda x: x, x=(["n", size], "int64")) for size in (2, "k"))
    assert score(pairs, stored([1, None], None, [3, 4]), fill={"x": 0}) == {
        "output": [[1, 0], [0, 0], [3, 4]]
    }
    assert score(ragged, stored([1], None, [3, 4]), fill={"x": [8, 9]}) == {"output": [[1], [8, 9], [3, 4]]}


@pytest.mark.parametrize(
    ("fill", "message"), [({"y": 0}, "'y', which feeds no input"), ({"x": 1.5}, "--fill.*doesn't fit")]
)
def test_a_wrong_fill_is_refused_even_if_nothing_is_null(score, fill, message):
    with pytest.raises(af.Error, match=message):
        score(whole, stored(1), fill=fill)
