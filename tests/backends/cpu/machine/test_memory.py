"""What compiled functions keep between calls."""

import gc
import mmap
import sys
import weakref

import numpy as np
import psutil

import asyncflow as af
from asyncflow.backends.cpu import compilation as programs
from asyncflow.backends.cpu.llvm import compiler
from asyncflow.backends.cpu.llvm.compiler import counts, unmap_clean_pages
from asyncflow.backends.cpu.machine import memory
from tests.backends.cpu.native import Native, protect, random, spec

WEIGHTS = random(16, 16)


def attention(x):
    scores = np.exp((x @ WEIGHTS) @ x.transpose(0, 2, 1) / 100)
    return (scores / scores.sum(-1, keepdims=True)) @ x


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def test_thousands_of_shapes_compile_nothing_and_keep_nothing():
    f, x = af.function(attention, threads=1).trace(spec("b", "s", 16)), random(50, 100, 16)
    f(x)
    loaded, before = counts.loaded, resident()
    for batch in range(50, 0, -1):
        for length in range(1, 101):
            assert f(x[:batch, :length]).shape == (batch, length, 16)
    assert counts.loaded == loaded
    assert resident() - before < 4 * 2**20


def test_memory_comes_back_after_a_huge_input():
    native = Native(lambda x: np.tanh(x @ x.transpose(0, 2, 1)).sum(1), spec("b", "s", 16))
    native(random(1, 100, 16))
    before = resident()
    assert native(random(1, 5000, 16)) is not None  # Its scores take 100 MB.
    assert resident() - before < 16 * 2**20


def test_attention_never_holds_all_its_scores(monkeypatch):
    borrowed, borrow = [], memory.borrow_arena
    monkeypatch.setattr(memory, "borrow_arena", lambda size: borrowed.append(size) or borrow(size))
    assert Native(attention, spec("b", "s", 16))(random(1, 5000, 16)) is not None
    assert max(borrowed) < 16 * 2**20


def test_normalising_down_an_axis_takes_no_second_array(monkeypatch):
    def layers(x):
        y = x @ WEIGHTS
        centred = y - y.mean(0)
        y = centred / np.sqrt((centred * centred).mean(0))
        return (y[::2] @ WEIGHTS) @ WEIGHTS[:, :2]

    borrowed, borrow, x = [], memory.borrow_arena, random(5000, 16)
    monkeypatch.setattr(memory, "borrow_arena", lambda size: borrowed.append(size) or borrow(size))
    Native(layers, spec("n", 16)).check_between_guards(x, tolerance=1e-4)
    assert max(borrowed) < 1.6 * x.nbytes


def test_a_kept_arena_shrinks_with_the_calls():
    memory.return_arena(memory.borrow_arena(50 * 2**20))
    assert len(memory.borrow_arena(2**20)) <= memory.ALWAYS_KEPT_ARENA


def test_a_call_that_cannot_get_its_memory_is_declined():
    native = Native(lambda x: (np.exp(x[:, None, None] + x[:, None] * x)).sum(0), spec("n"))
    assert native(np.zeros(2**17, np.float32)) is None


def test_calls_leak_no_references():
    native, x = Native(lambda x, i: np.take(x, i) * 2 + 1, spec("n"), spec(1, dtype="int64")), random(5)
    (cluster,) = native.clusters
    calls = [[x, np.array([1])], [x, np.array([9])], [x[::2], np.array([1])], [x, np.array([1, 2])]]

    def references():
        return [sys.getrefcount(each) for each in (x, x.dtype, None, False, NotImplemented)]

    native(*calls[0])
    before = references()
    for inputs in calls * 1000:
        cluster.run(inputs, None)
    assert np.abs(np.subtract(references(), before)).max() < 500
    result = weakref.ref(cluster.run(calls[0], None)[0])
    assert result() is None


def test_only_a_librarys_unchanged_pages_are_unmapped(tmp_path):
    size, path = 8 * 2**20, tmp_path / "libexample.so"
    path.write_bytes(b"\1" * size)
    with open(path, "rb") as file:
        clean = np.frombuffer(mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
        relocated = np.frombuffer(mmap.mmap(file.fileno(), size // 2, mmap.MAP_PRIVATE), np.uint8)
    relocated[0] = 2
    protect(relocated.ctypes.data, size // 2, mmap.PROT_READ)
    assert clean.sum() == size
    before = resident()
    unmap_clean_pages("libexample")
    assert before - resident() > size // 2 or sys.platform != "linux"
    assert (clean.sum(), relocated[0]) == (size, 2)


def test_weights_are_packed_only_once_all_the_code_is_made(monkeypatch):
    events, load, fill = [], compiler.load, memory.Panels.fill
    monkeypatch.setattr(compiler, "load", lambda *recipe: events.append("code") or load(*recipe))
    monkeypatch.setattr(memory.Panels, "fill", lambda panels: events.append("weights") or fill(panels))
    Native(lambda x: np.tanh(x @ WEIGHTS) @ WEIGHTS.T, spec("n", 16)).check(random(3, 16))
    assert events[-2:] == ["weights", "weights"] and set(events[:-2]) == {"code"}


def test_weights_are_packed_for_a_program_that_shares_them_with_one_that_was_declined(monkeypatch):
    weights = random(16, 9)
    with monkeypatch.context() as patch:
        patch.setattr(programs, "MAX_DISTINCT_KERNELS", 0)
        patch.setattr(memory, "_packed", shared := {})
        native = Native(lambda x: x @ weights, spec("n", 16))
        assert native(random(3, 16)) is None and len(shared) == 1
        patch.setattr(programs, "MAX_DISTINCT_KERNELS", 10)
        native.clusters[0]._programs.clear()
        native.check(random(3, 16))
        assert len(shared) == 1
