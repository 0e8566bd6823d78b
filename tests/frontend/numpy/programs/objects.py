"""Programs built of classes, decorators and higher-order functions."""

import abc
import collections
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import operator
from typing import NamedTuple

import numpy as np

from tests.frontend.numpy.programs import toolbox
from tests.frontend.numpy.programs.catalogue import program
from tests.frontend.numpy.programs.toolbox import check_matrix, magnitude, on_columns, quietly

log = logging.getLogger(__name__)
RNG = np.random.default_rng(5)


def table(rng, n):
    return (rng.normal(size=(n, 4)),)


class Step(abc.ABC):
    @abc.abstractmethod
    def transform(self, x): ...

    def __call__(self, x):
        log.debug("%s on %s", type(self).__name__, x.shape)
        return self.transform(check_matrix(x))

    def __or__(self, other):
        return Chain([self, other])


class Chain(Step):
    def __init__(self, steps):
        self.steps = steps

    def transform(self, x):
        return functools.reduce(lambda value, step: step(value), self.steps, x)


class Winsorise(Step):
    def transform(self, x):
        self.low_, self.high_ = np.percentile(x, (5, 95), 0)
        return x.clip(self.low_, self.high_)


@dataclasses.dataclass
class Project(Step):
    basis: np.ndarray = dataclasses.field(default_factory=lambda: np.eye(4)[:, ::-1])

    @functools.cached_property
    def orthonormal(self):
        return np.linalg.qr(self.basis).Q

    def transform(self, x):
        return x.dot(self.orthonormal)


PIPELINE = Winsorise() | Project(RNG.normal(size=(4, 2)))


@program(table)
def pipeline_of_steps(x):
    return PIPELINE(x), (Project() | Winsorise())(x)


class Standardiser:
    def fit(self, x):
        self.mean, self.scale = x.mean(0), x.std(0)
        self.scale[self.scale == 0] = 1
        return self

    @functools.cached_property
    def inverse_scale(self):
        return np.ones(len(self.scale)) / self.scale

    def transform(self, x):
        x = copy.deepcopy(x)
        x -= self.mean
        x *= self.inverse_scale
        return x


@program(table)
def fit_on_the_first_rows(x):
    cut = int(len(x) * 0.7)
    scaler = Standardiser().fit(x[:cut])
    return dict(zip(("train", "test"), map(scaler.transform, np.split(x, [cut]))))


class Quaternion(NamedTuple):
    w: np.ndarray
    xyz: np.ndarray

    @classmethod
    def about(cls, axis, angle):
        return cls(np.cos(angle / 2), np.sin(angle / 2)[:, None] * np.eye(3)[axis])

    def __mul__(self, other):
        vector = self.w[:, None] * other.xyz + other.w[:, None] * self.xyz + np.cross(self.xyz, other.xyz)
        return Quaternion(self.w * other.w - np.einsum("ni,ni->n", self.xyz, other.xyz), vector)

    def as_array(self):
        out = np.empty((len(self.w), 4))
        out[:, 0], out[:, 1:] = self
        return out


@program(table)
def euler_angles_to_quaternions(angles):
    turns = [Quaternion.about(axis, angles[:, axis]) for axis in range(3)]
    return functools.reduce(operator.mul, turns).as_array(), turns[0]


@dataclasses.dataclass(frozen=True)
class Boxes:
    corners: np.ndarray

    def __post_init__(self):
        object.__setattr__(self, "corners", np.asarray(self.corners, np.float32).reshape(-1, 2, 2))

    def __len__(self):
        return len(self.corners)

    def __getitem__(self, which):
        return type(self)(self.corners[which])

    @property
    def area(self):
        return np.prod(np.ptp(self.corners, axis=1), axis=-1)

    @staticmethod
    def unit(count):
        return Boxes(np.tile([0, 0, 1, 1], (count, 1)))


@program(table)
def large_boxes(raw):
    boxes = Boxes(raw)
    large = boxes[boxes.area > 0.5]
    moved = dataclasses.replace(large, corners=large.corners + 1)
    return dataclasses.asdict(moved), Boxes.unit(raw.shape[0]).area, len(boxes)


class Activation(enum.Enum):
    RELU = "relu"
    SWISH = "swish"

    def apply(self, x):
        match self:
            case Activation.RELU:
                return np.maximum(x, np.zeros(x.shape[-1:]))
            case Activation.SWISH:
                return x / (1 + np.exp(-x))


class Module:
    def __init__(self):
        object.__setattr__(self, "parameters", collections.OrderedDict())

    def __getattr__(self, name):
        try:
            return self.__dict__["parameters"][name]
        except KeyError:
            raise AttributeError(name) from None


