"""What traced code sees of `np.random` and `random`."""

import random
from typing import Any

from asyncflow.frontend.numpy.calls import Arguments
from asyncflow.frontend.outside.states import is_random
from asyncflow.frontend.rebinding import proxies
from asyncflow.frontend.rebinding.session import SESSION, originals
from asyncflow.frontend.trace.aliasing import begin_write
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import Tracer

_SEEDED = {"default_rng", "Generator", "RandomState", "SeedSequence", "Random"}
_SEEDED |= {"MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"}
_REMEDY = "Pass a seed as an argument and use af.random.uniform(seed, shape), af.random.normal and so on"


def stand_in(x: Any) -> Any:
    """A generator that the function seeds itself draws the same numbers on every call, so it may stay."""
    owner = getattr(x, "__self__", x) if callable(x) else x
    if is_random(owner):
        return _refuse_to_draw if callable(x) else _Unseeded()
    module = str(getattr(x, "__module__", "")) if callable(x) else ""
    if not (module.startswith("numpy.random") or x is random.Random):
        return None
    if x.__name__ not in _SEEDED:
        return x if isinstance(x, type) else _refuse_to_draw

    def seeded(*args: Any, **kwargs: Any) -> Any:
        seeds = (*args, *kwargs.values())
        if not seeds or seeds[0] is None or isinstance(seeds[0], _Unseeded) or Arguments(seeds, {}).traced:
            _refuse_to_draw()
        generator, session = Arguments(originals(args), kwargs).pass_to(x), SESSION.get()
        if session is None or isinstance(generator, random.Random):
            return generator
        return session.remember(generator, _Seeded(generator))

    return proxies.class_stand_in(x, seeded) if isinstance(x, type) else seeded


def _refuse_to_draw(*args: Any, **kwargs: Any) -> Any:
    raise trace_error(
        f"random numbers drawn while tracing would be the same on every call. {_REMEDY}; "
        "or pass the numbers in"
    )


class _Unseeded:
    """A source of random numbers from outside the function."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _refuse_to_draw


class _Seeded:
    """Its draws are known arrays, which traced values may index and be stored in."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._generator, name)

        def draw(*args: Any, **kwargs: Any) -> Any:
            arguments = Arguments(originals(args), {key: originals(value) for key, value in kwargs.items()})
            if arguments.traced:
                raise trace_error(f"NumPy's .{name} can't take a traced value or size. {_REMEDY}")
            for target in (kwargs.get("out"), *args[: name == "shuffle"]):
                if isinstance(target, Tracer):
                    begin_write(target)
            return arguments.pass_to(method)

        return draw if callable(method) else method
