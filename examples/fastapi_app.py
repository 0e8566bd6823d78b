"""A FastAPI app with a model inside it: behind a route of its own, and behind the standard protocols.

    pip install fastapi && python examples/fastapi_app.py

    curl localhost:8000/users/0/bought/2 -X POST
    curl localhost:8000/users/0/recommendations
    curl localhost:8000/ml/v1/models/scores:predict -d '{"instances": [0, 1]}'

The status page is at http://localhost:8000/ml/, and Triton clients take the URL `localhost:8000/ml`.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import FastAPI, Path

import asyncflow as af
from asyncflow.serving import App

PRODUCTS = ["tent", "sleeping bag", "espresso cups", "coffee grinder", "camping stove"]
# How much each product has to do with the outdoors, and with coffee.
THEMES = np.array([[1, 0], [0.9, 0], [0, 1], [0.1, 0.9], [0.7, 0.4]], np.float32)


class Purchases:
    """Stands for the app's database client, which belongs to the app's asyncio loop."""

    def __init__(self) -> None:
        self._by_user: dict[int, set[int]] = defaultdict(set)
        self._connection = asyncio.Lock()

    async def add(self, user: int, product: int) -> None:
        async with self._connection:
            self._by_user[user].add(product)

    async def of(self, users: list[int]) -> list[set[int]]:
        async with self._connection:
            return [self._by_user.get(user, set()) for user in users]


purchases = Purchases()


# With `per_row`, requests that arrive together share one lookup.
@af.op(
    returns=lambda user: af.Spec([user.shape[0], len(PRODUCTS)], "bool"),
    loop="asyncio",
    per_row=True,
    timeout=5,
)
async def bought(user):
    owned = np.zeros((len(user), len(PRODUCTS)), bool)
    for row, products in enumerate(await purchases.of(user.tolist())):
        owned[row, list(products)] = True
    return owned


@af.function
def scores(user):
    owned = bought(user)
    taste = owned.astype(np.float32) @ THEMES
    return np.where(owned, 0, taste @ THEMES.T)


models = App({"scores": scores.trace(af.Spec(["n"], "int64"))})


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with models:  # Compiles before the first request. FastAPI doesn't start a mounted app itself.
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/ml", models)
User = Annotated[int, Path(ge=0, lt=2**63)]


@app.post("/users/{user}/bought/{product}", status_code=204)
async def record_purchase(user: User, product: Annotated[int, Path(ge=0, lt=len(PRODUCTS))]) -> None:
    await purchases.add(user, product)


@app.get("/users/{user}/recommendations")
async def recommendations(user: User) -> list[str]:
    (row,) = await models.call("scores", user=[user])  # It shares batches with the protocols' requests.
    return [PRODUCTS[at] for at in np.argsort(-row) if row[at] > 0]


if __name__ == "__main__":
    uvicorn.run(app)
