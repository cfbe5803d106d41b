"""Makes the warnings and hints about a finished run, for the terminal and the report."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from fedtrain.config import Config
from fedtrain.runs.callbacks import Record
from fedtrain.runs.directory import RunDirectory
from fedtrain.tasks.metrics import CUSTOM_LOSS, Metrics

log = logging.getLogger(__name__)

UNPROTECTED = (
    "This run gives no protection, whatever its epsilon: its noise follows from a seed that the "
    "run directory states, so anyone can subtract it. A new run without --noise_seed has secret "
    "noise."
)
# The loss counts as still falling fast if the last third of the run took this share off it.
_FAST_FALL = 0.1
# The last validation loss counts as far above the best from this many times that on.
_FAR_ABOVE = 2


class Notice(NamedTuple):
    level: int
    text: str


def announced(
    config: Config, run: RunDirectory, summary: Metrics, history: list[Record]
) -> list[str]:
    """Logs the run's notices, and returns them for its report."""
    notices = [
        *_of_the_guard(config, summary),
        *_of_privacy(summary),
        *of_rounding(summary),
        *_of_repeated_rows(summary),
        *_of_the_loss_curve(config, run, summary, history),
    ]
    for level, text in notices:
        log.log(level, "%s", text)
    return [notice.text for notice in notices]


def _of_the_guard(config: Config, summary: Metrics) -> Iterator[Notice]:
    if (summary["guard_factor"] or 1) >= 1:
        return
    text = f"The stability guard scaled the gradients by {summary['guard_factor']:.3g} on average"
    if config.optimizer in ("sgd", "momentum"):  # The others' steps are no multiple of it.
        text += f", so the learning rate was in effect {summary['learning_rate_used']:.3g}"
    yield Notice(logging.INFO, f"{text}. --stability_guard=false turns it off.")


def _of_privacy(summary: Metrics) -> Iterator[Notice]:
    if summary["privacy"] and not summary["privacy"]["protected"]:
        yield Notice(logging.WARNING, UNPROTECTED)


def of_rounding(summary: Metrics) -> Iterator[Notice]:
    if rounded_to := summary.get("train", summary.get("test", {})).get("rounded_to"):
        yield Notice(
            logging.INFO,
            f"A count of the test is below {rounded_to}, so it is withheld and the others are "
            "rounded. The rates that follow from them are approximate for that reason.",
        )


def _of_repeated_rows(summary: Metrics) -> Iterator[Notice]:
    for part in summary["data"]["on_training_rows"]:
        text = f"The {part} is not a fair one: most of its rows are training rows"
        yield Notice(logging.WARNING, text + (", at some site." if "sites" in summary else "."))


def _of_the_loss_curve(
    config: Config, run: RunDirectory, summary: Metrics, history: list[Record]
) -> Iterator[Notice]:
    """Says whether the run ended too soon, or on a bad step.

    A run too short for two validations is judged by its training loss.
    """
    if config.is_exact_fit or config.protects_rows:  # The noise would raise false alarms.
        return
    is_validated = sum("validation" in record for record in history) > 1
    part, name = ("validation", "validation") if is_validated else ("train", "training")
    found = [record[part] for record in history if part in record]
    losses = [figures.get(CUSTOM_LOSS, figures["loss"]) for figures in found]
    if summary["stopped_early"] or len(losses) < 2 or None in losses:
        return
    # The losses are noisy, so the last one is compared with the best before the last third.
    before, last, best = min(losses[: -max(1, len(losses) // 3)]), losses[-1], min(losses)
    if last < before - _FAST_FALL * abs(before):
        text = (
            f"The {name} loss was still falling fast when the run ended, from {before:.4g} to "
            f"{last:.4g} in its last third."
        )
    elif is_validated and last > _FAR_ABOVE * best > 0 and not config.early_stopping:
        text = (
            f"The validation loss ended at {last:.4g}, far above its best of {best:.4g}. A new run "
            "with --early_stopping exports the best model, and one with --schedule=cosine settles "
            "down. If the loss only scatters, training for longer may help too."
        )
    else:
        return
    yield Notice(logging.WARNING, f"{text} {_how_to_continue(config, run, summary)}")


def _how_to_continue(config: Config, run: RunDirectory, summary: Metrics) -> str:
    longer = f"--{config.step_name}s={2 * config.target_step}"
    if config.target_epsilon or config.schedule != "constant":
        spent = "privacy budget" if config.target_epsilon else "--schedule"
        return f"Its {spent} has run out, so start a new run with {longer}."
    if None in summary["options"].values():
        return f"To continue, repeat the call with run_dir={str(run.path)!r} and {longer[2:]}."
    command = ["fedtrain", *["serve"] * (config.engine == "sites"), f"--flagfile={run.flags}"]
    return "To continue: " + shlex.join([*command, f"--run_dir={run.path}", longer])
