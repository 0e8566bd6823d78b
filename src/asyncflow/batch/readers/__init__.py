"""A reader for each format. A file is surveyed once, and then any range of its rows can be read."""

import importlib
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from asyncflow.batch.inputs.selection import Wanted
from asyncflow.batch.readers.source import DataFile, ReadOptions, Source
from asyncflow.batch.storage import KNOWN_SUFFIXES
from asyncflow.errors import Error

# By name, so that a job's start waits only for the reader that it needs.
_SOURCES = {
    "parquet": "parquet.ParquetSource",
    "arrow": "columnar.ArrowSource",
    "arrows": "columnar.ArrowSource",
    "csv": "delimited.DelimitedSource",
    "tsv": "delimited.DelimitedSource",
    "jsonl": "json_lines.JsonLinesSource",
    "npy": "arrays.ArraySource",
    "npz": "arrays.ArraySource",
}


def survey(file: DataFile, wanted: Wanted, options: ReadOptions) -> Source:
    format = "parquet" if file.delta is not None else options.format or file.place.format
    if format not in _SOURCES:
        raise Error(
            f"can't tell the format of {file.place}. Its name should end in {KNOWN_SUFFIXES}; "
            f"or give --format, one of {', '.join(_SOURCES)}, files"
        )
    module, _, name = _SOURCES[format].partition(".")
    with surveying(file.place):
        source: Source = getattr(importlib.import_module(f"{__name__}.{module}"), name)(file, wanted, options)
    return source


@contextmanager
def surveying(file: object) -> Iterator[None]:
    with reading(file, Error):
        try:
            yield
        except Error as error:
            raise Error(f"{file}: {error}") from None


@contextmanager
def reading(file: object, kind: type[Error]) -> Iterator[None]:
    """Names the file in whatever the libraries raise for one that is damaged or out of reach."""
    try:
        yield
    except UnicodeError as error:
        raise kind(f"can't read {file}: {error}. If it is in another encoding, give --encoding") from error
    except MemoryError as error:
        raise kind(f"can't read {file}: either it is damaged, or the process needs more memory") from error
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, pa.ArrowException) as error:
        raise kind(f"can't read {file}: {getattr(error, 'strerror', None) or error}") from error
