"""The routes, and what stands before them all."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardwright.speech.options import WhisperTask
from shardwright.speech.server.access import Access
from shardwright.speech.server.answers import NOTICE_HEADERS, error_response
from shardwright.speech.server.limits import Limits, Places, Refusal
from shardwright.speech.server.live import LiveStreams
from shardwright.speech.server.transcriptions import Transcriptions
from shardwright.speech.server.worker import Worker

_TASKS: dict[str, WhisperTask] = {"/v1/audio/transcriptions": "transcribe", "/v1/audio/translations": "translate"}
_LIVE = "/v1/audio/live"
_REALTIME = "/v1/realtime"


def make_app(worker: Worker, live: LiveStreams, model: str, access: Access, limits: Limits) -> FastAPI:
    """The app for the one model that `worker` runs, whose name is `model`."""
    app = FastAPI(openapi_url=None)
    places = Places("requests", limits.max_requests)
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "shardwright"}

    @app.get("/health")
    async def health() -> Response:
        works = await worker.works()
        body = {"status": "ok" if works else "failing", "requests": places.taken, "streams": live.places.taken}
        return JSONResponse(body, 200 if works else 503)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> dict[str, Any]:
        return card

    app.routes.extend(
        Route(path, Transcriptions(task, worker, limits, places), methods=["POST"]) for path, task in _TASKS.items()
    )
    app.add_api_websocket_route(_LIVE, live.serve)
    app.add_api_websocket_route(_REALTIME, live.serve_realtime)
    app.router.default = _refuse_route
    app.add_exception_handler(HTTPException, _answer_error)
    app.add_middleware(_Gate, access=access)
    if access.origins:  # Outside the gate: a preflight has no key, and a page is to read its refusals too.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[*NOTICE_HEADERS, "Retry-After"],
        )
    return app


async def _refuse_route(scope: Scope, receive: Receive, send: Send) -> None:
    kind = "WebSocket" if scope["type"] == "websocket" else "HTTP"
    message = (
        f"This server has no {kind} route {scope['path'][:200]}. It has POST {' and '.join(_TASKS)}, "
        f"GET /v1/models and /health, and the WebSockets {_REALTIME} and {_LIVE}."
    )
    raise Refusal(404, message, code="unknown_url")


async def _answer_error(_: object, error: Exception) -> Response:
    return error_response(error)


@dataclass
class _Gate:
    """Checks access before any of a body is read, and gives every error OpenAI's shape."""

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answered = False

        async def noting(message: Message) -> None:
            nonlocal answered
            answered = True
            await send(message)

        try:
            if scope["path"] != "/health":
                self.access.check_request(Headers(scope=scope), scope.get("subprotocols", ()))
            await self.app(scope, receive, noting)
        except Exception as error:
            response = error_response(error)
            if not answered:
                await response(scope, receive, send)
