"""Programs in everyday styles, written without regard to the tracer, give Python's answers or are refused."""

import numpy as np
import pytest

import asyncflow as af
from tests.frontend.everyday import arguments, habits, objects, state
from tests.frontend.numpy.comparing import assert_same

CASES = {
    name.removeprefix("case_"): case
    for module in (arguments, habits, objects, state)
    for name, case in vars(module).items()
    if name.startswith("case_")
}
# With the remedy that the error must name.
REFUSED = {
    "checkpoint_used_when_present": "load a file once",
    "estimator_predict_called_inside": "af.op",
    "flattened_in_memory_order": "'C', 'F'",
    "global_counter_drives_warmup": "af.Variable",
    "json_file_read_each_call": "load a file once",
    "mutable_default_history": "af.Variable",
    "noise_from_shared_generator": "af.random",
    "random_flip_with_global_seed": "af.random",
    "running_mean_kept_on_self": "af.Variable",
    "schedule_from_iterator": "as an argument",
    "scratch_buffer_reused": "af.Variable",
    "series_align_by_label": "to_numpy",
    "singular_matrix_falls_back": "af.recover",
    "strings_choose_and_label": "np.strings",
}
# Their last observation is of a log, which is written only while tracing.
LOGGING = {"audit_line_written_each_call", "losses_appended_to_history"}


def comparable(x):
    if isinstance(x, dict):
        return {key: comparable(item) for key, item in x.items()}
    if isinstance(x, list | tuple):
        return [comparable(item) for item in x]
    return np.array(x.encode(), object) if isinstance(x, str) else 0 if x is None else x


@pytest.mark.parametrize("name", CASES)
def test_a_program_gives_what_its_python_gives(name):
    expected = CASES[name](lambda f, **options: f)
    if name in REFUSED:
        with pytest.raises(af.TraceError, match=rf"\.py:\d+: .*{REFUSED[name]}"):
            CASES[name](af.function)
        return
    actual = CASES[name](lambda f, **options: af.function(f, jit=False, **options))
    end = -1 if name in LOGGING else None
    assert_same(comparable(actual[:end]), comparable(expected[:end]))
