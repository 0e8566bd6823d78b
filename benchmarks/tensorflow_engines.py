"""A SavedModel's call in each engine. As a script, it prints a first answer and its peak memory."""

import pickle
import sys
from collections.abc import Callable
from typing import Any


def _inputs(model: str, batch: int) -> Any:
    with open(f"{model}/inputs{batch}.pickle", "rb") as file:
        return pickle.load(file)


def asyncflow(model: str, batch: int, threads: int) -> Callable[[], Any]:
    import asyncflow as af

    function, inputs = af.load(model, threads=threads)["serving_default"], _inputs(model, batch)
    return lambda: function(**inputs)


def signature(model: str, batch: int, threads: int) -> Callable[[], Any]:
    """The usual way. Its inputs are made tensors beforehand, and its results are left as tensors."""
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    loaded = tf.saved_model.load(model)
    inputs = {name: tf.constant(value) for name, value in _inputs(model, batch).items()}
    return lambda: loaded.signatures["serving_default"](**inputs)


def session(model: str, batch: int, threads: int) -> Callable[[], Any]:
    """A leaner way: a prepared call of a session over the saved graph."""
    import tensorflow as tf

    v1 = tf.compat.v1
    config = v1.ConfigProto(intra_op_parallelism_threads=threads, inter_op_parallelism_threads=threads)
    opened, inputs = v1.Session(graph=v1.Graph(), config=config), _inputs(model, batch)
    with opened.graph.as_default():
        ends = v1.saved_model.load(opened, ["serve"], model).signature_def["serving_default"]
    feeds, fetches = [ends.inputs[name].name for name in inputs], [end.name for end in ends.outputs.values()]
    call = opened.make_callable(fetches, feeds)
    return lambda: call(*inputs.values())


if __name__ == "__main__":
    engine, model, threads = sys.argv[1:]
    (answer,) = globals()[engine](model, 1, int(threads))().values()
    print(float(answer[0, 0]), flush=True)
    with open("/proc/self/status") as status:
        print(next(line.split()[1] for line in status if line.startswith("VmHWM")))
