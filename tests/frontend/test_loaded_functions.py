from collections import namedtuple

import numpy as np
import pytest

import asyncflow as af

X = np.arange(6, dtype=np.float32).reshape(2, 3)
Scores = namedtuple("Scores", "best all")


@pytest.fixture(params=["afb", "aft"])
def reloaded(request, tmp_path):
    def reload(function):
        af.save(tmp_path / f"f.{request.param}", {"f": function})
        return af.load(tmp_path / f"f.{request.param}")["f"]

    return reload


@pytest.fixture
def weighted(reloaded):
    @af.function
    def f(x, weights, scale=2.0):
        return (x * weights[:, None]).sum(axis=1) * scale

    return reloaded(f.trace(af.Spec(["n", 3], "float32"), af.Spec(["n"], "float32")))


def test_arguments_go_by_position_or_name_with_defaults_and_lists(weighted):
    ones = np.ones(2, np.float32)
    for _ in range(2):  # The second time takes the short path for shapes that have been checked.
        assert weighted(X, ones).tolist() == [6, 24]
        assert weighted(weights=ones, x=X, scale=np.array(1.0)).tolist() == [3, 12]
        assert weighted(X.tolist(), [1, 0], 3).tolist() == [9, 0]


def test_one_array_passed_twice_does_not_confuse_the_next_call(reloaded):
    f = reloaded(af.function(lambda a, b: a - b).trace(X, X))
    f(b=X, a=X)
    np.testing.assert_array_equal(f(b=X, a=2 * X), X)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X.astype(float), [1, 1]), {}, r"argument 'x' should be float32\[n, 3\], not float64\[2, 3\]"),
        ((X.T, [1, 1]), {}, r"argument 'x' should be float32\[n, 3\], not float32\[3, 2\]"),
        ((X, [1, 1, 1]), {}, r"'weights' should be float32\[n\], not float32\[3\]: argument 'x' has n = 2"),
        ((X, ["a", "b"]), {}, r"'weights' should be float32\[n\], not string\[2\]"),
        ((X, [[1], [1, 2]]), {}, r"'weights' should be float32\[n\], not a list of 2"),
        ((X, None), {}, r"'weights' should be float32\[n\], not None"),
        ((np.ma.masked_less(X, 1), [1, 1]), {}, "mask would be lost"),
        ((X,), {}, "argument 'weights' is missing"),
        ((X, [1, 1]), {"bias": 1}, "no argument 'bias'"),
        ((X, [1, 1]), {"x": X}, "'x' is given twice"),
        ((X, [1, 1], 1, 1), {}, "at most 3 positional"),
    ],
)
def test_a_wrong_argument_is_named_with_what_was_expected_and_what_came(weighted, args, kwargs, message):
    with pytest.raises(af.SignatureError, match=message) as caught:
        weighted(*args, **kwargs)
    assert "f(x: float32[n, 3], weights: float32[n], scale: float64[] = ...) -> float32[n]" in str(
        caught.value
    )


def test_a_number_that_does_not_fit_is_refused(reloaded):
    f = reloaded(af.function(lambda x: x).trace(af.Spec([], "uint8")))
    for number in (256, -1, 1.5):
        with pytest.raises(af.SignatureError):
            f(number)


def test_structure_survives_a_save(reloaded):
    @af.function(static=["mode"])
    def f(features, *rest, mode):
        total = features["a"] + features["b"][0] + sum(rest)
        return {"scores": Scores(total.max(), [total]), "nothing": None}

    loaded = reloaded(f.trace({"a": X, "b": (X,)}, X, mode="fast"))
    result = loaded({"b": [X], "a": X}, X, mode="fast")
    assert (result["scores"].best, result["scores"].all[0].tolist(), result["nothing"]) == (
        15,
        (3 * X).tolist(),
        None,
    )
    with pytest.raises(af.SignatureError, match="'mode' should be 'fast', not 'slow'"):
        loaded({"b": [X], "a": X}, X, mode="slow")


def test_the_most_specific_trace_is_used(reloaded):
    f = af.function(lambda x: int(isinstance(x.value.shape[0], int)))  # It looks inside the tracer.
    f = reloaded(f.trace(af.Spec([None, 3], "float32")).trace(af.Spec([2, 3], "float32")))
    assert (f(X), f(X[:1])) == (1, 0)


def test_a_loaded_function_is_called_inside_a_traced_one(weighted, reloaded):
    outer = af.function(lambda x, w: weighted(x, w) + weighted(x[:1], np.ones(1, np.float32), scale=1))
    outer = reloaded(outer.trace(af.Spec([None, 3], "float32"), af.Spec([None], "float32")))
    assert outer(X, [1, 1]).tolist() == [9, 27]
    with pytest.raises(af.OpError, match=r"expected shape \(2\), got \(1,\)"):
        outer(X, [1])


def test_a_loaded_function_cannot_trace(weighted):
    with pytest.raises(af.SignatureError, match="It accepts"):
        weighted.trace(X)


def test_a_module_is_a_read_only_mapping(tmp_path):
    af.save(tmp_path / "m.afb", af.function(lambda x: x).trace(X))
    module = af.load(tmp_path / "m.afb")
    assert (list(module), "other" in module, module.get("other")) == (["main"], False, None)
    with pytest.raises(af.SignatureError, match=r"no signature 'other'; this module has \['main'\]"):
        module["other"]
    with pytest.raises(TypeError):
        module["other"] = module["main"]


def test_mistakes_in_loading_and_saving_say_what_to_do(tmp_path):
    (tmp_path / "model.xyz").touch()
    af.save(tmp_path / "m.afb", af.function(lambda x: x).trace(X))
    for mistake, message in [
        (lambda: af.load(tmp_path / "absent.afb"), "no such file"),
        (lambda: af.load(tmp_path / "model.xyz"), r"ends in one of \.afb"),
        (lambda: af.load(tmp_path / "m.afb", tags="serve"), "'tags' doesn't apply"),
        (lambda: af.load(tmp_path / "m.afb", threads=0), "positive integer"),
        (lambda: af.save(tmp_path / "m.afb", af.function(lambda x: x)), "no trace yet"),
        (lambda: af.save(tmp_path / "m.afb", {"f": lambda x: x}), "@af.function"),
    ]:
        with pytest.raises(af.Error, match=message):
            mistake()


def test_calling_a_module_says_to_choose_a_function(tmp_path):
    af.save(tmp_path / "f.afb", {"double": af.function(lambda x: x * 2).trace(1.0)})
    with pytest.raises(af.SignatureError, match=r"module\['double'\]\(\.\.\.\)"):
        af.load(tmp_path / "f.afb")(1.0)
