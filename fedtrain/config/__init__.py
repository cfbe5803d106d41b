"""The validated settings of one run.

Each option is declared once, by topic, with its default and help text. A default of None is
resolved later, from the backend or the data, and the help text says how. Such an option's
annotation is its type once it is resolved.
"""

from __future__ import annotations

import dataclasses
import types
import typing
from typing import Any, Literal

from fedtrain.config import combinations, privacy, scopes
from fedtrain.config.central import CentralSettings, ClusterSettings
from fedtrain.config.common import (
    DataSettings,
    ModelSettings,
    OptimizerSettings,
    RunSettings,
    SequenceSettings,
)
from fedtrain.config.federated import (
    AlgorithmSettings,
    ClientSettings,
    FederatedSettings,
)
from fedtrain.config.newton import NewtonSettings
from fedtrain.config.options import Option, Scope
from fedtrain.config.privacy import PrivacySettings
from fedtrain.config.scopes import FEDERATED_BACKENDS, SEQUENCE_MODELS
from fedtrain.errors import UserError, suggestion

_Settings = typing.TypeVar("_Settings")
# An autoencoder's widths follow from that of its input.
_HIDDEN_UNITS = {"cnn": (512,), "unet": (16, 32, 64), "autoencoder": None}
Purpose = Literal["train", "describe", "evaluate"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Config(
    ClusterSettings,
    NewtonSettings,
    CentralSettings,
    PrivacySettings,
    AlgorithmSettings,
    ClientSettings,
    FederatedSettings,
    OptimizerSettings,
    ModelSettings,
    SequenceSettings,
    DataSettings,
    RunSettings,
):
    """One attribute per flag, under the flag's name. Make one with `from_options`.

    Attributes:
      purpose: what the rows are read for. It is no flag, but follows from the command.
      group_by: the flag of that name, which only `describe` and `evaluate` have.
    """

    purpose: Purpose = "train"
    group_by: str | None = None

    @classmethod
    def from_options(cls, **options: object) -> Config:
        """Makes a Config from options by name, as Python values or flag text. None means unset.

        Raises:
          UserError: an option is unknown, has a bad value or would be ignored.
        """
        given = _with_implied(_checked(options))
        config = cls(**given)
        for name in given:
            config._refuse_if_ignored(name)
        return config

    @classmethod
    def from_applicable(cls, **options: object) -> Config:
        """Makes a Config as `from_options` does, but drops the options that would be ignored."""
        given = _with_implied(_checked(options))
        return cls(**{name: value for name, value in given.items() if applies(name, given)})

    def __post_init__(self) -> None:
        for name, value in _checked({name: getattr(self, name) for name in OPTIONS}).items():
            object.__setattr__(self, name, value)
        for name, default in DEFAULTS.items():
            if OPTIONS[name].scopes and getattr(self, name) not in (None, default):
                self._refuse_if_ignored(name)
        for problem in (*privacy.problems(self), *combinations.problems(self)):
            raise UserError(problem)

    @property
    def federated(self) -> bool:
        return self.backend in FEDERATED_BACKENDS

    @property
    def is_exact_fit(self) -> bool:
        return self.backend == "newton"

    @property
    def needs_complete_rows(self) -> bool:
        """Whether a row that lacks a feature is left out."""
        return self.is_exact_fit and self.missing == "omit" and self.purpose == "train"

    @property
    def private(self) -> bool:
        return bool(self.noise_multiplier or self.target_epsilon)

    @property
    def protects_rows(self) -> bool:
        return self.private and self.privacy_unit == "row"

    @property
    def protects_clients(self) -> bool:
        return self.private and self.privacy_unit == "client"

    @property
    def proximal(self) -> bool:
        return self.backend == "fedprox"

    @property
    def continues_text(self) -> bool:
        return scopes.continues_text(self)

    @property
    def reconstructs(self) -> bool:
        return scopes.reconstructs(self)

    @property
    def validation_share(self) -> float:
        """The share of --data that is split off for validation."""
        return self.validation_fraction if self.validation_data is None else 0.0

    @property
    def target_step(self) -> int:
        """The round or step at which the run is finished."""
        return self.rounds if self.federated else self.steps

    @property
    def step_name(self) -> str:
        return "round" if self.federated else "step"

    def applicable(self) -> dict[str, Any]:
        """Returns the options that have a value and an effect on this run."""
        values = {name: getattr(self, name) for name in OPTIONS if not _failed_scope(name, self)}
        return {name: value for name, value in values.items() if value is not None}

    def select(self, settings: type[_Settings]) -> _Settings:
        """Fills a dataclass of settings with the options that its fields name.

        That way each part of the program receives only the settings that it uses. A field may also
        be another such dataclass. A field that is not an option keeps its default.
        """
        values = {
            name: self.select(kind) if dataclasses.is_dataclass(kind) else getattr(self, name)
            for name, kind in typing.get_type_hints(settings).items()
            if hasattr(self, name) or not hasattr(settings, name)
        }
        return settings(**values)

    def with_defaults(self, **defaults: object) -> Config:
        """Returns a copy with `defaults` for those options that are unset and have an effect."""
        unset = [name for name in defaults if getattr(self, name) is None]
        filled: dict[str, Any] = {
            name: defaults[name] for name in unset if not _failed_scope(name, self)
        }
        return dataclasses.replace(self, **filled)

    def resolved(self) -> Config:
        """Resolves the defaults that depend on other options but not on the data."""
        optimizer = self.optimizer or ("sgd" if self.federated else "adagrad")
        # A mean over positions has small gradients.
        if self.model in scopes.MODEL_OF_TASK.values():
            optimizer = self.optimizer or "adam"
        interval = 10 if self.federated else 500
        config = self
        if self.protects_rows:  # Its batches, rate and clipping wait for the numbers of rows.
            config = config.with_defaults(stability_guard=False)
        if self.model in SEQUENCE_MODELS:
            config = config._with_sequence_defaults()
        return config.with_defaults(
            data_seed=self.seed,
            eval_every=interval,
            checkpoint_every=interval,
            hidden_units=_HIDDEN_UNITS.get(str(self.model), (200, 200)),
            num_buckets=10 if self.model == "wide_deep" else 0,
            embedding_width=8 if self.model == "wide_deep" else 0,
            horizon=self.target_step,
            weighting="uniform" if self.protects_clients else "examples",
            optimizer=optimizer,
            batch_size=None if self.protects_rows else 10 if self.federated else 64,
            straggler_policy="keep" if self.backend == "fedprox" else "drop",
            server_learning_rate=1.0 if self.server_optimizer in ("sgd", "momentum") else 0.01,
        )

    def _with_sequence_defaults(self) -> Config:
        """Gives sequence models their own defaults: they hardly learn at a linear model's rates."""
        optimizer = self.optimizer or ("sgd" if self.federated else "adam")
        rates = {"sgd": 0.05 if self.window else 1.0, "momentum": 0.1, "adam": 0.003}
        recurrent = (256,) if self.continues_text else (64,)
        return self.with_defaults(
            optimizer=optimizer,
            learning_rate=None if self.protects_rows else rates.get(optimizer),
            clip_norm=1.0,
            hidden_units=(64, 64) if self.model == "transformer" else recurrent,
        )

    def _refuse_if_ignored(self, name: str) -> None:
        if scope := _failed_scope(name, self):
            raise UserError(
                f"--{name} would be ignored: it applies only to {scope.description}. Remove it."
            )


TOPICS = Config.__bases__[::-1]  # The help lists them in this order.
_FIELDS = [field for topic in TOPICS for field in dataclasses.fields(topic)]
OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in _FIELDS}
DEFAULTS: dict[str, Any] = {field.name: field.default for field in _FIELDS}


