"""Shapes, slices, gathers, scatters and segments."""

from itertools import product

import numpy as np
import tensorflow as tf

from tests.importers.tensorflow.ops.building import (
    ELEMENTS,
    FLOATS,
    apply,
    f32,
    f64,
    graph,
    i32,
    i64,
    op,
    raw,
)


def shapes(n):
    for name, shape in product(["Shape", "Size", "Rank", "ZerosLike"], [(), (2, 0, 3), (2, 3)]):
        yield op(name, n(*shape))
    yield op("Shape", n(2, dtype="string"), out_type=tf.int64)
    yield op("ShapeN", (n(2, 3), n(4)), out_type=tf.int64)
    yield op("EnsureShape", n(2, 3), shape=[None, 3])
    yield op("EnsureShape", n(2, 3), shape=[None, 4]).failing()
    yield op("BroadcastArgs", i32([2, 1, 3]), i32([4, 1])).never_empty()
    yield op("BroadcastArgs", i32([2]), i32([3])).failing()
    yield op("ConcatOffset", 1, (i32([2, 3]), i32([2, 5]), i32([2, 1]))).never_empty()
    yield op("DataFormatDimMap", i32([0, 1, 2, 3, -1]))
    yield op("DataFormatVecPermute", i32([5, 6, 7, 8]))
    yield op("DataFormatVecPermute", i32([5, 6]), src_format="NCHW", dst_format="NHWC")


def making(n):
    for dtype in (*ELEMENTS, *FLOATS[1:], "uint8", "uint64", "int16"):
        full, single = n(2, 3, dtype=dtype), n(dtype=dtype)
        yield graph(
            "Const", lambda a=full, b=single: [tf.constant(a), tf.constant(b), tf.constant(b, shape=[2, 2])]
        )
    for dtype in ELEMENTS:
        yield op("Fill", i32([2, 3, 1]), n(dtype=dtype))
        yield op("ZerosLike", n(2, 3, dtype=dtype))
        yield op("OneHot", i64([[0, 2], [-1, 3]]), i32(3), n(dtype=dtype), n(dtype=dtype))
    yield op("Fill", i32([2, -1]), 1.0).failing()
    yield op("Empty", i32([2, 3]), dtype=tf.float32, init=True)
    for axis in (0, 1):
        yield op("OneHot", np.uint8([[0, 2, 1]]), 4, 1.0, 0.0, axis=axis)
    yield op("OneHot", i32(1), 3, 1, 0)
    for make, bounds in product([i32, i64, f32, f64], [(0, 5, 1), (7, -3, -3), (2, 2, 1)]):
        yield op("Range", *map(make, bounds))
    yield op("Range", f32(0), f32(1), f32(0.1))
    yield op("Range", i32(3), i32(0), i32(1)).failing()
    yield op("Range", i32(0), i32(3), i32(0)).failing()
    for count in (1, 5):
        yield op("LinSpace", f32(1), f32(-2), i32(count))


def rearranging(n):
    for dtype in ELEMENTS:
        x = n(2, 3, 4, dtype=dtype)
        yield op("Reshape", x, [-1, 4])
        yield op("Transpose", x, [2, 0, 1])
        yield op("ConcatV2", (x, x[:, :1], x[:, :0]), -2)
        yield op("Pack", (x, x), axis=-1)
        yield op("Tile", x, [2, 1, 3])
        yield op("Pad", x, [[0, 1], [2, 0], [0, 0]])
        yield op("ReverseV2", x, [0, -1])
        yield op("BroadcastTo", x[:, :1], i32([5, 2, 3, 4]))
    x = n(2, 3, 4)
    yield op("Reshape", x, i64([4, -1, 3]))
    yield op("Reshape", n(1, 1), [])
    yield op("Reshape", x, i32([5, -1])).failing()
    yield graph("Reshape", lambda x: tf.reshape(x, [tf.shape(x)[0], -1]), x).needing_ranks()
    yield op("Transpose", x, [1, 0, 2])
    yield op("ConjugateTranspose", n(2, 3, dtype="complex64"), [1, 0])
    for axis in (0, -1, 2):
        yield op("ExpandDims", x, axis)
        yield op("Unpack", x, num=x.shape[axis], axis=axis)
        yield op("Split", axis, x, num_split=2)
    for axes in ([], [1], [-1, 1]):
        yield op("Squeeze", n(2, 1, 3, 1), axis=axes)
    yield op("Squeeze", x, axis=[1]).failing()
    yield op("Unpack", x, num=3).failing()
    yield op("Split", 1, x, num_split=2).failing()
    yield op("SplitV", x, [1, -1, 0], 2, num_split=3)
    yield op("SplitV", x, i64([2, -1, 1]), -1, num_split=3)
    yield op("SplitV", x, i64([2, 3]), -1, num_split=2).failing()
    yield graph(
        "ParallelConcat",
        lambda x: raw.ParallelConcat(values=[tf.ensure_shape(x, [1, 3])] * 2, shape=[2, 3]),
        n(1, 3),
    )
    yield op("Concat", 0, (x, x))
    yield op("ConcatV2", (x, n(2, 2, 2)), 0).failing()
    yield op("Tile", x, i32([0, 2, 1]))
    yield op("PadV2", x, i32([[1, 0], [0, 2], [1, 1]]), f32(7))
    yield op("Pad", x, i32([[-1, 0], [0, 0], [0, 0]])).failing()
    for mode in ("REFLECT", "SYMMETRIC"):
        yield op("MirrorPad", x, [[0, 0], [2, 1], [0, 3]], mode=mode)
        yield op("MirrorPad", x, i32([[0, 0], [4, 0], [0, 0]]), mode=mode).failing()
    yield op("Reverse", x, [True, False, True])
    yield op("ReverseSequence", x, i32([3, 0]), seq_dim=1)
    yield op("ReverseSequence", x, i64([2, 1, 0]), seq_dim=0, batch_dim=1)
    yield op("ReverseSequence", x, i32([4, 0]), seq_dim=1).failing()
    yield op("Roll", x, i32([1, -5, 2]), [1, -1, 1])
    yield op("Roll", x, 3, 0)


