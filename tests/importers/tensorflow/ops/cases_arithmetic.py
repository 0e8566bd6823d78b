"""Elementwise ops, activations, reductions and matrices."""

from functools import partial
from itertools import product

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tests.importers.tensorflow.ops.building import (
    ELEMENTS,
    FLOATS,
    INTEGERS,
    apply,
    f32,
    f64,
    flags,
    graph,
    i32,
    i64,
    op,
    raw,
    texts,
)

EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 1e-6, 30, -30, 100, -100, np.inf, -np.inf, np.nan]


def unary(n):
    for name in [
        "Abs",
        "Acos",
        "Acosh",
        "Asin",
        "Asinh",
        "Atan",
        "Atanh",
        "Ceil",
        "Cos",
        "Cosh",
        "Exp",
        "Expm1",
        "Floor",
        "Inv",
        "IsFinite",
        "IsInf",
        "IsNan",
        "Log",
        "Log1p",
        "Neg",
        "Reciprocal",
        "Rint",
        "Round",
        "Rsqrt",
        "Sign",
        "Sin",
        "Sinh",
        "Sqrt",
        "Square",
        "Tan",
        "Tanh",
        "Erf",
        "Erfc",
        "Lgamma",
        "Sigmoid",
        "Softplus",
        "Softsign",
        "Relu",
        "Relu6",
        "Elu",
        "Selu",
        "LeakyRelu",
        "ZerosLike",
        "OnesLike",
    ]:
        yield op(name, f32(EDGES))
        for dtype in FLOATS[1:]:
            if dtype == "float64" or name not in ("Rint", "Lgamma"):
                yield op(name, n.between(0.1, 0.9, 2, 3, dtype=dtype))
    for dtype in FLOATS[:2]:
        yield op("Digamma", np.array([0.1, 1, 2.5, 40, -0.5, -2.3, 0, -1], dtype))
        yield op("Ndtri", np.array([0, 1e-9, 0.1, 0.5, 0.97, 1], dtype))
        yield op("Erfinv", np.array([-1, -0.9, 0, 1e-3, 0.5, 1], dtype))
    for name, dtype in product(
        ["Abs", "Neg", "Sign", "Square", "Round", "Relu", "Relu6", "Invert"], INTEGERS[:2]
    ):
        yield op(name, n(2, 3, dtype=dtype))
    for dtype in INTEGERS:
        yield op("PopulationCount", n(5, dtype=dtype))
    yield op("LogicalNot", n(2, 3, dtype="bool"))
    yield op("LeakyRelu", n(2, 3), alpha=1.5)


def complex_numbers(n):
    for name in [
        "Conj",
        "Real",
        "Imag",
        "Angle",
        "ComplexAbs",
        "Exp",
        "Log",
        "Sqrt",
        "Rsqrt",
        "Neg",
        "Sign",
        "Square",
        "Tanh",
        "Sigmoid",
        "Reciprocal",
    ]:
        yield op(name, n(2, 3, dtype="complex64"))
    for name in ("Real", "Imag", "Angle", "ComplexAbs"):
        yield op(name, n(3, dtype="complex128"), Tout=tf.float64)
    for name in ["AddV2", "Mul", "RealDiv", "SquaredDifference", "DivNoNan", "Pow", "Equal"]:
        yield op(name, n(2, 3, dtype="complex64"), n(3, dtype="complex64"))
    yield op("Complex", n(2, 3), n(3))
    yield op("Complex", f64([1, np.inf]), f64([np.inf, 2]), Tout=tf.complex128)


