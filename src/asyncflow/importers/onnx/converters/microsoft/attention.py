"""The fused forms of attention. Heads are `[batch, head, position, size]`."""

from itertools import pairwise
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import UnsupportedError
from asyncflow.importers.common import layers
from asyncflow.importers.common.arrays import along
from asyncflow.importers.common.operands import astype, product, same
from asyncflow.importers.onnx.converters.attention import as_heads, merged_heads, rotated
from asyncflow.importers.onnx.converters.microsoft.quantised import scaled_matmul
from asyncflow.importers.onnx.registry import MICROSOFT, converts
from asyncflow.importers.onnx.values import moved, part
from asyncflow.ir import INT64

_MASKED = -10000.0


def _refuse(**features: Any) -> None:
    for name, value in features.items():
        if value is not None and not (isinstance(value, int | str) and value in (0, "NONE")):
            raise UnsupportedError(f"'{name}' is not supported; export the model without it")


def _scores(query: Any, key: Any, scale: float) -> Any:
    return ops.matmul(query, moved(key, 3, 2)) * (scale or 1 / np.sqrt(astype(query.shape[3], query.dtype)))


def _padding(mask: Any, batch: Any, total: Any) -> Any:
    """Which keys a mask keeps: it holds flags, or each row's end and then perhaps its start."""
    if mask.ndim == 4:
        raise UnsupportedError("a mask of rank 4 is not supported; give it as the attention bias")
    if mask.ndim > 1:
        return ops.expand_dims(mask > 0, axes=(1, 2) if mask.ndim == 2 else (1,))
    keys, ends = ops.iota(total), along(part(mask, 0, batch), 0, 4)
    if same(mask.shape[0] == batch, 1):
        return keys < ends
    starts = part(ops.pad(mask, np.zeros((), mask.dtype), 0, batch, mode="constant"), batch, 2 * batch)
    return (keys < ends) & ((keys >= along(starts, 0, 4)) | (mask.shape[0] != 2 * batch))


def _attend(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    bias: Any,
    past: Any,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
) -> tuple[Any, Any]:
    """The result, and the scores. `past` is how many of the keys come before the first query."""
    scores, total = _scores(query, key, scale), key.shape[2]
    scores = scores if bias is None else scores + bias
    if mask is not None:
        scores = scores + astype(
            np.where(_padding(mask, query.shape[0], total), 0.0, mask_filter_value), scores.dtype
        )
    if unidirectional:
        # A lone query sees every key, even when they aren't its own past.
        seen = (ops.iota(total) <= along(ops.iota(query.shape[2]) + past, 0, 2)) | (query.shape[2] == 1)
        scores = np.where(seen, scores, np.finfo(scores.dtype).min)
    return merged_heads(ops.matmul(layers.softmax(scores), value)), scores


