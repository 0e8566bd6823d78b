"""The peer of `benchmarks.serving`: ONNX Runtime behind FastAPI, on uvicorn with uvloop and httptools.

There are two usual ways to write it. "inline" runs the model in the handler, on all the threads. "pooled"
runs each call on one thread, of a pool of that many.
"""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.serving_models import encoded, fetch_tastes, score


def make_app(model: str, is_text: bool, looks_up: bool, style: str, threads: int) -> FastAPI:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads if style == "inline" else 1
    session, pool = onnxruntime.InferenceSession(model, options), ThreadPoolExecutor(threads)

    class Inputs(BaseModel):
        x: list[list[int]] if is_text else list[list[float]]
        user: list[int] | None = None

    class Request(BaseModel):
        inputs: Inputs

    class Reply(BaseModel):
        outputs: list[float] if looks_up else list[list[float]]

    def encode(x: np.ndarray) -> np.ndarray:
        return encoded(lambda **feeds: session.run(None, feeds)[0], is_text, x)

    app = FastAPI()

    @app.post("/v1/models/m:predict")
    async def predict(request: Request) -> Reply:
        x = np.array(request.inputs.x, np.int64 if is_text else np.float32)
        if looks_up:
            lookup = asyncio.create_task(fetch_tastes(np.array(request.inputs.user)))
            await asyncio.sleep(0)  # So that it is under way before the model holds the loop.
        if style == "inline":
            result = encode(x)
        else:
            result = await asyncio.get_running_loop().run_in_executor(pool, encode, x)
        return Reply(outputs=(score(await lookup, result) if looks_up else result).tolist())

    return app


if __name__ == "__main__":
    port, *arguments = json.loads(sys.argv[1])
    uvicorn.run(make_app(*arguments), port=port, loop="uvloop", http="httptools", log_level="warning")
