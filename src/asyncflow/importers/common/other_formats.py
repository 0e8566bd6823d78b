"""What to do about a sound model in a format that has no importer, or in a file with the wrong suffix."""

import re
from contextlib import suppress
from pathlib import Path

_TORCH = (
    "holds PyTorch weights. Build the model in PyTorch and load them into it, then export it with "
    'torch.onnx.export(model, example_inputs, "model.onnx") and load that'
)
_TRANSFORMERS = "For a Transformers model, run: optimum-cli export onnx --model MODEL_FOLDER NEW_FOLDER"
_SAFETENSORS = (
    "is a safetensors file, which has weights but no graph. Load them into their model in PyTorch, then "
    f'export it with torch.onnx.export(model, example_inputs, "model.onnx") and load that. {_TRANSFORMERS}'
)
_KERAS = (
    'is a Keras file. Convert it with keras.models.load_model(path).export("model"), and load that folder'
)
_PICKLE = "is a pickle. Export the model as ONNX: with skl2onnx, or onnxmltools for LightGBM and XGBoost"
_RUNTIME = "is in another runtime's own format. Load the ONNX model that it was made from, or export one"
_CHECKPOINT = "holds a TensorFlow checkpoint. Restore it in TensorFlow, and export a SavedModel"

_BY_SUFFIX = {
    **dict.fromkeys((".pt", ".pth", ".pt2", ".ptl"), f"{_TORCH}. {_TRANSFORMERS}"),
    ".safetensors": _SAFETENSORS,
    **dict.fromkeys((".keras", ".h5", ".hdf5"), _KERAS),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), _PICKLE),
    **dict.fromkeys((".ort", ".gguf", ".engine", ".plan", ".mlmodel", ".mlpackage", ".pte"), _RUNTIME),
    **dict.fromkeys((".index", ".meta"), _CHECKPOINT),
    ".task": "is a MediaPipe bundle. Unpack it as a zip file, and load each .tflite file in it",
}
_ZIP, _HDF5 = b"PK\x03\x04", b"\x89HDF\r\n"
# What torch.save wrote before it wrote zip files: a pickle of this number.
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LOADABLE = (".afb", ".aft", ".onnx", ".tflite", ".pb")


def advice_on(path: Path) -> str | None:
    """A message for a path that didn't load, if it is recognisably something else. Nothing is unpickled."""
    with suppress(OSError):
        advice = (
            _on_folder(path) if path.is_dir() else _by_content(path) or _BY_SUFFIX.get(path.suffix.lower())
        )
        return advice and f"{path}: it {advice}"
    return None


def _by_content(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(512)
    if head[4:8] == b"TFL3":
        return None if path.suffix.lower() == ".tflite" else "is a TFLite model. Give it the suffix .tflite"
    # Each of these two starts with its version, as field 1 of a protobuf.
    if head.startswith(b"\x08\x01\x12") and path.stem != "saved_model":
        return "is a SavedModel's graph. Name it saved_model.pb, and keep it beside its `variables` folder"
    if re.match(rb"\x08[\x03-\x1f][\x12\x3a]", head) and path.suffix.lower() != ".onnx":
        return "looks like an ONNX model. Give it the suffix .onnx"
    if (head.startswith(_ZIP) and b"/data.pkl" in head) or _TORCH_MAGIC in head[:32]:
        return _BY_SUFFIX[".pt"]
    if head[4:10] == b'\0\0\0\0{"':
        return _SAFETENSORS
    if head.startswith(_HDF5):
        return _KERAS
    if head.startswith(b"GGUF") or head[4:8] == b"ORTM":
        return _RUNTIME
    if head.startswith((_ZIP, b"\x1f\x8b")) and path.suffix.lower() not in _BY_SUFFIX:
        return "is an archive. Unpack it, and load the model inside"
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "is a web page. Download the raw file that the page shows"
    return None


def _on_folder(folder: Path) -> str | None:
    files = sorted([*folder.glob("*.*"), *folder.glob("onnx/*.onnx")])
    if any(file.stem == "saved_model" for file in files) or (folder / "variables").is_dir():
        return None
    for file in files:
        if file.suffix.lower() in _LOADABLE:
            return f"is a folder, but not a SavedModel. Did you mean {file}?"
    if any(file.suffix == ".safetensors" or file.name.startswith("pytorch_model") for file in files):
        return f"{_TORCH}. {_TRANSFORMERS}"
    if (folder / "checkpoint").is_file():
        return _CHECKPOINT
    return _BY_SUFFIX.get(folder.suffix.lower())
