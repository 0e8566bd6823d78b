"""`af.profile`: what ran when, as a Perfetto trace and as a summary."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncflow.ir import Op
from asyncflow.scopes import setting

TASK_LANE = "task"
# Recording stops here, so that profiling a long job doesn't use up its memory.
MAX_EVENTS = 1_000_000
SUMMARY_ROWS = 12
# A fused kernel may hold thousands of ops.
MAX_SOURCES = 8


@dataclass(frozen=True, slots=True, eq=False)
class Event:
    name: str
    ops: Sequence[Op]
    lane: str
    start: float
    end: float
    # The index of the event whose end let this one start.
    cause: int | None

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(str(op.location) for op in self.ops if op.location))[:MAX_SOURCES]


class Profile:
    """The ops that ran inside a `with af.profile()` block."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._lock = threading.Lock()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace for ui.perfetto.dev, with a lane for each thread, task and stream."""
        events = sorted(self._events, key=lambda event: event.start)
        lanes: dict[str, int] = {}
        records: list[dict[str, Any]] = []
        for event, lane in zip(events, _lane_names(events)):
            place = {"pid": 1, "tid": lanes.setdefault(lane, len(lanes) + 1)}
            times = {"ts": (event.start - events[0].start) * 1e6, "dur": (event.end - event.start) * 1e6}
            details = {"source": ", ".join(event.sources), "ops": len(event.ops)}
            records.append({"name": event.name, "ph": "X", **place, **times, "args": details})
        records += [
            {"name": "thread_name", "ph": "M", "pid": 1, "tid": number, "args": {"name": lane}}
            for lane, number in lanes.items()
        ]
        Path(path).write_text(json.dumps({"traceEvents": records, "displayTimeUnit": "ms"}), "utf-8")

    def summary(self) -> str:
        """The time by op, and the critical path of the call that ended last."""
        events = list(self._events)
        if not events:
            return "Nothing ran."
        last = max(events, key=lambda event: event.end)
        path = [last]
        while path[-1].cause is not None:
            path.append(events[path[-1].cause])
        wall = last.end - min(event.start for event in events)
        lines = [f"{len(events)} events in {_milliseconds(wall)}"]
        if len(events) >= MAX_EVENTS:
            lines.append(f"Only the first {MAX_EVENTS} were recorded.")
        totals = sorted(_totals(events), key=lambda row: -row[0])
        lines += ["", "Time by op:", *_table(totals)]
        lines += [
            "",
            f"Critical path, {_milliseconds(last.end - path[-1].start)}:",
            *_table(_totals(path[::-1])),
        ]
        return "\n".join(lines)


class Timeline:
    """Records events that follow one another."""

    __slots__ = ("last", "profile")

    def __init__(self, profile: Profile, cause: int | None = None) -> None:
        self.profile = profile
        self.last = cause

    def record(
        self, name: str, ops: Sequence[Op], start: float, lane: str | None = None, end: float | None = None
    ) -> None:
        """Adds an event. By default it ends now, and is in this thread's lane."""
        end = time.perf_counter() if end is None else end
        lane = lane or f"thread {threading.get_native_id()}"
        with self.profile._lock:
            events = self.profile._events
            if len(events) < MAX_EVENTS:
                events.append(Event(name, ops, lane, start, end, self.last))
                self.last = len(events) - 1


PROFILE: ContextVar[Profile | None] = ContextVar("profile", default=None)


def new_timeline() -> Timeline | None:
    """Where a call that begins now records its events, if it is being profiled."""
    recorded = PROFILE.get()
    return None if recorded is None else Timeline(recorded)


@contextmanager
def profile() -> Iterator[Profile]:
    """Records the calls made inside the block, and by the tasks started in it."""
    recorded = Profile()
    with setting(PROFILE, recorded):
        yield recorded


def _lane_names(events: Sequence[Event]) -> Iterator[str]:
    """Tasks that overlap get lanes of their own. Those that don't share one, to keep the picture small."""
    busy_until: list[float] = []
    for event in events:
        if event.lane != TASK_LANE:
            yield event.lane
            continue
        free = next((at for at, end in enumerate(busy_until) if end <= event.start), len(busy_until))
        busy_until[free : free + 1] = [event.end]
        yield f"{TASK_LANE} {free + 1}"


def _totals(events: Sequence[Event]) -> list[tuple[float, int, str]]:
    groups: dict[str, list[float]] = defaultdict(list)
    for event in events:
        groups["  ".join([event.name, *event.sources[:1]])].append(event.end - event.start)
    return [(sum(times), len(times), label) for label, times in groups.items()]


def _table(rows: Sequence[tuple[float, int, str]]) -> list[str]:
    """The longest rows, in the order given."""
    shown = set(sorted(rows, reverse=True)[:SUMMARY_ROWS])
    lines = [f"  {_milliseconds(row[0]):>12}  {row[1]:>5}x  {row[2]}" for row in rows if row in shown]
    rest = [row for row in rows if row not in shown]
    if rest:
        lines.append(f"  {_milliseconds(sum(row[0] for row in rest)):>12}          in {len(rest)} others")
    return lines


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"