def binary(n):
    edges = f32([0, 0.1, 1, -1, 2.5, -7, np.inf, np.nan])
    both = [
        "Add",
        "AddV2",
        "Sub",
        "Mul",
        "Div",
        "FloorDiv",
        "FloorMod",
        "TruncateDiv",
        "Maximum",
        "Minimum",
        "SquaredDifference",
        "Less",
        "LessEqual",
        "Greater",
        "GreaterEqual",
        "Equal",
        "NotEqual",
    ]
    for name in [
        *both,
        *[
            "RealDiv",
            "Pow",
            "Atan2",
            "Mod",
            "TruncateMod",
            "NextAfter",
            "DivNoNan",
            "MulNoNan",
            "Xdivy",
            "Xlogy",
            "Xlog1py",
        ],
    ]:
        yield op(name, np.repeat(edges, 8).reshape(8, 8), edges[None])
        yield op(name, n(2, 1, dtype="float64"), n(3, dtype="float64"))
    for name, dtype in product(["AddV2", "Mul", "RealDiv", "Maximum", "Pow", "Less", "FloorMod"], FLOATS[2:]):
        yield op(name, n.between(0.5, 2, 2, 3, dtype=dtype), n.between(0.5, 2, 3, dtype=dtype))
    for name, dtype in product(
        [*both, "Mod", "TruncateMod", "BitwiseAnd", "BitwiseOr", "BitwiseXor"], INTEGERS[:2]
    ):
        yield op(name, n(4, 3, dtype=dtype), np.array([3, -2, 1], dtype))
    for name, dtype in product(["AddV2", "Sub", "Mul", "Maximum", "FloorDiv", "Less"], INTEGERS[2:]):
        yield op(name, np.array([100, 7, 127], dtype), np.array([100, 9, 2], dtype))
    for name in ("Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv"):
        yield op(name, i32([1, 2]), i32([1, 0])).failing()
    for name, dtype in product(["LeftShift", "RightShift"], INTEGERS[:4]):
        yield op(name, n(2, 4, dtype=dtype), np.array([0, 1, 7, 100], dtype))
    yield op("Pow", i32([2, -3, 0]), i32([10, 3, 0]))
    yield op("Pow", i32([2]), i32([-1])).failing()
    yield op("AddV2", n(2, 3), n(2)).failing()
    for name in ("LogicalAnd", "LogicalOr", "Equal"):
        yield op(name, flags([[True], [False]]), flags([True, False]))
    for name in ("Add", "Equal", "NotEqual"):
        yield op(name, texts([["a", ""], [b"\xff\0", "b"]]), texts(["a", b"b"]))
    for name in ("Equal", "NotEqual"):
        yield op(name, n(2), n(2), incompatible_shape_error=False)
        yield op(name, [1, 2], [1, 2, 3], incompatible_shape_error=False)
    yield op("ApproximateEqual", f32([1, 2]), f32([1.000001, 2.1]))
    yield op("ApproximateEqual", f32([1, 2]), f32([1.5, 2.1]), tolerance=0.2)
    for dtype in ("float32", "int32"):
        yield op("AddN", tuple(n(2, 3, dtype=dtype) for _ in range(3)))
        yield op("ClipByValue", n(2, 3, dtype=dtype), np.array(0, dtype), np.array(1, dtype))
    yield op("AccumulateNV2", ([1.0, 2.0], [3.0, 5.0]), shape=[2])
    yield op("ClipByValue", f32([np.nan, 5, -5]), f32([0, 1, 2]), f32([1, 2, 3]))


def selection(n):
    for dtype in ELEMENTS:
        yield op("SelectV2", n(2, 1, dtype="bool"), n(3, dtype=dtype), n(dtype=dtype))
        yield op("Select", n(2, 3, dtype="bool"), n(2, 3, dtype=dtype), n(2, 3, dtype=dtype))
    for condition in (flags(True), flags([True, False, True])):
        yield op("Select", condition, n(3, 3), n(3, 3))