class Tagger(Module):
    def __init__(self, rng):
        super().__init__()
        self.parameters.update(words=rng.normal(size=(20, 6)), cell=rng.normal(size=(12, 6)) / 3)

    def __call__(self, ids):
        state, states = np.zeros((len(ids), 6)), []
        for activation, column in zip(itertools.cycle(Activation), ids.T):
            state = activation.apply(
                np.hstack((state, vars(self)["parameters"]["words"][column])) @ self.cell
            )
            states.append(state)
        return np.array(states).swapaxes(0, 1)


TAGGER = Tagger(RNG)


@program(lambda rng, n: (rng.integers(0, 20, (n, 3)),))
def recurrent_tagger(ids):
    return TAGGER(ids).argmax(-1), TAGGER.words[ids].max(1)


FEATURES = {}


def feature(name):
    return lambda function: FEATURES.setdefault(name, function)


@feature("rank")
def _rank(column):
    ranks = np.empty(column.size)
    ranks[column.argsort()] = np.linspace(0, 1, column.size)
    return ranks


FEATURES["log"] = lambda column: np.sign(column) * np.log1p(np.fabs(column))
FEATURES["bucket"] = functools.partial(np.digitize, bins=[-1, 0, 1])
FEATURES["centred"] = lambda column: column - operator.methodcaller("mean")(column)
FEATURES["price"] = lambda column: operator.itemgetter((column > 0).astype(int))(np.array([1.5, 2.5]))


@program(table)
def registered_features(x):
    return {
        f"{name}_{at}": make(x[:, at]) for (name, make), at in itertools.product(FEATURES.items(), (0, 2))
    }


@on_columns
def smooth(column, radius):
    return np.convolve(np.pad(column, radius, mode="reflect"), toolbox.gaussian(radius), "valid")


@program(lambda rng, n: (*table(rng, n), 1.5))
def decorated_helpers(x, gain):
    with quietly():
        ratio = np.nan_to_num(x / x.round(), posinf=0, neginf=0)
    low, high = toolbox.pair(gain)
    return smooth(ratio, 2) * low + high, magnitude(x), magnitude(-gain)


def windows(x, *widths):
    for width in widths:
        totals = np.cumsum(np.insert(x, 0, 0, axis=0), axis=0)
        yield width, (totals[width:] - totals[:-width]) / width


@program(table)
def generators_and_comprehensions(x):
    means = {width: mean[-1] for width, mean in windows(x, 2, 3, 5)}
    spreads = [a - b for a, b in itertools.combinations(means.values(), 2)]
    groups = collections.defaultdict(list)
    for at, spread in enumerate(spreads):
        groups["even" if at % 2 == 0 else "odd"].append(spread)
    running = list(itertools.accumulate(spreads, np.maximum))
    return {key: np.mean(items, axis=0) for key, items in groups.items()}, sum(s**2 for s in spreads), running


@program(table)
def a_class_of_its_own(x):
    class Moments:
        weights = np.arange(1, x.shape[1] + 1)
        scale = toolbox.LUMA.sum()

        def __init__(self, rows):
            self.count, self.total = len(rows), rows.sum(0) * self.weights

        def __add__(self, other):
            merged = copy.copy(self)
            merged.count, merged.total = self.count + other.count, self.total + other.total
            return merged

    merged = Moments(x[::2]) + Moments(x[1::2])
    return merged.total / merged.count * Moments.scale


class Config(dict):
    __getattr__ = dict.__getitem__

    def weigh(self, grades):
        return self["points"][grades] * np.ones(len(grades))


CONFIG = Config(points=np.array([0.0, 1, 3, 7]), cap=5, stages=collections.deque([np.sqrt, np.float32]))


@program(lambda rng, n: (rng.integers(0, 4, n),))
def configured_scoring(grades, *, capped=True):
    points = CONFIG.weigh(grades)
    if capped is True:
        points = np.minimum(points, CONFIG.cap)
    for stage in CONFIG.stages:
        points = stage(points)
    return points


@program(lambda rng, n: ({"clicks": rng.poisson(2, n), "views": rng.poisson(9, n) + 1}, [0.5, 2.0]))
def columns_in_a_dict(columns, prior):
    columns = {**columns, "rate": (columns["clicks"] + prior[0]) / (columns["views"] + sum(prior))}
    order = np.lexsort([-columns[key] for key in ("views", "rate")])
    count = len(order)
    return {key: value[order] for key, value in sorted(columns.items())} | {f"mean_of_{count}": order.mean()}
