"""Options of the federated backends."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from fedtrain.config.options import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    Range,
    Scope,
    boolean,
    integer,
    names,
    number,
    option,
    pairs,
    text,
    text_or_object,
)
from fedtrain.config.scopes import AGGREGATORS, FEDERATED, FEDPROX, SYNTHETIC, given, unless, when


def baseline_names(value: object) -> tuple[str, ...]:
    given = set(names(value))
    if not given <= {"local", "pooled"}:
        raise ValueError("local, pooled or local,pooled")
    return tuple(sorted(given))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FederatedSettings:
    """Federated"""

    engine: str = option(
        "auto", text,
        "What runs a round. auto takes tff where it is installed, its worker can have a private "
        "network, and the round needs only the sum of the clients' updates. compiled is faster, "
        "and sites is that of serve.",
        choices=("auto", "tff", "compiled", "sites"), scopes=(FEDERATED,), may_change=True,
    )  # fmt: skip
    fast_paths: bool = option(
        True, boolean,
        "Use the faster ways to take the clients' steps. They change a result only by rounding.",
        scopes=(FEDERATED,), may_change=True,
    )  # fmt: skip
    rounds: int = option(
        100, integer,
        "The round to train up to. Under --privacy_unit=row the default follows from the budget.",
        within=POSITIVE, scopes=(FEDERATED,), may_change=True,
    )  # fmt: skip
    clients_per_round: int = option(
        None, integer,
        "Clients sampled each round. Default: 10, or all if there are fewer or with "
        "--privacy_unit=row.",
        within=POSITIVE, scopes=(FEDERATED,),
    )  # fmt: skip
    local_epochs: int = option(
        1, integer, "Passes of a client over its examples in a round.",
        within=POSITIVE, scopes=(FEDERATED, unless("local_steps")),
    )  # fmt: skip
    local_steps: int | None = option(
        None, integer, "Steps of a client in a round, in place of --local_epochs.",
        within=POSITIVE, scopes=(FEDERATED,),
    )  # fmt: skip
    proximal_strength: float = option(
        0.1, number, "FedProx's mu: adds mu * (w - w_global) to each gradient.",
        within=NOT_NEGATIVE, scopes=(FEDPROX,),
    )  # fmt: skip
    weighting: str = option(
        None, text,
        "Weigh a client's update by its number of examples, or all alike. Default: examples, or "
        "uniform with differential privacy for clients.",
        choices=("examples", "uniform"), scopes=(FEDERATED,),
    )  # fmt: skip
    stragglers: float = option(
        0.0, number, "Share of each round's clients that do only a random part of their work.",
        within=SHARE, scopes=(FEDERATED,),
    )  # fmt: skip
    straggler_policy: str = option(
        None, text, "What becomes of partial work. Default: drop for fedavg, keep for fedprox.",
        choices=("drop", "keep"), scopes=(FEDERATED,),
    )  # fmt: skip
    buffer_size: int | None = option(
        None, integer,
        "Asynchronous rounds (FedBuff): --clients_per_round clients train at once, and the server "
        "steps after each so many reports.",
        within=POSITIVE, scopes=(FEDERATED,),
    )  # fmt: skip
    speed_spread: float | None = option(
        None, number,
        "Sigma of the clients' log-normal speeds. With it or --buffer_size, the records have a "
        "simulated clock.",
        within=Range("from 0 to 10", lambda sigma: 0 <= sigma <= 10), scopes=(FEDERATED,),
    )  # fmt: skip
    server_optimizer: str = option(
        "sgd", text, "What applies the clients' mean update.",
        choices=("sgd", "momentum", "adagrad", "adam", "yogi"), scopes=(FEDERATED,),
    )  # fmt: skip
    server_learning_rate: float = option(
        None, number, "Default: 1 for sgd and momentum, otherwise 0.01.",
        within=POSITIVE, scopes=(FEDERATED,),
    )  # fmt: skip
    server_momentum: float = option(
        0.9, number, "The server's momentum, or beta 1.", within=FRACTION,
        scopes=(FEDERATED, when("server_optimizer", "momentum", "adam", "yogi")),
    )  # fmt: skip
    server_adaptivity: float = option(
        1e-3, number, "Tau of the adaptive server optimisers.", within=POSITIVE,
        scopes=(FEDERATED, when("server_optimizer", "adagrad", "adam", "yogi")),
    )  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ClientSettings:
    """Clients"""

    client_column: str | None = option(
        None, text, "The column that names each row's client. It is never a feature."
    )
    partition: str | None = option(
        None, text,
        "How to deal the rows to clients. Default: the data's own clients, otherwise iid. Under "
        "a central backend, files gives results for each file.",
        choices=("iid", "dirichlet", "shards", "files"),
        scopes=(Scope(f"{FEDERATED.description}, unless it is files",
                      lambda config: FEDERATED.holds(config) or config.partition == "files"),),
    )  # fmt: skip
    num_clients: int = option(
        None, integer, "Clients to make. Default: 10, or 30 for synthetic.", within=POSITIVE,
        scopes=(Scope("federated backends and --data=synthetic",
                      lambda config: FEDERATED.holds(config) or SYNTHETIC.holds(config)),),
    )  # fmt: skip
    dirichlet_alpha: float = option(
        0.5, number, "The smaller, the fewer classes a client has.",
        within=POSITIVE, scopes=(FEDERATED, when("partition", "dirichlet")),
    )  # fmt: skip
    shards_per_client: int = option(
        2, integer, "Runs of label-sorted rows that each client gets.",
        within=POSITIVE, scopes=(FEDERATED, when("partition", "shards")),
    )  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AlgorithmSettings:
    """Federated algorithms"""

    algorithm: object = option(
        None, text_or_object,
        "scaffold, fednova, feddyn, qffl, ditto, moon, ifca, or FILE.py:CLASS of a "
        "fedtrain.Algorithm. It adds to either federated backend. Default: fedavg, which adds "
        "nothing.",
        scopes=(FEDERATED,),
    )  # fmt: skip
    algorithm_args: tuple[str, ...] = option(
        (), pairs,
        "Arguments of the algorithm's constructor, as NAME:VALUE,NAME:VALUE. feddyn takes alpha "
        "(0.01), qffl q (1), ditto strength (0.1), moon strength (1), temperature (0.5) and layer "
        "(penultimate), and ifca clusters (2).",
        scopes=(FEDERATED, given("algorithm")),
    )  # fmt: skip
    local_layers: tuple[str, ...] = option(
        (), names,
        "Layers that stay with each client: their names, head (FedPer) or batchnorm (FedBN).",
        scopes=(FEDERATED,),
    )  # fmt: skip
    adaptive_mu: bool = option(
        False, boolean,
        "Raise mu by 0.1 when the training loss rises, and lower it after five falls in a row.",
        scopes=(FEDPROX,),
    )  # fmt: skip
    update_clip_norm: float = option(
        0.0, number, "Largest norm of a client's update; 0 does not clip.",
        within=NOT_NEGATIVE, scopes=(FEDERATED,),
    )  # fmt: skip
    aggregator: str | Callable[..., object] = option(
        "mean", text_or_object,
        f"How updates are combined: {', '.join(AGGREGATORS)}, or FILE.py:FUNCTION, where "
        "FUNCTION(updates, weights) turns a NumPy matrix with an update in each row into one row. "
        "The robust ones count clients alike.",
        scopes=(FEDERATED,),
    )  # fmt: skip
    assumed_faulty: float = option(
        0.2, number, "Share of a round's updates to trim at each end, or for Krum to withstand.",
        within=Range("at least 0 and below 0.5", lambda share: 0 <= share < 0.5),
        scopes=(FEDERATED, when("aggregator", "trimmed_mean", "krum")),
    )  # fmt: skip
    tff_aggregator: object = option(
        None, text_or_object,
        "compression, secure_sum, or FILE.py:FUNCTION that returns a TFF aggregation factory.",
        scopes=(FEDERATED, when("aggregator", "mean")),
    )  # fmt: skip
    faulty_clients: float = option(
        0.0, number, "Share of the clients that misbehave.", within=SHARE, scopes=(FEDERATED,)
    )
    fault: str = option(
        "scale_update", text, "What a faulty client does.",
        choices=("scale_update", "flip_labels"), scopes=(FEDERATED,),
    )  # fmt: skip
    fault_scale: float = option(
        -10.0, number, "What a faulty client multiplies its update by.",
        scopes=(FEDERATED, when("fault", "scale_update")),
    )  # fmt: skip
    finetune_epochs: int = option(
        0, integer, "Also test each client after it has trained the final model for this long.",
        within=NOT_NEGATIVE, scopes=(FEDERATED,),
    )  # fmt: skip
    baselines: tuple[str, ...] = option(
        (), baseline_names,
        "Also train each client alone (local), or all rows together (pooled), and test those too.",
        scopes=(FEDERATED,),
    )  # fmt: skip
    track_global_loss: bool = option(
        False, boolean, "With each validation, record the loss over all training data.",
        scopes=(FEDERATED,),
    )  # fmt: skip
    track_dissimilarity: bool = option(
        False, boolean, "With each validation, record the variance of the clients' gradients.",
        scopes=(FEDERATED,),
    )  # fmt: skip
