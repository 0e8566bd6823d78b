"""Classify and regress: `tf.Example`s in, and classes or numbers out."""

import numpy as np

from asyncflow.ir import STRING, Array
from asyncflow.protos import Message
from asyncflow.serving.models.inference import Inference
from asyncflow.serving.models.merging import Tensors
from asyncflow.serving.refusals import Refusal, too_large
from asyncflow.serving.tf_serving.messages import messages


async def run(inference: Inference, signature: str, examples: Array) -> Tensors:
    ports = inference.version.contract.ports(signature).required
    if len(ports) != 1 or ports[0].spec.dtype != STRING:
        raise Refusal(
            f"signature '{signature}' doesn't take serialized examples as its one input; use predict"
        )
    return await inference.run(signature, {ports[0].name: examples})


def serialized(input: Message, limit: int) -> Array:
    with_context = input.example_list_with_context
    examples = input.example_list.examples or with_context.examples
    if not examples:
        raise Refusal("there must be at least one example")
    # Messages merge when their bytes are joined.
    context = with_context.context.SerializeToString()
    if len(context) * len(examples) > limit:
        raise too_large("the context, repeated for each example,", limit)
    return np.array([context + example.SerializeToString() for example in examples], STRING)


def classification(outputs: Tensors, count: int) -> Message:
    classes, scores = outputs.get("classes"), outputs.get("scores")
    shapes = {array.shape for array in (classes, scores) if array is not None}
    shape: tuple[int, ...] = shapes.pop() if len(shapes) == 1 else ()
    typed = (classes is None or classes.dtype == STRING) and (scores is None or scores.dtype.kind == "f")
    if len(shape) != 2 or shape[0] != count or not typed:
        raise Refusal(
            f"classify needs string 'classes', float 'scores' or both, of one shape [{count}, classes], "
            f"but the signature gave {_listed(outputs)}"
        )
    labels = np.full(shape, b"", STRING) if classes is None else classes
    result = messages.ClassificationResult()
    for names, numbers in zip(labels, (np.zeros(shape) if scores is None else scores).tolist()):
        row = result.classifications.add()
        for name, score in zip(names, numbers):
            row.classes.add(label=name.decode(errors="backslashreplace"), score=score)
    return result


def regression(outputs: Tensors, count: int) -> Message:
    values = outputs.get("outputs", next(iter(outputs.values())) if len(outputs) == 1 else None)
    if values is None or values.shape not in ((count,), (count, 1)) or values.dtype.kind != "f":
        raise Refusal(
            f"regress needs float 'outputs' of shape [{count}] or [{count}, 1], "
            f"but the signature gave {_listed(outputs)}"
        )
    return messages.RegressionResult(regressions=[{"value": value} for value in values.ravel().tolist()])


def _listed(outputs: Tensors) -> str:
    return ", ".join(f"'{name}' of shape {list(array.shape)}" for name, array in outputs.items())
