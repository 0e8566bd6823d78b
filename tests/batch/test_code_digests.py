"""What changes a kernel's digest, and what doesn't."""

import pytest

from asyncflow.batch.job.code_digests import code_digest
from asyncflow.runtime import KernelScope
from asyncflow.runtime.waiting.event_loops import run_blocking

FILES = {
    "priced.py": """
import contextlib, functools, os, time
import asyncflow as af
import rates
from rates import FLOOR, TIERS
BASE = 2
FACTOR = BASE * 3
TABLE = {"a": 1}
TABLE["b"] = 2
STARTED, CACHE = time.time(), {}
UNUSED = 1

class Scaler:
    step = 4
    def apply(self, x): return x * self.step

SCALER = Scaler()

@functools.cache
def helper(x): return x + 5

@contextlib.contextmanager
def store(): yield 6

def make(offset):
    @af.op(returns=lambda x: x, needs=store, blocking=True, timeout=1)
    def price(client, x, extra=7):  # A comment.
        CACHE[STARTED] = x
        return SCALER.apply(x) * FACTOR + TABLE["b"] + helper(8) + rates.tax(x) + FLOOR + TIERS[0] + offset
make(9)
""",
    "rates.py": "FLOOR = 10\nTIERS = [11]\nVAT = 12\ndef tax(x): return x * VAT\ndef other(): return 13\n",
}


def digest(folder, old="", new=""):
    folder.mkdir()
    assert not old or sum(text.count(old) for text in FILES.values()) == 1
    for name, text in FILES.items():
        (folder / name).write_text(text.replace(old, new))
    scope = KernelScope()
    scope.import_source(folder / "priced.py")
    (kernel,) = scope.candidates("price").values()
    before = code_digest(kernel)
    kernel.function(None, 1)
    assert code_digest(kernel) == before
    run_blocking(scope.close)
    return before


@pytest.mark.parametrize(
    "old",
    [
        "BASE = 2",
        '"b"] = 2',
        "step = 4",
        "x + 5",
        "yield 6",
        "extra=7",
        "helper(8",
        "make(9",
        "R = 10",
        "[11",
        "T = 12",
    ],
)
def test_a_change_to_what_it_reaches_shows(tmp_path, old):
    assert digest(tmp_path / "a") != digest(tmp_path / "b", old, old + "0")


@pytest.mark.parametrize(
    ("old", "new"),
    [("A comment.", "Another.\n"), ("timeout=1", "timeout=2"), ("UNUSED = 1", "\nUNUSED = 2"), ("13", "14")],
)
def test_other_changes_do_not(tmp_path, old, new):
    assert digest(tmp_path / "a") == digest(tmp_path / "b", old, new)
