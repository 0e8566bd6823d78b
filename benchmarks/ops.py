"""Single ops against ONNX Runtime and OpenVINO: `python -m benchmarks.ops [WORD ...]`, by title."""

import math
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.cpu_models import floats
from benchmarks.harness import Job, compare, cost

THREADS = 2


class Case(NamedTuple):
    op: str
    inputs: list[np.ndarray]
    # The operands that follow the inputs. A Python float is a float32.
    constants: tuple[Any, ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()
    outputs: int = 1
    # Whether the first size of each input is left free.
    is_free: bool = False
    # Where its answer isn't ONNX Runtime's and ours, it is left out.
    openvino_agrees: bool = True


def cases() -> dict[str, Case]:
    rng = np.random.default_rng(0)

    def boxes(count: int, reach: float) -> np.ndarray:
        corners = rng.random((count, 2), np.float32) * 0.7 * reach
        return np.hstack([corners, corners + rng.uniform(0.02, 0.25, (count, 2)).astype(np.float32) * reach])

    rows, scores = rng.integers(0, 5000, (20_000, 1)).repeat(64, 1), rng.random((1, 80, 8400), np.float32)
    return {
        "Top 10 of 8×100,000": Case("TopK", [floats(8, 100_000)], ([10],), outputs=2),
        "Top 1,000 of 30,000": Case("TopK", [floats(1, 30_000)], ([1000],), outputs=2),
        "`argmax` of 8,400×80": Case("ArgMax", [floats(8400, 80)], (), (("axis", 1),)),
        "`cumsum` along 64×4,096": Case("CumSum", [floats(64, 4096)], (1,)),
        "`cumsum` down 1,024×256": Case("CumSum", [floats(1024, 256)], (0,)),
        "Adding 20,000×64 into 5,000×64": Case(
            "ScatterElements", [floats(5000, 64), rows, floats(20_000, 64)], (), (("reduction", "add"),)
        ),
        "Non-max suppression, 8,400 boxes": Case(
            "NonMaxSuppression", [boxes(8400, 640)[None], scores[:, :1]], ([300], [0.7])
        ),
        "The same, 80 classes of about 40": Case(
            "NonMaxSuppression", [boxes(8400, 640)[None], scores], ([300], [0.7], [0.995])
        ),
        "RoiAlign, 200 boxes of 256 channels": Case(
            "RoiAlign",
            [floats(1, 256, 50, 50), boxes(200, 50), np.zeros(200, np.int64)],
            attributes=(("output_height", 7), ("output_width", 7)),
            openvino_agrees=False,
        ),
        **{
            f"LSTM 128→256, {steps} steps of {batch}{', length left free' * is_free}": Case(
                "LSTM",
                [floats(steps, batch, 128)],
                (floats(1, 1024, 128) / 16, floats(1, 1024, 256) / 16),
                (("hidden_size", 256),),
                is_free=is_free,
            )
            for steps, batch, is_free in [(5, 1, False), (5, 1, True), (100, 4, False), (100, 32, False)]
        },
        "`arctan` of 512×512": Case("Atan", [floats(512, 512)]),
    }


def save(case: Case, model: Path, inputs: Path) -> None:
    feeds = {f"x{at}": array for at, array in enumerate(case.inputs)}
    arrays = (np.array(constant) for constant in case.constants)
    constants = [
        numpy_helper.from_array(array.astype(np.float32) if array.dtype.kind == "f" else array, f"c{at}")
        for at, array in enumerate(arrays)
    ]
    outputs = [f"y{at}" for at in range(case.outputs)]
    node = helper.make_node(
        case.op, [*feeds, *(each.name for each in constants)], outputs, **dict(case.attributes)
    )
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            ["n", *array.shape[1:]] if case.is_free else array.shape,
        )
        for name, array in feeds.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph([node], case.op, declared, results, constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9), model)
    np.savez(inputs, **feeds)


def main() -> None:
    print("| Op | asyncflow | ONNX Runtime | OpenVINO, float32 | OpenVINO, defaults | Ratio |")
    print("|---" + "|--:" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        model, inputs = Path(folder, "op.onnx"), Path(folder, "inputs.npz")
        for title, case in cases().items():
            if not all(word in title for word in sys.argv[1:]):
                continue
            save(case, model, inputs)
            jobs = {
                engine: Job(f"benchmarks.cpu_engines:{engine}_model", [str(model), str(inputs), THREADS])
                for engine in ("asyncflow", "onnxruntime", *["openvino"] * case.openvino_agrees)
            }
            if job := jobs.get("openvino"):
                jobs["defaults"] = job._replace(arguments=[*job.arguments, True], tolerance=math.inf)
            timings = compare(jobs, "onnxruntime", 1e-5, rounds=3)
            costs = [cost(timings.get(name)) for name in ("asyncflow", "onnxruntime", "openvino", "defaults")]
            best = min(timings[peer].median for peer in timings.keys() - {"asyncflow", "defaults"})
            print(f"| {title} | {' | '.join(costs)} | {timings['asyncflow'].median / best:.2f} |", flush=True)


if __name__ == "__main__":
    main()
