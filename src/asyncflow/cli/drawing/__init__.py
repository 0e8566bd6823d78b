"""Draws lowered functions as SVG: boxes for ops, a layered layout, and then the picture."""

from asyncflow.cli.drawing.boxes import Panel
from asyncflow.cli.drawing.svg import draw

__all__ = ["Panel", "draw"]
