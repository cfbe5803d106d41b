"""Options of the central backends and of clusters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from fedtrain.config.options import (
    NOT_NEGATIVE,
    POSITIVE,
    boolean,
    integer,
    number,
    option,
    pairs,
    text_or_object,
)
from fedtrain.config.scopes import (
    CENTRAL,
    CENTRAL_BACKENDS,
    ESTIMATOR,
    PARAMETER_SERVER,
    SGD,
    unless,
    when,
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CentralSettings:
    """Central"""

    steps: int = option(
        2000, integer, "The step to train up to, or under newton the most that a fit may take.",
        within=POSITIVE, scopes=(when("backend", *CENTRAL_BACKENDS, "newton"),), may_change=True,
    )  # fmt: skip
    num_buckets: int = option(
        None, integer,
        "Quantile buckets of each numeric column, for the linear part; under newton, a step at "
        "each quantile. Default: 10 for wide_deep, otherwise none.",
        within=NOT_NEGATIVE,
        scopes=(when("backend", "estimator", "newton"), unless("feature_columns")),
    )  # fmt: skip
    crosses: tuple[str, ...] = option(
        (), pairs, "Columns to cross, for the linear part, as A:B,C:D:E.",
        scopes=(ESTIMATOR, unless("feature_columns")),
    )  # fmt: skip
    cross_buckets: int = option(
        1000, integer, "Hash buckets of each cross.",
        within=POSITIVE, scopes=(ESTIMATOR, unless("feature_columns")),
    )  # fmt: skip
    embedding_width: int = option(
        None, integer,
        "Width of each categorical column's embedding; 0 is one-hot. Default: 8 for wide_deep, "
        "otherwise 0.",
        within=NOT_NEGATIVE, scopes=(ESTIMATOR, unless("feature_columns")),
    )  # fmt: skip
    feature_columns: object = option(
        None, text_or_object, "FILE.py:FUNCTION that returns your own feature columns.",
        scopes=(ESTIMATOR,),
    )  # fmt: skip
    model_fn: str | Callable[..., object] | None = option(
        None, text_or_object, "FILE.py:FUNCTION of your own Estimator model_fn.",
        scopes=(ESTIMATOR,),
    )  # fmt: skip
    mirrored: bool = option(
        False, boolean, "Train under MirroredStrategy, on every GPU or else two logical CPUs.",
        scopes=(ESTIMATOR, unless("num_workers"), unless("num_ps")), may_change=True,
    )  # fmt: skip
    step_fn: str | Callable[..., object] | None = option(
        None, text_or_object, "FILE.py:FUNCTION of your own training step.",
        scopes=(PARAMETER_SERVER,),
    )  # fmt: skip
    steps_per_call: int = option(
        25, integer, "Steps that a worker takes for each scheduled call.",
        within=POSITIVE, scopes=(PARAMETER_SERVER,), may_change=True,
    )  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ClusterSettings:
    """Cluster (TF_CONFIG, where set, takes the place of the counts)"""

    num_workers: int | None = option(
        None, integer, "Worker processes to start here. Default: 2 for parameter_server.",
        within=POSITIVE, scopes=(SGD,), may_change=True,
    )  # fmt: skip
    num_ps: int | None = option(
        None, integer, "Parameter servers to start here. Default: 1 in a cluster.",
        within=POSITIVE, scopes=(CENTRAL,), may_change=True,
    )  # fmt: skip
    cluster_timeout: float = option(
        120.0, number,
        "Seconds to wait for a task that has not started, or for a task or TFF's worker that has "
        "gone silent.",
        within=POSITIVE, scopes=(SGD,), may_change=True,
    )  # fmt: skip
    open_ports: bool = option(
        False, boolean,
        "Where the system allows no network namespace, let TFF's worker or a local cluster listen "
        "on ports through which anyone on the network can run code as you.",
        scopes=(SGD,), may_change=True,
    )  # fmt: skip
