"""Strings, hashing, parsing, and sparse and ragged tensors."""

from functools import partial
from itertools import product

import numpy as np
import tensorflow as tf

from tests.importers.tensorflow.ops.building import f32, f64, flags, graph, i32, i64, op, texts

WORDS = texts([" Hello,  World! ", "", "naïve CAFÉ ß", "a\tb\nc\x0b", "日本語 text", "x,,y,", "İǅ😀"])
BROKEN = texts([b"a\xffb", b"\xe6\x97", b"\x00\x01z\x7f", b"\xed\xa0\x80", b"ok"])


def strings(n):
    for name, encoding in product(["StringLower", "StringUpper"], ["", "utf-8"]):
        yield op(name, WORDS, encoding=encoding)
    yield op("StringStrip", WORDS)
    for unit in ("BYTE", "UTF8_CHAR"):
        yield op("StringLength", np.concatenate([WORDS, BROKEN]).reshape(2, -1), unit=unit)
        yield op("Substr", WORDS, 0, 4, unit=unit)
        yield op("Substr", WORDS[2:5], i32([1, -3, 2]), i32([3, 2, -1]), unit=unit)
        yield op("Substr", WORDS, i64(3), i64(1), unit=unit).failing()
    for separator, limit in product(["", ",", ", "], [-1, 1]):
        yield op("StringSplitV2", WORDS, separator, maxsplit=limit)
    for separators, skip in product(["", ", "], [True, False]):
        yield op("StringSplit", WORDS, texts(separators), skip_empty=skip)
    yield op("StringJoin", (WORDS, "-", WORDS), separator="é")
    yield op("StringJoin", (WORDS,))
    for axes, keep in [(0, False), (-1, True), ([0, 2], False), ([2, 0, 1], True), ([], False)]:
        yield op("ReduceJoin", n(2, 3, 2, dtype="string"), axes, keep_dims=keep, separator="_")
    yield op("UnsortedSegmentJoin", n(4, 2, dtype="string"), i32([2, 0, 2, 2]), i32(3), separator=" ")
    for padding, short in [(0, False), (0, True), (-1, False), (1, False)]:
        pads = {"left_pad": "<", "right_pad": ">", "pad_width": padding, "preserve_short_sequences": short}
        yield op(
            "StringNGrams", WORDS, i64([0, 4, 4, 5, 7]), separator=" ", ngram_widths=[2, 3], **pads
        ).never_empty()
    for padded in (False, True):
        yield op("EncodeBase64", BROKEN, pad=padded)
    yield op("DecodeBase64", texts(["", "YQ", "YQ==", "-_8"]))
    yield op("DecodeBase64", texts(["a!b?"])).failing()


def patterns(n):
    for pattern in [r"[[:alpha:] ]*", r"(?i).*hello.*", r"\pL+ \w+", r"(?s).*\s", r"x,{2}y,$", r"[^\d]*\z"]:
        yield op("StaticRegexFullMatch", WORDS, pattern=pattern)
    rewrites = [
        (r"[!-/]", ""),
        (r"(\w)(\w)", r"\2\1\0"),
        (r"\s*", "_"),
        (r"^|$", "|"),
        (r"\b", "."),
        (r"\p{Lo}", r" \0 "),
    ]
    for (pattern, rewrite), every in product(rewrites, [True, False]):
        yield op("StaticRegexReplace", WORDS, pattern=pattern, rewrite=rewrite, replace_global=every)
    yield op("StaticRegexReplace", BROKEN, pattern="[a-z]", rewrite="?")
    yield op("RegexFullMatch", WORDS, texts(".*,"))
    yield op("RegexReplace", WORDS, texts("l+"), texts(r"\\"))
    yield op("RegexFullMatch", WORDS, texts("(")).failing()