def slices(n):
    x = n(4, 3, 5)
    yield op("Slice", x, [0, 1, 2], [-1, 2, -1])
    yield op("Slice", n(4, 3, dtype="string"), i64([1, 3]), i64([-1, 0]))
    yield op("Slice", x, i32([0, 2, 0]), i32([1, 2, 1])).failing()
    at = np.s_
    keys = [
        at[1:],
        at[:, -1],
        at[..., ::2],
        at[::-1, None, 1],
        at[-9:9, 2:0:-1],
        at[None, ..., None, -2],
        at[3:1],
    ]
    for key in [*keys, at[:, 1, 2:-1], at[..., -2::-2]]:
        yield graph("StridedSlice", lambda x, key=key: x[key], x)
    for step in (2, -2):
        yield graph(
            "StridedSlice",
            lambda x, a, b, s: [x[:, :, a:b:s], x[:, a], x[::s]],
            x,
            i32(-2),
            i32(-9 * step),
            i32(step),
        )
    yield graph("StridedSlice", lambda x, at: x[at], x, i32(4)).failing()
    yield op("StridedSlice", x, [0], [1], i32([0])).failing()
    yield op("TensorStridedSliceUpdate", x, [0, 1], [4, 2], [2, 1], n(2, 5), shrink_axis_mask=2).never_empty()
    yield op("TensorStridedSliceUpdate", x, i32([3]), i32([0]), [-2], n(5))


def gathers(n):
    x = n(2, 3, 4)
    for dtype in ELEMENTS:
        yield op("GatherV2", n(4, 3, dtype=dtype), n.below(4, 2, 2, dtype="int64"), 0)
        yield op("GatherNd", n(4, 3, dtype=dtype), n.below(3, 5, 2))
        yield op("Where", n(3, 4, dtype=dtype if dtype != "string" else "uint8"))
    yield op("Gather", x, i32([1, 0, 1]))
    yield op("GatherV2", x, i32(2), -1)
    yield op("GatherV2", x, i32([]), 1)
    for indices, axis, batch in [
        ((2, 5), 1, 1),
        ((2,), 2, 1),
        ((2, 3, 2), 2, 2),
        ((2, 5, 2), -1, 1),
        ((2, 5), 1, -1),
    ]:
        yield op("GatherV2", x, n.below(3, *indices), axis, batch_dims=batch)
    for depth in (0, 1, 3):
        yield op("GatherNd", x, n.below(2, 4, 5, depth))
    for bad in (-1, 3):
        yield op("GatherV2", x, i32([bad]), 1).failing()
        yield op("GatherNd", x, i32([[0, bad]])).failing()
        yield op("GatherNd", x, i32([[0, bad], [1, 1], [0, 0]]), bad_indices_policy="IGNORE")
    yield op("DynamicPartition", x, n.below(3, 2, 3), num_partitions=4)
    yield op("DynamicPartition", x, i32([0, 2]), num_partitions=2).failing()
    yield op("DynamicStitch", (i32([0, 3]), i32([[1], [2], [0]])), (n(2, 4), n(3, 1, 4)))
    yield op("ParallelDynamicStitch", ([1], [2, 0]), (n(1, dtype="string"), n(2, dtype="string")))
    yield op("InvertPermutation", i32([2, 0, 3, 1]))
    yield op("InvertPermutation", i32([0, 0])).failing()
    yield op("UnravelIndex", i32([0, 7, 23]), i32([2, 3, 4])).never_empty()
    yield op("UnravelIndex", i64(5), i64([2, 3]))


