"""Each op's gradient rule agrees with finite differences, and so does the rule's own derivative."""

from unittest import mock

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.ir import TensorType, tensor
from asyncflow.ops.arrays import reductions
from asyncflow.ops.arrays.elementwise import from_parts
from asyncflow.ops.arrays.indexing import BEFORE_START, END
from asyncflow.ops.flow import checks, devices, sequences
from asyncflow.ops.maths import linalg, special
from asyncflow.ops.registry import all_definitions
from tests.frontend.gradients.differences import check_gradient, differences, floats

FLOAT_UFUNCS = [ufunc for ufunc, definition in ops.UFUNCS.items() if definition.gradient is not None]
HOLOMORPHIC = """arccos arccosh arcsin arcsinh arctan arctanh cos cosh exp exp2 expm1 log log10 log1p log2
    negative reciprocal sin sinh sqrt square tan tanh"""
POSITIVE_ONLY = ("log", "log2", "log10", "sqrt", "power", "float_power")
VECTOR = tensor([None], np.dtype(float))
MATRIX, CUBE = floats(3, 2), floats(2, 3, 2)
WITH_ZEROS = np.array([[0.5, 0.0, 2.0, -1.5], [0.0, 1.5, 0.0, 0.7]])
PICKS = np.array([[2, 0], [-1, 2]])
SQUARE, TALL, SIGNAL = floats(3, 3) + 2 * np.eye(3), floats(3, 2), floats(2, 5)


def check_rule(case, f, *arguments, **options):
    """The first word of `case` names an op. Checks the gradient of `f`, and that it took that op's rule."""
    definition = all_definitions()[case.split()[0]]
    rule, uses = definition.gradient, set()

    def counted(*args, **attributes):
        uses.add(case)
        return rule(*args, **attributes)

    with mock.patch.dict(vars(definition), gradient=counted):
        check_gradient(f, *arguments, **options)
    assert uses


