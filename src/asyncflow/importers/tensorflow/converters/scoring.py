"""Losses, and the decoding of class scores."""

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import cast, vector
from asyncflow.importers.tensorflow.converters.sparse import from_rows
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import checked, like, nonnegative, with_rank, with_shape
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import INT64
from asyncflow.ops.models.labels import ctc_beam_search


def _row_sums(x: Tensor) -> Tensor:
    return ops.reduce_sum(x, axes=(1,), keepdims=False)


def _picked(rows: Tensor, columns: Tensor) -> Tensor:
    return ops.take_along_axis(rows, ops.expand_dims(columns, axes=(1,)), axis=1)


@converts("L2Loss")
def l2_loss(x: Tensor) -> Tensor:
    return ops.reduce_sum(x * x, axes=None, keepdims=False) * like(0.5, x)


@converts("SoftmaxCrossEntropyWithLogits")
def cross_entropy(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    logs = layers.log_softmax(logits)
    return {"loss": -_row_sums(labels * logs), "backprop": np.exp(logs) - labels}


@converts("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    logs = layers.log_softmax(with_rank(logits, 2))
    labels = nonnegative(with_shape(labels, logs.shape[:1]), "a label")
    chosen = layers.one_hot(labels, logs.shape[1], like(1, logs), like(0, logs))
    return {"loss": -_row_sums(_picked(logs, labels)), "backprop": np.exp(logs) - chosen}


@converts("InTopKV2")
def in_top_k(scores: Tensor, targets: Tensor, k: Tensor) -> Tensor:
    """False for a target that is out of range, and in a row that isn't finite."""
    scores = with_rank(scores, 2)
    targets = cast(with_shape(targets, scores.shape[:1]), INT64)
    exists = (targets >= 0) & (targets < scores.shape[1])
    better = _row_sums(cast(scores > _picked(scores, np.where(exists, targets, 0)), INT64))
    return exists & ops.reduce_all(np.isfinite(scores), axes=(1,), keepdims=False) & (better < k)


@converts("InTopK")
def in_top_k_v1(scores: Tensor, targets: Tensor, *, k: int) -> Tensor:
    return in_top_k(scores, targets, k)


@converts("CTCGreedyDecoder")
def decode_greedily(
    logits: Tensor, lengths: Tensor, *, merge_repeated: bool = False, blank_index: int = -1
) -> dict[str, Tensor]:
    """`logits` are `[time, batch, classes]`. The labels come as the three parts of a sparse tensor."""
    logits = ops.transpose(logits, axes=(1, 0, 2))
    batch, steps, classes = logits.shape
    lengths = checked(with_shape(lengths, (batch,)), lengths <= steps, "a sequence is longer than the logits")
    is_live = ops.iota(steps) < ops.expand_dims(lengths, axes=(1,))
    labels = ops.argmax(logits, axis=2, keepdims=False)
    is_kept = is_live & (labels != (blank_index + classes if blank_index < 0 else blank_index))
    if merge_repeated:
        before = ops.take(labels, ops.iota(steps) - 1, axis=1)
        is_kept = is_kept & ((labels != before) | (ops.iota(steps) == 0))
    places = ops.argwhere(is_kept)
    rows, times = ops.take(places, 0, axis=1), ops.take(places, 1, axis=1)
    so_far = ops.cumsum(cast(is_kept, INT64), axis=1)
    best = np.where(is_live, ops.reduce_max(logits, axes=(2,), keepdims=False), 0)
    return {
        "decoded_indices": np.stack([rows, ops.gather(so_far, rows, times) - 1], axis=1),
        "decoded_values": ops.gather(labels, rows, times),
        "decoded_shape": vector([batch, ops.reduce_max(so_far, axes=None, keepdims=False)]),
        "log_probability": -ops.reduce_sum(best, axes=(1,), keepdims=True),
    }


@converts("CTCBeamSearchDecoder")
def decode_by_beam(
    logits: Tensor, lengths: Tensor, *, beam_width: int, top_paths: int, merge_repeated: bool = True
) -> dict[str, Tensor]:
    bounded(top_paths, "top_paths")
    scores = layers.log_softmax(ops.transpose(logits, axes=(1, 0, 2)))
    labels, counts, totals = ctc_beam_search(
        scores, lengths, width=beam_width, paths=top_paths, merge=merge_repeated
    )
    indices, _, shapes = zip(*(from_rows(None, counts[:, path]) for path in range(top_paths)))
    return {
        "decoded_indices": indices,
        "decoded_values": [ops.gather(labels, at[:, 0], path, at[:, 1]) for path, at in enumerate(indices)],
        "decoded_shape": shapes,
        "log_probability": totals,
    }
