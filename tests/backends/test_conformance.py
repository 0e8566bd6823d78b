"""Every device gives the host's answers, and the host's errors."""

import pytest

import asyncflow as af
from asyncflow.backends.cuda.cupy_kernels import KINDS
from asyncflow.backends.cuda.expressions import RULES
from asyncflow.ops.builder import RULE_ERRORS
from tests.backends.cpu import random_graphs
from tests.backends.op_cases import DTYPES, ELEMENTWISE, SHAPED, check_elementwise, check_shaped, moved
from tests.backends.present import DEVICES
from tests.frontend.numpy.cases import CASES, UFUNCS
from tests.frontend.numpy.comparing import assert_same
from tests.frontend.numpy.operands import dtypes_of, make
from tests.frontend.numpy.test_against_numpy import function_of
from tests.importers.onnx import test_recorded
from tests.importers.tensorflow.recorded import CORPUS
from tests.runtime.random_programs import check_programs

ONNX_MODELS = sorted(folder.name for folder in test_recorded.CORPUS.iterdir())


def test_every_op_that_cuda_runs_has_a_case():
    stay_on_the_host = {"after", "dim", "join", "shape", "switch"}
    assert (RULES.keys() | KINDS.keys()) - stay_on_the_host <= {each.name for each in (*ELEMENTWISE, *SHAPED)}


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_elementwise_ops(dtype, jit, device, handed_back):
    check_elementwise(dtype, device, jit)
    assert not handed_back


@pytest.mark.parametrize("definition", SHAPED, ids=lambda definition: definition.name)
def test_an_op_on_random_operands(definition, device, handed_back, effort):
    check_shaped(definition, device, handed_back, successes=2 * effort)


@pytest.mark.parametrize("kind", DEVICES[1:], indirect=True)
def test_numpys_functions(device):
    """These reach the rarer ops. Nothing is fused, so the first kind, which compiles fusions, is left out."""
    refused = []
    for case in CASES[len(UFUNCS) :]:
        python, names = function_of(case)
        for dtype in dtypes_of(case.kinds)[1:]:
            values, _ = make(0, dtype, dtype, {"n": 4, "h": 3, "j": 5}, 2)
            arguments, on_host = [values[name] for name in names], af.function(python, jit=False)
            try:
                wanted = on_host(*arguments)
            except (af.Error, *RULE_ERRORS):
                continue
            assert_same(moved(on_host, device, jit=False)(*arguments), wanted)
            break
        else:
            refused.append(case.source)
    assert not refused, "the host took none of these cases' operands, so nothing was compared"


def test_random_programs(device, effort):
    check_programs(range(1000, 1000 + 12 * effort), device=device, jit=False)
    check_programs(range(2000, 2000 + 4 * effort), device=device, jit=True)


def test_random_array_programs_with_free_sizes(device, effort):
    seeds = range(3000, 3000 + 3 * effort**3)
    assert random_graphs.check_programs(seeds, device) >= len(seeds)


@pytest.mark.parametrize("name", ONNX_MODELS)
def test_an_onnx_model(name, device):
    folder = test_recorded.CORPUS / name
    test_recorded.assert_replays(af.load(folder / "model.onnx", device=device), folder)


@pytest.mark.parametrize("name", CORPUS)
def test_a_tensorflow_model(name, device):
    CORPUS[name].replay(CORPUS[name].load(device=device))
