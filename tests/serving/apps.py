"""Drives the ASGI app in this process, where a test can see into its kernels."""

import asyncio
import functools
from contextlib import asynccontextmanager

import httpx

from asyncflow.serving import App
from tests.serving.daemons import PATIENCE


def under_asyncio(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), PATIENCE))

    return run


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")


@asynccontextmanager
async def serving(models, **settings):
    async with App(models, **settings) as app, client_of(app) as client:
        yield client


def predict(client, inputs, model="m"):
    return asyncio.ensure_future(client.post(f"/v1/models/{model}:predict", json={"inputs": inputs}))


async def outputs(*requests):
    """Each request's outputs, or its status if it failed."""
    responses = await asyncio.gather(*requests)
    return [each.json()["outputs"] if each.status_code == 200 else each.status_code for each in responses]


async def metric(client, name, **labels):
    lines = (await client.get("/metrics")).text.splitlines()
    wanted = [f'{label}="{value}"' for label, value in labels.items()]
    matches = [line for line in lines if line.startswith(name + "{") and all(each in line for each in wanted)]
    return sum(float(line.rpartition(" ")[2]) for line in matches)


async def until(condition):
    while not (await condition() if asyncio.iscoroutinefunction(condition) else condition()):
        await asyncio.sleep(0.002)
