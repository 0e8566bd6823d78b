"""Text files as people save them: the clean file's result, or a message with the cause."""

import gzip
import json
from pathlib import Path

import pytest

import asyncflow as af
from tests.batch.models import traced

echo = traced(
    lambda name, age, income, active: {"n": name, "a": age, "i": income, "t": active},
    name="string",
    age="int64",
    income="float64",
    active="bool",
)
CLEAN = {
    "id": ["007", "012", "103"],
    "n": ["José Müller", "Smith, Anna", "Zoë"],
    "a": [34, 51, 1045],
    "i": [1234.5, -0.25, 450.0],
    "t": [True, False, True],
}
HEADER = "id,name,age,income,active\n"
BODY = '007,José Müller,34,1234.5,true\n012,"Smith, Anna",51,-0.25,false\n103,Zoë,1045,450.0,true\n'
CSV = HEADER + BODY
SEMICOLONS = CSV.replace(",", ";").replace('"Smith; Anna"', "Smith, Anna")
DECIMAL_COMMAS = SEMICOLONS.replace(".", ",")
RECORDS = [dict(zip(("id", "name", "age", "income", "active"), row)) for row in zip(*CLEAN.values())]


def json_lines(records, **options):
    return "".join(json.dumps(record, **{"ensure_ascii": False, **options}) + "\n" for record in records)


JSONL = json_lines(RECORDS)

ANY_TEXT = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank rows": lambda text: text.replace("\n", "\n\n").encode(),
    "rows of spaces": lambda text: text.replace("\n", "\n  \n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "capital names": lambda text: text.replace("id", "ID").replace("age", "Age").encode(),
    "spaces around names": lambda text: text.replace("age", " age ").replace("name", "name\xa0").encode(),
    "exponent": lambda text: text.replace("1234.5", "1.2345E+3").encode(),
    "whole numbers with a point": lambda text: text.replace("51", "51.0").encode(),
}
SAME_CSV = {
    "semicolons": SEMICOLONS,
    "decimal commas": DECIMAL_COMMAS,
    "thousands points": DECIMAL_COMMAS.replace("1234,5", "1.234,5"),
    "thousands spaces": DECIMAL_COMMAS.replace("1234,5", "1\xa0234,5"),
    "thousands commas": CSV.replace("1234.5", '"1,234.5"'),
    "thousands in a whole number": CSV.replace("1045", '"1,045"'),
    "thousands beside decimal commas": DECIMAL_COMMAS.replace("1045", "1.045"),
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bars": SEMICOLONS.replace(";", "|"),
    "all quoted": '"' + SEMICOLONS.strip().replace(";", '","').replace("\n", '"\n"') + '"\n',
    "a space after each separator": CSV.replace(",", ", ").replace("Smith,  ", "Smith, "),
    "trailing separators": CSV.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + BODY.replace("\n", ",\n"),
    "rows of separators": CSV + ",,,,\n,,,,\n",
    "a title": "Customers, by age\n\n" + CSV,
    "a title from a spreadsheet": "Customers;;;;\n;;;;\n" + DECIMAL_COMMAS,
    "export details": "Exported,2024-02-01\nBy,sales\n" + CSV,
    "group names": "Person,,,Money,\n" + CSV,
    "a sep line": "sep=;\n" + SEMICOLONS,
    "other columns": "".join(f"x,{line}" for line in CSV.splitlines(keepends=True)),
    "reversed columns": "\n".join(";".join(line.split(";")[::-1]) for line in SEMICOLONS.splitlines()),
    "capital booleans": CSV.replace("true", "TRUE").replace("false", "False"),
    "spaces around a number": CSV.replace(",34,", ", 34 ,"),
    "full-width digits": CSV.replace(",34,", ",３４,"),
    "the minus sign": CSV.replace("-", "−"),
}
SAME_JSONL = {
    "escapes": json_lines(RECORDS, ensure_ascii=True),
    "key order": json_lines(RECORDS, sort_keys=True),
    "another key": json_lines({**record, "more": {"a": [at]}} for at, record in enumerate(RECORDS)),
    "numbers as text": json_lines({key: str(value) for key, value in record.items()} for record in RECORDS),
    "one row's key in capitals": JSONL.replace('"age": 51', '"AGE": 51'),
    "joined files with boms": JSONL.replace("{", "\ufeff{"),
}
# The text, what the message says, and the options that settle it.
AMBIGUOUS_CSV = {
    "1,045": (
        HEADER
        + '007,José Müller,34,12345e-1,true\n012,"Smith, Anna",51,-25e-2,false\n103,Zoë,"1,045",450,true\n',
        r"line 4.*'1,045'.*--decimal",
        {"decimal": "."},
    ),
    "totals": (CSV + "Total,,1130,1684.25,true\n", "line 5.*--footer-rows 1", {"footer_rows": 1}),
    "two headers": ("a,b,c,d,e\n" + CSV, "line 2.*line 1.*--header-line", {"header_line": 2}),
    "colons": (SEMICOLONS.replace(";", ":"), "--delimiter", {"delimiter": ":"}),
}
REFUSED = {
    "n/a": ("csv", CSV.replace("1234.5", "n/a"), "line 2: column 'income' has 'n/a'"),
    "an empty cell": ("csv", CSV.replace("1234.5", ""), "line 2: column 'income' is empty"),
    "a spreadsheet's error": ("csv", CSV.replace("1234.5", "#DIV/0!"), "line 2.*#DIV/0!"),
    "brackets": ("csv", CSV.replace("-0.25", "(0.25)"), r"line 3.*\(0.25\)"),
    "a trailing minus": ("csv", CSV.replace("-0.25", "0.25-"), "line 3.*0.25-"),
    "hexadecimal": ("csv", CSV.replace(",34,", ",0x22,"), "line 2.*0x22"),
    "a fraction": ("csv", CSV.replace(",34,", ",34.5,"), "line 2.*34.5, which doesn't fit int64"),
    "units": ("csv", HEADER + ",,years,EUR,\n" + BODY, "line 2.*'years'"),
    "a repeated header": ("csv", CSV + CSV, "line 5.*'age'"),
    "a code fence": ("csv", f"```\n{CSV}```\n", "line 6: it has 1 field, but the header has 5"),
    "a missing column": ("csv", CSV.replace("age", "years"), "no column 'age'.*'years'.*--column age="),
    "a column twice": ("csv", CSV.replace("id,", "age,"), "2 columns could be 'age'"),
    "an empty file": ("csv", "", "empty"),
    "a workbook": ("csv", "PK\x03\x04", "Excel"),
    "one array": ("jsonl", json.dumps(RECORDS, indent=1), "JSON array.*jq"),
    "a comment": ("jsonl", "// export\n" + JSONL, "line 1: it is not valid JSON"),
    "a trailing comma": ("jsonl", JSONL.replace("false}", "false,}"), "line 2: it is not valid JSON"),
    "a null": ("jsonl", JSONL.replace("51", "null"), "line 2: column 'age' is null"),
    "a missing key": ("jsonl", JSONL.replace('"age": 51, ', ""), "line 2: it has no key 'age'"),
    "a key twice": ("jsonl", JSONL.replace('"age": 51', '"age": 5, "age": 1'), "line 2.*'age' twice"),
    "a number for text": (
        "jsonl",
        JSONL.replace('"Zoë"', "7"),
        "line 3: column 'name' holds int64, not text",
    ),
}


