"""Writes docs/reference/onnx-ops.md: `python -m tests.importers.onnx.op_table`."""

from collections import defaultdict
from pathlib import Path

import onnx

from asyncflow.importers.onnx.functions import schema_with_body
from asyncflow.importers.onnx.registry import CONVERTERS, NEWEST_OPSETS
from tests.importers.onnx.standard_cases import RANDOM, node_cases

PAGE = Path(__file__).parents[3] / "docs/reference/onnx-ops.md"
MARK = "<!-- The rest is written by `python -m tests.importers.onnx.op_table`. -->\n"


def cases_by_op():
    cases, found = node_cases(), defaultdict(set)
    for name in cases:
        # An expanded case is the op's function body.
        node = cases.get(name.partition("_expanded")[0], cases[name]).model.graph.node[-1]
        found[node.domain, node.op_type].add(name)
    return found


def tally(names):
    random = len(names & RANDOM)
    return f"{len(names) - random:,} of {len(names):,}" + f" ({random} random)" * bool(random)


def route(domain, name):
    if (domain, name) in CONVERTERS:
        return "converter"
    return "function body" if schema_with_body(domain, name, NEWEST_OPSETS.get(domain, 1)) else "**refused**"


def table():
    cases = cases_by_op()
    standard = sorted({(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()})
    total = tally(set(node_cases()))
    lines = [f"The node cases of onnx {onnx.__version__} that give the expected values: **{total}**."]
    for domain in dict.fromkeys(domain for domain, _ in standard):
        lines += [
            "",
            f"## {domain or 'ai.onnx'}",
            "",
            "| Op | Runs by | Node cases passed |",
            "|---|---|---|",
        ]
        lines += [
            f"| {op[1]} | {route(*op)} | {tally(cases[op]) if cases[op] else 'has none'} |"
            for op in standard
            if op[0] == domain
        ]
    others = sorted(CONVERTERS.keys() - standard)
    for domain in dict.fromkeys(domain for domain, _ in others):
        names = ", ".join(name for own, name in others if own == domain)
        lines += ["", f"## {domain or 'Outside the standard, in the default domain'}", "", f"{names}."]
    return "\n".join(["", *lines, ""])


def current_page():
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + table()


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
