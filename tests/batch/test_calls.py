"""How columns become arguments, rows become batches, and results become columns."""

from pathlib import Path

import numpy as np
import onnx.parser
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trio

import asyncflow as af
from asyncflow import batch
from tests.batch.models import double, people, traced, weigh, with_lookup


def stored(**columns):
    pq.write_table(pa.table(columns), "in.parquet")
    return "in.parquet"


def test_columns_are_renamed_and_gathered(score):
    rows = stored(a=[1], bc=[[2.0, 3.0]], features=[{"age": 4}], score=[9])
    assert score(weigh, rows, columns={"x": "a,bc"}) == {"score": [321]}
    assert score(double, rows, columns={"user": "features.age"}) == {"output": [8]}
    with pytest.raises(af.Error, match="--keep NEW_NAME=score"):
        score(weigh, rows, columns={"x": "a,bc"}, keep="score")
    assert score(weigh, rows, columns={"x": "bc,a"}, keep="old=score") == {"old": [9], "score": [132]}
    with pytest.raises(af.Error, match=r"'y', which is not an input\. The inputs are: x"):
        score(weigh, rows, columns={"y": "a"})


@pytest.mark.parametrize(
    ("value", "shape", "fed"),
    [
        (5, [1], [5]),
        ([5], [], 5),
        (5, ["k"], [5]),
        ([1, 2, 3, 4], [2, 2], [[1, 2], [3, 4]]),
        ([[1, 2], [3, 4]], [2, "k", 1], [[[1], [2]], [[3], [4]]]),
        ([[1, 2, 3], [4, 5, 6]], [3, 2], None),
        ([1, 2], [3], None),
    ],
)
def test_a_row_is_reshaped_only_if_no_value_moves(score, value, shape, fed):
    same = traced(lambda x: x, x=(["n", *shape], "int32"))
    assert score(same, stored(x=[value]), rejects="rejects.csv") == ({} if fed is None else {"output": [fed]})


@pytest.mark.parametrize(
    ("value", "dtype"), [(2**31, "int32"), (-1, "uint64"), (1.5, "int64"), (2, "bool"), (1e39, "float32")]
)
def test_a_value_is_never_changed_to_fit(score, value, dtype):
    with pytest.raises(batch.JobError, match=f"row 1: column 'x' has .*, which doesn't fit {dtype}"):
        score(traced(lambda x: x, x=dtype), stored(x=[value]))


def test_nulls_can_be_nan(score):
    missing = traced(lambda x: np.isnan(x), x="float32")
    assert score(missing, stored(x=[1.0, None]), nulls_as_nan=True) == {"output": [False, True]}


def test_lists_of_different_lengths_keep_their_order():
    x = [list(range(at % 4)) for at in range(50)]
    batch.run(
        traced(lambda x: x + 1, x=(["n", "k"], "int64")), stored(x=x, at=range(50)), "out.parquet", keep="at"
    )
    assert pq.read_table("out.parquet").to_pydict() == {
        "at": list(range(50)),
        "output": [[each + 1 for each in row] for row in x],
    }


def test_an_input_without_rows_may_differ_between_rows_or_keep_its_default(score):
    scaled = af.function(lambda x, scale=2.0: x * scale, jit=False).trace(af.Spec(["n"], "float64"))
    assert score(scaled, stored(x=[1, 2, 3], scale=[10, 100, 10])) == {"output": [10, 200, 30]}
    assert score(scaled, stored(x=[1, 2, 3])) == {"output": [2, 4, 6]}


def test_rows_that_are_not_independent_need_a_batch_size(score):
    centred = traced(lambda x: x - x.min(), x="int64")
    rows = stored(x=[1, 2, 3, None, 5, 7, 9])
    with pytest.raises(af.Error, match=r"depend on the batch size.*--batch-size.*test_calls\.py"):
        score(centred, rows)
    assert score(centred, rows, batch_size=3, rejects="rejects.csv") == {"output": [0, 1, 2, 0, 2, 0]}


def test_an_output_must_have_a_row_for_each_row(score):
    total = traced(lambda x: x.sum(), x=(["n", 2], "int64"))
    with pytest.raises(af.Error, match="--batch-size 1"):
        score(total, stored(x=[[1, 2], [3, 4]]), batch_size=2)
    assert score(total, "in.parquet", batch_size=1) == {"output": [3, 7]}
    with pytest.raises(batch.JobError, match="has 1 rows for a batch of 2"):
        score(traced(lambda x: x[x > 1], x="int64"), stored(x=[1, 2]), batch_size=2)


def test_an_outputs_rows_are_found_by_its_type_and_not_by_its_size(score):
    state = traced(lambda x: np.stack([x, -x]), x="int64")
    assert score(state, stored(x=[1, 2]), batch_size=2) == {"output": [[1, -1], [2, -2]]}
    with pytest.raises(af.Error, match="doesn't have a row for each"):
        score(traced(lambda x: np.stack([x.min(), x.max()]), x="int64"), "in.parquet", batch_size=2)


def test_a_model_exported_for_one_row_is_called_for_each(score):
    one = traced(lambda x: {"total": x.sum(axis=1), "both": x[0]}, x=([1, 2], "int64"))
    assert score(one, stored(x=[[1, 2], [3, 4]])) == {"total": [3, 7], "both": [[1, 2], [3, 4]]}


def test_a_model_exported_for_several_rows_has_its_last_batch_filled(score):
    four = traced(lambda x: x * 2, x=([4], "int64"))
    with pytest.raises(af.Error, match=r"--batch-size 4.*--batch-size 1"):
        score(four, stored(x=range(6)))
    assert score(four, "in.parquet", batch_size=4) == {"output": [0, 2, 4, 6, 8, 10]}
    assert score(four, stored(x=[[1, 2, 3, 4]]), batch_size=1) == {"output": [[2, 4, 6, 8]]}


