"""A script: StableHLO's bytecode or text on standard input, to MLIR's generic form on standard output.

It imports nothing of asyncflow's, so that it starts quickly.
"""

import sys

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

_EXPANSION = "builtin.module(func.func(chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo))"
# Printing doubles a constant, in several copies, and an op is far longer than in bytecode.
_BASE_BYTES, _BYTES_PER_BYTE = 2 << 30, 32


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


def _allow_more_memory(size: int) -> None:
    """jaxlib's parser allocates by numbers in the file, such as those of a convolution's axes."""
    if sys.platform == "linux":
        import resource

        with open("/proc/self/statm") as pages:
            wanted = int(pages.read().split()[5]) * resource.getpagesize() + size
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or wanted < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))


if __name__ == "__main__":
    given = sys.stdin.buffer.read()
    _allow_more_memory(_BASE_BYTES + _BYTES_PER_BYTE * len(given))
    try:
        sys.stdout.buffer.write(generic_form(given, "expand" in sys.argv).encode())
    except MemoryError:
        sys.exit("jaxlib ran out of memory in reading it")
    except ValueError as refusal:
        sys.exit(str(refusal))
