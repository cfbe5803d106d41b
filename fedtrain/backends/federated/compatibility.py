"""Checks which federated options can be combined, and chooses the engine that runs them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from fedtrain.algorithms import aggregators
from fedtrain.algorithms.catalog import AlgorithmChoice
from fedtrain.algorithms.checked import BYTES_UP
from fedtrain.algorithms.properties import PASSES_OVER_ROWS
from fedtrain.backends.federated.client import Setup
from fedtrain.backends.federated.engines import tff_install
from fedtrain.bridge import layers
from fedtrain.errors import UserError
from fedtrain.models import mixing
from fedtrain.system import private_network


@dataclasses.dataclass(frozen=True)
class Combination:
    choice: AlgorithmChoice
    engine: str
    open_ports: bool
    aggregator: object
    assumed_faulty: float
    class_weights: tuple[str, ...]
    clients_per_round: int
    stragglers: float
    straggler_policy: str
    tff_aggregator: object
    protects_clients: bool
    protects_rows: bool
    update_clip_norm: float
    adaptive_mu: bool
    weighting: str
    optimizer: str
    proximal: bool
    buffer_size: int | None


def check(combination: Combination, setup: Setup) -> None:
    """Refuses a combination of options that cannot run."""
    algorithm = combination.choice.flag
    if combination.protects_clients and not combination.update_clip_norm:
        raise UserError("Differential privacy needs --update_clip_norm, which sizes the noise.")
    for other, reason in _privacy_leaks(combination, setup) if combination.protects_clients else ():
        raise UserError(f"Cannot combine differential privacy with {other}: {reason}.")
    for other, reason in _row_leaks(combination, setup) if combination.protects_rows else ():
        raise UserError(f"Cannot combine --privacy_unit=row with {other}: {reason}.")
    for other, reason in _needing_rounds(combination, setup) if combination.buffer_size else ():
        raise UserError(f"Cannot combine --buffer_size with {other}: {reason}. Remove one.")
    if _sends_a_second_model(setup) and combination.tff_aggregator is not None:
        raise UserError(_bypass(algorithm, "--tff_aggregator"))
    if BYTES_UP in setup.properties.logs and combination.tff_aggregator == "compression":
        raise UserError(
            f"Cannot combine {algorithm} with --tff_aggregator=compression: each says how large an "
            "upload is. Remove one."
        )
    optimizers = setup.algorithm.algorithm.client_optimizers(combination.proximal)
    if optimizers is not None and combination.optimizer not in optimizers:
        under = "fedprox" if combination.proximal else "fedavg"
        raise UserError(
            f"{algorithm} is defined for --optimizer={'|'.join(optimizers)} only, under {under}."
        )


def problems(combination: Combination, setup: Setup) -> Iterator[str]:
    """Yields a message for each combination that can run, but would break a guarantee."""
    if combination.protects_clients and combination.class_weights == ("balanced",):
        yield (
            "Cannot combine differential privacy with --class_weights=balanced: the weights come "
            "from everyone's labels, so one client would move every update. Give them as "
            "CLASS:WEIGHT,CLASS:WEIGHT."
        )
    if combination.aggregator != "mean" and _sends_a_second_model(setup):
        yield _bypass(combination.choice.flag, "--aggregator")
    if combination.aggregator not in tuple(aggregators.ROBUST):
        return
    trims_none = combination.aggregator == "trimmed_mean" and not combination.assumed_faulty
    if _updates(combination) < 3 and not trims_none:
        yield (
            f"--aggregator={combination.aggregator} needs three updates in order to withstand a "
            f"faulty one, but a round has {_updates(combination)}; raise --clients_per_round."
        )
    if setup.properties.reports_weight:
        yield (
            f"Cannot combine {combination.choice.flag} with --aggregator={combination.aggregator}, "
            "which counts the updates alike, whatever weights the clients report. Remove one."
        )


def _updates(combination: Combination) -> int:
    """Returns how many updates reach the server in a round."""
    count, drops = combination.clients_per_round, combination.straggler_policy == "drop"
    return count - drops * round(combination.stragglers * count)


def _privacy_leaks(combination: Combination, setup: Setup) -> Iterator[tuple[str, str]]:
    """Yields each option through which a client could affect the model without noise, and why."""
    algorithm, properties, used = combination.choice.flag, setup.properties, setup.properties.used()
    local, by_size = bool(setup.variables.local), combination.weighting == "examples"
    has_tff_aggregator = combination.tff_aggregator is not None
    candidates = [
        (combination.aggregator != "mean", "--aggregator", "the noise is sized for a sum"),
        (has_tff_aggregator, "--tff_aggregator", "the noise is for an exact sum"),
        (combination.adaptive_mu, "--adaptive_mu", "the loss that steers it is not noised"),
        (by_size, "--weighting=examples", "a client's size must not count"),
        (local, "--local_layers", "the export would hold their mean, which is not noised"),
        (bool(properties.extra), algorithm, "the extra that its clients report is not noised"),
        (properties.reports_weight, algorithm, "a reported weight would lift the clipping bound"),
        (bool({*properties.logs} - {BYTES_UP}), algorithm, "its logs are not noised"),
        ("sample" in properties.overridden, algorithm, "epsilon does not hold for its own sample"),
        ("server.share" in used, algorithm, "it reads server.share, which is not noised"),
        ("server.loss" in used, algorithm, "it reads server.loss, which is not noised"),
    ]
    yield from ((name, f"{reason}. Remove one") for applies, name, reason in candidates if applies)
    if any(layer.trainable for layer in layers.batch_norms(setup.network.model)):
        yield "BatchNorm", "its statistics are not noised. Use Group- or LayerNormalization"


def _row_leaks(combination: Combination, setup: Setup) -> Iterator[tuple[str, str]]:
    """Yields what would see a row outside the private step, or mix it with others, and why."""
    exact = {"batch", *PASSES_OVER_ROWS, "client.loss", "server.loss"}
    for name in sorted(setup.properties.used() & exact):
        what = "the batch" if name == "batch" else name
        yield combination.choice.flag, f"it reads {what}, which has no noise. Remove one"
    yield from mixing.problems(setup.network, setup.schema, setup.loss)


def _needing_rounds(combination: Combination, setup: Setup) -> Iterator[tuple[str, str]]:
    """Yields each option that needs all of a round's clients to begin together, and why."""
    algorithm, overridden = combination.choice.flag, setup.properties.overridden
    is_private = combination.protects_clients or combination.protects_rows
    candidates = [
        (is_private, "differential privacy", "epsilon is counted for synchronous rounds"),
        (combination.aggregator != "mean", "--aggregator", "it compares updates of one model"),
        (bool(combination.stragglers), "--stragglers", "nobody waits; --speed_spread slows some"),
        ("sample" in overridden, algorithm, "its own sample is for synchronous rounds"),
        ("advance" in overridden, algorithm, "its server step takes no stale updates"),
    ]
    yield from ((name, reason) for applies, name, reason in candidates if applies)


