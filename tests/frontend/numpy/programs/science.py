"""Programs from physics, biology, geography and control, in the style of scripts and notebooks."""

import math
from math import pi, sqrt

import numpy as np
import scipy.special
from numpy import (
    arange,
    array,
    concatenate,
    cos,
    diag,
    dot,
    exp,
    eye,
    float64,
    linalg,
    ones,
    r_,
    sin,
    where,
    zeros,
)
from numpy.fft import irfft, rfft, rfftfreq
from numpy.polynomial import Polynomial, chebyshev
from numpy.polynomial import polynomial as P
from scipy.special import gammaln, logsumexp, softmax, xlogy

from tests.frontend.numpy.programs import toolbox as tb
from tests.frontend.numpy.programs.catalogue import program


def series(rng, n):
    return (rng.normal(size=4 * n).cumsum(),)


def cloud(rng, n):
    return (rng.normal(size=(n, 3)),)


@program(lambda rng, n: (rng.random((n, n + 1)), 0.1))
def heat_equation(u0, dt):
    u = u0.copy()
    inner = np.s_[1:-1, 1:-1]
    for _ in range(3):
        u[inner] += dt * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[inner])
        u[[0, -1]] = u[[1, -2]]
        u[:, 0] = u[:, -1] = 0
    return u, np.hypot(*np.gradient(u)).max()


@program(lambda rng, n: (*cloud(rng, n), rng.random(n)))
def gravity(position, mass):
    gap = position[None] - position[:, None]
    distance = linalg.norm(gap, axis=2)
    distance[np.diag_indices_from(distance)] = np.inf
    pull = (gap * (mass / distance**3)[..., None]).sum(1)
    energy = -np.triu(np.outer(mass, mass) / distance, 1).sum()
    return pull, energy, np.average(position, axis=0, weights=mass)


@program(lambda rng, n: (rng.normal(size=(4, 2)), 0.1 * n))
def kalman_filter(measurements, dt):
    f = eye(4)
    f[0, 2] = f[1, 3] = dt
    h, state, p = eye(2, 4), zeros(4), diag([1, 1, 10.0, 10])
    track = zeros((len(measurements), 4))
    for t, z in enumerate(measurements):
        state, p = f @ state, f @ p @ f.T + 0.01 * eye(4)
        gain = dot(p, h.T).dot(linalg.inv(h @ p @ h.T + eye(2)))
        state += gain @ (z - h @ state)
        p -= gain @ h @ p
        track[t] = state
    return track, p.trace()


def lorenz(state, sigma=10, rho=28, beta=8 / 3):
    x, y, z = state.T
    return array([sigma * (y - x), x * (rho - z) - y, x * y - beta * z]).T


@program(cloud)
def runge_kutta(state, h=0.01, steps=2):
    for _ in range(steps):
        k1 = lorenz(state)
        k2 = lorenz(state + h / 2 * k1)
        state = state + h * (k1 + 4 * k2 + lorenz(state + h * (2 * k2 - k1))) / 6
    return state


COMPLEMENT = np.zeros(256, np.uint8)
COMPLEMENT[np.frombuffer(b"ACGT", np.uint8)] = np.frombuffer(b"TGCA", np.uint8)


@program(lambda rng, n: (rng.choice(np.frombuffer(b"ACGT", np.uint8), 3 * n),))
def dna_statistics(bases):
    codes = np.searchsorted(np.frombuffer(b"ACGT", np.uint8), bases)
    codons = codes.reshape(-1, 3) @ 4 ** arange(3)[::-1]
    changes = np.flatnonzero(r_[True, bases[1:] != bases[:-1], True])
    gc = np.isin(bases, [ord(c) for c in "GC"]).mean()
    return COMPLEMENT[bases][::-1], np.bincount(codons, minlength=64), np.diff(changes).max(), gc


@program(lambda rng, n: (rng.exponential(5, n).round(), rng.random(n) < 0.7))
def kaplan_meier(durations, observed):
    times, index = np.unique(durations, return_inverse=True)
    deaths = np.bincount(index, weights=observed)
    at_risk = len(durations) - r_[0, np.bincount(index).cumsum()[:-1]]
    survival = np.multiply.accumulate(1 - deaths / at_risk)
    return np.c_[times, survival], times[np.argmax(survival <= 0.5)]


