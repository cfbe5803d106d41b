"""Puts a payload into the objects of a Flower message, and takes it out again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.serde import message_from_proto
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedtrain.sites.messages import Payload

# Values travel in pieces, so that no request is large enough to time out on a slow link.
_PIECE_BYTES = 2**20
# Each object takes a signed request, so a payload up to this size goes inside its message instead.
_MOST_INLINE_BYTES = 2**16
_KINDS = ("Message", "RecordDict", "ConfigRecord")


class Wrapped(NamedTuple):
    """A message as Flower's object store takes it.

    Attributes:
      message: it has its content only if that is small.
      contents: the bytes of each object of the `tree`, by its id.
    """

    message: Message
    tree: ObjectTree
    contents: dict[str, bytes]


class _Record(ConfigRecord):
    """A record that is serialised once, however many sites it is sent to."""

    @functools.cached_property
    def serialised(self) -> bytes:
        return ConfigRecord(dict(self)).deflate()

    def deflate(self) -> bytes:
        return self.serialised

    @property
    def is_dirty(self) -> bool:
        return False


def pieces_of(values: bytes) -> dict[str, ConfigRecord]:
    starts = range(0, len(values), _PIECE_BYTES)
    return {
        f"values {index}": _Record({"bytes": values[start : start + _PIECE_BYTES]})
        for index, start in enumerate(starts)
    }


def content_of(payload: Payload, pieces: Mapping[str, ConfigRecord]) -> RecordDict:
    text, masking = _Record({"json": payload.text}), _Record(dict(payload.masking))
    return RecordDict({"text": text, "masking": masking, **pieces})


def wrap(message: Message, payload_bytes: int) -> Wrapped:
    with objects.no_object_id_recompute():
        # A message's id is the digest of its content, and Flower has no setter for it.
        message.metadata.__dict__["_message_id"] = message.object_id
        parts, tree = objects.get_all_nested_objects(message), objects.get_object_tree(message)
        contents = {name: part.deflate() for name, part in parts.items()}
    content = message.content if payload_bytes <= _MOST_INLINE_BYTES else RecordDict()
    return Wrapped(Message(content=content, metadata=message.metadata), tree, contents)


def ids_in(tree: ObjectTree) -> list[str]:
    return list(dict.fromkeys(part.object_id for part in objects.iterate_object_tree(tree)))


def unwrap(root: str, contents: dict[str, bytes], most_bytes: float) -> Payload:
    """Raises a ValueError for anything but a payload. It empties `contents`, to save memory."""
    with _rejecting():
        heads = map(objects.get_object_head_values_from_object_content, contents.values())
        if any(kind not in _KINDS for kind, _, _ in heads):
            raise TypeError("a payload holds plain records only")
        message = inflate_object_from_contents(root, contents)
        assert isinstance(message, Message)
        return _payload_of(message, most_bytes)


def is_inline(message: ProtoMessage) -> bool:
    return bool(message.content.items)


def inside(message: ProtoMessage, most_bytes: float) -> Payload:
    """Returns the payload of a message that has its content. Raises a ValueError if it is none."""
    with _rejecting():
        return _payload_of(message_from_proto(message), most_bytes)


def _payload_of(message: Message, most_bytes: float) -> Payload:
    records = message.content.config_records
    text = records["text"]["json"]
    pieces = [records[f"values {index}"]["bytes"] for index in range(len(records) - 2)]
    # One piece that is named many times would be small in transit, and huge here.
    if not isinstance(text, str) or sum(map(len, pieces)) > most_bytes:
        raise TypeError("the payload is not the one that was asked for")
    return Payload(text, b"".join(pieces), dict(records["masking"]))


@contextlib.contextmanager
def _rejecting() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Flower and protobuf raise many kinds for bytes that they reject.
        raise ValueError("this is no payload") from error
