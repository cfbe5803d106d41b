"""A site's connection to its coordinator. It only dials out, and never fetches code."""

from __future__ import annotations

import contextlib
import logging
import math
import re
import ssl
import threading
import time
import urllib.parse
from http import HTTPStatus

import httpx
import requests.utils
from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import (
    ActivateNodeRequest,
    DeactivateNodeRequest,
    PullMessagesRequest,
    PushMessagesRequest,
)
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedtrain.errors import RunError, UserError, first_line
from fedtrain.sites import keys
from fedtrain.sites.flower import payloads
from fedtrain.sites.invitations import Invitation
from fedtrain.sites.messages import Payload

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 2
_PROMISED_SECONDS = 10  # Flower takes no promise of a more frequent heartbeat.
_REQUEST_SECONDS = 60  # In this time a piece of a message passes at 150 kbit/s.
_RETRY_SECONDS = 0.5
_REMINDER_SECONDS = 60
_TAKEOVER_SECONDS = 15  # By then the heartbeat of a process that was killed has lapsed.
_PROXY_REFUSES = r"^4\d\d |not allowed|authentication|password"


class _Client(FleetHttpClient):
    """Flower's HTTP client, but one that follows no redirect and takes its proxy from us."""

    def __init__(self, invitation: Invitation, proxy: str | None) -> None:
        key = keys.load(invitation.private_key)
        self._base_url, self._retry_invoker = f"https://{invitation.address}", None
        self._interceptors = (NodeAuthHttpInterceptor(key, key.public_key()),)
        self._client = httpx.Client(
            verify=invitation.tls_context(), timeout=_REQUEST_SECONDS, proxy=proxy, trust_env=False
        )


def _proxy_for(address: str) -> str | None:
    """Returns the proxy that HTTPS_PROXY, ALL_PROXY and NO_PROXY choose for this address."""
    url = f"https://{address}"
    proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


