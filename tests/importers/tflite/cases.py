"""Every small model, and how its answers are compared.

`python -m tests.importers.tflite.cases` records LiteRT's answers, for the tests that run without it.
"""

import inspect
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import asyncflow as af
from tests.importers.tflite import cases_arithmetic, cases_arrays, cases_layers, cases_recurrent
from tests.importers.tflite.building import Numbers
from tests.importers.tflite.writer import write

RECORDED = Path(__file__).with_name("litert_answers.npz")
# The families for which LiteRT has no reference kernels, or wrong ones.
KERNELS = {
    "default_kernels": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "block_wise": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "segmenters": "AUTO",
}


@dataclass
class Case:
    name: str
    subgraphs: list
    family: str

    @property
    def slack(self):
        """How many steps a quantised result may be off."""
        return int(self.family == "within_a_step")

    @property
    def examples(self):
        return [tensor.example for tensor in self.subgraphs[0].inputs]

    def file(self, dynamic=False):
        """With `dynamic`, every size of the inputs of rank 2 or more is, but for the last."""
        for tensor in self.subgraphs[0].inputs:
            tensor.dynamic = tuple(range(len(tensor.shape) - 1)) if dynamic else ()
        return write(self.subgraphs)

    def load(self, folder, dynamic=False, **options):
        (folder / "model.tflite").write_bytes(self.file(dynamic))
        return af.load(folder / "model.tflite", **options)["main"]

    def run(self, folder, dynamic=False, **options):
        return list(self.load(folder, dynamic, **options)(*self.examples).values())

    def litert(self):
        """A function from a list of inputs to LiteRT's outputs."""
        interpreter = reference_interpreter(self.file(), KERNELS.get(self.family, "BUILTIN_REF"))
        interpreter.allocate_tensors()

        def run(inputs):
            interpreter.reset_all_variables()
            for detail, example in zip(interpreter.get_input_details(), inputs, strict=True):
                if example.size:
                    interpreter.set_tensor(detail["index"], example)
            interpreter.invoke()
            return [_output(interpreter, detail) for detail in interpreter.get_output_details()]

        return run

    def run_in_litert(self):
        return self.litert()(self.examples)

    @property
    def is_quantised(self):
        return any(tensor.scale is not None for tensor in self.subgraphs[0].inputs)

    def other_examples(self, numbers):
        """The inputs, with new numbers from the whole range of each one that is quantised."""
        return [
            tensor.example if tensor.scale is None else numbers.stored(tensor.type, *tensor.shape)
            for tensor in self.subgraphs[0].inputs
        ]


def reference_interpreter(content, kernels="BUILTIN_REF"):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    return Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType[kernels])


def _output(interpreter, detail):
    if 0 in detail["shape"]:
        return np.zeros(detail["shape"], detail["dtype"])
    array = interpreter.get_tensor(detail["index"])
    return array.astype(bytes) if array.dtype == object else array


def assert_same(results, answers, slack=0):
    for got, want in zip(results, answers, strict=True):
        want = want.astype(object) if want.dtype.kind == "S" else want
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "fc":
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
        elif want.dtype.kind in "iu" and slack:
            np.testing.assert_allclose(got.astype(int), want.astype(int), rtol=0, atol=slack)
        else:
            np.testing.assert_array_equal(got, want)


def all_cases(seed=""):
    cases = []
    for module in (cases_arithmetic, cases_arrays, cases_layers, cases_recurrent):
        for family, make in inspect.getmembers(module, inspect.isgeneratorfunction):
            for at, subgraphs in enumerate(() if family.startswith("_") else make(Numbers(family + seed))):
                name = f"{family}-{at}-{subgraphs[0].operators[-1].name.removeprefix('CUSTOM:')}"
                cases.append(Case(name, subgraphs, family))
    return cases


def record():
    answers = {
        f"{case.name}.{at}": item for case in all_cases() for at, item in enumerate(case.run_in_litert())
    }
    np.savez_compressed(RECORDED, **answers)


if __name__ == "__main__":
    record()
