"""Models in plain JAX, through jax2tf."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.importers.stablehlo.models.exporting import floats, ids, save


def cached_decoder(folder):
    """Greedy decoding in a `while_loop`, with a cache of keys and values, until every row has ended."""
    steps, weights = 8, {"table": floats(11, 8), "qkv": floats(8, 3, 2, 4, scale=0.5), "out": floats(8, 11)}

    def decode(weights, first):
        def step(state):
            at, tokens, cache, done = state
            x = weights["table"][tokens[:, at]] + jnp.sin(at * jnp.arange(8.0))
            projected = jnp.einsum("bd,dnhk->nbhk", x, weights["qkv"])
            cache = lax.dynamic_update_slice_in_dim(cache, projected[1:, :, None], at, 2)
            scores = jnp.einsum("bhk,bthk->bht", projected[0], cache[0])
            shares = jax.nn.softmax(jnp.where(jnp.arange(steps) <= at, scores, -jnp.inf))
            mixed = jnp.einsum("bht,bthk->bhk", shares, cache[1]).reshape(x.shape)
            token = jnp.where(done, 0, ((x + mixed) @ weights["out"]).argmax(-1))
            return at + 1, tokens.at[:, at + 1].set(token), cache, done | (token == 0)

        rows = first.shape[0]
        tokens = jnp.zeros((rows, steps), jnp.int32).at[:, 0].set(first)
        state = 0, tokens, jnp.zeros((2, rows, steps, 2, 4)), jnp.zeros(rows, bool)
        count, tokens, cache, _ = lax.while_loop(lambda s: (s[0] < steps - 1) & ~s[3].all(), step, state)
        return {"tokens": tokens, "count": count, "keys": cache[0]}

    return save(folder, decode, weights, {"first": "b"}, [{"first": ids(11, rows)} for rows in (4, 1)])


def routed_experts(folder):
    """Top-2 routing and nucleus filtering, exported for three platforms and with a gradient."""
    weights = {"router": floats(6, 5), "up": floats(5, 6, 7, scale=0.4), "down": floats(5, 7, 9, scale=0.4)}

    def route(weights, x):
        gates, chosen = lax.top_k(x @ weights["router"], 2)
        hidden = jax.nn.silu(jnp.einsum("btd,btedf->btef", x, weights["up"][chosen]))
        logits = jnp.einsum("bte,btef,btefv->btv", jax.nn.softmax(gates), hidden, weights["down"][chosen])
        order = jnp.argsort(-logits)
        mass = jnp.cumsum(jnp.take_along_axis(jax.nn.softmax(logits), order, -1), -1)
        kept = jnp.take_along_axis(mass < 0.8, jnp.argsort(order), -1)
        return {"logits": jnp.where(kept, logits, -99.0), "load": jax.nn.one_hot(chosen, 5).sum((1, 2))}

    calls = [{"x": floats(*shape)} for shape in ((3, 4, 6), (1, 2, 6))]
    platforms = ("tpu", "cpu", "cuda")
    return save(
        folder,
        route,
        weights,
        {"x": "b,t,6"},
        calls,
        native_serialization_platforms=platforms,
        with_gradient=True,
    )


def message_passing(folder):
    """Graph attention over any number of nodes and edges, with a scan over the layers."""
    weights = {"mix": floats(3, 5, 5, scale=0.5), "score": floats(3, 10)}

    def embed(weights, nodes, senders, receivers):
        def layer(x, own):
            count, x = x.shape[0], x @ own["mix"]
            scores = jax.nn.leaky_relu(jnp.concatenate([x[senders], x[receivers]], 1) @ own["score"])
            powers = jnp.exp(scores - jax.ops.segment_max(scores, receivers, count)[receivers])
            shares = powers / jax.ops.segment_sum(powers, receivers, count)[receivers]
            x = jax.nn.elu(x.at[receivers].add(shares[:, None] * x[senders]))
            return x, jnp.linalg.norm(x, axis=1).mean()

        x, norms = lax.scan(layer, nodes, weights)
        return {"nodes": x, "norms": norms}

    calls = [
        {"nodes": floats(n, 5), "senders": ids(n, edges), "receivers": ids(n, 1, edges)[0]}
        for n, edges in ((6, 14), (2, 3))
    ]
    return save(folder, embed, weights, {"nodes": "n,5", "senders": "e", "receivers": "e"}, calls)


def kalman_filter(folder):
    """A filter with solves, a Cholesky factor and a branch on missing readings, mapped over the rows."""
    weights = {"motion": np.eye(3, dtype=np.float32) + floats(3, 3, scale=0.1), "sensor": floats(2, 3)}

    def track(weights, readings):
        motion, sensor = weights["motion"], weights["sensor"]

        def step(state, reading):
            mean, spread = motion @ state[0], motion @ state[1] @ motion.T + 0.1 * jnp.eye(3)
            doubt, error = sensor @ spread @ sensor.T + jnp.eye(2), reading - sensor @ mean
            gain = jnp.linalg.solve(doubt, sensor @ spread).T
            updated = mean + gain @ error, spread - gain @ sensor @ spread
            state = lax.cond(reading[0] > 1, lambda: (mean, spread), lambda: updated)
            return state, (state[0], jax.scipy.stats.multivariate_normal.logpdf(error, jnp.zeros(2), doubt))

        means, scores = jax.vmap(lambda row: lax.scan(step, (jnp.zeros(3), jnp.eye(3)), row)[1])(readings)
        return {"means": means, "likelihood": scores.sum(1)}

    calls = [{"readings": floats(*shape)} for shape in ((3, 6, 2), (1, 2, 2))]
    return save(folder, track, weights, {"readings": "b,t,2"}, calls)


def keyword_spotter(folder):
    """Frames, a spectrum, a strided convolution and a linear recurrence, for audio of any length."""
    weights = {
        "mel": np.abs(floats(9, 5)),
        "conv": floats(3, 5, 4, scale=0.3),
        "decay": floats(4),
        "out": floats(4, 3),
    }

    def spot(weights, audio):
        starts = 8 * jnp.arange((audio.shape[1] - 16) // 8 + 1)
        frames = audio[:, starts[:, None] + jnp.arange(16)] * jnp.hanning(16)
        mel = jnp.log(jnp.abs(jnp.fft.rfft(frames)) ** 2 @ weights["mel"] + 1e-3)
        x = lax.conv_general_dilated(
            mel, weights["conv"], (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
        )
        decay = jax.nn.sigmoid(weights["decay"])
        states = lax.scan(lambda h, row: (decay * h + row,) * 2, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1]
        return {"scores": jax.nn.log_softmax(jnp.tanh(states).max(0) @ weights["out"])}

    calls = [{"audio": floats(*shape)} for shape in ((2, 100), (1, 41))]
    return save(folder, spot, weights, {"audio": "b,n"}, calls, polymorphic_constraints=["n >= 32"])