@pytest.mark.parametrize("ufunc", FLOAT_UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufunc(ufunc):
    low, high = (
        (1.2, 3) if ufunc is np.arccosh else (0.2, 2) if ufunc.__name__ in POSITIVE_ONLY else (-0.9, 0.9)
    )
    x, y = floats(2, 2, low=low, high=high), floats(2, 1, low=low, high=high)
    if ufunc is np.ldexp:
        check_rule("ldexp", lambda x: np.ldexp(x, np.int32([2, -1])), x)
    else:
        check_rule(ops.UFUNCS[ufunc].name, ops.UFUNCS[ufunc], *[x, y][: ufunc.nin])


@pytest.mark.parametrize("name", [*HOLOMORPHIC.split(), "absolute", "conjugate"])
def test_ufunc_of_complex_numbers(name):
    real, imaginary = np.array([-1.6, 0.4]), np.array([0.7, -0.3])
    check_gradient(lambda a, b: getattr(np, name)(a + b * 1j), real, imaginary, order=1)


def items(a, b):
    return sequences.sequence(a, b, a * b[:1], item=VECTOR, optional=False)


def all_of(sequence, count):
    return [sequences.sequence_get(sequence, at) for at in range(count)]


CASES = {
    "erf": (ops.erf, MATRIX),
    "erfc": (ops.erfc, MATRIX),
    "normal_quantile": (special.normal_quantile, floats(3, low=0.1, high=0.9)),
    "cast": (lambda x: x.astype(complex), MATRIX),
    "real": (lambda x: ops.real(x * (2 + 3j)), MATRIX),
    "imag": (lambda x: ops.imag(x * (2 + 3j)), MATRIX),
    "complex": (from_parts, MATRIX, floats(2)),
    "ensure": (lambda x: checks.ensure(x, x < 9, message="large"), MATRIX),
    "transfer": (lambda x: devices.transfer(x, steady=False), MATRIX),
    "variable_assign": (lambda x: af.Variable(np.zeros(2)).assign(ops.ensure_shape(x, 2)), floats(2)),
    "partition": (lambda x: np.partition(x, 2), SIGNAL),
    **{
        f"ufunc_reduce {ufunc.__name__}": (lambda x, ufunc=ufunc: ufunc.reduce(x, (0, 2)), CUBE)
        for ufunc in (np.logaddexp, np.logaddexp2, np.hypot, np.fmax, np.fmin)
    },
    "ufunc_reduceat": (lambda x: np.add.reduceat(x, [0, 3, 1, 1, 2], axis=1), SIGNAL),
    "where": (lambda a, b: np.where(a > 0, a, b), MATRIX, floats(2)),
    "ensure_shape": (lambda x: ops.ensure_shape(x, 3, -1), MATRIX),
    "reshape": (lambda x: ops.reshape(x, -1, 3), CUBE),
    "reshape_to": (lambda x, y: ops.reshape_to(x, ops.shape(y)), MATRIX, floats(2, 3)),
    "expand_dims": (lambda x: ops.expand_dims(x, axes=(0, -1)), MATRIX),
    "squeeze": (lambda x: ops.squeeze(x, axes=(-1, 0)), floats(1, 3, 1)),
    "transpose": (lambda x: ops.transpose(x, axes=(1, 2, 0)), CUBE),
    "broadcast_to": (lambda x: ops.broadcast_to(x, 2, 3, 2), floats(3, 1)),
    "sum_to": (lambda x: reductions.sum_to(x, np.array([3, 1])), CUBE),
    "slice": (lambda x: ops.slice_axis(x, 1, END, axis=-2, step=1), CUBE),
    "slice backwards": (lambda x: ops.slice_axis(x, END, BEFORE_START, axis=0, step=-2), MATRIX),
    "update_slice": (lambda x, y: ops.update_slice(x, y, 0, 3, axis=0, step=2), MATRIX, floats(2)),
    "concatenate": (lambda a, b: ops.concatenate(a, b, a, axis=-1), MATRIX, floats(3, 1)),
    **{
        f"pad {mode}": (lambda x, fill, mode=mode: ops.pad(x, fill, 1, 4, 0, 2, mode=mode), MATRIX, floats())
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    },
    "take": (lambda x: [ops.take(x, PICKS, axis=1), ops.take(x, 1, axis=-1), ops.take(x, -1, axis=0)], CUBE),
    "take_along_axis": (lambda x: ops.take_along_axis(x, PICKS, axis=0), MATRIX),
    "take_along_axis broadcast": (lambda x: ops.take_along_axis(x, PICKS, axis=-1), floats(1, 3)),
    "gather": (lambda x: ops.gather(x, np.array([1, 1]), PICKS), CUBE),
    **{
        f"scatter {how}": (
            lambda x, y, how=how: ops.scatter(x, y, PICKS, combine=how),
            MATRIX,
            floats(2, 2, 2),
        )
        for how in ("set", "add", "multiply", "minimum", "maximum")
    },
    "scatter broadcast": (lambda x, y: ops.scatter(x, y, PICKS, combine="set"), MATRIX, floats(2)),
    **{
        f"{op.name} {axes}": (lambda x, op=op, axes=axes, keep=keep: op(x, axes=axes, keepdims=keep), CUBE)
        for op in (ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min)
        for axes, keep in [(None, False), ((-1, 0), False), ((1,), True)]
    },
    "reduce_prod with zeros": (lambda x: ops.reduce_prod(x, axes=(1,), keepdims=False), WITH_ZEROS),
    "cumsum": (lambda x: ops.cumsum(x, axis=-2), CUBE),
    "cumprod with zeros": (lambda x: ops.cumprod(x, axis=1), WITH_ZEROS),
    "linear_recurrence": (lambda a, b: reductions.linear_recurrence(a, b, axis=0), MATRIX, -MATRIX[::-1]),
    "sort": (lambda x: ops.sort(x, axis=1), CUBE),
    "matmul": (ops.matmul, MATRIX, floats(2, 2)),
    "matmul of a stack": (ops.matmul, CUBE, floats(2, 1)),
    "matmul broadcast": (ops.matmul, floats(1, 2, 3), CUBE),
    "after": (lambda a, b: af.after(a, b), MATRIX, floats(2)),
    "recover": (lambda a, b: af.recover(a, b), MATRIX, -MATRIX),
    "sequence": (lambda a, b: all_of(items(a, b), 3), floats(2), floats(3)),
    "sequence_set": (
        lambda a, b: all_of(sequences.sequence_set(items(a, b), -3, b), 3),
        floats(2),
        floats(3),
    ),
    "sequence_insert": (
        lambda a, b: all_of(sequences.sequence_insert(items(a, b), -1, b), 4),
        floats(2),
        floats(3),
    ),
    "sequence_erase": (
        lambda a, b: all_of(sequences.sequence_erase(items(a, b), -2), 2),
        floats(2),
        floats(3),
    ),
    "sequence_stack": (lambda a: sequences.sequence_stack(items(a, -a), item=VECTOR), floats(2)),
    "sequence_concatenate": (
        lambda a: sequences.sequence_concatenate(items(a, -a), axis=1, new_axis=True),
        floats(3),
    ),
    "sequence_unstack": (lambda x: all_of(sequences.sequence_unstack(x), 2), MATRIX),
    "sequence_get": (lambda a, b: sequences.sequence_get(items(a, b), -1), floats(2), floats(3)),
    "sequence_add": (lambda a: all_of(sequences.sequence_add(items(a, a), items(a, -a)), 3), floats(2)),
    "zeros_like": (lambda a: a + sequences.zeros_like(a), floats(2)),
    "sequence optional": (lambda a: all_of(sequences.sequence(a, item=VECTOR, optional=True), 1), floats(2)),
}


def positive_definite(x):
    return x @ x.T + np.eye(3)


def rebuilt_from_svd(x):
    u, s, vh = np.linalg.svd(x, full_matrices=False)
    return s, (u * np.sqrt(s)) @ vh


def rebuilt_from_eigh(x):
    values, vectors = np.linalg.eigh(positive_definite(x))
    return values, (vectors * np.log(values)) @ vectors.T


STATIC_CASES = {
    "inv": (np.linalg.inv, SQUARE),
    "solve": (np.linalg.solve, SQUARE, TALL),
    "det": (np.linalg.det, SQUARE),
    "slogdet": (lambda x: np.linalg.slogdet(x)[1], SQUARE),
    "cholesky": (lambda x: np.linalg.cholesky(positive_definite(x)), SQUARE),
    "eigh": (rebuilt_from_eigh, SQUARE),
    "eigvalsh": (np.linalg.eigvalsh, SQUARE),
    "svd tall": (rebuilt_from_svd, TALL),
    "svd wide": (rebuilt_from_svd, TALL.T.copy()),
    "svdvals": (np.linalg.svdvals, TALL),
    "qr": (lambda x: tuple(np.linalg.qr(x)), TALL),
    "fft": (lambda x: [np.fft.fft(x), np.fft.ifft(x * 1j + x[0], n=4)], SIGNAL),
    "rfft": (lambda x: [np.fft.rfft(x), np.abs(np.fft.rfft(x, n=4))], SIGNAL),
    "irfft": (lambda x: [np.fft.irfft(x[0] + 1j * x[1]), np.fft.irfft(x[0] + 1j * x[1], n=5)], SIGNAL),
    "convolve": (lambda a, b: [np.convolve(a, b), np.correlate(a, b, "same")], floats(5), floats(3)),
    "ufunc_accumulate": (lambda x: np.maximum.accumulate(x, axis=1), SIGNAL),
    "dequantise": (lambda scale: ops.dequantise(np.int8([[-128], [5]]), scale, np.int8(3)), floats(3)),
    "cholesky_or_nan": (lambda x: linalg.cholesky_or_nan(positive_definite(x)), SQUARE),
}
COLLECTIVE_CASES = {
    **{
        f"all_reduce {how}": lambda x, how=how: np.sin(x * af.all_reduce(x, how)).sum()
        for how in ("sum", "mean", "prod", "min", "max")
    },
    "all_gather": lambda x: np.sin(x * np.cumsum(af.all_gather(x), 0)).sum(),
}
# The derivative of this one has no rule of its own.
FIRST_ORDER_CASES = {"log_gamma": (special.log_gamma, np.array([-1.5, 0.3, 4.0]))}
WINDOW_OPS = ("conv", "conv_transpose", "pool")


def test_every_op_with_a_gradient_has_a_case():
    checked = {
        case.split()[0]
        for case in (*CASES, *STATIC_CASES, *COLLECTIVE_CASES, *FIRST_ORDER_CASES, *WINDOW_OPS)
    }
    checked |= {ops.UFUNCS[ufunc].name for ufunc in FLOAT_UFUNCS}
    # These round, so differences can't check them. tests/passes/test_precision.py does.
    checked |= {"narrow_conv", "narrow_matmul", "round_to_bfloat16"}
    assert {name for name, op in all_definitions().items() if op.gradient is not None} == checked


@pytest.mark.parametrize("name", CASES)
def test_op(name):
    check_rule(name, *CASES[name])


@pytest.mark.parametrize("name", STATIC_CASES)
def test_larger_op(name):
    check_rule(name, *STATIC_CASES[name], symbolic=False)


@pytest.mark.parametrize("name", COLLECTIVE_CASES)
def test_replicas_differentiate_the_sum_of_their_results(name):
    def replicated(f):
        return af.replicate(f, ["stream:0", "stream:1"])

    f, x = COLLECTIVE_CASES[name], floats(2, 2)
    total = af.function(lambda x: replicated(lambda part: f(part)[None])(x).sum(), jit=False)
    gradient = af.function(replicated(af.grad(f)), jit=False)
    np.testing.assert_allclose(gradient(x), differences(total, [x])[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", FIRST_ORDER_CASES)
def test_first_derivative(name):
    check_rule(name, *FIRST_ORDER_CASES[name], order=1)


@pytest.mark.parametrize("name", ["matmul broadcast", "pad reflect", "take", "scatter set", "broadcast_to"])
def test_op_with_static_sizes(name):
    check_gradient(*CASES[name], symbolic=False, order=1)


@pytest.mark.parametrize(
    ("image", "filters", "strides", "dilations", "padding", "groups"),
    [
        ((2, 6, 2), (2, 2, 1), (3,), (1,), ((0, 0),), 1),
        ((1, 3, 4, 2), (2, 2, 1, 4), (1, 2), (2, 1), ((1, 0), (2, 1)), 2),
        ((1, 4, 4), (2, 2, 2), (1,), (2,), ((1, 3),), 2),
    ],
)
def test_convolution(image, filters, strides, dilations, padding, groups):
    steps = {"strides": strides, "dilations": dilations, "groups": groups}
    specs = [af.Spec([*[None] * (len(image) - 1), image[-1]], float), af.Spec(filters, float)]
    arguments = floats(*image), floats(*filters)
    check_rule("conv", lambda x, w: ops.conv(x, w, padding=padding, **steps), *arguments, specs=specs)
    check_rule(
        "conv_transpose", lambda x, w: ops.conv_transpose(x, w, **steps), *arguments, specs=specs, order=1
    )


@pytest.mark.parametrize("reduce", ["max", "sum"])
def test_pooling(reduce):
    geometry = {"window": (2, 2), "strides": (1, 2), "dilations": (2, 1), "padding": ((1, 0), (0, 0))}
    check_rule("pool", lambda x: ops.pool(x, reduce=reduce, **geometry), floats(1, 3, 5, 2))


def test_scatter_multiplies_past_a_zero():
    updates = np.array([[[0.0, 2.0], [1.0, 0.0]], [[3.0, 0.0], [0.5, 0.0]]])
    check_gradient(lambda x, y: ops.scatter(x, y, PICKS, combine="multiply"), MATRIX, updates, order=1)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda x: np.maximum(x, x).sum(), [1.0, 2.0], [1.0, 1.0]),
        (lambda x: x.max(), [2.0, 1.0, 2.0], [0.5, 0.0, 0.5]),
        (lambda x: (x**2 + x**0).sum(), [0.0, -3.0], [0.0, -6.0]),
        (lambda x: (0.0**x).sum(), [2.0], [0.0]),
        (lambda x: np.abs(x).sum(), [0.0, -1.0], [0.0, -1.0]),
        (lambda x: np.fmax(x, np.nan).sum(), [1.0], [1.0]),
        (lambda x: np.fmax(x, 1.0).sum(), [np.nan], [0.0]),
        (lambda x: np.prod(x) + ops.cumprod(x, axis=0).sum(), [], []),
    ],
)
def test_corners(f, x, expected):
    np.testing.assert_array_equal(af.grad(f)(np.array(x)), expected)


def test_the_gradient_has_the_dtype_of_its_argument():
    gradient = af.grad(lambda x: (x.astype(np.float64) ** 2).sum())(np.float16([1, 2]))
    assert TensorType(gradient.shape, gradient.dtype) == TensorType((2,), np.dtype(np.float16))
    assert gradient.tolist() == [2, 4]