def casts(n):
    for source, target in product([*FLOATS, "int32", "uint8", "bool", "complex64"], repeat=2):
        if source != target:
            yield op("Cast", np.array([0, 0.4, 1, 2.75, 100]).astype(source), DstT=target)
    yield op("Cast", f32([-2.7, -0.5, 1e9]), DstT="int64")
    yield op("Cast", i64([-1, 300, 2**40 + 5]), DstT="uint8")
    yield op("Cast", f32([np.nan, np.inf]), DstT="bool")
    yield op("Cast", f32([1.999, -1.999, 3]), DstT=tf.bfloat16, Truncate=True)
    yield op("Cast", f32([1.9999, -1.9999, np.nan]), DstT=tf.float16, Truncate=True)
    for target in ("int32", "uint8", "float16", "int64"):
        yield op("Bitcast", n.between(1, 1.01, 3, 2), type=target)


def normalisation(n):
    for name in ("Softmax", "LogSoftmax"):
        yield from (op(name, n(2, 3, 5, dtype=dtype)) for dtype in FLOATS)
        yield op(name, f32([[1000, 0, -np.inf], [-1e9, -1e9, -1e9]]))
    for shape, data_format in product([(2, 3), (2, 3, 3), (2, 3, 4, 3)], ["NHWC", "NCHW"]):
        yield op("BiasAdd", n(*shape), n(3), data_format=data_format)
    for scaled in (False, True):
        settings = {"variance_epsilon": 0.01, "scale_after_normalization": scaled}
        yield op(
            "BatchNormWithGlobalNormalization",
            n(2, 2, 2, 3),
            n(3),
            n.between(1, 2, 3),
            n(3),
            n(3),
            **settings,
        ).of_version(8)
    yield op("BiasAddV1", n(2, 3, dtype="int32"), n(3, dtype="int32"))

    def batch_norm(name, x, **attributes):
        def build(*fed):
            return apply(name, *fed, **attributes)[: 3 if attributes.get("is_training", True) else 1]

        return graph(name, build, x, n(3), n(3), n(3), n.between(0.5, 2, 3)).never_empty()

    for name, training in product(["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"], [True, False]):
        yield batch_norm(name, n(2, 4, 2, 3), is_training=training)
        yield batch_norm(name, n(2, 3, 2, 4), is_training=training, data_format="NCHW", epsilon=0.1)
    yield batch_norm("FusedBatchNormV3", n(2, 2, 2, 3), exponential_avg_factor=0.25)
    yield batch_norm("FusedBatchNormV3", n(2, 2, 2, 3, dtype="float16"), is_training=False)
    yield batch_norm("FusedBatchNormV3", n(2, 2, 2, 2, 3), is_training=False, data_format="NDHWC")


def reductions(n):
    for name in ("Sum", "Prod", "Max", "Min", "Mean", "EuclideanNorm"):
        for axes, keep in [(0, False), ([-1, 0], True), ([], False), ([0, 1, 2], False)]:
            yield op(name, n(2, 3, 4), axes, keep_dims=keep)
        for dtype in ("float64", "float16", "int32", "int64"):
            yield op(name, n(3, 4, dtype=dtype), 0)
        yield op(name, f32([[1, np.nan], [np.inf, 2]]), 1)
        yield op(name, n(2, 0), 1)
        yield graph(name, lambda x, name=name: apply(name, x, tf.range(raw.Rank(input=x))), n(2, 3))
    for name, axes, keep in product(["Sum", "Mean", "Max"], [[], [2, 0], [-2]], [False, True]):
        yield op(name, n(5, 3, 4), i32(axes), keep_dims=keep)
    yield graph("Sum", lambda x: apply("Sum", x, tf.range(raw.Rank(input=x)), keep_dims=True), n(2, 3))
    yield op("Sum", np.uint8([200, 100]), 0)
    yield op("Mean", np.uint8([200, 100]), 0)
    yield op("Sum", n(2, 3, dtype="complex64"), 1)
    for name, axes in product(["All", "Any"], [0, [1], [0, 1]]):
        yield op(name, n(3, 2, dtype="bool"), axes)
    for name in ("ArgMax", "ArgMin"):
        yield op(name, n(2, 3, 4), 1)
        yield op(name, i32([[1, 3, 3, 1], [2, 2, 2, 2]]), -1, output_type=tf.int32)
        yield op(name, f32([[1, np.nan, 3, 0]]), 1)
        yield op(name, flags([[False, True, True]]), 1)
        yield op(name, n(2, 0), 1).failing()
    for name in ("Cumsum", "Cumprod", "CumulativeLogsumexp"):
        for exclusive, reverse in product([False, True], repeat=2):
            yield op(name, n(3, 4), -int(reverse), exclusive=exclusive, reverse=reverse)
        yield op(name, n(2, 5, dtype="float64" if "Log" in name else "int32"), 1)


