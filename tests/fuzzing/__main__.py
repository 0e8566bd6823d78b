"""Fuzzes readers with atheris, under a memory cap: `python -m tests.fuzzing SECONDS [READER...]`.

Inputs that crash, hang, run out of memory in loading, or raise anything but `af.Error` are kept in
build/fuzz/READER/found.
"""

import copy
import os
import random
import resource
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import numpy as np
from onnx import numpy_helper

MEMORY_MB = 2500
HANG_SECONDS = 60
INFLATED_SHARE = 0.3
HOME = Path("build/fuzz")
REQUESTS = "requests"


def with_constant_inputs(case):
    """Then the importer computes with them."""
    model = copy.deepcopy(case.model)
    for value, array in zip(case.model.graph.input, case.data_sets[0][0]):
        if isinstance(array, np.ndarray | np.generic):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
            model.graph.input.remove(value)
    return model


def single_op_models(suffix):
    """Far more ops than the sample files reach. They take too long to make for the brief run."""
    if suffix == ".onnx":
        from tests.importers.onnx.standard_cases import node_cases

        cases = {tuple(n.op_type for n in case.model.graph.node): case for case in node_cases().values()}
        singles = [case for ops, case in cases.items() if len(ops) == 1]
        models = [model for case in singles for model in (case.model, with_constant_inputs(case))]
        return [model.SerializeToString() for model in models]
    if suffix == ".pb":
        from tests.importers.tensorflow.ops.recording import recorded

        graphs = {name.rpartition("-")[0]: graph for name, graph in recorded().items()}.values()
        return [
            graph.in_form(form, graph.calls[0].inputs) for graph in graphs for form in ("exact", "constant")
        ]
    from tests.importers.tflite.cases import all_cases

    cases = {case.subgraphs[0].operators[0].name: case for case in all_cases()}
    return [case.file(dynamic=True) for case in cases.values()]


def more_seeds(name, folder):
    if name in ("onnx", "tflite", "graph-def"):
        yield from single_op_models(".pb" if name == "graph-def" else f".{name}")
    elif name == "stablehlo":
        from tests.importers.stablehlo.cases import CASES
        from tests.importers.stablehlo.comparing import sources_of
        from tests.importers.stablehlo.test_ops import SAMPLE

        yield from (next(sources_of(CASES[case])) for case in SAMPLE)
    elif name in ("bytecode", "text"):
        import asyncflow as af

        saved = folder / ("saved.afb" if name == "bytecode" else "saved.aft")
        for model in single_op_models(".onnx"):
            (folder / "model.onnx").write_bytes(model)
            with suppress(af.UnsupportedError):
                af.save(saved, af.load(folder / "model.onnx"))
                yield saved.read_bytes()


def target(name, folder):
    """A function of bytes, and one that gives valid inputs for it."""
    if name == REQUESTS:
        from tests.serving.fuzz_targets import TARGETS

        kinds = list(TARGETS)
        seeds = [bytes([at]) + seed for at, kind in enumerate(kinds) for seed in TARGETS[kind]]
        return lambda data: kinds[sum(data[:1]) % len(kinds)](data[1:]), lambda: seeds
    from tests.fuzzing.readers import READERS

    reader = READERS[name]
    return lambda data: reader.exercise(data, folder), lambda: [*reader.seeds(), *more_seeds(name, folder)]


def write_seeds(name, folder):
    _, seeds = target(name, folder)
    for at, seed in enumerate(seeds()):
        if len(seed) < 50_000:
            (HOME / name / "inputs" / f"seed-{at}").write_bytes(seed)


def fuzz(name, seconds, folder):
    import atheris

    # The readers guide the search. Tracing the JIT too would make each input several times slower.
    untraced = [f"asyncflow.{package}" for package in ("backends", "frontend", "loops", "passes", "runtime")]
    hook = atheris.instrument_imports(include=["asyncflow"], exclude=untraced)
    hook.__enter__()  # For good, since importers are loaded on first use.
    run, _ = target(name, folder)
    found = HOME / name / "found"

    def exercise(data):
        try:
            run(data)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            label = f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
            (found / label).write_bytes(data)
            (found / f"{label}.txt").write_text(traceback.format_exc())

    def mutate(data, most, seed):
        from tests.fuzzing.readers import READERS

        chance = random.Random(seed)
        if name in READERS and chance.random() < INFLATED_SHARE:
            return READERS[name].inflated(data, chance)[:most]
        return atheris.Mutate(data, most)

    flags = [f"-max_total_time={seconds}", f"-timeout={HANG_SECONDS}", f"-rss_limit_mb={MEMORY_MB}"]
    flags += [f"-artifact_prefix={found}/", "-print_final_stats=1", "-report_slow_units=3600"]
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_MB << 20, MEMORY_MB << 20))
    atheris.Setup([sys.argv[0], str(HOME / name / "inputs"), *flags], exercise, custom_mutator=mutate)
    atheris.Fuzz()


def main(seconds, names):
    from tests.fuzzing.readers import READERS

    failed = False
    for name in names or [*READERS, REQUESTS]:
        for part in ("inputs", "found"):
            (HOME / name / part).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder, open(HOME / name / "log", "w") as log:
            write_seeds(name, Path(folder))
            command = [sys.executable, "-m", "tests.fuzzing", "--child", name, seconds, folder]
            code = subprocess.call(command, stderr=log, env={**os.environ, "XDG_CACHE_HOME": folder})
        found = sorted(file.name for file in (HOME / name / "found").iterdir() if file.suffix != ".txt")
        print(f"{name}: exit code {code}; found {found or 'nothing'}; see {log.name}", flush=True)
        failed |= bool(code or found)
    return failed


if __name__ == "__main__":
    if sys.argv[1] == "--child":
        fuzz(sys.argv[2], sys.argv[3], Path(sys.argv[4]))
    else:
        sys.exit(main(sys.argv[1], sys.argv[2:]))
