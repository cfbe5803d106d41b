"""Flower's store for the pieces of messages, changed to take a bounded amount of memory."""

from __future__ import annotations

import contextlib

import numpy as np
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore

from fedtrain.data import spill
from fedtrain.errors import UserError

_LARGE_BYTES = 2**16


class ObjectStore(InMemoryObjectStore):
    """All sites upload at once, and an update is added to the sum only when it is whole.

    Until then its pieces wait here, and in files without a name once they are too many.
    """

    def put(self, object_id: str, object_content: bytes) -> None:
        with self.lock_store:
            super().put(object_id, object_content)
            entry = self.store[object_id]
            if len(object_content) > _LARGE_BYTES and entry.content is object_content:
                with contextlib.suppress(UserError):  # Without room on the disk, it stays here.
                    entry.content = spill.by_row(np.frombuffer(object_content, np.uint8)).data

    def get(self, object_id: str) -> bytes | None:
        content = super().get(object_id)
        return None if content is None else bytes(content)

    def has_arrived(self, object_id: str) -> bool:
        entry = self.store.get(object_id)
        return entry is not None and entry.is_available
