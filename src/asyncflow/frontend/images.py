"""`af.decode_image`."""

import operator
from collections.abc import Sequence
from typing import Any

from asyncflow.errors import Error, OpError
from asyncflow.frontend import control
from asyncflow.frontend.trace.recording import current_location
from asyncflow.frontend.trace.tracer import Tracer


def decode_image(data: Any, size: Sequence[int] | None = None) -> Any:
    """Image files' bytes to `uint8[n, height, width, 3]`, upright by their EXIF tag.

    `size=(height, width)` resizes as Pillow's `BILINEAR` does. Without it, the images must have one size.
    """
    from asyncflow.ops.models.photos import decode_photos  # Its family is rarely needed.

    try:
        chosen = () if size is None else tuple(map(operator.index, size))
    except TypeError:
        raise Error(f"af.decode_image's size is two integers, (height, width), not {size!r}") from None
    files = control.constant(data)
    if not isinstance(files, Tracer):
        try:
            return decode_photos(files, size=chosen)
        except (ValueError, TypeError, OSError) as error:
            raise OpError("decode_image", current_location(), str(error)) from error
    if chosen and files.ndim:
        # One at a time, so that a call can be cancelled between them.
        return control.map_rows(lambda file: decode_photos(file, size=chosen), files)
    return decode_photos(files, size=chosen)
