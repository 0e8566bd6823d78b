"""TF Serving's config files: models, batching and monitoring."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from asyncflow.errors import Error, FormatError
from asyncflow.ir.text import decode_text
from asyncflow.protos import Message
from asyncflow.serving import logs
from asyncflow.serving.models.mirrors import Mirror, is_url
from asyncflow.serving.models.sources import Entry, Policy, versions_at
from asyncflow.serving.tf_serving.messages import messages

# What TF Serving assumes where a batching file is silent.
_TF_MAX_BATCH_SIZE = 1000


@dataclass
class ModelConfigFile:
    """A source of models. The file is read again every `interval` seconds, or never if that is 0."""

    path: Path
    interval: float
    _entries: list[Entry] | None = None
    _read_at: float = 0.0

    def __call__(self) -> list[Entry]:
        if self._entries is None or 0 < self.interval <= time.monotonic() - self._read_at:
            config = _parse(self.path, messages.ModelServerConfig())
            try:
                entries = entries_of(config)
            except Error as error:
                raise Error(f"{self.path}: {error}") from None
            if entries != self._entries:
                _warn_of_gaps(config)
            self._entries, self._read_at = entries, time.monotonic()
        return self._entries


def entries_of(config: Message) -> list[Entry]:
    # An empty file, as one is for a moment while it is rewritten, must not unload every model.
    if not config.HasField("model_config_list"):
        raise Error("expected model_config_list { config { name: ... base_path: ... } }")
    entries = [_entry(model) for model in config.model_config_list.config]
    names = [entry.name for entry in entries]
    for name in (name for name in names if names.count(name) > 1):
        raise Error(f"model '{name}' is listed twice")
    return entries


def _entry(model: Message) -> Entry:
    mirror = Mirror(model.base_path) if is_url(model.base_path) else None
    path = mirror.root if mirror else Path(model.base_path.removeprefix("file://"))
    if not path.is_absolute():
        raise Error(f"model '{model.name}': base_path must be absolute, not {model.base_path!r}")
    policy = Policy.of(model.model_version_policy)
    return Entry(model.name, Path(os.path.normpath(path)), policy, dict(model.version_labels), mirror)


def _warn_of_gaps(config: Message) -> None:
    for model in config.model_config_list.config:
        if model.HasField("logging_config"):
            logs.warning("logging_config has no effect; see --log-requests", model=model.name)
        path = Path(model.base_path.removeprefix("file://"))
        if is_url(model.base_path):
            Mirror(model.base_path).require_driver()
        elif not path.exists():
            logs.warning("waiting for a base_path that doesn't exist", model=model.name, path=model.base_path)
        elif absent := set(model.model_version_policy.specific.versions) - versions_at(path).keys():
            logs.warning("waiting for versions that don't exist", model=model.name, versions=sorted(absent))


def batching_settings(path: Path) -> dict[str, Any]:
    """Padding is never needed here: any batch size runs, and only rows of one shape share a batch."""
    parameters = _parse(path, messages.BatchingParameters())
    given = {field.name: getattr(value, "value", value) for field, value in parameters.ListFields()}
    for name, value in given.items():
        if type(value) is int and value < (least := 0 if name == "batch_timeout_micros" else 1):
            raise Error(f"{path}: {name} must be at least {least}, not {value}")
    size = given.get("max_batch_size", _TF_MAX_BATCH_SIZE)
    settings = {
        "max_batch_size": min(size, given.get("max_execution_batch_size", size)),
        "batch_wait": given.get("batch_timeout_micros", 0) / 1e6,
        "concurrency": given.get("num_batch_threads"),
    }
    if "max_enqueued_batches" in given:
        settings["max_queued_rows"] = given["max_enqueued_batches"] * size
    return settings


def metrics_path(path: Path) -> str | None:
    prometheus = _parse(path, messages.MonitoringConfig()).prometheus_config
    return (prometheus.path or "/monitoring/prometheus/metrics") if prometheus.enable else None


def _parse(path: Path, message: Message) -> Message:
    try:
        lines = decode_text(path.read_bytes()).splitlines()
        return text_format.Parse("\n".join(lines), message)
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None
    except (text_format.ParseError, FormatError, ValueError) as error:
        raise FormatError(f"{path}: {error}") from None
