"""Protocol buffer messages, declared in the source and kept apart from any that the process also imports."""

from asyncflow.protos.schema import Message, Schema, declare

__all__ = ["Message", "Schema", "declare"]
