"""The traces of one Python function: which of them a call gets, and when another is made.

A trace is used only if its types fit, the arguments look as its own did, and all that it read from outside
still stands. Each miss teaches the next trace what varies: sizes that have differed become symbols, and
places that have changed become inputs. So the number of traces settles, and the first pays for no generality.
"""

import enum
import inspect
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from asyncflow.errors import SignatureError, TraceError
from asyncflow.frontend.calling import fitting
from asyncflow.frontend.calling.compiled_function import fits_of
from asyncflow.frontend.calling.generalising import attempts, generalised
from asyncflow.frontend.calling.parameters import Arguments, Fixing, flattened, leaf_type
from asyncflow.frontend.calling.runs import Request
from asyncflow.frontend.calling.traces import Traced
from asyncflow.frontend.outside.reads import MISSING, Treatment
from asyncflow.frontend.spec import Spec
from asyncflow.frontend.trace.locations import NeedsConversion
from asyncflow.frontend.trace.size_guards import Guards
from asyncflow.ir import Trace, Type
from asyncflow.runtime import Options

# Traces that calls caused, beyond which the oldest is dropped. Registered traces are always kept.
MAX_AUTOMATIC_TRACES = 32
# Of one registered trace, for other values of the settings that it reads.
MAX_VARIANTS = 4
# How far loops are unrolled to see whether a failure is Python's too.
MAX_EXACT_OPS = 3000

T = TypeVar("T")
Fit = tuple[Traced, list[Any]]


