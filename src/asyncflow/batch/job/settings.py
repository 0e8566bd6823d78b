"""A job's options, checked."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import date
from typing import Any

import numpy as np

from asyncflow.batch.values.times import DATE_ORDERS, NANOSECONDS
from asyncflow.errors import Error

DEFAULT_MAX_REJECTS = 1000


@dataclass(frozen=True)
class Settings:
    columns: Mapping[str, tuple[str, ...]]
    keep: tuple[str, ...]
    # As text, the way that a CSV cell would have it.
    fill: Mapping[str, str]
    time_unit: str | None
    date_order: str | None
    nulls_as_nan: bool
    binary_strings: bool
    batch_size: int | None
    concurrency: int | None
    retries: int
    # None if there is no rejects file.
    max_rejects: int | None

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> Settings:
        """From the arguments of `run` or `apply`, by name."""
        given = Settings(*(arguments[field.name] for field in fields(Settings)))
        check_counts(1, batch_size=given.batch_size, concurrency=given.concurrency)
        check_counts(0, max_rejects=given.max_rejects, retries=given.retries)
        limit, has_rejects = given.max_rejects, arguments["rejects"] is not None
        if limit is not None and not has_rejects:
            raise Error("--max-rejects needs --rejects FILE, where the bad rows go")
        if given.time_unit not in (None, *NANOSECONDS):
            raise Error(f"--time-unit must be one of {', '.join(NANOSECONDS)}, not {given.time_unit!r}")
        if given.date_order not in (None, *DATE_ORDERS):
            raise Error(f"--date-order must be {' or '.join(DATE_ORDERS)}, not {given.date_order!r}")
        if not isinstance(given.fill or {}, Mapping):
            raise Error(f"fill maps a column to a value, as in {{'age': 0}}; it is not {given.fill!r:.60}")
        return replace(
            given,
            columns={name: _terms(terms) for name, terms in (given.columns or {}).items()},
            keep=_terms(given.keep),
            fill={str(column): _as_cell(column, value) for column, value in (given.fill or {}).items()},
            max_rejects=DEFAULT_MAX_REJECTS if limit is None and has_rejects else limit,
        )


def check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count >= least):
            raise Error(f"{name} must be an integer of at least {least}, not {count!r}")


def _terms(terms: str | Sequence[str]) -> tuple[str, ...]:
    return (terms,) if isinstance(terms, str) else tuple(map(str, terms))


def _as_cell(column: str, value: object) -> str:
    if value is None:
        raise Error(f"fill needs a value for column {column!r}, not None")
    if isinstance(value, list | tuple | np.ndarray):
        return json.dumps(np.asarray(value).tolist())
    if isinstance(value, date):
        return value.isoformat()
    return value.decode() if isinstance(value, bytes) else str(value)
