"""Every case, by name. This needs TensorFlow."""

import importlib
import inspect
from collections import Counter
from pathlib import Path

from tests.importers.tensorflow.ops.building import Numbers


def all_cases():
    cases, counts = {}, Counter()
    for path in sorted(Path(__file__).parent.glob("cases_*.py")):
        module = importlib.import_module(f"{__package__}.{path.stem}")
        for family, make in inspect.getmembers(module, inspect.isgeneratorfunction):
            for case in make(Numbers(family)):
                name = f"{family}-{case.name}"
                counts[name] += 1
                cases[f"{name}-{counts[name]}"] = case
    return cases
