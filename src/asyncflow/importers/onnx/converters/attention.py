"""Attention and rotary embeddings. Heads are `[batch, head, position, size]`.

The standard gives both a function body, but several releases of the `onnx` package hold a wrong one.
"""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.arrays import along
from asyncflow.importers.common.operands import astype, same
from asyncflow.importers.onnx.registry import NodeUse, chosen, converts
from asyncflow.importers.onnx.tensors import dtype_of
from asyncflow.importers.onnx.values import moved, part
from asyncflow.ops.rules import require


def as_heads(x: Any, count: Any) -> Any:
    return moved(ops.reshape(x, *x.shape[:2], count, x.shape[2] // count), 2, 1)


def merged_heads(x: Any) -> Any:
    batch, count, length, size = x.shape
    return ops.reshape(moved(x, 1, 2), batch, length, count * size)


def rotated(heads: Any, cosines: Any, sines: Any, interleaved: int, half: Any) -> Any:
    """The tables are `[batch, position, angle]`. Only the first `2 * half` of a head's elements turn."""
    cos, sin = (ops.expand_dims(part(table, 0, half), axes=(1,)) for table in (cosines, sines))
    if interleaved:
        a, b = (ops.slice_axis(heads, start, 2 * half, axis=3, step=2) for start in (0, 1))
    else:
        a, b = part(heads, 0, half), part(heads, half, 2 * half)
    turned = np.stack([a * cos - b * sin, b * cos + a * sin], axis=4 if interleaved else 3)
    turned = ops.reshape(turned, *heads.shape[:3], 2 * half)
    if same(heads.shape[3] == 2 * half, 1):
        return turned
    return ops.concatenate(turned, part(heads, 2 * half, heads.shape[3]), axis=3)


@converts("RotaryEmbedding", since=23, widens=True)
def rotary_embedding(
    x: Any,
    cosines: Any,
    sines: Any,
    positions: Any = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Any:
    require(x.ndim == 4 or num_heads, "an input of rank 3 needs num_heads")
    heads = x if x.ndim == 4 else as_heads(x, num_heads)
    if positions is not None:
        cosines, sines = (ops.take(table, positions, axis=0) for table in (cosines, sines))
    result = rotated(heads, cosines, sines, interleaved, (rotary_embedding_dim or heads.shape[3]) // 2)
    return result if x.ndim == 4 else merged_heads(result)


@converts("Attention", since=23, widens=True)
def attention(
    node: NodeUse,
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    lengths: Any = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> Any:
    is_merged = query.ndim == 3
    if is_merged:
        require(q_num_heads and kv_num_heads, "inputs of rank 3 need q_num_heads and kv_num_heads")
        query, key, value = map(as_heads, (query, key, value), (q_num_heads, kv_num_heads, kv_num_heads))
    require((past_key is None) == (past_value is None), "past_key and past_value must come together")
    # How many keys come before the first query.
    before = 0 if lengths is None else along(lengths, 0, 4) - query.shape[2]
    if past_key is not None:
        key, value = ops.concatenate(past_key, key, axis=2), ops.concatenate(past_value, value, axis=2)
        before = past_key.shape[2]

    factor = 1 / np.sqrt(astype(query.shape[3], query.dtype)) if scale is None else scale
    raw = _by_groups(query, moved(key, 3, 2)) * factor
    scores = capped = softcap * np.tanh(raw / softcap) if softcap > 0 else raw
    keys, own = ops.iota(key.shape[2]), along(ops.iota(query.shape[2]), 0, 2) + before
    reach = 0 if is_causal else right_window_size
    allowed = [keys <= own + reach] if reach >= 0 else []
    allowed += [keys >= own - left_window_size] if left_window_size >= 0 else []
    allowed += [] if lengths is None else [keys < along(lengths, 0, 4)]
    if mask is not None and mask.dtype == bool:
        allowed.append(_lengthened(mask, key.shape[2], False))
    elif mask is not None:
        scores = scores + _lengthened(astype(mask, scores.dtype), key.shape[2], -np.inf)
    for seen in allowed:
        scores = np.where(seen, scores, -np.inf)

    precise = astype(scores, dtype_of(softmax_precision)) if softmax_precision else scores
    # A causal mask alone leaves every query a key.
    may_see_none = mask is not None or lengths is not None or left_window_size >= 0
    weights = astype(_softmax_or_zeros(precise) if may_see_none else layers.softmax(precise), scores.dtype)
    result = _by_groups(weights, astype(value, weights.dtype))
    stage = chosen(dict(enumerate([raw, capped, scores, weights])), qk_matmul_output_mode, "its mode")
    return merged_heads(result) if is_merged else result, key, value, stage if node.wants(3) else None


def _by_groups(x: Any, shared: Any) -> Any:
    """The product of each head with its group's head of `shared`, which is not copied."""
    (batch, count, length, size), groups = x.shape, shared.shape[1]
    if same(count == groups, 1):
        return ops.matmul(x, shared)
    product = ops.matmul(ops.reshape(x, batch, groups, count // groups * length, size), shared)
    return ops.reshape(product, batch, count, length, shared.shape[3])


def _lengthened(mask: Any, total: Any, fill: Any) -> Any:
    if same(mask.shape[-1] == total, 1):
        return mask
    widths = [0] * (2 * mask.ndim - 1) + [total - mask.shape[-1]]
    return ops.pad(mask, np.array(fill, mask.dtype), *widths, mode="constant")


def _softmax_or_zeros(scores: Any) -> Any:
    wide = layers.widened(scores)
    peak = ops.reduce_max(wide, axes=(-1,), keepdims=True)
    is_empty = peak == -np.inf
    powers = np.exp(wide - np.where(is_empty, 0, peak))
    total = np.where(is_empty, 1, ops.reduce_sum(powers, axes=(-1,), keepdims=True))
    return astype(powers / total, scores.dtype)