@program(lambda rng, n: (rng.random(n) ** 3,))
def false_discovery_rate(p):
    n = p.size
    order = np.argsort(p)[::-1]
    adjusted = np.empty_like(p)
    adjusted[order] = np.minimum(1, np.minimum.accumulate(float(n) / arange(n, 0, -1) * p[order]))
    return adjusted, (adjusted < 0.05).nonzero()[0], 1.96 / sqrt(n), math.comb(4, 2) * math.log2(n)


@program(lambda rng, n: (rng.poisson(4, (n, 5)),))
def count_model(counts):
    rate = counts.mean(axis=0, dtype=float64)
    likelihood = xlogy(counts, rate) - rate - gammaln(counts + 1)
    weights = softmax(likelihood, axis=1)
    return logsumexp(likelihood, axis=1), weights, scipy.special.entr(weights).sum(1)


@program(cloud)
def gaussian_process(points):
    x, y = points[:, :2], points[:, 2]
    k = exp(-0.5 * tb.pairwise(x, x) ** 2)
    k.flat[:: len(k) + 1] += 0.1
    lower = linalg.cholesky(k)
    alpha = linalg.solve(lower, y)
    return -0.5 * alpha @ alpha - np.log(lower.diagonal()).sum() - len(y) / 2 * math.log(2 * pi)


CALIBRATION = np.poly1d([0.01, -0.2, 1.0])
DRIFT = Polynomial([0.5, 0.1, 0.02], domain=[0, 10])


@program(series)
def calibrate_a_sensor(raw):
    t = np.linspace(-1, 1, len(raw))
    trend = np.poly1d(np.polyfit(t, raw, 2))
    basis = chebyshev.chebvander(t, 3)
    coefficients, *_ = linalg.lstsq(basis, raw, rcond=None)
    fitted = chebyshev.chebval(t, coefficients)
    return CALIBRATION(raw) - DRIFT(raw), raw - trend(t), fitted, P.polyval(t, [1, 2, 3])


@program(series)
def welch_spectrum(x, rate=100.0):
    segments = tb.frames(x, 16, 8) * np.kaiser(16, 5)
    power = (abs(rfft(segments - segments.mean(1)[:, None])) ** 2).mean(0)
    power[1:-1] *= 2
    spectrum = rfft(x)
    spectrum[rfftfreq(x.size, 1 / rate) > 20] = 0
    return 10 * np.log10(power + 1e-9), irfft(spectrum, len(x)), np.i0(x / 10)


@program(lambda rng, n: (rng.integers(0, 2, 4 * n), 0.2))
def modulate_and_decode(bits, phase):
    symbols = (1 - 2.0 * bits[::2] + 1j * (1 - 2.0 * bits[1::2])) / sqrt(2)
    received = symbols * exp(1j * phase)
    received *= exp(-1j * np.angle(-(received**4).mean()) / 4)
    decoded = np.ravel(np.column_stack((received.real < 0, received.imag < 0))).astype(np.uint8)
    return decoded, np.packbits(decoded), received.view(float64), np.real_if_close(bits * 1.0)


@program(lambda rng, n: (rng.uniform(-1, 1, (n, 2)), array([[0, 0], [1, 0], [0.7, 0.8], [-0.5, 0.6]])))
def points_in_a_polygon(points, polygon):
    (x, y), (x1, y1), (x2, y2) = points.T[:, :, None], polygon.T, np.roll(polygon, -1, axis=0).T
    with np.errstate(all="ignore"):
        crosses = ((y1 > y) != (y2 > y)) & (x < (x2 - x1) * (y - y1) / (y2 - y1) + x1)
    turn = np.cross(np.c_[points, zeros(len(points))], [0, 0, 1])
    return np.logical_xor.reduce(crosses, axis=1), 0.5 * abs(dot(x1, y2) - dot(x2, y1)), turn


@program(lambda rng, n: (rng.uniform(-60, 60, n), rng.uniform(-170, 170, n), 5))
def map_tiles(lat, lon, zoom):
    scale = 1 << zoom
    x = ((lon + 180) / 360 * scale).astype(np.uint32)
    y = ((1 - np.arcsinh(np.tan(np.radians(lat))) / pi) / 2 * scale).astype(np.uint32)
    key = np.zeros_like(x, dtype=np.uint64)
    for bit in range(5):
        key |= (((x >> bit) & 1) << (2 * bit) | ((y >> bit) & 1) << (2 * bit + 1)).astype("u8")
    names = np.char.add(np.char.add(x.astype(str), "/"), np.char.mod("%03d", y))
    return key, names, np.unique(np.stack((x, y), 1), axis=0)


