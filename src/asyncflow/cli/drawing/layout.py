"""Places boxes in rows, so that every arrow points down and passes between the boxes on its way."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from asyncflow.cli.drawing.boxes import Box, Source

# More would need sideways scrolling. The rest move down.
MAX_BOXES_IN_ROW = 8
BOX_GAP, LANE_GAP, ROW_GAP = 18, 9, 30
SWEEPS = 4
# A line holds its course against this many boxes, so that long ones run straight.
LANE_WEIGHT = 4
# Draws boxes to the middle, so that a long model doesn't wander sideways.
PULL = 0.15


@dataclass(eq=False)
class Spot:
    """A box, or without one, the lane in which a line crosses a row. `x` is its middle and `y` its top."""

    box: Box | None
    width: float = 0
    height: float = 0
    x: float = 0
    y: float = 0
    above: list["Spot"] = field(default_factory=list)
    below: list["Spot"] = field(default_factory=list)


class Link(NamedTuple):
    upper: Spot
    lower: Spot
    is_chain: bool


class Layout(NamedTuple):
    rows: list[list[Spot]]
    links: list[Link]
    width: float
    height: float


def laid_out(boxes: Sequence[Box], measure: Callable[[Box], tuple[float, float]]) -> Layout:
    row_of = _rows(boxes)
    rows: list[list[Spot]] = [[] for _ in range(max(row_of.values(), default=-1) + 1)]
    spots = {box: Spot(box, *measure(box)) for box in boxes}
    links: list[Link] = []
    # All the arrows from one source share a line, and branch off it.
    lines: dict[Source, list[Spot]] = {}
    for box in boxes:
        rows[row_of[box]].append(spots[box])
        for source in box.sources:
            line, top = lines.setdefault(source, [spots[source.box]]), row_of[source.box]
            while top + len(line) < row_of[box]:
                rows[top + len(line)].append(lane := Spot(None))
                links.append(Link(line[-1], lane, source.is_chain))
                line.append(lane)
            links.append(Link(line[row_of[box] - top - 1], spots[box], source.is_chain))
    for upper, lower, _ in links:
        upper.below.append(lower)
        lower.above.append(upper)
    rows = [row for row in rows if row]
    return Layout(rows, links, _spread_across(rows), _spread_down(rows))


def _rows(boxes: Sequence[Box]) -> dict[Box, int]:
    row_of: dict[Box, int] = {}
    filled: Counter[int] = Counter()
    for box in boxes:
        row = max((row_of[source.box] + 1 for source in box.sources), default=0)
        while filled[row] >= MAX_BOXES_IN_ROW:
            row += 1
        row_of[box] = row
        filled[row] += 1
    # A box that needs nothing sits just above its first reader, instead of trailing a line from the top.
    first_read: dict[Box, int] = {}
    for box in reversed(boxes):
        row = first_read.get(box, 0) - 1
        if not box.sources and box.kind != "input" and row > row_of[box] and filled[row] < MAX_BOXES_IN_ROW:
            row_of[box] = row
            filled[row] += 1
        for source in box.sources:
            first_read[source.box] = min(row_of[box], first_read.get(source.box, row_of[box]))
    return row_of


def _spread_across(rows: list[list[Spot]]) -> float:
    for row in rows:
        _pack(row)
    for arrange in (_order, _align):
        for _ in range(SWEEPS):
            for row in reversed(rows):
                arrange(row, lambda spot: spot.below)
            for row in rows:
                arrange(row, lambda spot: spot.above)
    spots = [spot for row in rows for spot in row]
    left = min((spot.x - spot.width / 2 for spot in spots), default=0)
    for spot in spots:
        spot.x -= left
    return max((spot.x + spot.width / 2 for spot in spots), default=0)


def _offsets(row: list[Spot]) -> list[float]:
    """Where the spots are when they touch."""
    offsets = [0.0]
    for left, right in pairwise(row):
        gap = BOX_GAP if left.box or right.box else LANE_GAP
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + gap)
    return offsets


def _pack(row: list[Spot]) -> None:
    offsets = _offsets(row)
    for spot, offset in zip(row, offsets):
        spot.x = offset - offsets[-1] / 2


def _middle(spots: list[Spot]) -> float:
    return sum(spot.x for spot in spots) / len(spots)


def _order(row: list[Spot], neighbours: Callable[[Spot], list[Spot]]) -> None:
    """Sorts a row by where its neighbours are, which undoes most crossings."""
    row.sort(key=lambda spot: _middle(neighbours(spot) or [spot]))
    _pack(row)


def _align(row: list[Spot], neighbours: Callable[[Spot], list[Spot]]) -> None:
    """Moves each spot as near to its neighbours as it can get without an overlap."""
    wanted, offsets = {}, _offsets(row)
    for spot in row:
        # A lane follows its own line, and a box follows other boxes if it can.
        near = neighbours(spot)
        near = [other for other in near if (other.box is None) == (spot.box is None)] or near or [spot]
        wanted[spot] = _middle(near) * (1 - PULL if spot.box else 1)
    # Spots that push against each other move as one block: its weighted shift, weight and count.
    blocks: list[tuple[float, float, int]] = []
    for spot, offset in zip(row, offsets):
        weight: float = 1 if spot.box else LANE_WEIGHT
        total, count = (wanted[spot] - offset) * weight, 1
        while blocks and blocks[-1][0] / blocks[-1][1] > total / weight:
            other = blocks.pop()
            total, weight, count = total + other[0], weight + other[1], count + other[2]
        blocks.append((total, weight, count))
    shifts = [total / weight for total, weight, count in blocks for _ in range(count)]
    for spot, offset, shift in zip(row, offsets, shifts):
        spot.x = offset + shift


def _spread_down(rows: list[list[Spot]]) -> float:
    y = 0.0
    for row in rows:
        height = max(spot.height for spot in row)
        for spot in row:
            spot.y, spot.height = y, height
        y += height + ROW_GAP
    return y
