"""Which pieces go together, and which engine can run them."""

from __future__ import annotations

import dataclasses

from fedtrain.backends.federated.engines import tff_install
from fedtrain.config import Config
from fedtrain.errors import UserError

PRIVACY = "differential privacy"
# Each pair is refused, for the reason given.
_CONFLICTS = {
    (PRIVACY, "--aggregator"): "the noise is sized for a sum",
    (PRIVACY, "--tff_aggregator"): "the noise is sized for an exact sum",
    (PRIVACY, "--scaffold"): "the control variates are not noised",
    (PRIVACY, "--fednova"): "the step counts are not noised",
    (PRIVACY, "--adaptive_mu"): "the loss that steers it is not noised",
    (PRIVACY, "--weighting=examples"): "a client's influence must not grow with its size",
    ("--scaffold", "--fednova"): "both correct the same drift",
    ("--scaffold", "--tff_aggregator"): "they need different engines",
    ("--scaffold", "a cluster"): "workers return sums, not each client's update",
    ("--aggregator", "a cluster"): "workers return sums, not each client's update",
    ("--tff_aggregator", "a cluster"): "they need different engines",
}
_NEEDS = {
    "--scaffold": "compiled",
    "--aggregator": "compiled",
    "a cluster": "compiled",
    "--tff_aggregator": "tff",
}


def with_engine(config: Config, on_cluster: bool = False) -> Config:
    """Settles `auto`, or refuses what cannot run."""
    present = {
        PRIVACY: config.private,
        "--aggregator": config.aggregator != "mean",
        "--tff_aggregator": config.tff_aggregator is not None,
        "--scaffold": config.scaffold,
        "--fednova": config.fednova,
        "--adaptive_mu": config.adaptive_mu,
        "--weighting=examples": config.weighting == "examples",
        "a cluster": on_cluster,
    }
    for (first, second), reason in _CONFLICTS.items():
        if present[first] and present[second]:
            raise UserError(f"Cannot combine {first} with {second}: {reason}. Remove one.")
    _check_needs(config)

    engine = config.engine
    for piece, needed in _NEEDS.items():
        if present[piece] and engine not in ("auto", needed):
            raise UserError(f"--engine={engine} cannot run {piece}; use --engine={needed}.")
        engine = needed if present[piece] else engine
    if engine == "auto":
        engine = "tff" if tff_install.is_installed() else "compiled"
    if engine == "tff" and not tff_install.is_installed():
        raise UserError(tff_install.instructions())
    return dataclasses.replace(config, engine=engine)


def _check_needs(config: Config) -> None:
    if config.private and not config.update_clip_norm:
        raise UserError("Differential privacy needs --update_clip_norm, which sizes the noise.")
    if config.scaffold and config.optimizer != "sgd":
        raise UserError("--scaffold is defined for --optimizer=sgd only.")
    with_momentum = config.optimizer == "momentum" and config.backend == "fedavg"
    if config.fednova and not (config.optimizer == "sgd" or with_momentum):
        raise UserError("--fednova is defined for --optimizer=sgd, and for momentum under fedavg.")
