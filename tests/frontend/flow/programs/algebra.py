"""Factorisations and iterative solvers."""

import math

import numpy as np

from tests.frontend.flow.programs.catalogue import program


def definite(rng, n):
    a = rng.normal(size=(n, n))
    return a @ a.T / n + 2 * np.eye(n)


def system(rng, n):
    return definite(rng, n), rng.normal(size=n)


@program(lambda rng, n: (np.tril(definite(rng, n)), np.zeros(n), rng.normal(size=n)), 1000)
def triangular_solve(lower, x, b):
    for i in range(x.shape[0]):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]


@program(lambda rng, n: (definite(rng, n),), 100)
def cholesky_by_elements(a):
    n = len(a)
    lower = np.zeros_like(a)
    for i in range(n):
        for j in range(i + 1):
            rest = a[i, j] - sum(lower[i, k] * lower[j, k] for k in range(j))
            if i == j:
                if rest <= 0:
                    raise np.linalg.LinAlgError("the matrix is not positive definite")
                lower[i, j] = math.sqrt(rest)
            else:
                lower[i, j] = rest / lower[j, j]
    return lower


@program(lambda rng, n: (rng.normal(size=(n, n)),), 150)
def lu_with_pivoting(a):
    n = a.shape[0]
    order = np.arange(n)
    for k in range(n - 1):
        pivot = k + int(np.argmax(np.abs(a[k:, k])))
        if abs(a[pivot, k]) < 1e-12:
            raise ValueError("the matrix is singular")
        if pivot != k:
            a[[k, pivot], :] = a[[pivot, k], :]
            order[[k, pivot]] = order[[pivot, k]]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return order


@program(lambda rng, n: (rng.normal(size=(n + 5, n)),), 100)
def householder_qr(a):
    m, n = a.shape
    r, q = a.copy(), np.eye(m)
    for k in range(n):
        v = r[k:, k].copy()
        v[0] += (1.0 if v[0] >= 0 else -1.0) * np.linalg.norm(v)
        v /= np.linalg.norm(v)
        r[k:, k:] -= 2.0 * np.outer(v, v @ r[k:, k:])
        q[:, k:] -= 2.0 * np.outer(q[:, k:] @ v, v)
    return q, np.triu(r)


@program(lambda rng, n: (rng.random(n - 1), 4 + rng.random(n), rng.random(n - 1), rng.random(n)), 5000)
def tridiagonal_solve(below, diagonal, above, rhs):
    n = len(rhs)
    b, d = map(np.array, (diagonal, rhs))
    for i in range(1, n):
        factor = below[i - 1] / b[i - 1]
        b[i] = b[i] - factor * above[i - 1]
        d[i] = d[i] - factor * d[i - 1]
    x = b
    x[-1] = d[-1] / b[-1]
    for i in range(n - 2, -1, -1):
        x[i] = (d[i] - above[i] * x[i + 1]) / b[i]
    return x


@program(system, 200)
def conjugate_gradients(a, b, x=None, tol=1e-10):
    if x is None:
        x = np.zeros_like(b)
    r = b - a @ x
    p = r.copy()
    before = r @ r
    for iteration in range(len(b)):
        ap = a @ p
        alpha = before / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        now = r @ r
        if np.sqrt(now) < tol:
            return x, iteration + 1
        p = r + now / before * p
        before = now
    return x, len(b)


@program(system, 100)
def gauss_seidel(a, b, tolerance=1e-9, limit=500):
    x = np.zeros_like(b)
    for _ in range(limit):
        old = x.copy()
        for i in range(a.shape[0]):
            x[i] = (b[i] - np.dot(a[i, :i], x[:i]) - np.dot(a[i, i + 1 :], old[i + 1 :])) / a[i, i]
        if np.allclose(x, old, rtol=0, atol=tolerance):
            break
    else:
        raise RuntimeError(f"no convergence in {limit} sweeps")
    return x


def bisect(f, low, high, tolerance):
    assert f(low) * f(high) < 0, "the root must lie between the bounds"
    while high - low > tolerance:
        middle = (low + high) / 2
        if f(middle) == 0:
            return middle
        low, high = (low, middle) if f(low) * f(middle) < 0 else (middle, high)
    return (low + high) / 2


@program(lambda rng, n: (np.concatenate([[-5.0 * n], rng.uniform(6, 12, n)]),), 40)
def rate_of_return(flows):
    years = np.arange(len(flows))
    return bisect(lambda rate: np.sum(flows / (1 + rate) ** years), 0.0, 1.0, 1e-10)


@program(lambda rng, n: (rng.normal(size=(n + 8, 3)) + 4 * rng.integers(0, 2, (n + 8, 3)),), 1000)
def k_means(points, k=4):
    centres = points[:k].copy()
    labels = None
    for _ in range(100):
        nearest = np.argmin(((points[:, None] - centres) ** 2).sum(axis=2), axis=1)
        if labels is not None and (nearest == labels).all():
            break
        labels = nearest
        for j in range(k):
            members = points[labels == j]
            if len(members) > 0:
                centres[j] = members.mean(axis=0)
    return centres, labels


@program(
    lambda rng, n: (
        rng.normal(size=(n, 8)),
        rng.integers(0, 2, n).astype(float),
        {"w": np.zeros(8), "b": 0.0},
    ),
    200,
)
def logistic_regression(x, y, parameters, rate=0.1, epochs=300):
    losses = []
    for epoch in range(epochs):
        p = 1 / (1 + np.exp(-(x @ parameters["w"] + parameters["b"])))
        parameters["w"] -= rate * x.T @ (p - y) / len(y)
        parameters["b"] -= rate * np.mean(p - y)
        if epoch % 10 == 0:
            losses.append(-np.mean(y * np.log(p) + (1 - y) * np.log(1 - p)))
    return losses
