"""XlaCallModule, which holds a whole function from JAX as StableHLO."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.stablehlo import conversion as stablehlo
from asyncflow.importers.stablehlo.module import Module, Port
from asyncflow.importers.stablehlo.opening import opened
from asyncflow.importers.stablehlo.program import is_token
from asyncflow.importers.stablehlo.registry import dtype_of
from asyncflow.importers.stablehlo.values import Value, leaves_of
from asyncflow.importers.tensorflow.conversion import Conversion
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import with_shape
from asyncflow.importers.tensorflow.registry import converts

# For each import in progress. Signatures often share a module, and opening one starts a process.
_OPENED: WeakKeyDictionary[Conversion, dict[str, Module]] = WeakKeyDictionary()


@converts("XlaCallModule")
def call_module(
    *arguments: Tensor,
    module: str,
    conversion: Conversion,
    platforms: Sequence[str] = (),
    disabled_checks: Sequence[str] = (),
    dim_args_spec: Sequence[str] = (),
) -> list[Tensor]:
    """A module for another platform runs too, unless it has that platform's custom calls."""
    if dim_args_spec:
        raise Unsupported("it passes sizes as JAX did before version 0.4.7; export it with a later one")
    modules = _OPENED.setdefault(conversion, {})
    if module not in modules:
        modules[module] = opened(module.encode("utf-8", "surrogateescape"), conversion.name)
    ports = modules[module].functions["main"].inputs
    given = [
        with_shape(x, port.type.shape) for x, port in zip(arguments, _fed(ports, platforms), strict=True)
    ]
    if len(platforms) > 1:
        given.insert(0, dtype_of(ports[0].type).type(platforms.index("CPU") if "CPU" in platforms else 0))
    arrays = iter(given)
    values = [Value(None if is_token(port) else next(arrays)) for port in ports]
    converting = stablehlo.Conversion(modules[module], "shape_assertions" not in disabled_checks)
    return [leaf.array for leaf in leaves_of(converting.call("main", values))]


def _fed(ports: Sequence[Port], platforms: Sequence[str]) -> list[Port]:
    """A module for several platforms first takes the number of the one that it is on."""
    return [port for port in ports[len(platforms) > 1 :] if not is_token(port)]
