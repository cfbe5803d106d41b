"""The coordinator's one port: Flower's Fleet API over TLS, for invited sites only."""

from __future__ import annotations

import asyncio
import base64
import collections
import contextlib
import functools
import logging
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from flwr.proto.fleet_pb2 import (
    ActivateNodeRequest,
    DeactivateNodeRequest,
    PullMessagesRequest,
    PushMessagesRequest,
    PushMessagesResponse,
)
from flwr.proto.message_pb2 import PullObjectRequest, PushObjectRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.supercore.error import http_error_translator
from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
from flwr.superlink.routers.fleet.node_auth import NodeAuthMiddleware
from flwr.superlink.routers.fleet.router import router
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from uvicorn.protocols.http.h11_impl import H11Protocol

from fedtrain.errors import UserError
from fedtrain.sites import keys
from fedtrain.sites.flower import payloads
from fedtrain.sites.flower.message_queue import MessageQueue
from fedtrain.sites.invitations import Address, FederationFolder

log = logging.getLogger(__name__)

# The Fleet API also registers nodes and hands out code. Those routes are left shut.
_ROUTES = {
    f"/v1/fleet/{name}"
    for name in (
        "activate-node", "deactivate-node", "send-node-heartbeat",
        "pull-messages", "push-messages", "pull-object", "push-object",
    )
}  # fmt: skip
_MOST_REQUEST_BYTES = 2**20  # Only the objects of an answer may be larger.
_LARGE_BYTES = 2**16
_STRANGER_SECONDS = 10  # A connection has this long for its handshake, and again for its headers.
_POLL_SECONDS = 5
_ALIVE_SECONDS = 5  # A site's heartbeat comes more often than this.
_MOST_WARNINGS = 100


def _refusal(status: HTTPStatus) -> Response:
    return JSONResponse({"detail": status.phrase}, status, {"connection": "close"})


class _Loop(asyncio.SelectorEventLoop):
    """uvicorn has no setting for how long a TLS handshake may take."""

    async def create_server(self, *arguments: object, **keywords: object) -> asyncio.Server:
        keywords["ssl_handshake_timeout"] = _STRANGER_SECONDS
        return await super().create_server(*arguments, **keywords)  # type: ignore[call-overload]


