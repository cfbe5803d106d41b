"""Puts a payload into the objects of a Flower message, and takes it out again."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedtrain.sites.messages import Payload

# Values travel in pieces, so that no request is large enough to time out on a slow link.
_PIECE_BYTES = 2**20
_KINDS = ("Message", "RecordDict", "ConfigRecord")


class Wrapped(NamedTuple):
    """A message as Flower's object store takes it.

    Attributes:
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


def wrap(message: Message) -> Wrapped:
    with objects.no_object_id_recompute():
        # A message's id is the digest of its content, and Flower has no setter for it.
        message.metadata.__dict__["_message_id"] = message.object_id
        parts, tree = objects.get_all_nested_objects(message), objects.get_object_tree(message)
        contents = {name: part.deflate() for name, part in parts.items()}
    return Wrapped(Message(content=RecordDict(), metadata=message.metadata), tree, contents)


def ids_in(tree: ObjectTree) -> list[str]:
    return list(dict.fromkeys(part.object_id for part in objects.iterate_object_tree(tree)))


def unwrap(root: str, contents: dict[str, bytes], most_bytes: float) -> Payload:
    """Raises a ValueError for anything but a payload. It empties `contents`, to save memory."""
    try:
        heads = map(objects.get_object_head_values_from_object_content, contents.values())
        if any(kind not in _KINDS for kind, _, _ in heads):
            raise TypeError("a payload holds plain records only")
        message = inflate_object_from_contents(root, contents)
        assert isinstance(message, Message)
        records = message.content.config_records
        text = records["text"]["json"]
        pieces = [records[f"values {index}"]["bytes"] for index in range(len(records) - 2)]
        # One piece that is named many times would be small in transit, and huge here.
        if not isinstance(text, str) or sum(map(len, pieces)) > most_bytes:
            raise TypeError("the payload is not the one that was asked for")
        return Payload(text, b"".join(pieces), dict(records["masking"]))
    except Exception as error:  # Flower and protobuf raise many kinds for bytes that they reject.
        raise ValueError("this is no payload") from error
