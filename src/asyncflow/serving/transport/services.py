"""gRPC services from plain async functions, with the token check and the errors in one place."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc  # type: ignore[import-untyped]
from google.protobuf.message import DecodeError

from asyncflow.protos import Message, declare
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.refusals import Code, Refusal, as_refusal, require_token

_STATUS_CODES = {code: getattr(grpc.StatusCode, code.name) for code in Code}


@dataclass(frozen=True)
class Method:
    name: str
    request_type: Any
    # (repository, request, the seconds that the client allows) -> the reply.
    answer: Callable[[Repository, Message, float | None], Awaitable[Message]]
    needs_token: bool = True
    # A stream of requests, each with its reply.
    streams: bool = False

    def handler(self, repository: Repository) -> Any:
        async def unary(data: bytes, context: Any) -> bytes:
            try:
                if self.needs_token and repository.settings.token is not None:
                    headers = dict(context.invocation_metadata() or ())
                    require_token(repository.settings.token, headers.get("authorization", "").encode())
                repository.budget.take(len(data))
                try:
                    reply = await self.answer(repository, self._parsed(data), context.time_remaining())
                finally:
                    repository.budget.give_back(len(data))
                serialized: bytes = reply.SerializeToString()
                return serialized
            except Exception as error:
                refusal = as_refusal(error)
            await context.abort(_STATUS_CODES[refusal.code], str(refusal))
            raise refusal

        async def stream(requests: AsyncIterator[bytes], context: Any) -> None:
            async for data in requests:
                await context.write(await unary(data, context))

        if self.streams:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(unary)

    def _parsed(self, data: bytes) -> Message:
        try:
            return self.request_type.FromString(data)
        except DecodeError:
            raise Refusal(f"the request is not a {self.request_type.DESCRIPTOR.full_name}") from None


class Service:
    def __init__(self, name: str, *methods: Method) -> None:
        self._name, self._methods = name, methods

    def handler(self, repository: Repository) -> Any:
        handlers = {method.name: method.handler(repository) for method in self._methods}
        return grpc.method_handlers_generic_handler(self._name, handlers)


_health = declare(
    "grpc.health.v1",
    """
    message HealthCheckRequest { string service = 1; }
    message HealthCheckResponse {
      enum ServingStatus { UNKNOWN = 0; SERVING = 1; NOT_SERVING = 2; }
      ServingStatus status = 1;
    }
    """,
)


async def _check_health(repository: Repository, request: Message, _: float | None) -> Message:
    return _health.HealthCheckResponse(status="SERVING" if repository.ready else "NOT_SERVING")


HEALTH = Service(
    "grpc.health.v1.Health", Method("Check", _health.HealthCheckRequest, _check_health, needs_token=False)
)
