"""The cases, with TensorFlow's answers, for the tests that run without it.

`python -m tests.importers.tensorflow.ops.recording` records them again.
"""

import lzma
from pathlib import Path

import msgpack
import numpy as np

from asyncflow.ir.dtypes import DTYPES, dtype_name
from asyncflow.ir.stored import tensor_bytes, tensor_from_bytes
from tests.importers.tensorflow.ops.graphs import Call, Graph

RECORDED = Path(__file__).with_name("answers.msgpack.xz")


def _packed(array):
    return msgpack.ExtType(
        0, msgpack.packb([dtype_name(array.dtype), array.shape, bytes(tensor_bytes(array))])
    )


def _unpacked(code, data):
    dtype, shape, content = msgpack.unpackb(data)
    return tensor_from_bytes(DTYPES[dtype], shape, np.frombuffer(content, np.uint8))


def recorded():
    rows = msgpack.unpackb(lzma.decompress(RECORDED.read_bytes()), ext_hook=_unpacked)
    graphs = {name: Graph(*row) for name, row in rows.items()}
    return {
        name: graph._replace(calls=[Call(*call) for call in graph.calls]) for name, graph in graphs.items()
    }


def record():
    from tests.importers.tensorflow import conftest  # noqa: F401 (it chooses TensorFlow's kernels)
    from tests.importers.tensorflow.ops.catalogue import all_cases

    graphs = {name: case.answered() for name, case in all_cases().items()}
    RECORDED.write_bytes(lzma.compress(msgpack.packb(graphs, default=_packed)))


if __name__ == "__main__":
    record()
