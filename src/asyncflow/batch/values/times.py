"""Timestamps and dates, typed or written out, as numbers and as ISO 8601."""

import functools
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from asyncflow.batch.outcomes import BadValue, InDoubt
from asyncflow.batch.values.columns import numbers_of
from asyncflow.ir import Array

NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
NEEDS_UNIT = "To feed the time since 1970 UTC as a number, give --time-unit s, ms, us or ns"
_DAY = 86400 * 10**9
_TIME = re.compile(
    r"""(?P<date>.+?)
    (?: (?:T|,?\ +) (?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])
        (?::(?P<second>[0-5][0-9]) (?:[.,](?P<fraction>[0-9]{1,9}))?)?
        \s*(?P<half>[AP]M)? \s*(?:Z|UTC|GMT)?
        (?:(?P<sign>[+-])(?P<hours>[01][0-9]):?(?P<minutes>[0-5][0-9])?)? (?:\ UTC)?
    )?""",
    re.VERBOSE | re.IGNORECASE,
)
_MAX_TIME_CHARACTERS = 80
DATE_ORDERS = {"dmy": ["%d/%m/%Y", "%d-%m-%Y"], "mdy": ["%m/%d/%Y", "%m-%d-%Y"]}
_YEAR_LAST = re.compile(r"\s*([0-9]{1,2})[/-]([0-9]{1,2})[/-][0-9]{4}")
_DATES = [f"%Y{mark}%m{mark}%d" for mark in "-/."] + ["%d.%m.%Y"]
_DATES += [
    form.replace("%b", month)
    for form in ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%a, %d %b %Y")
    for month in ("%b", "%B")
]


def is_time(type: Any) -> bool:
    return bool(pa.types.is_timestamp(type) or pa.types.is_date(type))


def since_1970(column: Any, unit: str | None, whole: bool) -> Array:
    """A whole number is rounded down. A time with no zone is taken for UTC."""
    if unit is None:
        raise InDoubt(f"holds {column.type}. {NEEDS_UNIT}")
    ticks, tick = _ticks(column)
    if tick < NANOSECONDS[unit]:
        wholes, rest = np.divmod(ticks, NANOSECONDS[unit] // tick)
        return wholes if whole else wholes + rest / (NANOSECONDS[unit] // tick)
    scale = tick // NANOSECONDS[unit]
    if whole and (abs(ticks) > (2**63 - 1) // scale).any():
        raise BadValue(f"has a time too far from 1970 to count in {unit}. Give a longer --time-unit")
    return ticks * (scale if whole else float(scale))


def iso_texts(column: Any) -> Any:
    """With a fraction of a second only where there is one, and Z for an instant."""
    ticks, tick = _ticks(column)
    if pa.types.is_date(column.type):
        return pa.array(
            np.datetime_as_string((ticks // (_DAY // tick)).astype("M8[D]")).tolist(), pa.string()
        )
    times, zone = ticks.astype(f"M8[{column.type.unit}]"), "Z" if column.type.tz else ""
    texts = np.datetime_as_string(times).tolist()
    return pa.array([re.sub(r"\.0+$", "", text) + zone for text in texts], pa.string())


def date_order_in(cells: Iterable[str]) -> str | None:
    """The order of day and month, if some of these show it and none shows the other."""
    dates = list(filter(None, map(_YEAR_LAST.match, cells)))
    shown = [order for at, order in enumerate(DATE_ORDERS, 1) if any(int(date[at]) > 12 for date in dates)]
    return shown[0] if len(shown) == 1 else None


def parsed_time(cell: str, unit: str, whole: bool, order: str | None = None) -> Decimal | None:
    """None if it doesn't spell a time."""
    match = _TIME.fullmatch(cell.strip()) if len(cell) <= _MAX_TIME_CHARACTERS else None
    days = _days(match["date"], order) if match else ()
    if match is None or not days:
        return None
    if len(days) > 1:
        raise InDoubt(
            f"has {cell!r}, which may give the day or the month first. Give --date-order dmy or mdy"
        )
    hour, minute, second, hours, minutes = (
        int(match[key] or 0) for key in ("hour", "minute", "second", "hours", "minutes")
    )
    if hour > (12 if match["half"] else 23):
        return None
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].upper() == "PM")
    ahead = (60 * hours + minutes) * (-1 if match["sign"] == "-" else 1)
    seconds = 60 * (60 * hour + minute - ahead) + second
    count = days[0] * _DAY + seconds * 10**9 + int((match["fraction"] or "").ljust(9, "0"))
    return Decimal(count // NANOSECONDS[unit]) if whole else Decimal(count) / NANOSECONDS[unit]


def spells_time(cell: object) -> bool:
    try:
        return isinstance(cell, str) and parsed_time(cell, "s", True) is not None
    except InDoubt:
        return True


@functools.lru_cache(1 << 14)
def _days(text: str, order: str | None) -> Sequence[int]:
    """Since 1970, for each day that it may mean."""
    days = set()
    forms = [form for each, own in DATE_ORDERS.items() if order in (None, each) for form in own]
    for form in _DATES + forms if re.search("[0-9]{4}", text) else ():
        with suppress(ValueError):
            days.add((datetime.strptime(text, form).date() - date(1970, 1, 1)).days)
    return sorted(days)


def _ticks(column: Any) -> tuple[Array, int]:
    """The stored integers, and how many nanoseconds each stands for."""
    if pa.types.is_date32(column.type):
        return numbers_of(column.view(pa.int32())).astype(np.int64), _DAY
    return numbers_of(column.view(pa.int64())), NANOSECONDS[getattr(column.type, "unit", "ms")]
