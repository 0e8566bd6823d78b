"""Reads text into a program that has yet to be verified."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from asyncflow.errors import Location
from asyncflow.ir.dtypes import DTYPES, Array
from asyncflow.ir.graph import Graph, Op, Resource, Value
from asyncflow.ir.program import (
    RESULT_KINDS,
    Container,
    Fixed,
    Leaf,
    Parameter,
    Program,
    Signature,
    Trace,
    Tree,
)
from asyncflow.ir.stored import UNDECLARED, TensorPool, require_readable, stored_fixed
from asyncflow.ir.text.literals import read_integer, read_scalar, read_tensor, read_type
from asyncflow.ir.text.tokens import Tokens, unquoted
from asyncflow.ir.types import Type

T = TypeVar("T")
# The line and column of an op, a function, a resource or a trace; or nothing, if that isn't known.
Places = Callable[[object], str]


def parse(text: str) -> tuple[Program, Places]:
    """Lines are counted only when a place is asked for, which is when there is an error."""
    parser = _Parser(tokens := Tokens(text))
    return parser.program(), lambda part: tokens.place(parser.starts[part]) if part in parser.starts else ""


def _is_label(token: str, sigils: str) -> bool:
    return len(token) > 1 and token[0] in sigils


class _Parser:
    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.starts: dict[object, int] = {}
        # A function or resource is made at its first mention, and filled in by its definition.
        self.labelled: dict[str, Any] = {}
        self.undefined: dict[str, int] = {}
        self.tensors: dict[str, Array] = {}
        self.tensor_ends: dict[str, int] = {}
        self.result_types: dict[tuple[str, ...], Type] = {}
        self.pool = TensorPool()
        self.parameter_names: dict[Graph, list[str]] = {}

    def program(self) -> Program:
        tokens = self.tokens
        self.version()
        self.read_labelled_tensors()
        signatures: dict[str, Signature | Graph] = {}
        initialisers = []
        while token := tokens.peek():
            if tokens.accept("func"):
                self.function()
            elif tokens.accept("signature"):
                self.signature(signatures)
            elif tokens.accept("initialiser"):
                initialisers.append(self.mention("@"))
            elif _is_label(token, "$"):
                self.resource()
            elif token in self.tensors and tokens.peek(1) == "=":
                tokens.at = self.tensor_ends[token]
            else:
                raise tokens.expected("func, signature, initialiser, '$resource =' or '#tensor ='")
        for label, at in self.undefined.items():
            raise tokens.error(f"{label} is not defined", at)
        if not signatures and not initialisers and self.parameter_names:
            if "@main" not in self.labelled:
                raise tokens.error("nothing can be called: add a signature, or name a function @main")
            signatures["main"] = self.labelled["@main"]
        return Program({name: self.in_full(each) for name, each in signatures.items()}, tuple(initialisers))

    def version(self) -> None:
        if not self.tokens.peek():
            raise self.tokens.error("the text is empty")
        if self.tokens.accept("asyncflow"):
            version = re.fullmatch(r"([0-9]{1,5})\.([0-9]{1,5})", self.tokens.peek())
            if not version:
                raise self.tokens.expected("a version, such as 1.0")
            require_readable(int(version[1]), int(version[2]))
            self.tokens.take()

    def read_labelled_tensors(self) -> None:
        """Reads every `#name = tensor` ahead of the rest, which may use it before it is defined."""
        tokens, resume = self.tokens, self.tokens.at
        for at, label in enumerate(tokens.all):
            if _is_label(label, "#") and tokens.all[at + 1] == "=":
                if label in self.tensors:
                    raise tokens.error(f"{label} is defined twice", at)
                tokens.at = at + 2
                self.tensors[label] = read_tensor(tokens, read_type(tokens))
                self.tensor_ends[label] = tokens.at
        tokens.at = resume

    def mention(self, sigil: str) -> Any:
        label = self.tokens.peek()
        if not _is_label(label, sigil):
            raise self.tokens.expected("a function, such as @main")
        if label not in self.labelled:
            name = re.sub(r"#[0-9]+\Z", "", label[1:])
            with self.tokens.blame():
                name = unquoted(name) if name.startswith('"') else name
            self.labelled[label] = (
                Graph(name, (), (), ()) if sigil == "@" else Resource("variable", (), (), name)
            )
            self.undefined[label] = self.tokens.at
        return self.labelled[self.tokens.take()]

    def definition(self, sigil: str) -> Any:
        at, label = self.tokens.at, self.tokens.peek()
        thing = self.mention(sigil)
        if self.undefined.pop(label, None) is None:
            raise self.tokens.error(f"{label} is defined twice", at)
        self.starts[thing] = at
        return thing

    def resource(self) -> None:
        tokens = self.tokens
        resource = self.definition("$")
        tokens.expect("=")
        if tokens.peek() not in ("variable", "table"):
            raise tokens.expected("variable or table")
        resource.kind = tokens.take()

        def held() -> tuple[Any, Array]:
            type = read_type(tokens)
            tokens.expect("=")
            return type, self.tensor()

        pairs = tokens.items("(", ")", held)
        resource.types, resource.state = tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)

    def function(self) -> None:
        tokens = self.tokens
        graph = self.definition("@")
        registers: dict[str, Value] = {}

        def parameter() -> Value:
            at = self.register()
            tokens.expect(":")
            return self.assign(registers, at, Value(read_type(tokens)))

        graph.parameters = tuple(tokens.items("(", ")", parameter))
        self.parameter_names[graph] = [name[1:] for name in registers]
        graph.attributes = self.attributes() if tokens.accept("attributes") else {}
        tokens.expect("{")
        ops = []
        while not tokens.accept("return"):
            ops.append(self.op(registers))
        graph.ops = tuple(ops)
        graph.results = () if tokens.peek() == "}" else tuple(self.several(lambda: self.operand(registers)))
        tokens.expect("}")

    def several(self, item: Callable[[], T]) -> list[T]:
        found = [item()]
        while self.tokens.accept(","):
            found.append(item())
        return found

    def register(self) -> int:
        """Passes over a value's name, and says where it is."""
        if not _is_label(self.tokens.peek(), "%"):
            raise self.tokens.expected("a value, such as %x")
        self.tokens.take()
        return self.tokens.at - 1

    def assign(self, registers: dict[str, Value], at: int, value: Value) -> Value:
        if registers.setdefault(self.tokens.all[at], value) is not value:
            raise self.tokens.error(f"{self.tokens.all[at]} is assigned twice", at)
        return value

    def operand(self, registers: dict[str, Value]) -> Value:
        at = self.register()
        if self.tokens.all[at] not in registers:
            raise self.tokens.error(f"{self.tokens.all[at]} has not been assigned yet", at)
        return registers[self.tokens.all[at]]

    def op(self, registers: dict[str, Value]) -> Op:
        tokens = self.tokens
        targets = []
        if tokens.peek().startswith("%"):
            targets = self.several(self.register)
            tokens.expect("=")
        start = tokens.at
        name = tokens.name("an op" if targets else "an op or 'return'")
        operands = tuple(tokens.items("(", ")", lambda: self.operand(registers)))
        attributes = self.attributes() if tokens.peek() == "{" else {}
        types = self.several(self.result_type) if tokens.accept(":") else [UNDECLARED] * len(targets)
        if len(types) != len(targets):
            raise tokens.error(f"there are {len(targets)} results, but {len(types)} types", start)
        results = tuple(self.assign(registers, at, Value(type)) for at, type in zip(targets, types))
        device = tokens.string() if tokens.accept("on") else None
        location = self.location() if tokens.accept("loc") else None
        op = Op(name, operands, attributes, results, location, device)
        self.starts[op] = start
        return op

    def result_type(self) -> Type:
        """Declared types are only compared, and most repeat, so each spelling is read once."""
        tokens = self.tokens
        if tokens.peek() not in DTYPES:
            return read_type(tokens)
        try:
            end = tokens.all.index("]", tokens.at) + 1
        except ValueError:
            return read_type(tokens)
        spelling = tuple(tokens.all[tokens.at : end])
        if spelling not in self.result_types:
            self.result_types[spelling] = read_type(tokens)
        tokens.at = end
        return self.result_types[spelling]

    def location(self) -> Location:
        tokens = self.tokens
        tokens.expect("(")
        file = tokens.string()
        line = read_integer(tokens, "a line number") if tokens.accept(",") else 0
        name = tokens.string() if tokens.accept(",") else ""
        tokens.expect(")")
        return Location(file, line, name)

    def attributes(self) -> dict[str, Any]:
        tokens = self.tokens
        attributes: dict[str, Any] = {}

        def entry() -> None:
            at, name = tokens.at, tokens.name("an attribute's name")
            if name in attributes:
                raise tokens.error(f"the attribute {name!r} is given twice", at)
            tokens.expect("=")
            attributes[name] = self.attribute()

        tokens.items("{", "}", entry)
        return attributes

    def attribute(self) -> Any:
        tokens, token = self.tokens, self.tokens.peek()
        if token == "(":
            return tuple(tokens.items("(", ")", self.attribute))
        if _is_label(token, "@$"):
            return self.mention(token[0])
        if _is_label(token, "#"):
            if token not in self.tensors:
                raise tokens.error(f"{token} is not defined")
            return self.tensors[tokens.take()]
        if token in DTYPES and tokens.peek(1) != "[":
            return DTYPES[tokens.take()]
        if token not in DTYPES and token not in ("chain", "sequence", "optional"):
            return read_scalar(tokens)
        type = read_type(tokens)
        return self.pool.arrays[self.pool.index(read_tensor(tokens, type))] if tokens.peek() == "(" else type

    def tensor(self) -> Array:
        at, value = self.tokens.at, self.attribute()
        if not isinstance(value, np.ndarray):
            raise self.tokens.error("expected a tensor, such as float32[2](1.5, 2)", at)
        return value

    def signature(self, signatures: dict[str, Signature | Graph]) -> None:
        tokens = self.tokens
        at, name = tokens.at, tokens.name("the signature's name")
        if name in signatures:
            raise tokens.error(f"the signature {name!r} is defined twice", at)
        if tokens.accept("="):
            signatures[name] = self.mention("@")
            return
        attributes = self.attributes() if tokens.accept("attributes") else {}
        tokens.expect("{")
        traces = []
        while not tokens.accept("}"):
            start, graph = tokens.at, self.mention("@")
            parameters = tuple(tokens.items("(", ")", self.parameter))
            tokens.expect("->")
            traces.append(Trace(graph, parameters, self.tree()))
            self.starts[traces[-1]] = start
        signatures[name] = Signature(tuple(traces), attributes)
        self.starts[signatures[name]] = at

    def in_full(self, signature: Signature | Graph) -> Signature:
        """`signature name = @f` takes `@f`'s parameters by name, and gives its result or a tuple of them."""
        if isinstance(signature, Signature):
            return signature
        parameters = tuple(map(Parameter, self.parameter_names[signature]))
        count = len(signature.results)
        results = Leaf() if count == 1 else Container("tuple", (Leaf(),) * count)
        return Signature((Trace(signature, parameters, results),))

    def parameter(self) -> Parameter:
        tokens = self.tokens
        kind: Any = "*args" if tokens.accept("*") else "**kwargs" if tokens.accept("**") else "positional"
        if tokens.peek(1) not in (",", ")", ":", "=") and kind == "positional" and tokens.accept("keyword"):
            kind = "keyword"
        name = tokens.name("an argument's name")
        tree = self.tree() if tokens.accept(":") else Leaf()
        default = tuple(tokens.items("(", ")", self.tensor)) if tokens.accept("=") else None
        return Parameter(name, tree, kind, default)

    def tree(self) -> Tree:
        tokens, token = self.tokens, self.tokens.peek()
        if token in ("_", "weak"):
            return Leaf(tokens.take() == "weak")
        if token == "fixed":
            return self.fixed()
        if token == "(":
            return Container("tuple", tuple(tokens.items("(", ")", self.tree)))
        if token == "[":
            return Container("list", tuple(tokens.items("[", "]", self.tree)))
        if token in RESULT_KINDS:
            kind: Any = tokens.take()
            return Container(kind, tuple(tokens.items("(", ")", self.tree)))
        if token not in ("{", "namedtuple"):
            raise tokens.expected("_, weak, fixed(...), or a tuple, list or dict of those")
        named = tokens.accept("namedtuple")

        def entry() -> tuple[str | int, Tree]:
            is_text = tokens.peek().startswith('"')
            key = tokens.string() if is_text else read_integer(tokens, "a key in quotes")
            tokens.expect(":")
            return key, self.tree()

        entries = tokens.items("{", "}", entry)
        children, keys = tuple(child for _, child in entries), tuple(key for key, _ in entries)
        return Container("namedtuple" if named else "dict", children, keys)

    def fixed(self) -> Fixed:
        self.tokens.expect("fixed")
        self.tokens.expect("(")
        with self.tokens.blame():
            value = stored_fixed(self.attribute())
        self.tokens.expect(")")
        return Fixed(value)
