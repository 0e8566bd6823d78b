"""A script: StableHLO's bytecode or text on standard input, to MLIR's generic form on standard output.

It imports nothing of asyncflow's, so that it starts quickly.
"""

import sys

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

_EXPANSION = "builtin.module(func.func(chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo))"


def generic_form(source: bytes, expand: bool) -> str:
    """`expand` replaces CHLO's ops with their definitions in StableHLO. Raises ValueError."""
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    with ir.Context() as context:
        context.enable_multithreading(False)
        context.append_dialect_registry(registry)
        for register in (stablehlo.register_dialect, chlo.register_dialect, sdy.register_dialect):
            register(context)
        mhlo.register_mhlo_dialect(context)
        try:
            module = ir.Module.parse(source)
            if any(operation.operation.name.startswith("vhlo.") for operation in module.body):
                module = stablehlo.deserialize_portable_artifact(context, source)
            if expand:
                stablehlo.register_stablehlo_passes()
                passmanager.PassManager.parse(_EXPANSION).run(module.operation)
        except ir.MLIRError as error:
            raise ValueError(str(error)) from None
        return str(module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True))


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(generic_form(sys.stdin.buffer.read(), "expand" in sys.argv).encode())
    except ValueError as refusal:
        sys.exit(str(refusal))
