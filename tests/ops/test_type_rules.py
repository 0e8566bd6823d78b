"""Each core op's type rule, `sizes` rule and kernel agree, however little is known of the operands."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from asyncflow import ops
from asyncflow.ir import Dim, TensorType, Value, dims
from asyncflow.ops.arrays import reductions, searching
from asyncflow.ops.arrays.indexing import BEFORE_START, END
from asyncflow.ops.builder import RULE_ERRORS, infer_results
from asyncflow.ops.flow import sequences
from asyncflow.ops.rules import is_tracked

DTYPES = ["int64", "int64", "int32", "uint8", "bool", "float16", "float32", "complex64", "string"]


class Operands:
    """Draws small operands that usually fit each other, and sometimes don't."""

    def __init__(self, rng):
        self.rng = rng
        self.dtype = self.pick(*DTYPES)
        self.shape = self.sizes(rng.randint(0, 3))

    def pick(self, *options):
        return self.rng.choice(options)

    def sizes(self, rank):
        return tuple(self.pick(0, 1, 1, 2, 2, 3, 4) for _ in range(rank))

    def array(self, shape=None, dtype=None, low=-2, high=4):
        shape, dtype = self.shape if shape is None else shape, dtype or self.dtype
        numbers = [self.rng.randint(low, high) for _ in np.ndindex(shape)]
        if dtype == "string":
            return np.array([str(number).encode() for number in numbers], object).reshape(shape)
        return np.array(numbers, np.int64).reshape(shape).astype(dtype)

    def near(self, shape=None):
        """A shape like another: the same, or with sizes and leading axes changed."""
        shape = self.shape if shape is None else shape
        changed = [self.pick(size, size, size, size, 1, 2) for size in shape]
        return tuple(self.pick(changed, changed, changed, changed[1:], [1, *changed], [2, *changed]))

    def indices(self, shape=None):
        return self.array(self.sizes(self.pick(0, 1, 2)) if shape is None else shape, "int64", -1, 1)

    def axis(self, spare=0):
        return self.rng.randint(-len(self.shape) - spare, max(len(self.shape) + spare - 1, 0))

    def axes(self, spare=0):
        return tuple(self.axis(spare) for _ in range(self.pick(0, 1, 1, 2)))

    def bounds(self):
        return [self.pick(0, 1, 2, 5, -1, -2, -5, END, BEFORE_START) for _ in range(2)]

    def slicing(self):
        return {"axis": self.axis(), "step": self.pick(1, 1, 2, -1, -2)}

    def new_shape(self):
        sizes = self.rng.sample([*self.shape, 1], len(self.shape) + 1)
        merged = [int(np.prod(sizes[:2])), *sizes[2:]]
        return self.pick(sizes, merged, [-1, *sizes[1:]], [-1, *sizes[2:]], list(self.sizes(2)))

    def window(self, *names):
        options = {
            "padding": ((self.pick(0, 1), self.pick(0, 2)),),
            "groups": self.pick(1, 2),
            "reduce": self.pick("max", "sum"),
            "window": (self.pick(1, 2, 3),),
        }
        steps = {"strides": (self.pick(1, 2, 3),), "dilations": (self.pick(1, 2),)}
        return {**steps, **{name: options[name] for name in names}}

    def image_and_filters(self):
        filters = (self.pick(1, 2, 3), self.pick(1, 2), self.pick(0, 2, 3))
        return [self.array((*self.sizes(2), self.pick(1, 2, 4))), self.array(filters)]


def reduction(o):
    return [o.array()], {"axes": o.pick(None, o.axes()), "keepdims": o.pick(False, True)}


def along_axis(o):
    return [o.array()], {"axis": o.axis()}


def elementwise(count):
    return lambda o: ([o.array(o.near()) for _ in range(count)], {})


def scatter(o):
    indices = [o.indices() for _ in range(o.pick(1, 1, 2))]
    updates = o.array(o.near(indices[0].shape + o.shape[len(indices) :]))
    return [o.array(), updates, *indices], {"combine": o.pick("set", "add", "maximum")}