class Link:
    """Receives questions and sends replies. After a fault it reconnects, and is asked again."""

    def __init__(self, invitation: Invitation, wait_timeout: float) -> None:
        self._invitation, self._wait_timeout = invitation, wait_timeout
        proxy, self._place = _proxy_for(invitation.address), invitation.address
        try:
            if proxy:  # Its password is not shown.
                name = urllib.parse.urlsplit(proxy).netloc.rpartition("@")[2]
                self._place += f" through the proxy {name}"
            self.client = _Client(invitation, proxy)
        except (ValueError, httpx.InvalidURL):
            raise UserError(
                "The proxy of HTTPS_PROXY or ALL_PROXY must be an address that begins with "
                "http://, https:// or socks5://; correct it, or name the coordinator in NO_PROXY."
            ) from None
        self.node: Node | None = None
        self.question: Message | None = None
        self._is_connected = False
        self._closed = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def receive(self) -> Payload:
        """Waits for the next question."""
        while True:
            if not self._is_connected:
                self.connect()
            try:
                if payload := self._pull():
                    return payload
            except httpx.HTTPError:
                self._is_connected = False
                time.sleep(_RETRY_SECONDS)

    def reply(self, payload: Payload) -> None:
        """Answers the last question, unless the coordinator has withdrawn it or is out of reach."""
        assert self.question is not None
        content = payloads.content_of(payload, payloads.pieces_of(payload.values))
        message, tree, contents = payloads.wrap(
            Message(content, reply_to=self.question), payload.size
        )
        announcement = PushMessagesRequest(
            node=self.node, messages_list=[message_to_proto(message)], message_object_trees=[tree]
        )
        try:
            wanted = self.client.PushMessages(announcement)
            for name in (name for name in contents if name in wanted.objects_to_push):
                request = PushObjectRequest(
                    node=self.node,
                    run_id=message.metadata.run_id,
                    session_id=wanted.session_id,
                    object_id=name,
                    object_content=contents[name],
                )
                if not self.client.PushObject(request).stored:
                    self._is_connected = False
                    return
        except httpx.HTTPError as error:
            if _status(error) not in (HTTPStatus.NOT_FOUND, HTTPStatus.REQUEST_ENTITY_TOO_LARGE):
                self._is_connected = False

    def close(self) -> None:
        self._closed.set()
        if self._is_connected:
            self._say_goodbye()
        self.client.close()

    def connect(self) -> None:
        address, started = self._place, time.monotonic()
        public_key = keys.public_key(self._invitation.private_key).encode()
        request = ActivateNodeRequest(public_key=public_key, heartbeat_interval=_PROMISED_SECONDS)
        told, first_conflict = -math.inf, math.inf
        self._say_goodbye()
        while True:
            try:
                self.node = Node(node_id=self.client.ActivateNode(request).node_id)
                break
            except httpx.HTTPError as error:
                now, is_conflict = time.monotonic(), _status(error) == HTTPStatus.CONFLICT
                first_conflict = min(first_conflict, now) if is_conflict else math.inf
                if not is_conflict or now - first_conflict > _TAKEOVER_SECONDS:
                    self._raise_if_refused(error)
                if now - started > self._wait_timeout:
                    raise RunError(
                        f"The coordinator at {address} has not answered for "
                        f"{self._wait_timeout:g} s ({first_line(error)}). Repeat the command once "
                        "it runs, or raise --wait_timeout."
                    ) from None
                if now - told > _REMINDER_SECONDS:
                    told = now
                    log.info("Waiting for the coordinator at %s.", address)
                time.sleep(_RETRY_SECONDS)
        self._is_connected = True
        log.info("Connected to the coordinator at %s as %s.", address, self._invitation.site)

    def _raise_if_refused(self, error: httpx.HTTPError) -> None:
        """Raises a UserError for a failure that waiting would not mend."""
        site, address = self._invitation.site, self._place
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise UserError(
                f"The server at {address} is not the coordinator of this invitation: its "
                f"certificate does not match ({cause.verify_message}). Nothing was sent; ask the "
                "coordinator whether the invitation is current."
            ) from None
        # A proxy answers with a status from 500 on for as long as the coordinator is not there.
        if isinstance(error, httpx.ProxyError) and re.search(_PROXY_REFUSES, str(error)):
            raise UserError(
                f"Cannot reach the coordinator at {address}: the proxy refuses "
                f"({first_line(error)}). Have it allow that address, or name the coordinator in "
                "NO_PROXY."
            ) from None
        reasons: dict[int | None, str] = {
            HTTPStatus.FORBIDDEN: "this key is not invited; ask for a new invitation",
            HTTPStatus.GONE: "its invitation is revoked; ask for a new one",
            HTTPStatus.CONFLICT: "another process has joined with this invitation; end that one",
            HTTPStatus.UNAUTHORIZED: (
                "this machine's clock is more than 5 s ahead of the coordinator's, or 5 minutes "
                "behind; set both by NTP"
            ),
        }
        if reason := reasons.get(_status(error)):
            raise UserError(f"The coordinator at {address} refuses {site}: {reason}.") from None

    def _pull(self) -> Payload | None:
        response = self.client.PullMessages(PullMessagesRequest(node=self.node))
        if not response.messages_list:
            return None
        [message], [tree] = response.messages_list, response.message_object_trees
        self.question, contents = message_from_proto(message), {}
        for name in () if payloads.is_inline(message) else payloads.ids_in(tree):
            request = PullObjectRequest(
                node=self.node, run_id=message.metadata.run_id, object_id=name
            )
            contents[name] = self.client.PullObject(request).object_content
            if not contents[name]:  # The question has been withdrawn.
                return None
        try:
            if not contents:
                return payloads.inside(message, math.inf)
            return payloads.unwrap(tree.object_id, contents, math.inf)
        except ValueError:
            raise RunError("The coordinator sent a message that is not fedtrain's.") from None

    def _say_goodbye(self) -> None:
        """Deactivates the site's node, so that the coordinator takes a new connection at once."""
        node, self.node = self.node, None
        if node:
            with contextlib.suppress(httpx.HTTPError):
                self.client.DeactivateNode(DeactivateNodeRequest(node_id=node.node_id))

    def _beat(self) -> None:
        """Sends heartbeats. One that fails is ignored, since the site's next request fails too."""
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            if node := self.node:
                request = SendNodeHeartbeatRequest(node=node, heartbeat_interval=_PROMISED_SECONDS)
                with contextlib.suppress(httpx.HTTPError, RuntimeError):
                    self.client.SendNodeHeartbeat(request)


def _status(error: httpx.HTTPError) -> int | None:
    return error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
