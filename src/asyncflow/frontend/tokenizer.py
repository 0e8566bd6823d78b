"""`af.Tokenizer`: text to tokens and back, inside a function and inside its file."""

from __future__ import annotations

import inspect
import json
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import Error, FormatError
from asyncflow.frontend import control, nests
from asyncflow.frontend.trace.recording import Tracing, current_tracing, trace_error
from asyncflow.frontend.trace.tracer import Tracer, as_operand
from asyncflow.ir import INT64, STRING, Array, Graph, SequenceType, TensorType, Tree, dims, tensor
from asyncflow.ir.dtypes import as_array
from asyncflow.ir.graph import reachable
from asyncflow.ir.types import loosened
from asyncflow.ops.flow import sequences
from asyncflow.ops.strings import tokenizers

NAMES = ("input_ids", "attention_mask", "token_type_ids")
# On a CPU, padding costs more than small groups do. The cap on a group bounds its attention's memory.
WIDTH_MULTIPLE = 8
GROUP_TOKENS = 4096


class Tokenizer:
    """A Hugging Face `tokenizer.json`. A function that uses it stores it, like weights.

    Rows are cut to `max_length` tokens; by default, as the file says. Its own padding is ignored.
    """

    def __init__(self, path: str | os.PathLike[str], max_length: int | None = None) -> None:
        if max_length is not None and not (hasattr(max_length, "__index__") and max_length > 0):
            raise Error(f"max_length must be a positive integer or None, not {max_length!r}")
        file = Path(path, "tokenizer.json") if os.path.isdir(path) else Path(path)
        tokenizers.library()
        try:
            settings = json.loads(file.read_bytes())
            self._pad_id = _pad_id(settings)
            settings |= {"padding": None, "truncation": _truncation(settings, max_length)}
            self._definition = np.frombuffer(json.dumps(settings, ensure_ascii=False).encode(), np.uint8)
            specials = len(tokenizers.loaded(self._definition, settings).encode("").ids)
        except OSError as error:
            raise Error(f"{file}: {error.strerror}") from None
        except Exception as error:
            raise FormatError(f"{file} is not a Hugging Face tokenizer.json: {error}") from None
        self.max_length: int | None = settings["truncation"] and settings["truncation"]["max_length"]
        if max_length is not None and max_length <= specials:
            raise Error(f"max_length={max_length} leaves no room beside the {specials} special tokens")

    def __repr__(self) -> str:
        return f"<asyncflow tokenizer, max_length={self.max_length}>"

    def encode(self, texts: Any, pair: Any = None) -> dict[str, Any]:
        """`input_ids`, `attention_mask` and `token_type_ids`, each `int64[rows, longest row]`."""
        return dict(zip(NAMES, tokenizers.pad_tokens(self._rows(texts, pair), pad_id=self._pad_id)))

    def decode(self, ids: Any) -> Any:
        """The text of the ids along the last axis, without special tokens or padding."""
        return tokenizers.detokenize(as_operand(ids), definition=self._definition)

    def map(self, f: Callable[..., Any], texts: Any, pair: Any = None) -> Any:
        """`f(input_ids=, attention_mask=, token_type_ids=)` on groups of rows, in the order of the rows.

        A row's padding depends on that row alone, so if `f` keeps rows apart, so does this.
        """
        rows = self._rows(texts, pair)
        groups = tokenizers.group_tokens(
            rows, multiple=WIDTH_MULTIPLE, longest=self.max_length or 0, most_tokens=GROUP_TOKENS
        )

        def on_group(number: Any) -> tuple[Any, Any, list[Any], Tree]:
            *arrays, more = tokenizers.tokens_of_group(rows, groups, number, pad_id=self._pad_id)
            results, tree = nests.split(f(**_wanted_by(f, dict(zip(NAMES, arrays)))))
            return more, arrays[0], results, tree

        outer = current_tracing()
        pieces, tree = _each_group_now(on_group) if outer is None else _each_group(outer, on_group)
        return nests.unflatten(tree, (tokenizers.ungroup(piece, groups) for piece in pieces))

    def _rows(self, texts: Any, pair: Any) -> Any:
        parts = [_strings(part) for part in (texts, pair)[: 1 + (pair is not None)]]
        count = next((part.shape[0] for part in parts if part.ndim), 1)
        vectors = [part if part.ndim else ops.broadcast_to(part, count) for part in parts]
        return tokenizers.tokenize(*vectors, definition=self._definition)


