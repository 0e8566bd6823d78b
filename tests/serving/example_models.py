"""Classify and regress signatures, whose answers show what their examples held."""

import numpy as np

import asyncflow as af
from asyncflow.protos.tensorflow import messages


@af.op(returns=lambda x: (af.Spec([x.shape[0], 2], "string"), af.Spec([x.shape[0], 2], "float32")))
def read_examples(serialized):
    rows = [messages.Example.FromString(each).features.feature for each in serialized]
    names = [[b"".join(row["tags"].bytes_list.value), b"rate"] for row in rows]
    numbers = [[sum(row["age"].int64_list.value), sum(row["rate"].float_list.value)] for row in rows]
    return np.array(names, object), np.array(numbers, "float32")


def example_signatures():
    examples = af.Spec(["n"], "string")
    classify = af.function(lambda inputs: dict(zip(("classes", "scores"), read_examples(inputs))))
    regress = af.function(lambda inputs: {"outputs": read_examples(inputs)[1].sum(axis=1, keepdims=True)})
    return {"classify": classify.trace(examples), "regress": regress.trace(examples)}
