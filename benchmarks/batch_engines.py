"""The programs that `benchmarks.batch` times, each from the start of its process to its end.

Each imports only what it needs, and prints its CPU time and peak memory last.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

LOOKUP_SECONDS = 0.02


def by_hand(model: str, source: str, target: str, batch_size: str, lookup: str = "") -> None:
    """The loop that one would write with pyarrow and ONNX Runtime. It writes the same kind of Parquet."""
    import numpy as np
    import onnxruntime
    import pyarrow as pa
    import pyarrow.parquet as pq

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options)
    schema = pa.schema({"id": pa.int64(), "score": pa.float32()})
    with pq.ParquetWriter(target, schema, use_dictionary=False) as writer:
        for batch in _batches(source, int(batch_size)):
            if "x" in batch.schema.names:
                x = batch["x"].flatten().to_numpy().reshape(len(batch), -1)
            else:
                x = np.stack([column.to_numpy() for column in batch.columns[1:]], axis=1, dtype="float32")
            (score,) = session.run(None, {"x": x})
            if lookup:
                time.sleep(LOOKUP_SECONDS)
                score = score + (batch["id"].to_numpy() % 7).astype("float32")
            writer.write_batch(pa.record_batch([batch["id"], score], schema=schema))


def _batches(source: str, size: int) -> Any:
    import pyarrow.parquet as pq

    if source.endswith(".parquet"):
        return pq.ParquetFile(source).iter_batches(size)
    import pyarrow.csv

    # All at once, on every core. In a wide file, blocks of the usual size would have few rows.
    with open(source, "rb") as file:
        options = pyarrow.csv.ReadOptions(block_size=max(1 << 20, 500 * len(file.readline())))
    return pyarrow.csv.read_csv(source, options).combine_chunks().to_batches(size)


def command(*arguments: str) -> None:
    from asyncflow.cli import main

    main(["batch", *arguments], standalone_mode=False)


class _WithoutPandas:
    """pyarrow imports pandas, if it is installed, when the loop first converts a column."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)


def _peak_bytes() -> int:
    """`ru_maxrss` would count the parent's memory too."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) << 10


if __name__ == "__main__":
    if sys.argv[1] == "no pandas":
        sys.meta_path.insert(0, _WithoutPandas)
    {"by_hand": by_hand, "command": command}[sys.argv[2]](*sys.argv[3:])
    print(time.process_time(), _peak_bytes())