def applies(name: str, options: dict[str, Any]) -> bool:
    """Returns whether an option has an effect on a run with these options and default others."""
    return not _failed_scope(name, types.SimpleNamespace(**{**DEFAULTS, **options}))


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        if name not in OPTIONS:
            raise UserError(f"Unknown option {name!r}.{suggestion(name, OPTIONS)}")
    given = {name: value for name, value in options.items() if value is not None}
    return {name: OPTIONS[name].checked(name, value) for name, value in given.items()}


def _with_implied(given: dict[str, Any]) -> dict[str, Any]:
    """Adds the options whose defaults follow from others that were given."""
    implied: dict[str, object] = {"split": "time"} if "window" in given else {}
    privacy.refuse_other_backends(given)
    if given.get("privacy_unit") == "row" and given.keys() & {"noise_multiplier", "target_epsilon"}:
        implied["rounds"] = None  # They follow from the budget and the numbers of rows.
    if given.get("backend") == "newton" and "validation_data" not in given:
        implied["validation_fraction"] = 0.0
    for name in scopes.TASK_OF_COLUMN.keys() & given.keys():
        if given.get("task", "auto") == "auto":
            given = {**given, "task": scopes.TASK_OF_COLUMN[name]}
    for task, model in scopes.MODEL_OF_TASK.items():
        if given.get("model") == model and given.get("task", "auto") == "auto":
            given = {**given, "task": task}
        if (
            given.get("task") == task
            and "model_fn" not in given
            and given.get("backend") != "newton"
        ):
            implied["model"] = model
    return {**implied, **given}


def _failed_scope(name: str, config: object) -> Scope | None:
    return next((scope for scope in OPTIONS[name].scopes if not scope.holds(config)), None)
