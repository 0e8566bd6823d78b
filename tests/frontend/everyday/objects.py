"""Functions and methods that depend on models, estimators, tables and other objects."""

import copy
import enum
import functools
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import pandas as pd
from scipy import interpolate, sparse, special, stats
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

X = np.array([0.5, -1.0, 2.0, 3.5])
DATA = np.random.default_rng(0).normal(size=(12, 4))


def case_method_on_two_instances(wrap):
    class Dense:
        def __init__(self, seed):
            self.w = np.random.default_rng(seed).normal(size=(4, 2))

        @wrap
        def __call__(self, x):
            return np.maximum(x @ self.w, -1.0)

    a, b = Dense(0), Dense(1)
    out = [a(X), b(X)]
    a.w = a.w * 2
    b.w += 1
    return [*out, a(X), b(X), *[Dense(seed)(X) for seed in range(2, 5)]]


def case_dataclass_config_edited_and_replaced(wrap):
    @dataclass
    class Config:
        gain: float = 1.0
        powers: list = field(default_factory=lambda: [1])

    cfg = Config()
    expand = wrap(lambda x: cfg.gain * np.stack([x**p for p in cfg.powers]))
    out = [expand(X)]
    cfg.powers.append(2)
    out.append(expand(X))
    cfg = replace(cfg, gain=0.5)
    return [*out, expand(X), asdict(cfg)]


def case_class_attribute_shadowed_in_stages(wrap):
    class Norm:
        eps = 0.1

    class RMSNorm(Norm):
        @wrap
        def apply(self, x):
            return x / np.sqrt(np.mean(x**2) + self.eps)

    norm = RMSNorm()
    out = [norm.apply(X)]
    for owner, eps in [(Norm, 1.0), (RMSNorm, 2.0), (norm, 3.0)]:
        owner.eps = eps
        out.append(norm.apply(X))
    del norm.eps
    return [*out, norm.apply(X)]


