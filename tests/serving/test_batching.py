import asyncio
import logging

import numpy as np
import pytest

import asyncflow as af
from asyncflow.serving.models import batching
from tests.serving.apps import metric, outputs, predict, serving, under_asyncio, until
from tests.serving.daemons import adder
from tests.serving.stores import IDS, Store


@under_asyncio
async def test_requests_that_arrive_together_share_a_call_and_get_their_own_rows():
    store = Store()
    async with serving(store.models) as client:
        assert store.calls == [], "warming up must not make a lookup"
        replies = await outputs(predict(client, [1]), predict(client, [2, 3]), predict(client, [4]))
        assert (replies, store.calls) == ([[10], [20, 30], [40]], [[1, 2, 3, 4]])


@under_asyncio
async def test_a_lone_request_waits_for_no_timer():
    async with serving({"m": adder(1)}) as client:
        await predict(client, [1])
        request, turns = predict(client, [1]), 0
        while not request.done():
            await asyncio.sleep(0)
            turns += 1
        assert turns < 20 and await outputs(request) == [[2]]


@under_asyncio
async def test_the_batch_size_counts_rows_and_splits_a_large_request():
    store = Store()
    async with serving(store.models, max_batch_size=3) as client:
        assert await outputs(predict(client, [1, 2]), predict(client, [3, 4])) == [[10, 20], [30, 40]]
        assert await outputs(predict(client, [*range(7)])) == [[*range(0, 70, 10)]]
        assert sorted(store.calls) == [[0, 1, 2], [1, 2], [3, 4], [3, 4, 5], [6]]


@under_asyncio
async def test_a_function_that_mixes_rows_is_neither_merged_nor_split_and_the_log_says_why(caplog):
    caplog.set_level(logging.INFO, "asyncflow.serving")
    centre = af.function(lambda x: x - x.mean(0)).trace(af.Spec(["n"], "float32"))
    async with serving({"m": centre}, max_batch_size=2) as client:
        replies = await outputs(predict(client, [1]), predict(client, [5]), predict(client, [0, 2, 4, 6]))
    assert replies == [[0], [0], [-3, -1, 1, 3]]
    (record,) = [record for record in caplog.records if record.event == "batching is off"]
    assert "reduce_" in record.fields["reason"] and "test_batching.py" in record.fields["reason"]


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"per_row": False}, {}),
        ({"effects": "log"}, {}),
        ({"effects": "log"}, {"force_batching": ["m"]}),
        ({}, {"max_batch_size": 0}),
    ],
)
@under_asyncio
async def test_unmerged_kernels_run_exactly_once_for_each_request(options, settings):
    store = Store(**options)
    async with serving(store.models, **settings) as client:
        assert await outputs(*(predict(client, [id]) for id in (1, -1, 2))) == [[10], 500, [20]]
    assert sorted(store.calls) == [[-1], [1], [2]]


@under_asyncio
async def test_batching_can_be_forced_and_falls_back_when_the_rows_do_not_add_up():
    store = Store(per_row=False)
    total = af.function(lambda x: x.sum(keepdims=True)).trace(IDS)
    async with serving(store.models | {"total": total}, force_batching=["m", "total"]) as client:
        assert await outputs(predict(client, [1]), predict(client, [2])) == [[10], [20]]
        assert store.calls == [[1, 2]]
        assert await outputs(*(predict(client, x, "total") for x in ([1], [2], [3, 4]))) == [[1], [2], [7]]


@under_asyncio
async def test_only_equal_shapes_and_equal_shared_values_are_merged():
    scale = af.function(lambda x, k: x * k).trace(af.Spec(["n", "s"], "int64"), af.Spec([], "int64"))
    async with serving({"m": scale}) as client:
        bodies = [([[1]], 2), ([[2]], 3), ([[3]], 2), ([[4, 5]], 2)]
        replies = await outputs(*(predict(client, {"x": x, "k": k}) for x, k in bodies))
        assert replies == [[[2]], [[6]], [[6]], [[8, 10]]]
        assert await metric(client, "asyncflow_batch_rows_count") == 3


