"""From a name such as `cuda:1` to the driver of that device."""

import importlib
import re
import threading
from contextlib import suppress
from typing import Any

import numpy as np

from asyncflow.backends.driver import DeviceArray, Driver
from asyncflow.backends.interface import KINDS, Device
from asyncflow.errors import Error
from asyncflow.passes.placement import HOST

ENTRY_POINTS = "asyncflow.devices"
_BUILT_IN = {"cuda": "asyncflow.backends.cuda.device", "stream": "asyncflow.backends.simulated"}
_NAME = re.compile(r"(\w+)(?::([0-9]{1,6}))?")
# DLPack's numbers for a GPU's own memory, and for managed memory.
_DLPACK_CUDA = (2, 13)

_drivers: dict[str, Driver] = {}
_lock = threading.RLock()


def devices() -> list[str]:
    """The names of this machine's devices. `stream:N` is made on demand, so it isn't listed."""
    names = [HOST]
    for kind in dict.fromkeys(["cuda", *_entry_points(), *KINDS]):
        if kind != "stream":
            with suppress(Error):
                names += [f"{kind}:{index}" for index in range(_class_of(kind).count())]
    return names


def full_name(name: str) -> str:
    """`cuda:0` for `cuda`. Raises `Error` unless the machine has the device."""
    return HOST if name in (HOST, f"{HOST}:0") else driver(name).name


def driver(name: str) -> Driver:
    parts = _NAME.fullmatch(name) if isinstance(name, str) else None
    if parts is None:
        raise Error(f"{name!r:.60} is not a device's name. Write 'cpu', 'cuda:0' or 'stream:0'")
    kind, index = parts[1], int(parts[2] or 0)
    full = f"{kind}:{index}"
    with _lock:
        if full not in _drivers:
            try:
                device_class = _class_of(kind)
                if index >= (count := device_class.count()):
                    raise Error(f"this machine has {count} of that kind, numbered from 0")
            except Error as error:
                raise Error(f"there is no device '{name}': {error}") from error
            _drivers[full] = Driver(full, device_class(index))
        return _drivers[full]


def received(argument: Any) -> Any:
    """An argument that speaks DLPack as an array of ours, with no copy. Any other is left as it is."""
    if not hasattr(argument, "__dlpack_device__") or isinstance(argument, np.ndarray | DeviceArray):
        return argument
    converts = hasattr(argument, "__array__")
    try:
        kind, index = argument.__dlpack_device__()
        gpu = driver(f"cuda:{index}") if kind in _DLPACK_CUDA else None
    except (BufferError, TypeError, ValueError, Error):
        # Such as Arrow's strings, or JAX's array on a GPU where there is no CuPy.
        if converts:
            return argument
        raise
    if gpu is not None:
        return gpu.adopt(argument)
    return argument if converts else np.from_dlpack(argument)


def _class_of(kind: str) -> type[Device]:
    if kind in _BUILT_IN:
        importlib.import_module(_BUILT_IN[kind])
    elif kind not in KINDS and (entry_point := _entry_points().get(kind)) is not None:
        try:
            entry_point.load()
        except Exception as error:
            raise Error(f"loading {entry_point.value} failed with {type(error).__name__}: {error}") from error
    if kind not in KINDS:
        known = ", ".join(dict.fromkeys([HOST, *_BUILT_IN, *_entry_points(), *KINDS]))
        raise Error(f"the kinds of device are {known}")
    return KINDS[kind]


def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points  # Slow to import.

    return {entry_point.name: entry_point for entry_point in entry_points(group=ENTRY_POINTS)}