def numbers_as_text(n):
    for dtype in ("float32", "float64"):
        yield op(
            "StringToNumber",
            texts(["1", " -2.5e3 ", "inf", "NaN", ".5", "+7.", "1e-60", "0x10"]),
            out_type=dtype,
        )
    for dtype in ("int32", "int64"):
        yield op("StringToNumber", texts(["12", "-7", " 3", "007"]), out_type=dtype)
    for text, dtype in [("", "float32"), ("1_0", "float32"), ("1.5", "int32"), ("3000000000", "int32")]:
        yield op("StringToNumber", texts([text]), out_type=dtype).failing()
    x = f32([0, -1.5, 1234567.9, 1e-7, np.inf, np.nan])
    for style in ({}, {"precision": 2}, {"scientific": True}, {"shortest": True}, {"width": 12, "fill": "0"}):
        yield op("AsString", x, **style)
    for x in (
        i64([0, -12, 2**40]),
        np.uint8([200]),
        flags([True, False]),
        f64([0.1]),
        np.complex64([1 - 2j]),
        WORDS,
    ):
        yield op("AsString", x)
    yield op("AsString", i32([5, -5]), width=4, fill=" ")
    yield op(
        "StringFormat", (f32(1.5), n(2, 9, dtype="int32"), WORDS[:2]), template="a %s b %s c %s"
    ).never_empty()
    yield op("StringFormat", (i32(range(9)),), template="{}", placeholder="{}", summarize=-1)


def unicode(n):
    for name in ("UnicodeDecode", "UnicodeDecodeWithOffsets"):
        yield op(name, WORDS, input_encoding="UTF-8", Tsplits=tf.int32)
        for options in (
            {},
            {"errors": "ignore"},
            {"replace_control_characters": True, "replacement_char": 63},
        ):
            yield op(name, BROKEN, input_encoding="UTF-8", **options)
    yield op("UnicodeDecode", BROKEN, input_encoding="UTF-8", errors="strict").failing()
    for encoding in ("UTF-8", "UTF-16-BE", "UTF-32-BE"):
        yield op(
            "UnicodeEncode", i32([72, 233, 0x1F600, 0xD800, 0x110000]), [0, 3, 3, 5], output_encoding=encoding
        )
        yield op("UnicodeTranscode", WORDS, input_encoding="UTF-8", output_encoding=encoding)
    yield op("UnicodeTranscode", BROKEN, input_encoding="ISO-8859-1", output_encoding="UTF-8")


def hashing(n):
    every_length = texts([n.random.bytes(size) for size in [*range(70), 127, 128, 129, 300]])
    for buckets in (7, 2**62):
        yield op("StringToHashBucketFast", every_length, num_buckets=buckets)
        yield op("StringToHashBucket", every_length[:20], num_buckets=buckets)
        yield op("StringToHashBucketStrong", every_length[:20], num_buckets=buckets, key=[3, -(2**62)])
    for x in (WORDS, n(2, 3, dtype="string"), n(2, 3), n(4, dtype="int64")):
        yield op("Fingerprint", x, "farmhash64")


def crosses(n):
    places, shape = i64([[0, 0], [0, 1], [2, 0], [2, 1], [2, 2]]), i64([3, 3])
    for sparse, dense in product(["string", "int64"], repeat=2):
        columns = (places,), (n(5, dtype=sparse),), (shape,), (n(3, 2, dtype=dense),)
        for hashed in (True, False):
            kind = tf.int64 if hashed else tf.string
            hashing = {"hashed_output": hashed, "num_buckets": 100 * hashed, "hash_key": 956888297470}
            yield op(
                "SparseCross",
                *columns,
                out_type=kind,
                internal_type=tf.int64 if "int64" in (sparse, dense) else kind,
                **hashing,
            ).never_empty()
            ragged = (n(4, dtype=sparse),), (i64([0, 1, 1, 4]),)
            types = {"out_values_type": kind, "out_row_splits_type": tf.int64}
            yield op("RaggedCross", *ragged, *columns, input_order="DRS", **types, **hashing).never_empty()
        yield op("SparseCrossV2", *columns, "+").never_empty()
        for strong in (False, True)[: 1 + (dense == "string")]:
            yield op("SparseCrossHashed", *columns, 1000, strong, [1, 2]).never_empty()