@program(lambda rng, n: (rng.integers(0, 6, (3 * n, 2)),))
def page_rank(edges, nodes=6):
    links = zeros((nodes, nodes))
    np.add.at(links, tuple(edges.T), 1)
    degree = links.sum(axis=1, keepdims=True)
    walk = np.divide(links, degree, out=np.full_like(links, 1 / nodes), where=degree != 0)
    rank = ones(nodes) / nodes
    for _ in range(4):
        rank = 0.15 / nodes + 0.85 * rank @ walk
    hops = where(links > 0, 1, np.inf)
    for k in range(nodes):
        np.minimum(hops, hops[:, k, None] + hops[k], out=hops)
    return rank, hops


@program(lambda rng, n: (rng.random((n, n)) < 0.4,))
def game_of_life(board):
    around = sum(np.roll(board, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
    board = (around == 3) | board & (around == 2)
    rows, columns = np.any(board, axis=1), np.any(board, axis=0)
    top, bottom = where(rows)[0][[0, -1]]
    return board[top : bottom + 1, columns], np.kron(board, ones((2, 2), int))


@program(lambda rng, n: (rng.integers(0, 256, (2 * n, 8, 3), np.uint8),))
def patches_and_palette(image):
    h, w, c = image.shape
    patches = image.reshape(h // 2, 2, w // 2, 2, c).transpose(0, 2, 1, 3, 4).reshape(-1, 4 * c)
    grey = np.uint8(image @ tb.LUMA + 0.4995)
    rgba = np.dstack([image, np.full((h, w), 255, np.uint8)])
    means = np.apply_over_axes(np.sum, image, [0, 1])
    return patches, rgba.view(np.uint32)[..., 0], grey + grey, means, np.histogram(grey, bins="sturges")[0]


@program(lambda rng, n: (rng.normal(0.01, 0.05, (n, 3)),))
def robust_returns(returns):
    deviation = abs(returns - np.median(returns, 0))
    kept = returns.copy()
    kept[deviation > 2 * np.median(deviation, 0)] = np.nan
    clean = kept[~np.isnan(kept).any(1)]
    tail = np.quantile(returns[:, 0], 0.25, weights=arange(1, len(returns) + 1), method="inverted_cdf")
    label = np.select([returns > 0.05, returns < -0.05], ["up", "down"], "flat")
    return np.nanstd(kept, 0, ddof=1), clean, tail, label, np.sum(returns, 0, None, None, True)


@program(lambda rng, n: (rng.uniform(1e3, 2e5, n),))
def income_tax(income):
    bands, rates = array([0, 12_570, 50_270, 125_140, np.inf]), (0, 0.2, 0.4, 0.45)
    taxed = np.diff(np.clip(income[:, None], None, bands), axis=1)
    relief = np.vectorize(lambda amount: max(0.0, min(500.0, 0.01 * amount)))(income)
    share = concatenate(([0], np.sort(income).cumsum())) / income.sum()
    return np.around(taxed @ rates - relief, 2), 1 - 2 * np.trapezoid(share, dx=1 / len(income))


@program(lambda rng, n: (rng.uniform(-pi, pi, 3), rng.random(3)))
def robot_arm(angles, lengths):
    def link(theta, length):
        c, s = cos(theta), sin(theta)
        return array([[c, -s, length * c], [s, c, length * s], [0, 0, 1]])

    pose = linalg.multi_dot([link(*joint) for joint in zip(angles, lengths)])
    heading = math.atan2(pose[1, 0], pose[0, 0])
    return pose[:2, -1], math.degrees(heading), math.copysign(1, heading), math.dist(pose[:2, 2], (0, 0))


@program(cloud)
def nearest_neighbours(points):
    distance = tb.pairwise(tb.unit(points), tb.unit(points))
    np.fill_diagonal(distance, np.inf)
    k = min(3, len(points) - 1)
    nearest = np.sort(np.argpartition(distance, k, axis=1)[:, :k])
    graph = zeros(distance.shape, dtype=bool)
    graph[arange(len(points)).repeat(k), nearest.flatten()] = True
    return nearest, (graph | graph.T).sum(0), np.fromiter((column.max() for column in points.T), float)
