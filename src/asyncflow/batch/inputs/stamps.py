"""How to tell that an input has changed. It is part of the checkpoint's format."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from asyncflow.batch.readers.source import DataFile

# A file up to twice this size is known by its contents alone.
SAMPLED_BYTES = 4 << 20


def stamp_of(file: DataFile) -> dict[str, Any]:
    """A large file isn't read in full just for this, so its version stands in for its middle."""
    size, digest = file.status.size, hashlib.sha256()
    if size:
        with file.place.open("rb") as stream:
            digest.update(stream.read(SAMPLED_BYTES))
            if size > SAMPLED_BYTES:
                stream.seek(max(SAMPLED_BYTES, size - SAMPLED_BYTES))
                digest.update(stream.read(SAMPLED_BYTES))
    version = file.status.version if size > 2 * SAMPLED_BYTES else ""
    return {"bytes": size, "sha256": digest.hexdigest(), "version": version}


def stamp_of_listing(files: Sequence[DataFile]) -> dict[str, Any]:
    """For files that are rows. There may be millions, so none is opened."""
    listing = json.dumps([[file.place.name, file.status.size, file.status.version] for file in files])
    size = sum(file.status.size for file in files)
    return {"bytes": size, "sha256": hashlib.sha256(listing.encode()).hexdigest(), "version": ""}