def case_property_computes_learning_rate(wrap):
    class Schedule:
        epoch = 0

        @property
        def lr(self):
            return 0.1 * 0.5 ** (self.epoch // 2)

    schedule = Schedule()
    step = wrap(lambda w: w - schedule.lr * w)
    out = [X]
    for _ in range(5):
        out.append(step(out[-1]))
        schedule.epoch += 1
    return out


def case_slotted_bounds_with_optional_field(wrap):
    class Bounds:
        __slots__ = ("high", "low")

    bounds = Bounds()
    bounds.low = 0.0
    clip = wrap(lambda x: np.clip(x, bounds.low, getattr(bounds, "high", np.inf)))
    out = [clip(X)]
    bounds.high = 1.0
    out.append(clip(X))
    bounds.low = -0.5
    return [*out, clip(X)]


def case_attribute_dict(wrap):
    class AttrDict(dict):
        def __getattr__(self, name):
            try:
                return self[name]
            except KeyError:
                raise AttributeError(name) from None

    cfg = AttrDict(model=AttrDict(width=2))
    head = wrap(lambda x: x[: cfg.model.width] * 2)
    out = [head(X)]
    cfg.model["width"] = 3
    out.append(head(X))
    cfg["model"] = AttrDict(width=1)
    return [*out, head(X)]


def case_singleton_settings(wrap):
    class Settings:
        _instance = None
        margin = 1.0

        def __new__(cls):
            if cls._instance is None:
                cls._instance = super().__new__(cls)
            return cls._instance

    Settings().margin = 0.75
    hinge = wrap(lambda x: np.maximum(0, Settings().margin - x))
    out = [hinge(X)]
    Settings().margin = 3.0
    out.append(hinge(X))
    Settings._instance = None
    return [*out, hinge(X)]


def case_super_call_with_patched_base(wrap):
    class Loss:
        def value(self, error):
            return error**2

    class MeanLoss(Loss):
        @wrap
        def value(self, error):
            return super().value(error).mean()

    loss = MeanLoss()
    out = [loss.value(X), loss.value(X + 1)]
    Loss.value = lambda self, error: np.abs(error)
    return [*out, loss.value(X)]


def case_activation_registry(wrap):
    registry = {"act": np.tanh, "gate": special.expit}
    apply = wrap(lambda x, name: registry[name](x), static=["name"])
    out = [apply(X, "act"), apply(X, "gate")]
    registry["act"] = lambda x: np.maximum(x, 0)
    return [*out, apply(X, "act"), apply(X, "gate")]


def case_sequential_model_surgery(wrap):
    @dataclass
    class Affine:
        scale: float
        shift: float

        def __call__(self, x):
            return x * self.scale + self.shift

    layers = [Affine(2.0, 1.0), np.tanh]
    forward = wrap(lambda x: functools.reduce(lambda h, layer: layer(h), layers, x))
    out = [forward(X)]
    layers.reverse()
    out.append(forward(X))
    layers[1].shift = -4.0
    out.append(forward(X))
    layers.append(Affine(0.5, 0.0))
    return [*out, forward(X)]


def case_cached_property_invalidated(wrap):
    class Window:
        width = 1.0

        @functools.cached_property
        def taps(self):
            return np.exp(-np.arange(4) / self.width)

    window = Window()
    smooth = wrap(lambda x: x @ window.taps)
    out = [smooth(X)]
    window.width = 4.0
    out.append(smooth(X))  # The old taps are still cached.
    vars(window).pop("taps", None)
    return [*out, smooth(X)]


def case_enum_chooses_reduction(wrap):
    class Reduction(enum.Enum):
        MEAN = "mean"
        SUM = "sum"

    default = Reduction.MEAN
    loss = wrap(lambda x, how=None: getattr(np, (how or default).value)(x**2), static=["how"])
    out = [loss(X), loss(X, Reduction.SUM)]
    default = Reduction.SUM
    return [*out, loss(X), loss(X, Reduction.MEAN)]


def case_target_network_deep_copied(wrap):
    class Critic:
        def __init__(self):
            self.w = np.ones(4)

        @wrap
        def value(self, x):
            return x @ self.w

    online = Critic()
    out = [online.value(X)]
    target = copy.deepcopy(online)
    for _ in range(2):
        online.w += 1.0
        target.w[:] = 0.9 * target.w + 0.1 * online.w
        out += [online.value(X), target.value(X)]
    return out


def case_running_mean_kept_on_self(wrap):
    class BatchNorm:
        running = 0.0

        @wrap
        def forward(self, batch):
            self.running = 0.9 * self.running + 0.1 * batch.mean(axis=0)
            return batch - self.running

    layer = BatchNorm()
    return [*[layer.forward(batch) for batch in np.split(DATA, 3)], layer.running]


def case_static_object_hashed_by_identity(wrap):
    class Options:
        def __init__(self, k):
            self.k = k

    top = wrap(lambda x, options: np.sort(x)[-options.k :], static=["options"])
    options = Options(1)
    out = [top(X, options)]
    options.k = 3
    return [*out, top(X, options), top(X, Options(2))]


def case_linear_regression_refitted(wrap):
    model = LinearRegression()
    predict = wrap(lambda x: x @ model.coef_ + model.intercept_)
    out = []
    for column in range(3):
        model.fit(DATA, DATA[:, column] * 2 + column)
        out.append(predict(DATA[:3]))
    return out


def case_online_scaler_and_regressor(wrap):
    scaler, model = StandardScaler(), SGDRegressor(random_state=0)
    predict = wrap(lambda x: ((x - scaler.mean_) / scaler.scale_) @ model.coef_ + model.intercept_)
    out = []
    for batch in np.split(DATA, 3):
        model.partial_fit(scaler.partial_fit(batch).transform(batch), batch @ X)
        out.append(predict(DATA[:2]))
    return out


def case_pipeline_step_reconfigured(wrap):
    pipe = make_pipeline(StandardScaler(), PCA())
    project = wrap(lambda x: (x - pipe[0].mean_) @ pipe.named_steps["pca"].components_.T)
    out = []
    for n in (1, 3, 2):
        pipe.set_params(pca__n_components=n).fit(DATA[n:])
        out.append(project(X))
    return out


def case_estimator_predict_called_inside(wrap):
    model = LinearRegression().fit(DATA, DATA @ X)
    residual = wrap(lambda x, y: y - model.predict(x))
    out = [residual(DATA[:4], X), residual(DATA[4:8], X)]
    model.fit(DATA, DATA[:, 0])
    return [*out, residual(DATA[:4], X)]


def case_frozen_distribution_gives_band(wrap):
    prior, level = stats.norm(0, 1), 0.9
    band = wrap(lambda x: x + prior.ppf(level))
    out = [band(X)]
    level = 0.99
    out.append(band(X))
    prior = stats.t(df=3)
    return [*out, band(X)]


def case_spline_on_fixed_grid(wrap):
    grid = np.array([0.2, 1.4, 2.1, 2.9])
    curve = interpolate.CubicSpline(np.arange(4), X)
    correct = wrap(lambda x: x - curve(grid))
    out = [correct(X)]
    grid += 0.05
    out.append(correct(X))
    curve = interpolate.CubicSpline(np.arange(4), X**2)
    return [*out, correct(X)]


def case_sparse_graph_reweighted(wrap):
    graph = sparse.csr_matrix(np.eye(4, k=1) + np.eye(4))
    spread = wrap(lambda x: graph.toarray() @ x)
    out = [spread(X)]
    graph.data *= 0.5
    out.append(spread(X))
    graph[0, 1] = 4.0
    return [*out, spread(X)]


def case_outside_dataframe_edited(wrap):
    prices = pd.DataFrame({"price": [1.0, 2.0, 3.0, 4.0], "tax": 0.1}, index=list("abcd"))
    bill = wrap(lambda quantity: quantity @ (prices["price"] * (1 + prices.tax)).to_numpy())
    out = [bill(X)]
    prices.loc["b", "price"] = 10.0
    out.append(bill(X))
    prices["tax"] = 0.25
    out.append(bill(X))
    prices = prices.sort_values("price")
    return [*out, bill(X)]


def case_outside_series_of_hyperparameters(wrap):
    best = pd.Series({"alpha": 0.5, "beta": 2.0})
    blend = wrap(lambda x: best["alpha"] * x + best.beta)
    out = [blend(X)]
    best["alpha"] = 0.75
    out.append(blend(X))
    best.index = ["beta", "alpha"]
    return [*out, blend(X)]


def case_group_means_from_growing_frame(wrap):
    sales = pd.DataFrame({"shop": ["north", "south", "north"], "units": [1.0, 5.0, 3.0]})
    lift = wrap(lambda x, shop: x / sales.groupby("shop")["units"].mean()[shop], static=["shop"])
    out = [lift(X, "north"), lift(X, "south")]
    sales.loc[len(sales)] = ["north", 11.0]
    out.append(lift(X, "north"))
    sales.loc[0, "shop"] = "south"
    return [*out, lift(X, "south")]
