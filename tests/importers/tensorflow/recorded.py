"""Models from real exporters, each with some calls and the answers of its own runtime in `case.json`."""

import base64
import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import asyncflow as af

IMPORTERS = Path(__file__).parent.parent


def decoded(tensor):
    if tensor["dtype"] == "string":
        return np.array([base64.b64decode(item) for item in tensor["data"]], object).reshape(tensor["shape"])
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


@dataclass
class Recorded:
    folder: Path

    @cached_property
    def case(self):
        return json.loads((self.folder / "case.json").read_text())

    @property
    def model(self):
        return self.folder / self.case["model"]

    @property
    def first_inputs(self):
        return {name: decoded(tensor) for name, tensor in self.case["calls"][0]["inputs"].items()}

    def load(self, **options):
        return af.load(self.model, **self.case.get("import", {}), **options)

    def copied_to(self, parent):
        return Recorded(shutil.copytree(self.folder, parent / self.folder.name))

    def replay(self, module, calls=slice(None)):
        """Calls come in order, as variables carry over."""
        for call in self.case["calls"][calls]:
            results = module[call["signature"]](**{name: decoded(x) for name, x in call["inputs"].items()})
            assert results.keys() == call["outputs"].keys()
            for name, tensor in call["outputs"].items():
                self._compare(results[name], decoded(tensor))

    def _compare(self, got, want):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f" or self.case["atol"] >= 1:
            np.testing.assert_allclose(got.astype(float), want, self.case["rtol"], self.case["atol"])
        else:
            np.testing.assert_array_equal(got, want)


CORPUS = {
    path.parent.name: Recorded(path.parent)
    for format in ("tensorflow", "tflite", "mlir")
    for path in sorted(IMPORTERS.glob(f"{format}/corpus/*/case.json"))
}