def _feature(values):
    kind = {bytes: "bytes_list", int: "int64_list", float: "float_list"}[type(values[0])] if values else None
    return tf.train.Feature(**({kind: {"value": values}} if kind else {}))


def _features(**lists):
    return {"feature": {name: _feature(values) for name, values in lists.items()}}


def _example(**lists):
    return tf.train.Example(features=_features(**lists)).SerializeToString(deterministic=True)


def examples(n):
    io, full = tf.io, _example(a=[1.5, 2.5], b=[-1, 2**40, 3], c=[b"x", b"\xff"], d=[7])
    records = texts([full, _example(a=[0.0, 1.0], c=[], other=[1]), _example(a=[3.0, 4.0]) + _example(b=[5])])
    records = np.append(
        records, texts([_example(a=[1.0, 2.0], b=list(range(-9, 200, 7)), c=[b"long" * 40, b""])])
    )
    features = {
        "a": io.FixedLenFeature([2, 1], tf.float32),
        "b": io.FixedLenSequenceFeature([], tf.int64, allow_missing=True, default_value=9),
        "c": io.VarLenFeature(tf.string),
        "d": io.FixedLenFeature([], tf.int64, 4),
    }
    ragged = {"b": io.RaggedFeature(tf.int64), "c": io.RaggedFeature(tf.string, row_splits_dtype=tf.int64)}
    for wanted in (features, ragged):
        yield graph("ParseExampleV2", lambda x, wanted=wanted: io.parse_example(x, wanted), records)
        yield graph(
            "ParseExampleV2", lambda x, wanted=wanted: io.parse_single_example(x, wanted), texts(full)
        ).needing_ranks()
    for bad in (_example(b=[1]), _example(a=[1.0]), _example(a=[1, 2]), full[:-3]):
        yield graph("ParseExampleV2", lambda x: io.parse_example(x, features), texts([bad])).failing()
    types = {"sparse_types": [tf.int64], "dense_shapes": [[2]]}
    yield op("ParseExample", records, [], ("b",), ("a",), (f32([]),), **types)
    yield op(
        "ParseSingleExample",
        texts(full),
        (f32([0, 0]),),
        num_sparse=1,
        sparse_keys=["b"],
        dense_keys=["a"],
        **types,
    )

    def sequence(steps, **context):
        lists = {name: {"feature": [_feature(step) for step in own]} for name, own in steps.items()}
        message = tf.train.SequenceExample(
            context=_features(**context), feature_lists={"feature_list": lists}
        )
        return message.SerializeToString(deterministic=True)

    sessions = texts(
        [
            sequence(
                {"p": [[1.0, 2.0], [3.0, 4.0]], "q": [[b"a"], [b"b", b"c"]], "r": [[1], [2, 3]]},
                d=[1],
                c=[b"z"],
            ),
            sequence({"q": [[b"d"]]}),
        ]
    )
    context = {"c": features["c"], "d": features["d"]}
    steps = {
        "p": io.FixedLenSequenceFeature([2], tf.float32, allow_missing=True),
        "q": io.VarLenFeature(tf.string),
        "r": io.RaggedFeature(tf.int64),
    }
    yield graph("ParseSequenceExampleV2", lambda x: io.parse_sequence_example(x, context, steps), sessions)
    yield graph(
        "ParseSequenceExampleV2",
        lambda x: io.parse_single_sequence_example(x, context, steps),
        texts(sessions[0]),
    ).needing_ranks()


