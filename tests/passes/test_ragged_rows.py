"""The proof of independent rows, through lists of items.

The programs are those that the TensorFlow importer writes. Each choice in them may be made wrongly, at
random, and whatever is still proved must give the same rows however they are batched.
"""

import itertools
import random

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.frontend.interface import Interface
from asyncflow.ops.arrays.ragged import ragged_indices, row_bags
from asyncflow.ops.flow.checks import ensure
from asyncflow.ops.strings import text
from tests.importers.tensorflow.recorded import IMPORTERS
from tests.passes.test_rows import outcome

TEXTS = np.array([b"a bb,ccc", b"", b"dddd a,a bb ccc", b"bb", b",", b"ccc ccc"], object)
VECTORS = np.cos(np.arange(40.0).reshape(20, 2))


class Ragged:
    """`slip(right, *wrong)` makes each choice."""

    def __init__(self, texts, slip):
        self.slip, self.rows = slip, texts.shape[0]
        words, self.lengths = text.text_split(texts, np.array(b" ", object), limit=-1)
        other_words, self.other_lengths = text.text_split(texts, np.array(b",", object), limit=-1)
        self.items, self.other_items = np.strings.str_len(words), np.strings.str_len(other_words)

    def ids(self):
        ids = self.slip(self.items, self.other_items)
        changes = [lambda: ids[::-1], lambda: np.cumsum(ids) % 9, lambda: ids * 0 + ids.shape[0] % 9]
        changes += [lambda: self.owners() + ids * 0, lambda: ensure(ids, ids.shape[0] < 7, message="")]
        return self.slip(lambda: ensure(ids, ids >= 0, message=""), *changes)()

    def counts(self):
        return self.slip(self.lengths, self.other_lengths)

    def pad(self, x, fill, before):
        return ops.pad(
            x, *self.slip((fill, before, 1 - before), (fill, 1 - before, before), (9, 1, 0)), mode="constant"
        )

    def slice(self, x, start, stop):
        return ops.slice_axis(
            x, *self.slip((start, stop), (1, ops.END), (0, -1), (0, self.rows)), axis=0, step=1
        )

    def splits(self):
        return self.pad(ops.cumsum(self.counts(), axis=0), 0, 1)

    def longest(self):
        return self.pad(self.counts(), 0, 1).max()

    def owners(self):
        return ops.take(ragged_indices(self.counts()), self.slip(0, 1), axis=1)

    def places(self):
        return ops.take(ragged_indices(self.counts()), self.slip(1, 0), axis=1)

    def owners_by_a_grid(self):
        lengths, width = (
            self.slice(self.splits(), 1, ops.END) - self.slice(self.splits(), 0, -1),
            self.longest(),
        )
        inside = self.slip(np.less, np.less_equal)(ops.iota(width), ops.expand_dims(lengths, axes=(1,)))
        grid = ops.broadcast_to(ops.expand_dims(ops.iota(self.rows), axes=(1,)), self.rows, width)
        cells = ops.squeeze(ops.argwhere(ops.reshape(inside, -1)), axes=(1,))
        return ops.take(ops.reshape(grid, -1), cells, axis=0)

    def counted_lengths(self):
        clamped = self.slip(np.minimum, np.maximum)(self.owners(), self.slip(self.rows, self.rows - 2, 1))
        empty = ops.broadcast_to(self.slip(0, 1), self.rows + 1)
        return self.slice(ops.scatter(empty, self.slip(1, 2), clamped, combine="add"), 0, self.rows)

    def laid_out(self, columns, fill):
        rows = ops.expand_dims(ops.iota(self.rows), axes=(1,))
        lengths = ops.take(self.pad(self.counted_lengths(), 0, 0), rows, axis=0)
        cells = ops.take(self.splits(), rows, axis=0) + self.slip(columns, np.arange(3) - 1, np.arange(3) + 1)
        end = ops.take(self.splits(), self.slip(-1, 0, -2), axis=0)
        extended = ops.concatenate(self.ids(), np.array([fill]), axis=0)
        inside = self.slip(np.less, np.less_equal)(columns, lengths)
        return ops.take(extended, ops.where(inside, cells, self.slip(end, 0)), axis=0)

    def first_three(self):
        return self.laid_out(af.constant(np.arange(3)), 0)

    def summed(self):
        owners = self.slip(self.owners_by_a_grid, self.owners)() + self.slip(1, 0, 2)
        vectors = ops.take(VECTORS, self.ids(), axis=0)
        sums = ops.scatter(ops.broadcast_to(0.0, self.rows + 1, 2), vectors, owners, combine="add")
        return self.slice(sums, 1, ops.END)

    def bagged(self):
        return row_bags(VECTORS, self.ids(), ragged_indices(self.counts()), self.rows, combine="mean")

    def joined(self):
        words = text.text_split(np.array([b"x"], object), np.array(b" ", object), limit=-1)[0]
        return text.text_join_groups(
            ops.take(words, self.ids() * 0, axis=0), self.owners(), self.rows, separator=b""
        )

    def multi_hot(self):
        most = np.minimum(self.slip(9, 12), np.maximum(9, self.pad(self.ids(), 0, 0).max() + 9))
        return ops.scatter(ops.broadcast_to(0, self.rows, most), 1, self.owners(), self.ids(), combine="set")

    def centred(self):
        ids = self.ids() - ops.take(self.counts(), self.owners(), axis=0)
        return ops.scatter(ops.broadcast_to(0, self.rows), ids, self.owners(), combine="add")

    def ngrams(self):
        words = ops.take(np.array([b"x"] * 20, object), self.ids(), axis=0)
        settings = {"separator": b" ", "pads": (b"<", b">"), "keep_short": False, "widths": (2,)}
        return text.text_ngrams(words, self.splits(), padding=self.slip(0, 1), **settings)[1]

    def masked_sum(self):
        ids = self.laid_out(ops.iota(self.longest()), self.slip(0, 1, 99))
        return (ops.take(VECTORS, ids, axis=0) * ops.expand_dims(ids != self.slip(0, 5), axes=(2,))).sum(
            axis=1
        )

    def indicators(self):
        order = self.owners() * self.slip(self.longest(), 1) + self.places()
        rises = self.slice(order, 1, ops.END) > self.slice(order, 0, -1)
        empty = ops.broadcast_to(self.slip(-1, 0), self.rows, self.longest())
        grid = ops.scatter(
            empty, ensure(self.ids(), rises, message=""), self.owners(), self.places(), combine="set"
        )
        return (ops.expand_dims(grid, axes=(2,)) == np.arange(5)).sum(axis=self.slip(1, 2))


