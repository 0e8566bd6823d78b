"""Small functions of a float vector and an integer, one for each way of writing control flow."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import math
import operator
from types import SimpleNamespace

import numpy as np

import asyncflow as af

HABITS = {}
TABLE = np.arange(10.0) ** 2
NAMES = ["zero", "one", "two", "three"]


def habit(function):
    HABITS[function.__name__] = function
    return function


@habit
def if_elif_else(x, k):
    if x[0] > 0.5:
        y = x * 2
    elif k > 1:
        y = x + k
    else:
        y = -x
    return y


@habit
def conditional_expressions(x, k):
    return x if k > 1 else x[::-1] if x[0] > 0 else x * 0, 1 if k else 2.5


@habit
def and_or_give_their_operands(x, k):
    return k and 7, k or 7, (x[0] > 0 and x[1] > 0) or k == 2, not k, bool(x[0] > 0)


@habit
def and_guards_an_index(x, k):
    k = k * 3
    return 1.0 if k < len(x) and x[k] > 0 else -1.0


@habit
def chained_comparisons(x, k):
    return -1 < x[0] <= x[1] < 1, 0 < k < 3 != k


@habit
def early_returns(x, k):
    if k == 0:
        return x
    y = x + 1
    if y.sum() > 5:
        return y * 2
    axis = 0
    return y - y.sum(axis=axis)


@habit
def collatz(x, k):
    n, steps = k * 5 + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@habit
def traced_ranges(x, k):
    total = 0
    for i in range(k):
        total += i
    for i in range(7, k, -2):
        total = total * 2 + i
    for i in range(0, 9, k + 1):
        total -= i
    return total


@habit
def break_continue_else(x, k):
    total = 0.0
    for i in range(k + 2):
        if x[i] < -0.5:
            continue
        if x[i] > 1:
            break
        total += x[i]
    else:
        total += 100
    return total, i


@habit
def break_in_an_else_leaves_the_outer_loop(x, k):
    count = 0
    for i in range(k + 1):
        for j in range(k):
            if x[j] > i:
                break
        else:
            break
        count += 1
    return count


@habit
def return_from_nested_loops(x, k):
    for i in range(len(x)):
        for j in range(k):
            if x[i] + x[j] > 1.5:
                return i, j
    return -1, -1


@habit
def endless_loop(x, k):
    while True:
        x = x * 0.5 + k
        if abs(x[0] - 2 * k) < 1e-3:
            return x


@habit
def short_loop_with_a_traced_break(x, k):
    total = 0.0
    for name, weight in {"a": 1.0, "b": 2.0, "c": 4.0, "d": 1.0, "e": 3.0, "f": 0.5, "g": 2.0}.items():
        if total > k * 3:
            break
        total += weight * len(name)
    return total


@habit
def enumerate_zip_reversed(x, k):
    y, total = x[x > 0], 0.0
    for i, (a, b) in enumerate(zip(y, reversed(x)), 1):
        total = total * 0.5 + i * a - b
    return total


@habit
def products_and_counts(x, k):
    total = 0
    for i, j in itertools.product(range(k), range(3)):
        total += i * j
    for i, j in np.ndindex(2, k):
        total = 2 * total + i - j
    for n in itertools.count(1):
        if n * n > total:
            return n


@habit
def appended_list(x, k):
    kept = []
    for value in x:
        if value > 0:
            kept.append(value * k)
    return kept, len(kept), sum(kept), bool(kept), np.array(kept), kept[-1] if kept else 0.0


@habit
def list_of_tuples_and_dicts(x, k):
    found = []
    for i in range(k + 1):
        found.append((i, {"v": x[i], "pair": [x[i] * 2, 1.0]}))
    return found


@habit
def list_as_a_stack(x, k):
    stack, total = [k], 0
    while stack:
        n = stack.pop()
        total += 1
        if n > 1:
            stack += [n - 1, n - 2]
    return total


@habit
def list_methods(x, k):
    items = [5, 3]
    for i in range(k):
        items.insert(1, i)
    items.extend([9, k])
    items.remove(3)
    items[0] += 1
    del items[-2]
    return items[::-1], items.index(k), items.count(1), 2 in items, sorted(items), max(items), items + items


@habit
def a_helper_appends_to_a_list_with_two_names(x, k):
    def fill(target):
        for i in range(k):
            target.append(i)

    first = second = [7]
    fill(first)
    return second


@habit
def sets(x, k):
    seen, pairs, repeats = set(), {(0, 1)}, 0
    for value in x[k:]:
        if int(value) in seen or (k, int(value)) in pairs:
            repeats += 1
        seen.add(int(value))
        pairs.add((k, int(value) + 1))
    seen.discard(k)
    return repeats, len(seen), len(pairs), bool(seen)


@habit
def runs_of_equal_items(x, k):
    kept = x[x > k] if (x > k).any() else [0]
    return [(sign, len(list(run))) for sign, run in itertools.groupby(x[k:] > 0)], float(np.mean(kept))


@habit
def groups_that_are_read_once(x, k):
    total = 0.0
    for at, (sign, run) in enumerate(itertools.groupby(x > k)):
        if sign:
            total += sum(1 for _ in run)
        else:
            items = list(run)
            total += at * len(items) + len(items)
    total += sum(len(list(run)) for _, run in itertools.groupby(x > k))
    return total, [pair[0] + len(list(pair[1])) for pair in itertools.groupby(x > k)]


@habit
def text_that_grows(x, k):
    text = ""
    for value in x[k:]:
        if value > 0:
            text += "abc"[int(value) % 3]
    return text


@habit
def parts_of_different_lengths(x, k):
    parts = [x]
    for i in range(k):
        parts.append(x[: i + 1] * i)
    return np.concatenate(parts), len(parts[-1])


@habit
def stacked_rows(x, k):
    rows = [x]
    for _ in range(k):
        rows.append(rows[-1] * 2)
    return (
        np.stack(rows, axis=1),
        np.vstack(rows),
        np.concatenate(rows),
        np.hstack(rows),
        np.mean(rows, axis=0),
    )


@habit
def lists_of_lists(x, k):
    return [[j for j in range(i + 1) if x[j] > 0] for i in range(k + 1)]


@habit
def growing_and_shrinking_arrays(x, k):
    out = np.empty(0)
    while x.size > k:
        out = np.append(out, x.max())
        x = x[x < x.max()]
    return out, x


@habit
def numbers(x, k):
    return (
        int(x[0] * 3) + 1,
        float(x[1]) * np.float32(2),
        x[2].item(),
        x.argmax().item(),
        x.item(k),
        x.tolist(),
    )


@habit
def comprehensions(x, k):
    return (
        [v * 2 for v in x if v > 0],
        sum(v * i for i, v in enumerate(x[:k])),
        any(v > 1 for v in x),
        all(x[i] < 1 for i in range(k)),
        max((abs(v) for v in x[:k]), default=-1.0),
    )


@habit
def sorting_by_a_key(x, k):
    pairs = [(i % 2, v) for i, v in enumerate(x)]
    best = min(range(len(x)), key=lambda i: abs(x[i] - k))
    return sorted(pairs, key=lambda pair: pair[1] > 0, reverse=True), max(pairs), best


@habit
def lookups(x, k):
    rates = {0: 0.5, 2: 1.5}
    return TABLE[k], NAMES[k], (3, 4, 5, 6)[k], rates.get(k, 9.0), k in rates, k not in (1, 3), "abcd"[k]


@habit
def text(x, k):
    label = "none"
    if k > 1:
        label = "many"
    elif k:
        label = "one"
    return label, 1 if label == "one" else 0, ", ".join(NAMES[i] for i in range(k))


@habit
def none_until_found(x, k):
    best = None
    for i in range(k + 1):
        if x[i] > 0 and (best is None or x[i] > x[best]):
            best = i
    return best, -1.0 if best is None else x[best]


@habit
def results_of_different_forms(x, k):
    if k == 0:
        return None
    if k == 1:
        return x.astype(np.float32)
    return (x, k) if x[0] > 0 else {"k": k}


@habit
def assigned_on_some_paths(x, k):
    if k > 1:
        y = x * 2
    if k > 2:
        return y
    return x


@habit
def state_changes_form_in_the_first_iteration(x, k):
    total, previous, whole = 0, None, np.arange(6)
    for _ in range(k + 1):
        total = total + (x if previous is None else previous)
        previous, whole = total * 2, whole / 2
    return total, whole


class Phase(enum.Enum):
    IDLE, RISING, FALLING = range(3)


@habit
def state_machine(x, k):
    phase, peaks = Phase.IDLE, 0
    for value in x[k:]:
        if phase is Phase.RISING and value < 0:
            phase, peaks = Phase.FALLING, peaks + 1
        elif phase in (Phase.IDLE, Phase.FALLING) and value > 0:
            phase = Phase.RISING
    return peaks, phase == Phase.RISING


@habit
def writes_in_branches_and_loops(x, k):
    y = np.zeros((4, 6))
    column, row = y[:, 0], y[1]
    for i in range(k + 1):
        y[i, : i + 1] = x[: i + 1]
        if x[i] > 0:
            row += 1
        else:
            x[i:] *= 2
    return y, column, row


@habit
def rows_are_views(x, k):
    grid = np.outer(x, x)
    for row in grid[k:]:
        row -= row.max()
    return grid


@habit
def writes_to_the_array_that_was_chosen(x, k):
    y = x
    if k > 1:
        y = x / 2
    y -= 1
    x[0] = 5
    return y


@habit
def swapped_buffers(x, k):
    spare = np.zeros(6)
    for _ in range(k):
        spare[1:] = x[:-1] + 1
        x, spare = spare, x
    return x


@dataclasses.dataclass
class Tally:
    total: float = 0.0
    seen: list = dataclasses.field(default_factory=list)

    def add(self, value):
        if value > 0:
            self.total += value
            self.seen.append(value)


class Doubling(Tally):
    __factor = 2

    def add(self, value):
        if value < 1:
            super().add(value * self.__factor)


Point = collections.namedtuple("Point", "a b")


@habit
def objects(x, k):
    tally, box, counts, point = Doubling(), SimpleNamespace(n=0), {"up": 0, "down": 0}, Point(0.0, 1.0)
    for i in range(k + 2):
        tally.add(x[i])
        box.n += i
        if x[i] > 0:
            counts["up"] += 1
            point = Point(point.b, point.a + x[i])
        else:
            counts["down"] += 1
    return tally.total, tally.seen, box.n, counts, point


@habit
def objects_made_in_branches(x, k):
    tally = Tally(x[0]) if k > 1 else Tally(2.0)
    for _ in range(k):
        tally = Tally(tally.total * 2)
    tally.total += 1
    return tally.total


@habit
def closures(x, k):
    calls = 0

    def f(v):
        nonlocal calls
        calls += 1
        return v * v - k - 1

    guess = 3.0
    while abs(f(guess)) > 1e-9:
        guess -= f(guess) / (2 * guess)
    return guess, calls


@habit
def lambdas(x, k):
    sign, size = lambda v: 1 if v > 0 else -1, lambda v: v if v > 0 else -v
    return sign(x[0]), size(x[1])


@habit
def walrus(x, k):
    at = 0
    while at < 5 and (value := x[at]) < 1:
        at += 1
    if (twice := k * 2) > 2:
        return twice + value
    return at + 0.0


@habit
def matching_values(x, k):
    match k:
        case 0 | 3:
            return -1.0
        case 1 if x[0] > 0:
            x = x * 2
        case _:
            x = x + (k in np.arange(2))
    return x[0] if isinstance(k, int) else 0.0


@habit
def with_and_try(x, k):
    with np.errstate(all="ignore"), contextlib.nullcontext():
        for i in range(k):
            if x[i] > 1:
                return x * i
    try:
        if k == 2:
            return x + 1
    except KeyError:
        pass
    else:
        x = x * 3
    finally:
        k = 0
    return x + k


@af.function
def compiled_helper(x, limit):
    kept = []
    for value in x:
        if value > limit:
            kept.append(value)
    x[0] = len(kept)
    return kept


@habit
def calls_a_compiled_helper(x, k):
    return sum(compiled_helper(x, k - 1)) if k else 0.0


@habit
def long_loop(x, k):
    out, t = np.zeros(300), 0.0
    for i in range(300):
        out[i] = math.sin(t) + x[i % 6] + out[max(i - 5, 0) : i].sum() / 10
        t += 0.01
    return out, t


@habit
def long_while(x, k):
    n = 0
    while n < 400:
        x = np.roll(x, 1) * 0.99 + k
        n += 1
    return x, n


@habit
def long_loop_that_python_must_run(x, k):
    steps, noise = [np.sin, np.cos, np.tanh], np.random.default_rng(0)
    for i in range(200):
        x = steps[i % 3](x) + k
    for _ in range(40):
        x = x + noise.normal(size=6)
    return x


@habit
def a_table_in_lists(x, k):
    table = [[0] * 10 for _ in range(7)]
    for i in range(1, k + 3):
        for j in range(1, 7 + k):
            if x[i - 1] > x[j % 6]:
                table[i][j] = table[i - 1][j - 1] + 1
            else:
                table[i][j] += max(table[i - 1][j], table[i][j - 1])
    return table, table[k][-1], table[-2]


@habit
def a_table_in_a_list(x, k):
    ways = [1] + [0] * 9
    for coin in range(1, k + 2):
        for amount in range(coin, 10):
            ways[amount] += ways[amount - coin]
    return ways


@habit
def in_searches_a_string(x, k):
    name = NAMES[k]
    return "e" in name, "wo" in name, name in "one or two", NAMES[3 - k] in name


@habit
def searches_compare_as_python_does(x, k):
    tenths = (np.arange(6) * k / 10).astype(np.float32)
    kept = [each for each in tenths if each < 0.5]
    in_lists = tenths[1] in (0.1, 0.2), [0.1, 0.3].count(tenths[1]), kept.count(0.2), 0.1 in kept
    by_hash = tenths[1] in {0.1, 0.0}, {0.1: 1, 0.0: 2}.get(tenths[1], 3)
    return in_lists, by_hash, ("a", 0.2) in [("a", each) for each in kept], [0, 1] != k  # noqa: SIM300


@habit
def in_searches_a_range_without_making_it(x, k):
    return k in range(1, 10**12, 2), k / 2 in range(k), -k in range(0, -3, -2), x[0] in range(5)


@habit
def nested_comprehensions_of_pairs(x, k):
    grid = [[(i, j) for j in range(3)] for i in range(k + 1)]
    return np.array([[(i, j) for j in range(k + 2)] for i in range(k + 1)]), np.array(grid)


@habit
def extend_sees_what_it_has_added(x, k):
    signs, plain = [], []
    signs.extend(sign for sign in np.sign(x) if sign not in signs)
    plain.extend(filter(lambda n: n not in plain, [1, 1, 2]))
    return signs, plain


@habit
def copies_are_apart(x, k):
    kept, seen = [each for each in x if each > 0], {9}
    seen.add(k)
    longer, larger, shifted = copy.copy(kept), copy.copy(seen), list(kept)
    longer.append(x[0])
    larger.add(10)
    shifted += np.ones(len(kept))
    return kept, longer, len(seen), len(larger), shifted


@habit
def lists_of_lists_go_through_pythons_functions(x, k):
    groups = [[0.0] + [each for each in x if each > 0], [0.0] + [each for each in x if each <= 0]]
    ends = list(map(max, groups)), list(map(operator.itemgetter(-1), groups))
    count = functools.reduce(lambda total, group: total + len(group), groups, 0)
    joined = sum(1 for _ in itertools.chain(*groups)), list(itertools.chain.from_iterable(groups))
    return list(map(sorted, groups)), ends, count, joined


@habit
def an_attribute_on_one_path(x, k):
    found = SimpleNamespace()
    for each in x:
        if each > 1 and not hasattr(found, "first"):
            found.first = each
    return hasattr(found, "first"), "first" in vars(found), getattr(found, "first", -1.0)


@habit
def a_long_list_keeps_its_ints(x, k):
    for step in [2**53 + 1, 0.5] * 10:
        x = x + step % 2
    return x if k else -x


@habit
def an_exception_ends_a_jump(x, k):
    try:
        with contextlib.ExitStack() as stack:
            stack.callback({}.popitem)
            return 1
    except KeyError:
        pass
    return 2 if k else 3


@habit
def state_in_functions_and_classes(x, k):
    class Shared:
        totals = [0.0]  # noqa: RUF012

    def count(*, calls=[0]):  # noqa: B006
        calls[0] += 1
        return calls[0]

    count.last, best, kept = 0.0, None, [0.0]
    insert = kept.insert
    for each in x:
        if each > 0.5:
            Shared().totals[0] += each
            count.last = best = each
            insert(1, float(count()))
    return Shared.totals, count.last, kept, (lambda is_none=best is None: is_none)()


@habit
def the_first_item_of_a_generator(x, k):
    at = next((i for i, each in enumerate(x[k:]) if each > 0.5), None)
    pair = next(((i, j) for i in range(k) for j in range(i) if x[i] < x[j]), (-1, -1))
    return at, pair, next(each for each in x if each >= x.mean()), next(f for f in (None, np.sin) if f)(x)


@habit
def a_pair_as_the_key_of_a_dict(x, k):
    merges, tokens = {(0, 1): 2, (1, 1): 3, (1, 0): 4}, (x[k:] > 0).astype(int).tolist()
    return [merges.get(pair, -1) for pair in zip(tokens, tokens[::-1])], merges[1, tokens[0]]
