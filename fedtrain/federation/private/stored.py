"""What run.json keeps of a simulation with privacy per row, none of which may give a row away."""

from __future__ import annotations

import collections
import hmac
import json
import logging
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedtrain.data import spill
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError
from fedtrain.runs import storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.tasks.label_statistics import LabelStatistics
from fedtrain.tasks.moments import Moments

log = logging.getLogger(__name__)

_ID_LENGTH = 16


class StoredProfile(NamedTuple):
    """The noisy statistics from which the run began, and the `keyed_digest` of its rows."""

    schema: Schema
    class_counts: Sequence[int]
    digest: str

    @classmethod
    def of(cls, run: RunDirectory) -> StoredProfile | None:
        stored = run.stored_identity().get("profile") if run.manifest.exists() else None
        if stored is None:
            return None
        return cls(Schema.from_dict(stored["schema"]), stored["class_counts"], stored["digest"])

    def for_manifest(self) -> dict[str, object]:
        schema = json.loads(json.dumps(self.schema.to_dict()))
        return {"profile": {**self._asdict(), "schema": schema}}

    @property
    def labels(self) -> LabelStatistics:
        counts = collections.Counter(
            dict(zip(map(str, self.schema.task.classes), self.class_counts))
        )
        return LabelStatistics(
            counts, Moments.of(np.zeros(0)), (), counts, np.array(self.class_counts, np.int64)
        )

    def check_same_rows(self, digest: str, run: RunDirectory) -> None:
        if digest[:_ID_LENGTH] != self.digest[:_ID_LENGTH]:
            log.warning(
                "%s was begun by another user or machine, whose key alone can tell whether these "
                "are the same rows.",
                run.path,
            )
        elif digest != self.digest:
            raise UserError(
                f"{run.path} holds another run: the data has changed. Undo that to resume, or "
                "choose a new --run_dir."
            )


def keyed_digest(fingerprint: str) -> str:
    """Returns a digest of the rows, under a key that stays in the user's cache folder.

    With a plain digest, whoever knows all the rows but one could try out that one.
    """
    try:
        path = spill.cache_folder() / "digest.key"
        if not path.exists():
            storage.write_text(path, secrets.token_hex(32), secret=True)
        key = path.read_bytes()
    except OSError as error:
        raise spill.unwritable(error) from None
    of_key, of_rows = (hmac.new(key, t.encode(), "sha256").hexdigest() for t in ("", fingerprint))
    return of_key[:_ID_LENGTH] + of_rows
