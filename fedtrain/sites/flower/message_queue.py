"""The coordinator's questions and the sites' answers, as they wait in Flower's state."""

from __future__ import annotations

import collections
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Mapping
from queue import Empty, SimpleQueue
from typing import NamedTuple

from flwr.app import Message, Metadata
from flwr.common.constant import NOOP_FLWR_AID, SUPERLINK_NODE_ID, Status
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.run import RunStatus
from flwr.superlink.federation import NoOpFederationManager

from fedtrain.sites.flower import payloads
from fedtrain.sites.flower.object_store import ObjectStore
from fedtrain.sites.messages import Payload

# A question is withdrawn when its time is up, so Flower need not expire it.
_LIFETIME_SECONDS = 1e9
_ENVELOPE_BYTES = 2**20


class Connected(NamedTuple):
    """A site has begun a new connection. The questions of its earlier one are gone."""

    site: str


class Answered(NamedTuple):
    """A site has answered the question with this ticket.

    Attributes:
      payload: None if the answer was dropped, in which case `fault` says why.
    """

    site: str
    ticket: str
    payload: Payload | None
    fault: str = ""


@dataclasses.dataclass
class _Question:
    site: str
    most_bytes: int
    received_bytes: int = 0
    answer: ObjectTree | None = None
    is_closed: bool = False
    inline_answer: ProtoMessage | None = None


class _State(InMemoryLinkState):
    def get_run_status(self, run_ids: set[int]) -> dict[int, RunStatus]:
        """Says that the run is alive. Flower would end it, since no app sends a heartbeat."""
        return {run: RunStatus(Status.RUNNING, "", "") for run in run_ids if run in self.run_ids}