def test_an_unknown_rank_follows_the_rows(score):
    same = traced(lambda x: x, x=(None, "int64"))
    assert score(same, stored(x=[[[1, 2]], None]), batch_size=1, rejects="rejects.csv") == {
        "output": [[[1, 2]]]
    }


def test_results_have_the_declared_types():
    def several(x):
        return {"pair": np.stack([x, x], axis=1), "half": x.astype("float16"), "wave": x * 1j, "big": x > 0}

    batch.run(traced(several, x="float32"), stored(x=[2]), "out.arrow")
    table = pa.ipc.open_file("out.arrow").read_all()
    pair = pa.list_(pa.float32(), 2)
    assert table.schema.types == [pair, pa.float16(), pair, pa.bool_()]
    assert table["wave"].to_pylist() == [[0, 2]]


def test_strings_that_are_not_text_need_a_flag():
    same = traced(lambda x: x, x="string")
    with pytest.raises(batch.JobError, match="--binary-strings"):
        batch.run(same, stored(x=[b"\xff"]), "out.parquet")
    batch.run(same, "in.parquet", "out.parquet", binary_strings=True)
    assert pq.read_table("out.parquet")["output"].to_pylist() == [b"\xff"]


def test_variables_are_written_in_the_rows_order(score):
    total = af.Variable(np.int64(0))

    def running(x):
        before = total.read()
        total.assign_add(x.sum())
        return before + np.cumsum(x)

    function = traced(running, x="int64")
    assert (
        score(function, stored(x=range(40000)), batch_size=5000)["output"]
        == np.arange(40000).cumsum().tolist()
    )
    with pytest.raises(af.Error, match="writes a variable"):
        score(function, "in.parquet", batch_size=2, scheduler="local")


def test_lookups_overlap_and_results_stay_in_order(score):
    waiting, most, all_in = set(), [], trio.Event()

    async def gate(user):
        waiting.add(user[0])
        most.append(len(waiting))
        if len(waiting) == 8:
            all_in.set()
        await all_in.wait()
        await trio.sleep(0.001 * (-user[0] % 7))
        waiting.remove(user[0])
        return user

    pq.write_table(people(300), "in.parquet")
    found = score(with_lookup(gate, timeout=60), "in.parquet", batch_size=10, concurrency=8)
    assert found == {"found": list(range(300))}
    assert max(most) == 8


def test_reading_doesnt_run_far_ahead_of_a_slow_batch(score):
    begun, ahead = [], []

    async def first_is_slow(user):
        begun.append(user[0])
        if user[0] == 0:
            await trio.sleep(0.3)
            ahead.append(len(begun))
        return user

    score(with_lookup(first_is_slow), stored(user=range(100)), batch_size=1, concurrency=4)
    assert ahead[0] <= 5


def test_wide_rows_get_small_batches(score):
    sizes = []
    note = af.op(
        lambda x: (sizes.append(len(x)), x)[1], returns=lambda x: x, per_row=True, name="batch_test_note"
    )
    wide = traced(lambda x: (note(x)[:, None] * np.ones(1 << 18, "float32")).max(axis=1), x="float32")
    score(wide, stored(x=range(20)))
    assert sorted(sizes) == [4, 8, 8]


@pytest.mark.parametrize("format", ["parquet", "jsonl", "csv"])
def test_the_batch_size_follows_the_rows_in_any_order(score, format):
    shapes = []

    def note(x):
        shapes.append(x.shape)
        return x

    noted = af.op(note, returns=lambda x: x, per_row=True, name="batch_test_shapes")
    attending = traced(
        lambda x: (noted(x)[:, :, None] * x[:, None, :]).sum(axis=(1, 2)), x=(["n", "k"], "float64")
    )
    short, long = [[1.0] * 2] * 200, [[1.0] * 500] * 12
    for rows in (short + long, long + short):
        lines = [f'{{"x": {row}}}' if format == "jsonl" else f'"{row}"' for row in rows]
        Path(f"in.{format}").write_text("\n".join(["x"] * (format == "csv") + lines))
        stored(x=rows)
        shapes.clear()
        assert score(attending, f"in.{format}")["output"] == [len(row) ** 2 for row in rows]
        # Four long rows make a tensor of 8 MB.
        assert {length: max(count for count, own in shapes if own == length) for length in (2, 500)} == {
            2: 200,
            500: 4,
        }


def test_long_rows_are_read_a_few_at_a_time_wherever_they_are(score, monkeypatch):
    monkeypatch.setattr("asyncflow.batch.job.pace.BATCH_BYTES", 1 << 16)
    monkeypatch.setattr("asyncflow.batch.readers.text.BLOCK_BYTES", 1 << 12)
    sizes = []

    async def lookup(user):
        sizes.append(int((user >= 5000).sum()))
        return user

    Path("in.csv").write_text(
        "user,note\n" + "".join(f"{at},{'a' * 10_000 * (at >= 5000)}\n" for at in range(5050))
    )
    assert score(with_lookup(lookup), "in.csv") == {"found": list(range(5050))}
    assert max(sizes) <= 13


def test_a_column_overrides_an_onnx_initialiser(score):
    graph = "g (float[n] price, float[1] cut) => (float[n] total) <float[1] cut = {1}>"
    graph += "{ total = Sub(price, cut) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}'), "model.onnx")
    function = af.load("model.onnx", jit=False)["main"]
    Path("more.csv").write_text("price\n10\n")
    assert score(function, [stored(price=[10, 10], Cut=[4, 5]), "more.csv"]) == {"total": [6, 5, 9]}
    assert score(function, stored(price=[10], rebate=[3]), columns={"cut": "rebate"}) == {"total": [7]}