def _sends_a_second_model(setup: Setup) -> bool:
    """Returns whether the extra's tensors are together as large as the largest shared variable."""
    extra, weights = setup.properties.extra, setup.variables.shared.of(setup.network.variables)
    size = sum(spec.shape.num_elements() for spec in extra if spec.shape.rank)
    return size >= max(variable.shape.num_elements() for variable in weights)


def _bypass(algorithm: str, aggregator: str) -> str:
    return (
        f"Cannot combine {algorithm} with {aggregator}: its clients also report an extra of the "
        "model's size, which would bypass the aggregator. Remove one."
    )


def choose_engine(combination: Combination, setup: Setup, on_cluster: bool) -> str:
    """Resolves --engine=auto, or refuses an engine that cannot run these options."""
    if combination.engine == "sites":
        raise UserError("--engine=sites is that of the command serve; use that, or remove it.")
    needs = {}
    if combination.tff_aggregator is not None:
        needs["--tff_aggregator"] = "tff"
    if on_cluster:
        needs["a cluster"] = "compiled"
    if combination.buffer_size:
        needs["--buffer_size"] = "compiled"
    if combination.protects_rows:
        if on_cluster:
            raise UserError("A cluster's workers cannot draw the noise of --privacy_unit=row.")
        needs["--privacy_unit=row"] = "compiled"
    if setup.properties.calls_python:
        if on_cluster:
            raise UserError("A cluster's workers cannot run the algorithm's tf.numpy_function.")
        needs["the algorithm's tf.numpy_function"] = "compiled"
    if len(set(needs.values())) > 1:
        raise UserError(
            f"Cannot combine {' with '.join(needs)}: they need different engines. Remove one."
        )
    engine = combination.engine
    for piece, needed in needs.items():
        if engine not in ("auto", needed):
            raise UserError(f"--engine={engine} cannot run {piece}; use --engine={needed}.")
        engine = needed
    if engine == "auto":
        # Under tff, each client's state or update would have to travel to the worker and back.
        by_client = (
            setup.properties.state or setup.variables.local or combination.aggregator != "mean"
        )
        takes_tff = tff_install.is_installed() and not by_client and private_network.is_available()
        return "tff" if takes_tff else "compiled"
    if engine == "tff":
        if not tff_install.is_installed():
            raise UserError(tff_install.instructions())
        private_network.check(tff_install.WORKER, combination.open_ports)
    return engine