def records(n):
    defaults = f32([0.5]), i64([]), texts(["none"])
    yield op("DecodeCSV", texts(["1.5,2,a", ',3,"x,""y"""', " 2 ,-4,"]), defaults)
    yield op(
        "DecodeCSV",
        texts('?;7;skip;"q"'),
        defaults,
        field_delim=";",
        na_value="?",
        use_quote_delim=False,
        select_cols=[0, 1, 3],
    )
    for bad in ("1,,a", "1,2", "x,2,a", '1,2,"a'):
        yield op("DecodeCSV", texts([bad]), defaults).failing()
    data = texts([[b"\x01\x02\x03\x40\x05\x06\x07\x41"], [b"abcdefgh"]])
    for dtype, little in product(["uint8", "int16", "float32"], [True, False]):
        yield op("DecodeRaw", data, out_type=dtype, little_endian=little)
    yield op("DecodeRaw", texts(["ab", "abc"]), out_type="uint8").failing()
    yield op("DecodePaddedRaw", texts(["ab", "abcdefg", ""]), 4, out_type="int16")


def sparse(n):
    places, shape = i64([[0, 1], [0, 3], [2, 0], [2, 1], [2, 3]]), i64([4, 4])
    shuffled, other = places[[3, 0, 4, 2, 1]], (i64([[0, 0], [2, 1], [3, 3]]), n(3), shape)
    for dtype in ("float32", "string"):
        values, default = n(5, dtype=dtype), n(dtype=dtype)
        yield op("SparseToDense", places, shape, values, default)
        yield op("SparseReorder", shuffled, values, shape)
        yield op("SparseFillEmptyRows", shuffled, values, shape, default)
        yield op("RaggedFillEmptyRows", i64([0, 0, 2, 2, 2]), values, i64(4), default)
        yield op("SparseSlice", places, values, shape, i64([1, 1]), i64([9, 2]))
        for axis in (0, -1):
            yield op("SparseSplit", axis, places, values, shape, num_split=3)
            yield op(
                "SparseConcat", (places, places[:2]), (values, values[:2]), (shape, shape), concat_dim=axis
            )
    x = places, n(5), shape
    yield op("SparseToDense", shuffled, shape, 1.0, 0.0, validate_indices=False)
    yield op("SparseToDense", i32([0, 2]), [4], n(2), 0.0).needing_ranks()
    yield op("SparseToDense", shuffled, shape, 1.0, 0.0).failing()
    yield op("SparseToDense", places, i64([4, 3]), 1.0, 0.0).failing()
    yield op("SparseReshape", places, shape, i64([2, -1, 2]))
    yield op("SparseReshape", places, shape, i64([3, -1])).failing()
    for first, second in product([False, True], repeat=2):
        yield op("SparseTensorDenseMatMul", *x, n(4, 4), adjoint_a=first, adjoint_b=second)
    yield op("SparseTensorDenseAdd", *x, n(4, 4))
    for name in ("Add", "Mul", "Div"):
        yield op(f"SparseDenseCwise{name}", *x, n(4))
    for threshold in (0.0, 9.0):
        yield op("SparseAdd", *x, *other, threshold)
    yield op("SparseSparseMaximum", *x, *other)
    yield op("SparseSparseMinimum", *x, *other)
    for name, (axes, keep) in product(
        ["Sum", "Max", "SumSparse", "MaxSparse"], [(0, False), (-1, True), ([0, 1], False)]
    ):
        yield op(f"SparseReduce{name}", *x, axes, keep_dims=keep).never_empty()
    yield op("SparseSoftmax", *x)


