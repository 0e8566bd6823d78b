"""`python -m benchmarks.batch`: `asyncflow batch` against a hand-written pyarrow and ONNX Runtime loop.

Times are of whole processes, the fastest of a few turns each. It needs Linux, and 1 GB of temporary files.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from onnx import helper, numpy_helper

from benchmarks.batch_engines import LOOKUP_SECONDS
from benchmarks.harness import ROOT, duration, environment

HIDDEN_LAYERS = (64, 64, 1)
GROUP_ROWS = 1_000_000
# The loop is given the better of these. The second is pyarrow's default.
LOOP_BATCH_SIZES = (8192, 65536)
LOOKUP_BATCH_SIZE = 8192

WITH_LOOKUP = """\
import trio
import asyncflow as af

mlp = af.load({model!r})["main"]

@af.op(returns=lambda id: af.Spec(id.shape, "float32"), per_row=True)
async def bias(id):
    await trio.sleep({seconds})
    return (id % 7).astype("float32")

@af.function
def score(id, x):
    return {{"score": mlp(x)["score"] + bias(id)}}

score.trace(af.Spec(["n"], "int64"), af.Spec(["n", {width}], "float32"))
"""


class Case(NamedTuple):
    rows: int
    format: str = "parquet"
    width: int = 16
    as_list: bool = False
    lookup: bool = False
    pandas: bool = False

    def __str__(self) -> str:
        features = "a list column" if self.as_list else f"{self.width:,} columns"
        notes = [f"a lookup of {LOOKUP_SECONDS * 1e3:.0f} ms a batch"] * self.lookup
        notes += ["pandas installed"] * self.pandas
        return ", ".join(["CSV" if self.format == "csv" else "Parquet", features, *notes])


CASES = {
    "small": Case(1_000_000),
    "small-list": Case(1_000_000, as_list=True),
    "small-pandas": Case(1_000_000, pandas=True),
    "large": Case(10_000_000),
    "large-list": Case(10_000_000, as_list=True),
    "lookup": Case(10_000_000, lookup=True),
    "csv": Case(1_000_000, "csv"),
    "wide-csv": Case(4000, "csv", width=5000),
}


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def write_model(path: Path, width: int) -> None:
    random, layers = np.random.default_rng(0), (width, *HIDDEN_LAYERS)
    nodes, weights, last = [], [numpy_helper.from_array(np.array([-1]), "flat")], "x"
    for at, (rows, columns) in enumerate(itertools.pairwise(layers)):
        for name, shape in ((f"w{at}", (rows, columns)), (f"b{at}", (columns,))):
            weights.append(numpy_helper.from_array(random.normal(0, rows**-0.5, shape).astype("f4"), name))
        nodes.append(helper.make_node("Gemm", [last, f"w{at}", f"b{at}"], [f"z{at}"]))
        nodes.append(helper.make_node("Relu" if columns > 1 else "Sigmoid", [f"z{at}"], [last := f"a{at}"]))
    nodes.append(helper.make_node("Reshape", [last, "flat"], ["score"]))
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", width])
    score = helper.make_tensor_value_info("score", onnx.TensorProto.FLOAT, ["n"])
    graph = helper.make_graph(nodes, "mlp", [x], [score], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def write_rows(path: Path, case: Case) -> None:
    random, writer = np.random.default_rng(1), None
    for start in range(0, case.rows, GROUP_ROWS):
        count = min(GROUP_ROWS, case.rows - start)
        x = random.random((case.width, count), "float32")
        features = (
            {"x": pa.FixedSizeListArray.from_arrays(x.ravel(), case.width)}
            if case.as_list
            else {f"f{at}": column for at, column in enumerate(x)}
        )
        table = pa.table({"id": np.arange(start, start + count), **features})
        if writer is None and case.format == "csv":
            writer = pyarrow.csv.CSVWriter(path, table.schema)
        writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=False)
        writer.write_table(table)
    assert writer is not None
    writer.close()


def best_runs(
    programs: Mapping[str, Sequence[object]], folder: Path, turns: int, pandas: bool
) -> dict[str, Run]:
    """Each program writes the file named after it. Raises unless they all agree."""
    # An installed package has its .pyc files, and a clone may have none.
    variables = environment(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(folder / "pyc"))
    runs: dict[str, list[Run]] = {name: [] for name in programs}
    for _ in range(turns):
        for name, arguments in programs.items():
            (folder / name).unlink(missing_ok=True)
            line = [sys.executable, "-m", "benchmarks.batch_engines", "pandas" if pandas else "no pandas"]
            line += map(str, arguments)
            start = time.perf_counter()
            done = subprocess.run(line, cwd=ROOT, env=variables, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{name} failed: {done.stderr}")
            cpu_seconds, peak_bytes = done.stdout.split()[-2:]
            runs[name].append(Run(time.perf_counter() - start, float(cpu_seconds), int(peak_bytes)))
    expected, *others = (pq.read_table(folder / name) for name in programs)
    for table in others:
        assert table["id"].equals(expected["id"].cast("int64"))  # A kept cell of a CSV file stays text.
        np.testing.assert_allclose(table["score"], expected["score"], rtol=1e-5, atol=1e-6)
    return {name: min(own) for name, own in runs.items()}


def compare(folder: Path, case: Case, turns: int) -> tuple[Run, Run]:
    """Ours, and the loop's."""
    model, source = folder / "mlp.onnx", folder / f"rows.{case.format}"
    write_model(model, case.width)
    write_rows(source, case)
    (folder / "lookup.py").write_text(
        WITH_LOOKUP.format(model=str(model), seconds=LOOKUP_SECONDS, width=case.width)
    )
    ours: list[object] = ["command", f"{folder / 'lookup.py'}:score" if case.lookup else model, source]
    ours += ["-o", folder / "ours.parquet", "--keep", "id"]
    ours += [] if case.as_list else ["--column", "x=f*"]
    ours += ["--batch-size", LOOKUP_BATCH_SIZE] if case.lookup else []
    programs = {"ours.parquet": ours}
    for size in (
        LOOP_BATCH_SIZES if case.rows > LOOKUP_BATCH_SIZE and not case.lookup else [LOOKUP_BATCH_SIZE]
    ):
        output = f"{size}.parquet"
        programs[output] = ["by_hand", model, source, folder / output, size, "yes" * case.lookup]
    own, *loops = best_runs(programs, folder, turns, case.pandas).values()
    return own, min(loops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"By default all: {', '.join(CASES)}.")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    print("| Rows | Input | asyncflow | Loop | Our time over its | CPU time of each | Peak memory of each |")
    print("|---:|---|---:|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as name:
        for case in map(CASES.__getitem__, options.cases or CASES):
            compare(Path(name), case._replace(rows=100), turns=1)  # Warms the caches.
            ours, loop = compare(Path(name), case, options.turns)
            cells = [
                f"{case.rows:,}",
                str(case),
                duration(ours.seconds),
                duration(loop.seconds),
                f"{ours.seconds / loop.seconds:.2f}",
                f"{ours.cpu_seconds:.1f} / {loop.cpu_seconds:.1f} s",
                f"{ours.peak_bytes / 1e6:.0f} / {loop.peak_bytes / 1e6:.0f} MB",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
