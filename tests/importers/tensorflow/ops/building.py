"""How cases are written, and how TensorFlow answers them."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import ml_dtypes
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tests.importers.tensorflow.ops.graphs import FORMS, Call, Graph

v1, raw = tf.compat.v1, tf.raw_ops
FLOATS = ("float32", "float64", "float16", ml_dtypes.bfloat16)
INTEGERS = ("int32", "int64", "int8", "uint8", "int16")
# One of each way that elements are stored, for ops that only move them.
ELEMENTS = ("float32", "int64", "bool", "string", "complex64")

# A session runs the graph as it is, with no rewriting.
_CONFIG = v1.ConfigProto(inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1)
_CONFIG.graph_options.rewrite_options.disable_meta_optimizer = True
_CONFIG.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0


@dataclass(frozen=True)
class Case:
    name: str
    # From a placeholder for each input to the results, in any structure.
    build: Callable
    inputs: list
    fails: bool = False
    tolerance: float | None = None
    has_batch: bool = True
    # Without ranks, TensorFlow's shape inference leaves all judgement to its kernels.
    has_ranks: bool = True
    version: int | None = None
    takes_any_rank: bool = True

    def failing(self):
        """TensorFlow refuses these inputs, and so must we."""
        return replace(self, fails=True)

    def within(self, tolerance):
        return replace(self, tolerance=tolerance)

    def never_empty(self):
        """For where TensorFlow crashes on an empty batch, or its answer means nothing."""
        return replace(self, has_batch=False)

    def of_version(self, version):
        """For an op that later versions of the format have dropped."""
        return replace(self, version=version)

    def needing_ranks(self):
        """Where the rank decides what the op means, we assume the usual one, and check it at run time."""
        return replace(self, takes_any_rank=False)

    @cached_property
    def traced(self):
        with tf.Graph().as_default() as graph:
            if self.version:
                tf.import_graph_def(v1.GraphDef(versions={"producer": self.version}))
            shapes = [[None] * x.ndim if self.has_ranks else None for x in self.inputs]
            make = raw.PlaceholderV2 if self.name == "PlaceholderV2" else raw.Placeholder
            fed = [make(dtype=x.dtype, shape=shapes[at], name=f"x{at}") for at, x in enumerate(self.inputs)]
            results = tf.nest.flatten(self.build(*fed), expand_composites=True)
            for at, result in enumerate(results):
                tf.identity(result, f"y{at}")
        return graph, len(results)

    def answered(self):
        graph, count = self.traced
        calls = [Call(self.inputs, self._answers(self.inputs))]
        if self.has_batch and not self.fails and self.inputs and self.inputs[0].ndim:
            batch = self.inputs[0].shape[:1]
            empty = [x[:0] if x.shape[:1] == batch else x for x in self.inputs]
            with suppress(tf.errors.OpError):  # These inputs don't share a batch, or the op needs elements.
                calls.append(Call(empty, self._answers(empty)))
        return Graph(
            _as_exported(graph), count, calls, self.tolerance, FORMS if self.takes_any_rank else FORMS[:-1]
        )

    def _answers(self, inputs):
        graph, count = self.traced
        feeds = {f"x{at}:0": x for at, x in enumerate(inputs)}
        with v1.Session(graph=graph, config=_CONFIG) as session:
            session.run(graph.get_collection(v1.GraphKeys.TABLE_INITIALIZERS))
            try:
                results = session.run([f"y{at}:0" for at in range(count)], feeds)
            except tf.errors.OpError as error:
                if self.fails and "No OpKernel" not in error.message:
                    return None
                raise
        assert not self.fails, f"TensorFlow gives {results}"
        return [np.array(x, object) if isinstance(x, bytes) else np.array(x) for x in results]


def _as_exported(graph):
    """As a SavedModel has it: with no attribute at its default, and results known by their names."""
    definition = graph.as_graph_def()
    for node in (*definition.node, *(node for f in definition.library.function for node in f.node_def)):
        for attribute in getattr(op_def_registry.get(node.op), "attr", ()):
            if attribute.name in node.attr and node.attr[attribute.name] == attribute.default_value:
                del node.attr[attribute.name]
    for node in definition.node:
        node.input[:] = [_by_name(graph, edge) for edge in node.input]
    return definition.SerializeToString(deterministic=True)


def _by_name(graph, edge):
    name, _, position = edge.partition(":")
    if name.startswith("^") or len((source := graph.get_operation_by_name(name)).op_def.output_arg) == 1:
        return edge
    outputs = []
    for group in source.op_def.output_arg:
        count = source.get_attr(group.number_attr) if group.number_attr else 1
        count = len(source.get_attr(group.type_list_attr)) if group.type_list_attr else count
        outputs += [f"{name}:{group.name}:{at}" for at in range(count)]
    return outputs[int(position or 0)]


def graph(name, build, *inputs):
    return Case(name, build, list(inputs))


def op(name, /, *operands, **attributes):
    """One op. An array is fed, a tuple is a list of operands, and anything else is a constant."""

    def build(*fed):
        placeholders = iter(fed)

        def given(operand):
            if isinstance(operand, tuple):
                return [given(item) for item in operand]
            return next(placeholders) if isinstance(operand, np.ndarray) else operand

        return apply(name, *map(given, operands), **attributes)

    flat = [item for operand in operands for item in (operand if isinstance(operand, tuple) else [operand])]
    return Case(name, build, [item for item in flat if isinstance(item, np.ndarray)], has_ranks=False)


def apply(name, /, *operands, **attributes):
    return getattr(raw, name).__wrapped__(*operands, **attributes)


def _array_of(dtype):
    return lambda values: np.array(values, dtype)


f32, f64, i32, i64, flags = map(_array_of, ("float32", "float64", "int32", "int64", "bool"))


def texts(values):
    encode = np.frompyfunc(lambda text: text.encode() if isinstance(text, str) else text, 1, 1)
    return np.array(encode(np.array(values, object)), object)


class Numbers:
    """Random arrays. Each family of cases has its own, so that a new case changes few others."""

    def __init__(self, seed):
        self.random = np.random.default_rng(zlib.crc32(seed.encode()))

    def __call__(self, *shape, dtype="float32"):
        if dtype == "string":
            return texts(self.below(50, *shape).astype(str))
        kind = np.dtype(dtype).kind
        if kind in "biu":
            return np.array(self.random.integers(-9 * (kind == "i"), 2 if kind == "b" else 10, shape), dtype)
        real, imaginary = self.random.standard_normal((2, *shape))
        return np.array(real + 1j * imaginary if kind == "c" else real, dtype)

    def between(self, low, high, *shape, dtype="float32"):
        return np.array(self.random.uniform(low, high, shape), dtype)

    def below(self, high, *shape, dtype="int32"):
        return np.array(self.random.integers(0, high, shape), dtype)
