"""The routes."""

import asyncio
import secrets
import time
from collections.abc import Callable

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specjax.io.documents import Json
from specjax.serve.delivery import Delivery, json_response
from specjax.serve.errors import ApiError
from specjax.serve.jobs import Job
from specjax.serve.protocol import parse_json
from specjax.serve.replies import ChatReply, CompletionReply, Reply
from specjax.serve.service import Service
from specjax.serve.settings import Limits

_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}


async def _read_body(request: Request, limits: Limits) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(limits.stall_seconds):
            async for piece in request.stream():
                body += piece
                if len(body) > limits.max_body_bytes:
                    message = f"The body is larger than the limit, {limits.max_body_bytes} bytes."
                    raise ApiError(message, status=413)
    except (TimeoutError, ClientDisconnect):
        message = f"The body did not come within {limits.stall_seconds:g} seconds."
        raise ApiError(message, status=408) from None
    return bytes(body)


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path:.200}: {error.detail}."
        if error.status_code == 404 and not request.url.path.startswith("/v1/"):
            message += " The base URL ends in /v1."
        error = ApiError(message, status=error.status_code)
    if not isinstance(error, ApiError):  # uvicorn logs its traceback.
        error = ApiError("The server failed at this request.", status=500)
    return json_response(error.document(), error.status, _HEADERS.get(error.status))


def make_app(service: Service, api_key: str) -> FastAPI:
    """With an `api_key`, the routes under /v1 need it."""
    reader, limits, created = service.reader, service.options.limits, int(time.time())

    async def authorize(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.strip().encode("latin-1"), api_key.encode())
        if api_key and not (is_right and scheme.lower() == "bearer"):
            raise ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")

    async def answer(request: Request, read: Callable[[Json], Job], kind: type[Reply]) -> Response:
        service.engine.require_room()
        body = await _read_body(request, limits)
        job = await asyncio.to_thread(lambda: read(parse_json(body)))  # A long one takes a while.
        return Delivery(kind(job, reader), service.engine, service.log, limits.stall_seconds)

    app = FastAPI(openapi_url=None, telemetry={"auto_configure": False})  # It sends nothing out.
    v1 = APIRouter(dependencies=[Depends(authorize)])
    model = {"id": reader.names[0], "object": "model", "created": created, "owned_by": "specjax"}
    model |= {"root": reader.target.identity.name, "max_model_len": reader.context}

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if service.engine.is_alive else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.page(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @v1.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @v1.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        reader.check_model(name)
        return json_response(model)

    @v1.post(ChatReply.route)
    async def chat(request: Request) -> Response:
        return await answer(request, reader.chat, ChatReply)

    @v1.post(CompletionReply.route)
    async def complete(request: Request) -> Response:
        return await answer(request, reader.completion, CompletionReply)

    app.include_router(v1)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _refusal)
    return app
