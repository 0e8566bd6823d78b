"""Finance and geometry, in plain NumPy."""

import math
from types import SimpleNamespace

import numpy as np
import numpy.linalg as la

from tests.frontend.numpy.programs.catalogue import program

CURVE = SimpleNamespace(years=np.array([0.5, 1, 2, 5, 10]), rates=np.array([3.1, 3.3, 3.2, 3.6, 4.0]) / 100)


def prices(rng, n):
    return (100 * np.exp(np.cumsum(rng.normal(0, 0.02, (3 * n, 3)), axis=0)),)


@program(prices)
def risk_report(close):
    returns = np.diff(np.log(close), axis=0)
    drawdown = 1 - close / np.maximum.accumulate(close)
    portfolio = np.average(returns, axis=1, weights=[0.5, 0.3, 0.2])
    var = np.quantile(portfolio, 0.05)
    sharpe = np.sqrt(252) * returns.mean(0) / returns.std(0, ddof=1)
    return {
        "drawdown": drawdown.max(0),
        "var": -var,
        "shortfall": -portfolio[portfolio <= var].mean(),
        "sharpe": sharpe,
    }


@program(lambda rng, n: (prices(rng, n)[0][:, 0], 4))
def moving_average_signals(close, window):
    sums = np.cumsum(np.insert(close, 0, 0.0))
    average = np.full_like(close, np.nan)
    average[window - 1 :] = (sums[window:] - sums[:-window]) / window
    position = np.sign(np.nan_to_num(close - average))
    position[1:] = position[:-1]
    position[0] = 0
    return average, np.cumprod(1 + position[1:] * (close[1:] / close[:-1] - 1))


def normal_cdf(x):
    return 0.5 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


@program(lambda rng, n: (rng.uniform(80, 120, n), 100.0, 0.5, 0.03, rng.uniform(0.1, 0.4, n)))
def black_scholes(spot, strike, years, rate, volatility):
    d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * years) / (volatility * math.sqrt(years))
    d2 = d1 - volatility * years**0.5
    return spot * normal_cdf(d1) - strike * math.exp(-rate * years) * normal_cdf(d2)


@program(lambda rng, n: (rng.uniform(0.01, 0.06, n), rng.integers(1, 11, n)))
def bond_prices(coupon, maturity):
    years = np.arange(1, 11)
    flows = 100 * coupon[:, None] * np.less_equal.outer(years, maturity).T
    flows[np.arange(coupon.shape[0]), maturity - 1] += 100
    discounted = flows * np.exp(-np.interp(years, CURVE.years, CURVE.rates) * years)
    price = discounted.sum(axis=1)
    return (
        np.around(price, 4),
        np.inner(discounted, years) / price,
        CURVE.rates[np.searchsorted(CURVE.years, maturity)],
    )


@program(prices)
def minimum_variance_and_trend(close):
    returns = close[1:] / close[:-1] - 1
    covariance = np.cov(returns.T)
    covariance[np.diag_indices_from(covariance)] *= 1.1
    weights = la.inv(covariance) @ np.ones(3)
    weights /= weights.sum()
    t = np.arange(len(close))
    trend = np.polyval(np.polyfit(t, close[:, 0], 2), t)
    beta, *_ = la.lstsq(np.vstack([returns[:, 0], np.ones(len(returns))]).T, returns[:, 1], rcond=None)
    return weights, trend, beta, la.cholesky(covariance)


@program(lambda rng, n: (np.where(rng.random(n) < 0.3, np.nan, rng.random(n)),))
def forward_fill_and_smooth(quotes, alpha=0.3):
    index = np.where(~np.isnan(quotes), np.arange(quotes.size), 0)
    np.maximum.accumulate(index, out=index)
    filled = np.nan_to_num(quotes[index], nan=np.nanmean(quotes))
    smooth = np.empty_like(filled)
    smooth[0] = filled[0]
    for t in range(1, len(filled)):
        smooth[t] = alpha * filled[t] + (1 - alpha) * smooth[t - 1]
    return smooth


@program(lambda rng, n: (rng.uniform(-80, 80, (n, 2)), rng.uniform(-80, 80, (5, 2))))
def nearest_depot(customers, depots):
    lat1, lon1 = np.radians(customers).T[:, :, None]
    lat2, lon2 = map(np.deg2rad, (depots[:, 0], depots[:, 1]))
    a = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    distance = 2 * 6371 * np.arcsin(np.sqrt(a))
    return distance.argmin(axis=1), distance.min(axis=1)


@program(lambda rng, n: (rng.normal(size=(n, 3)), rng.normal(size=3), 0.7))
def rotate_and_recover(points, axis, angle):
    x, y, z = axis / la.norm(axis)
    skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    pose = np.eye(4)
    pose[:3, :3] += np.sin(angle) * skew + (1 - np.cos(angle)) * skew @ skew
    pose[:3, 3] = 1, 2, angle
    moved = (np.pad(points, ((0, 0), (0, 1)), constant_values=1) @ pose.T)[:, :3]
    u, _, vt = la.svd((points - points.mean(0)).T @ (moved - moved.mean(0)))
    return moved, vt.T @ np.diag([1, 1, np.sign(la.det(vt.T @ u.T))]) @ u.T


def boxes(rng, n):
    return np.hstack([rng.uniform(2, 8, (n, 2)), rng.uniform(2, 5, (n, 2))]), rng.random(n)


@program(boxes)
def suppress_overlaps(centred, scores):
    corners = np.empty_like(centred)
    corners[..., :2] = centred[..., :2] - centred[..., 2:] / 2
    corners[..., 2:] = centred[..., :2] + centred[..., 2:] / 2
    corners = corners[scores.argsort()[::-1]]
    sides = np.minimum(corners[:, None, 2:], corners[:, 2:]) - np.maximum(
        corners[:, None, :2], corners[:, :2]
    )
    overlap = np.prod(np.clip(sides, a_min=0, a_max=None), axis=2)
    area = overlap.diagonal()
    iou = overlap / (np.add.outer(area, area) - overlap)
    np.fill_diagonal(iou, 0)
    return corners[~(np.triu(iou) > 0.3).any(axis=0)]


@program(lambda rng, n: (rng.normal(size=(n, 3)), (np.arange(n)[:, None] + [0, 1, 3]) % n))
def mesh_normals_and_voxels(vertices, faces):
    a, b, c = np.moveaxis(vertices[faces], 1, 0)
    face_normals = np.cross(b - a, c - a)
    normals = np.zeros(vertices.shape, vertices.dtype)
    for corner in faces.T:
        np.add.at(normals, corner, face_normals)
    voxels, first = np.unique(np.floor(vertices).astype(np.int32), axis=0, return_index=True)
    density, _, _ = np.histogram2d(vertices[:, 0], vertices[:, 1], bins=3)
    return normals / la.norm(normals, axis=-1)[:, None], voxels, vertices[np.sort(first)], density
