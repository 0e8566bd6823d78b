"""A call sees every change to what the function reads from outside, with no storm of traces."""

import argparse
import collections
import contextlib
import contextvars
import cProfile
import dataclasses
import decimal
import enum
import functools
import gc
import hashlib
import hmac
import os
import pickle
import sys
import threading
import weakref
from types import MappingProxyType, SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from google.protobuf import struct_pb2
from sklearn.preprocessing import StandardScaler

import asyncflow as af
from tests.frontend.numpy.comparing import assert_same, reloaded, traces_of
from tests.frontend.numpy.programs import features

X = np.arange(1.0, 4.0)
SCALE = 1.0
LARGE = (70, 70)


class Slotted:
    __slots__ = ("scale",)


class Settings:
    scale = 1.0

    def __new__(cls):
        if "one" not in vars(cls):
            cls.one = super().__new__(cls)
        return cls.one


class Mode(enum.Enum):
    SCALED = 1

    def of(self, x):
        return x * SCALE


@contextlib.contextmanager
def scaling():
    yield SCALE


def set_global(value):
    global SCALE
    SCALE = value


def on(owner, read, write=setattr, key="scale"):
    return (lambda x: x * read(owner)), lambda value: write(owner, key, value)


def put(owner, key, value):
    owner[key] = value


def in_closure():
    scale = None

    def change(value):
        nonlocal scale
        scale = value

    return (lambda x: x * scale), change


def in_function_attribute():
    def f(x):
        return x * f.scale

    return f, lambda value: setattr(f, "scale", value)


def in_default(default, change):
    return (
        lambda x, scale=default: x * np.array([*scale.values()] if type(scale) is dict else scale)
    ), change


def behind_a_proxy():
    real = {}
    view = MappingProxyType(real)
    return (lambda x: x * view["scale"] * view.get("scale")), functools.partial(put, real, "scale")


def in_view(base):
    view = np.broadcast_to(base, LARGE)
    return (lambda x: x * view[5, :3]), functools.partial(put, base, 1)


def in_cache():
    source = {}
    load = functools.cache(lambda: np.full(3, source["scale"]))
    return (lambda x: x * load()), lambda value: (put(source, "scale", value), load.cache_clear())


def in_scaler():
    scaler = StandardScaler()
    return (
        lambda x: x * scaler.transform(np.ones((1, 1)))[0] + scaler.mean_,
        lambda value: scaler.fit([[0.0], [value]]),
    )


def in_frame():
    frame = pd.DataFrame({"scale": [1.0] * 3})
    return (lambda x: x * frame["scale"].to_numpy()), lambda value: put(frame.loc, (1, "scale"), value)


def in_arrow_table():
    shared = np.ones(3)
    table = pa.table({"scale": shared, "name": ["a", None, "c"]})
    return (
        lambda x: x * table["scale"].to_numpy() * len([each.name for each in table.schema])
    ), functools.partial(put, shared, 1)


def in_context():
    variable = contextvars.ContextVar("scale")
    return (lambda x: x * variable.get()), variable.set


def with_scaling(x):
    with scaling() as scale:
        return x * scale


