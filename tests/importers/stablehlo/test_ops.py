"""Each op gives JAX's answers, with fixed sizes and with symbolic ones. `make test` takes a sample."""

import pytest

from asyncflow.importers.stablehlo.opening import opened
from asyncflow.importers.stablehlo.registry import all_converters
from tests.importers.stablehlo import op_table
from tests.importers.stablehlo.cases import CASES
from tests.importers.stablehlo.comparing import SIZES, check_fixed, check_symbolic, check_written, sources_of
from tests.importers.stablehlo.written import TEXTS

pytestmark = pytest.mark.usefixtures("in_process")

SAMPLE = [
    "exact-f32", "pairs-i32", "convert-f32", "chlo-whole", "sizes", "slice", "pad(2, -1, 1)", "pad-modes",
    "dynamic_slice--20:20", "dynamic_update_slice--20:20", "take_along_axis", "pick-per-row", "put-per-row",
    "gather-interleaved", "scatter-drop", "dot-bthk,bwhk->bhtw", "conv-strided-2", "conv-everything-2",
    "reduce-i32", "reduce-last-argmax", "pool-dilated", "pool-gradient-same", "sort-keys", "top_k",
    "scan-reverse=True", "scan-masked", "map", "fill-partly", "while", "case-1", "fft", "qr-f32",
]  # fmt: skip


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_ops_agrees(name, tmp_path):
    check_symbolic(CASES[name], tmp_path, jit=False, calls=SIZES[:1])


@pytest.mark.parametrize("name", TEXTS)
def test_what_only_other_exporters_write_agrees_with_xla(name, tmp_path):
    check_written(*TEXTS[name], tmp_path, jit=False)


def test_the_table_of_ops_is_current():
    assert op_table.PAGE.read_text("utf-8") == op_table.current_page(), op_table.__doc__


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_op_agrees_with_fixed_sizes(name, tmp_path):
    check_fixed(CASES[name], tmp_path, jit=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.symbolic])
def test_an_op_agrees_with_symbolic_sizes_in_native_code(name, tmp_path):
    check_symbolic(CASES[name], tmp_path, jit=True)


@pytest.mark.slow
def test_every_converter_has_a_case():
    sources = [text.encode() for text, _ in TEXTS.values()]
    sources += [source for case in CASES.values() for source in sources_of(case)]
    used = set().union(*(opened(source, "model.mlir").op_names for source in sources))
    # One converter may have several names, such as LAPACK's for each dtype.
    tried = [converter for name, converter in all_converters().items() if name in used]
    untried = [name for name, converter in all_converters().items() if converter not in tried]
    assert untried == ["@AllocateBuffer"]  # XLA can't run it on a CPU, so test_loading.py has it.
