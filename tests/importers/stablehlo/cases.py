"""JAX functions that, between them, use each StableHLO op over its attributes."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from tests.importers.stablehlo.comparing import Case

CASES = {}


def case(name, function, *inputs, **options):
    assert name not in CASES
    CASES[name] = Case(function, inputs, **options)


def rowwise(name, function, *inputs, **options):
    case(name, function, *inputs, rows=True, **options)


def each(*functions):
    return lambda *arrays: [function(*arrays) for function in functions]


def weights(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


# Arithmetic

_EXACT = each(
    lax.abs, lax.neg, lax.sign, lax.floor, lax.ceil, lax.round, jnp.rint, lax.is_finite, lax.square,
    lambda x: jnp.signbit(lax.sign(x)) & (x == x),
)  # fmt: skip
_SMOOTH = each(
    lax.exp,
    lax.expm1,
    lax.log,
    lax.log1p,
    lax.sqrt,
    lax.rsqrt,
    lax.cbrt,
    lax.tanh,
    lax.logistic,
    lax.sin,
    lax.cos,
    lax.tan,
)
_PAIRS = each(lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min)
_COMPARISONS = each(lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)
_BITS = each(lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lambda a, b: ~a)
_SHIFTS = each(
    lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical,
    lambda a, b: (lax.clz(a), lax.population_count(a)),
)  # fmt: skip
for kind, tolerance in {"f32": 2e-5, "f64": 1e-12, "f16": 2e-3, "bf16": 2e-2}.items():
    rowwise(f"exact-{kind}", _EXACT, f"{kind}[b,36] special")
    rowwise(f"smooth-{kind}", _SMOOTH, f"{kind}[b,t]", tolerance=tolerance)
    rowwise(f"pairs-{kind}", each(_PAIRS, lax.pow, lax.atan2), *[f"{kind}[b,t]"] * 2, tolerance=tolerance)
rowwise("extremes", each(_SMOOTH, lambda x: lax.clamp(-1.0, x, 2.0)), "f32[b,36] special")
rowwise("pairs-extremes", each(_PAIRS, _COMPARISONS, lax.nextafter), *["f32[b,36] special"] * 2)
for kind in ("i32", "i8", "u8", "u32", "i64", "u64"):
    rowwise(f"pairs-{kind}", each(_PAIRS, _COMPARISONS, _BITS, _SHIFTS), *[f"{kind}[b,40] special"] * 2)
rowwise(
    "floored",
    each(jnp.floor_divide, jnp.remainder, lambda a, b: (a // 3, a % -3, abs(a), jnp.sign(a))),
    *["i32[b,t] -9:9"] * 2,
)
rowwise(
    "booleans", each(_BITS, _COMPARISONS, jnp.maximum, lambda a, b: jnp.where(a, b, a)), *["bool[b,t]"] * 2
)
rowwise(
    "complex",
    lambda a, b: (
        a * b,
        a / b,
        a == b,
        abs(a),
        jnp.exp(a),
        jnp.log(a),
        jnp.sqrt(a),
        a.conj(),
        lax.sign(a),
        a.imag,
        lax.complex(b.real, a.real),
    ),
    *["c64[b,t]"] * 2,
)
rowwise(
    "chlo-whole",
    each(
        lax.asin,
        lax.acos,
        lax.atan,
        lax.sinh,
        lax.cosh,
        lax.asinh,
        lax.atanh,
        lax.erf,
        lambda x: lax.acosh(x + 2),
    ),
    "f32[b,t] -0.9:0.9",
)
rowwise(
    "chlo-expanded", each(lax.erfc, lax.erf_inv, lax.lgamma, lax.digamma, lax.bessel_i1e), "f32[b,t] 0.1:0.9"
)
case(
    "chlo-series",
    lambda a, x: (special.zeta(a + 1, x), special.gammainc(a, x), special.polygamma(1, x)),
    *["f32[b,2] 0.5:3"] * 2,
    tolerance=1e-4,
)
rowwise(
    "activations",
    each(
        jax.nn.gelu,
        partial(jax.nn.gelu, approximate=False),
        jax.nn.softplus,
        jax.nn.softmax,
        jax.nn.log_softmax,
        jax.nn.elu,
    ),
    "f32[b,t]",
)

# Types

_TYPES = ("bool", "int8", "uint8", "int32", "uint32", "float16", "bfloat16", "float32", "complex64")
for source in ("f32[b,36] special", "f16[b,36] special", "i32[b,36] special", "u8[b,t] special", "bool[b,t]"):
    rowwise(f"convert-{source.split('[')[0]}", lambda x: [x.astype(name) for name in _TYPES], source)
rowwise(
    "convert-f64",
    lambda x: [(x * 1e10).astype(name) for name in ("int64", "uint64", "int32")],
    "f64[b,36] special",
)
rowwise(
    "convert-narrow",
    lambda x: [
        x.astype(name).astype("float32") for name in (jnp.int4, jnp.uint4, jnp.float8_e4m3fn, jnp.float8_e5m2)
    ],
    "f32[b,t] -9:9",
)
rowwise(
    "bitcast",
    lambda x: [lax.bitcast_convert_type(x, name) for name in ("int32", "uint8", "uint16")],
    "f32[b,t]",
)
rowwise("bitcast-wider", lambda x: lax.bitcast_convert_type(x, "int32"), "u8[b,t,4] 0:255")
rowwise(
    "bitcast-nibbles",
    lambda x: (
        lax.bitcast_convert_type(x, jnp.int4).astype("int8"),
        lax.bitcast_convert_type(x.astype(jnp.uint4), "uint8"),
    ),
    "u8[b,2] 0:255",
)
rowwise(
    "reduce_precision",
    lambda x, y: [lax.reduce_precision(x * y**9, *bits) for bits in ((5, 10), (8, 7), (3, 2), (8, 23))],
    "f32[b,36] special",
    "f32[b,36]",
    tolerance=1e-6,
)

# Shapes

rowwise(
    "broadcast",
    lambda x, y: (x[:, None] * y[:, :, None], jnp.broadcast_to(x[:, :1], x.shape), jnp.ones_like(x) * 2),
    "f32[b,t]",
    "f32[b,w]",
)
rowwise(
    "reshape",
    lambda x: (x.reshape(x.shape[0], -1), x.transpose(0, 2, 1), x.reshape(-1, 2).reshape(x.shape)),
    "f32[b,t,4]",
)
rowwise("reverse", lambda x: (x[:, ::-1], lax.rev(x, (1, 2)), jnp.roll(x, 2, 2)), "f32[b,t,4]")
rowwise(
    "concatenate",
    lambda x, y: (
        jnp.concatenate([x, y, x], 1),
        jnp.stack([x, x], 1),
        jnp.tile(y, (1, 2)),
        jnp.repeat(x, 2, 1),
    ),
    "f32[b,t]",
    "f32[b,w]",
)
case(
    "iota",
    lambda x: [lax.broadcasted_iota(name, x.shape, axis) for name in ("int32", "float32") for axis in (0, 1)],
    "f32[b,t]",
)
case(
    "sizes",
    lambda x: [
        jnp.asarray(n)
        for n in (x.size, x.shape[1] // 3, (x.shape[1] - 5) % 3, (x.shape[1] - 9) // 2, x.size // x.shape[0])
    ],
    "f32[b,t]",
)
rowwise("multiple-size", lambda x: x.reshape(x.shape[0], -1, 2).sum(2), "f32[b,2*t]")
rowwise("masks", lambda x: (jnp.tril(x), jax.nn.one_hot(x.argmax(2), 5), x.mean(1)), "f32[b,t,t]")
rowwise(
    "slice",
    lambda x: (
        x[:, 1:],
        x[:, :-1],
        x[:, ::2],
        x[:, -1],
        x[:, 1:3, 3:0:-2],
        lax.slice_in_dim(x, 1, None, 3, 1),
    ),
    "f32[b,t,4]",
)
for widths in [(1, 2, 0), (-1, 2, 0), (2, -1, 1), (-2, -1, 2), (0, 0, 3)]:
    rowwise(
        f"pad{widths}", lambda x, w=widths: lax.pad(x, 7.0, [(0, 0, 0), w, w[1::-1] + w[2:]]), "f32[b,t,4]"
    )
rowwise(
    "pad-symbolic",
    lambda x: (
        jnp.pad(x, ((0, 0), (0, -x.shape[1] % 4))),
        lax.pad(x, 1.0, [(0, 0, 0), (x.shape[1], 2 - x.shape[1], 0)]),
    ),
    "f32[b,t]",
)
rowwise(
    "pad-modes",
    lambda x: [jnp.pad(x, ((0, 0), (2, 1)), mode) for mode in ("edge", "reflect", "wrap")],
    "f32[b,5]",
)
for starts in ("0:2", "-20:20"):
    rowwise(
        f"dynamic_slice-{starts}",
        lambda x, i: [
            lax.dynamic_slice(x, (0, i[0], i[1]), (x.shape[0], *sizes))
            for sizes in ((1, 4), (2, 3), (x.shape[1] - 1, 1))
        ],
        "f32[b,t,4]",
        f"i32[2] {starts}",
    )
    rowwise(
        f"dynamic_update_slice-{starts}",
        lambda x, i: (
            [lax.dynamic_update_slice(x, -y, (0, i[0], i[1])) for y in (x[:, :1], x[:, :2, :3], x)]
            + [x.at[:, 1:3].set(0), x.at[:, -1].add(1)]
        ),
        "f32[b,t,4]",
        f"i32[2] {starts}",
    )

# Gather and scatter

for mode in ("clip", "fill", "wrap"):
    rowwise(
        f"embedding-{mode}", lambda i, mode=mode: jnp.take(weights(9, 4), i, 0, mode=mode), "i32[b,t] -12:12"
    )
rowwise("take", lambda x, i: (x[:, i], x[:, :, i[0]], x[:, i[0], i[1]]), "f32[b,t,4]", "i32[2,3] -5:9")
rowwise("take_along_axis", lambda x, i: jnp.take_along_axis(x, i, 1), "f32[b,t,4]", "i32[b,w,4] -9:9")
rowwise("pick-per-row", lambda x, i: x[jnp.arange(x.shape[0]), i], "f32[b,t,4]", "i32[b] -9:9")
rowwise("slice-per-row", jax.vmap(lambda x, i: lax.dynamic_slice(x, i, (2, 3))), "f32[b,t,4]", "u8[b,2]")
rowwise("put-per-row", lambda x, i: x.at[jnp.arange(x.shape[0]), i].set(5.0), "f32[b,t,4]", "i32[b] -9:9")
rowwise(
    "update-per-row",
    jax.vmap(lambda x, y, i: lax.dynamic_update_slice(x, y, (i, 0))),
    "f32[b,t,4]",
    "f32[b,2,4]",
    "i32[b] -9:9",
)
rowwise("count-per-row", jax.vmap(lambda i: jnp.zeros(6).at[i].add(1)), "i32[b,t] -9:9")
_WINDOWS = {
    "windows": ((1, 2, 3), (), (2, 0), (2, 3, 2)),
    "interleaved": ((0, 2), (1,), (1, 2), (3, 1, 2)),
    "leading": ((0,), (0, 2), (0, 1), (1, 2, 1)),
}
for name, (offsets, collapsed, index_map, sizes) in _WINDOWS.items():
    gathering = partial(
        lax.gather,
        dimension_numbers=lax.GatherDimensionNumbers(offsets, collapsed, index_map),
        slice_sizes=sizes,
        mode="clip",
    )
    case(f"gather-{name}", gathering, "f32[t,w,4]", "i32[b,2] -2:9")
    numbers = lax.ScatterDimensionNumbers(offsets, collapsed, index_map)
    case(
        f"scatter-{name}",
        lambda x, i, g=gathering, n=numbers: lax.scatter_add(x, i, g(x, i), n, mode="drop"),
        "f32[t,w,4]",
        "i32[5,2] -1:5",
    )
for mode in ("drop", "clip"):
    case(
        f"scatter-{mode}",
        lambda x, i, y, mode=mode: [
            getattr(x.at[i], name)(y, mode=mode)
            for name in ("set", "add", "subtract", "multiply", "min", "max")
        ],
        "f32[t,3]",
        "i32[w] -9:9",
        "f32[w,3]",
    )
case("scatter-booleans", lambda x, i, y: (x.at[i].max(y), x.at[i].min(y)), "bool[t]", "i32[w] 0:4", "bool[w]")
case(
    "scatter-apply",
    lambda x, i: (x.at[i].apply(jnp.sin), x.at[jnp.arange(3)].apply(jnp.cos, unique_indices=True)),
    "f32[t,2]",
    "i32[6] -2:9",
)
case(
    "segments",
    lambda x, i: (jax.ops.segment_sum(x, i, 4), jax.ops.segment_max(x, i, 4), jnp.bincount(i, length=5)),
    "f32[t,3]",
    "i32[t] -1:6",
)

# Products

for formula, shapes in {
    "btd,dhk->bthk": ("b,t,4", "4,2,3"),
    "bthk,hkd->btd": ("b,t,2,3", "2,3,4"),
    "bthk,bwhk->bhtw": ("b,t,2,3", "b,w,2,3"),
    "bhtw,bwhk->bthk": ("b,2,t,w", "b,w,2,3"),
    "bd,bd->b": ("b,4", "b,4"),
    "bt,bw->btw": ("b,t", "b,w"),
    "btd,d->bt": ("b,t,4", "4"),
    "bktw,bk->btw": ("b,3,t,w", "b,3"),
}.items():
    rowwise(f"dot-{formula}", partial(jnp.einsum, formula), *(f"f32[{shape}]" for shape in shapes))
case(
    "dot-vectors",
    lambda a, b: (a @ a, a @ b, lax.dot_general(a, b, (((), ()), ((), ()))), b.T @ b),
    "f32[t]",
    "f32[t,w]",
)
for kind, result in [
    ("i8", "int32"),
    ("i8", "int8"),
    ("bf16", "float32"),
    ("f16", "float16"),
    ("c64", "complex64"),
    ("bool", "bool"),
    ("i8", "float32"),
]:
    values = " -100:100" if kind == "i8" else ""
    rowwise(
        f"dot-{kind}-{result}",
        partial(lax.dot, preferred_element_type=result),
        f"{kind}[b,5]{values}",
        f"{kind}[5,3]{values}",
        tolerance=2e-3 if kind == "f16" else 2e-5,
    )

_CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")
for name, options in {
    "same": {"padding": "SAME"},
    "strided": {"padding": "SAME", "window_strides": (2, 3)},
    "dilated": {"padding": ((2, 1), (0, 3)), "rhs_dilation": (2, 3)},
    "cropped": {"padding": ((-1, 2), (1, -1))},
    "transposed": {"padding": ((2, 1), (0, 3)), "lhs_dilation": (2, 3)},
    "everything": {
        "padding": ((4, -1), (1, 5)),
        "lhs_dilation": (2, 1),
        "rhs_dilation": (2, 2),
        "window_strides": (3, 2),
    },
}.items():
    for groups in (1, 2, 4):
        settings = {
            "window_strides": (1, 1),
            "dimension_numbers": _CHANNELS_LAST,
            "feature_group_count": groups,
            **options,
        }
        rowwise(
            f"conv-{name}-{groups}",
            partial(lax.conv_general_dilated, rhs=weights(3, 2, 4 // groups, 8), **settings),
            "f32[b,t,w,4]",
        )
rowwise("conv-channels-first", lambda x, k: lax.conv(x, k, (2, 1), "VALID"), "f32[b,3,t,w]", "f32[2,3,2,3]")
case(
    "conv-any-layout",
    partial(
        lax.conv_general_dilated,
        window_strides=(1, 2),
        padding="SAME",
        dimension_numbers=("WCNH", "OWHI", "CHWN"),
    ),
    "f32[w,3,b,t]",
    "f32[2,3,2,3]",
)
rowwise("conv-1d", lambda x, k: lax.conv(x, k, (2,), "SAME"), "f32[b,3,t]", "f32[2,3,3]")
rowwise("conv-3d", lambda x, k: lax.conv(x, k, (1, 2, 1), "SAME"), "f32[b,2,3,t,4]", "f32[2,2,2,3,2]")
rowwise("conv-0d", lambda x, k: lax.conv(x, k, (), "VALID"), "f32[b,3]", "f32[2,3]")
case(
    "conv-batch-groups",
    partial(lax.conv_general_dilated, window_strides=(1,), padding="VALID", batch_group_count=2),
    "f32[4,3,t]",
    "f32[6,3,2]",
)
rowwise(
    "conv-bytes",
    partial(lax.conv, window_strides=(1,), padding="SAME", preferred_element_type="int32"),
    "i8[b,3,t] -99:99",
    "i8[2,3,3] -99:99",
)
rowwise(
    "conv-transpose",
    lambda x: [lax.conv_transpose(x, weights(3, 4, 2, 2), (2, 2), padding) for padding in ("SAME", "VALID")],
    "f32[b,t,w,2]",
)
case(
    "conv-gradients",
    jax.grad(lambda x, k: (lax.conv(x, k, (2,), "SAME") ** 2).sum(), (0, 1)),
    "f32[b,2,7]",
    "f32[3,2,3]",
    tolerance=1e-4,
)

# Reductions

for kind in ("f32[b,t,4] special", "i32[b,t,4]", "bf16[b,t,4]"):
    rowwise(
        f"reduce-{kind.split('[')[0]}",
        lambda x: (
            [f(x, axis) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin) for axis in (1, 2)]
            + [x.sum((1, 2)), x.prod(2)]
        ),
        kind,
        tolerance=2e-2 if "bf16" in kind else 2e-5,
    )
rowwise(
    "reduce-booleans", lambda x: (x.any(1), x.all(2), x.argmax(1), lax.reduce_xor(x, (1,))), "bool[b,t,2]"
)
rowwise(
    "reduce-bits",
    lambda x: [f(x, (1,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)],
    "u8[b,t] 0:255",
)
rowwise(
    "reduce-initial",
    lambda x: (lax.reduce(x, 1.0, lax.max, (1,)), lax.reduce(x, 5.0, lax.add, (1,))),
    "f32[b,t]",
)
rowwise(
    "reduce-region",
    lambda x: [lax.reduce(x, -np.inf, jnp.logaddexp, axes) for axes in ((1,), (2,), (1, 2))],
    "f32[b,t,5]",
)
rowwise(
    "reduce-pairs",
    lambda x, y: lax.reduce((x, y), (0.0, -9), lambda a, b: (a[0] + b[0], lax.max(a[1], b[1])), (1,)),
    "f32[b,t]",
    "i32[b,t]",
)
rowwise(
    "reduce-last-argmax",
    lambda x: lax.reduce(
        (x, lax.broadcasted_iota("int32", x.shape, 1)),
        (-9, 0),
        lambda a, b: (
            lax.max(a[0], b[0]),
            lax.select((a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1])), a[1], b[1]),
        ),
        (1,),
    ),
    "i32[b,t] 0:2",
)
case(
    "reduce-whole",
    lambda x: (x.sum(), x.argmax(), x.var(), x[:, :0].sum(1), x[:, :0].max(1, initial=-1.0)),
    "f32[b,t]",
)

rowwise(
    "reduce-in-order",
    lambda x: (lax.reduce(x, 2, lax.sub, (1,)), lax.reduce_window(x, 2, lax.sub, (1, 3), (1, 1), "VALID")),
    "i32[b,t]",
)

_POOLS = {
    "max": (-np.inf, lax.max),
    "min": (np.inf, lax.min),
    "sum": (0.0, lax.add),
    "product": (1.0, lax.mul),
    "region": (-np.inf, jnp.logaddexp),
}
_SLIDES = {
    "valid": ((1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
    "same": ((1, 3, 2, 1), (1, 2, 3, 1), "SAME"),
    "channels-first": ((1, 1, 2, 3), (1, 1, 1, 1), "SAME"),
    "dilated": ((1, 2, 2, 2), (1, 1, 2, 1), ((0, 0), (1, 2), (0, 1), (1, 0)), (1, 2, 1, 1), (1, 1, 2, 2)),
}
for name, slide in _SLIDES.items():
    rowwise(
        f"pool-{name}",
        lambda x, slide=slide: [lax.reduce_window(x, *pool, *slide) for pool in _POOLS.values()],
        "f32[b,t,w,3] -1:1",
    )
case(
    "pool-vector",
    lambda x: [
        lax.reduce_window(x, first, f, (3,), (2,), "SAME")
        for first, f in ((np.int8(127), lax.min), (np.int8(0), lax.add))
    ],
    "i8[t] special",
)
rowwise(
    "pool-global",
    lambda x: lax.reduce_window(x, 0.0, lax.add, (1, *x.shape[1:]), (1, 1, 1), "VALID"),
    "f32[b,t,w]",
)
rowwise(
    "pool-pairs",
    lambda x, y: lax.reduce_window(
        (x, y), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), (1, 3), (1, 2), "SAME"
    ),
    *["f32[b,t]"] * 2,
)
rowwise(
    "running",
    lambda x: [
        f(x, axis, reverse)
        for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
        for axis, reverse in ((1, False), (2, True))
    ],
    "f32[b,t,5]",
)
for name, slide in list(_SLIDES.items())[:3]:
    case(
        f"pool-gradient-{name}",
        jax.grad(lambda x, slide=slide: (lax.reduce_window(x, -np.inf, lax.max, *slide) ** 2).sum()),
        "f32[b,5,4,3]",
    )

# Sorting

for kind in ("f32[b,36] special", "i32[b,t] special", "bool[b,t]", "f16[b,t]"):
    rowwise(
        f"sort-{kind.split('[')[0]}",
        lambda x: (jnp.sort(x), jnp.argsort(x), jnp.argsort(x, descending=True)),
        kind,
    )
case(
    "sort-keys",
    lambda a, b, c: (lax.sort((a, b, c), 0, num_keys=2), jnp.lexsort((c, b, a))),
    "i32[t,w] 0:2",
    "i32[t,w] 0:3",
    "f32[t,w]",
)
rowwise("sort-complex", jnp.sort, "c64[b,t]")
rowwise(
    "top_k",
    lambda x, i: (lax.top_k(x, 3), lax.top_k(i, 2), lax.top_k(x, x.shape[1] - 1)),
    "f32[b,t]",
    "i32[b,t]",
)
rowwise(
    "top_k-approximate", lambda x: (lax.approx_max_k(x, 2), lax.approx_min_k(x, x.shape[1] - 1)), "f32[b,t]"
)
rowwise("median", lambda x: (jnp.median(x, 1), jax.vmap(jnp.searchsorted)(jnp.sort(x), x)), "f32[b,6]")

# Control flow


def _recurrence(x, reverse=False, unroll=1):
    def step(h, row):
        h = jnp.tanh(row + h @ weights(4, 4))
        return h, (h, h.sum(1))

    last, (states, sums) = lax.scan(
        step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1), reverse=reverse, unroll=unroll
    )
    return last, states.swapaxes(0, 1), sums.T


for reverse in (False, True):
    rowwise(f"scan-{reverse=}", partial(_recurrence, reverse=reverse), "f32[b,t,4]")
rowwise("scan-unrolled", partial(_recurrence, unroll=2), "f32[b,5,4]")
rowwise("scan-one-step", _recurrence, "f32[b,1,4]")
rowwise(
    "scan-masked",
    lambda x, mask: lax.scan(
        lambda h, each: (jnp.where(each[1], h + each[0], h), ()), jnp.zeros(x.shape[0]), (x.T, mask.T)
    )[0],
    "f32[b,t]",
    "bool[b,t]",
)
case(
    "scan-nested",
    lambda x: lax.scan(lambda c, row: (c + 1, lax.scan(lambda s, v: (s + v * c, s), 0.0, row)[1]), 1.0, x),
    "f32[t,w]",
)
rowwise("map", lambda x: lax.map(lambda row: jnp.sort(row) * row.sum(), x), "f32[b,t]")
case(
    "fill-partly",
    lambda x: [
        lax.fori_loop(0, n, lambda i, y, f=f: lax.dynamic_update_slice(y, jnp.full(1, i * 1.0), (f(i),)), x)
        for n, f in ((2, lambda i: i), (x.shape[0], lambda i: i + 1), (x.shape[0], lambda i: i // 2))
    ],
    "f32[t]",
)
case(
    "fill-reading",
    lambda x: lax.fori_loop(0, x.shape[0], lambda i, y: y.at[i].set(y[i - 1] + y[i]), x),
    "f32[t]",
)
case(
    "while",
    lambda x, n: (
        lax.while_loop(lambda s: s[1].sum() < 99, lambda s: (s[0] + 1, s[1] * 2), (0, x)),
        lax.fori_loop(0, n, lambda i, y: y + i, x),
    ),
    "f32[t] 0.1:2",
    "i32[] -1:5",
)
case(
    "while-per-row", jax.vmap(lambda x: lax.while_loop(lambda y: y < 9, lambda y: y * 2, x)), "f32[b] 0.1:12"
)
for low in (-3, 0, 1, 5):
    rowwise(
        f"case-{low}",
        lambda x, i: (
            lax.switch(i, [jnp.sin, jnp.zeros_like, lambda y: y[:, ::-1]], x),
            lax.cond(i > 0, lambda: x, lambda: -x),
        ),
        "f32[b,t]",
        f"i32[] {low}:{low + 1}",
    )
# JAX can't export one with symbolic sizes.
case(
    "composite",
    lambda x: lax.composite(lambda y, *, scale: jnp.tanh(y) * scale, "my.squash")(x, scale=2.0),
    "f32[b,t]",
    symbolic=False,
)
rowwise(
    "hints",
    lambda x: (lax.optimization_barrier(x), jax.checkpoint(jnp.sin)(x), lax.stop_gradient(x)),
    "f32[b,t]",
)
case(
    "random",
    lambda seed: (
        jax.random.uniform(jax.random.key(seed), (5,)),
        jax.random.normal(jax.random.key(seed), (2, 3)),
        jax.random.randint(jax.random.key(1), (4,), 0, 9),
    ),
    "u32[]",
    symbolic=False,
)

case(
    "random-bits",
    lambda key, x: [lax.rng_bit_generator(key, x.shape, name) for name in ("uint8", "uint32", "uint64")],
    "u64[2] 0:1e18",
    "f32[b,t]",
)
case(
    "random-rbg",
    lambda seed: jax.random.normal(jax.random.fold_in(jax.random.key(seed, impl="rbg"), 1), (5,)),
    "u32[]",
    symbolic=False,
)

# Transforms and matrices

rowwise(
    "fft",
    lambda x, z: (
        jnp.fft.rfft(x),
        jnp.fft.rfft2(x),
        jnp.fft.fft2(z),
        jnp.fft.ifft(z),
        jnp.fft.irfft(z),
        jnp.fft.irfft(z, 7),
    ),
    "f32[b,3,6]",
    "c64[b,3,4]",
)
rowwise(
    "resize",
    lambda x: [jax.image.resize(x, (x.shape[0], 7, 3), method) for method in ("nearest", "linear", "cubic")],
    "f32[b,4,5]",
)


def _positive(a):
    return a @ a.conj().mT + 4 * jnp.eye(a.shape[-2])


def _solved(a, b):
    names = ("left_side", "lower", "transpose_a", "unit_diagonal")
    settings = (dict(zip(names, flags)) for flags in itertools.product((False, True), repeat=4))
    return [
        lax.linalg.triangular_solve(_positive(a), b, conjugate_a=own["lower"] and own["transpose_a"], **own)
        for own in settings
    ]


def _rebuilt(a):
    (u, s, vh), (values, vectors) = jnp.linalg.svd(a, full_matrices=False), jnp.linalg.eigh(_positive(a.mT))
    return (
        (u * s[..., None, :]) @ vh,
        jnp.linalg.svd(a, compute_uv=False),
        abs(jnp.linalg.svd(a.mT)[0]),
        values,
        abs(vectors),
    )


for kind in ("f32", "c64", "f64", "c128"):
    rowwise(
        f"cholesky-{kind}",
        lambda a: (jnp.linalg.cholesky(_positive(a)), jnp.linalg.cholesky(-_positive(a))),
        f"{kind}[b,3,3]",
    )
    rowwise(f"triangular_solve-{kind}", _solved, *[f"{kind}[b,3,3] -1:1"] * 2)
    case(
        f"lu-{kind}",
        lambda a: (
            lax.linalg.lu(a),
            lax.linalg.lu(a[:, :2]),
            jnp.linalg.inv(_positive(a)),
            jnp.linalg.slogdet(a),
        ),
        f"{kind}[b,4,4]",
        tolerance=1e-4,
    )
    rowwise(
        f"qr-{kind}",
        lambda a: (jnp.linalg.qr(a), jnp.linalg.qr(a, "complete"), jnp.linalg.qr(a.mT)),
        f"{kind}[b,4,3]",
        tolerance=1e-4,
    )
    rowwise(f"svd-{kind}", _rebuilt, f"{kind}[b,4,3]", tolerance=1e-4)
rowwise(
    "triangular_solve-bf16",
    partial(lax.linalg.triangular_solve, unit_diagonal=True),
    *["bf16[b,3,3] -1:1"] * 2,
    tolerance=2e-2,
)
rowwise(
    "eig",
    lambda a: (jnp.sort(jnp.linalg.eigvals(a)), abs(jnp.linalg.eig(a)[1]).sum(2)),
    "f32[b,3,3]",
    tolerance=1e-4,
)
rowwise("eig-complex", lambda a: jnp.sort(abs(jnp.linalg.eigvals(a))), "c64[b,3,3]", tolerance=1e-4)
case(
    "svd-by-qr",
    lambda a: [abs(x) for x in lax.linalg.svd(a, full_matrices=False, algorithm=lax.linalg.SvdAlgorithm.QR)],
    "f32[b,4,3]",
    symbolic=False,
    tolerance=1e-4,
)
