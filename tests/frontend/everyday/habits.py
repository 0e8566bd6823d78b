"""Functions with the logging, caching, counting and other habits of working code."""

import contextlib
import datetime as dt
import functools
import io
import itertools
import logging
import random
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from scipy import linalg, optimize, special

X = np.array([0.5, -1.0, 2.0, 3.5])
CALLS = 0


def case_debug_logging(wrap):
    log = logging.getLogger("everyday.debug")
    log.setLevel(logging.WARNING)

    @wrap
    def normalise(x):
        log.debug("normalising %s values of shape %s", x.dtype, x.shape)
        return x / np.linalg.norm(x)

    return [normalise(X), normalise(X + 1), normalise(X[:2])]


def case_log_level_adds_diagnostics(wrap):
    log = logging.getLogger("everyday.diagnostics")

    @wrap
    def evaluate(x):
        result = {"mean": x.mean()}
        if log.isEnabledFor(logging.DEBUG):
            result["spread"] = x.std()
        return result

    out = []
    for level in (logging.INFO, logging.DEBUG, logging.INFO):
        log.setLevel(level)
        out.append(evaluate(X))
    return out


def case_verbose_print(wrap):
    verbose = True

    @wrap
    def running_total(x):
        if verbose:
            print(f"summing {len(x):>4d} values")
        return np.cumsum(x)

    with contextlib.redirect_stdout(io.StringIO()):
        out = [running_total(X), running_total(X[:3])]
        verbose = False
        return [*out, running_total(X * 2)]


def case_timing_decorator(wrap):
    timings = {}

    def timed(f):
        @functools.wraps(f)
        def inner(*args, **kwargs):
            start = time.perf_counter()
            result = f(*args, **kwargs)
            timings[f.__name__] = time.perf_counter() - start
            return result

        return inner

    @wrap
    @timed
    def energy(x):
        return 0.5 * x @ x

    return [*[energy(X * k) for k in (1, 2, 3)], list(timings)]


def case_usage_counter_not_in_result(wrap):
    usage = Counter()

    @wrap
    def softplus(x):
        usage["softplus"] += 1
        return np.logaddexp(0, x)

    return [softplus(X + i) for i in range(4)]


def case_global_counter_drives_warmup(wrap):
    global CALLS
    CALLS = 0

    @wrap
    def warmed(gradient):
        global CALLS
        CALLS += 1
        return gradient * min(1.0, CALLS / 3)

    return [*[warmed(X) for _ in range(5)], CALLS]


def case_losses_appended_to_history(wrap):
    history = []

    @wrap
    def step(w):
        history.append((w**2).sum())
        return w * 0.8

    return [step(step(step(X))), history]


def case_schedule_from_iterator(wrap):
    rates = itertools.cycle([0.1, 0.01, 0.001])
    step = wrap(lambda w: w - next(rates) * w)
    return [*[step(X) for _ in range(4)], next(rates)]


def case_noise_from_shared_generator(wrap):
    rng = np.random.default_rng(0)
    augment = wrap(lambda x: x + rng.normal(scale=0.1, size=x.shape))
    return [augment(X), augment(X), augment(X), rng.random()]


def case_projection_seeded_inside(wrap):
    seed = 0
    project = wrap(lambda x: x @ np.random.default_rng(seed).normal(size=(len(x), 2)))
    out = [project(X), project(X + 1)]
    seed = 1
    return [*out, project(X), project(X[:3])]


def case_random_flip_with_global_seed(wrap):
    flip = wrap(lambda x: x[::-1] * 1.0 if random.random() < 0.5 else x * 1.0)
    saved = random.getstate()
    random.seed(1)
    try:
        return [flip(X) for _ in range(5)]
    finally:
        random.setstate(saved)


def case_lru_cached_window(wrap):
    settings = {"beta": 2.0}

    @functools.lru_cache(maxsize=8)
    def window(n):
        return np.kaiser(n, settings["beta"])

    taper = wrap(lambda x: x * window(len(x)))
    out = [taper(X), taper(X[:3])]
    settings["beta"] = 8.0
    out.append(taper(X))  # The old window is still cached.
    window.cache_clear()
    return [*out, taper(X)]


def case_partial_with_bound_array(wrap):
    def distance(x, centre, power):
        return (np.abs(x - centre) ** power).sum()

    centre = np.zeros(4)
    to_centre = wrap(functools.partial(distance, centre=centre, power=2))
    out = [to_centre(X)]
    centre += 1.0
    return [*out, to_centre(X), to_centre(X, power=1), to_centre(X)]