PLACES = {
    "a global": lambda: (lambda x: x * SCALE, set_global),
    "a global, in a branch": lambda: (lambda x: af.cond(x[0] > 0, lambda: x * SCALE, lambda: x), set_global),
    "a global, in a callee": lambda: (lambda x: af.function(lambda y: y * SCALE)(x), set_global),
    "a global, in a gradient": lambda: (lambda x: af.grad(lambda y: (y * SCALE).sum())(x), set_global),
    "a global, in an enum's method": lambda: (Mode.SCALED.of, set_global),
    "a global, in a context manager": lambda: (with_scaling, set_global),
    "a global that Python tests": lambda: (lambda x: x if SCALE > 3 else -x, set_global),
    "a closure": in_closure,
    "a function's attribute": in_function_attribute,
    "an attribute": lambda: on(argparse.Namespace(), lambda o: o.scale),
    "a slot": lambda: on(Slotted(), lambda o: o.scale),
    "vars": lambda: on(SimpleNamespace(), lambda o: vars(o)["scale"]),
    "a class": lambda: on(type("Config", (), {}), lambda o: o.scale + o().scale),
    "a singleton": lambda: on(Settings(), lambda o: Settings().scale),
    "a module": lambda: on(features, lambda o: o.scale),
    "a thread's own": lambda: on(threading.local(), lambda o: o.scale),
    "a dict": lambda: on({}, lambda o: o["scale"], put),
    "a dict's get": lambda: on({}, lambda o: o.get("scale", 9), put),
    "a dict's values": lambda: on(dict.fromkeys(range(99), 0), lambda o: sum(o.values()), put),
    "a dict as keywords": lambda: on({}, lambda o: (lambda scale: scale)(**o), put),
    "a defaultdict": lambda: on(collections.defaultdict(float), lambda o: o["scale"], put),
    "a ChainMap": lambda: on(collections.ChainMap({}), lambda o: o["scale"], put),
    "a list": lambda: on([0, 0], lambda o: o[1], put, 1),
    "a long list": lambda: on([0] * 99, lambda o: np.array(o).sum(), put, 70),
    "a list's length": lambda: on([], len, lambda o, _, value: o.append(value)),
    "a set": lambda: on(set(), sum, lambda o, _, value: o.add(value)),
    "a small array": lambda: on(np.ones(3), lambda o: o, put, 1),
    "a large array": lambda: on(np.ones(LARGE), lambda o: o[:3] @ o[1], put, 1),
    "an array in Fortran order": lambda: on(np.ones(LARGE).T, lambda o: o[:3, 2], put, 1),
    "an array that Python needs": lambda: on(np.ones(LARGE), lambda o: int(o[1, 1]), put, 1),
    "a constant of an array": lambda: on(np.ones(LARGE), lambda o: af.constant(o)[1, :3], put, 1),
    "a read-only view": lambda: in_view(np.ones(70)),
    "a default array": lambda: in_default(a := np.ones(3), functools.partial(put, a, 1)),
    "a default dict": lambda: in_default(d := {"a": 1.0}, functools.partial(put, d, "a")),
    "the environment": lambda: (
        lambda x: x * float(os.getenv("AF_TEST_SCALE")),
        lambda value: put(os.environ, "AF_TEST_SCALE", str(value)),
    ),
    "a mapping proxy": behind_a_proxy,
    "a cached loader": in_cache,
    "an estimator": in_scaler,
    "a frame": in_frame,
    "an Arrow table": in_arrow_table,
    "a context variable": in_context,
}


@pytest.mark.parametrize("name", PLACES)
def test_a_change_is_seen_by_the_next_call_and_frozen_by_a_save(name, tmp_path):
    f, change = PLACES[name]()
    compiled = af.function(f, jit=False)
    for value in (2.0, 5.0, 5.0, 7.0):
        change(value)
        assert_same([compiled(X), compiled(X)], [f(X)] * 2)
    change(11.0)
    loaded, expected = reloaded(compiled, tmp_path), f(X)
    change(13.0)
    assert_same(loaded(X), expected)
    assert_same(compiled(X), f(X))


def counted(f, **options):
    runs = []
    return af.function(
        functools.wraps(f)(lambda *args: runs.append(0) or f(*args)), jit=False, **options
    ), runs


@dataclasses.dataclass(frozen=True)
class Step:
    rate: float
    weights: np.ndarray


def test_what_keeps_changing_becomes_a_run_time_value():
    state = SimpleNamespace(layers=1, weights=np.ones(3), table=np.ones(LARGE))

    def f(x):
        for _ in range(state.layers):
            x = x * state.step.rate + state.weights * 2 + state.step.weights + state.table[0, :3]
        return x + state.options["shift"] + state.typed

    compiled, runs = counted(f)
    for n in range(60):
        state.step, state.options, state.typed = Step(n / 7, X * n), {"shift": n}, np.float32(n)
        state.weights += 1
        state.table[0] = state.layers = 1 + n // 30
        assert_same(compiled(X), f(X))
    assert len(runs) <= 4


def test_a_changing_number_keeps_its_type_and_its_sign():
    compiled = af.function(lambda x: np.copysign(x, SCALE) * SCALE, jit=False)
    for value in (1, 2, 2.0, True, 0.0, -0.0, np.float64(3), 1e30, 4):
        set_global(value)
        assert_same(compiled(np.float32([1])), np.copysign(np.float32([1]), value) * value)


def test_other_keys_of_a_dict_may_change_freely():
    vocabulary = dict.fromkeys(range(1000), 1.0)
    compiled, runs = counted(lambda x: x * vocabulary[3] + ("new" in vocabulary))
    for n in range(20):
        vocabulary[1000 + n] = vocabulary[4] = n
        assert_same(compiled(X), X)
    vocabulary["new"] = 0
    assert_same(compiled(X), X + 1)
    assert len(runs) == 2


