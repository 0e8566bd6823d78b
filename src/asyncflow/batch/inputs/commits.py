"""Spark's records of which parts it has committed. A failed or replaced write leaves others beside them."""

import json
import re
from collections.abc import Collection

from asyncflow.batch.storage import Place

_STREAM_LOG = "_spark_metadata"
_STREAM_BATCH = re.compile(r"([0-9]+)(\.compact)?")
_TRANSACTION = re.compile(r"part-[0-9]+-tid-([0-9]+)-.*")


def streamed_parts(folder: Place, children: Collection[str]) -> set[str] | None:
    """The names that Structured Streaming has committed here and below, or None if it has no log here."""
    if _STREAM_LOG not in children:
        return None
    logs = [match for match in map(_STREAM_BATCH.fullmatch, (folder / _STREAM_LOG).children()) if match]
    first = max((int(log[1]) for log in logs if log[2]), default=0)
    texts = ((folder / _STREAM_LOG / log[0]).read() for log in logs if int(log[1]) >= first)
    return {name.decode() for text in texts for name in re.findall(rb'([^/"]+)",\s*"size"', text)}


def disowned_parts(folder: Place, children: Collection[str]) -> set[str]:
    """Those that a Databricks job began and didn't commit, or that a later one replaced."""
    transactions = {name: match[1] for name in children if (match := _TRANSACTION.fullmatch(name))}
    if not transactions:
        return set()
    added, removed = set[str](), set[str]()
    for name in children:
        if name.startswith("_committed_"):
            match json.loads((folder / name).read() or "{}"):
                case {"added": list(new), "removed": list(old)}:
                    added.update(map(str, new))
                    removed.update(map(str, old))
    # The records of old jobs are cleared away, and their parts stay.
    recorded = {name.rpartition("_")[2] for name in children if name.startswith(("_started_", "_committed_"))}
    return removed | {name for name, id in transactions.items() if id in recorded and name not in added}
