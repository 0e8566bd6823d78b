"""How a loop that waits for kernels is cut up, when its state grows."""

import numpy as np
import trio
import trio.testing

import asyncflow as af


@af.op(returns=lambda x: af.Spec(x.shape, x.dtype))
async def slowly(x):
    await trio.sleep(1)
    return x


def test_a_decoders_layers_are_one_segment_beside_a_kernel():
    def generate(x, n, check=lambda x: x):
        caches = [x] * 6
        for _ in range(n):
            for layer in range(6):
                caches[layer] = np.concatenate([caches[layer], np.tanh(x)])
                x = x @ caches[layer].T @ caches[layer] / 64
            if check(x.max()) > 100:
                break
        return x

    f, x = af.function(lambda x, n: generate(x, n, slowly)), np.ones((1, 64), np.float32)
    result = trio.run(f.acall, x, np.int64(3), clock=trio.testing.MockClock(autojump_threshold=0.05))
    np.testing.assert_allclose(result, generate(x, 3), rtol=1e-4)
    steps = f._compiled[0].executable.describe().split("step")
    assert sum("product" in step or "matmul" in step or "reduce_add" in step for step in steps) == 1


def test_lookups_still_overlap_while_a_list_grows():
    in_flight, most = [], []

    @af.op(returns=lambda i: af.Spec([1], "int64"))
    async def look_up(i):
        in_flight.append(i)
        most.append(len(in_flight))
        await trio.sleep(1)
        return [in_flight.pop() * 0 + i]

    @af.function
    def gather(n):
        def step(i, found):
            return i + 1, np.concatenate([found, look_up(i)])

        return af.while_loop(lambda i, _: i < n, step, (np.int64(0), np.zeros(0, np.int64)))[1]

    result = trio.run(gather.acall, np.int64(8), clock=trio.testing.MockClock(autojump_threshold=0.05))
    assert (result.tolist(), max(most)) == (list(range(8)), 8)
