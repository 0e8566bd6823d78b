"""Random numbers, which are TensorFlow's."""

from typing import Any

from asyncflow.importers.tensorflow.conversion import Conversion
from asyncflow.importers.tflite.registry import Invocation, as_tensorflow, builtin

_OPS = {
    "RANDOM_UNIFORM": "RandomUniform",
    "RANDOM_STANDARD_NORMAL": "RandomStandardNormal",
    "MULTINOMIAL": "Multinomial",
}


@builtin(*_OPS, stored=True)
def draw(node: Invocation, *operands: Any) -> Any:
    # It holds the counter of an op that has a seed.
    conversion, dtype = Conversion(node.conversion.path.name), node.output.dtype
    settings = {"dtype": dtype, "output_dtype": dtype, "conversion": conversion, **vars(node.options)}
    return as_tensorflow(_OPS[node.operator.name], *operands, **settings)