RESULTS = ["counted_lengths", "first_three", "summed", "bagged", "joined", "multi_hot", "centred", "ngrams"]
RESULTS += ["masked_sum", "indicators"]


def traced(name, slip):
    return af.function(lambda x: getattr(Ragged(x, slip), name)(), jit=False).trace(af.Spec(["n"], "string"))


def assert_same_however_batched(f, texts=TEXTS):
    alone = [outcome(f, texts[at : at + 1]) for at in range(len(texts))]
    for start, stop in [*itertools.pairwise([0, 2, 3, len(texts)]), (0, len(texts))]:
        together = outcome(f, texts[start:stop])
        assert (together is None) == any(row is None for row in alone[start:stop])
        if together is not None:
            np.testing.assert_array_equal(together, np.concatenate(alone[start:stop]), strict=True)


@pytest.mark.parametrize("name", RESULTS)
def test_what_the_importer_writes_is_proved(name):
    f = traced(name, lambda right, *wrong: right)
    assert Interface(f).why_not_per_row is None
    assert len(f(TEXTS)) == len(TEXTS)
    assert_same_however_batched(f)


@pytest.mark.parametrize("programs", [150, pytest.param(5_000, marks=pytest.mark.slow)])
def test_a_program_with_mistakes_is_proved_only_if_they_are_harmless(programs):
    proved = 0
    for seed in range(programs):

        def program(x, seed=seed):
            rng = random.Random(seed)
            rate = rng.choice([0.05, 0.2])
            ragged = Ragged(x, lambda right, *wrong: rng.choice(wrong) if rng.random() < rate else right)
            return getattr(ragged, RESULTS[seed % len(RESULTS)])()

        try:
            f = af.function(program, jit=False).trace(af.Spec(["n"], "string"))
        except af.TraceError:
            continue
        if Interface(f).why_not_per_row is None:
            proved += 1
            try:
                assert_same_however_batched(f)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}") from error
    assert programs * 0.15 < proved < programs * 0.85


@pytest.mark.parametrize(
    ("model", "obstacle"),
    [
        ("keras2_text_classifier", None),
        ("wide_and_deep", "SparseToDense"),
        ("ragged_whitespace_split", "RaggedToTensor"),
    ],
)
def test_a_saved_model_is_proved_unless_an_output_is_padded_to_the_longest_row(model, obstacle):
    (path,) = IMPORTERS.glob(f"*/corpus/{model}/**/saved_model.pb")
    why = Interface(af.load(path, jit=False)["serving_default"]).why_not_per_row
    assert why is None if obstacle is None else obstacle in why and "padded to the longest row" in why
