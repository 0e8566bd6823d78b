"""What can't be converted is an error at its line, and never another answer."""

import array
import collections
import dataclasses
import functools
import hashlib
import importlib
import io
import itertools
import queue
import re
import threading

import numpy as np
import pytest

import asyncflow as af

X = np.array([1.0, -2.0, 3.0])
LOG, COUNT = [], 0


def dtypes_differ(x):
    y = x.astype(np.float32) if x[0] > 0 else x
    return y + 1  # refused: float32.* or float64.*one form


def functions_differ(x):
    f = np.sin if x[0] > 0 else np.cos
    return f(x)  # refused: depending on a traced value


def a_key_on_one_path(x):
    found = {}
    if x[0] > 0:  # refused: the keys
        found["positive"] = 1
    return found


def fills_its_own_cache(x):
    misses = []
    load = functools.cache(lambda key: misses.append(key))
    if x[0] > 0:  # refused: fills the functools.cache
        load(1)
    load(1)
    return len(misses)


def reads_a_group_twice(x):
    return [sum(run) + len(list(run)) for _, run in itertools.groupby(x)]  # refused: only once


def keeps_its_groups(x):
    runs = [run for _, run in itertools.groupby(x)]  # refused: only once
    return len(list(runs[0]))


def reads_a_group_after_its_loop(x):
    for _, run in itertools.groupby(x):  # noqa: B007  # refused: only once
        pass
    return len(list(run))


def reads_a_group_in_an_inner_loop(x):
    total = 0.0
    for _, run in itertools.groupby(x):  # refused: only once
        for _ in range(2):
            total += sum(run)  # noqa: B031
    return total


def hands_a_group_on(x):
    mean = lambda items: sum(items) + len(list(items))  # noqa: E731
    return [mean(run) for _, run in itertools.groupby(x)]  # refused: only once


def reads_a_zipped_group_twice(x):
    return [sum(run) + sum(run) + y for (_, run), y in zip(itertools.groupby(x), x)]  # refused: only once


def reads_a_group_in_a_pair(x):
    return [sum(pair[1]) + sum(pair[1]) for pair in itertools.groupby(x)]  # refused: only once


def groups_by_a_list_of_traced_length(x):
    kept = [each for each in x if each > 0]
    return len(list(itertools.groupby([(kept,), ([1.0, 3.0],)])))  # refused: length is traced


def goes_through_a_set(x):
    seen = set()
    if x[0] > 0:
        seen.add(1)
    return list(seen)  # refused: only add, discard


def a_tuple_grows(x):
    path = ()
    while x.sum() < 100:
        x, path = x * 2, (*path, x[0])  # refused: depending on a traced value
    return path


def writes_to_a_global_list(x):
    if x[0] > 0:  # refused: outside the function
        LOG.append(1)
    return len(LOG)


def assigns_a_global(x):
    global COUNT
    if x[0] > 0:  # refused: outside the function
        COUNT = 5
    return COUNT


def takes_from_an_iterator(x):
    numbers = iter([1, 2, 3])
    if x[0] > 0:  # refused: list_iterator
        next(numbers)
    return next(numbers)


def takes_from_a_counter(x):
    numbers = itertools.count()
    while x.sum() < 100:  # refused: count
        x = x * 2 + next(numbers)
    return x


def breaks_out_of_a_generator(x):
    numbers = (n for n in range(5))
    for n in numbers:  # refused: generator
        if x[0] > n:
            break
    return next(numbers)


def draws_in_a_loop(x):
    noise = np.random.default_rng(0)
    while x.sum() < 100:  # refused: Generator.*af.random
        x = x + noise.random()
    return x


def catches_its_own_raise(x):
    try:
        if x[0] > 0:
            raise ValueError("positive")  # refused: `except` can't catch
    except ValueError:
        return -x
    return x


def recurses(x):
    return x if x[0] > 100 else recurses(x * 2)  # refused: recursion


