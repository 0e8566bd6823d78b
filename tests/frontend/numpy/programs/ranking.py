"""Ranking, metrics and small models, in plain NumPy."""

import math

import numpy as np

from tests.frontend.numpy.programs.catalogue import program

RNG = np.random.default_rng(1)
ITEMS = RNG.normal(size=(40, 6)).astype(np.float32)


def softmax(x, axis=-1):
    e = np.exp(x - np.max(x, axis=axis, keepdims=True))
    e /= e.sum(axis=axis, keepdims=True)
    return e


@program(lambda rng, n: (rng.normal(size=(n, 6)).astype(np.float32), rng.integers(0, 40, (n, 3)), 5))
def top_unseen_items(users, seen, k):
    scores = users.dot(ITEMS.T) / np.linalg.norm(ITEMS, axis=1)
    np.put_along_axis(scores, seen, -np.inf, axis=1)
    best = np.argpartition(-scores, k, axis=1)[:, :k]
    order = np.argsort(-np.take_along_axis(scores, best, 1), axis=1)
    return np.take_along_axis(best, order, 1)


@program(lambda rng, n: (rng.random((3, n)), rng.integers(0, 4, (3, n))))
def ndcg(scores, relevance, k=10):
    k = min(k, scores.shape[1])
    discounts = 1 / np.log2(np.arange(2, k + 2))
    ranked = np.take_along_axis(relevance, np.argsort(scores)[:, ::-1], axis=-1)[:, :k]
    ideal = -np.sort(-relevance)[:, :k]
    actual, best = (2**ranked - 1) @ discounts, (2**ideal - 1) @ discounts
    return np.divide(actual, best, out=np.zeros_like(actual), where=best > 0).mean()


@program(lambda rng, n: (np.arange(n) % 2, rng.random(n).round(1)))
def roc_auc(labels, scores):
    order = np.argsort(scores, kind="mergesort")[::-1]
    labels, scores = labels[order], scores[order]
    cuts = np.r_[np.where(np.diff(scores))[0], labels.size - 1]
    true = np.concatenate(([0], np.cumsum(labels)[cuts]))
    false = np.concatenate(([0], 1 + cuts - true[1:]))
    return np.trapezoid(true / true[-1], false / false[-1])


@program(lambda rng, n: (rng.normal(size=(n, 4)), rng.random(n)))
def diverse_reranking(vectors, relevance, count=3, balance=0.7):
    similarity = np.corrcoef(vectors)
    chosen = np.empty(count, dtype=np.intp)
    free = np.ones(len(relevance), bool)
    closest = np.zeros(len(relevance))
    for step in range(count):
        pick = np.argmax(np.where(free, balance * relevance - (1 - balance) * closest, -np.inf))
        chosen[step] = pick
        free[pick] = False
        np.maximum(closest, similarity[pick], out=closest)
    return chosen


@program(lambda rng, n: (rng.integers(0, 4, n), rng.random((n, 4))))
def classification_report(truth, logits):
    predicted = logits.argmax(1)
    confusion = np.bincount(truth * 4 + predicted, minlength=16).reshape(4, 4)
    with np.errstate(divide="ignore", invalid="ignore"):
        precision = np.nan_to_num(np.diag(confusion) / confusion.sum(0))
    counts, _ = np.histogram(softmax(logits).max(1), bins=5, range=(0, 1))
    return confusion, precision, np.trace(confusion) / len(truth), counts


class Layer:
    def __init__(self, inputs, outputs):
        self.weights = RNG.normal(size=(inputs, outputs)).astype(np.float32) / 3
        self.bias = np.zeros(outputs, np.float32)

    def __call__(self, x):
        return x @ self.weights + self.bias


class Encoder:
    heads = 2

    def __init__(self):
        self.tables = {"words": RNG.normal(size=(30, 8)).astype(np.float32)}
        self.layers = [Layer(8, 24), Layer(8, 8)]

    @staticmethod
    def positions(length, width):
        angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
        table = np.zeros((length, width), dtype=np.float32)
        table[:, 0::2], table[:, 1::2] = np.sin(angles), np.cos(angles)
        return table

    def forward(self, ids):
        batch, length = ids.shape
        x = self.tables["words"][ids] + self.positions(length, 8)
        q, k, v = (
            part.reshape(batch, length, self.heads, -1).transpose(0, 2, 1, 3)
            for part in np.split(self.layers[0](x), 3, axis=-1)
        )
        scores = np.einsum("bhqd,bhkd->bhqk", q, k) / math.sqrt(q.shape[-1])
        scores += np.triu(np.full((length, length), -1e9, np.float32), k=1)
        mixed = (softmax(scores) @ v).swapaxes(1, 2).reshape(batch, length, -1)
        mixed += x
        normal = (mixed - mixed.mean(-1, keepdims=True)) / np.sqrt(mixed.var(-1, keepdims=True) + 1e-5)
        return self.layers[1](normal)


ENCODER = Encoder()


@program(lambda rng, n: (rng.integers(0, 30, (2, n)),))
def transformer_block(ids):
    return ENCODER.forward(ids)


@program(lambda rng, n: (rng.normal(size=(n, 2)),))
def k_means(points):
    centres = points[:3].copy()
    for _ in range(4):
        nearest = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        for cluster in range(3):
            centres[cluster] = points[nearest == cluster].mean(axis=0)
    return centres, nearest


FOREST = {
    "feature": RNG.integers(0, 4, (5, 7)),
    "threshold": RNG.normal(size=(5, 7)),
    "leaf": RNG.normal(size=(5, 8)),
}


@program(lambda rng, n: (rng.normal(size=(n, 4)),))
def boosted_trees(x):
    trees = np.arange(5)
    node = np.zeros((x.shape[0], 5), dtype=int)
    for _ in range(3):
        value = x[np.arange(x.shape[0])[:, None], FOREST["feature"][trees, node]]
        node = 2 * node + 1 + (value > FOREST["threshold"][trees, node])
    return 1 / (1 + np.exp(-FOREST["leaf"][trees, node - 7].sum(axis=1)))


@program(lambda rng, n: (rng.normal(size=(n, 3)), rng.normal(size=n), 0.1))
def ridge_and_components(x, y, alpha):
    cut = int(0.8 * len(x))
    train = x[:cut] - x[:cut].mean(0)
    gram = train.T @ train
    gram.flat[:: gram.shape[0] + 1] += alpha
    weights = np.linalg.solve(gram, train.T @ y[:cut])
    variances, axes = np.linalg.eigh(np.cov(x, rowvar=False))
    return x[cut:] @ weights, variances[::-1] / variances.sum(), np.abs(x @ axes[:, -1])


@program(lambda rng, n: (np.log(rng.random((n, 3))), np.log(rng.random((3, 3)))))
def viterbi(emissions, transitions):
    steps = len(emissions)
    score, back = emissions[0], np.zeros(emissions.shape, np.int32)
    for t in range(1, steps):
        candidates = score[:, None] + transitions
        back[t] = candidates.argmax(0)
        score = candidates.max(0) + emissions[t]
    path = [score.argmax()]
    for t in range(steps - 1, 0, -1):
        path.append(back[t, path[-1]])
    return np.array(path[::-1]), np.logaddexp.reduce(score)
