"""pandas objects and `np.matrix` in traced code, which mean other things by `mean`, `std`, `-` and `*`.

Every NumPy call with one of them comes to `meanings`. It gets that class's answer where that is simple, and
is refused otherwise. Labels themselves aren't traced: a token says which values have equal ones.
"""

from asyncflow.frontend.labelled import meanings  # noqa: F401
from asyncflow.frontend.labelled.values import (
    COLUMNS,
    INDEX,
    POSITIONS,
    Labelled,
    Labels,
    frame_of_columns,
    labels_of,
)

__all__ = ["COLUMNS", "INDEX", "POSITIONS", "Labelled", "Labels", "frame_of_columns", "labels_of"]
