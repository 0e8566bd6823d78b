"""A still picture of a trace. To explore one, open it in ui.perfetto.dev."""

import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

KERNELS = ["article_vectors", "click_rate"]


def draw(trace: Path, picture: str) -> None:
    events = json.loads(trace.read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    for name in [*KERNELS, "compute"]:
        spans = [
            e for e in events if e["ph"] == "X" and name == (e["name"] if e["name"] in KERNELS else "compute")
        ]
        widths, starts = ([span[key] / 1000 for span in spans] for key in ("dur", "ts"))
        axes.barh([span["tid"] for span in spans], widths, left=starts, label=name)
    axes.set_yticks(list(lanes), list(lanes.values()))
    axes.set_xlabel("milliseconds")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture)
