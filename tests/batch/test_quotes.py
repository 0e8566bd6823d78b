"""Quotes, delimiters and line ends inside cells: each row comes back exactly, or the job stops."""

import csv
import io
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asyncflow as af
from asyncflow import batch
from asyncflow.batch.readers import text
from tests.batch.models import double, traced

echo = traced(lambda comment, price: {"text": comment, "score": price}, comment="string", price="int64")
PIECES = ['"', '""', "'", ",", ";", "\t", "|", "\n", "\r\n", "\r", " ", "a", "7", "é", "\ufeff", "[", "\\"]


@st.composite
def tables(draw):
    """A file's text, the options that describe it, and its rows."""
    delimiter, end = draw(st.sampled_from(",;\t|")), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    quote = draw(st.sampled_from(['"', '"', "'", "none"]))
    allowed = [each for each in PIECES if quote != "none" or each not in (delimiter, "\n", "\r\n", "\r")]
    names = draw(st.permutations(["user", *(f"c{at}" for at in range(draw(st.integers(1, 3))))]))
    cell = st.lists(st.sampled_from(allowed), max_size=5).map("".join)
    count = draw(st.integers(1, 8))
    rows = [{name: str(at) if name == "user" else draw(cell) for name in names} for at in range(count)]
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))

    def line(cells):
        if quote == "none":
            return delimiter.join(cells)
        out = io.StringIO()
        csv.writer(out, delimiter=delimiter, quotechar=quote, quoting=quoting).writerow(cells)
        return out.getvalue().removesuffix("\r\n")

    lines = [line(names), *(line(row.values()) for row in rows)]
    return end.join(lines) + draw(st.sampled_from(["", end, 2 * end])), quote, rows


def read_back(**options):
    batch.run(double, "in.csv", "out.arrow", keep="*", overwrite=True, progress=False, **options)
    with pa.ipc.open_file("out.arrow") as reader:
        return reader.read_all().drop_columns("output").to_pylist()


@pytest.mark.parametrize("examples", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_table_in_any_dialect_comes_back_exactly_or_stops(monkeypatch, examples):
    @settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(tables(), st.sampled_from([7, 64, 1 << 20]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
    def check(table, block_bytes, encoding):
        content, quote, rows = table
        monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
        Path("in.csv").write_bytes(content.encode(encoding))
        options = {"encoding": encoding} if encoding == "utf-16" else {}
        assert read_back(quote=quote, **options) == rows
        if quote == "'":
            return
        try:
            found = read_back(**options)
        except af.Error as error:
            assert "line" in str(error)
            assert "--quote" in str(error)
            return
        # A cell that is wholly in quotes is, by default, a quoted cell.
        unquoted = [{name: _unquoted(cell) for name, cell in row.items()} for row in rows]
        assert found == (unquoted if quote == "none" else rows)

    check()


def _unquoted(cell):
    bare = cell.strip(" ")
    return bare[1:-1].replace('""', '"') if bare.startswith('"') else cell


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize(("first", "last"), [(10, 900), (0, 1), (998, 999)])
def test_rows_between_two_stray_quotes_are_not_one_cell(score, delimiter, first, last):
    comments = ["fine"] * 1000
    comments[first], comments[last] = '"Best buy ever', 'the screen is 27"'
    rows = [("id", "comment", "price"), *((at, comment, at) for at, comment in enumerate(comments))]
    Path("in.csv").write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
    with pytest.raises(
        af.Error, match=f"line {first + 2} opens a quote that closes on line {last + 2}.*--quote none"
    ):
        score(echo, "in.csv", rejects="rejects.csv")
    assert score(echo, "in.csv", quote="none") == {"text": comments, "score": list(range(1000))}
    assert len(score(echo, "in.csv", quote='"')["text"]) == 1000 - (last - first)


@pytest.mark.parametrize(
    "content",
    [
        'comment\n"a\nb\nc"\n',
        'id\tcomment\tnote\n1\t"a\tx\n2\tb\ty"\n',
        'id,comment,"size\n1,a,2\n2,b,27"\n3,c,4\n',
    ],
    ids=["one column", "closed in another column", "opened in the header"],
)
def test_stray_quotes_anywhere_stop_the_job(score, content):
    Path("in.csv").write_text(content)
    with pytest.raises(af.Error, match="--quote none"):
        score(traced(lambda comment: comment, comment="string"), "in.csv", rejects="rejects.csv")


@pytest.mark.parametrize(
    "comment", ["Flat 1, High St\nLeeds, UK", "Dear all,\n\nwell, well, well\nbye", "a\nb\nc"]
)
def test_prose_over_several_lines_needs_no_option(score, comment):
    Path("in.csv").write_text(f'id,comment,price\n1,fine,5\n2,"{comment}",6\n')
    assert score(echo, "in.csv") == {"text": ["fine", comment], "score": [5, 6]}


def test_a_record_past_the_limit_is_refused(score, monkeypatch):
    monkeypatch.setattr(text, "MAX_RECORD_BYTES", 1 << 20)
    Path("in.csv").write_text("user\n1\n" + "1" * (3 << 20))
    with pytest.raises(af.Error, match="line 3 passes the limit of 1 MiB"):
        score(double, "in.csv")


def test_thousands_of_columns_are_gathered_and_a_bad_cell_is_named(score):
    total = traced(lambda x: x.sum(axis=1), x=(["n", "k"], "float32"))
    rows = [[f"f{at}" for at in range(2000)], *[["0.5"] * 2000 for _ in range(4)]]
    rows[2][1234], rows[3][7] = "n/a", ""
    Path("in.csv").write_text("\n".join(map(",".join, rows)))
    options = {"columns": {"x": "f*"}, "rejects": "rejects.csv"}
    assert score(total, "in.csv", fill={"f*": 2.5}, **options) == {"output": [1000, 1002, 1000]}
    assert "column 'f1234' has 'n/a'" in Path("rejects.csv").read_text()


def test_stray_quotes_that_join_two_cells_of_a_row_are_named():
    Path("in.csv").write_text('user,a,b\n0,"x,5"\n')
    with pytest.raises(batch.JobError, match=r"line 2: it has 2 fields.*--quote none"):
        read_back()