class MessageQueue:
    """The coordinator's thread sends and takes. The server's thread tells what the sites do."""

    def __init__(self, wake: Callable[[str], None]) -> None:
        """`wake` is called with the name of a site that has a new question."""
        self._wake = wake
        self._objects = ObjectStore()
        self._state = _State(NoOpFederationManager(), self._objects)
        self._run = self._state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        self._lock = threading.RLock()
        self._nodes: dict[str, int] = {}
        self._heard: dict[str, float] = collections.defaultdict(lambda: -math.inf)
        self._transferred: dict[str, float] = collections.defaultdict(lambda: -math.inf)
        self._questions: dict[str, _Question] = {}
        self._events: SimpleQueue[Connected | Answered] = SimpleQueue()

    def state(self) -> InMemoryLinkState:
        """Returns the link's state, under the name by which Flower's routes ask for it."""
        return self._state

    def last_heard(self, site: str) -> float:
        """Returns when the site last made a request, by `time.monotonic`."""
        return self._heard[site]

    def last_transfer(self, site: str) -> float:
        """Returns when the site last fetched or sent a piece of a message."""
        return self._transferred[site]

    def send(self, by_site: Mapping[str, Payload], most_bytes: int) -> dict[str, str]:
        """Returns a ticket for each site that is connected. A larger answer will be dropped."""
        tickets, values = {}, {id(payload.values): payload.values for payload in by_site.values()}
        pieces = {key: payloads.pieces_of(shared) for key, shared in values.items()}
        with_envelopes = most_bytes + most_bytes // 2**8 + _ENVELOPE_BYTES
        for site, payload in by_site.items():
            if node := self._nodes.get(site):
                metadata = Metadata(
                    self._run, "", SUPERLINK_NODE_ID, node, "", "", time.time(),
                    _LIFETIME_SECONDS, "query",
                )  # fmt: skip
                content = payloads.content_of(payload, pieces[id(payload.values)])
                wrapped = payloads.wrap(Message(content=content, metadata=metadata), payload.size)
                tickets[site] = self._store(wrapped, _Question(site, with_envelopes))
                self._wake(site)
        return tickets

    def _store(self, wrapped: payloads.Wrapped, question: _Question) -> str:
        store, ticket = self._objects, wrapped.tree.object_id
        with self._lock:
            for name in store.preregister(self._run, wrapped.tree):
                store.put(name, wrapped.contents[name])
            self._questions[ticket] = question
            self._state.store_message_ins(wrapped.message)
        return ticket

    def withdraw(self, ticket: str) -> None:
        with self._lock:
            if question := self._questions.pop(ticket, None):
                self._state.delete_messages({ticket})
                self._objects.delete(ticket)
                if question.answer:
                    self._objects.delete(question.answer.object_id)

    @property
    def has_events(self) -> bool:
        return not self._events.empty()

    def next_event(self, timeout: float) -> Connected | Answered | None:
        try:
            event = self._events.get(timeout=timeout)
        except Empty:
            return None
        return event if isinstance(event, Connected) else self._opened(event)

    def _opened(self, event: Answered) -> Answered | None:
        with self._lock:
            question = self._questions.get(event.ticket)
            if question is None or question.answer is None:
                return None
            store, names = self._objects, payloads.ids_in(question.answer)
            contents = {name: store.get(name) or b"" for name in names}
            self.withdraw(event.ticket)
        if event.fault:
            return event
        try:
            if question.inline_answer:
                return event._replace(
                    payload=payloads.inside(question.inline_answer, question.most_bytes)
                )
            root = question.answer.object_id
            return event._replace(payload=payloads.unwrap(root, contents, question.most_bytes))
        except ValueError:
            return event._replace(fault="cannot be read")

    def hear(self, site: str, is_transfer: bool = False) -> None:
        self._heard[site] = time.monotonic()
        if is_transfer:
            self._transferred[site] = self._heard[site]

    def hear_goodbye(self, site: str) -> None:
        self._heard[site] = -math.inf

    def make_node(self, site: str, public_key: bytes) -> None:
        """Gives a new connection a new node, so that a site need not wait for its old to lapse."""
        with self._lock, self._state.lock:
            for ticket, question in list(self._questions.items()):
                if question.site == site and not question.is_closed:
                    self.withdraw(ticket)
            if old := self._state.nodes.pop(self._nodes.pop(site, 0), None):
                del self._state.node_public_key_to_node_id[old.public_key]
            self._state.create_node(NOOP_FLWR_AID, site, public_key, heartbeat_interval=10)

    def connect(self, site: str, public_key: bytes) -> None:
        """Notes that Flower has activated a site's node, which can now be sent questions."""
        self._nodes[site] = self._state.node_public_key_to_node_id[public_key]
        self._events.put(Connected(site))

    def has_message(self, site: str) -> bool:
        with self._state.lock:
            waiting = (message.metadata for message in self._state.message_ins_store.values())
            node = self._nodes.get(site)
            return any(each.dst_node_id == node and not each.delivered_at for each in waiting)

    def begin_answer(self, site: str, ticket: str, tree: ObjectTree) -> bool:
        """Whether the site may answer: the question must be its own, and still open."""
        with self._lock:
            question = self._questions.get(ticket)
            is_open = question is not None and question.site == site and question.answer is None
            if question is None or not is_open or tree.object_id in self._objects:
                return False
            question.answer = tree
            return True

    def end_answer(self, message: ProtoMessage) -> None:
        """Takes an answer that has begun, and that has all its content inside its message."""
        with self._lock:
            if question := self._questions.get(ticket := message.metadata.reply_to_message_id):
                question.inline_answer = message
                self._close(ticket, question)

    def admit(self, site: str, size: int) -> bool:
        """Whether the answer that the site is sending has room for this many more bytes."""
        with self._lock:
            for ticket, question in self._under_way(site):
                question.received_bytes += size
                if question.received_bytes <= question.most_bytes:
                    return True
                self._close(ticket, question, "is too large")
        return False

    def check_for_answers(self, site: str) -> None:
        with self._lock:
            for ticket, question in self._under_way(site):
                if all(map(self._objects.has_arrived, payloads.ids_in(question.answer))):
                    self._close(ticket, question)

    def _under_way(self, site: str) -> list[tuple[str, _Question]]:
        return [
            (ticket, question)
            for ticket, question in self._questions.items()
            if question.site == site and question.answer and not question.is_closed
        ]

    def _close(self, ticket: str, question: _Question, fault: str = "") -> None:
        question.is_closed = True
        self._events.put(Answered(question.site, ticket, None, fault))
