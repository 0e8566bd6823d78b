"""How each engine goes on from a prompt. An engine is imported only in its own process.

Each is fed the same text, a token at a time, and picks its own best token at every step. It returns the last
step's logits, less their mean.
"""

import ctypes
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Call = Callable[[], Any]


def asyncflow_tokens(
    folder: str, precision: str | None, prompt: list[int], rest: list[int], threads: int
) -> Call:
    import asyncflow as af

    step = af.load(Path(folder, "model.onnx"), precision=precision)["main"]
    empty = empty_cache(folder)

    @af.function(threads=threads)
    def tokens(ids: Any, following: Any, cache: dict[str, Any]) -> Any:
        def one(count: Any, ids: Any, cache: dict[str, Any], _: Any) -> Any:
            seen = cache["0.key"].shape[2]
            total, past = seen + ids.shape[1], {f"past_key_values.{name}": x for name, x in cache.items()}
            mask, positions = np.ones((1, total), np.int64), np.arange(seen, total)[None]
            result = step(input_ids=ids, attention_mask=mask, position_ids=positions, **past)
            logits = result["logits"][0, -1]
            af.emit(logits.argmax())
            return (
                count + 1,
                following[count].reshape(1, 1),
                {x: result[f"present.{x}"] for x in cache},
                logits,
            )

        start = 0, ids, cache, np.zeros(1, np.float32)
        return af.while_loop(lambda count, *_: count < len(following), one, start)[2:]

    cache = {name: af.Spec([*x.shape[:2], "past", x.shape[3]], x.dtype) for name, x in empty.items()}
    tokens.trace(af.Spec([1, "n"], "int64"), af.Spec(["m"], "int64"), cache)
    filled = tokens(np.array([prompt]), np.array([0]), empty)[0]
    return lambda: _centred(tokens(np.array([rest[:1]]), np.array([*rest[1:], 0]), filled)[1])


def empty_cache(folder: str) -> dict[str, np.ndarray]:
    import onnx

    inputs = onnx.load(Path(folder, "model.onnx"), load_external_data=False).graph.input
    shapes = {each.name: [size.dim_value for size in each.type.tensor_type.shape.dim] for each in inputs[3:]}
    return {name.partition(".")[2]: np.zeros([1, *shape[1:]], np.float32) for name, shape in shapes.items()}


def feeds(ids: list[int], seen: int, cache: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    new = {"input_ids": np.array([ids[seen:]]), "position_ids": np.arange(seen, len(ids))[None]}
    past = {f"past_key_values.{name}": array for name, array in cache.items()}
    return {**new, "attention_mask": np.ones((1, len(ids)), np.int64), **past}


def exact_logits(folder: str, ids: list[int]) -> Call:
    """What the others are compared with: ONNX Runtime's answer in float32."""
    import onnxruntime

    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
    logits = _centred(session.run(["logits"], feeds(ids, 0, empty_cache(folder)))[0][0, -1])
    return lambda: logits


def llama_tokens(folder: str, kind: str, prompt: list[int], rest: list[int], threads: int) -> Call:
    """Through the C interface, with its defaults: a float16 cache, and flash attention if it chooses."""
    import llama_cpp as llama

    source, path = Path(folder, "float32.gguf"), Path(folder, f"{kind}.gguf")
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama.llama_backend_init()
    if not path.exists():
        how = llama.llama_model_quantize_default_params()
        how.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(how)):
            raise RuntimeError(f"llama.cpp couldn't make {path}")
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 1024, threads, threads
    context = llama.llama_init_from_model(model, settings)
    count = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def logits_after(ids: list[int]) -> np.ndarray:
        given = (llama.llama_token * len(ids))(*ids)
        if llama.llama_decode(context, llama.llama_batch_get_one(given, len(ids))):
            raise RuntimeError("llama.cpp couldn't decode")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), [count])

    def call() -> np.ndarray:
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, len(prompt), -1)
        for token in rest:
            (logits := logits_after([token])).argmax()
        return _centred(logits)

    logits_after(prompt)
    return call


def _centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean()