def saved(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize("variant", ANY_TEXT)
@pytest.mark.parametrize(("name", "text"), [("in.csv", CSV), ("in.jsonl", JSONL)], ids=["csv", "jsonl"])
def test_any_text_file_gives_the_clean_result(score, name, text, variant):
    assert score(echo, saved(name, ANY_TEXT[variant](text)), keep="id") == CLEAN


@pytest.mark.parametrize("variant", SAME_CSV)
def test_csv_gives_the_clean_result(score, variant):
    assert score(echo, saved("Sales (copy 2) é.CSV", SAME_CSV[variant]), keep="id") == CLEAN


@pytest.mark.parametrize("variant", SAME_JSONL)
def test_json_lines_give_the_clean_result(score, variant):
    assert score(echo, saved("in.ndjson", SAME_JSONL[variant]), keep="id") == CLEAN


@pytest.mark.parametrize("variant", AMBIGUOUS_CSV)
def test_an_ambiguous_file_names_the_flag_that_settles_it(score, variant):
    text, message, options = AMBIGUOUS_CSV[variant]
    with pytest.raises(af.Error, match=message):
        score(echo, saved("in.csv", text), keep="id", rejects="rejects.csv")
    assert score(echo, "in.csv", keep="id", **options) == CLEAN


@pytest.mark.parametrize("variant", REFUSED)
def test_a_wrong_file_is_refused_with_the_cause(score, variant):
    format, text, message = REFUSED[variant]
    with pytest.raises(af.Error, match=f"in.{format}.*{message}"):
        score(echo, saved(f"in.{format}", text))


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Müller", "cp1252"),
        ("Dvořák řeka", "cp1250"),
        ("Мито Гипаре", "cp1251"),
        ("山田 太郎", "shift_jis"),
        ("Zoë", "utf-16"),
        ("Zoë", "utf-16-le"),
        ("Zoë", "utf-32"),
    ],
)
def test_another_encoding_is_asked_for_and_never_guessed(score, name, encoding):
    texts = {"in.csv": f"{HEADER}1,{name},2,3,true\n", "in.jsonl": json_lines([{**RECORDS[0], "name": name}])}
    for file, text in texts.items():
        with pytest.raises(af.Error, match=r"line \d.*--encoding"):
            score(echo, saved(file, text.encode(encoding)))
        assert score(echo, file, encoding=encoding)["n"] == [name]


