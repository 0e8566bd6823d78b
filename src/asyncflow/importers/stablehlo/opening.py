"""Has jaxlib read a module, and print it in the one form that `mlir_syntax` parses.

jaxlib runs in a child process. Its parser is native code, which a damaged file can crash, and the process
that goes on to run the model has no further use for its memory.
"""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

from asyncflow.errors import needs_extra
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.mlir_syntax.parser import Parser
from asyncflow.importers.stablehlo.module import Module
from asyncflow.importers.stablehlo.registry import all_converters

BYTECODE_MAGIC = b"ML\xefR"
_SCRIPT = Path(__file__).with_name("generic_form.py")
_PRODUCER = re.compile(rb"StableHLO_v(\d+\.\d+\.\d+)")
_QUANTISED = re.compile(rb"!quant\.uniform|uniform_(?:de)?quantize")
_MAX_REPORTED_CHARACTERS = 400


def opened(source: bytes, file: str) -> Module:
    """`source` is a portable artefact, or UTF-8 text. Raises ValueError if it is neither."""
    with needs_extra("stablehlo", f"{file} holds StableHLO, as JAX exports it. Converting that"):
        importlib.import_module("jaxlib")
    module = Module(Parser(_printed(source, expand=False)), file)
    # CHLO's rarer functions are defined by their expansions, which are also what a portable artefact holds.
    if any(name.startswith("chlo.") for name in module.op_names - all_converters().keys()):
        return Module(Parser(_printed(source, expand=True)), file)
    return module


def _printed(source: bytes, expand: bool) -> str:
    command = [sys.executable, "-P", str(_SCRIPT), *["expand"] * expand]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    child = subprocess.run(command, input=source, capture_output=True, env=environment)
    if child.returncode == 0:
        return child.stdout.decode("utf-8", "replace")
    report = child.stderr.decode("utf-8", "replace").strip()
    if "Traceback (most recent call last)" in report:
        raise Unsupported(
            f"jaxlib failed ({report.splitlines()[-1]}). "
            'In a clone of asyncflow, run: pip install --upgrade ".[stablehlo]"'
        )
    if _QUANTISED.search(source):
        raise Unsupported(
            "it has StableHLO's quantised types, which jaxlib can't read. Export the model in floats, or "
            "lower it with `stablehlo-opt --stablehlo-legalize-quant-to-math`"
        )
    reason = _explained(source, report if child.returncode > 0 else "jaxlib crashed on it")
    if re.search(r"unregistered dialect|Dialect `\w+' not found", reason):
        place = reason.partition(": ")[0]
        raise Unsupported(f"{place} is in a dialect that jaxlib lacks; lower the module to StableHLO alone")
    raise ValueError(reason)


def _explained(source: bytes, report: str) -> str:
    first = next((line for line in report.splitlines() if "error: " in line), report)
    reason = re.sub(r'"-":(\d+):\d+', r"line \1", first.removeprefix("error: ").removeprefix("unknown: "))
    reason = reason[:_MAX_REPORTED_CHARACTERS]
    if source.startswith(BYTECODE_MAGIC) and (producer := _PRODUCER.search(source[:64])):
        version = producer[1].decode()
        return f"{reason}. Either it is damaged, or StableHLO {version} needs a newer jaxlib than this one"
    return reason
