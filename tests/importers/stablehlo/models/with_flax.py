"""Flax models, through jax2tf."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from tests.importers.stablehlo.models.exporting import floats, ids, save


def saved(folder, model, shapes, calls):
    """Biases and statistics start as zeros and ones, which would hide a mistake."""
    variables = model.init(jax.random.key(0), **calls[0])
    return save(
        folder, model.apply, jax.tree.map(lambda x: x + floats(*x.shape, scale=0.1), variables), shapes, calls
    )


def vision_transformer(folder):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, image):
            x = nn.Conv(8, (4, 4), 4)(image).reshape(image.shape[0], -1, 8)
            token = self.param("token", nn.initializers.normal(), (1, 1, 8))
            x = jnp.concatenate([jnp.tile(token, (x.shape[0], 1, 1)), x], 1)
            x += self.param("positions", nn.initializers.normal(), (7, 8))
            for _ in range(2):
                x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
                x += nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.LayerNorm()(x)), approximate=False))
            return {"logits": nn.Dense(5)(x[:, 0])}

    return saved(
        folder, Model(), {"image": "b,8,12,3"}, [{"image": floats(rows, 8, 12, 3)} for rows in (3, 1)]
    )


def residual_network(folder):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, image):
            x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(8, (5, 5), 2)(image / 255.0)))
            x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
            y = nn.hard_swish(nn.GroupNorm(2)(nn.Conv(8, (3, 3), 2, feature_group_count=8)(x)))
            y *= nn.sigmoid(nn.Dense(8)(y.mean((1, 2), keepdims=True)))
            x = y + nn.avg_pool(x, (2, 2), (2, 2), "SAME", count_include_pad=False)
            return {"probabilities": nn.softmax(nn.Dense(4)(x.mean((1, 2))))}

    calls = [{"image": ids(256, *shape).astype("uint8")} for shape in ((2, 19, 24, 3), (1, 32, 17, 3))]
    return saved(folder, Model(), {"image": "b,h,w,3"}, calls)


def masked_tagger(folder):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, words, lengths):
            both = nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(5)), nn.RNN(nn.GRUCell(4)))
            x = both(nn.Embed(20, 6)(words), seq_lengths=lengths)
            last, x = nn.RNN(nn.SimpleCell(4), return_carry=True)(x, seq_lengths=lengths)
            return {"tags": nn.Dense(3)(x), "summary": last}

    calls = [
        {"words": ids(20, rows, steps), "lengths": 1 + ids(steps, rows)} for rows, steps in ((3, 6), (1, 2))
    ]
    return saved(folder, Model(), {"words": "b,t", "lengths": "b"}, calls)


def denoising_unet(folder):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, image, time):
            angles = time[:, None] * 10.0 ** -jnp.arange(2)
            skip = nn.Conv(4, (3, 3), padding="CIRCULAR")(image)
            skip += nn.Dense(4)(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1))[:, None, None]
            x = nn.silu(nn.InstanceNorm()(nn.Conv(6, (3, 3), 2, kernel_dilation=2)(skip)))
            grown = jax.image.resize(x, (*skip.shape[:3], 6), "bilinear")
            x = jnp.concatenate([nn.ConvTranspose(4, (4, 4), (2, 2))(x), grown, skip], -1)
            return {"noise": nn.Conv(2, (1, 1))(x)}

    calls = [{"image": floats(rows, 8, 6, 2), "time": floats(rows)} for rows in (2, 1)]
    return saved(folder, Model(), {"image": "b,8,6,2", "time": "b"}, calls)


def rotary_llm(folder):
    """In NNX: grouped queries, rotary positions, a causal mask and tied embeddings."""

    def rotated(x):
        angles = jnp.arange(x.shape[1])[:, None, None] * 100.0 ** -(jnp.arange(2) / 2)
        even, odd = x[..., ::2], x[..., 1::2]
        turned = (
            even * jnp.cos(angles) - odd * jnp.sin(angles),
            even * jnp.sin(angles) + odd * jnp.cos(angles),
        )
        return jnp.stack(turned, -1).reshape(x.shape)

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.norm = nnx.Embed(13, 16, rngs=rngs), nnx.RMSNorm(16, rngs=rngs)
            self.heads = nnx.LinearGeneral(16, (8, 4), rngs=rngs)
            self.up, self.down = nnx.Linear(16, 24, rngs=rngs), nnx.Linear(12, 16, rngs=rngs)

        def __call__(self, tokens):
            x = self.embed(tokens)
            q, k, v = jnp.split(self.heads(self.norm(x)), (4, 6), 2)
            x += jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True).reshape(x.shape)
            gate, value = jnp.split(self.up(self.norm(x)), 2, -1)
            logits = self.embed.attend(x + self.down(nnx.silu(gate) * value))
            return {"logits": logits, "next": logits[:, -1].argmax(-1)}

    structure, state = nnx.split(Model(nnx.Rngs(0)))
    calls = [{"tokens": ids(13, *shape)} for shape in ((2, 7), (1, 1))]
    return save(
        folder, lambda state, tokens: nnx.merge(structure, state)(tokens), state, {"tokens": "b,t"}, calls
    )
