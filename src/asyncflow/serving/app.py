"""The ASGI application: every protocol's REST routes, the metrics and the status page."""

import os
from collections.abc import Mapping
from typing import Any, Self

import asyncflow as af
from asyncflow.serving import calling, logs, metrics, status_page
from asyncflow.serving.alarms import Alarms
from asyncflow.serving.facilities import Facilities
from asyncflow.serving.models.loader import Loader
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.sources import source_of
from asyncflow.serving.open_inference import rest as open_inference
from asyncflow.serving.refusals import Code, Refusal, as_refusal, require_token
from asyncflow.serving.settings import Settings
from asyncflow.serving.text import embeddings, rerank
from asyncflow.serving.tf_serving import rest as tf_serving
from asyncflow.serving.transport.http import (
    PIECE_BYTES,
    Event,
    EventStream,
    Receive,
    Request,
    Response,
    Send,
    refusal_response,
)
from asyncflow.serving.transport.origins import Origins

# These tell nothing about the models, so they need no token.
_OPEN_PATHS = frozenset({"/v2/health/live", "/v2/health/ready", *status_page.FILES})
_TEXT_ROUTES = {
    "/v1/embeddings": embeddings.embed,
    "/v1/models": embeddings.list_models,
    "/v1/rerank": rerank.rerank,
}
_ERROR_BODIES = {
    path: rerank.error_body if "rerank" in path else embeddings.error_body for path in _TEXT_ROUTES
}
_CORS_HEADERS = [
    (b"access-control-allow-origin", b"*"),
    (b"access-control-allow-methods", b"POST, GET"),
    (b"access-control-allow-headers", b"Content-Type, Authorization"),
]


class App:
    """An ASGI application, under asyncio, that answers the REST calls that `asyncflow serve` does.

    `models` is a path, as for `asyncflow serve`, or a dict from a model's name to a path, a function or a
    module. `settings` are the command's options: `timeout`, `max_batch_size`, `token` and so on.
    The models load on entering `async with app`, at the server's start-up, or else at the first request.
    """

    def __init__(self, models: str | os.PathLike[str] | Mapping[str, Any], **settings: Any) -> None:
        loader = Loader(af.load, Facilities(Settings(**settings)))
        self._attach(Repository(source_of(models), loader), checks_host=False)

    @classmethod
    def _of(cls, repository: Repository, checks_host: bool) -> Self:
        app = cls.__new__(cls)
        app._attach(repository, checks_host)
        return app

    def _attach(self, repository: Repository, checks_host: bool) -> None:
        self._repository, self._settings = repository, repository.settings
        self._origins = Origins(self._settings.allow_host, self._settings.cors, checks_host)
        self._watches = Alarms(Request.start_watching)

    async def __aenter__(self) -> Self:
        await self._repository.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._repository.close()

    async def call(self, model: str, /, **inputs: Any) -> Any:
        """Calls a model as a request would, so that it shares their batches. Gives what its function returns.

        `signature_name=` chooses among several signatures.
        """
        if not self._repository.is_open:
            await self._repository.open()
        return await calling.call(self._repository, model, inputs)

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._lifespan(receive, send) if scope["type"] == "lifespan" else None
        facilities, held = self._repository.facilities, 0
        response: Response | EventStream | None = None
        request = Request(
            scope, receive, self._settings.max_request_bytes, facilities.requests, self._watches
        )
        id = logs.request_id(request.headers.get(b"x-request-id", b"").decode("latin-1"))
        token = logs.REQUEST.set(id)
        headers = [(b"x-request-id", id.encode()), *(_CORS_HEADERS if self._settings.cors else ())]
        try:
            if not self._repository.is_open:
                await self._repository.open()
            with request:
                response = await self._respond(request)
                if isinstance(response, EventStream):
                    return await response.send(send, headers)
            # A slow reader keeps a large reply in memory.
            if len(response.body) > PIECE_BYTES:
                facilities.replies.take(len(response.body))
                held = len(response.body)
        except Exception as error:
            if isinstance(response, EventStream) and response.has_started:
                return None  # The client has gone.
            response = refusal_response(as_refusal(error), _ERROR_BODIES.get(request.path))
        finally:
            logs.REQUEST.reset(token)
        response.headers += headers
        try:
            await response.send(send)
        except OSError:  # Some servers say so if the client has gone.
            pass
        finally:
            facilities.replies.give_back(held)

    async def _respond(self, request: Request) -> Response | EventStream:
        path, settings, repository = request.path, self._settings, self._repository
        if request.method == "OPTIONS":
            if not request.headers.get(b"origin", b"").startswith((b"http://", b"https://")):
                raise Refusal("an OPTIONS request needs an http or https Origin")
            return Response(b"{}")
        self._origins.require_own(request.headers)
        if settings.token is not None and path not in _OPEN_PATHS:
            require_token(settings.token, request.headers.get(b"authorization", b""))
        if path in ("/metrics", settings.tf_metrics_path):
            text = repository.facilities.metrics.exposition(tf_names=path == settings.tf_metrics_path)
            return Response(text, content_type=metrics.CONTENT_TYPE.encode())
        if path in _TEXT_ROUTES:
            return await _TEXT_ROUTES[path](repository, request)
        if path.startswith(("/v1/", "/V1/")):
            return await tf_serving.respond(repository, request)
        if path.startswith("/v2"):
            return await open_inference.respond(repository, request)
        if request.method in ("GET", "HEAD") and (response := status_page.respond(repository, path)):
            return response
        raise Refusal(
            f"nothing is at {path!r:.80}. Try /, /v1/models/NAME or /v2/models/NAME", Code.NOT_FOUND
        )

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await self.__aenter__()
        except af.Error as error:
            return await send({"type": "lifespan.startup.failed", "message": str(error)})
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self.__aexit__()
        await send({"type": "lifespan.shutdown.complete"})
