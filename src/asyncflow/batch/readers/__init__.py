"""A reader for each format. A file is surveyed once, and then any range of its rows can be read."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from asyncflow.batch.readers.arrays import ArraySource
from asyncflow.batch.readers.columnar import ArrowSource, ParquetSource
from asyncflow.batch.readers.delimited import DelimitedSource
from asyncflow.batch.readers.json_lines import JsonLinesSource
from asyncflow.batch.readers.source import ReadOptions, Source
from asyncflow.batch.selection import Wanted
from asyncflow.batch.storage import KNOWN_SUFFIXES, Place
from asyncflow.errors import Error

_SOURCES: dict[str, Callable[[Place, Wanted, ReadOptions], Source]] = {
    "parquet": ParquetSource,
    "arrow": ArrowSource,
    "arrows": ArrowSource,
    "csv": DelimitedSource,
    "tsv": DelimitedSource,
    "jsonl": JsonLinesSource,
    "npy": ArraySource,
    "npz": ArraySource,
}


def survey(file: Place, wanted: Wanted, options: ReadOptions) -> Source:
    format = options.format or file.format
    if format not in _SOURCES:
        raise Error(
            f"can't tell the format of {file}. Its name should end in {KNOWN_SUFFIXES}; "
            f"or give --format, one of {', '.join(_SOURCES)}"
        )
    with reading(file, Error):
        try:
            return _SOURCES[format](file, wanted, options)
        except Error as error:
            raise Error(f"{file}: {error}") from None


@contextmanager
def reading(file: Place, kind: type[Error]) -> Iterator[None]:
    """Names the file in whatever the libraries raise for one that is damaged or out of reach."""
    try:
        yield
    except UnicodeError as error:
        raise kind(f"can't read {file}: {error}. If it is in another encoding, give --encoding") from error
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, pa.ArrowException) as error:
        raise kind(f"can't read {file}: {getattr(error, 'strerror', None) or error}") from error
