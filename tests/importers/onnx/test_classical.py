"""The `ai.onnx.ml` domain, and the text ops that go with it."""

import numpy as np
import pytest
from onnx import numpy_helper

import asyncflow as af
from asyncflow import onnx_backend
from tests.importers.onnx.peer import assert_agrees, case, floats, ints, one_node, parsed, reals, texts

ROWS = floats(9, 3)
# Values on the trees' thresholds, and missing ones.
EDGES = np.vstack([ROWS, reals([0.5, -0.25, 1], [np.nan, -0.25, np.nan], [0.5, np.nan, np.inf])])
TRANSFORMS = "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"
MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
LINES = texts("the cat, the  hat", "", "é-b")


def ml(op, *inputs, **settings):
    return case(f"ai.onnx.ml.{op}", *inputs, **settings)


def numbers(count, seed=0):
    return floats(count, seed=seed).tolist()


def trees(prefix, targets, weights, mode="BRANCH_LEQ"):
    """Two trees of two branches each, and so six leaves."""
    return {
        "nodes_treeids": [0] * 5 + [1] * 5,
        "nodes_nodeids": [0, 1, 2, 3, 4] * 2,
        "nodes_modes": [mode, mode, "LEAF", "LEAF", "LEAF"] * 2,
        "nodes_featureids": [0, 1, 0, 0, 0, 2, 0, 0, 0, 0],
        "nodes_values": [0.5, -0.25, 0.0, 0.0, 0.0, 1.0, 0.5, 0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 3, 0, 0, 0] * 2,
        "nodes_falsenodeids": [2, 4, 0, 0, 0] * 2,
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0, 1, 0, 0, 0],
        f"{prefix}_treeids": [0, 0, 0, 1, 1, 1],
        f"{prefix}_nodeids": [2, 3, 4] * 2,
        f"{prefix}_ids": targets,
        f"{prefix}_weights": weights,
    }


def regressor(mode="BRANCH_LEQ", **settings):
    forest = trees("target", [0, 0, 0, 1, 1, 1], numbers(6), mode)
    return ml("TreeEnsembleRegressor", EDGES, n_targets=2, **forest, **settings)


def classifier(classes, weights, **settings):
    return ml("TreeEnsembleClassifier", EDGES, outputs=2, **trees("class", classes, weights), **settings)


def linear(count, **settings):
    return ml(
        "LinearClassifier",
        ROWS,
        outputs=2,
        coefficients=numbers(3 * count),
        intercepts=numbers(count),
        **settings,
    )


