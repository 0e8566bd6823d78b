"""The intermediate representation: types, symbolic sizes, graphs and programs."""

from asyncflow.errors import Location
from asyncflow.ir.dims import Dim, Size
from asyncflow.ir.dtypes import BOOL, INT64, STRING, Array, DType
from asyncflow.ir.graph import Attributes, Graph, Op, Resource, Value
from asyncflow.ir.program import Container, Fixed, Leaf, Parameter, Program, Signature, Trace, Tree
from asyncflow.ir.types import CHAIN, ChainType, SequenceType, Shape, TensorType, Type, tensor

__all__ = [
    "BOOL", "CHAIN", "INT64", "STRING", "Array", "Attributes", "ChainType", "Container", "DType", "Dim",
    "Fixed", "Graph", "Leaf", "Location", "Op", "Parameter", "Program", "Resource", "SequenceType", "Shape",
    "Signature", "Size", "TensorType", "Trace", "Tree", "Type", "Value", "tensor",
]  # fmt: skip