def ranking(n):
    yield op("TopKV2", n(2, 3, 6), 3)
    yield op("TopKV2", i32([[1, 3, 3, 1, -(2**31)]]), i32(5), index_type=tf.int64)
    yield op("TopKV2", np.uint8([0, 3, 200, 3]), i32(0))
    yield op("TopKV2", n(2, 3), i32(4)).failing()
    for is_max in (True, False):
        approximate = tf.function(
            lambda x, top=is_max: raw.ApproxTopK(input=x, k=2, is_max_k=top), jit_compile=True
        )
        yield graph("ApproxTopK", approximate, n(2, 6)).never_empty()
        yield op("NthElement", n(2, 5), i32(1), reverse=is_max)
    scores = f32([[1, 2, 2, 0], [3, np.nan, 0, 0], [1, 2, 3, 4], [0, 0, 0, 0]])
    yield op("InTopKV2", scores, i32([2, 0, 1, 7]), i32(2))
    yield op("InTopK", n(5, 4), n.below(4, 5, dtype="int64"), k=2)
    yield op("L2Loss", n(2, 3))
    yield op("SoftmaxCrossEntropyWithLogits", n(2, 3), n.between(0, 1, 2, 3))
    yield op("SparseSoftmaxCrossEntropyWithLogits", n(2, 3), i64([2, 0]))
    yield op("SparseSoftmaxCrossEntropyWithLogits", n(2, 3), i32([3, 0])).failing()
    for attributes in ({}, {"merge_repeated": True}, {"blank_index": 0}):
        yield op("CTCGreedyDecoder", n(8, 3, 3), i32([8, 0, 5]), **attributes)
    for width, paths, merge in [(1, 1, True), (4, 2, False), (30, 3, True)]:
        yield op(
            "CTCBeamSearchDecoder",
            2 * n(12, 3, 4),
            i32([12, 2, 7]),
            beam_width=width,
            top_paths=paths,
            merge_repeated=merge,
        ).never_empty()


def products(n):
    for first, second in product([False, True], repeat=2):
        yield op("MatMul", n(3, 3), n(3, 3), transpose_a=first, transpose_b=second)
        yield op(
            "BatchMatMulV2",
            n(2, 3, 3, dtype="complex64"),
            n(3, 3, dtype="complex64"),
            adj_x=first,
            adj_y=second,
        )
    for dtype in (*FLOATS, "int32", "int64"):
        yield op("MatMul", n(2, 3, dtype=dtype), n(3, 4, dtype=dtype))
    yield op("MatMul", n(2, 0), n(0, 4))
    yield op("MatMul", n(2, 3), n(4, 2)).failing()
    yield op("SparseMatMul", n(2, 3), n(4, 3), transpose_b=True)
    yield op("BatchMatMul", n(2, 3, 4), n(2, 4, 5))
    yield op("BatchMatMulV2", n(2, 1, 3, 4), n(5, 4, 2))
    yield op("BatchMatMulV3", np.int8([[[100, 100]]]), np.int8([[100], [50]]), Tout=tf.int32)
    for equation, *shapes in [
        ("abc,cde->abde", (2, 3, 4), (4, 2, 3)),
        ("aecd,abcd->acbe", (2, 3, 2, 4), (2, 5, 2, 4)),
        ("...ij,...jk->...ik", (2, 1, 3, 4), (5, 4, 2)),
        ("ii->i", (3, 3)),
        ("ij->", (2, 3)),
        ("i,j->ji", (2,), (3,)),
    ]:
        yield op("Einsum", tuple(n(*shape) for shape in shapes), equation=equation)
    yield op("Einsum", (n(2, 3, dtype="int32"), n(3, dtype="int32")), equation="ij,j->i")
    compiled = tf.function(lambda a, b: xla.einsum(a, b, "ab,bc->ca"), jit_compile=True)
    yield graph("XlaEinsum", compiled, n(2, 3), n(3, 4)).never_empty()
    yield op("Cross", n(2, 3), n(2, 3))


