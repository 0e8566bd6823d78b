"""The compile cache, in memory and on disk."""

import ctypes
import gc
import os
import stat
from collections import deque
from typing import NamedTuple

import pytest

from asyncflow.backends import code_cache as cache
from asyncflow.backends.cpu.llvm import compiler
from asyncflow.backends.cpu.llvm.emit import ENTRY
from asyncflow.backends.cpu.processor import host_processor


class Answer(NamedTuple):
    number: int

    def emit(self, module):
        module.function(ENTRY, 0).give(self.number)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "_recent", deque(maxlen=0))  # So that each load goes to the disk.


def compiles(number=7, target=None):
    """Loads and runs the recipe, and says whether that took a compile."""
    before = compiler.counts.compiled
    code = compiler.load(Answer(number), target or host_processor())
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(code.address)() == number
    return compiler.counts.compiled > before


def test_code_is_reused_only_for_the_same_recipe_and_processor():
    assert compiles() and not compiles()
    assert compiles(8)
    assert compiles(target=host_processor()._replace(features=""))


def test_the_cache_is_private():
    compiles()
    for path in (cache.folder(), *cache.folder().iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_a_folder_that_others_can_write_to_is_ignored():
    compiles()
    cache.folder().chmod(0o777)
    assert compiles() and compiles()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_entry_is_replaced(damage):
    compiles()
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles() and not compiles()


def test_another_entrys_contents_are_not_trusted():
    compiles(1), compiles(2)
    first, second = cache.folder().iterdir()
    first.write_bytes(second.read_bytes())
    assert compiles(1) + compiles(2) == 1


def test_a_folder_that_cannot_be_made_costs_only_a_recompile(tmp_path):
    (tmp_path / "asyncflow").write_text("in the way")
    assert compiles() and compiles()


def test_the_least_recently_used_entries_make_room(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3 * 4096)
    monkeypatch.setattr(cache, "TRIM_ONE_IN", 1)
    for number in range(6):
        compiles(number)
        for entry in cache.folder().iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        assert not compiles(0)
    assert len(list(cache.folder().iterdir())) == 3


def test_unused_code_is_unloaded():
    compiles(1)
    gc.collect()
    assert compiler._unused
    kept = compiler.load(Answer(2), host_processor())
    assert kept and not compiler._unused
