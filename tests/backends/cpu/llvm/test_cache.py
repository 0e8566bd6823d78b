"""The compile cache, in memory and on disk."""

import ctypes
import gc
import os
import stat
import threading
from collections import deque
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest

from asyncflow.backends import code_cache as cache
from asyncflow.backends.cpu.llvm import compiler, generation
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


def test_windows_does_without_the_cache(monkeypatch):
    monkeypatch.setattr(cache, "os", SimpleNamespace(name="nt", environ=os.environ))
    cache.write("ab" * 32, b"code")
    assert cache.read("ab" * 32) is None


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


@pytest.mark.parametrize("cores", [1, 4])
def test_kernels_loaded_together_compile_once_each_whatever_the_cores(monkeypatch, cores):
    monkeypatch.setattr(generation, "usable_cores", lambda: cores)
    numbers, before = [100 * cores + at % 12 for at in range(36)], compiler.counts.compiled
    with compiler.together():
        codes = [compiler.load(Answer(number), host_processor()) for number in numbers]
    assert [ctypes.CFUNCTYPE(ctypes.c_int64)(code.address)() for code in codes] == numbers
    assert compiler.counts.compiled == before + 12


def test_code_is_generated_outside_llvmlites_lock():
    """Otherwise helpers would only take turns. This depends on llvmlite's insides."""
    compiler.load(Answer(7), host_processor())
    first, second = (
        generation.Job(compiler.source_of(Answer(8), host_processor()), host_processor()) for _ in "12"
    )
    first.run()
    with generation.ffi.lib._lock:
        (helper := threading.Thread(target=second.run)).start()
        helper.join(30)
        assert not helper.is_alive()
    assert first.result() == second.result()


def test_compiling_needs_no_thread_and_leaves_nothing_after_a_failure(monkeypatch):
    monkeypatch.setattr(generation, "usable_cores", lambda: 4)
    with pytest.raises(KeyboardInterrupt), compiler.together():
        compiler.load(Answer(9), host_processor())
        raise KeyboardInterrupt
    assert not any("compiler" in thread.name for thread in threading.enumerate())
    monkeypatch.setattr(
        threading.Thread, "start", mock.Mock(side_effect=RuntimeError("can't start new thread"))
    )
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(compiler.load(Answer(9), host_processor()).address)() == 9
