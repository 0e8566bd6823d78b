"""Each reader as a function of bytes, with valid files to start from.

Any input may only raise `af.Error`, and not for want of memory.
"""

import json
import math
import random
import shutil
import struct
import traceback
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import trio

import asyncflow as af
from asyncflow.bytecode import container
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.frontend.interface import Interface
from asyncflow.importers.tensorflow.messages import messages
from asyncflow.ir import Program
from asyncflow.ir.graph import reachable
from tests.fuzzing import inflation, inputs

ROOT = Path(__file__).parents[2]
IMPORTERS = ROOT / "tests" / "importers"
TENSORFLOW = IMPORTERS / "tensorflow" / "corpus"
# A valid program may loop for ever, so its call is cancelled.
CALL_SECONDS = 0.2
MAX_INPUT_ITEMS = 10_000
MAX_ITEMS = 1_000_000


@dataclass(frozen=True)
class Reader:
    """`load(data, folder)` opens the bytes as a model, and may write in the folder to do so."""

    load: Callable[[bytes, Path], af.Module]
    seeds: Callable[[], list[bytes]]
    inflated: Callable[[bytes, random.Random], bytes] = inflation.in_words

    def exercise(self, data, folder):
        """Loads, and calls each signature so that generated code sees the model too. Says if it loaded."""
        try:
            module = self.load(data, folder)
        except af.Error as error:
            if ran_out_of_memory(error):
                raise
            return False
        if asks_for_much(module):
            return True
        for function in module.values():
            with suppress(af.Error):
                trio.run(call_briefly, Interface(function))
        return True


def ran_out_of_memory(error):
    while error is not None and not isinstance(error, MemoryError):
        error = error.__cause__ or error.__context__
    # pyarrow reserves whatever length a damaged file claims, but fills only as much as the file has.
    return error is not None and "pyarrow/" not in "".join(traceback.format_tb(error.__traceback__))


def asks_for_much(module):
    """Whether a call would make a huge array, or slide a huge window. A valid program may."""
    for graph in reachable(Program({name: signature_of(each) for name, each in module.items()}).graphs()):
        for op in graph.ops:
            shapes = [getattr(result.type, "shape", None) or () for result in op.results]
            if op.name in ("conv", "pool"):
                shapes += [op.attributes.get("window", ()), *op.attributes["padding"]]
            if any(math.prod(n for n in shape if isinstance(n, int) and n) > MAX_ITEMS for shape in shapes):
                return True
    return False


async def call_briefly(interface):
    inputs = {}
    for name, port in interface.inputs.items():
        shape = [size if isinstance(size, int) else 2 for size in port.spec.shape or ()]
        if np.prod([max(size, 1) for size in shape], dtype=float) > MAX_INPUT_ITEMS:
            return
        text = port.spec.dtype == object
        inputs[name] = np.full(shape, b"1", object) if text else np.ones(shape, port.spec.dtype)
    with trio.move_on_after(CALL_SECONDS):
        await interface.acall(inputs)


def as_file(name, repair=bytes, **options):
    def load(data, folder):
        (folder / name).write_bytes(repair(data))
        return af.load(folder / name, **options)

    return load


def with_right_checksums(data):
    """The same section list and tensor data under a new header, so that damage gets past the checksums."""
    length = int.from_bytes(data[12:20], "little") % (len(data) + 1)
    start = container.HEADER_BYTES
    end = start + length + len(container.padding(start + length))
    sections, tensors = data[start:end], data[end:]
    fields = data[:12] + struct.pack("<QQII", length, len(tensors), zlib.crc32(sections), zlib.crc32(tensors))
    return fields + struct.pack("<I", zlib.crc32(fields)) + sections + tensors


SAVED_MODELS = ["tf1_saved_model", "cond_and_switch_case", "asset_vocabulary", "while_loop_decoder"]
SAVED_MODELS += ["stateful_accumulator", "keras3_mlp", "wide_and_deep"]


def in_saved_model(part, inflated=inflation.in_words):
    """The first byte chooses a model, and the rest replaces one of its files."""

    def load(data, folder):
        case = SAVED_MODELS[sum(data[:1]) % len(SAVED_MODELS)]
        if not (folder / case).exists():
            shutil.copytree(TENSORFLOW / case / "model", folder / case)
        (folder / case / part).write_bytes(data[1:])
        tags = json.loads((TENSORFLOW / case / "case.json").read_text()).get("import", {}).get("tags")
        # Every checksum matches, as it would in a file that was made to mislead.
        with mock.patch("asyncflow.importers.tensorflow.checkpoint.masked_crc32c", lambda _: mock.ANY):
            return af.load(folder / case, tags=tags)

    def seeds():
        files = [TENSORFLOW / case / "model" / part for case in SAVED_MODELS]
        return [bytes([at]) + file.read_bytes() for at, file in enumerate(files)]

    return Reader(load, seeds, inflated)


def files(folder, pattern):
    return lambda: [
        file.read_bytes() for file in sorted(folder.rglob(pattern)) if file.stat().st_size < 50_000
    ]


def text_programs():
    conformance = ROOT / "bytecode" / "conformance"
    kernels = (conformance / "kernels.aft").read_bytes()
    return [
        *files(ROOT / "bytecode" / "v1", "*.aft")(),
        *(p + kernels for p in files(conformance, "0*.aft")()),
    ]


def stablehlo(data, folder):
    """jaxlib reads it in this process, as a child for each input would take most of the time."""
    from asyncflow.importers.stablehlo.generic_form import generic_form

    def printed(source, expand):
        with suppress(MemoryError):
            return generic_form(source, expand)
        raise ValueError("the child would have met its limit")

    with mock.patch("asyncflow.importers.stablehlo.opening._printed", printed):
        return as_file("model.mlir")(data, folder)


def stablehlo_texts():
    from tests.importers.stablehlo.written import TEXTS

    return [text.encode() for text, _ in TEXTS.values()]


READERS = {
    "bytecode": Reader(as_file("model.afb", with_right_checksums), files(ROOT / "bytecode" / "v1", "*.afb")),
    "text": Reader(as_file("model.aft"), text_programs, inflation.in_text),
    "mlir": Reader(as_file("model.mlir"), files(IMPORTERS, "*.mlir"), inflation.in_text),
    "stablehlo": Reader(stablehlo, stablehlo_texts, inflation.in_text),
    "onnx": Reader(as_file("model.onnx"), files(IMPORTERS, "*.onnx"), inflation.in_message(onnx.ModelProto)),
    "tflite": Reader(as_file("model.tflite"), files(IMPORTERS, "*.tflite")),
    "graph-def": Reader(
        as_file("model.pb"), files(TENSORFLOW, "model.pb"), inflation.in_message(messages.GraphDef)
    ),
    "saved-model": in_saved_model("saved_model.pb", inflation.in_message(messages.SavedModel, start=1)),
    "checkpoint": in_saved_model("variables/variables.index"),
    "csv": Reader(inputs.table("csv"), lambda: inputs.TABLES["csv"], inflation.in_text),
    "jsonl": Reader(inputs.table("jsonl"), lambda: inputs.TABLES["jsonl"], inflation.in_text),
    "binary-table": Reader(inputs.binary_table, inputs.binary_tables),
    "delta-log": Reader(inputs.delta_log, inputs.delta_logs, inflation.in_text),
    "picture": Reader(inputs.picture, lambda: list(inputs.pictures())),
    "tokenizer": Reader(inputs.tokenizer, inputs.tokenizers, inflation.in_text),
    "triton-config": Reader(inputs.triton_config, inputs.triton_configs, inflation.in_text),
}