def diagonals(n):
    for below, above in [(0, 0), (-1, 0), (1, -1), (1, 2)]:
        yield op("MatrixBandPart", n(2, 3, 4), i64(below), i64(above))
    yield op("MatrixBandPart", n(3, 3, dtype="bool"), -1, 0)
    yield op("MatrixDiag", n(2, 3))
    yield op("MatrixDiagPart", n(2, 3, 4))
    yield op("MatrixSetDiag", n(2, 3, 4), n(2, 3))
    yield op("Diag", n(2, 3))
    yield op("DiagPart", n(2, 3, 2, 3))
    forms = [("V2", {}), ("V3", {}), ("V3", {"align": "LEFT_RIGHT"}), ("V3", {"align": "RIGHT_RIGHT"})]
    for (version, align), (k, band) in product(forms, [(1, (3,)), ([-1, 2], (4, 3)), ([-2, -1], (2, 2))]):
        yield op(f"MatrixDiagPart{version}", n(2, 3, 4), k, 9.0, **align)
        yield op(f"MatrixSetDiag{version}", n(2, 3, 4), n(2, *band), k, **align)
        yield op(f"MatrixDiag{version}", n(2, *band), k, -1, -1, 9.0, **align)
    yield op("MatrixDiagV3", n(2, 3), 0, 3, 5, 0.0)
    yield op("MatrixDiagV3", n(2, 3), -1, -1, 3, 0.0)


def solvers(n):
    for dtype in ("float32", "float64", "complex64"):
        square, right = n(2, 3, 3, dtype=dtype) + 4 * np.eye(3, dtype=dtype), n(2, 3, 4, dtype=dtype)
        positive = square @ square.conj().mT
        yield op("Cholesky", positive)
        yield op("MatrixDeterminant", square)
        yield op("LogMatrixDeterminant", -square)
        for adjoint in (False, True):
            yield op("MatrixInverse", square, adjoint=adjoint)
            yield op("MatrixSolve", square, right, adjoint=adjoint)
            yield op("MatrixTriangularSolve", square, right, lower=dtype != "float64", adjoint=adjoint)
        yield graph("SelfAdjointEigV2", lambda x: _unsigned(raw.SelfAdjointEigV2(input=x)), positive).within(
            1e-3
        )
    yield op("MatrixInverse", np.zeros((2, 2), "float32")).failing()
    yield op("Cholesky", f32([[1, 2], [2, 1]]))
    for rows, fast in product([5, 2], [True, False]):
        yield op("MatrixSolveLs", n(2, rows, 3), n(2, rows, 2), f64(0.1), fast=fast).within(1e-3)
    for shape, full in [((2, 4, 3), False), ((2, 3, 4), False), ((2, 4, 3), True)]:
        yield graph("Qr", lambda x, full=full: _unsigned(raw.Qr(input=x, full_matrices=full)), n(*shape))
        yield graph("Svd", lambda x, full=full: _unsigned(raw.Svd(input=x, full_matrices=full)), n(*shape))
    yield graph("Svd", lambda x: raw.Svd(input=x, compute_uv=False).s, n(4, 3))


