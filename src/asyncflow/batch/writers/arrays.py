"""NumPy's files. A header needs the number of rows and the longest string, so rows wait on the disk."""

import tempfile
import zipfile
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncflow.batch.outcomes import BadValue, JobError
from asyncflow.batch.values.columns import is_bytes, is_list, is_text, unnested
from asyncflow.batch.writers.writer import Writer
from asyncflow.errors import Error

_REMEDY = "Write .parquet instead"


class ArrayWriter(Writer):
    def __init__(self, stream: IO[bytes], schema: Any, zipped: bool) -> None:
        if not zipped and len(schema) > 1:
            raise Error(
                f"an .npy file holds one array, but the columns are {', '.join(schema.names)}. Write .npz"
            )
        self._stream, self._zipped, self._rows = stream, zipped, 0
        self._dtypes = {field.name: _dtype_of(field.name, field.type) for field in schema}
        self._shapes = {field.name: unnested(pa.nulls(0, field.type))[1] for field in schema}
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._spooler = pa.ipc.new_stream(self._spool, schema)

    def write(self, table: Any) -> None:
        for batch in filter(len, table.to_batches()):
            for name, column in zip(batch.column_names, batch.columns):
                try:
                    self._note(name, column)
                except BadValue as error:
                    raise JobError(f"column '{name}' {error}, which a NumPy array can't. {_REMEDY}") from None
            self._rows += len(batch)
            self._spooler.write_batch(batch)

    def finish(self) -> None:
        self._spooler.close()
        if not self._zipped:
            self._copy(next(iter(self._dtypes)), self._stream)
            return
        # Shown `seek`, zipfile would go back to each header, which gzip and object stores don't allow.
        forwards: Any = SimpleNamespace(write=self._stream.write, flush=self._stream.flush)
        with zipfile.ZipFile(forwards, "w") as archive:
            for name in self._dtypes:
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    self._copy(name, member)

    def close(self) -> None:
        self._spool.close()

    def _note(self, name: str, column: Any) -> None:
        values, shape = unnested(column)
        if values.null_count:
            raise BadValue("holds a null")
        if self._rows and shape != self._shapes[name]:
            raise BadValue("holds lists of different lengths")
        self._shapes[name], kind = shape, self._dtypes[name].kind
        if kind in "US" and len(values):
            if pc.any(pc.ends_with(values.cast(pa.large_binary()), "\0")).as_py():
                raise BadValue("holds a string that ends in a zero byte")
            longest = pc.max((pc.utf8_length if kind == "U" else pc.binary_length)(values)).as_py()
            self._dtypes[name] = np.promote_types(self._dtypes[name], f"{kind}{longest}")

    def _copy(self, name: str, target: IO[bytes]) -> None:
        dtype, shape = self._dtypes[name], (self._rows, *self._shapes[name])
        np.lib.format.write_array_header_1_0(
            target, {"descr": dtype.str, "fortran_order": False, "shape": shape}
        )
        self._spool.seek(0)
        for batch in pa.ipc.open_stream(self._spool):
            values = unnested(batch.column(name))[0]
            target.write(values.to_numpy(zero_copy_only=False).astype(dtype, copy=False).tobytes())


def _dtype_of(name: str, type: Any) -> np.dtype[Any]:
    while is_list(type) or isinstance(type, pa.FixedShapeTensorType):
        type = type.value_type
    if is_text(type) or is_bytes(type):
        return np.dtype("U1" if is_text(type) else "S1")
    dtype: np.dtype[Any] = pa.nulls(0, type).to_numpy(zero_copy_only=False).dtype
    if dtype.hasobject:
        raise Error(f"column '{name}' is {type}, which NumPy's files hold only as pickles. {_REMEDY}")
    return dtype
