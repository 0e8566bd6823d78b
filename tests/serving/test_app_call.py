import asyncio

import numpy as np
import pytest

import asyncflow as af
from asyncflow.serving import App
from tests.serving.apps import client_of, outputs, predict, under_asyncio
from tests.serving.daemons import adder
from tests.serving.stores import IDS, Store


@under_asyncio
async def test_a_call_shares_a_batch_with_requests():
    store = Store()
    async with App(store.models, batch_wait=1000, max_batch_size=3) as app, client_of(app) as client:
        request = predict(client, [1])
        first, second = await asyncio.gather(app.call("m", ids=[2]), app.call("m", ids=np.array([3])))
        assert (first.tolist(), second.tolist(), await outputs(request)) == ([20], [30], [[10]])
    assert sorted(*store.calls) == [1, 2, 3]


@under_asyncio
async def test_nests_go_in_and_come_out_and_a_signature_can_be_chosen():
    function = af.function(lambda model, pair: ({"sum": model["a"] + pair[1]}, pair[0]))
    nested = function.trace({"a": IDS}, (af.Spec(["n"], "string"), IDS))
    app = App({"m": {"serving_default": nested, "other": adder(1)}})
    sums, texts = await app.call("m", model={"a": [1]}, pair=(["é"], [2]))
    assert (sums["sum"].tolist(), texts.tolist()) == ([3], ["é".encode()])
    assert (await app.call("m", signature_name="other", x=[1])).tolist() == [2]


@under_asyncio
async def test_the_caller_gets_the_error_itself():
    async with App(Store().models) as app:
        with pytest.raises(af.OpError, match="no such user") as caught:
            await app.call("m", ids=[-1])
        assert isinstance(caught.value.__cause__, KeyError)
        for inputs in ({"id": [1]}, {"ids": [1.5]}, {"ids": [[1], [1, 2]]}):
            with pytest.raises(af.SignatureError):
                await app.call("m", **inputs)
        with pytest.raises(af.Error, match="no model 'absent'"):
            await app.call("absent")


@under_asyncio
async def test_requests_never_undo_each_others_updates_of_a_variable():
    total = af.Variable(np.int64(0))

    @af.op(returns=lambda x: x, loop="asyncio")
    async def later(x):
        await asyncio.sleep(0.001)
        return x

    one = af.Spec([], "int64")
    signatures = {
        "set": af.function(lambda x: total.assign(later(total.read()) + x)).trace(one),
        "add": af.function(lambda x: total.assign_add(x)).trace(one),
    }
    async with App({"m": signatures}) as app:
        await asyncio.gather(*(app.call("m", signature_name=name, x=1) for name in [*signatures] * 10))
    assert total.read() == 20