def branches_in_a_generator(x):
    def positives():
        for value in x:
            if value > 0:  # refused: generator
                yield value

    return sum(positives())


def writes_to_what_it_appended(x):
    y, history = x.copy(), []
    while y.sum() < 100:
        y *= 2
        history.append(y)  # refused: put in a list
    return history


def changes_a_dict_that_it_appended(x):
    found, record = [], {"v": 0.0}
    for value in x[x > 0]:  # refused: copies a dict
        record["v"] = value
        found.append(record)
    return found


def changes_the_list_that_was_chosen(x):
    first, second = [1.0], [2.0]
    chosen = first if x[0] > 0 else second  # refused: copies a list
    chosen[0] = 9.0
    return first, second


def changes_an_item_of_a_traced_list(x):
    table = [[0.0, 0.0], [0.0, 0.0]]
    table[x.argmin()][0] = 1.0  # refused: copies a list
    return table


def assigns_to_a_table_whose_rows_are_one_list(x):
    table = [[0] * 9] * 3
    table[x.argmin()][0] = 1  # refused: another name may hold
    return table


def assigns_to_a_table_after_taking_a_row(x):
    table = [[0] * 9 for _ in range(3)]
    row = table[x.argmax()]
    table[x.argmax()][0] = 1  # refused: another name may hold
    return row


def writes_to_the_array_that_was_chosen(x):
    first, second = np.zeros(2), np.ones(2)
    (first if x[0] > 0 else second)[0] = 9
    return first + 1  # refused: which way a branch


def writes_to_what_it_has_returned(x):  # refused: may or may not share
    y = x.copy()
    try:
        if x[0] < 0:
            return y
        y = y * 2
    finally:
        y[0] = 5
    return x


def asks_for_a_class(x):
    y = 1 if x[0] > 0 else 2.0
    return isinstance(y + 1, int)  # refused: class may depend


def branches_on_a_whole_array(x):
    if x > 0:  # refused: one value
        return x
    return -x


def split(values):
    return [[each for each in values if each > 0], [each for each in values if each > 9]]


def joins_lists_with_sum(x):
    return sum([[each] for each in x if each > 0], [])  # noqa: RUF017  # refused: comprehension with two


def repeats_a_traced_list(x):
    return split(x)[0] * int(x[2])  # refused: a real int is needed


def zips_traced_lists(x):
    return len(list(zip(*split(x))))  # refused: length of this list


def asks_all_of_inner_lists(x):
    return all(split(x))  # refused: length of this list


def filters_inner_lists(x):
    return len(list(filter(None, split(x))))  # refused: can't be tested here


def searches_for_an_inner_list(x):
    return [] in split(x)  # refused: can't follow it


def compares_dicts_of_lists(x):
    return {"large": split(x)[1]} == {"large": []}  # refused: can't follow it


def unpacks_an_inner_list(x):
    (_, *rest), _ = split(x)  # refused: can't follow it
    return len(rest)


def searches_pairs_for_a_number(x):
    return 1 in [(1, 1) for each in x if each > 0]  # refused: form of its items


@dataclasses.dataclass
class Found:
    items: list


def compares_objects_with_lists(x):
    return Found(split(x)[1]) == Found([])  # refused: can't follow it


def matches_a_traced_list(x):
    match split(x):  # refused: can't follow it
        case [_, []]:
            return 0
    return 1


def blocks_a_traced_list(x):
    return np.block([x * each for each in x if each > 0])  # refused: use np.concatenate


def indexes_a_string_under_except(x):
    try:
        return x.astype(str)[0][0]  # refused: too many indices
    except IndexError:
        return ""


def subtracts_from_a_set(x):
    held = {"seen": {1}}
    held["seen"].add(int(x[2]))
    held["seen"] -= {3}  # refused: only add, discard
    return len(held["seen"])


def counts_characters(x):
    return len(x.astype(str)[0])  # refused: use np.strings


