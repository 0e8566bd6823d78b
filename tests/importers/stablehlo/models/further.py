"""Models of other kinds: searches, solvers, samplers and signal processing."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
from flax import linen as nn
from jax import lax
from jax.experimental.ode import odeint
from keras import layers

from tests.importers.stablehlo.models import with_flax, with_keras
from tests.importers.stablehlo.models.exporting import floats, ids, save


def selective_state_space(folder):
    """A causal depthwise convolution, and a recurrence by `associative_scan`."""
    weights = {
        "conv": floats(3, 1, 6),
        "step": floats(6, 6, scale=0.3),
        "a": floats(6, 4),
        "bc": floats(6, 8),
    }

    def mix(weights, x):
        names = ("NWC", "WIO", "NWC")
        x = jax.nn.silu(lax.conv_general_dilated(x, weights["conv"], (1,), [(2, 0)], None, None, names, 6))
        step, (b, c) = jax.nn.softplus(x @ weights["step"]), jnp.split(x @ weights["bc"], 2, -1)
        decay = jnp.exp(-step[..., None] * jnp.exp(weights["a"]))
        pushes = jnp.einsum("btd,btn,btd->btdn", step, b, x)
        _, states = lax.associative_scan(
            lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (decay, pushes), axis=1
        )
        return {"y": jnp.einsum("btdn,btn->btd", states, c)}

    return save(folder, mix, weights, {"x": "b,11,6"}, [{"x": floats(rows, 11, 6)} for rows in (3, 1)])


def beam_search(folder):
    weights = {"table": floats(9, 5), "mix": floats(5, 5, scale=0.6), "out": floats(5, 9)}

    def search(weights, context):
        def step(at, state):
            tokens, hidden, scores = state
            hidden = jnp.tanh(hidden @ weights["mix"] + weights["table"][tokens[:, :, at - 1]])
            totals = scores[..., None] + jax.nn.log_softmax(hidden @ weights["out"])
            scores, best = lax.top_k(totals.reshape(rows, -1), 3)
            tokens, hidden = (jnp.take_along_axis(x, (best // 9)[..., None], 1) for x in (tokens, hidden))
            return tokens.at[:, :, at].set(best % 9), hidden, scores

        rows = context.shape[0]
        scores = jnp.tile(jnp.array([0, -1e9, -1e9]), (rows, 1))
        state = jnp.zeros((rows, 3, 6), jnp.int32), jnp.repeat(context[:, None], 3, 1), scores
        tokens, _, scores = lax.fori_loop(1, 6, step, state)
        return {"tokens": tokens, "scores": scores}

    return save(folder, search, weights, {"context": "b,5"}, [{"context": floats(n, 5)} for n in (4, 1)])


def viterbi_tagger(folder):
    """A linear-chain CRF: its best path, and its marginals as the gradient of its normaliser."""
    weights = {"emit": floats(4, 5), "move": floats(5, 5)}

    def tag(weights, x):
        def normaliser(scores):
            step = lambda before, own: (jax.nn.logsumexp(before[:, None] + weights["move"], 0) + own, None)  # noqa: E731
            return jax.nn.logsumexp(lax.scan(step, jnp.zeros(5), scores)[0])

        def best(scores):
            def forward(before, own):
                totals = before[:, None] + weights["move"]
                return totals.max(0) + own, totals.argmax(0)

            last, pointers = lax.scan(forward, jnp.zeros(5), scores)
            return lax.scan(lambda at, own: (own[at], at), last.argmax(), pointers, reverse=True)[1]

        scores = x @ weights["emit"]
        return {"path": jax.vmap(best)(scores), "marginals": jax.vmap(jax.grad(normaliser))(scores)}

    return save(folder, tag, weights, {"x": "b,t,4"}, [{"x": floats(*s)} for s in ((3, 6, 4), (1, 2, 4))])


def box_detector(folder):
    """Anchors, and suppression in a loop."""

    def suppressed(boxes, scores):
        scores, order = lax.top_k(scores, 8)
        boxes = boxes[order]
        low, high = boxes[:, :2], boxes[:, 2:]
        common = jnp.clip(jnp.minimum(high[:, None], high) - jnp.maximum(low[:, None], low), 0).prod(-1)
        area = (high - low).prod(-1)
        close = jnp.triu(common / (area[:, None] + area - common) > 0.1, 1)
        kept = lax.fori_loop(0, 8, lambda at, kept: kept & ~(close[at] & kept[at]), jnp.ones(8, bool))
        (chosen,) = jnp.nonzero(kept, size=4, fill_value=7)
        return boxes[chosen], scores[chosen], kept.sum()

    class Model(nn.Module):
        @nn.compact
        def __call__(self, image):
            x = nn.Conv(5, (3, 3), 2)(nn.leaky_relu(nn.Conv(6, (3, 3), 2)(image)))
            grid = jnp.stack(jnp.meshgrid(jnp.arange(4), jnp.arange(4), indexing="ij"), -1)
            centre, size = grid + nn.sigmoid(x[..., :2]), jnp.exp(x[..., 2:4])
            boxes = jnp.concatenate([centre - size, centre + size], -1).reshape(-1, 16, 4)
            boxes, scores, count = jax.vmap(suppressed)(boxes, nn.sigmoid(x[..., 4]).reshape(-1, 16))
            return {"boxes": boxes, "scores": scores, "count": count}

    calls = [{"image": floats(rows, 16, 16, 3)} for rows in (3, 1)]
    return with_flax.saved(folder, Model(), {"image": "b,16,16,3"}, calls)


def hamiltonian_flow(folder):
    """An adaptive solver over a network's gradient, and that network's Hessian."""
    weights = {"up": floats(4, 6, scale=0.5), "down": floats(6)}

    def flow(weights, start):
        energy = lambda x: jnp.tanh(x @ weights["up"]) @ weights["down"] + x @ x / 2  # noqa: E731
        motion = lambda x, _: jnp.roll(jax.grad(energy)(x), 2) * jnp.array([1, 1, -1, -1])  # noqa: E731
        path = jax.vmap(lambda x: odeint(motion, x, jnp.linspace(0, 1, 4), rtol=1e-6, atol=1e-6))(start)
        return {"path": path, "curvature": jax.vmap(lambda x: jnp.trace(jax.hessian(energy)(x)))(start)}

    return save(folder, flow, weights, {"start": "b,4"}, [{"start": floats(n, 4)} for n in (3, 1)])


def gaussian_process(folder):
    """A posterior at each point, and samples from a seed for each row."""
    weights = {"seen": floats(7, 2), "values": floats(7)}

    def predict(weights, x, seed):
        def kernel(a, b):
            distance = jnp.sqrt(3 * ((a[:, None] - b) ** 2).sum(-1) + 1e-9)
            return (1 + distance) * jnp.exp(-distance)

        factor = jax.scipy.linalg.cho_factor(kernel(weights["seen"], weights["seen"]) + 0.1 * jnp.eye(7))
        cross = kernel(x, weights["seen"])
        mean = cross @ jax.scipy.linalg.cho_solve(factor, weights["values"])
        spread = jnp.sqrt(1 - (cross @ jax.scipy.linalg.cho_solve(factor, jnp.eye(7)) * cross).sum(1))
        keys = jax.vmap(jax.random.key)(seed)
        samples = mean[:, None] + spread[:, None] * jax.vmap(lambda key: jax.random.normal(key, (5,)))(keys)
        return {
            "median": jnp.median(samples, 1),
            "chance": jax.scipy.stats.norm.cdf(mean / spread),
            "pick": jax.vmap(jax.random.categorical)(keys, samples),
        }

    calls = [{"x": floats(rows, 2), "seed": ids(1000, rows)} for rows in (4, 1)]
    return save(folder, predict, weights, {"x": "b,2", "seed": "b"}, calls)


def shifted_windows(folder):
    """Attention in rolled windows with relative positions, and a pixel shuffle."""

    class Model(nn.Module):
        @nn.compact
        def __call__(self, image):
            rows, height, width, _ = image.shape
            x = jnp.roll(nn.Conv(8, (3, 3), padding="REFLECT")(image), (-1, -1), (1, 2))
            x = x.reshape(rows, height // 2, 2, width // 2, 2, 8).swapaxes(2, 3).reshape(-1, 4, 8)
            places = np.indices((2, 2)).reshape(2, 4)
            offsets = np.tensordot([3, 1], places[:, :, None] - places[:, None] + 1, 1)
            bias = self.param("bias", nn.initializers.normal(), (2, 9))[:, offsets]
            q, k, v = (nn.DenseGeneral((2, 4))(nn.LayerNorm()(x)) for _ in range(3))
            x += nn.DenseGeneral(8, (-2, -1))(nn.dot_product_attention(q, k, v, bias[None]))
            x = (
                x.reshape(rows, height // 2, width // 2, 2, 2, 8)
                .swapaxes(2, 3)
                .reshape(rows, height, width, 8)
            )
            x = jnp.roll(x, (1, 1), (1, 2)).reshape(rows, height, width, 2, 2, 2).swapaxes(2, 3)
            return {"image": x.reshape(rows, 2 * height, 2 * width, 2)}

    calls = [{"image": floats(rows, 4, 6, 3)} for rows in (2, 1)]
    return with_flax.saved(folder, Model(), {"image": "b,4,6,3"}, calls)


def radiance_field(folder):
    """Trilinear samples of a grid, compositing, and resampling along each ray."""
    weights = {"grid": floats(5, 5, 5), "colour": floats(7, 3)}

    def render(weights, origin, direction):
        def ray(origin, direction):
            depths = jnp.linspace(0.0, 2.0, 8)
            points = origin + depths[:, None] * direction / jnp.linalg.norm(direction)
            density = jax.scipy.ndimage.map_coordinates(weights["grid"], list(2 + points.T), 1, "nearest")
            alpha = -jnp.expm1(-jax.nn.softplus(density))
            shares = alpha * jnp.cumprod(jnp.append(1.0, 1 - alpha[:-1]))
            features = jnp.column_stack([jnp.sin(points), jnp.cos(points), depths])
            finer = jnp.interp(jnp.array([0.55, 0.7, 0.9]), jnp.cumsum(shares) / shares.sum(), depths)
            return shares @ jax.nn.sigmoid(features @ weights["colour"]), jnp.sort(jnp.append(depths, finer))

        colour, depths = jax.vmap(ray)(origin, direction)
        return {"colour": colour, "depths": depths}

    calls = [{"origin": floats(rows, 3), "direction": floats(1, rows, 3)[0]} for rows in (5, 1)]
    return save(folder, render, weights, {"origin": "b,3", "direction": "b,3"}, calls)


def boosted_forest(folder):
    """Binned features, trees walked by gathers, and a histogram of the votes."""
    weights = {"feature": ids(4, 6, 7), "threshold": ids(5, 7, 6).T, "leaf": floats(6, 8)}

    def score(weights, x):
        bins = jnp.digitize(jnp.nan_to_num(x), jnp.array([-1.0, -0.3, 0.3, 1.0]))
        node, trees = jnp.zeros((x.shape[0], 6), jnp.int32), jnp.arange(6)
        for _ in range(3):
            value = jnp.take_along_axis(bins, weights["feature"][trees, node], 1)
            node = 2 * node + 1 + (value > weights["threshold"][trees, node])
        votes = jax.vmap(lambda own: jnp.bincount(own, length=8))(node - 7)
        return {"score": jax.nn.sigmoid(weights["leaf"][trees, node - 7].sum(1)), "votes": votes}

    return save(folder, score, weights, {"x": "b,4"}, [{"x": floats(rows, 4)} for rows in (6, 1)])


def audio_codec(folder):
    """Weight norm, residual vector quantisation, and an inverse spectrogram."""

    class Model(nn.Module):
        @nn.compact
        def __call__(self, audio):
            x = nn.glu(nn.WeightNorm(nn.Conv(12, (8,), 4, padding="CAUSAL"))(audio[..., None]))
            rest, codes = x, []
            for book in self.param("books", nn.initializers.normal(1.0), (2, 7, 6)):
                codes.append(((rest[:, :, None] - book) ** 2).sum(-1).argmin(-1))
                rest -= book[codes[-1]]
            size, phase = jnp.split(nn.Dense(10)(x - rest), 2, -1)
            frames = jnp.fft.irfft(jnp.exp(size + 1j * phase)) * jnp.hamming(8)
            places = 4 * jnp.arange(frames.shape[1])[:, None] + jnp.arange(8)
            sound = jnp.zeros((audio.shape[0], audio.shape[1] + 4)).at[:, places].add(frames)
            return {"codes": jnp.stack(codes, -1), "audio": sound}

    calls = [{"audio": floats(rows, 32)} for rows in (2, 1)]
    return with_flax.saved(folder, Model(), {"audio": "b,32"}, calls)


def speech_recogniser(folder):
    """Keras' own spectrogram, and a conformer's block."""
    audio = keras.Input((160,), name="audio")
    mel = layers.MelSpectrogram(32, 16, num_mel_bins=6, sampling_rate=8000, max_freq=3800)(audio)
    x = layers.Dense(8)(layers.Permute((2, 1))(layers.Rescaling(0.05)(mel)))
    x += layers.Attention(use_scale=True)([x, x])
    y = layers.RMSNormalization()(x)
    y = layers.DepthwiseConv1D(3, padding="same")(layers.Dense(8)(y) * layers.Dense(8, "sigmoid")(y))
    x += layers.Activation("swish")(layers.GroupNormalization(2)(y))
    x = layers.UpSampling1D()(layers.AveragePooling1D(2, padding="same")(layers.ZeroPadding1D()(x)))
    model = with_keras.built(audio, layers.Dense(5, "log_softmax")(x))
    return with_keras.saved(folder, model, [{"audio": floats(rows, 160)} for rows in (2, 1)])


def twin_network(folder):
    """One tower on two pictures, with Keras' image preprocessing inside."""
    tower = keras.Sequential(
        [
            layers.Resizing(10, 10, "bicubic", crop_to_aspect_ratio=True),
            layers.RandomFlip(),
            layers.CenterCrop(8, 8),
            layers.AutoContrast((-4, 4)),
            layers.Conv2D(4, 3, groups=1, dilation_rate=2, activation="selu"),
            layers.SpatialDropout2D(0.2),
            layers.GlobalMaxPooling2D(),
            layers.Dense(5, "softsign"),
        ]
    )
    left, right = (keras.Input((12, 16, 3), name=name) for name in ("left", "right"))
    model = with_keras.built([left, right], layers.Dot(1, normalize=True)([tower(left), tower(right)]))
    calls = [{"left": floats(rows, 12, 16, 3), "right": floats(1, rows, 12, 16, 3)[0]} for rows in (2, 1)]
    return with_keras.saved(folder, model, calls)
