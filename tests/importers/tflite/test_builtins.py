"""Every builtin agrees with LiteRT's reference kernels."""

import numpy as np
import pytest

from asyncflow.importers.tflite.registry import BUILTINS
from tests.importers.tflite.building import Numbers
from tests.importers.tflite.cases import RECORDED, all_cases, assert_same

CASES = all_cases()


@pytest.fixture(scope="module")
def recorded():
    answers = {}
    with np.load(RECORDED) as archive:
        for key, array in archive.items():
            answers.setdefault(key.rpartition(".")[0], []).append(array)
    return answers


def name_of(case):
    return case.name


def test_every_builtin_has_a_case():
    reached = {op.name for case in CASES for subgraph in case.subgraphs for op in subgraph.operators}
    # LiteRT lacks these. See test_mediapipe.py.
    warps = ("Landmarks2TransformMatrix", "Resampler", "TransformLandmarks", "TransformTensorBilinear")
    assert reached | {f"CUSTOM:{name}" for name in warps} == set(BUILTINS)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_a_builtin_gives_the_recorded_answers(case, recorded, tmp_path):
    for dynamic in (False, True):
        assert_same(case.run(tmp_path, dynamic, jit=False), recorded[case.name], case.slack)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_a_compiled_builtin_gives_the_recorded_answers(case, recorded, tmp_path):
    assert_same(case.run(tmp_path, dynamic=True), recorded[case.name], case.slack)


@pytest.mark.tensorflow
@pytest.mark.parametrize("case", all_cases(seed="other numbers"), ids=name_of)
def test_a_builtin_agrees_with_litert(case, tmp_path):
    answers = case.run_in_litert()
    for dynamic in (False, True):
        assert_same(case.run(tmp_path, dynamic, jit=False), answers, case.slack)


@pytest.mark.tensorflow
@pytest.mark.parametrize("case", [case for case in CASES if case.is_quantised], ids=name_of)
def test_a_quantised_builtin_agrees_with_litert_on_200_inputs(case, tmp_path):
    ours, theirs, numbers = case.load(tmp_path, jit=False), case.litert(), Numbers(case.name)
    for _ in range(200):
        inputs = case.other_examples(numbers)
        assert_same(list(ours(*inputs).values()), theirs(inputs), case.slack)
