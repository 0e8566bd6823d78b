"""gRPC services from plain async functions, with the token check and the errors in one place."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import grpc  # type: ignore[import-untyped]

from asyncflow.protos import Message, declare
from asyncflow.serving import logs
from asyncflow.serving.children import COPY_DISCOUNT, LIGHT
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.refusals import Code, Refusal, as_refusal, require_token
from asyncflow.serving.transport.messages import parsed

# A longer message isn't parsed on the event loop.
MAX_PARSED_BYTES = LIGHT * COPY_DISCOUNT

_STATUS_CODES = {code: getattr(grpc.StatusCode, code.name) for code in Code}


@dataclass(frozen=True, slots=True)
class Call:
    data: bytes
    # The seconds that the client allows.
    timeout: float | None
    metadata: Mapping[str, Any]
    _context: Any

    async def send(self, reply: Message) -> None:
        """In a stream: a reply before the last. It waits while the client is behind."""
        await self._context.write(reply.SerializeToString())

    @property
    def is_long(self) -> bool:
        return len(self.data) > MAX_PARSED_BYTES


@dataclass(frozen=True)
class Method:
    name: str
    request_type: Any
    # Gives the reply, as a message or as its bytes. In a stream, it may give none.
    answer: Callable[[Repository, Message, Call], Awaitable[Message]]
    # What a long request is parsed as: a message with only the fields that choose the model.
    outline_type: Any = None
    needs_token: bool = True
    # A stream of requests, each with its replies.
    streams: bool = False

    def handler(self, repository: Repository) -> Any:
        async def unary(data: bytes, context: Any) -> bytes | None:
            call = Call(data, context.time_remaining(), dict(context.invocation_metadata() or ()), context)
            logs.REQUEST.set(request_id := logs.request_id(call.metadata.get("x-request-id", "")))
            trailer = (("x-request-id", request_id),)
            try:
                reply = await self._answer(repository, call)
                context.set_trailing_metadata(trailer)
                return reply if isinstance(reply, bytes | None) else reply.SerializeToString()
            except Exception as error:
                refusal = as_refusal(error)
            await context.abort(_STATUS_CODES[refusal.code], str(refusal), trailer)
            raise refusal

        async def stream(requests: AsyncIterator[bytes], context: Any) -> None:
            async for data in requests:
                if (reply := await unary(data, context)) is not None:
                    await context.write(reply)

        if self.streams:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(unary)

    async def _answer(self, repository: Repository, call: Call) -> Message:
        if self.needs_token and repository.settings.token is not None:
            require_token(repository.settings.token, call.metadata.get("authorization", "").encode())
        type = self.outline_type if call.is_long else self.request_type
        if type is None:
            raise Refusal(
                f"a request to {self.name} may have {MAX_PARSED_BYTES} bytes", Code.RESOURCE_EXHAUSTED
            )
        repository.facilities.requests.take(len(call.data))
        try:
            return await self.answer(repository, parsed(type, call.data), call)
        finally:
            repository.facilities.requests.give_back(len(call.data))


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


async def _check_health(repository: Repository, request: Message, _: Call) -> Message:
    return _health.HealthCheckResponse(status="SERVING" if repository.ready else "NOT_SERVING")


HEALTH = Service(
    "grpc.health.v1.Health", Method("Check", _health.HealthCheckRequest, _check_health, needs_token=False)
)