def case_singledispatch_gains_a_handler(wrap):
    @functools.singledispatch
    def as_factor(setting):
        return 1.0

    setting = "25%"
    scale = wrap(lambda x: x * as_factor(setting))
    out = [scale(X)]
    as_factor.register(str, lambda text: float(text.rstrip("%")) / 100)
    out.append(scale(X))
    setting = "80%"
    return [*out, scale(X)]


def case_missing_calibration_falls_back(wrap):
    calibration = {}

    @wrap
    def measure(x):
        try:
            return x / calibration["probe"][0]
        except (KeyError, IndexError):
            return x * 1.0

    out = [measure(X)]
    calibration["probe"] = []
    out.append(measure(X))
    calibration["probe"].append(4.0)
    return [*out, measure(X)]


def case_singular_matrix_falls_back(wrap):
    @wrap
    def solve(a, b):
        try:
            return np.linalg.solve(a, b)
        except np.linalg.LinAlgError:
            return np.linalg.pinv(a) @ b

    return [solve(a, X[:2]) for a in (np.eye(2), np.ones((2, 2)), np.diag([2.0, 4.0]))]


def case_validation_error_caught_by_caller(wrap):
    limits = {"rows": 4}

    @wrap
    def serve(x):
        if len(x) > limits["rows"]:
            raise ValueError(f"{len(x)} rows is over the limit of {limits['rows']}")
        return x * 2

    out = []
    for rows in (4, 3, 8):
        limits["rows"] = rows
        try:
            out.append(serve(X))
        except ValueError as error:
            out.append("over the limit" in str(error))
    return out


def case_numerical_warnings_silenced(wrap):
    @wrap
    def entropy(p):
        with warnings.catch_warnings(), np.errstate(divide="ignore", invalid="ignore"):
            warnings.simplefilter("ignore")
            return -np.nansum(p * np.log(p))

    return [entropy(np.array(p)) for p in ([0.5, 0.5], [1.0, 0.0], [0.2, 0.8], [0.0, 0.0])]


def case_discount_to_a_moving_date(wrap):
    book = {"as_of": dt.date(2024, 1, 1)}
    value = wrap(lambda cash: cash * np.exp(-0.05 * (dt.date(2025, 1, 1) - book["as_of"]).days / 365))
    out = []
    for days in (0, 59, 1, 200):
        book["as_of"] += dt.timedelta(days=days)
        out.append(value(X))
    return out


def case_recency_decay_under_mock_clock(wrap):
    decay = wrap(lambda score: score * 0.5 ** ((time.time() - 1_700_000_000) / 3600))
    out = []
    for hours in (0, 1, 3):
        with mock.patch("time.time", return_value=1_700_000_000 + 3600 * hours):
            out.append(decay(X))
    return out


def case_audit_line_written_each_call(wrap):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "audit.log"

        @wrap
        def predict(x):
            with path.open("a") as audit:
                audit.write(f"scored {len(x)} rows\n")
            return special.expit(x)

        return [predict(X), predict(X + 1), predict(X + 2), len(path.read_text().splitlines())]


def case_results_edited_by_caller(wrap):
    start = wrap(lambda x: {"position": x * 2, "velocity": np.zeros(4), "tags": ["new"]})
    out = []
    for i in range(3):
        particle = start(X)
        particle["velocity"][i] += 1.0
        particle["position"] += particle["velocity"]
        particle["tags"].append(f"moved {i}")
        out.append(particle)
    return out


def case_scratch_buffer_reused(wrap):
    scratch = np.zeros(4)

    @wrap
    def squared_error(x, target):
        np.subtract(x, target, out=scratch)
        return scratch @ scratch

    return [*[squared_error(X, X * k) for k in (0.0, 0.5, 3.0)], scratch]


def case_objective_handed_to_scipy(wrap):
    matrix, ridge = linalg.toeplitz([2.0, 0.5, 0.0, 0.0]), {}

    @wrap
    def objective(w):
        error = matrix @ w - X
        return error @ error + ridge["alpha"] * w @ w, 2 * (matrix.T @ error + ridge["alpha"] * w)

    out = []
    for alpha in (0.0, 1.0, 10.0):
        ridge["alpha"] = alpha
        out.append(optimize.minimize(objective, np.zeros(4), jac=True).x.round(4))
    return out


def case_late_binding_lambdas_call_wrapped_helper(wrap):
    gain = 1.0
    base = wrap(lambda x: np.tanh(gain * x))
    heads = []
    for k in (1, 2, 3):
        heads.append(wrap(lambda x: base(x) * k))  # noqa: B023
        heads[-1](X)
    out = [head(X) for head in heads]  # Every head now sees the last k.
    gain = 0.25
    return [*out, *[head(X) for head in heads]]
