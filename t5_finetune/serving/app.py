"""The routes, and the limits that they keep."""

import asyncio
import ipaddress
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from t5_finetune.serving.completion import Completion, Json, ServedModel
from t5_finetune.serving.metrics import Metrics
from t5_finetune.serving.protocol import CompletionRequest, Refusal
from t5_finetune.serving.worker import Watcher, Worker

BODY_SECONDS = 30  # that a client may take to send its request
_CLIENT_LEFT = 499  # as nginx counts it


def _is_local(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _check_caller(request: Request, key: str | None) -> None:
    if key is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), key.encode()):
            raise Refusal(401, "Give the server's key, in the header Authorization: Bearer KEY.")
        return
    # A web page can make its visitor's browser call this machine. Such a call names the page's site.
    urls = ["//" + request.headers.get("host", "localhost"), *request.headers.getlist("origin")]
    if not all(map(_is_local, urls)):
        raise Refusal(403, "A server without a key answers only calls to localhost from this machine.")


def _refused(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
        error = Refusal(error.status_code, f"{error.detail}. Completions are at POST /v1/completions.")
    assert isinstance(error, Refusal)
    headers |= {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status, {})
    return JSONResponse(error.as_dict(), error.status, headers)


async def _unless_client_leaves(work: Awaitable[None], receive: Receive) -> None:
    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(wait_for_disconnect())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        working.result()
    finally:
        working.cancel()
        leaving.cancel()


class _Progress:
    """Carries the worker's news of one completion to the event loop."""

    def __init__(self, completion: Completion, every_step: bool) -> None:
        self._completion, self._changed, self.failed = completion, asyncio.Event(), False
        on_the_loop = asyncio.get_running_loop().call_soon_threadsafe
        self.watcher = Watcher(partial(on_the_loop, self._changed.set), partial(on_the_loop, self._fail), every_step)

    def _fail(self) -> None:
        self.failed = True
        self._changed.set()

    async def choices(self) -> AsyncIterator[Json]:
        completion = self._completion
        while not completion.finished:
            await self._changed.wait()
            self._changed.clear()
            if self.failed:
                raise Refusal(500, "Generation failed. The server's log has the cause.")
            if self.watcher.every_step or all(request.ended for request in completion.requests):
                for choice in await run_in_threadpool(completion.new_choices):
                    yield choice


class Completions:
    """POST /v1/completions. It sends the response itself, so that a request counts as held until its last byte."""

    def __init__(
        self, model: ServedModel, worker: Worker, metrics: Metrics, key: str | None, max_bytes: int, max_queue: int
    ) -> None:
        self._model, self._worker, self._metrics, self._key = model, worker, metrics, key
        self._max_bytes, self._max_queue, self._held = max_bytes, max_queue, 0
        metrics.held.set_function(lambda: self._held)

    async def _body(self, request: Request) -> bytes:
        too_large = Refusal(413, f"The request is over this server's limit of {self._max_bytes:,} bytes.")
        if int(request.headers.get("content-length", 0)) > self._max_bytes:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self._max_bytes:
                        raise too_large
        except TimeoutError:
            raise Refusal(408, f"The request did not arrive within {BODY_SECONDS} seconds.") from None
        return bytes(body)

    @contextmanager
    def _holding(self, texts: int) -> Iterator[None]:
        if texts > self._max_queue:
            message = f"The request asks for {texts:,} texts, over this server's limit of {self._max_queue:,}."
            raise Refusal(400, message, "prompt")
        if self._held + texts > self._max_queue:
            raise Refusal(429, f"The server's queue of {self._max_queue:,} texts is full. Try again shortly.")
        self._held += texts
        try:
            yield
        finally:
            self._held -= texts

    @staticmethod
    async def _events(completion: Completion, progress: _Progress, with_usage: bool) -> AsyncIterator[str]:
        def event(data: Json) -> str:
            return f"data: {json.dumps(data)}\n\n"

        try:
            async for choice in progress.choices():
                yield event(completion.answer([choice], with_usage=False))
        except Refusal as failure:  # the status has been sent already
            yield event(failure.as_dict())
            return
        if with_usage:
            yield event(completion.answer([], with_usage=True))
        yield "data: [DONE]\n\n"

    async def _answer(self, request: Request, send: Send) -> int:
        _check_caller(request, self._key)
        asked = CompletionRequest.parse(await self._body(request))
        decoding = asked.decoding(self._model.decoding, self._model.most_tokens)

        async def respond() -> None:
            if asked.stream:
                with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
                events, headers = self._events(completion, progress, with_usage), {"Cache-Control": "no-cache"}
                await StreamingResponse(events, headers=headers, media_type="text/event-stream").stream_response(send)
            else:
                choices = [choice async for choice in progress.choices()]
                await JSONResponse(completion.answer(choices, with_usage=True))(request.scope, request.receive, send)

        with self._holding(len(asked.prompts) * (decoding.outputs if decoding.sample else 1)):
            completion = await run_in_threadpool(Completion, self._model, asked, decoding)
            progress = _Progress(completion, every_step=bool(asked.stream))
            self._worker.submit(completion.requests, decoding.beams, progress.watcher)
            try:
                await _unless_client_leaves(respond(), request.receive)
            finally:
                for search in completion.requests:
                    search.cancelled = True
        self._metrics.prompt_tokens.inc(completion.prompt_tokens)
        self._metrics.completion_tokens.inc(completion.completion_tokens)
        self._metrics.cut_prompts.inc(completion.cut_prompts)
        return 500 if progress.failed else 200

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, start = Request(scope, receive), time.perf_counter()
        try:
            status = await self._answer(request, send)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Refusal as refusal:
            status = refusal.status
            await _refused(request, refusal)(scope, receive, send)
        self._metrics.requests.labels(str(status)).inc()
        if status == 200:
            self._metrics.seconds.observe(time.perf_counter() - start)


def make_app(model: ServedModel, worker: Worker, key: str | None, max_bytes: int, max_queue: int) -> Starlette:
    metrics = Metrics()
    metrics.running.set_function(lambda: worker.running)
    metrics.compiled.set_function(lambda: worker.runtime.compiled_shapes)
    described = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "t5-finetune"}

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"}) if worker.is_alive else JSONResponse({"status": "failed"}, 503)

    async def models(request: Request) -> Response:
        _check_caller(request, key)
        return JSONResponse(described if request.path_params else {"object": "list", "data": [described]})

    async def show_metrics(request: Request) -> Response:
        _check_caller(request, key)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/v1/completions", Completions(model, worker, metrics, key, max_bytes, max_queue), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/health", health),
        Route("/metrics", show_metrics),
    ]
    return Starlette(routes=routes, exception_handlers={Refusal: _refused, HTTPException: _refused})
