"""NumPy's functions on traced values. Importing this package registers them."""

from asyncflow.frontend.numpy import (  # noqa: F401
    calculus,
    creation,
    fourier,
    histograms,
    indexing,
    joining,
    linalg,
    mapping,
    mathematics,
    operators,
    products,
    reductions,
    selection,
    shapes,
    sorting,
    statistics,
    strides,
    strings,
    ufuncs,
)
