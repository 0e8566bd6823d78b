"""Which models there are to serve, and which versions of them are on disk."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from asyncflow.errors import Error
from asyncflow.frontend.calling.compiled_function import Function
from asyncflow.loading import SAVED_MODEL_FILES
from asyncflow.serving.models.mirrors import Mirror, is_url

Functions: TypeAlias = Mapping[str, Function]
# Gives functions that are in no model file. It may import the user's code.
Opener: TypeAlias = Callable[[], Functions]

_SUFFIXES = (".afb", ".aft", ".onnx", ".tflite", ".mlir", ".mlirbc")
_MODEL_NAMES = (*(f"model{suffix}" for suffix in _SUFFIXES), "model.savedmodel")


class Policy(NamedTuple):
    """Serve this many of the highest versions, or all if None; and only those in `only`, if that is given."""

    latest: int | None = 1
    only: frozenset[int] | None = None

    @classmethod
    def of(cls, message: Any) -> "Policy":
        """TF Serving's message and Triton's are alike."""
        if message.HasField("specific"):
            return cls(None, frozenset(message.specific.versions))
        return cls(None if message.HasField("all") else max(1, message.latest.num_versions))


@dataclass(frozen=True)
class Entry:
    """A model to serve: a file, a folder of versions, or functions that are in memory already."""

    name: str
    origin: Path | Opener
    policy: Policy = field(default_factory=Policy)
    labels: Mapping[str, int] = field(default_factory=dict)
    # What keeps `origin` up to date, if it is a copy.
    mirror: Mirror | None = None

    def __post_init__(self) -> None:
        if not is_name(self.name):
            raise Error(f"{self.name!r} can't name a model: a name is printable text without '/' or ':'")


# Says what is to be served now. It is asked again at each poll.
Source: TypeAlias = Callable[[], list[Entry]]


def source_of(models: str | os.PathLike[str] | Mapping[str, Any]) -> Source:
    if isinstance(models, Mapping):
        urls = {name: _mirror(model) for name, model in models.items() if is_url(model)}
        return partial(
            _entries, [Entry(name, _origin(name, models[name])) for name in models if name not in urls], urls
        )
    if is_url(models):
        return _Folder(_mirror(str(models)))
    path = _existing(models)
    if is_one_model(path):
        return [Entry(path.name if path.is_dir() else path.stem, path)].copy
    return _Folder(path)


def _mirror(url: str) -> Mirror:
    mirror = Mirror(url)
    mirror.require_driver()
    return mirror


def _entries(local: list[Entry], mirrors: Mapping[str, Mirror]) -> list[Entry]:
    """A mirror's folder is known only in the process that serves it."""
    return [*local, *(Entry(name, mirror.root, mirror=mirror) for name, mirror in mirrors.items())]


class _Folder:
    """A folder of models. One that has lost them all is more likely unmounted than emptied on purpose."""

    def __init__(self, place: Path | Mirror) -> None:
        self._place, self._had_models = place, False

    def __call__(self) -> list[Entry]:
        if isinstance(place := self._place, Mirror):
            place.sync()
            found = entries_at(place.root) if place.root.exists() else []
            entries = [replace(entry, mirror=place) for entry in found]
        else:
            entries = entries_at(place)
        has_models = any(isinstance(each.origin, Path) and versions_at(each.origin) for each in entries)
        if self._had_models and not has_models:
            raise Error("the repository holds no model any more, so those that are loaded go on serving")
        self._had_models = has_models
        return entries


def _origin(name: str, model: Any) -> Path | Opener:
    if isinstance(model, str | os.PathLike):
        return _existing(model)
    if isinstance(model, Function):
        return lambda: {"main": model}
    if isinstance(model, Mapping) and all(isinstance(each, Function) for each in model.values()):
        return lambda: model
    raise Error(f"model {name!r} must be a path, an @af.function or a module, not {model!r:.80}")


def _existing(path: str | os.PathLike[str]) -> Path:
    path = os.fspath(path).removeprefix("file://")
    if not os.path.exists(path):
        raise Error(f"{path}: there is no such file or folder")
    found = Path(os.path.abspath(path))
    return found.parent if found.name in SAVED_MODEL_FILES else found


def is_one_model(path: Path) -> bool:
    return not path.is_dir() or _model_in(path) is not None


def is_name(name: str) -> bool:
    return name.isprintable() and re.fullmatch("[^/:]+", name) is not None


def entries_at(path: Path) -> list[Entry]:
    """The models in a folder: one model, one model's versions, or a repository of either."""
    if path.is_file():
        return [Entry(path.stem, path)]
    if (
        _model_in(path)
        or (path / "config.pbtxt").is_file()
        or any(not _numbered(version) for version in _numbered(path).values())
    ):
        return [Entry(path.name, path)]
    # A folder wins over a file of the same name.
    children = sorted((each for each in path.iterdir() if not each.name.startswith(".")), key=Path.is_dir)
    found = {
        child.name if child.is_dir() else child.stem: child
        for child in children
        if child.is_dir() or child.suffix.lower() in _SUFFIXES
    }
    return [Entry(name, found[name]) for name in sorted(found) if is_name(name)]


def versions_at(path: Path) -> dict[int, Path]:
    """Each version's file or folder. Whatever can't be read just now is left out."""
    with suppress(OSError):
        return {1: path} if path.is_file() or _model_in(path) else _numbered(path)
    return {}


def model_file(version: Path, name: str = "") -> Path:
    """What `af.load` should open, for one of the paths that `versions_at` gave."""
    if name:
        if not (version / name).exists():
            raise Error(
                f"{version / name}: it is missing, but config.pbtxt gives it as default_model_filename"
            )
        return main_file(version / name)
    found = version if version.is_file() else _model_in(version)
    if found is None:
        files = [child for child in version.iterdir() if child.suffix.lower() in _SUFFIXES]
        if len(files) != 1 or files[0].name.startswith("."):
            raise Error(f"{version}: expected a SavedModel, or model.afb, model.onnx or model.tflite")
        return main_file(files[0])
    return found


def _model_in(folder: Path) -> Path | None:
    if any((folder / name).is_file() for name in SAVED_MODEL_FILES):
        return folder
    found = next((folder / name for name in _MODEL_NAMES if (folder / name).exists()), None)
    return found and main_file(found)


def main_file(path: Path) -> Path:
    """Triton keeps an ONNX model of several files in a folder called model.onnx."""
    return path / "model.onnx" if path.suffix == ".onnx" and path.is_dir() else path


def _numbered(folder: Path) -> dict[int, Path]:
    children = (child for child in sorted(folder.iterdir()) if re.fullmatch("[0-9]+", child.name))
    return {int(child.name): child for child in children if int(child.name) < 2**63 and child.is_dir()}
