"""Every node case of the standard gives its expected values, except those listed as random."""

import sys
from pathlib import Path

import pytest

import asyncflow as af
from asyncflow import onnx_backend
from tests.importers.onnx import op_table, standard_cases
from tests.importers.onnx.standard_cases import RANDOM, assert_matches, node_cases, plain

# Making the cases takes seconds, so tests are named for a share of them and collect without it.
SHARES = 8


@pytest.fixture(params=range(SHARES))
def share(request):
    return request.param


def assert_all_pass(share, run):
    """`run(model, inputs)` gives the outputs in order."""
    failures, cases = {}, dict(sorted(node_cases().items())[share::SHARES])
    for name, case in cases.items():
        try:
            for inputs, outputs in case.data_sets:
                got = list(run(case.model, plain(list(inputs))))
                assert_matches(got, plain(list(outputs)), case.rtol, case.atol, values=name not in RANDOM)
        except (af.Error, AssertionError) as error:
            failures[name] = error
    assert cases and not failures, "\n".join(f"{name}: {error!s:.600}" for name, error in failures.items())


@pytest.mark.parametrize("share", [0, *(pytest.param(at, marks=pytest.mark.slow) for at in range(1, SHARES))])
def test_through_the_backend(share):
    assert_all_pass(share, lambda model, inputs: onnx_backend.run_model(model, inputs, jit=False))


def test_through_load_save_and_load_again(share, tmp_path):
    folders = [str(folder).encode() for folder in (tmp_path, Path(__file__).parents[3], sys.prefix)]

    def run(model, inputs):
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        af.save(tmp_path / "model.afb", af.load(tmp_path / "model.onnx"))
        saved = (tmp_path / "model.afb").read_bytes()
        assert not any(folder in saved for folder in folders), "it holds a path of this machine"
        outputs = af.load(tmp_path / "model.afb", jit=False)["main"](*inputs)
        return [outputs[value.name] for value in model.graph.output]

    assert_all_pass(share, run)


def test_the_table_in_the_docs_is_current():
    assert op_table.PAGE.read_text("utf-8") == op_table.current_page(), op_table.__doc__


@pytest.mark.slow
def test_compiled(share):
    assert_all_pass(share, onnx_backend.run_model)


@pytest.mark.slow
@pytest.mark.parametrize("restate", ["all_constant", "sizes_unknown", "rank_unknown"])
def test_stated_another_way(share, restate):
    def run(model, inputs):
        return onnx_backend.run_model(*getattr(standard_cases, restate)(model, inputs), jit=False)

    assert_all_pass(share, run)


@pytest.mark.parametrize("restate", ["all_constant", "sizes_unknown", "rank_unknown"])
def test_a_written_out_log_softmax_keeps_its_digits_however_it_is_stated(restate):
    case = node_cases()["test_logsoftmax_small_log_probability_float32_axis_1_expanded"]
    ((inputs, outputs),) = case.data_sets
    got = onnx_backend.run_model(*getattr(standard_cases, restate)(case.model, list(inputs)), jit=False)
    assert_matches(list(got), list(outputs), case.rtol, case.atol)