class _Connection(H11Protocol):
    """h11 bounds the size of the headers, which uvicorn's other parser does not."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        """Sets a deadline for the first request, for which uvicorn would wait for ever."""
        super().connection_made(transport)
        self.loop.call_later(_STRANGER_SECONDS, self._close_if_silent)

    def _close_if_silent(self) -> None:
        if self.cycle is None:
            self.transport.abort()


class _Translation(ProtobufTranslationMiddleware):
    async def dispatch(self, request: Request, proceed: RequestResponseEndpoint) -> Response:
        """Lets go of a request's body once it is answered.

        A request is in a cycle of references, so it would otherwise hold its piece of an update
        until the next full collection of garbage.
        """
        try:
            return await super().dispatch(request, proceed)
        finally:
            request._body, request.state.protobuf_request = b"", None


class _Admission:
    """What is done with a request before and after Flower has checked its key."""

    def __init__(self, folder: FederationFolder) -> None:
        self.queue = MessageQueue(self._wake)
        self._folder = folder
        self._loop: asyncio.AbstractEventLoop | None = None
        self._wakers: dict[str, asyncio.Event] = collections.defaultdict(asyncio.Event)
        self._warned: set[str] = set()

    def _wake(self, site: str) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(lambda: self._wakers[site].set())

    async def before_reading(self, request: Request, proceed: RequestResponseEndpoint) -> Response:
        """Turns a request away by its headers, so that a stranger's body is never held."""
        self._loop, path = asyncio.get_running_loop(), request.scope["path"]
        if request.method != "POST" or path not in _ROUTES:
            return _refusal(HTTPStatus.NOT_FOUND)
        register, key = self._folder.register(), ""
        with contextlib.suppress(ValueError):
            key = base64.b64decode(request.headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, "")).decode()
        if key in register.revoked:
            self._warn_once(f"Refused {register.revoked[key]}, whose invitation is revoked.")
            return _refusal(HTTPStatus.GONE)
        if key not in register.invited:
            host = request.client.host if request.client else "an unknown address"
            self._warn_once(f"Refused a connection from {host}, whose key is not invited.")
            return _refusal(HTTPStatus.FORBIDDEN)
        if "content-length" not in request.headers or "transfer-encoding" in request.headers:
            return _refusal(HTTPStatus.LENGTH_REQUIRED)
        site, size = register.invited[key], int(request.headers["content-length"])
        is_object = path.endswith("push-object")
        if not (self.queue.admit(site, size) if is_object else size <= _MOST_REQUEST_BYTES):
            return _refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        request.state.site = site
        return await proceed(request)

    async def once_authenticated(
        self, request: Request, proceed: RequestResponseEndpoint
    ) -> Response:
        site, body, queue = request.state.site, request.state.protobuf_request, self.queue
        if isinstance(body, ActivateNodeRequest):
            if time.monotonic() - queue.last_heard(site) < _ALIVE_SECONDS:
                return _refusal(HTTPStatus.CONFLICT)
            queue.make_node(site, body.public_key)
        # Each message has a few small objects, so only a large one shows that a link is busy.
        queue.hear(site, isinstance(body, PushObjectRequest) and body.ByteSize() > _LARGE_BYTES)
        if isinstance(body, PullMessagesRequest):
            await self._wait_for_message(site)
        elif isinstance(body, PushMessagesRequest) and not self._may_push(site, body):
            return _refusal(HTTPStatus.NOT_FOUND)
        elif isinstance(body, PushMessagesRequest) and payloads.is_inline(body.messages_list[0]):
            queue.end_answer(body.messages_list[0])
            request.state.protobuf_response = PushMessagesResponse()  # It asks for no objects.
            return Response()
        response = await proceed(request)
        if isinstance(body, ActivateNodeRequest) and response.status_code == HTTPStatus.OK:
            queue.connect(site, body.public_key)
        elif isinstance(body, DeactivateNodeRequest):
            queue.hear_goodbye(site)
        elif isinstance(body, PullObjectRequest):
            queue.hear(site, int(response.headers.get("content-length", 0)) > _LARGE_BYTES)
        queue.check_for_answers(site)
        return response

    async def _wait_for_message(self, site: str) -> None:
        """Flower's sites ask every few seconds. Holding the request open saves that delay."""
        self._wakers[site].clear()
        if not self.queue.has_message(site):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wakers[site].wait(), _POLL_SECONDS)

    def _may_push(self, site: str, body: PushMessagesRequest) -> bool:
        """Whether a site sends only its own answers. Flower would take anything from it."""
        if len(body.messages_list) != 1 or len(body.message_object_trees) != 1:
            return False
        metadata, tree = body.messages_list[0].metadata, body.message_object_trees[0]
        return metadata.src_node_id == body.node.node_id and self.queue.begin_answer(
            site, metadata.reply_to_message_id, tree
        )

    def release(self) -> None:
        """Ends the requests that are held open."""
        for site in list(self._wakers):
            self._wake(site)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            log.warning(message)


def _application(admission: _Admission) -> FastAPI:
    middleware = [
        Middleware(BaseHTTPMiddleware, dispatch=http_error_translator),
        Middleware(BaseHTTPMiddleware, dispatch=admission.before_reading),
        Middleware(_Translation),
        Middleware(NodeAuthMiddleware),
        Middleware(BaseHTTPMiddleware, dispatch=admission.once_authenticated),
    ]
    application = FastAPI(openapi_url=None, middleware=middleware)
    application.state.linkstate_factory = admission.queue
    application.state.enable_supernode_auth = True
    application.include_router(router)
    return application


def _listener(address: Address) -> socket.socket:
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        # A name may have several addresses. Sites try them all, and IPv4 is the surest.
        family, _, _, _, place = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(place, family=family)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {address}: {error.strerror}. If that address is a router's, set "
            "--listen to this machine's own."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def serving(folder: FederationFolder, address: Address) -> Iterator[MessageQueue]:
    admission = _Admission(folder)
    settings = uvicorn.Config(
        _application(admission),
        ssl_certfile=folder.certificate,
        ssl_keyfile=folder.key,
        log_config=None,
        log_level=logging.CRITICAL,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        lifespan="off",
        http=_Connection,
        ws="none",
        timeout_keep_alive=60,
        timeout_graceful_shutdown=1,
    )
    try:
        settings.load()
    except OSError as error:
        raise UserError(
            f"Cannot read {folder.key} and {folder.certificate}: {error.strerror}. Restore them."
        ) from None
    if problem := keys.validity_problem(folder.certificate.read_text()):
        raise UserError(
            f"{folder.certificate} {problem}. Run `fedtrain invite --renew`, and send each site "
            "its invitation again."
        )
    assert settings.ssl is not None
    settings.ssl.minimum_version = ssl.TLSVersion.TLSv1_3
    with _listener(address) as listener:
        server = uvicorn.Server(settings)
        run = functools.partial(asyncio.run, server.serve([listener]), loop_factory=_Loop)
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield admission.queue
        finally:
            admission.release()
            server.should_exit = True
            thread.join(_POLL_SECONDS)