def pad(o):
    widths = [o.pick(0, 0, 1, 3) for _ in range(2 * len(o.shape))]
    return [o.array(), o.array(()), *widths], {
        "mode": o.pick("constant", "edge", "reflect", "symmetric", "wrap")
    }


def matmul(o):
    return [o.array(), o.array(o.near((*o.shape[:-2], *o.shape[-1:], 2)))], {}


def of_dtypes(*dtypes):
    return lambda o: ([o.array(o.near(), o.pick(*[dtype] * 9, "int64")) for dtype in dtypes], {})


def in_bytes(case):
    """A product's case, with zero points that are scalars, or vary along some axis."""

    def draw(o):
        o.dtype = o.pick("int8", "uint8", "uint8", "int32")
        factors, attributes = case(o)
        shapes = [tuple(o.pick(1, 1, size) for size in x.shape) for x in factors]
        return [*factors, *(o.array(o.pick((), (), shape)) for shape in shapes)], attributes

    return draw


SIZE_UFUNCS = """add subtract multiply negative floor_divide remainder absolute maximum minimum equal
    not_equal greater greater_equal less less_equal divmod sqrt logical_and"""
CASES = {
    **{ops.UFUNCS[getattr(np, n)]: elementwise(getattr(np, n).nin) for n in SIZE_UFUNCS.split()},
    **dict.fromkeys(
        [ops.erf, ops.real, ops.imag, ops.shape, ops.argwhere, sequences.zeros_like], elementwise(1)
    ),
    **dict.fromkeys([ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_any], reduction),
    **dict.fromkeys([ops.dim, ops.cumsum, ops.cumprod, ops.sort, ops.argsort], along_axis),
    ops.argmax: lambda o: ([o.array()], {"axis": o.axis(), "keepdims": o.pick(False, True)}),
    searching.top_indices: lambda o: (
        [o.array(), o.pick(-1, 0, 1, 2, 9)],
        {"axis": o.axis(), "largest": o.pick(False, True)},
    ),
    ops.where: lambda o: ([o.array(o.near(), "bool", 0, 1), o.array(o.near()), o.array(o.near())], {}),
    ops.cast: lambda o: ([o.array()], {"dtype": o.array((), o.pick(*DTYPES)).dtype}),
    ops.bitcast: lambda o: ([o.array()], {"dtype": o.array((), o.pick(*DTYPES)).dtype}),
    ops.iota: lambda o: ([o.pick(-1, 0, 3)], {}),
    ops.ensure_shape: lambda o: ([o.array(), *(o.pick(size, -1) for size in o.near())], {}),
    ops.reshape: lambda o: ([o.array(), *o.new_shape()], {}),
    ops.reshape_to: lambda o: ([o.array(), np.array(o.new_shape())], {}),
    ops.expand_dims: lambda o: ([o.array()], {"axes": o.axes(spare=1)}),
    ops.squeeze: lambda o: ([o.array()], {"axes": o.axes()}),
    ops.transpose: lambda o: ([o.array()], {"axes": tuple(o.rng.sample(range(len(o.shape)), len(o.shape)))}),
    ops.broadcast_to: lambda o: ([o.array(o.near()), *o.shape], {}),
    reductions.sum_to: lambda o: ([o.array(), np.array(o.near(), np.int64)], {}),
    reductions.linear_recurrence: lambda o: ([o.array(o.near()), o.array()], {"axis": o.axis()}),
    ops.slice_axis: lambda o: ([o.array(), *o.bounds()], o.slicing()),
    ops.update_slice: lambda o: ([o.array(), o.array(o.near()), *o.bounds()], o.slicing()),
    ops.concatenate: lambda o: ([o.array(o.near()) for _ in range(o.pick(1, 2, 3))], {"axis": o.axis()}),
    ops.pad: pad,
    ops.take: lambda o: ([o.array(), o.indices()], {"axis": o.axis()}),
    ops.take_along_axis: lambda o: ([o.array(), o.indices(o.near())], {"axis": o.axis()}),
    ops.gather: lambda o: ([o.array(), *(o.indices() for _ in range(o.pick(1, 1, 2)))], {}),
    ops.scatter: scatter,
    ops.matmul: matmul,
    ops.conv: lambda o: (o.image_and_filters(), o.window("padding", "groups")),
    ops.quantise: of_dtypes("float32", "float32", "int8"),
    ops.dequantise: of_dtypes("uint8", "float32", "uint8"),
    ops.rescale: of_dtypes("int32", "int32", "int32"),
    ops.integer_matmul: in_bytes(matmul),
    ops.integer_conv: in_bytes(lambda o: (o.image_and_filters(), o.window("padding", "groups"))),
    ops.conv_transpose: lambda o: (o.image_and_filters(), o.window("groups")),
    ops.pool: lambda o: (o.image_and_filters()[:1], o.window("padding", "reduce", "window")),
}


