"""Each reader as a function of bytes, with valid files to start from. Any input may only raise `af.Error`."""

import json
import shutil
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import trio

import asyncflow as af
from asyncflow.bytecode import container
from asyncflow.frontend.interface import Interface

ROOT = Path(__file__).parents[2]
IMPORTERS = ROOT / "tests" / "importers"
TENSORFLOW = IMPORTERS / "tensorflow" / "corpus"
# A valid program may loop for ever, so its call is cancelled.
CALL_SECONDS = 0.2
MAX_INPUT_ITEMS = 10_000


@dataclass(frozen=True)
class Reader:
    """`load(data, folder)` opens the bytes as a model, and may write in the folder to do so."""

    load: Callable[[bytes, Path], af.Module]
    seeds: Callable[[], list[bytes]]

    def exercise(self, data, folder):
        """Loads, and calls each signature so that generated code sees the model too. Says if it loaded."""
        try:
            module = self.load(data, folder)
        except af.Error:
            return False
        for function in module.values():
            with suppress(af.Error):
                trio.run(call_briefly, Interface(function))
        return True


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


def in_saved_model(part):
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

    return Reader(load, seeds)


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


READERS = {
    "bytecode": Reader(as_file("model.afb", with_right_checksums), files(ROOT / "bytecode" / "v1", "*.afb")),
    "text": Reader(as_file("model.aft"), text_programs),
    "mlir": Reader(as_file("model.mlir"), files(IMPORTERS, "*.mlir")),
    "onnx": Reader(as_file("model.onnx"), files(IMPORTERS, "*.onnx")),
    "tflite": Reader(as_file("model.tflite"), files(IMPORTERS, "*.tflite")),
    "graph-def": Reader(as_file("model.pb"), files(TENSORFLOW, "model.pb")),
    "saved-model": in_saved_model("saved_model.pb"),
    "checkpoint": in_saved_model("variables/variables.index"),
}
