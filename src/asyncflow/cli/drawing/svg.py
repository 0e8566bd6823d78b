"""Writes the picture: one panel for each function, with those of branches and loops below their callers."""

from collections.abc import Iterator, Sequence
from html import escape

from asyncflow.cli.drawing.boxes import Box, Panel, boxes_of
from asyncflow.cli.drawing.layout import Link, Spot, laid_out

MARGIN, LINE_HEIGHT, HEADING_HEIGHT, MIN_WIDTH = 24, 15, 56, 860
# Of a monospaced font at 12 pixels.
CHARACTER_WIDTH = 7.3
MAX_CHARACTERS = 36

DATA, CHAIN = "#57606a", "#cf222e"
# The fill and the legend of each kind of box.
STYLES = {
    "input": ("#dafbe1", "input"),
    "compute": ("#f6f8fa", "compute"),
    "kernel": ("#ddf4ff", "Python kernel"),
    "state": ("#ffebe9", "state or check"),
    "control": ("#fbefff", "control"),
    "result": ("#fff8c5", "result"),
}


def draw(entries: Sequence[Panel]) -> str:
    panels = list(entries)
    titles = {panel.graph: panel.title for panel in panels}
    for panel in panels:
        for graph in (graph for op in panel.graph.ops for graph in op.graphs):
            if graph not in titles:
                titles[graph] = f"#{len(panels) + 1 - len(entries)} {graph.name}"
                panels.append(Panel(titles[graph], graph))
    parts, width, y = list(_legend()), float(MIN_WIDTH), 2.0 * MARGIN
    for panel in panels:
        boxes, note = boxes_of(panel, titles)
        layout = laid_out(boxes, _measure)
        parts += [
            f'<g transform="translate({MARGIN} {y + HEADING_HEIGHT:.0f})">',
            f'<text y="-34" font-size="16" font-weight="bold">{_safe(_short(panel.title))}</text>',
            f'<text y="-16" fill="{DATA}">{_safe(note)}</text>',
            *map(_link, layout.links),
            *(_box(spot, spot.box) for row in layout.rows for spot in row if spot.box),
            "</g>",
        ]
        width, y = max(width, layout.width + 2 * MARGIN), y + HEADING_HEIGHT + layout.height
    size = f'width="{width:.0f}" height="{y:.0f}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width:.0f} {y:.0f}"'
    head += ' font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="12" fill="#1f2328">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _safe(text: str) -> str:
    """Names come from the model. XML has no way at all to write most control characters."""
    return escape("".join(each if each.isprintable() or each == "\n" else "\ufffd" for each in text))


def _short(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else text[: MAX_CHARACTERS - 1] + "…"


def _measure(box: Box) -> tuple[float, float]:
    lines = [box.title, *box.lines]
    return max(len(_short(line)) for line in lines) * CHARACTER_WIDTH + 16, len(lines) * LINE_HEIGHT + 8


def _stroke(is_chain: bool) -> str:
    dashes = ' stroke-dasharray="5 3"' if is_chain else ""
    return f'fill="none" stroke="{CHAIN if is_chain else DATA}" stroke-width="1.3"{dashes}'


def _legend() -> Iterator[str]:
    x = float(MARGIN)
    for fill, label in STYLES.values():
        yield f'<rect x="{x:.0f}" y="13" width="14" height="14" rx="3" fill="{fill}" stroke="{DATA}"/>'
        yield f'<text x="{x + 20:.0f}" y="24">{label}</text>'
        x += len(label) * CHARACTER_WIDTH + 36
    for label, is_chain in (("value", False), ("chain", True)):
        yield f'<path d="M{x:.0f} 20h24" {_stroke(is_chain)}/><text x="{x + 30:.0f}" y="24">{label}</text>'
        x += len(label) * CHARACTER_WIDTH + 46


def _box(spot: Spot, box: Box) -> str:
    top = spot.y + (spot.height - _measure(box)[1]) / 2
    texts = [
        f'<text x="{spot.x:.0f}" y="{top + LINE_HEIGHT * (at + 1):.0f}" '
        + (f'fill="{DATA}"' if at else 'font-weight="bold"')
        + f">{_safe(_short(line))}</text>"
        for at, line in enumerate([box.title, *box.lines])
    ]
    tooltip = _safe("\n".join([box.title, *box.lines, box.tooltip]).strip())
    return (
        f'<g class="{box.kind}" text-anchor="middle"><title>{tooltip}</title>'
        f'<rect x="{spot.x - spot.width / 2:.0f}" y="{spot.y:.0f}" width="{spot.width:.0f}" '
        f'height="{spot.height:.0f}" rx="6" fill="{STYLES[box.kind][0]}" stroke="{DATA}"/>'
        f"{''.join(texts)}</g>"
    )


def _port(spot: Spot, towards: Spot, is_chain: bool) -> float:
    """Where a line meets a box: nearer to its other end, and with a chain clear of a value."""
    reach = spot.width * 0.3
    return spot.x + max(-reach, min(reach, (towards.x - spot.x) / 3)) + (10 if is_chain and spot.box else 0)


def _link(link: Link) -> str:
    upper, lower, is_chain = link
    start, end = _port(upper, lower, is_chain), _port(lower, upper, is_chain)
    top, bottom = upper.y + upper.height, lower.y - (6 if lower.box else 0)
    middle = (top + bottom) / 2
    path = f"M{start:.0f} {top:.0f}C{start:.0f} {middle:.0f} {end:.0f} {middle:.0f} {end:.0f} {bottom:.0f}"
    path += "" if lower.box else f"v{lower.height:.0f}"
    line = f'<path class="{"chain" if is_chain else "value"}" d="{path}" {_stroke(is_chain)}/>'
    head = f'<path d="M{end:.0f} {lower.y:.0f}l-3.5 -7h7z" fill="{CHAIN if is_chain else DATA}"/>'
    return line + head if lower.box else line