def token_counter(graphs: Iterable[Graph]) -> Callable[..., Array] | None:
    """For a function with a tokenizer, what gives the number of tokens in each text, or in each pair."""
    for op in (op for graph in reachable(graphs) for op in graph.ops if op.name == tokenizers.tokenize.name):
        count, attributes = tokenizers.tokenize.kernel, op.attributes
        return lambda *texts: tokenizers.lengths_of(
            count(*(as_array(x).ravel() for x in texts), **attributes)
        )
    return None


def _pad_id(settings: dict[str, Any]) -> int:
    """Some models number their positions by it, and `decode` must skip it."""
    if settings.get("padding"):
        return int(settings["padding"]["pad_id"])
    special = {
        token["content"]: token["id"] for token in settings.get("added_tokens", ()) if token["special"]
    }
    return int(special.get("[PAD]", special.get("<pad>", next(iter(special.values()), 0))))


def _truncation(settings: dict[str, Any], max_length: int | None) -> dict[str, Any] | None:
    own: dict[str, Any] | None = settings.get("truncation")
    if max_length is None:
        return own
    usual = {"direction": "Right", "strategy": "LongestFirst"}
    return {**usual, **(own or {}), "max_length": operator.index(max_length), "stride": 0}


def _strings(given: Any) -> Any:
    """A column of one text for each row will do too, as Triton's clients send it."""
    texts = as_operand(given)
    if not isinstance(texts, Tracer) and not texts.size:
        texts = texts.astype(STRING)
    if texts.ndim == 2 and isinstance(texts.shape[1], int) and texts.shape[1] == 1:
        texts = texts[:, 0]
    if texts.dtype != STRING or texts.ndim > 1:
        raise trace_error(
            f"a tokenizer takes a string or a vector of them, not {texts.ndim} axes of {texts.dtype}"
        )
    return control.constant(texts)


def _wanted_by(f: Callable[..., Any], arrays: dict[str, Any]) -> dict[str, Any]:
    """Many models have no token types, so a function needn't take them."""
    parameters = inspect.signature(f).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    unwanted = () if takes_all or NAMES[2] in parameters else NAMES[2:]
    return {name: array for name, array in arrays.items() if name not in unwanted}


def _each_group_now(on_group: Callable[[Any], Any]) -> tuple[Sequence[Any], Tree]:
    found: list[Any] = []
    more = True
    while more:
        more, _, results, tree = on_group(len(found))
        found.append(results)
    return list(zip(*found)), tree


def _each_group(outer: Tracing, on_group: Callable[[Any], Any]) -> tuple[Sequence[Any], Tree]:
    """A loop that adds each group's results to sequences. Their types are known only once it is traced."""
    body = Tracing(f"{outer.builder.name}_groups", outer)
    with body.active():
        number = body.parameter(TensorType((), INT64))
        more, ids, results, tree = on_group(number)
        values = [Tracer(body, body.value_of(result)) for result in results]
        items = [_item_type(value, ids) for value in values]
        pieces = [body.parameter(SequenceType(item)) for item in items]
        longer = [sequences.sequence_insert(piece, number, value) for piece, value in zip(pieces, values)]
        graph = body.finish([more, number + 1, *longer])
    parameters = (number.value, *(piece.value for piece in pieces), *body.captures.values())
    graph = Graph(graph.name, parameters, graph.ops, graph.results)
    empty = [sequences.sequence(item=item, optional=False) for item in items]
    captured = [Tracer(outer, value) for value in body.captures]
    return ops.loop(True, 0, *empty, *captured, body=graph, carried=1 + len(items), window=10)[1:], tree


def _item_type(result: Tracer, ids: Tracer) -> Any:
    shape, width = result.value.tensor.shape, ids.value.shape[1]
    if not shape or isinstance(shape[0], int):
        raise trace_error(f"Tokenizer.map's function must give a row for each text, not {result.type}")
    if any(width in dims.symbols_of(size) for size in shape):
        raise trace_error(
            "Tokenizer.map's function gives a result for each token, but the groups differ in length. "
            "Pool over the tokens inside the function, or use Tokenizer.encode"
        )
    return loosened(tensor(shape, result.dtype))