def machine(classes, **settings):
    vectors = {"support_vectors": numbers(6 * classes), "vectors_per_class": [2] * classes}
    weights = {
        "coefficients": numbers(2 * classes * (classes - 1)),
        "rho": numbers(classes * (classes - 1) // 2),
    }
    labels = {"classlabels_ints": list(range(3, 3 + classes)), "kernel_params": [0.3, 0.5, 2.0]}
    return ml("SVMClassifier", ROWS, outputs=2, **vectors, **weights, **labels, **settings)


def tokeniser(x=LINES, **settings):
    return case("com.microsoft.Tokenizer", x, **{"mark": 0, "mincharnum": 1, "pad_value": "#"} | settings)


def ngrams(**settings):
    pool = {"pool_strings": [*"abc", *"abca"], "ngram_counts": [0, 3], "ngram_indexes": [4, 0, 1, 3, 2]}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
    return case("TfIdfVectorizer", texts([*"abcab"], [*"cxaab"]), **pool | lengths | settings)


SHARES = [0.1, 0.45, 0.3, 0.05, 0.5, 0.25]
CASES = [
    *(regressor(mode) for mode in MODES),
    *(regressor(aggregate_function=kind, base_values=[1.0, -2.0]) for kind in ("AVERAGE", "MIN", "MAX")),
    *(regressor(post_transform=kind) for kind in TRANSFORMS),
    *(
        classifier([0, 1, 2, 2, 0, 1], SHARES, classlabels_strings=[*"abc"], post_transform=kind)
        for kind in TRANSFORMS
    ),
    ml(
        "TreeEnsembleRegressor",
        EDGES,
        n_targets=1,
        **{
            name: column * (2 if "target" in name else 1)
            for name, column in trees("target", [0] * 6, SHARES).items()
        },
    ),
    classifier([0] * 6, SHARES, classlabels_int64s=[0, 1]),
    classifier([0] * 6, SHARES, classlabels_strings=["no", "yes"]),
    classifier([0] * 6, numbers(6), classlabels_int64s=[0, 1], post_transform="LOGISTIC"),
    classifier([0] * 6, numbers(6), classlabels_int64s=[0, 1], post_transform="LOGISTIC", base_values=[0.4]),
    classifier([0] * 6, numbers(6), classlabels_int64s=[0, 1], base_values=[0.4]),
    *(linear(3, classlabels_ints=[5, 6, 9], post_transform=kind) for kind in TRANSFORMS),
    linear(1, classlabels_strings=["no", "yes"]),
    ml("LinearRegressor", ROWS, coefficients=numbers(6), intercepts=numbers(2), targets=2),
    ml("LinearRegressor", np.abs(ROWS) / 10, coefficients=[0.5] * 6, targets=2, post_transform="PROBIT"),
    *(machine(3, kernel_type=kind) for kind in ("LINEAR", "POLY", "RBF", "SIGMOID")),
    machine(2, kernel_type="RBF"),
    machine(2, kernel_type="RBF", prob_a=[-1.5], prob_b=[0.1]),
    machine(3, kernel_type="RBF", prob_a=[-1.5, -1.0, -2.0], prob_b=numbers(3)),
    *(
        ml(
            "SVMRegressor",
            ROWS,
            coefficients=numbers(2),
            rho=[0.1],
            support_vectors=numbers(6),
            n_supports=2,
            kernel_type="RBF",
            kernel_params=[0.3, 0.0, 3.0],
            one_class=one_class,
        )
        for one_class in (0, 1)
    ),
    ml("ArrayFeatureExtractor", texts("a", "b", "c"), ints([2], [0]), given=2),
    ml("Binarizer", ROWS, threshold=0.3),
    ml("Scaler", ints([1, 2], [3, 5]), offset=[1.0, 2.5], scale=[2.0, 0.5]),
    *(ml("Normalizer", np.vstack([ROWS, 0 * ROWS]), norm=norm) for norm in ("MAX", "L1", "L2")),
    ml("Imputer", EDGES, imputed_value_floats=[1.0, 2.0, 3.0], replaced_value_float=np.nan),
    ml("Imputer", ints([1, -1]), imputed_value_int64s=[7], replaced_value_int64=-1),
    ml("FeatureVectorizer", ROWS, floats(9, 2), given=2, inputdimensions=[2, 4]),
    ml("OneHotEncoder", texts(["b"], ["?"]), cats_strings=["a", "b"]),
    ml("OneHotEncoder", reals(2, 7, 3), cats_int64s=[7, 2]),
    ml("CategoryMapper", texts("b", "?"), cats_strings=["a", "b"], cats_int64s=[4, 5]),
    ml("CategoryMapper", ints(5, 0), cats_strings=["a", "b"], cats_int64s=[4, 5], default_string="?"),
    ml(
        "LabelEncoder",
        texts("b", "?"),
        opset=1,
        classes_strings=["a", "b"],
        default_int64=-1,
        default_string="",
    ),
    ml("LabelEncoder", reals(1.5, np.nan, 2), opset=4, keys_floats=[np.nan, 1.5], values_strings=["a", "b"]),
    ml("ZipMap", ROWS, classlabels_strings=["a", "b", "c"]),
    tokeniser(tokenexp="[a-z]+"),
    tokeniser(tokenexp="t|th|the"),
    tokeniser(separators=[" ", ",", "-"], mark=1, mincharnum=2),
    tokeniser(LINES[None], separators=[""]),
    *(ngrams(mode=mode, weights=[0.5, 1.0, 2.0, 3.0, 4.0]) for mode in ("TF", "IDF", "TFIDF")),
    ngrams(mode="TF", min_gram_length=2),
    case(
        "com.microsoft.MurmurHash3", texts("", "a", "ab", "abc", "abcd", "café au lait"), positive=0, seed=42
    ),
    case("com.microsoft.MurmurHash3", ints(0, -1, 2**40)),
    case("com.microsoft.MurmurHash3", reals(0, 1.5)),
]


def random_ensemble(seed):
    """The newer form, with every mode, and with leaves that several branches share."""
    rng, count = np.random.default_rng(seed), 15
    modes, sides = rng.integers(0, 7, count, np.uint8), {}
    for side, offset in ("true", 1), ("false", 2):
        children = np.arange(count) * 2 + offset
        sides[f"nodes_{side}leafs"] = (children >= count).astype(int).tolist()
        sides[f"nodes_{side}nodeids"] = np.where(
            children < count, children, rng.integers(0, 9, count)
        ).tolist()
    sets = [x for _ in range(np.sum(modes == 6)) for x in (*rng.choice(4, 2, replace=False), np.nan)]
    tensors = {
        "nodes_modes": modes,
        "nodes_splits": reals(*rng.integers(0, 4, count)),
        "leaf_weights": floats(9),
    }
    tensors |= {"membership_values": reals(*sets)} if sets else {}
    return ml(
        "TreeEnsemble", reals(*rng.integers(0, 4, (200, 3))), opset=5, n_targets=2, tree_roots=[0], **sides,
        nodes_featureids=rng.integers(0, 3, count).tolist(), leaf_targetids=rng.integers(0, 2, 9).tolist(),
        **{name: numpy_helper.from_array(tensor) for name, tensor in tensors.items()},
    )  # fmt: skip


@pytest.mark.parametrize(("op", "inputs", "settings"), [*CASES, *map(random_ensemble, range(6))])
def test_agrees_with_onnx_runtime(op, inputs, settings):
    assert_agrees(*one_node(op, *inputs, **settings))


@pytest.mark.parametrize(
    ("keys", "node", "entries"),
    [
        ("string", 'DictVectorizer <string_vocabulary = ["a", "b", "c"]>', {"c": 2.0, "?": 1.0, "a": -1.0}),
        ("int64", 'CastMap <map_form = "SPARSE", max_map = 5>', {3: 2.0, 1: 1.0}),
        ("int64", 'CastMap <map_form = "DENSE">', {3: 2.0, 1: 1.0}),
    ],
)
def test_a_map_as_input(keys, node, entries):
    model = parsed(f"g (map({keys}, float) x) => (float[1, n] y) {{ y = ai.onnx.ml.{node} (x) }}")
    assert_agrees(model, {"x": entries})


def test_an_unknown_category_fails_if_the_model_says_so():
    with pytest.raises(af.OpError, match="none of the known categories"):
        onnx_backend.run_model(*one_node("ai.onnx.ml.OneHotEncoder", ints(3), cats_int64s=[1], zeros=0))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"nodes_truenodeids": [1, 0, 0, 0, 0] * 2}, "cycle"),
        ({"nodes_truenodeids": [1, 9, 0, 0, 0] * 2}, "doesn't exist"),
        ({"nodes_values": [0.5]}, "differ in length"),
        ({"target_ids": [7] * 6}, "out of range"),
        ({"nodes_featureids": [-1] * 10}, "negative"),
    ],
)
def test_a_damaged_tree_is_refused(damage, message):
    model, _ = one_node("ai.onnx.ml.TreeEnsembleRegressor", ROWS, **trees("target", [0] * 6, SHARES) | damage)
    with pytest.raises(af.FormatError, match=message):
        onnx_backend.prepare(model)
