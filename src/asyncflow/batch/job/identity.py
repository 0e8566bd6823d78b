"""All that a job's results depend on, as a checkpoint stores it, and whether a checkpoint agrees."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from asyncflow.batch.inputs.dataset import Surveyed, for_each_file
from asyncflow.batch.job.checkpoint import MANIFEST, Piece
from asyncflow.batch.job.code_digests import code_digest
from asyncflow.batch.job.models import Chosen, kernels_of
from asyncflow.batch.job.plan import Job
from asyncflow.batch.readers import reading
from asyncflow.batch.readers.records import is_utf8
from asyncflow.batch.readers.source import DataFile, ReadOptions
from asyncflow.errors import Error

# A file up to twice this size is known by its contents alone.
SAMPLED_BYTES = 4 << 20


class Identity:
    def __init__(
        self,
        job: Job,
        chosen: Chosen,
        found: Sequence[Surveyed],
        options: ReadOptions,
        tables: Mapping[str, int],
    ) -> None:
        def described(each: Surveyed) -> dict[str, Any]:
            with reading(each.source.name, Error):
                stamp = (
                    _stamp_of_listing(each.files) if options.format == "files" else _stamp_of(each.files[0])
                )
            partition = {key: str(value) for key, value in each.partition.items()}
            return {"name": each.source.name, **stamp, "rows": each.source.rows, "partition": partition}

        self._job, self._options, settings = job, options, job.settings
        record = {
            **chosen.identity(),
            "kernels": {name: code_digest(kernel) for name, kernel in kernels_of(chosen.function).items()},
            "tables": tables,
            "inputs": for_each_file(described, found, (each.files[0] for each in found)),
            "settings": {
                "column": settings.columns,
                "keep": settings.keep,
                "fill": settings.fill or None,
                "time_unit": settings.time_unit,
                "date_order": settings.date_order,
                "batch_size": None if job.calling.independent else settings.batch_size,
                "nulls_as_nan": settings.nulls_as_nan,
                "binary_strings": settings.binary_strings,
                **dataclasses.asdict(options),
            },
        }
        self.record: dict[str, Any] = json.loads(json.dumps(record))

    def continued(self, old: Mapping[str, Any], done: Sequence[Piece], any_kernels: bool) -> dict[str, Any]:
        """The manifest to go on with. Raises the first difference."""
        try:
            for difference in self._differences(old, done, any_kernels):
                raise Error(difference)
            settings = {**old["settings"], "encoding": self._options.encoding}
            return {
                **old,
                "token": str(old["token"]),
                "kernels": self.record["kernels"],
                "settings": settings,
            }
        except (KeyError, TypeError, AttributeError):
            raise Error(f"its {MANIFEST} is damaged") from None

    def _differences(self, old: Mapping[str, Any], done: Sequence[Piece], any_kernels: bool) -> Iterator[str]:
        new = self.record
        same_files = new["model_files"] is not None and old.get("model_files") == new["model_files"]
        if old["model"] != new["model"] and not same_files:
            yield "the model has changed since the job began"
        if len(old["inputs"]) != len(new["inputs"]):
            yield f"the input has changed: it had {len(old['inputs'])} files, not {len(new['inputs'])}"
        for before, now in zip(old["inputs"], new["inputs"]):
            if any(before[key] != now[key] for key in ("bytes", "sha256", "version")):
                yield f"the input {now['name']} has changed since the job began"
            if before.get("partition", now["partition"]) != now["partition"]:
                yield f"the input {now['name']} was in another partition when the job began"
        for name, value in new["settings"].items():
            before = old["settings"].get(name)
            if before == value or (name == "batch_size" and value is None):
                continue
            # A manifest without `quote` is from a release that guessed the encoding.
            if (
                name == "encoding"
                and before is None
                and self._read_alike(done, "quote" not in old["settings"])
            ):
                continue
            # It only confirms the usual one.
            if name == "quote" and {before, value} == {None, '"'}:
                continue
            flag = f"--{name.replace('_', '-')}"
            yield f"{flag} has changed: it was {json.dumps(before)}, and is now {json.dumps(value)}"
        for before, now in zip(old["inputs"], new["inputs"]):
            if before["rows"] != now["rows"]:
                yield f"{now['name']} was read as {before['rows']:,} rows, and now as {now['rows']:,}"
        for name, digest in {} if any_kernels else new["kernels"].items():
            if old.get("kernels", {}).get(name, digest) != digest:
                yield (
                    f"the code of the Python kernel {name!r} has changed since the job began. "
                    "To go on with it, and keep the rows that are done, add --allow-changed-kernels"
                )

    def _read_alike(self, done: Sequence[Piece], was_guessed: bool) -> bool:
        """Whether the rows that are done had the text that they have in the encoding that is now given."""
        codec = self._options.codec
        if codec.startswith("utf-"):  # A file can't be read as two of them.
            return True
        for piece in done:
            with closing(self._job.chunks(piece.start, piece.stop)) as chunks:
                for records in filter(None, (chunk.rows.records for chunk in chunks)):
                    text = records.whole().decode("utf-8", "replace")
                    data = text.encode(codec, "replace")
                    is_western = (
                        was_guessed and not is_utf8(data) and data.decode("cp1252", "replace") == text
                    )
                    if not (text.isascii() or is_western):
                        return False
        return True


def _stamp_of(file: DataFile) -> dict[str, Any]:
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


def _stamp_of_listing(files: Sequence[DataFile]) -> dict[str, Any]:
    """For files that are rows. There may be millions, so none is opened."""
    listing = json.dumps([[file.place.name, file.status.size, file.status.version] for file in files])
    size = sum(file.status.size for file in files)
    return {"bytes": size, "sha256": hashlib.sha256(listing.encode()).hexdigest(), "version": ""}
