"""`for` and `while` in converted code.

A loop runs in Python while its condition is real, unless it is long. Otherwise the rest of it is *rolled*
into a `loop` op. The body is run in a region from the state as it is; whatever that changed becomes a slot,
and the body is run again from the merged state, until merging adds nothing. That last run is right for every
iteration.

If the first iteration changes the form of the state, as from None or 0 to an array, it is *peeled*: run
apart.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.frontend.flow.branches import Block
from asyncflow.frontend.flow.exits import SURELY, Way
from asyncflow.frontend.flow.frames import Variables
from asyncflow.frontend.flow.merging import Merge
from asyncflow.frontend.flow.regions import Converter, Region, Side, current_converter
from asyncflow.frontend.flow.slots import Slot
from asyncflow.frontend.numpy.dispatch import astype
from asyncflow.frontend.trace import size_guards
from asyncflow.frontend.trace.hooks import hooked, unhooked
from asyncflow.frontend.trace.locations import current_location, trace_error
from asyncflow.frontend.trace.recording import Tracing, active_tracing
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.frontend.varying.choices import UNUSED
from asyncflow.ir import TensorType
from asyncflow.ops.registry import graph_effects

# Iterations that a traced `break` may skip: how many lie inside one another, and how many there may be.
MAX_NESTED_TRIPS = 4
MAX_SKIPPABLE_TRIPS = 1000
MAX_PASSES = 12
# Iterations in flight. Effects are in order, so running far ahead of them would only hold memory.
WINDOW, MAX_WINDOW, WINDOW_WITH_EFFECTS = 64, 1024, 10


class Loop:
    def __init__(self, frame: Variables, live: Collection[str]) -> None:
        self.frame, self.live = frame, live
        # The iterations that Python has run, and the ops of the last one.
        self.done = self.ops = 0
        self.skippable = 0
        self.is_over = self.is_peeled = False
        # Whether anything needs to know that it ended by `break`.
        self.has_else = False

    def test(self, position: Any) -> Any:
        raise NotImplementedError

    def step(self, position: Any) -> None:
        raise NotImplementedError

    def is_long(self) -> bool:
        return False

    def pays(self, again: Any, ops: int) -> bool:
        """Whether to roll it although its condition is real, given what a trial iteration showed."""
        return ops > 0

    def run(self, orelse: Block | None) -> None:
        frame, self.has_else = self.frame, orelse is not None
        self._go_on(0)
        if orelse is not None:
            frame.exit = frame.exit.renamed(Way.BREAK, Way.BROKEN)
            frame.unless_left(orelse, self.live)
        frame.exit = frame.exit.renamed(Way.BREAK if orelse is None else Way.BROKEN, Way.ONWARD)

    def _go_on(self, depth: int) -> None:
        frame, converter = self.frame, current_converter()
        while not self.is_over:
            frame.exit = frame.exit.renamed(Way.CONTINUE, Way.ONWARD)
            if Way.ONWARD not in frame.exit.possible:
                self.is_over = True
            elif len(frame.exit.possible) == 1:
                self._advance(converter)
            elif depth == MAX_NESTED_TRIPS:
                return
            else:
                self.skippable += 1
                if self.skippable > MAX_SKIPPABLE_TRIPS:
                    raise trace_error(
                        "a traced value ends this loop, but its iterations differ in Python, so that it "
                        "would be unrolled without end. Loop over a range or an array"
                    )
                frame.unless_left(lambda: self._go_on(depth + 1), self.live)
                if depth:
                    return

    def _advance(self, converter: Converter | None) -> None:
        go = self.test(self.done)
        if converter is None:  # The function has outlived its trace.
            self.is_over = not go
        elif isinstance(go, Tracer) or (go and self.needs_loop()):
            self.is_over = unhooked(self._rolled, go)
        else:
            self.is_over = not go or (self.is_long() and self._rolled_for_length(converter))
        if not self.is_over:
            before = converter.ops if converter else 0
            self.step(self.done)
            self.done, self.ops = self.done + 1, converter.ops - before if converter else 0

    def needs_loop(self) -> bool:
        """Whether it may never end in Python."""
        return False

    def _rolled_for_length(self, converter: Converter) -> bool:
        """If this fails, or anything after it does, the function is traced again with this loop unrolled."""
        site = current_location()
        if converter.unrolled is None or site in converter.unrolled:
            return False
        converter.rolling += 1
        try:
            is_rolled = unhooked(self._rolled, True)
        except Exception:
            if not converter.blamed:
                converter.rolled.append(site)
                converter.blamed = True
            raise
        finally:
            converter.rolling -= 1
        converter.rolled += [site] * is_rolled
        return is_rolled

    def _rolled(self, go: Any) -> bool:
        """Records the rest of the loop; or returns False, for Python to run an iteration."""
        region = Region(*vars(self).values(), dead=self.frame.dead(self.live))
        sides, merge = [Side(region.outer)], None
        try:
            for _ in range(MAX_PASSES):
                before, trial = region.converter.ops, _Pass(self, merge)
                sides.append(region.run("loop", trial.run))
                is_last = sides[-1].failure is not None or trial.again is False
                if merge is None and go is True and not self.pays(trial.again, region.converter.ops - before):
                    return False
                if merge is not None and go is True and self.is_better_unrolled(sides[-1].tracing):
                    return False
                if is_last:
                    break
                later = Merge(region, sides, list(map(self.frame.unused_after, sides)))
                if later.first_differs and not self.is_peeled:
                    break
                if merge is not None and later.signature() == merge.signature():
                    self._record(go, later, trial)
                    return True
                merge = later
            else:
                raise trace_error(
                    "the variables of this loop change their form in each iteration. Keep what grows in a "
                    "list or an array, not in a tuple or a dict"
                )
        finally:
            for side in sides[1:]:
                side.tracing.finished = True
        self.is_peeled = True
        if go is not True:
            runs = go if (decided := size_guards.decide(go)) is None else decided
            hooked(lambda: self.frame.branch(runs, self._peel, None, self.live, is_likely=True))
        return go is not True

    def _peel(self) -> None:
        self.step(self.done)
        self.done += 1
        self._go_on(0)

    def _record(self, go: Any, merge: Merge, last: "_Pass") -> None:
        outer, body, slots = merge.region.outer, merge.sides[-1].tracing, merge.slots
        with body.active():
            state = [slot.value_on(-1, outer) for slot in slots]
            graph = body.finish([astype(last.again, bool), last.position + 1, *state])
        first = [slot.value_on(0, outer) for slot in slots]
        window = WINDOW_WITH_EFFECTS if graph_effects(graph).writes else self.window()
        captured = control.used_captures(body, graph)
        graph = replace(graph, parameters=(*graph.parameters[: 1 + len(slots)], *captured.values()))
        operands = astype(go, bool), np.int64(self.done), *first, *(Tracer(outer, x) for x in captured)
        _, *results = ops.loop(*operands, body=graph, carried=1 + len(slots), window=window)
        if not last.jumps:
            results = list(map(self.with_length, results, slots, last.parameters, first))
        merge.apply(results, first_side=int(go is True))
        if self.is_endless() and Way.BREAK not in last.jumps and Way.RETURN in last.jumps:
            self.frame.exit = SURELY[Way.RETURN]

    def is_endless(self) -> bool:
        return False

    def is_better_unrolled(self, body: Tracing) -> bool:
        return False

    def window(self) -> int:
        return WINDOW

    def with_length(self, result: Any, slot: Slot, parameter: Tracer, first: Any) -> Any:
        return result

    def again(self, position: Any) -> Any:
        """Whether there is a next iteration, after one that may have left."""
        frame = self.frame
        return frame.branch(frame.exit.way == 0, lambda: self.test(position), lambda: False, self.live)


class _Pass:
    """One run of a body that is being rolled."""

    def __init__(self, loop: Loop, merge: Merge | None) -> None:
        self.loop, self.merge = loop, merge
        self.position: Any = loop.done
        self.parameters: list[Tracer] = []
        self.again: Any = False
        self.jumps: frozenset[Way] = frozenset()

    def run(self) -> Any:
        loop, frame, tracing = self.loop, self.loop.frame, active_tracing()
        if self.merge is not None:
            self.position = tracing.parameter(TensorType((), np.dtype(np.int64)), weak=True)
            self.parameters = [tracing.parameter(slot.type) for slot in self.merge.slots]
            self.merge.apply(self.parameters)
            frame.exit, frame.result.cell_contents = SURELY[Way.ONWARD], UNUSED
        loop.step(self.position)
        frame.exit = frame.exit.renamed(Way.CONTINUE, Way.ONWARD)
        self.jumps = frame.exit.possible - {Way.ONWARD}
        self.again = Way.ONWARD in frame.exit.possible and loop.again(self.position + 1)
        if not loop.has_else:
            frame.exit = frame.exit.renamed(Way.BREAK, Way.ONWARD)
        return UNUSED