@under_asyncio
async def test_inputs_with_unequal_rows_never_line_up_with_another_requests():
    add = af.function(lambda a, b: a + b).trace(IDS, IDS)
    async with serving({"m": add}) as client:
        bodies = [{"a": [1, 2], "b": [3]}, {"a": [1], "b": [2, 3]}, {"a": [1], "b": [2]}]
        assert await outputs(*(predict(client, body) for body in bodies)) == [400, 400, [3]]


@under_asyncio
async def test_a_bad_row_fails_its_own_request_alone():
    table = np.arange(5) * 2
    async with serving({"m": af.function(lambda ids: af.constant(table)[ids]).trace(IDS)}) as client:
        assert await outputs(*(predict(client, [id]) for id in (1, 99, 3))) == [[2], 400, [6]]


@under_asyncio
async def test_a_lookup_that_failed_for_a_batch_is_repeated_once_and_never_silently(caplog):
    store = Store()
    async with serving(store.models) as client:
        assert await outputs(*(predict(client, [id]) for id in (1, -1, 2))) == [[10], 500, [20]]
        assert await metric(client, "asyncflow_reruns_total") == 3
    assert sorted(store.calls) == [[-1], [1], [1, -1, 2], [2]]
    assert 'kernels_run_again=["fetch"]' in caplog.text


@under_asyncio
async def test_a_batch_is_cancelled_only_when_nobody_wants_it():
    store = Store()
    async with serving(store.models) as client:
        store.gate.clear()
        leaver, stayer = predict(client, [1]), predict(client, [2])
        await until(lambda: store.calls)
        both = [predict(client, [3]), predict(client, [4])]
        await until(lambda: len(store.calls) == 2)
        for request in (leaver, *both):
            request.cancel()
        await until(lambda: store.cancelled)
        store.gate.set()
        assert await outputs(stayer) == [[20]]
        assert (store.calls, store.cancelled) == ([[1, 2], [3, 4]], [[3, 4]])


@under_asyncio
async def test_a_full_queue_refuses_at_once_and_a_cancelled_request_gives_up_its_place():
    store = Store()
    async with serving(store.models, concurrency=1, max_queued_rows=3) as client:
        store.gate.clear()
        running = predict(client, [1])
        await until(lambda: store.calls)
        leaver, queued, refused = predict(client, [2, 3]), predict(client, [4]), predict(client, [5])
        assert ((await refused).status_code, (await refused).headers["retry-after"]) == (503, "1")
        leaver.cancel()
        await asyncio.wait([leaver])
        late = predict(client, [6, 7])
        await asyncio.sleep(0.01)
        assert await metric(client, "asyncflow_queued_rows") == 3
        store.gate.set()
        assert await outputs(running, queued, late) == [[10], [40], [60, 70]]
        assert store.calls == [[1], [4, 6, 7]]
        assert await metric(client, "asyncflow_queued_rows") == 0


@under_asyncio
async def test_the_servers_timeout_stops_a_loop_that_would_never_end():
    def count_down(n):
        return af.while_loop(lambda x: x != 0, lambda x: (x - 2,), (n,))[0]

    async with serving({"m": af.function(count_down).trace(af.Spec([], "int64"))}, timeout=0.5) as client:
        assert await outputs(predict(client, 1)) == [504]

        async def stopped():
            return await metric(client, "asyncflow_batch_rows_count") == 1

        await until(stopped)
        assert await outputs(predict(client, 4)) == [0]