class TraceSet:
    def __init__(
        self, name: str, python: Callable[..., Any], static: Collection[str], options: Options
    ) -> None:
        self.name, self.python, self.static, self.options = name, python, static, options
        self.signature = inspect.signature(python)
        # A server shows the first: a registered one, or else the newest, which is the most general.
        self.all: list[Traced] = []
        self.lock = threading.RLock()
        self._treatment = Treatment(passes_large_arrays=options.device == "cpu" and not options.precision)
        # Symbolic signatures that failed to trace, so that each new size doesn't try them again.
        self._too_general: deque[tuple[Any, ...]] = deque(maxlen=MAX_AUTOMATIC_TRACES)
        self._fixing = Fixing.OPTIONS

    def with_arguments(
        self,
        use: Callable[[Arguments, list[Any]], T],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        fixing: Fixing = Fixing.OPTIONS,
    ) -> T:
        """Traces; and again if that fails, with the defaults that the caller left out as constants."""
        arguments, leaves = flattened(self.name, self.signature, self.static, args, kwargs, fixing)
        try:
            return use(arguments, leaves)
        except TraceError:
            fixed, leaves = flattened(
                self.name, self.signature, self.static, args, kwargs, max(fixing, Fixing.DEFAULTS)
            )
            if fixed.structure == arguments.structure:
                raise
        return use(fixed, leaves)

    def _with_conversion(self, use: Callable[..., T], *call: Any) -> T:
        """Converts the source only if nothing else will do."""
        try:
            return self.with_arguments(partial(use, converts=False), *call)
        except NeedsConversion:
            pass
        return self.with_arguments(partial(use, converts=True), *call)

    def request(self, arguments: Arguments, types: list[Type], **how: Any) -> Request:
        return Request(self.name, self.python, self.signature, arguments, types, **how)

    def register(self, specs: Sequence[Any], named_specs: dict[str, Any]) -> None:
        with self.lock:
            traced = self._with_conversion(
                lambda arguments, leaves, converts: self._traced(
                    self.request(arguments, list(map(leaf_type, leaves)), converts=converts), True
                ),
                specs,
                named_specs,
            )
            description = fitting.describe("", traced.trace)
            others = [each for each in self.all if fitting.describe("", each.trace) != description]
            self.all = sorted([*others, traced], key=lambda each: not each.is_registered)

    def fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Fit:
        """The trace for a call, and the arguments of its graph."""
        if (fitted := self._existing(args, kwargs, [])) is not None:
            return fitted
        with self.lock:
            stale: list[Traced] = []
            # Another thread may have made the trace meanwhile.
            if (fitted := self._existing(args, kwargs, stale)) is not None:
                return fitted
            self.signature = inspect.signature(self.python)  # A notebook may have swapped its defaults.
            given = fitting.bind_names(stale[0].trace.parameters, args, kwargs) if stale else {}
            outdated = [each for each in stale if self._note_changes(each, given)]
            registered = next((each for each in stale if each.is_registered), None)
            if registered is None:
                traced = self._with_conversion(self._for_call, args, kwargs, self._fixing)
                self.keep(traced)
            else:
                arguments = replace(registered.request.arguments, statics=registered.statics(given))
                traced = self._traced(
                    replace(registered.request, arguments=arguments, signature=self.signature), True
                )
                at = self.all.index(registered)
                self.all = [*self.all[:at], traced, *self.all[at:]]
                outdated += [each for each in stale if each.is_registered][MAX_VARIANTS - 1 :]
            # One for other sizes stays, as `af.save` traces it again.
            self.all = [
                each
                for each in self.all
                if each not in outdated or each.request.types != traced.request.types
            ]
        return self.first_call(traced, args, kwargs)

    def first_call(self, traced: Traced, args: Sequence[Any], kwargs: dict[str, Any]) -> Fit:
        inputs, traced.first_inputs = traced.first_inputs, []
        return traced, fitting.fit(traced.trace, args, kwargs, exact=False) + inputs

    def keep(self, traced: Traced) -> None:
        with self.lock:
            automatic = [traced, *(each for each in self.all if not each.is_registered)]
            self.all = [*(each for each in self.all if each.is_registered), *automatic[:MAX_AUTOMATIC_TRACES]]

    def exact(self, args: Sequence[Any], kwargs: dict[str, Any], converts: bool) -> Traced:
        """A trace for just these sizes and Python numbers, those from outside and loops' counters too."""
        treatment = replace(self._treatment, volatile=frozenset())
        arguments, leaves = flattened(self.name, self.signature, self.static, args, kwargs, Fixing.NUMBERS)
        how = {"converts": True, "unrolled": None, "max_ops": MAX_EXACT_OPS} if converts else {}
        request = self.request(arguments, list(map(leaf_type, leaves)), **how)
        return Traced(request, treatment, self.options, False)

    def frozen(self) -> tuple[Trace, ...]:
        """Every trace, with the values that are outside now."""
        traces: dict[tuple[Any, ...], Trace] = {}
        failures = []
        with self.lock:
            for each in self.all:
                try:
                    frozen = each.frozen()
                    traces.setdefault(frozen.purpose, frozen.stored)
                except Exception as error:
                    # A call of long ago may not fit the weights of today.
                    if each.is_registered or each.check() is not None:
                        raise
                    failures.append(error)
        if failures and not traces:
            raise failures[0]
        return tuple(traces.values())

    def _existing(self, args: Sequence[Any], kwargs: dict[str, Any], stale: list[Traced]) -> Fit | None:
        """Only a registered trace converts its arguments: the others must give what NumPy would."""
        for exact in (True, False):
            candidates = [each for each in self.all if exact or (each.is_registered and each not in stale)]
            for traced, arguments in fits_of(candidates, args, kwargs, exact)[0]:
                given = fitting.bind_names(traced.trace.parameters, args, kwargs)
                if traced.suits(given, arguments):
                    if (complete := traced.check(arguments, traced.statics(given))) is not None:
                        return traced, complete
                    stale.append(traced)
        return None

    def _note_changes(self, stale: Traced, given: dict[str, Any]) -> bool:
        """Learns what changes. Returns False if only settings have, which may well change back."""
        changed = list(stale.reads.changed(stale.statics(given)))
        needed = self._treatment.needed
        self._treatment = replace(
            self._treatment, volatile=self._treatment.volatile.union(x.path for x in changed)
        )
        if any(
            read.owner is default for read in changed for default in stale.request.arguments.mutable_defaults
        ):
            self._fixing = Fixing.DEFAULTS
        return not all(
            (isinstance(read.value, bool | str | bytes | enum.Enum | None) and read.key is not None)
            or read.value is MISSING
            or (read.path in needed and isinstance(read.value, int | float))
            for read in changed
        )

    def _traced(self, request: Request, is_registered: bool = False) -> Traced:
        traced = Traced(request, self._treatment, self.options, is_registered)
        needed = traced.reads.candidates.keys() - (traced.treatment.inputs or ())
        self._treatment = replace(self._treatment, needed=self._treatment.needed | needed)
        return traced

    def _general(self, request: Request) -> Traced:
        """A loop over a symbolic size is worth converting, though each size could have a trace."""
        try:
            return self._traced(request)
        except NeedsConversion:
            if request.converts or not request.tests_sizes:
                raise
        return self._traced(replace(request, converts=True))

    def _for_call(self, arguments: Arguments, leaves: list[Any], converts: bool) -> Traced:
        """Traces for these shapes, with the sizes that have differed between calls left symbolic."""
        if any(isinstance(leaf, Spec) for leaf in leaves):
            raise SignatureError(f"{self.name}: a Spec goes to .trace(), and an array to a call")
        general = types = list(map(leaf_type, leaves))
        for each in reversed(self.all):
            if not each.is_registered and each.request.arguments.structure == arguments.structure:
                general = generalised(general, each.request.types)
        failed = []
        for attempt in attempts(general, types):
            # Sizes of 0 and 1 tend to be the special cases, so no answer is taken from them.
            typical = all(
                isinstance(size, int) and size > 1 for size in Guards(attempt, leaves).example.values()
            )
            key = arguments.structure, tuple(attempt), typical, converts
            if key not in self._too_general:
                try:
                    traced = self._general(
                        self.request(arguments, attempt, tests_sizes=typical, converts=converts)
                    )
                    break
                except Exception:
                    # It needs a size as a Python int, as `tuple(x)` does; or it fails again below.
                    failed.append(key)
        else:
            traced = self._traced(self.request(arguments, types, converts=converts))
        # Not before, or one call that the function rejects would keep every later size exact.
        self._too_general.extend(failed)
        return traced