product = traced(lambda count: count, count="float64")


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ('price,count\n19.99,3\n5,"1,200"\n', 1200),
        ("price;count\n19,99;3\n5;1.200\n", 1200),
        ("id;count\n" + "a;1\n" * 3000 + "a;0.5\na;1.200\n", 1.2),
        ("id\tcount\n" + "a\t1\n" * 3000 + "a\t0,5\na\t1.200\n", 1200),
        ("id,count\n" + "a,1\n" * 3000 + 'a,0.5\na,"1,200"\n', 1200),
        ("id,count\n" + "a,1\n" * 3000 + 'a,"0,5"\na,"1,200"\n', 1.2),
        ("version;count\n1.2;3\n1.2.1;1.200\n", None),
        ('id,count\na,0.5\na,0.25\na,"0,5"\na,"1,200"\n', None),
    ],
    ids=range(8),
)
def test_any_of_a_files_numbers_may_show_its_decimal_mark(score, text, last):
    if last is None:
        with pytest.raises(af.Error, match="may separate decimals or thousands"):
            score(product, saved("in.csv", text), rejects="rejects.csv")
    else:
        assert score(product, saved("in.csv", text))["output"][-1] == last


@pytest.mark.parametrize(
    "name", ["a\nb", "a\r\nb", 'a "b"', "a\tb", " a ", "a\0", "", "[1]", "NA", "👩‍🎨", "a\u2028b"]
)
def test_text_reaches_the_function_as_it_is(score, name):
    quoted = name.replace('"', '""')
    assert score(echo, saved("in.csv", f'{HEADER}1,"{quoted}",2,3,true\n'))["n"] == [name]
    assert score(echo, saved("in.jsonl", json_lines([{**RECORDS[0], "name": name}])))["n"] == [name]


def test_a_value_that_is_an_inputs_name_is_not_taken_for_the_header(score):
    saved("in.csv", "review,kind\ngood,audio\nbad,text\nfine,video\n")
    with pytest.raises(af.Error, match="--header-line"):
        score(traced(lambda text: text, text="string"), "in.csv")


def test_a_glob_doesnt_take_a_title_for_the_header(score):
    total = traced(lambda x: x.sum(axis=1), x=(["n", "k"], "float32"))
    saved("in.csv", "February\nf1,f2\n1,2\n")
    assert score(total, "in.csv", columns={"x": "f*"}) == {"output": [3]}


def test_a_stray_quote_costs_one_row(score):
    saved("in.csv", CSV.replace("José", '"José').replace('"Smith, Anna"', "Smith"))
    assert score(echo, "in.csv", keep="id", rejects="rejects.csv")["id"] == ["012", "103"]


@pytest.mark.parametrize(
    ("line", "id", "user"),
    [
        ('{"id": "007", "user": "2"}', "007", 2),
        ('{"id": 1.5, "user": 2.0}', 1.5, 2),
        (f'{{"id": {2**53 + 1}, "user": {2**53 + 1}}}', 2**53 + 1, 2**53 + 1),
        ('{"ID": true, "user": true}', True, 1),
        ('{"user": 2, "other": 1, "other": 2}', None, 2),
        ('{"id": 1, "user": 2} {"id": 1, "user": 2}', 0.5, 1),
        ('{"id": 1, "user": 2, "user": 3}', 0.5, 1),
    ],
)
def test_a_late_row_of_other_kinds_is_read_exactly_or_rejected(score, line, id, user):
    saved("in.jsonl", '{"id": 0.5, "user": 1.0}\n' * 1100 + line)
    scored = score(traced(lambda user: user, user="int64"), "in.jsonl", keep="id", rejects="rejects.csv")
    assert (scored["id"][-1], scored["output"][-1]) == (id, user)
    assert type(scored["id"][-1]) is type(id)


@pytest.mark.parametrize("other", ['"1"', "true", "1.5", "[1]"])
def test_a_late_kept_value_is_not_taken_for_the_usual_kind(score, other):
    for usual in ("1", '"a"', "false"):
        saved("in.jsonl", f'{{"id": {usual}, "user": 1}}\n' * 1100 + f'{{"id": {other}, "user": 1}}')
        last = score(traced(lambda user: user, user="int64"), "in.jsonl", keep="id")["id"][-1]
        assert json.dumps(last) == other
