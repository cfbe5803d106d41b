"""Options of differential privacy, and those that privacy per row cannot be combined with."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from fedtrain.config.options import POSITIVE, SEED, Range, integer, names, number, option, text
from fedtrain.config.scopes import (
    FEDERATED,
    FEDERATED_BACKENDS,
    MODEL_OF_TASK,
    PER_ROW,
    given,
    unless,
)
from fedtrain.errors import UserError

if TYPE_CHECKING:
    from fedtrain.config import Config

_WITH_NOISE = given("noise_multiplier", "target_epsilon")
_BETWEEN_0_AND_1 = Range("above 0 and below 1", lambda value: 0 < value < 1)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PrivacySettings:
    """Differential privacy"""

    privacy_unit: str = option(
        "client", text,
        "What epsilon protects: each row, in all that leaves its client; or a whole client's "
        "updates, which needs --update_clip_norm.",
        choices=("client", "row"), scopes=(FEDERATED, _WITH_NOISE),
    )  # fmt: skip
    noise_multiplier: float | None = option(
        None, number,
        "Standard deviation of the noise, in clipping norms. It is added to the sum of the "
        "clients' updates, or to that of the rows' gradients.",
        within=POSITIVE, scopes=(FEDERATED,),
    )  # fmt: skip
    target_epsilon: float | None = option(
        None, number,
        "The privacy budget. Without --noise_multiplier, sets the noise that spends it by "
        "--horizon.",
        within=POSITIVE, scopes=(FEDERATED,),
    )  # fmt: skip
    delta: float = option(
        1e-5, number,
        "The delta at which epsilon is stated. For join, that of the site's --max_epsilon.",
        within=_BETWEEN_0_AND_1, scopes=(FEDERATED, _WITH_NOISE),
    )  # fmt: skip
    noise_seed: int | None = option(
        None, integer,
        "Draw the noise and the sample from this seed, for an experiment that must repeat. The run "
        "then gives no protection. Default: a secret key.",
        within=SEED, scopes=(FEDERATED, _WITH_NOISE),
    )  # fmt: skip
    sampling_rate: float | None = option(
        None, number,
        "The chance that a row is in a step's batch. Default: chosen from the budget and the "
        "numbers of rows.",
        within=Range("above 0 and at most 1", lambda rate: 0 < rate <= 1),
        scopes=(PER_ROW, unless("batch_size")),
    )  # fmt: skip
    profile_share: float = option(
        None, number,
        "The share of the training rows' budget that goes to classes, categories, means and "
        "scales. Default: chosen from the budget and the numbers of rows and columns.",
        within=_BETWEEN_0_AND_1, scopes=(PER_ROW,),
    )  # fmt: skip
    classes: tuple[str, ...] = option(
        (), names,
        "The label's classes, where they are common knowledge. Default: those that are frequent "
        "enough to show through the noise.",
        scopes=(PER_ROW,),
    )  # fmt: skip


def refuse_other_backends(options: Mapping[str, object]) -> None:
    """Refuses privacy per row under a backend that has none, even where options may be dropped."""
    has_noise = options.get("noise_multiplier") or options.get("target_epsilon")
    backend = options.get("backend", FEDERATED_BACKENDS[0])
    if options.get("privacy_unit") == "row" and has_noise and backend not in FEDERATED_BACKENDS:
        raise UserError(
            f"Cannot combine --privacy_unit=row with --backend={backend}, which computes on the "
            f"rows without noise. Use {' or '.join(FEDERATED_BACKENDS)}."
        )


def problems(config: Config) -> Iterator[str]:
    """Yields a message for each option through which a row would pass the noise."""
    if not config.protects_rows:
        return
    exact_loss, in_process = "it reads the exact loss", "the noise is drawn in this process alone"
    again, several = "it trains on the rows again", "one person would be in several examples"
    by_label = config.partition in ("dirichlet", "shards")
    candidates = [
        (config.window, "--window", several),
        (config.continues_text, f"--task={config.task}", several),
        (config.task in MODEL_OF_TASK, f"--task={config.task}", "its metrics have no noisy form"),
        (config.split == "time", "--split=time", "one row's time would move others between parts"),
        (by_label, f"--partition={config.partition}", "one row's label would move other rows"),
        (config.weight_column, "--weight_column", "clipping gives every row the same bound"),
        (
            config.class_weights == ("balanced",),
            "--class_weights=balanced",
            "it takes exact counts, unlike CLASS:WEIGHT,CLASS:WEIGHT",
        ),
        (config.metrics, "--metrics", "nothing bounds what one row does to its figures"),
        (config.baselines, "--baselines", again),
        (config.finetune_epochs, "--finetune_epochs", again),
        (config.adaptive_mu, "--adaptive_mu", exact_loss),
        (config.track_global_loss, "--track_global_loss", exact_loss),
        (config.track_dissimilarity, "--track_dissimilarity", "it reads the exact gradients"),
        (config.stability_guard, "--stability_guard", "it reads each batch's exact inputs"),
        (config.clip_norm == 0, "--clip_norm=0", "the clipping norm sizes the noise"),
        (not config.shuffle, "--shuffle=false", "the batches must be secret samples"),
        (config.engine == "tff", "--engine=tff", in_process),
        (config.tff_aggregator, "--tff_aggregator", in_process),
        (config.num_workers, "--num_workers", in_process),
    ]
    for applies, flag, reason in candidates:
        if applies:
            yield f"Cannot combine --privacy_unit=row with {flag}: {reason}. Remove one."