@pytest.mark.parametrize("registered", [False, True])
def test_a_setting_that_goes_back_and_forth_keeps_both_traces(registered):
    model = SimpleNamespace(training=False)
    compiled, runs = counted(lambda x: x * 2 if model.training else x)
    if registered:
        compiled.trace(af.Spec(["n"], "float64"))
    for n in range(10):
        model.training = n % 2 == 1
        assert_same(compiled(X), X * (1 + n % 2))
    assert len(runs) == 2


def test_an_object_that_is_replaced_is_still_told_apart_by_identity():
    default = SimpleNamespace(scale=1.0)
    holder = SimpleNamespace()
    f = lambda x: x * holder.config.scale + (holder.config is default)  # noqa: E731
    compiled = af.function(f, jit=False)
    for config in (
        SimpleNamespace(scale=2.0),
        SimpleNamespace(scale=3.0),
        default,
        SimpleNamespace(scale=1.0),
    ):
        holder.config = config
        assert_same(compiled(X), f(X))


def test_a_static_argument_is_read_afresh_even_if_it_equals_the_last():
    @dataclasses.dataclass(unsafe_hash=True)
    class Model:
        name: str
        weight: float = dataclasses.field(compare=False, repr=False)

    compiled, runs = counted(lambda x, model: x * model.weight, static="model")
    for n in range(10):
        model = Model("same", float(n))
        assert_same(compiled(X, model), X * n)
        model.weight = -1.0
        assert_same(compiled(X, model), -X)
    assert len(runs) == 2


def test_a_missing_attribute_or_a_swapped_helper_is_seen():
    model = SimpleNamespace(activation=np.tanh)
    f = lambda x: model.activation(x) + getattr(model, "bias", 0)  # noqa: E731
    compiled = af.function(f, jit=False)
    for change in ({}, {"bias": 3}, {"activation": lambda x: -x}):
        vars(model).update(change)
        assert_same(compiled(X), f(X))


def test_a_save_gives_every_trace_the_same_weights_as_constants(tmp_path):
    model = SimpleNamespace(weights=np.ones(LARGE))
    compiled = af.function(lambda x: x[:, None] * model.weights[0], jit=False)
    for x in (X, X.astype("f4"), X[:2], X.astype(int)):
        compiled(x)
        model.weights = model.weights + 1
    for frozen in (reloaded(compiled, tmp_path), pickle.loads(pickle.dumps(compiled))):
        assert all(len(trace.graph.parameters) == 1 for trace in traces_of(frozen))
        for x in (X, X.astype("f4"), X[:1], X.astype(int)):
            assert_same(frozen(x), x[:, None] * model.weights[0])


def test_a_large_array_is_passed_unless_it_is_read_only():
    weights = np.ones(LARGE)
    fixed = af.constant(weights)
    weights += 1
    assert not fixed.flags.writeable and fixed[0, 0] == 1
    for array, parameters in ((weights, 2), (fixed, 1)):
        compiled = af.function(functools.partial(lambda w, x: x @ w, array)).trace(np.ones(70))
        assert len(traces_of(compiled)[0].graph.parameters) == parameters
        assert_same(compiled(np.ones(70)), array.sum(0))


def test_one_array_that_python_needs_leaves_the_others_passed():
    arrays = [np.ones(LARGE) for _ in range(6)]
    compiled, runs = counted(lambda x: x * int(arrays[2][0, 0]) + sum(a[0, :3] for a in arrays))
    for n in range(5):
        arrays[4] += 1
        assert_same(compiled(X), X + 7 + n)
    assert len(runs) == 1


def test_what_is_kept_outside_is_never_a_tracer_of_an_outside_array():
    model = SimpleNamespace(weights=np.ones(LARGE))

    def f(x):
        model.doubled = model.weights * 2
        return x * model.doubled[0, :3]

    assert_same(af.function(f)(X), X * 2)
    assert type(model.doubled) is np.ndarray


def test_tracing_leaves_the_hooks_of_profilers_and_debuggers_as_they_were():
    def f(x):
        try:
            return x + 1
        except ValueError:
            return x

    before = sys.getprofile(), sys.gettrace()
    with cProfile.Profile() as profile:
        af.function(f)(X)
        set_global(1.0)
    assert any(entry.code is set_global.__code__ for entry in profile.getstats())
    assert (sys.getprofile(), sys.gettrace()) == before


