"""Code that NumPy's dispatch hooks miss works as written, wherever it is."""

import copy
import dataclasses
import enum
import functools
import pickle
import threading
from collections import deque, namedtuple
from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np
import pytest
from numpy import arange, float32
from scipy import signal, special
from sklearn.preprocessing import StandardScaler

import asyncflow as af
from tests.frontend.numpy.comparing import assert_as_numpy, assert_same, plainly
from tests.frontend.numpy.programs import features

TABLE = np.arange(10.0) ** 2
IDS = np.array([3, 1, 4])
calls = 0


def look_up(ids, table=TABLE):
    return table[ids]


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Base:
    shared = TABLE

    def __init__(self):
        self.weights = TABLE + 1

    def forward(self, ids):
        return self.weights[ids] + np.zeros(len(ids))

    @property
    def doubled(self):
        return self.weights * 2

    @doubled.setter
    def doubled(self, value):
        self.weights = np.asarray(value) / 2

    @classmethod
    def from_shared(cls, ids):
        return cls.shared[ids]

    def __getitem__(self, ids):
        return self.weights[ids]


class Child(Base):
    def forward(self, ids):
        return super().forward(ids) + super(Child, self).forward(ids)  # noqa: UP008


def kind_of(x):
    match x:
        case np.ndarray():
            return 0
        case int():
            return 1
        case Base():
            return 2
    return 3


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    table: np.ndarray
    scale: float = 2.0


class Mode(enum.Enum):
    FAST = 1

    def table(self):
        return TABLE


MODEL, SETTINGS = Child(), Settings(TABLE)
NESTED = {"layers": [namedtuple("Layer", "table")(TABLE), SimpleNamespace(table=TABLE)]}
PARTIAL, WRAPPED, BOUND, TAKE = (
    functools.partial(look_up, table=-TABLE),
    logged(look_up),
    MODEL.forward,
    TABLE.take,
)
NAMES = {look_up: 1, np.tanh: 2, Child: 3, np.float32: 4}
SCALER = StandardScaler().fit(np.arange(20.0).reshape(2, 10))

REACHES = {
    "a global": lambda ids: (TABLE[ids], np.take(TABLE, ids), TABLE[:3].dot(ids), (TABLE * 2).T[ids]),
    "a helper's default": lambda ids: look_up(ids),
    "a decorated helper": lambda ids: (WRAPPED(ids), PARTIAL(ids), BOUND(ids), TAKE(ids)),
    "an object": lambda ids: (MODEL.forward(ids), MODEL.doubled[ids], MODEL[ids], MODEL.shared[ids]),
    "a setter": lambda ids: (setattr(made := Base(), "doubled", ids), made.weights)[1],
    "globals()": lambda ids: (globals().get("TABLE")[ids], "IDS" in globals()),
    "a class": lambda ids: (Base.shared[ids], Child.from_shared(ids), Child().forward(ids)),
    "a dataclass": lambda ids: (dataclasses.replace(SETTINGS, scale=1.0).table[ids], Settings(ids).table),
    "containers": lambda ids: [layer.table[ids] for layer in NESTED["layers"]],
    "another module": lambda ids: (features.EMBEDDINGS[ids], features.SCALER.scale[ids % 4]),
    "imported names": lambda ids: (arange(ids.shape[0]), float32(ids[0]), np.array([ids[0], 1], float32)),
    "a local import": lambda ids: __import__("numpy").zeros(ids.shape),
    "a library": lambda ids: (signal.get_window("hann", 8)[ids], SCALER.mean_[ids], special.expit(ids * 0.5)),
    "a branch": lambda ids: af.cond(ids[0] > 0, look_up, lambda ids: np.zeros(ids.shape), ids),
    "identities": lambda ids: (
        [NAMES[key] for key in (look_up, np.tanh, type(MODEL), ids.astype("f4").dtype.type)],
        (isinstance(MODEL, Base), type(MODEL) is Child, issubclass(Child, Base), Mode(1) is Mode.FAST),
        (ids.dtype == int, np.issubdtype(ids.dtype, np.integer), np.finfo(np.float32).eps, int is int),
    ),
    "kinds of value": lambda ids: (
        (isinstance(ids, np.ndarray), isinstance(TABLE, np.ndarray), isinstance(ids[0], np.integer)),
        (isinstance(len(ids), int | float), isinstance(ids[0], int), isinstance(ids, (list, tuple))),
    ),
    "duck typing": lambda ids: (
        [hasattr(x, name) for x in (ids, ids[0], len(ids)) for name in ("__len__", "shape", "strides")],
        (getattr(len(ids), "ndim", 5), isinstance(len(ids), Iterable), ids.__class__ is np.ndarray),
        [kind_of(x) for x in (ids, ids[0], len(ids), MODEL)],
    ),
    "built-in functions": lambda ids: (
        sum(ids),
        max(ids),
        min(ids / 2),
        any(ids > 3),
        all(ids),
        ids[range(len(ids))],
    ),
    "a seeded generator": lambda ids: np.random.default_rng(0).random(9)[ids],
    "known values": lambda ids: ids * (int(TABLE[2]) if TABLE.sum() > 0 and 4 in TABLE else TABLE.tolist()),
}


