"""Functions called with arguments whose kind, order, size and layout vary."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pandas as pd

X = np.array([0.5, -1.0, 2.0, 3.5])
M = np.arange(12.0).reshape(3, 4)


def case_batches_including_one_and_none(wrap):
    @wrap
    def mean_square(batch):
        if len(batch) == 0:
            return np.zeros(batch.shape[1])
        return (batch**2).sum(axis=0) / len(batch)

    return [mean_square(M[:n]) for n in (3, 2, 1, 0, 3)]


def case_squeeze_and_broadcast_at_size_one(wrap):
    centre = wrap(lambda x, offset: np.squeeze(x - offset))
    return [centre(M, M * 2), centre(M, M[:1]), centre(M[:1], X), centre(M[:, :1], M[:, 1:2])]


def case_sequence_length_drives_python(wrap):
    @wrap
    def discounted(rewards):
        total = 0.0
        for t in reversed(range(len(rewards))):
            total = rewards[t] + 0.9 * total
        return total, rewards[len(rewards) // 2] / len(rewards) ** 0.5

    return [discounted(np.arange(1.0, n + 1)) for n in (4, 5, 1, 8, 4)]


def case_transposed_and_strided_inputs(wrap):
    flatten = wrap(lambda m: (m.reshape(-1) * np.arange(m.size), m @ m[0]))
    square = np.arange(16.0).reshape(4, 4)
    layouts = [square, square.T, np.asfortranarray(square), square[::-1], np.broadcast_to(X, (4, 4))]
    return [flatten(m) for m in layouts]


def case_flattened_in_memory_order(wrap):
    pack = wrap(lambda m: np.ravel(m, order="K") * 2)
    return [pack(M), pack(np.asfortranarray(M)), pack(M.reshape(4, 3).T), pack(M)]


def case_single_sample_or_batch(wrap):
    @wrap
    def score(x):
        scores = np.atleast_2d(x) @ X
        return scores[0] if x.ndim == 1 else scores

    return [score(X), score(M), score(M[:1]), score(M[2]), score(np.stack([M, M]))]


def case_images_of_several_dtypes(wrap):
    @wrap
    def normalise(image):
        if np.issubdtype(image.dtype, np.integer):
            return image / np.iinfo(image.dtype).max
        return image * 0.5

    return [normalise(M.astype(kind)) for kind in (np.uint8, np.float32, np.uint16, np.float64, bool)]


def case_python_and_numpy_scalars(wrap):
    scale = wrap(lambda x, k: x * k)
    counts = np.array([1, 100, 200], dtype=np.uint8)
    return [scale(counts, k) for k in (2, 2.0, True, np.int64(2), np.float32(2), np.array(2), 1)]


def case_feature_dict_order(wrap):
    assemble = wrap(lambda features: (np.column_stack(list(features.values())), list(features)))
    ordered = OrderedDict(age=X, income=X * 10)
    out = [assemble({"age": X, "income": X * 10}), assemble({"income": X * 10, "age": X}), assemble(ordered)]
    ordered.move_to_end("age")
    return [*out, assemble(ordered)]


def case_keyword_order(wrap):
    @wrap
    def ranked(**terms):
        return sum(value / rank for rank, value in enumerate(terms.values(), 1))

    return [ranked(a=X, b=X**2), ranked(b=X**2, a=X), ranked(a=X, c=X + 1, b=X**2)]


def case_positional_keyword_and_default(wrap):
    @wrap
    def affine(x, scale=2.0, *, shift=0.0):
        return x * scale + shift

    return [affine(X), affine(X, 3.0), affine(shift=3.0, x=X), affine(X, shift=1.0, scale=5.0), affine(X)]


def case_list_or_tuple_as_index(wrap):
    pick = wrap(lambda m, where: m[where] * 2)
    return [pick(M, (0, 2)), pick(M, [0, 2]), pick(M, (1, 1)), pick(M, [1, 1])]


def case_list_is_ensemble_and_tuple_is_weighted(wrap):
    @wrap
    def combine(inputs):
        if isinstance(inputs, tuple):
            values, weights = inputs
            return values * weights
        return sum(inputs) / len(inputs)

    return [combine([X, X + 1]), combine((X, X + 1)), combine([X]), combine([X, X, X + 3])]


def case_namedtuples_with_swapped_fields(wrap):
    Box = namedtuple("Box", "width height")
    Shape = namedtuple("Shape", "height width")

    @wrap
    def widen(size):
        return size._replace(width=size.width * 2)

    return [widen(size)._asdict() for size in (Box(X, X + 5), Shape(X, X + 5), Box(X + 1, X))]


def case_optional_mask(wrap):
    @wrap
    def average(x, mask=None):
        if mask is None:
            return x.mean()
        return (x * mask).sum() / mask.sum()

    return [average(X), average(X, X > 0), average(X, None), average(X, mask=X < 1)]


def case_mutable_default_history(wrap):
    def offset(x, history=[]):  # noqa: B006
        history.append(len(x))
        return x + sum(history)

    shifted = wrap(offset)
    return [shifted(X), shifted(X), shifted(X[:2]), list(offset.__defaults__[0])]


def case_default_array_edited_later(wrap):
    class_weights = np.ones(4)

    @wrap
    def weighted(loss, weights=class_weights):
        return (loss * weights).sum()

    out = [weighted(X)]
    class_weights[3] = 10.0
    return [*out, weighted(X), weighted(X, np.arange(4.0)), weighted(X)]


def case_batch_dict_gains_and_loses_keys(wrap):
    @wrap
    def prepare(batch):
        label = batch.pop("label")
        batch["scaled"] = batch["image"] / 4
        return batch["scaled"].sum() - label

    batches = [{"image": X + i, "label": float(i)} for i in range(3)]
    return [*[prepare(batch) for batch in batches], *batches]


def case_nested_parameters_trained(wrap):
    @wrap
    def step(params, x, y, lr):
        error = x @ params["dense"][0] + params["dense"][1] - y
        w = params["dense"][0] - lr * x.T @ error / len(x)
        b = params["dense"][1] - lr * error.mean()
        return {**params, "dense": [w, b], "steps": params["steps"] + 1}, np.mean(error**2)

    params, out = {"dense": [np.zeros(4), 0.0], "steps": 0, "name": "probe"}, []
    for epoch in range(5):
        params, loss = step(params, M, M @ X, 0.005 / (1 + epoch))
        out.append(loss)
    return [*out, params]


def case_same_array_passed_twice(wrap):
    @wrap
    def kernel(a, b):
        gram = a @ b.T
        return gram + np.eye(len(a)) if a is b else gram  # Jitter only the training kernel.

    return [kernel(M, M), kernel(M, M.copy()), kernel(M, M + 1), kernel(M, M)]


def case_strings_choose_and_label(wrap):
    @wrap
    def metric(x, name, split="train"):
        value = np.abs(x).mean() if name.lower() == "mae" else np.sqrt(np.mean(x**2))
        return {f"{split}/{name}": value, "note": f"{len(x)} rows"}

    return [metric(X, "mae"), metric(X, "RMSE"), metric(X[:3], "MAE", "val"), metric(X[:2], "mae")]


def case_static_values_that_compare_equal(wrap):
    @dataclass(frozen=True)
    class Split:
        size: int | float

    @wrap
    def double(x):
        return x * 2

    def take(x, split):
        n = int(len(x) * split.size) if isinstance(split.size, float) else split.size
        return double(x[:n])

    take = wrap(take, static=["split"])
    return [take(X, Split(size)) for size in (1, 1.0, 0.5, 2, 1)]


def case_static_axes_and_shapes(wrap):
    pool = wrap(lambda x, shape, axis: x.reshape(shape).max(axis=axis), static=["shape", "axis"])
    settings = [((3, 4), -1), ((3, 4), -2), ((2, 3, 2), (0, 2)), ((-1, 2), None), ((4, 3), -1)]
    return [pool(M, shape, axis=axis) for shape, axis in settings]


def case_series_align_by_label(wrap):
    change = wrap(lambda new, old: np.asarray(new - old))
    before = pd.Series(X, index=list("abcd"))
    after = before * 2
    return [change(after, before), change(after, before[::-1]), change(after.to_numpy(), X[::-1])]


def case_dataframe_arguments(wrap):
    standardise = wrap(lambda data: np.asarray((data - data.mean(axis=0)) / data.std(axis=0)))
    frame = pd.DataFrame(M**2, columns=list("abcd"))
    out = [standardise(frame.to_numpy()), standardise(frame), standardise(frame[list("dcba")])]
    frame.loc[1, "b"] = np.nan
    return [*out, standardise(frame)]