def test_an_array_that_maps_a_file_follows_the_file(tmp_path):
    np.save(tmp_path / "w.npy", np.ones((100, 100)))
    weights = np.load(tmp_path / "w.npy", mmap_mode="r")
    layer = af.function(lambda x: (x @ weights).sum())
    assert layer(np.ones(100)) == 10_000
    np.load(tmp_path / "w.npy", mmap_mode="r+")[...] = 2
    assert layer(np.ones(100)) == 20_000


def test_an_extension_that_hides_its_state_is_asked_again():
    message, traces = onnx.TensorProto(name="a"), []

    @af.function(jit=False)
    def padded(x):
        traces.append(None)
        return x + message.ByteSize()

    assert padded(0) == 3
    count = len(traces)
    assert padded(1) == 4 and len(traces) == count
    message.name = "longer"
    assert padded(0) == 8


def test_a_call_sees_a_replaced_member_of_a_class_or_a_default():
    class Layer:
        def __init__(self):
            self.bias = 0.0

        def __call__(self, x):
            return x * self.scale + Layer().bias

        @property
        def scale(self):
            return 1.0

    def shifted(x, *, by=1.0):
        return x + by

    def f(x, power=1):
        return shifted(layer(x)) ** power

    layer, compiled = Layer(), af.function(f, jit=False)
    for owner, name, value in [
        (Layer, "scale", property(lambda self: 2.0)),
        (Layer, "__init__", lambda self: setattr(self, "bias", 3.0)),
        (Layer, "__call__", lambda self, x: -x),
        (shifted, "__kwdefaults__", {"by": 5.0}),
        (f, "__defaults__", (2,)),
    ]:
        compiled(X)
        setattr(owner, name, value)
        assert_same(compiled(X), f(X))


def test_a_call_sees_changes_behind_enums_records_and_weak_references():
    class Preset(enum.Enum):
        SMALL = [1.0]  # noqa: RUF012

    class Config:
        scale = 1.0

    config, record, Preset.SMALL.scale = Config(), np.ones(1, [("scale", float)])[0], 1.0
    reference, proxy = weakref.ref(config), weakref.proxy(config)
    for f, change in [
        on(Preset, lambda each: each.SMALL.value[0], lambda each, key, x: put(each.SMALL.value, 0, x)),
        on(Preset.SMALL, lambda each: each.scale),
        on(record, lambda each: float(each["scale"]), put),
        on(config, lambda _: reference().scale),
        on(proxy, lambda each: each.scale),
    ]:
        compiled = af.function(f, jit=False)
        for value in (2.0, 3.0):
            change(value)
            assert_same(compiled(X), X * value)


def test_the_text_of_a_dataclass_has_the_numbers_of_this_call():
    config = dataclasses.make_dataclass("Config", ["scale"])(1.0)
    compiled = af.function(lambda x: x * len(repr(config)), jit=False)
    for config.scale in (1.0, 10.0, 100.0):
        assert_same(compiled(X), X * len(repr(config)))


@pytest.mark.parametrize("name", ["abs", "sum"])
def test_a_call_sees_a_global_that_now_hides_a_builtin(name, monkeypatch):
    def f(x):
        return abs(x) + sum(x)

    compiled = af.function(f, jit=False)
    compiled(X)
    monkeypatch.setitem(globals(), name, np.negative)
    assert_same(compiled(X), f(X))


@pytest.mark.parametrize("base", [float, int, str, np.float64, Exception])
def test_a_call_sees_the_attributes_of_a_number_or_a_string(base):
    class Unit(base):
        offset = 0.0

    class Length(Unit):
        pass

    def made(scale):
        made = Length(1)
        made.scale = scale
        return made

    length = made(1.0)
    closed = af.function(lambda x: x * length.scale + length.offset, jit=False)
    static = af.function(lambda x, by: x * by.scale + by.offset, static="by", jit=False)
    for length.scale, Unit.offset in [(1.0, 0.0), (2.0, 0.0), (2.0, 5.0)]:
        assert_same([closed(X), static(X, length)], [X * length.scale + Unit.offset] * 2)
    length = made(7.0)
    assert_same([closed(X), static(X, length)], [X * 7 + 5] * 2)