def scatters(n):
    repeated = i32([[1], [3], [1]])
    for dtype in ("float32", "int64"):
        x = n(4, 2, dtype=dtype)
        yield op("ScatterNd", repeated, n(3, 2, dtype=dtype), [4, 2])
        for name in ("Update", "Add", "Sub", "Max", "Min"):
            yield op(f"TensorScatter{name}", x, repeated, n(3, 2, dtype=dtype))
            yield op(f"TensorScatter{name}", x, i64([[[0, 1]], [[3, 0]]]), n(2, 1, dtype=dtype))
    x = n(4, 2)
    yield op("TensorScatterUpdate", n(4, dtype="string"), repeated, n(3, dtype="string"))
    yield op("ScatterNd", i32([[2], [0], [1]]), n(3), i32([4]))
    yield op("ScatterNdNonAliasingAdd", x, repeated, n(3, 2))
    for bad in (-1, 4):
        yield op("ScatterNd", i32([[bad]]), n(1), [4]).failing()
        yield op("TensorScatterAdd", x, i32([[bad]]), n(1, 2)).failing()
        yield op("TensorScatterAdd", x, i32([[bad], [0]]), n(2, 2), bad_indices_policy="IGNORE")
    for name in ("InplaceUpdate", "InplaceAdd", "InplaceSub"):
        yield graph(
            name, lambda x, *rest, name=name: apply(name, raw.DeepCopy(x=x), *rest), x, i32([3, -4]), n(2, 2)
        ).never_empty()


def segments(n):
    for how, dtype in product(["Sum", "Prod", "Max", "Min", "Mean"], ["float32", "int32", "float16"]):
        yield op(f"Segment{how}", n(5, 2, dtype=dtype), i32([1, 1, 3, 3, 3]))
        if how != "Mean":
            yield op(f"UnsortedSegment{how}", n(5, 2, dtype=dtype), i64([3, -1, 0, 3, 0]), i32(5))
    yield op("UnsortedSegmentSum", n(2, 3, 2), n.below(3, 2, 3), 3)
    yield op("UnsortedSegmentSum", n(2), i32([0, 3]), 3).failing()
    yield op("SegmentSum", n(2), i32([1, 0])).failing()
    for how in ("Sum", "Mean", "SqrtN"):
        yield op(f"SparseSegment{how}", n(4, 2), i32([3, 0, 0, 1, 2]), i64([0, 0, 2, 2, 2]))
        yield op(f"SparseSegment{how}WithNumSegments", n(4, 2, 2), i64([3, 0, 1]), i32([1, 1, 2]), i32(5))
        yield op(f"SparseSegment{how}", n(4, 2), i32([]), i32([]))
    yield op("SparseSegmentSum", n(4, 2), i32([4]), i32([0])).failing()


def counts(n):
    for weights, binary in [(f32([]), False), (n(6), False), (f32([]), True)]:
        values = n.below(5, 6)
        yield op("DenseBincount", values, i32(4), weights, binary_output=binary)
        yield op("DenseBincount", values.reshape(2, 3), 4, weights.reshape(-1, 3), binary_output=binary)
        yield op("RaggedBincount", i64([0, 2, 2, 6]), values, 4, weights, binary_output=binary)
        indices = i64([[0, 0], [0, 1], [0, 2], [2, 0], [2, 1], [2, 3]])
        yield op("SparseBincount", indices, values, [4, 4], 4, weights, binary_output=binary)
    yield op("Bincount", n.below(5, 2, 3), i32(6), i64([]))
    yield op("Bincount", i32([-1]), i32(2), f32([])).failing()
    yield op("HistogramFixedWidth", n(3, 9), f32([-1, 1]), i32(5))
    yield op("HistogramFixedWidth", n(9, dtype="int32"), [0, 7], 3, dtype=tf.int64)


def searches(n):
    for dtype in ("int64", "string", "float32"):
        x = n(4, dtype=dtype)[[2, 0, 2, 3, 0, 0]]
        yield op("Unique", x)
        yield op("UniqueWithCounts", x, out_idx=tf.int64)
        yield op("ListDiff", x, x[:1])
    yield op("Unique", f32([np.nan, 0.0, -0.0, np.nan]))
    for name, axis in product(["UniqueV2", "UniqueWithCountsV2"], [0, 1]):
        yield op(name, i32([[1, 2, 1], [0, 0, 0], [1, 2, 1]]), [axis]).never_empty()
    for x in (f32([[-5, 0, 0.5], [1, 99, np.nan]]), i64([-1, 0, 1, 50]), f64([0.1, 0.5])):
        yield op("Bucketize", x, boundaries=[0, 0.1, 0.5, 0.5, 1])
        yield op("Bucketize", x, boundaries=list(np.linspace(-2, 60, 63)))
    for name, rows in product(["LowerBound", "UpperBound"], [1, 3]):
        yield op(name, np.sort(n.below(6, rows, 5)), n.below(7, rows, 4))
    yield op("LowerBound", f32([[1, 2, 2]]), f32([[2, 0, np.inf]]))
