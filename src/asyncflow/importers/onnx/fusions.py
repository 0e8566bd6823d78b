"""Patterns of nodes that are more accurate as one."""

from collections.abc import Iterator, Sequence

import onnx

from asyncflow.importers.onnx.functions import domain_of


def fused(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, with each Log of a ReduceSum of an Exp as a ReduceLogSumExp.

    Taken step by step, the sum rounds to 1 when one term dominates, and the logarithm loses every digit.
    """
    makers = {(node.op_type, name): node for node in nodes if not domain_of(node) for name in node.output}

    def source(node: onnx.NodeProto | None, op_type: str) -> onnx.NodeProto | None:
        return makers.get((op_type, node.input[0])) if node is not None and node.input else None

    for node in nodes:
        total = source(node, "ReduceSum") if node.op_type == "Log" and not domain_of(node) else None
        powers = source(total, "Exp")
        if total is None or powers is None:
            yield node
        else:
            inputs = [*powers.input, *total.input[1:]]
            yield onnx.NodeProto(
                op_type="ReduceLogSumExp",
                name=node.name,
                input=inputs,
                output=node.output,
                attribute=total.attribute,
            )