def test_a_call_sees_that_an_object_has_another_class():
    first, second = (type("State", (), {"__call__": lambda self, k=k: k}) for k in (1, 0))
    state = first()
    for read in [
        lambda: isinstance(state, first),
        lambda: type(state) is first,
        lambda: state.__class__ is first,
        lambda: state(),
    ]:
        state.__class__, compiled = first, af.function(lambda x, read=read: x * read(), jit=False)
        assert_same(compiled(X), X)
        state.__class__ = second
        assert_same(compiled(X), X * 0)


def keyed(base):
    (own := base.copy()).update(b"key")
    return own.digest()[0]


def has_second_size(message):
    try:
        return message.dims[1]
    except IndexError:
        return -1


NATIVE = {
    "a digest": (hashlib.sha256, lambda x: x.digest()[0], lambda x: x.update(b"a")),
    "a digest of any length": (hashlib.shake_128, lambda x: x.digest(4)[0], lambda x: x.update(b"a")),
    "a copy of a digest": (hashlib.blake2b, keyed, lambda x: x.update(b"a")),
    "an HMAC": (lambda: hmac.new(b"secret", digestmod="sha1"), keyed, lambda x: x.update(b"a")),
    "a decimal context": (decimal.Context, lambda x: x.prec, lambda x: setattr(x, "prec", 3)),
    "a sequence's end": (
        lambda: onnx.TensorProto(dims=[1]),
        lambda x: sum(x.dims),
        lambda x: x.dims.append(4),
    ),
    "an iterator": (
        struct_pb2.Struct,
        lambda x: sum(1 for _ in x.fields),
        lambda x: x.update({"a": 1}),
    ),
    "an answer of None": (
        struct_pb2.Value,
        lambda x: x.WhichOneof("kind") is None,
        lambda x: setattr(x, "bool_value", True),
    ),
    "a caught error": (lambda: onnx.TensorProto(dims=[1]), has_second_size, lambda x: x.dims.append(4)),
    "an object in an answer": (
        lambda: onnx.GraphProto(node=[onnx.NodeProto(name="a")]),
        lambda x: len(x.node[:][0].name),
        lambda x: setattr(x.node[0], "name", "longer"),
    ),
}


@pytest.mark.parametrize("name", NATIVE)
def test_a_call_sees_a_change_inside_a_native_object(name):
    make, read, change = NATIVE[name]
    native = make()
    compiled, before = af.function(lambda x: x * read(native), jit=False), read(native)
    assert_same(compiled(X), X * before)
    change(native)
    assert read(native) != before
    assert_same(compiled(X), X * read(native))


def test_a_call_sees_a_setting_of_a_library_or_of_the_process(tmp_path):
    for read, changed in [
        (lambda: sklearn.get_config()["working_memory"], sklearn.config_context(working_memory=7)),
        (lambda: decimal.getcontext().prec, decimal.localcontext(prec=5)),
        (lambda: os.getcwd() == str(tmp_path), contextlib.chdir(tmp_path)),
    ]:
        compiled, before = af.function(lambda x, read=read: x * read(), jit=False), read()
        assert_same(compiled(X), X * before)
        with changed:
            assert read() != before
            assert_same(compiled(X), X * read())


def test_a_call_sees_a_global_that_now_hides_a_builtin_from_a_class_body(monkeypatch):
    def f(x):
        class Local:
            scale = abs(2.0)

        return x * Local.scale

    compiled = af.function(f, jit=False)
    assert_same(compiled(X), X * 2)
    monkeypatch.setitem(globals(), "abs", np.negative)
    assert_same(compiled(X), X * -2)


def test_the_finalisers_of_other_garbage_are_no_part_of_a_trace():
    pool = []

    class Buffer:
        def __del__(self):
            pool.append(1)

    def collects(x):
        gc.collect()
        return x * 2

    garbage, compiled = Buffer(), af.function(collects, jit=False)
    garbage.cycle = garbage
    gc.collect()  # So that only a full collection frees it.
    del garbage
    assert_same(compiled(X), X * 2)
    (first,) = compiled._compiled
    assert pool == [1]
    pool.append(2)
    assert_same(compiled(X), X * 2)
    assert list(compiled._compiled) == [first]


def test_a_native_record_that_doesnt_pickle_is_compared_by_its_fields():
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[3, 1] x) => (float[3, 1] y) { y = Neg(x) }'
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert_same(af.function(lambda x: x.reshape(session.get_inputs()[0].shape), jit=False)(X), X[:, None])
