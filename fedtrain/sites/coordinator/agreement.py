"""What run.json keeps of a run's preparation, so that the sites need not be asked again."""

from __future__ import annotations

import hashlib

import numpy as np
import pydantic

from fedtrain.config import Config
from fedtrain.data.rows import PARTS, Part
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError
from fedtrain.federation.base import ClientWarning, DataTypes, Study
from fedtrain.runs import identity, storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.sites.messages import Checked
from fedtrain.sites.terms import digests_of

_REPEATING: dict[Part, str] = {
    "validation": "validated_on_training_rows",
    "test": "tested_on_training_rows",
}


class Member(Checked):
    """One of a run's sites. Its `digest` is of its rows, under a key that only the site has.

    Attributes:
      part: the part that all its rows are in, if it is held out as a whole.
    """

    digest: str
    rows: dict[Part, int]
    has_test_set: bool
    mean_weight: float | None = None
    part: Part = "train"


class Agreement(Checked):
    """What is fixed for the rest of a run.

    Attributes:
      run_id: the study's name at the sites.
      sites: those that train come first, by their names. That gives each its number as a client.
      encoding: the `Schema`.
      class_counts: None where a class has fewer training rows than `min_count`.
      weighted_counts: each class's total weight, if balanced class weights follow from that.
    """

    run_id: str
    secure_aggregation: bool
    sites: dict[str, Member]
    typing: DataTypes
    encoding: dict[str, pydantic.JsonValue]
    class_counts: list[int | None]
    weighted_counts: list[float] = []
    min_count: int = 1
    warnings: list[ClientWarning] = []
    flow: dict[str, pydantic.JsonValue] = {}

    @classmethod
    def stored_in(cls, run: RunDirectory) -> Agreement | None:
        if not run.manifest.exists():
            return None
        stored = run.stored_identity()
        if "agreement" not in stored:
            raise UserError(f"{run.path} holds a simulation; choose a new --run_dir.")
        try:
            return cls.model_validate(stored["agreement"])
        except pydantic.ValidationError:
            raise UserError(f"{run.manifest} is damaged; restore it.") from None

    def study(self, config: Config, schema: Schema) -> Study:
        digests = [(name, member.digest) for name, member in self.sites.items()]
        fingerprint = hashlib.sha256(repr(digests).encode()).hexdigest()
        counts = np.array([self.min_count / 2 if n is None else n for n in self.class_counts])
        rows = {part: sum(member.rows[part] for member in self.sites.values()) for part in PARTS}
        training = [member for member in self.sites.values() if member.part == "train"]
        return Study(
            fingerprint + digests_of(config).get("text_encoder", ""),
            rows,
            np.array([member.rows["train"] for member in training]),
            self.class_counts,
            schema.task.class_weights(
                config.class_weights, np.array(self.weighted_counts or counts)
            ),
            self.warnings,
            {name: member.rows for name, member in self.sites.items()},
            {"agreement": self.model_dump(mode="json")},
            tuple(m.mean_weight / schema.mean_weight for m in training if m.mean_weight),
            [
                part
                for part, code in _REPEATING.items()
                if any(w.code == code for w in self.warnings)
            ],
            self.flow,
            config.is_exact_fit and not rows["test"],
        )


class BegunStudy:
    """Keeps a private study's name until run.json does.

    A coordinator that is killed during the profile then goes on with the same study, whose answers
    the sites repeat without spending again.
    """

    def __init__(self, run: RunDirectory, config: Config) -> None:
        self._run, self._settings = run, identity.identity(config, "")["settings"]

    @property
    def name(self) -> str | None:
        """The name of the study that these flags have begun in this folder, if they have."""
        stored = storage.read_json(self._run.begun) if self._run.begun.exists() else {}
        return stored.get("study") if stored.get("settings") == self._settings else None

    def write(self, name: str) -> None:
        self._run.make()
        storage.write_json(self._run.begun, {"study": name, "settings": self._settings})
