"""Decoders and alignments."""

import math

import numpy as np

from tests.frontend.flow.programs.catalogue import program

ALPHABET = "-abcdefghijk"


def log_probabilities(rng, *shape):
    logits = 3 * rng.normal(size=shape)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


@program(lambda rng, n: (log_probabilities(rng, n, 12),), 1000)
def ctc_best_path(frames, blank=0):
    labels, previous = [], None
    for label in frames.argmax(axis=1):
        if label != previous and label != blank:
            labels.append(label)
        previous = label
    return labels


@program(lambda rng, n: (np.exp(log_probabilities(rng, 3, n, 12)),), 200)
def ctc_to_text(batch):
    results = []
    for frames in batch:
        best, confidence = frames.argmax(axis=1), frames.max(axis=1)
        letters, scores = [], []
        for t in range(len(best)):
            if best[t] == 0 or (t > 0 and best[t - 1] == best[t]):
                continue
            letters.append(ALPHABET[int(best[t])])
            scores.append(confidence[t])
        results.append(("".join(letters), np.mean(scores) if scores else 0.0))
    return results


@program(lambda rng, n: (log_probabilities(rng, n, 12), rng.integers(1, 12, n // 4)), 120)
def ctc_loss(frames, labels):
    path = np.zeros(2 * len(labels) + 1, int)
    path[1::2] = labels
    alpha = np.full((len(frames), len(path)), -np.inf)
    alpha[0, :2] = frames[0, path[:2]]
    for t in range(1, len(frames)):
        for s in range(len(path)):
            total = alpha[t - 1, s]
            if s > 0:
                total = np.logaddexp(total, alpha[t - 1, s - 1])
            if s > 1 and path[s] != 0 and path[s] != path[s - 2]:
                total = np.logaddexp(total, alpha[t - 1, s - 2])
            alpha[t, s] = total + frames[t, path[s]]
    return -np.logaddexp(alpha[-1, -1], alpha[-1, -2])


@program(lambda rng, n: (log_probabilities(rng, 200, 200), n), 60)
def beam_search_with_arrays(transitions, longest, width=4, end=1):
    beams = np.zeros((1, 1), int)
    scores = np.zeros(1)
    for _ in range(longest):
        totals = (scores[:, None] + transitions[beams[:, -1]]).ravel()
        best = np.argsort(-totals, kind="stable")[:width]
        parents, tokens = np.divmod(best, transitions.shape[1])
        beams = np.concatenate([beams[parents], tokens[:, None]], axis=1)
        scores = totals[best]
        if (tokens == end).all():
            break
    return beams[0], scores[0]


@program(lambda rng, n: (np.exp(log_probabilities(rng, 6, min(n, 40))),), 40)
def beam_search_with_lists(steps, k=3):
    beams = [([], 0.0)]
    for row in steps:
        candidates = []
        for tokens, score in beams:
            for token in range(len(row)):
                candidates.append(([*tokens, token], score - math.log(row[token])))
        beams = sorted(candidates, key=lambda pair: pair[1])[:k]
    return beams


@program(
    lambda rng, n: (rng.integers(0, 9, n), log_probabilities(rng, 6, 6), log_probabilities(rng, 6, 9)), 500
)
def viterbi_with_backtrace(observed, moves, emissions):
    steps, states = len(observed), len(moves)
    best = np.zeros((steps, states))
    came_from = np.zeros((steps, states), dtype=np.int32)
    best[0] = emissions[:, observed[0]]
    for t in range(1, steps):
        for s in range(states):
            options = best[t - 1] + moves[:, s]
            came_from[t, s] = np.argmax(options)
            best[t, s] = np.max(options) + emissions[s, observed[t]]
    path = [int(np.argmax(best[-1]))]
    for t in reversed(range(1, steps)):
        path.append(int(came_from[t, path[-1]]))
    path.reverse()
    return path


@program(lambda rng, n: (rng.normal(size=(50, 16)), rng.normal(size=(16, 50)), np.array([3, 7]), n), 100)
def greedy_generation(embeddings, head, prompt, limit, penalty=1.5):
    tokens = prompt.tolist()
    while len(tokens) < limit:
        logits = np.tanh(embeddings[tokens[-4:]].mean(axis=0)) @ head
        for seen in tokens:
            logits[seen] = logits[seen] / penalty if logits[seen] > 0 else logits[seen] * penalty
        token = logits.argmax().item()
        if token == 0:
            break
        tokens.append(token)
    return np.array(tokens)


@program(lambda rng, n: (rng.integers(0, 4, n), rng.integers(0, 4, n + 2)), 100)
def edit_distance(a, b):
    previous = np.arange(len(b) + 1)
    for i, x in enumerate(a, 1):
        current = np.empty_like(previous)
        current[0] = i
        for j, y in enumerate(b, 1):
            current[j] = min(previous[j] + 1, current[j - 1] + 1, previous[j - 1] + (x != y))
        previous = current
    return previous[-1]


@program(lambda rng, n: (rng.integers(0, 5, n),), 2000)
def entity_spans(tags):
    spans, start, kind = [], None, 0
    for at, tag in enumerate(tags):
        begins = tag % 2 == 1
        if start is not None and (begins or tag != kind + 1):
            spans.append((start, at, kind))
            start = None
        if begins:
            start, kind = at, tag
    if start is not None:
        spans.append((start, len(tags), kind))
    return spans
