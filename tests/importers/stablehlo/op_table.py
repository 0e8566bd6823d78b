"""`python -m tests.importers.stablehlo.op_table` rewrites docs/reference/stablehlo-ops.md."""

import re
from pathlib import Path

from asyncflow.importers.stablehlo.registry import all_converters

PAGE = Path(__file__).parents[3] / "docs" / "reference" / "stablehlo-ops.md"
MARK = "<!-- The rest is written by `python -m tests.importers.stablehlo.op_table`. -->"


def current_page():
    kinds = {"StableHLO": set(), "Other dialects": set(), "Custom calls": set(), "LAPACK's": set()}
    for name in all_converters():
        if routine := re.fullmatch(r"@lapack_[sdcz](\w+)_ffi", name):
            kinds["LAPACK's"].add(routine[1])
        else:
            kinds["Custom calls" if name[0] == "@" else "Other dialects" if "." in name else "StableHLO"].add(
                name.removeprefix("@")
            )
    rows = [f"| {kind} | {', '.join(f'`{name}`' for name in sorted(kinds[kind]))} |" for kind in kinds]
    lines = [MARK, "", "| Kind | Ops |", "|---|---|", *rows, ""]
    return PAGE.read_text("utf-8").partition(MARK)[0] + "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
