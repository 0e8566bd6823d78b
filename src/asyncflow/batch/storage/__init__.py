"""Files on this machine, in a store or on the web."""

import os

from asyncflow.batch.storage.places import KNOWN_SUFFIXES, TRIAL, LocalPlace, Place, Status
from asyncflow.errors import needs_extra

__all__ = ["KNOWN_SUFFIXES", "TRIAL", "LocalPlace", "Place", "Status", "place_of"]


def place_of(location: str | os.PathLike[str]) -> Place:
    name = os.fspath(location)
    path = name.removeprefix("file://")
    if "://" not in path:
        return LocalPlace(os.path.abspath(os.path.expanduser(path)), name)
    with needs_extra("batch", "A URL"):
        from asyncflow.batch.storage.stores import StorePlace
        from asyncflow.batch.storage.web import WebPlace
    return (WebPlace if name.startswith(("http://", "https://")) else StorePlace).of(name)
