"""Makes message classes from proto3 text, in a private descriptor pool.

The text may hold `message`, `enum`, `oneof`, `map<,>`, `repeated` and `//` comments. Declare only the fields
that you use: the others pass through as unknown fields.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message: TypeAlias = Any

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {name.removeprefix("TYPE_").lower(): number for name, number in _Field.Type.items()}
_POOL = descriptor_pool.DescriptorPool()
_file_numbers = itertools.count()


class Schema:
    """The message classes of one `declare`, as attributes. Nested ones are attributes of their parents."""

    def __init__(self, file: Any) -> None:
        self.file = file

    def __getattr__(self, name: str) -> Any:
        if name not in self.file.message_types_by_name:
            raise AttributeError(f"{self.file.package} declares no message '{name}' here")
        message_class = message_factory.GetMessageClass(self.file.message_types_by_name[name])
        setattr(self, name, message_class)
        return message_class


def declare(package: str, text: str, *imports: Schema) -> Schema:
    """Declares the messages in `text`, which may refer to those of `imports`."""
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{package}.{next(_file_numbers)}.proto",
        package=package,
        syntax="proto3",
        dependency=[schema.file.name for schema in imports],
    )
    tokens = iter(re.findall(r"-?[\w.]+|[{}]", re.sub(r"//.*", "", text)))
    for keyword in tokens:
        if keyword == "enum":
            _read_enum(file.enum_type.add(name=next(tokens)), tokens)
        elif keyword == "message":
            _read_message(file.message_type.add(name=next(tokens)), tokens)
        else:
            raise ValueError(f"expected 'message' or 'enum', got '{keyword}'")
    _POOL.Add(file)
    return Schema(_POOL.FindFileByName(file.name))


def _block(tokens: Iterator[str]) -> Iterator[str]:
    """The first token of each statement between a pair of braces."""
    if (opening := next(tokens)) != "{":
        raise ValueError(f"expected '{{', got '{opening}'")
    return itertools.takewhile(lambda token: token != "}", tokens)


def _read_enum(enum: Message, tokens: Iterator[str]) -> None:
    for name in _block(tokens):
        enum.value.add(name=name, number=int(next(tokens)))


def _read_message(message: Message, tokens: Iterator[str]) -> None:
    for first in _block(tokens):
        if first == "enum":
            _read_enum(message.enum_type.add(name=next(tokens)), tokens)
        elif first == "message":
            _read_message(message.nested_type.add(name=next(tokens)), tokens)
        elif first == "oneof":
            message.oneof_decl.add(name=next(tokens))
            for type in _block(tokens):
                field = _add_field(message, type, next(tokens), next(tokens))
                field.oneof_index = len(message.oneof_decl) - 1
        elif first == "map":
            _add_map(message, *itertools.islice(tokens, 4))
        elif first == "repeated":
            _add_field(message, *itertools.islice(tokens, 3)).label = _Field.LABEL_REPEATED
        else:
            _add_field(message, first, next(tokens), next(tokens))


def _add_field(message: Message, type: str, name: str, number: str) -> Message:
    field = message.field.add(name=name, number=int(number), label=_Field.LABEL_OPTIONAL)
    if type in _SCALARS:
        field.type = _SCALARS[type]
    else:
        field.type_name = type  # The pool finds out whether it is a message or an enum.
    return field


def _add_map(message: Message, key: str, value: str, name: str, number: str) -> None:
    entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
    entry.options.map_entry = True
    _add_field(entry, key, "key", "1")
    _add_field(entry, value, "value", "2")
    _add_field(message, entry.name, name, number).label = _Field.LABEL_REPEATED
