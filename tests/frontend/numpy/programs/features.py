"""Feature engineering and text, in plain NumPy."""

from dataclasses import dataclass

import numpy as np
from numpy import clip, log1p, zeros

from tests.frontend.numpy.programs.catalogue import program

RNG = np.random.default_rng(0)
EMBEDDINGS = RNG.normal(size=(50, 8)).astype(np.float32)
AGE_EDGES = np.array([18, 25, 35, 50, 65])
COUNTRIES = np.array(["de", "fr", "jp", "us"])


def with_gaps(rng, n):
    x = rng.normal(size=(n, 5))
    x[1:][rng.random((n - 1, 5)) < 0.2] = np.nan
    return (x,)


@program(with_gaps)
def impute_and_scale(x):
    x = x.copy()
    medians = np.nanmedian(x, axis=0)
    rows, columns = np.where(np.isnan(x))
    x[rows, columns] = np.take(medians, columns)
    q1, q3 = np.percentile(x, [25, 75], axis=0)
    spread = q3 - q1
    spread[spread == 0] = 1
    x -= medians
    x /= spread
    return x.clip(-3, 3).astype(np.float32)


@program(lambda rng, n: (rng.integers(10, 90, n), rng.lognormal(8, 2, n)))
def bucket_and_one_hot(age, income):
    buckets = np.digitize(age, AGE_EDGES)
    encoded = zeros((len(age), len(AGE_EDGES) + 1), dtype="float32")
    encoded[np.arange(len(age)), buckets] = 1
    return np.c_[encoded, clip(log1p(income), 0, 12), np.eye(2)[(income > 3000).astype(int)]]


@program(lambda rng, n: (rng.integers(0, 50, (n, 7)), rng.integers(1, 8, n)))
def pooled_embeddings(ids, lengths):
    mask = np.arange(ids.shape[1])[None, :] < lengths[:, None]
    vectors = EMBEDDINGS[ids] * mask[..., np.newaxis]
    mean = vectors.sum(1) / np.maximum(mask.sum(1, keepdims=True), 1)
    peak = np.where(mask[:, :, None], vectors, -np.inf).max(axis=1)
    return np.hstack([mean, peak])


@program(lambda rng, n: (rng.integers(100, 106, n), rng.random(n), 5.0))
def target_encoding(category, target, smoothing):
    _, inverse, counts = np.unique(category, return_inverse=True, return_counts=True)
    sums = np.zeros(len(counts))
    np.add.at(sums, inverse, target)
    return ((sums + smoothing * target.mean()) / (counts + smoothing))[inverse]


@program(lambda rng, n: (rng.integers(0, 30, (n, 12)),))
def tf_idf(tokens):
    counts = np.apply_along_axis(lambda row: np.bincount(row, minlength=30), 1, tokens)
    documents = np.count_nonzero(counts, axis=0)
    weights = counts * (np.log((1 + tokens.shape[0]) / (1 + documents)) + 1)
    return weights / np.linalg.norm(weights, axis=1, keepdims=True)


@program(lambda rng, n: (rng.integers(1_600_000_000, 1_700_000_000, n),))
def calendar_features(seconds):
    days, rest = np.divmod(seconds, 86400)
    hour, weekday = rest // 3600, (days + 3) % 7
    angle = 2 * np.pi * hour / 24
    period = np.select([hour < 6, hour < 12, hour < 18], [0, 1, 2], default=3)
    return {
        "cycle": np.stack([np.sin(angle), np.cos(angle)], -1),
        "weekend": np.isin(weekday, (5, 6)),
        "period": period,
    }


@program(lambda rng, n: (rng.integers(0, 2**40, n), rng.integers(0, 1000, n)))
def hashed_crosses(user, item):
    h = user.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) ^ item.astype(np.uint64)
    h ^= h >> 33
    h *= np.uint64(0xFF51AFD7ED558CCD)
    h ^= h >> 29
    return (h % 1024).astype(np.int32), np.where(h & 1, 1.0, -1.0)


@program(lambda rng, n: (rng.choice([" US", "fr ", "De", "br", "JP-tokyo"], n),))
def country_codes(raw):
    cleaned = np.char.lower(np.char.strip(raw))
    code = np.strings.partition(cleaned, "-")[0]
    position = np.minimum(np.searchsorted(COUNTRIES, code), len(COUNTRIES) - 1)
    found = COUNTRIES[position] == code
    return np.where(found, position, -1), np.where(found, code, "other"), np.char.str_len(cleaned)


@dataclass(frozen=True)
class Scaler:
    centre: np.ndarray
    scale: np.ndarray
    kept: tuple = (0, 2, 3)

    def transform(self, x):
        x = np.asarray(x, dtype=float)
        return ((x - self.centre) / self.scale)[:, list(self.kept)]


SCALER = Scaler(RNG.normal(size=4), RNG.random(4) + 1)


@program(lambda rng, n: (rng.integers(-9, 9, (n, 4)),))
def polynomial_features(x):
    x = SCALER.transform(x)
    i, j = np.triu_indices(x.shape[1])
    return np.column_stack([np.ones(len(x)), x, x[:, i] * x[:, j]])


@program(lambda rng, n: (np.sort(rng.integers(0, 9000, n)), rng.random(n)))
def sessions(times, spend):
    starts = np.flatnonzero(np.r_[True, np.diff(times) > 600])
    lengths = np.diff(np.append(starts, times.size))
    totals = np.add.reduceat(spend, starts)
    return np.repeat(totals, lengths), np.arange(times.size) - np.repeat(starts, lengths)