def vague(array, rng, bindings):
    """A value of which `array` is one instance. Adds what its symbols stand for to `bindings`."""

    def size(actual):
        named, fresh = dims.symbol(f"n{abs(actual)}"), dims.symbol()
        bindings.update({named: abs(actual), fresh: abs(actual + 1)})
        options = [named if actual >= 0 else -named, fresh - 1 if actual >= -1 else -fresh - 1]
        return rng.choice([actual, *options]) if abs(actual) < 100 else actual

    exact, how = TensorType(array.shape, array.dtype), rng.random()
    if how < 0.2:
        return Value(exact, array)
    if how < 0.6 and is_tracked(exact) and array.dtype != bool:
        known = [rng.choice([size(item), size(item), None]) for item in array.ravel().tolist()]
        return Value(exact, sizes=np.array(known, object).reshape(array.shape))
    if how > 0.9 and array.ndim:
        return Value(TensorType(None, array.dtype))
    return Value(TensorType(tuple(map(size, array.shape)), array.dtype))


def assert_instance(array, value, bindings):
    assert array.dtype == value.dtype
    if value.ranked:
        assert array.ndim == value.ndim
        known = [] if value.sizes is None else zip(value.sizes.flat, array.flat, strict=True)
        for size, actual in [*zip(value.shape, array.shape), *known]:
            if isinstance(size, Dim) and size.atom is not None and size.atom.kind == "symbol":
                bindings.setdefault(size, actual)
            assert size is None or dims.substitute(size, bindings) in (actual, None), (value, array.shape)


def attempt(function, *arguments):
    try:
        return function(*arguments), None
    except RULE_ERRORS as error:
        return None, error


def check_rules(definition, rng):
    operands, attributes = CASES[definition](Operands(rng))
    arrays = [np.asarray(operand) for operand in operands]
    for array in arrays:
        array.flags.writeable = False
    exact = [Value(TensorType(array.shape, array.dtype), array) for array in arrays]
    _, misfit = attempt(infer_results, definition, exact, attributes)
    if misfit and any(array.dtype.hasobject for array in arrays):
        return  # Dtypes are always known, and NumPy's matmul crashes on strings.
    results, failure = attempt(definition.compute, arrays, attributes)
    case = f"{[(array.shape, array.dtype.name) if array.ndim else array for array in arrays]} {attributes}"
    for trial in range(4):
        bindings = {}
        values = [vague(array, rng, bindings) for array in arrays] if trial else exact
        inferred, refusal = attempt(infer_results, definition, values, attributes)
        if refusal is not None:
            unranked = not all(value.ranked for value in values)
            assert misfit or failure or unranked, f"{case} is refused as {values}: {refusal}"
        elif failure is None:
            assert misfit is None, f"{case} runs, though with exact types it is refused: {misfit}"
            for array, value in zip(results if definition.multiple else [results], inferred, strict=True):
                assert_instance(array, value, bindings)


@pytest.mark.parametrize("definition", CASES, ids=lambda definition: definition.name)
@pytest.mark.parametrize("rounds", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_rules_agree_with_the_kernel(definition, rounds):
    @settings(max_examples=rounds, deadline=None, derandomize=True, phases=[Phase.generate])
    @given(st.randoms(use_true_random=True))
    def check(rng):
        for _ in range(25):
            check_rules(definition, rng)

    check()
