"""Stencils and simulations, most of which update their arguments."""

import numpy as np

from tests.frontend.flow.programs.catalogue import program


@program(lambda rng, n: (rng.random((n, n)), rng.random((n, n))), 150)
def jacobi_2d(a, b, steps=50):
    for _ in range(1, steps):
        b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])


@program(lambda rng, n: (rng.random((n, n)), 5), 50)
def seidel_2d(grid, sweeps):
    rows, columns = grid.shape
    for _ in range(sweeps):
        for i in range(1, rows - 1):
            grid[i, 1:-1] += grid[i - 1, 1:-1] + grid[i + 1, 1:-1] + grid[i, 2:]
            for j in range(1, columns - 1):
                grid[i, j] += grid[i, j - 1]
                grid[i, j] /= 5.0


@program(lambda rng, n: (rng.random(n), 301), 1000)
def heat_with_two_buffers(u, steps, alpha=0.2):
    spare = u.copy()
    for _ in range(steps):
        spare[1:-1] = u[1:-1] + alpha * (u[2:] - 2 * u[1:-1] + u[:-2])
        u, spare = spare, u
    return u


@program(lambda rng, n: (rng.random((n, n)),), 40)
def laplace_until_steady(p, target=1e-3):
    change, sweeps = 1, 0
    while change > target:
        old = p.copy()
        p[1:-1, 1:-1] = 0.25 * (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1])
        p[:, 0] = 0
        p[0, :] = p[1, :]
        change = np.abs(p - old).sum() / np.abs(old).sum()
        sweeps += 1
    return p, sweeps


@program(lambda rng, n: ((rng.random((n, n)) < 0.4).astype(np.uint8),), 64)
def game_of_life(board):
    populations = []
    for _ in range(100):
        around = sum(np.roll(np.roll(board, i, 0), j, 1) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
        following = ((around == 3) | ((board == 1) & (around == 2))).astype(np.uint8)
        if np.array_equal(following, board):
            break
        board = following
        populations.append(board.sum())
    return board, np.array(populations)


@program(
    lambda rng, n: (rng.random((n, n, 2)).astype(np.float32), rng.random((3, 3, 2, 4)).astype(np.float32)), 32
)
def convolution_by_windows(image, weights):
    k = weights.shape[0]
    out = np.empty((image.shape[0] - k + 1, image.shape[1] - k + 1, weights.shape[3]), np.float32)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = np.sum(image[i : i + k, j : j + k, :, np.newaxis] * weights, axis=(0, 1, 2))
    return out