def refused_line(function):
    with open(__file__) as file:
        lines = list(enumerate(file, 1))[function.__code__.co_firstlineno - 1 :]
    return next((number, found[1]) for number, text in lines if (found := re.search("# refused: (.*)", text)))


REFUSED = [each for each in list(globals().values()) if getattr(each, "__code__", None)]


@pytest.mark.parametrize("function", [each for each in REFUSED if each.__code__.co_varnames[:1] == ("x",)])
def test_the_error_has_the_line_and_the_cause(function):
    line, cause = refused_line(function)
    with pytest.raises(af.TraceError, match=cause) as raised:
        af.function(function, jit=False)(X.copy())
    assert f"test_refusals.py:{line}" in str(raised.value)
    assert (LOG, COUNT) == ([], 0)


def test_a_list_from_outside_keeps_its_items_when_a_traced_index_is_refused():
    counts = [0, 0, 0]

    def f(x):
        counts[x.argmax()] = 1
        return x

    with pytest.raises(af.TraceError, match="list from outside"):
        af.function(f)(X)
    assert counts == [0, 0, 0]


def test_a_source_file_that_has_changed_is_not_trusted(tmp_path, monkeypatch):
    source = (
        "def f(x):\n    for i in range(3):\n        if x > i:\n            {}\n        x -= 1\n    return x\n"
    )
    (tmp_path / "edited.py").write_text(source.format("continue"))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited")
    (tmp_path / "edited.py").write_text(source.format("break"))
    with pytest.raises(af.TraceError, match=r"edited.py:3: .*source file is unchanged"):
        af.function(module.f)(1.5)


def test_a_sum_of_python_ints_does_not_wrap():
    total = af.function(lambda x: sum([int(each) for each in x if each > 0]), jit=False)
    assert total(np.array([2**61, -1, 2**61])) == 2**62
    with pytest.raises(af.OpError, match="overflows 64 bits"):
        total(np.full(3, 2**62))


def counts_up(n, trips):
    for _ in range(trips):
        n += 1
    return n


def counts_down(n, trips):
    return af.while_loop(lambda k, _: k < trips, lambda k, m: (k + 1, m - 2), (0, -n))[1]


def steps_past_its_range(n, trips):
    last = 0
    for at in range(n - 1, n):
        last = at + 1 if trips < 3 else at + 4
    return last


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("count", [counts_up, counts_down, steps_past_its_range])
def test_a_counter_does_not_wrap(count, jit):
    compiled = af.function(count, jit=jit).trace(1, 1)
    assert compiled(2**63 - 2, 1) == count(2**63 - 2, 1)
    with pytest.raises(af.OpError, match="overflows 64 bits"):
        compiled(2**63 - 2, 3)


class Stack(list):
    pass


class Ticks:
    count = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1


def local_class():
    class Local:
        pass

    return Local


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: array.array("d"), lambda each: each.append(1.0)),
        (lambda: memoryview(bytearray(1)), lambda each: each.__setitem__(0, 1)),
        (lambda: np.ma.zeros(1), lambda each: each.fill(1)),
        (io.StringIO, lambda each: each.write("a")),
        (hashlib.sha256, lambda each: each.update(b"a")),
        (lambda: Ticks(), next),
        *[(kind, lambda each: each.put(1)) for kind in (queue.SimpleQueue, queue.LifoQueue)],
        *[(kind, lambda each: each.append(1)) for kind in (collections.UserList, Stack)],
        *[(kind, lambda each: setattr(each, "seen", 1)) for kind in (threading.local, Stack, local_class)],
    ],
)
def test_a_change_that_a_branch_cannot_take_back_is_refused(make, change):
    def f(x):
        made = make()
        if x[0] < 0:
            change(made)
        return made is None

    with pytest.raises(af.TraceError, match=r"takes from or changes|can't follow that"):
        af.function(f, jit=False)(X)