def _unsigned(factors):
    """A factorisation leaves the signs of its vectors open."""
    return [tf.abs(factor) for factor in factors]


def fourier(n):
    for count, suffix in enumerate(["", "2D", "3D"], 1):
        for name in ("FFT", "IFFT"):
            yield op(name + suffix, n(2, 3, 4, 5, dtype="complex64"))
        for lengths in ([3, 4, 6], [2, 3, 5]):
            yield op(f"RFFT{suffix}", n(2, 3, 4, 6), lengths[-count:])
            yield op(f"IRFFT{suffix}", n(2, 3, 4, 4, dtype="complex64"), lengths[-count:])
    yield op("RFFT", n(2, 8, dtype="float64"), [8], Tcomplex=tf.complex128).within(1e-6)
    yield op("IRFFT", n(2, 5, dtype="complex128"), [8], Treal=tf.float64).within(1e-6)


def tails(n):
    for dtype in FLOATS[:2]:
        a, x = np.array([[0.1], [1], [2.5], [40], [-1]], dtype), np.array([0, 0.01, 0.5, 1, 3, 45, -1], dtype)
        yield op("Igamma", a, x)
        yield op("Igammac", a, x)
        yield op("Betainc", n.between(0.1, 9, 7, dtype=dtype), np.array([1, 2, 0.3, 4, 1, 1, 1], dtype), x)
        yield op("Betainc", *(n.between(0, high, 9, dtype=dtype) for high in (30, 5, 1)))


def gradients(n):
    for name in [
        "Relu",
        "Relu6",
        "LeakyRelu",
        "Elu",
        "Selu",
        "Softplus",
        "Softsign",
        "Sigmoid",
        "Tanh",
        "Sqrt",
        "Rsqrt",
        "Reciprocal",
        "Inv",
    ]:
        yield op(f"{name}Grad", 4 * n(3, 4), 4 * n(3, 4))
        yield op(f"{name}Grad", n(3, dtype="float16"), n(3, dtype="float16"))
    for name in ("Sigmoid", "Tanh", "Sqrt", "Rsqrt", "Reciprocal"):
        yield op(f"{name}Grad", n(3, dtype="complex64"), n(3, dtype="complex64"))
    for first, second in [
        ([2, 1, 3], [4, 1]),
        ([1, 3], [1, 3]),
        ([], [2]),
        ([1, 3], [3]),
        ([1, 1, 2], [1, 3, 2]),
    ]:
        yield op("BroadcastGradientArgs", i32(first), i32(second)).never_empty()
    for data_format in ("NHWC", "NCHW"):
        yield op("BiasAddGrad", n(2, 3, 4, 5), data_format=data_format)

    def of_sum(forward, *inputs):
        """The sine keeps a normalised result's gradient from vanishing."""
        return graph("of_sum", lambda *fed: tf.gradients(tf.sin(forward(*fed)), fed), *inputs)

    yield of_sum(lambda a, b: a * b + b, n(2, 1, 3), n(4, 3))
    yield of_sum(lambda x: x[1:, None, ::-2, 0], n(3, 4, 2))
    for pool, padding in product([tf.nn.max_pool2d, tf.nn.avg_pool2d], ["SAME", "VALID"]):
        yield of_sum(partial(pool, ksize=(3, 2), strides=2, padding=padding), n(2, 6, 5, 3)).never_empty()
    for version, training in product(["", "V2", "V3"], [True, False]):
        statistics = ([], []) if training else ([0.1, 0.2, -1], [1.0, 2.0, 0.5])

        def normalised(*fed, name=f"FusedBatchNorm{version}", statistics=statistics, training=training):
            return apply(name, *fed, *statistics, is_training=training).y

        yield of_sum(normalised, n(2, 4, 2, 3), n(3), n(3)).never_empty()