@pytest.mark.parametrize("name", REACHES)
def test_arrays_and_numpy_are_reached_through(name):
    compiled = af.function(REACHES[name], jit=False).trace(af.Spec(["n"], "int64"))
    assert_same(compiled(IDS), plainly(REACHES[name], IDS))


def test_a_closure_may_be_recursive():
    table = TABLE + 3

    def total(ids, depth):
        return table[ids] + (total(ids, depth - 1) if depth else 0)

    assert_as_numpy(lambda ids: total(ids, 2), IDS)


def test_a_static_argument_is_rebound_too():
    compiled = af.function(lambda ids, model: model.forward(ids), static=["model"])
    assert_same(compiled(IDS, MODEL), MODEL.forward(IDS))


def test_what_the_function_assigns_outside_itself_is_kept_as_plain_python():
    count, log, cache, holder = 0, [TABLE], {}, SimpleNamespace(table=None)

    def f(ids):
        global calls
        nonlocal count
        calls, count = calls + 1, count + 1
        log.append("traced")
        holder.table = cache["table"] = np.arange(9)
        return holder.table[ids] + cache["table"][ids]

    before = calls
    assert_same(af.function(f)(IDS), IDS * 2)
    assert (calls - before, count, log[1:]) == (1, 1, ["traced"])
    assert log[0] is TABLE and type(cache["table"]) is type(holder.table) is np.ndarray


def test_state_carried_between_calls_in_python_is_an_error():
    holder, totals, total = SimpleNamespace(total=0.0), {"all": 0.0}, np.zeros(3)

    def in_attribute(x):
        holder.total += x

    def in_dict(x):
        totals["all"] += x

    def in_closure(x):
        nonlocal total
        total = total + x

    def in_global(x):
        global calls
        calls = calls + x

    for function in (in_attribute, in_dict, in_closure, in_global):
        with pytest.raises(af.TraceError, match=r"af\.Variable"):
            af.function(function)(IDS)
    assert_same((holder.total, totals["all"], total), (0.0, 0.0, np.zeros(3)))
    assert type(calls) is int


class Streaming:
    def __init__(self):
        self.window, self.steps, self.seen = deque(maxlen=3), 0, []

    def smooth(self, x):
        self.window.append(x)
        return np.mean(self.window, axis=0)

    def decay(self, x):
        self.steps += 1
        return x / self.steps

    def count(self, x):
        self.seen.append("call")
        return x * len(self.seen)

    def only_count(self, x):
        self.steps += 1
        self.seen.append(x.ndim)
        return x


@pytest.mark.parametrize("method", ["smooth", "decay", "count"])
def test_python_state_that_would_change_the_next_answer_is_an_error_and_is_put_back(method):
    streaming = Streaming()
    with pytest.raises(af.TraceError, match=r"test_rebinding.py:\d+: .*next call.*af\.Variable"):
        af.function(getattr(streaming, method))(IDS)
    assert vars(streaming) == vars(Streaming())


def test_a_functions_attribute_is_state_too():
    def f(x):
        f.calls += 1
        return x * f.calls

    f.calls = 0
    with pytest.raises(af.TraceError, match="next call"):
        af.function(f)(IDS)


def test_python_state_that_changes_no_answer_is_updated_once_for_each_trace():
    streaming = Streaming()
    assert_same(af.function(streaming.only_count)(IDS), IDS)
    assert (streaming.steps, streaming.seen) == (1, [1])


class Pair(namedtuple("Pair", "ids weights")):
    def scored(self):
        return self._replace(weights=TABLE[self.ids] * np.asarray(self.weights))


def test_a_named_tuple_has_rebound_methods_and_comes_back_as_itself():
    result = af.function(lambda pair: pair.scored())(Pair(IDS, IDS / 2))
    assert type(result) is Pair
    assert_same(result, Pair(IDS, IDS / 2).scored())


def test_numpy_is_untouched_for_other_threads_while_tracing():
    seen, real = [], np.zeros

    def elsewhere():
        seen.append(type(np.zeros(3)))

    def f(x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return x

    af.function(f)(IDS)
    assert seen == [np.ndarray] and np.zeros is real


def test_a_kernel_sees_real_arrays():
    @af.op(returns=lambda ids: ids)
    def sees_real_arrays(ids):
        assert type(TABLE) is type(np.zeros(1)) is type(ids)
        return ids

    assert_same(af.function(lambda ids: sees_real_arrays(ids))(IDS), IDS)


def test_an_array_that_the_tracer_cant_see_names_af_constant():
    with pytest.raises(af.TraceError, match=r"test_rebinding.py:\d+: .*af\.constant"):
        af.function(lambda ids: Mode.FAST.table()[ids])(IDS)
    assert_same(af.function(lambda ids: af.constant(Mode.FAST.table())[ids])(IDS), TABLE[IDS])


class Scorer:
    def __init__(self, weights):
        self.weights = weights

    @af.function
    def score(self, ids):
        return self.weights[ids]


class Booster(Scorer):
    @af.function
    def score(self, ids):
        return super().score(ids) * 2


def test_each_instance_traces_its_methods_with_its_own_arrays():
    first = Booster(TABLE)
    assert_same(first.score(IDS), TABLE[IDS] * 2)
    assert first.score is first.score
    for duplicate in (copy.copy(first), copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        duplicate.weights = -TABLE
        assert_same(duplicate.score(IDS), TABLE[IDS] * -2)
