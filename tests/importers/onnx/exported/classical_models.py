"""scikit-learn, LightGBM and XGBoost models, exported as their converters' manuals say.

Each entry of MODELS returns a model, and the inputs of each call.
"""

from functools import partial

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx.common import data_types
from sklearn import (
    calibration,
    cluster,
    compose,
    cross_decomposition,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_extraction,
    feature_selection,
    gaussian_process,
    impute,
    linear_model,
    mixture,
    multiclass,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline, make_union

OPSETS = {"": 18, "ai.onnx.ml": 3}
WORDS = "Great good fast LOVE it not bad slow Broken refund the was café naïve 東京 a 42".split()  # noqa: SIM905


def rows(count, kind="float32", seed=0):
    x = np.random.default_rng([count, seed]).normal(size=(count, 6))
    if kind in ("counts", "int64"):
        return np.abs(2 * x).astype(np.int64).astype(np.float32 if kind == "counts" else kind)
    if kind == "missing":
        x[:, 5] = np.abs(3 * x[:, 5]).astype(int)
        return np.where(np.abs(x - 0.5) < 0.15, np.nan, x).astype(np.float32)
    return x.astype(kind)


def targets(x, task):
    x = np.nan_to_num(x, nan=1.5)
    score = x[:, 0] - x[:, 1] * x[:, 2] + x[:, 5] % 2 + np.random.default_rng(0).normal(0, 0.3, len(x))
    third = np.digitize(score, np.quantile(score, [0.3, 0.7]))
    return {
        "binary": (score > np.median(score)).astype(int),
        "signs": np.where(score > np.median(score), 7, -3),
        "classes": third,
        "names": np.array(["low", "mid", "high"])[third],
        "two_names": np.array(["no", "yes", "yes"])[third],
        "labels": np.stack([third == 0, third == 2, x[:, 3] > 0], axis=1).astype(int),
        "value": score,
        "positive": np.exp(score / 4),
        "values": np.stack([score, x[:, 3]], axis=1),
        None: None,
    }[task]


def calls_of(kind, name="X"):
    # The training rows lie exactly on thresholds and neighbours.
    return [{name: x} for x in (rows(33, kind, 1), rows(1, kind, 1), rows(120, kind)[:20])]


def fitted(estimator, task=None, kind="float32", opset=OPSETS, **options):
    def export():
        x = rows(120, kind)
        estimator.fit(x, targets(x, task))
        return skl2onnx.to_onnx(estimator, x[:1], options=options or None, target_opset=opset), calls_of(kind)

    return export


def boosted(convert, estimator, task, settings=(), **fitting):
    def export():
        x = rows(300, "missing")
        estimator.fit(x, targets(x, task), **fitting)
        types = [("X", FloatTensorType([None, 6]))]
        return convert(estimator, initial_types=types, **dict(settings)), calls_of("missing")

    return export


def sentences(count):
    rng = np.random.default_rng(count)
    return np.array([" ".join(rng.choice(WORDS, rng.integers(1, 9))) + "!" for _ in range(count)], object)


def text(vectoriser, *later, **options):
    def export():
        train = sentences(60)
        pipeline = make_pipeline(vectoriser, *later).fit(train, ["good" in line for line in train])
        settings = {id(vectoriser): {"locale": "C.UTF-8", **options}}
        types = [("X", data_types.StringTensorType([None]))]
        model = skl2onnx.convert_sklearn(pipeline, initial_types=types, options=settings, target_opset=OPSETS)
        odd = np.array(["", "unseen words only", "NOT good...  Café,was\tslow"], object)
        return model, [{"X": lines} for lines in (sentences(9), sentences(1), odd)]

    return export


def table(*steps):
    def frame(count, cities):
        rng = np.random.default_rng(count)
        age = np.where(np.arange(count) % 5 == 2, np.nan, rng.normal(40, 12, count)).astype(np.float32)
        city = pd.Series(rng.choice(cities, count), dtype=object)
        return pd.DataFrame({"age": age, "rooms": rng.integers(1, 5, count), "city": city})

    def export():
        train = frame(100, ["Paris", "São Paulo", "東京"])
        columns = compose.make_column_transformer(*steps)
        pipeline = make_pipeline(columns, ensemble.RandomForestClassifier(5, random_state=0))
        pipeline.fit(train, np.where((train.rooms > 2) ^ (train.city == "Paris"), "buy", "rent"))
        model = skl2onnx.to_onnx(pipeline, train[:1], target_opset=OPSETS)
        frames = [frame(count, ["Paris", "東京", "Oslo"]) for count in (17, 1)]
        return model, [{put.name: f[[put.name]].to_numpy() for put in model.graph.input} for f in frames]

    return export


def hashed_words():
    hasher = feature_extraction.FeatureHasher(16, input_type="string", dtype=np.float32)
    words = np.array(WORDS[:16], object).reshape(8, 2)
    types = [("X", data_types.StringTensorType([None, 2]))]
    return skl2onnx.convert_sklearn(hasher.fit(words), initial_types=types, target_opset=OPSETS), [
        {"X": words}
    ]


def dictionaries():
    pipeline = make_pipeline(feature_extraction.DictVectorizer(), linear_model.Ridge())
    pipeline.fit([{"a": 1.0, "b": 2.0}, {"b": 1.0, "c": 4.0}, {"a": 3.0}], [1, 2, 3])
    kind = data_types.DictionaryType(data_types.StringTensorType([1]), data_types.FloatTensorType([1]))
    model = skl2onnx.convert_sklearn(pipeline, initial_types=[("X", kind)], target_opset=OPSETS)
    return model, [{"X": {"c": 2.5, "a": -1.0, "unseen": 9.0}}]


lgbm = partial(boosted, onnxmltools.convert_lightgbm)
xgb = partial(boosted, onnxmltools.convert_xgboost)
LGBM = {"n_estimators": 12, "num_leaves": 9, "min_data_per_group": 10, "n_jobs": 1, "verbose": -1}
XGB = {"n_estimators": 12, "max_depth": 4, "n_jobs": 1}
FEW = {"n_estimators": 6, "random_state": 0}
_linear, _stump = linear_model.LogisticRegression, partial(tree.DecisionTreeClassifier, max_depth=3)

MODELS = {
    "logistic": fitted(_linear(), "binary"),
    "logistic_names": fitted(_linear(), "names"),
    "logistic_columns": fitted(_linear(), "names", zipmap="columns"),
    "logistic_raw_scores": fitted(_linear(), "signs", raw_scores=True, zipmap=False),
    "logistic_double": fitted(_linear(), "classes", "float64", zipmap=False),
    "logistic_integers": fitted(_linear(), "classes", "int64"),
    "logistic_opset_9": fitted(_linear(), "names", opset={"": 9, "ai.onnx.ml": 1}),
    "ridge_classifier": fitted(linear_model.RidgeClassifier(), "two_names", zipmap=False),
    "sgd_huber": fitted(linear_model.SGDClassifier(loss="modified_huber", random_state=0), "classes"),
    "ridge_two_targets": fitted(linear_model.Ridge(), "values"),
    "poisson": fitted(linear_model.PoissonRegressor(), "positive"),
    "bayesian_ridge": fitted(linear_model.BayesianRidge(), "value", return_std=True),
    "linear_svc": fitted(svm.LinearSVC(), "binary"),
    "svc_binary": fitted(svm.SVC(), "two_names"),
    "svc_binary_linear": fitted(svm.SVC(kernel="linear"), "signs"),
    "svc_binary_probability": fitted(svm.SVC(probability=True, random_state=0), "binary"),
    "svc_probability": fitted(svm.SVC(kernel="poly", probability=True, random_state=0), "names"),
    "svc_votes": fitted(svm.NuSVC(kernel="sigmoid"), "classes"),
    "svr": fitted(svm.SVR(), "value"),
    "one_class_svm": fitted(svm.OneClassSVM(nu=0.3)),
    "tree_paths": fitted(_stump(), "classes", decision_path=True, decision_leaf=True, zipmap=False),
    "tree_binary": fitted(tree.DecisionTreeClassifier(random_state=0), "two_names"),
    "tree_values": fitted(tree.DecisionTreeRegressor(random_state=0), "values"),
    "tree_many_labels": fitted(_stump(), "labels", zipmap=False),
    "forest": fitted(ensemble.RandomForestClassifier(**FEW), "names"),
    "forest_binary": fitted(ensemble.RandomForestClassifier(**FEW), "signs"),
    "forest_missing": fitted(ensemble.RandomForestRegressor(**FEW), "value", "missing"),
    "forest_newest_opset": fitted(ensemble.ExtraTreesRegressor(**FEW), "values", opset=None),
    "boosting_binary": fitted(ensemble.GradientBoostingClassifier(**FEW), "binary"),
    "boosting_classes": fitted(ensemble.GradientBoostingClassifier(**FEW), "names"),
    "boosting_raw_scores": fitted(ensemble.GradientBoostingClassifier(**FEW), "binary", raw_scores=True),
    "histogram_binary": fitted(ensemble.HistGradientBoostingClassifier(max_iter=6), "binary", "missing"),
    "histogram_value": fitted(ensemble.HistGradientBoostingRegressor(max_iter=6), "value", "missing"),
    "ada_boost": fitted(ensemble.AdaBoostClassifier(**FEW), "classes"),
    "ada_boost_value": fitted(ensemble.AdaBoostRegressor(**FEW), "value"),
    "bagging": fitted(ensemble.BaggingClassifier(_linear(), max_features=0.7, **FEW), "names"),
    "isolation_forest": fitted(ensemble.IsolationForest(**FEW), score_samples=True),
    "stacking": fitted(ensemble.StackingClassifier([("a", _linear()), ("b", _stump())], cv=2), "classes"),
    "hard_vote": fitted(
        ensemble.VotingClassifier([("a", _linear()), ("b", _stump())], flatten_transform=False), "names"
    ),
    "calibrated": fitted(calibration.CalibratedClassifierCV(_linear(), method="isotonic", cv=2), "classes"),
    "one_against_one": fitted(multiclass.OneVsOneClassifier(_linear()), "classes"),
    "one_against_rest": fitted(multiclass.OneVsRestClassifier(_linear()), "names"),
    "many_outputs": fitted(multioutput.MultiOutputClassifier(_linear()), "labels", zipmap=False),
    "neighbours": fitted(neighbors.KNeighborsClassifier(weights="distance"), "names"),
    "neighbours_cdist": fitted(neighbors.KNeighborsRegressor(), "value", optim="cdist"),
    "neighbours_radius": fitted(neighbors.RadiusNeighborsRegressor(radius=9), "value"),
    "outlier_factor": fitted(neighbors.LocalOutlierFactor(5, novelty=True)),
    "gaussian_bayes": fitted(naive_bayes.GaussianNB(), "names"),
    "multinomial_bayes": fitted(naive_bayes.MultinomialNB(), "binary", "counts"),
    "bernoulli_bayes": fitted(naive_bayes.BernoulliNB(), "classes"),
    "quadratic": fitted(discriminant_analysis.QuadraticDiscriminantAnalysis(), "classes"),
    "perceptron": fitted(neural_network.MLPClassifier(8, max_iter=20, random_state=0), "two_names"),
    "gaussian_process": fitted(gaussian_process.GaussianProcessRegressor(alpha=0.1), "value", "float64"),
    "mixture": fitted(mixture.GaussianMixture(3, random_state=0), score_samples=True),
    "k_means": fitted(cluster.KMeans(3, random_state=0), "value", "float64"),
    "least_squares": fitted(cross_decomposition.PLSRegression(2), "values"),
    "projections": fitted(
        make_union(decomposition.PCA(3, whiten=True), decomposition.KernelPCA(2, kernel="rbf"))
    ),
    "scalers": fitted(
        make_union(
            preprocessing.RobustScaler(),
            preprocessing.MinMaxScaler(clip=True),
            preprocessing.MaxAbsScaler(),
            preprocessing.Binarizer(),
            preprocessing.PowerTransformer(),
            preprocessing.PolynomialFeatures(),
            *(preprocessing.Normalizer(norm) for norm in ("l1", "l2", "max")),
        )
    ),
    "bins": fitted(preprocessing.KBinsDiscretizer(3, encode="onehot-dense")),
    "selection": fitted(make_pipeline(feature_selection.SelectKBest(k=3), _linear()), "binary"),
    "neighbour_imputer": fitted(impute.KNNImputer(n_neighbors=3), None, "missing"),
    "one_hot_integers": fitted(
        preprocessing.OneHotEncoder(handle_unknown="ignore", drop="first"), None, "int64"
    ),
    "table_one_hot": table(
        (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), ["age"]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["city", "rooms"]),
    ),
    "table_ordinal": table(
        (impute.SimpleImputer(strategy="median"), ["age"]),
        (preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), ["city"]),
    ),
    "word_counts": text(feature_extraction.text.CountVectorizer(binary=True), naive_bayes.MultinomialNB()),
    "tfidf_stop_words": text(
        feature_extraction.text.TfidfVectorizer(
            ngram_range=(1, 3), stop_words=["the", "was"], sublinear_tf=True
        )
    ),
    "tfidf_separators": text(feature_extraction.text.TfidfVectorizer(), separators=[" ", "[.]", ",", "!"]),
    "tfidf_characters": text(feature_extraction.text.TfidfVectorizer(analyzer="char", ngram_range=(1, 2))),
    "hashed_words": hashed_words,
    "dictionaries": dictionaries,
    "lightgbm_binary": lgbm(lightgbm.LGBMClassifier(**LGBM), "binary", categorical_feature=[5]),
    "lightgbm_names": lgbm(lightgbm.LGBMClassifier(**LGBM), "names", {"zipmap": False}),
    "lightgbm_forest": lgbm(
        lightgbm.LGBMClassifier(boosting_type="rf", subsample=0.7, subsample_freq=1, **LGBM), "binary"
    ),
    "lightgbm_split": lgbm(lightgbm.LGBMRegressor(**LGBM), "value", {"split": 5}),
    "lightgbm_poisson": lgbm(lightgbm.LGBMRegressor(objective="poisson", **LGBM), "positive"),
    "lightgbm_ranker": lgbm(lightgbm.LGBMRanker(**LGBM), "classes", group=[100] * 3),
    "xgboost_binary": xgb(xgboost.XGBClassifier(**XGB), "binary"),
    "xgboost_one_tree": xgb(xgboost.XGBClassifier(n_estimators=1, n_jobs=1), "binary"),
    "xgboost_classes": xgb(xgboost.XGBClassifier(**XGB), "classes"),
    "xgboost_value": xgb(xgboost.XGBRegressor(**XGB), "value"),
    "xgboost_gamma": xgb(xgboost.XGBRegressor(objective="reg:gamma", **XGB), "positive"),
    "xgboost_forest": xgb(xgboost.XGBRFRegressor(**XGB), "value"),
}