def _self_attention(
    projected: Any,
    mask: Any,
    past: Any,
    bias: Any,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **settings: Any,
) -> Any:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    sizes = qkv_hidden_sizes or [projected.shape[2] // 3] * 3
    query, key, value = (
        as_heads(part(projected, sum(sizes[:at]), sum(sizes[: at + 1])), num_heads) for at in range(3)
    )
    if past is not None:
        key, value = (
            ops.concatenate(ops.take(past, at, axis=0), new, axis=2) for at, new in enumerate((key, value))
        )
    result, _ = _attend(query, key, value, mask, bias, 0 if past is None else past.shape[3], **settings)
    return result, np.stack([key, value]) if same(sizes[1] == sizes[2], 1) else None


@converts("Attention", domain=MICROSOFT, widens=True)
def attention(
    x: Any,
    weights: Any,
    shift: Any = None,
    mask: Any = None,
    past: Any = None,
    bias: Any = None,
    past_sequence_length: Any = None,
    **attributes: Any,
) -> Any:
    projected = ops.matmul(x, weights)
    return _self_attention(projected if shift is None else projected + shift, mask, past, bias, **attributes)


@converts("QAttention", domain=MICROSOFT)
def quantised_attention(
    x: Any,
    weights: Any,
    shift: Any,
    x_scale: Any,
    weight_scale: Any,
    mask: Any = None,
    x_zero: Any = None,
    weight_zero: Any = None,
    past: Any = None,
    **attributes: Any,
) -> Any:
    projected = scaled_matmul(x, weights, x_scale, weight_scale, x_zero, weight_zero, shift)
    return _self_attention(projected, mask, past, None, **attributes)


@converts("MultiHeadAttention", domain=MICROSOFT, widens=True)
def multi_head_attention(
    query: Any,
    key: Any = None,
    value: Any = None,
    shift: Any = None,
    mask: Any = None,
    bias: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    past_sequence_length: Any = None,
    cache_indirection: Any = None,
    *,
    num_heads: int,
    **settings: Any,
) -> Any:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    # Keys that come as heads are a cache, which has its bias already.
    shifted = 1 if key is not None and key.ndim == 4 else 3
    if key is None:
        parts = [moved(ops.take(query, at, axis=3), 2, 1) for at in range(3)]
    elif value is None:
        parts = [as_heads(query, num_heads), *(moved(ops.take(key, at, axis=3), 2, 1) for at in range(2))]
    else:
        parts = [x if x.ndim == 4 else as_heads(x, num_heads) for x in (query, key, value)]
    start = 0
    for at in range(shifted if shift is not None else 0):
        size = parts[at].shape[3]
        parts[at] = parts[at] + ops.reshape(part(shift, start, start + num_heads * size), num_heads, 1, size)
        start = start + num_heads * size
    query, key, value = parts
    if past_key is not None:
        key, value = ops.concatenate(past_key, key, axis=2), ops.concatenate(past_value, value, axis=2)
    result, scores = _attend(
        query, key, value, mask, bias, 0 if past_key is None else past_key.shape[2], **settings
    )
    return result, key, value, scores


def _rotated(heads: Any, positions: Any, cosines: Any, sines: Any, interleaved: int, width: Any = 0) -> Any:
    """`positions` is `[batch, position]`. Only the first `width` of each head's elements turn."""
    cos, sin = (ops.take(table, positions, axis=0) for table in (cosines, sines))
    return rotated(heads, cos, sin, interleaved, width // 2 if width else cosines.shape[1])


@converts("RotaryEmbedding", domain=MICROSOFT, widens=True)
def rotary_embedding(
    x: Any,
    positions: Any,
    cosines: Any,
    sines: Any,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Any:
    _refuse(is_packed_batching=is_packed_batching, scale=int(scale != 1))
    heads = x if x.ndim == 4 else as_heads(x, num_heads or x.shape[2] // (2 * cosines.shape[1]))
    # A single position is the first token's.
    steps = ops.iota(heads.shape[2]) * astype(product(positions.shape) == 1, INT64)
    positions = (ops.reshape(positions, 1, -1) if positions.ndim < 2 else positions) + steps
    result = _rotated(heads, positions, cosines, sines, interleaved, rotary_embedding_dim)
    return result if x.ndim == 4 else merged_heads(result)


@converts("GroupQueryAttention", domain=MICROSOFT, widens=True)
def group_query_attention(
    query: Any,
    key: Any,
    value: Any,
    past_key: Any,
    past_value: Any,
    last_positions: Any,
    total_length: Any,
    cosines: Any = None,
    sines: Any = None,
    position_ids: Any = None,
    bias: Any = None,
    head_sink: Any = None,
    *later_inputs: Any,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    **others: Any,
) -> Any:
    _refuse(**{name: given for name, given in others.items() if not name.endswith("epsilon")})
    _refuse(**{f"input {12 + at}": given for at, given in enumerate(later_inputs)})
    if key is None:
        packed = as_heads(query, num_heads + 2 * kv_num_heads)
        edges = np.cumsum([0, num_heads, kv_num_heads, kv_num_heads])
        query, key, value = (part(packed, start, stop, 1) for start, stop in pairwise(edges))
    else:
        query, key, value = (
            as_heads(query, num_heads),
            as_heads(key, kv_num_heads),
            as_heads(value, kv_num_heads),
        )
    batch, _, length, size = query.shape
    total, ends = (
        ops.reshape(astype(total_length, INT64)),
        ops.reshape(astype(last_positions, INT64), -1, 1) + 1,
    )
    # A first prompt starts at zero, and may be padded on the right. Later tokens end each row's cache.
    is_prompt = total == length
    places = np.where(is_prompt, 0, ends - length) + ops.iota(length)
    if do_rotary:
        turns = places
        if position_ids is not None:
            turns = np.where(
                is_prompt, ops.take(ops.reshape(position_ids, -1), 0, axis=0) + places, position_ids
            )
        query, key = (_rotated(x, turns, cosines, sines, rotary_interleaved) for x in (query, key))
    key, value = _cached(past_key, key, places, total), _cached(past_value, value, places, total)

    grouped = ops.reshape(query, batch, kv_num_heads, num_heads // kv_num_heads * length, size)
    scores = ops.reshape(_scores(grouped, key, scale), batch, num_heads, length, key.shape[2])
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    if bias is not None:
        spare = np.maximum(key.shape[2] - bias.shape[3], 0)
        widths = [0] * 7 + [spare]
        scores = scores + part(
            ops.pad(bias, np.zeros((), bias.dtype), *widths, mode="constant"), 0, key.shape[2]
        )
    keys, own = ops.iota(key.shape[2]), ops.expand_dims(places, axes=(1, 3))
    seen = keys < ops.expand_dims(ends, axes=(1, 3))
    seen = seen & (keys <= own) if causal else seen
    seen = seen & (keys > own - local_window_size) if local_window_size > 0 else seen
    weights = _softmax_with_sink(
        np.where(seen, scores, np.finfo(scores.dtype).min), head_sink, smooth_softmax > 0
    )
    result = ops.matmul(ops.reshape(weights, *grouped.shape[:3], key.shape[2]), value)
    return merged_heads(ops.reshape(result, batch, num_heads, length, value.shape[3])), key, value


def _cached(past: Any, new: Any, places: Any, total: Any) -> Any:
    """The cache, grown to `total` if it is shorter, with the new tokens at their places and zeros after."""
    past = part(new, 0, 0, 2) if past is None else past
    growth = np.maximum(total - past.shape[2], 0)
    grown = ops.pad(past, np.zeros((), past.dtype), 0, 0, 0, 0, 0, growth, 0, 0, mode="constant")
    offsets = along(ops.iota(grown.shape[2]), 2, 4) - ops.expand_dims(part(places, 0, 1), axes=(2, 3))
    written = ops.take_along_axis(new, np.minimum(np.maximum(offsets, 0), new.shape[2] - 1), axis=2)
    return np.where(offsets < 0, grown, np.where(offsets < new.shape[2], written, 0))


def _softmax_with_sink(scores: Any, sinks: Any, is_smooth: bool) -> Any:
    """A sink is one more score per head, which takes a share of the weight and has no value."""
    if sinks is None and not is_smooth:
        return layers.softmax(scores)
    sinks = np.zeros((), scores.dtype) if sinks is None else along(sinks, 1, 4)
    peak = np.maximum(ops.reduce_max(scores, axes=(3,), keepdims=True), sinks)
    powers = np.exp(scores - peak)
    return powers / (ops.reduce_sum(powers, axes=(3,), keepdims=True) + np.exp(sinks - peak))
