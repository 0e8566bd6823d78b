import random
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np

from asyncflow import ops
from asyncflow.cli.drawing import Panel, draw
from asyncflow.cli.drawing.boxes import MAX_BOXES, Box, Source
from asyncflow.cli.drawing.layout import MAX_BOXES_IN_ROW, laid_out
from asyncflow.ir import tensor
from asyncflow.ops.builder import Builder
from tests.bytecode.programs import HOME


def titles(svg, kind):
    return [box.find("{*}text").text for box in svg.iterfind(f".//{{*}}g[@class='{kind}']")]


def test_the_drawing_shows_kernels_state_and_derived_chains(asyncflow):
    asyncflow("inspect", "scoring.py:rank", "--graph", "g.svg")
    svg = ElementTree.parse("g.svg")
    assert sorted(titles(svg, "input")) == ["user", "x"]
    assert titles(svg, "kernel") == ["cli_test_bias"]
    assert sorted(titles(svg, "state")) == ["check", "variable_assign", "variable_read"]
    assert {"score", "calls"} <= set(titles(svg, "result"))
    assert len(svg.findall(".//{*}path[@class='chain']")) >= 3


def test_each_signature_and_each_branch_gets_a_panel(asyncflow, tmp_path):
    (tmp_path / "m.aft").write_text("""
        func @yes(%x: int8[]) { %y = negative(%x) return %y }
        func @no(%x: int8[]) { %y = square(%x) return %y }
        func @main(%x: int8[]) { %y = switch(%x, %x) {branches = (@yes, @no)} return %y }""")
    asyncflow("inspect", "m.aft", "--graph", "g.svg")
    assert titles(ElementTree.parse("g.svg"), "compute") == ["negative", "square"]
    asyncflow("inspect", HOME / "v1" / "everything.afb", "--graph", "g.svg")
    assert {"keys", "scale"} <= set(titles(ElementTree.parse("g.svg"), "input"))


def negations(count):
    builder = Builder("f")
    value = builder.parameter(tensor([2], np.dtype("float32")))
    for _ in range(count):
        value = builder.add(ops.registry.lookup("negative"), [value], {}).result
    return builder.finish([value])


def test_names_stay_text():
    svg = ElementTree.fromstring(draw([Panel("]]>&", negations(1), ['<script a="\0\ud800'])]).encode())
    assert titles(svg, "input") == ['<script a="\ufffd\ufffd']


def test_a_very_long_function_is_drawn_in_runs():
    svg = ElementTree.fromstring(draw([Panel("f", negations(2998))]))
    assert len(svg.findall(".//{*}g[@class]")) == MAX_BOXES
    assert set(titles(svg, "compute")) == {"3 ops"}


def test_nothing_overlaps_and_every_arrow_joins_its_own_ends():
    chance, boxes = random.Random(0), []
    for _ in range(150):
        sources = chance.sample(boxes, min(len(boxes), chance.randrange(3)))
        boxes.append(
            Box("compute", "x" * chance.randint(3, 20), [], "", [Source(box, False) for box in sources])
        )
    layout = laid_out(boxes, lambda box: (7 * len(box.title), 30))
    for row in layout.rows:
        assert sum(spot.box is not None for spot in row) <= MAX_BOXES_IN_ROW
        assert all(a.x + a.width / 2 < b.x - b.width / 2 for a, b in pairwise(row))
    drawn = set()
    for upper, lower, _ in layout.links:
        assert upper.y + upper.height < lower.y
        while upper.box is None:
            (upper,) = upper.above
        if lower.box:
            drawn.add((upper.box, lower.box))
    assert drawn == {(source.box, box) for box in boxes for source in box.sources}