def ragged(n):
    outer, inner = i64([0, 2, 2, 3]), i64([0, 1, 4, 6])
    yield op("RaggedRange", i32([0, 5, 3]), i32([3, 0, 3]), i32([1, -2, 1]))
    yield op("RaggedRange", 0.5, f32([2, 0]), 0.5, Tsplits=tf.int32)
    for dtype, shape in [("float32", (6, 2)), ("string", (6,))]:
        values, default = n(*shape, dtype=dtype), n(dtype=dtype)
        yield op("RaggedGather", (outer, inner), values, i32([2, 0, 1, 0]), OUTPUT_RAGGED_RANK=2)
        yield op("RaggedGather", (inner,), values, i64([[2], [0]]), OUTPUT_RAGGED_RANK=2)
        yield op("RaggedTensorToSparse", (outer, inner), values)
        for size in (-1, [2, 3, 2, 2][: 2 + len(shape)], [5, -1, 4, -1][: 2 + len(shape)]):
            yield op(
                "RaggedTensorToTensor",
                size,
                values,
                default,
                (outer, inner),
                row_partition_types=["ROW_SPLITS"] * 2,
            ).never_empty()
        kinds = ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]
        yield op(
            "RaggedTensorToTensor",
            -1,
            values,
            default,
            (i64(5), i64([0, 0, 2, 2, 2, 3])),
            row_partition_types=kinds,
        )
    yield op("RaggedGather", (inner,), n(6), i32([3]), OUTPUT_RAGGED_RANK=1).failing()

    def each_row(values, splits):
        rows = tf.RaggedTensor.from_row_splits(values, splits)
        return tf.map_fn(
            lambda row: row[::-1] * 2, rows, fn_output_signature=tf.RaggedTensorSpec([None], ragged_rank=0)
        )

    yield graph("RaggedTensorToVariant", each_row, n(6), inner)


def sets(n):
    places = i64([[0, 0, 0], [0, 0, 1], [0, 0, 2], [1, 0, 0], [1, 1, 0], [1, 1, 1]])
    for dtype in ("int32", "string"):
        labels = n(3, dtype=dtype)
        left, right = (
            (places, labels[[2, 0, 2, 1, 0, 1]], i64([2, 2, 3])),
            (places[1:5], labels[[0, 1, 1, 2]], i64([2, 2, 4])),
        )
        dense = labels[n.below(3, 2, 2, 2)]
        for how in ("union", "intersection", "a-b", "b-a"):
            yield op("SparseToSparseSetOperation", *left, *right, set_operation=how)
            yield op("DenseToSparseSetOperation", dense, *right, set_operation=how).never_empty()
            yield op("DenseToDenseSetOperation", dense, dense[::-1, :, :1], set_operation=how)
        yield op("SetSize", *left)
        for normalise in (True, False):
            yield op("EditDistance", *left, *right, normalize=normalise)
            yield op(
                "EditDistance", *right[:2], i64([3, 2, 4]), places[:3], labels, left[2], normalize=normalise
            ).never_empty()
    yield op("DenseToDenseSetOperation", i32([[1], [2]]), i32([[1]]), set_operation="union").failing()


def embeddings(n):
    places, ids, table = i64([[0, 0], [0, 1], [0, 2], [2, 1], [3, 0]]), i64([4, -1, 4, -2, 1]), n(6, 3)

    def lookup(places, ids, shape, table, weights=None, rank=2, **options):
        given = tf.SparseTensor(tf.ensure_shape(places, [None, rank]), ids, tf.ensure_shape(shape, [rank]))
        weights = None if weights is None else given.with_values(weights)
        return tf.nn.safe_embedding_lookup_sparse(table, given, weights, **options)

    for combiner in ("sum", "mean", "sqrtn"):
        yield graph("plain", partial(lookup, combiner=combiner), places, ids, i64([5, 3]), table)
        yield graph(
            "weighted",
            partial(lookup, combiner=combiner),
            places,
            ids,
            i64([5, 3]),
            table,
            n.between(0, 1, 5),
        )
    yield graph(
        "plain",
        partial(lookup, rank=3),
        np.insert(places, 1, [0, 0, 1, 1, 0], 1),
        ids,
        i64([4, 2, 3]),
        table[:, :1],
    )
    yield graph("plain", lookup, places, ids + 2, i64([5, 3]), table).failing()
    yield graph("plain", lookup, places, ids, i64([3, 3]), table).failing()
    for options in ({"default_id": 2}, {"max_norm": 0.5}):
        yield graph("other", partial(lookup, **options), places, ids, i64([5, 3]), table)
