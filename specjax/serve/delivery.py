"""Sends one call's reply, and gives up its rows as soon as the client leaves or stalls."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

import orjson
from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from specjax.decode.requests import Request, Update
from specjax.io.documents import Json
from specjax.serve.engine import Engine
from specjax.serve.errors import ApiError
from specjax.serve.replies import Reply
from specjax.serve.request_log import RequestLog

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(
    document: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(document), status, headers, "application/json")


def _events(*documents: Json) -> bytes:
    return b"".join(b"data: %b\n\n" % orjson.dumps(document) for document in documents)


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Inbox:
    """Each request's latest update. The engine never waits for a reader, and nothing piles up."""

    def __init__(self) -> None:
        self._loop, self._filled = asyncio.get_running_loop(), asyncio.Event()
        self._latest: dict[Request, Update] = {}

    def post(self, update: Update) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._put, update)

    def _put(self, update: Update) -> None:
        self._latest[update.request] = update
        self._filled.set()

    async def take(self) -> Update:
        while not self._latest:
            self._filled.clear()
            await self._filled.wait()
        return self._latest.pop(next(iter(self._latest)))


class Delivery(Response):
    """Making it submits the job, which raises if the server is full."""

    def __init__(
        self, reply: Reply, engine: Engine, log: RequestLog | None, stall_seconds: float
    ) -> None:
        super().__init__()
        self._reply, self._engine, self._log = reply, engine, log
        self._stall_seconds, self._inbox = stall_seconds, Inbox()
        engine.submit(reply.job.requests, self._inbox.post)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._stall_seconds):
                await send(message)

        if self._reply.job.body.stream:
            sending = asyncio.create_task(self._stream(send_in_time))
        else:
            sending = asyncio.create_task(self._send_whole(scope, receive, send_in_time))
        leaving = asyncio.create_task(_until_gone(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                with contextlib.suppress(TimeoutError):
                    sending.result()
        finally:
            sending.cancel()
            leaving.cancel()
            self._engine.abort(self._reply.job.requests)
        while not self._reply.finished:  # The log has what the client left, too.
            await self._advance()

    async def _advance(self) -> Json | None:
        chunk = self._reply.advance(await self._inbox.take())
        if self._reply.finished and self._log:
            self._log.append(self._reply.log_rows())
        return chunk

    async def _chunks(self) -> AsyncIterator[Json]:
        while not self._reply.finished:
            chunk = await self._advance()
            self._reply.raise_if_failed()
            if chunk:
                yield chunk

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._chunks():
                pass
            response = json_response(self._reply.whole())
        except ApiError as error:
            response = json_response(error.document(), error.status)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        opening = self._reply.opening_chunks()  # Held back, since clients time the first chunk.
        try:
            async for chunk in self._chunks():
                await write(_events(*opening, chunk))
                opening = []
            closing = self._reply.closing_chunks()
        except ApiError as error:
            closing = [error.document()]
        await write(_events(*closing) + b"data: [DONE]\n\n", more=False)