@under_asyncio
async def test_a_configured_wait_gathers_rows_until_the_batch_is_full():
    store = Store()
    async with serving(store.models, batch_wait=1000, max_batch_size=2) as client:
        first = predict(client, [1])
        await asyncio.sleep(0.02)
        assert await outputs(first, predict(client, [2])) == [[10], [20]]
    async with serving(store.models, batch_wait=0.01) as client:
        assert await outputs(predict(client, [3])) == [[30]]
    assert store.calls == [[1, 2], [3]]


@under_asyncio
async def test_a_misspelt_optional_input_is_refused_and_not_given_its_default():
    scale = af.function(lambda x, factor=1: x * factor).trace(IDS)
    async with serving({"m": scale}) as client:
        bodies = [{"x": [2]}, {"x": [2], "factr": 3}, {"x": [2], "factor": 3, "note": 0}]
        assert await outputs(*(predict(client, body) for body in bodies)) == [[2], 400, [6]]


def recovering(store):
    """The recovery is in a called function, and a second one would catch what got past it."""
    inner = af.function(lambda ids: af.recover(store.fetch(ids), -1))
    return {"m": af.function(lambda ids: af.recover(inner(ids) + 1, 99)).trace(IDS)}


@under_asyncio
async def test_requests_that_may_recover_share_a_call_but_never_a_default(monkeypatch):
    monkeypatch.setattr(batching, "APART_SECONDS", 0)
    store = Store()
    async with serving(recovering(store)) as client:
        assert await outputs(predict(client, [1]), predict(client, [2, 3])) == [[11], [21, 31]]
        assert await outputs(predict(client, [-1])) == [[0]]
        assert store.calls == [[1, 2, 3], [-1]]
        assert await outputs(predict(client, [1]), predict(client, [2, -1])) == [[11], [0, 0]]
        assert await outputs(predict(client, [4]), predict(client, [5])) == [[41], [51]]
        assert sorted(store.calls[2:]) == [[1], [1, 2, -1], [2, -1], [4, 5]]
        (signature,) = (await client.get("/status.json")).json()["models"][0]["signatures"]
        assert signature["batched"] and signature["optimistic"]


@under_asyncio
async def test_requests_run_apart_for_a_while_after_a_recovery_was_needed(monkeypatch):
    monkeypatch.setattr(batching, "APART_SECONDS", 3600)
    store = Store()
    async with serving(recovering(store)) as client:
        for _ in range(2):
            assert await outputs(predict(client, [1]), predict(client, [-1])) == [[11], [0]]
    assert sorted(store.calls) == [[-1], [-1], [1], [1], [1, -1]]


@under_asyncio
async def test_a_request_that_may_recover_is_not_split():
    async with serving(recovering(Store()), max_batch_size=2) as client:
        assert await outputs(predict(client, [1, 2, -1])) == [[0, 0, 0]]


TABLE = np.arange(12).reshape(3, 4)
RECOVERIES = {
    "of a shape alone": lambda ids: np.ones_like(af.recover(TABLE[ids], np.zeros((ids.shape[0], 2), int))),
    "in a loop": lambda ids: af.while_loop(
        lambda at, x: at < 2, lambda at, x: (at + 1, af.recover(TABLE[x, 0] // 4, 1)), (0, ids)
    )[1],
    "for each row and for all": lambda ids: af.recover(
        TABLE[af.map(lambda id: af.recover(TABLE[id, 1], 0), ids) // 2, 0], -1
    ),
}


@pytest.mark.parametrize("name", RECOVERIES)
@under_asyncio
async def test_merging_changes_no_answer_of_a_function_that_recovers(name, monkeypatch):
    monkeypatch.setattr(batching, "APART_SECONDS", 0)
    function = af.function(RECOVERIES[name]).trace(IDS)
    async with serving({"m": function}) as client:
        for bodies in ([[0], [1, 0]], [[0], [7], [2, 1], [1, 9]]):
            alone = [function(np.array(ids)).tolist() for ids in bodies]
            assert await outputs(*(predict(client, ids) for ids in bodies)) == alone
        assert await metric(client, "asyncflow_reruns_total") == 4
