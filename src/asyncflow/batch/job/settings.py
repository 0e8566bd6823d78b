"""A job's options, checked."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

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
    def of(
        *,
        columns: Mapping[str, str | Sequence[str]] | None = None,
        keep: str | Sequence[str] = (),
        fill: Mapping[str, object] | None = None,
        time_unit: str | None = None,
        date_order: str | None = None,
        nulls_as_nan: bool = False,
        binary_strings: bool = False,
        batch_size: int | None = None,
        concurrency: int | None = None,
        retries: int = 0,
        rejects: object = None,
        max_rejects: int | None = None,
    ) -> Settings:
        check_counts(1, batch_size=batch_size, concurrency=concurrency)
        check_counts(0, max_rejects=max_rejects, retries=retries)
        if max_rejects is not None and rejects is None:
            raise Error("--max-rejects needs --rejects FILE, where the bad rows go")
        if time_unit not in (None, *NANOSECONDS):
            raise Error(f"--time-unit must be one of {', '.join(NANOSECONDS)}, not {time_unit!r}")
        if date_order not in (None, *DATE_ORDERS):
            raise Error(f"--date-order must be {' or '.join(DATE_ORDERS)}, not {date_order!r}")
        if not isinstance(fill or {}, Mapping):
            raise Error(f"fill maps a column to a value, as in {{'age': 0}}; it is not {fill!r:.60}")
        return Settings(
            {name: _terms(terms) for name, terms in (columns or {}).items()},
            _terms(keep),
            {str(column): _as_cell(column, value) for column, value in (fill or {}).items()},
            time_unit,
            date_order,
            nulls_as_nan,
            binary_strings,
            batch_size,
            concurrency,
            retries,
            DEFAULT_MAX_REJECTS if max_rejects is None and rejects is not None else max_rejects,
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
    return (
        value.isoformat()
        if isinstance(value, date)
        else value.decode()
        if isinstance(value, bytes)
        else str(value)
    )
