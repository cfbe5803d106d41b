"""--threshold: the probability from which a class or a label is predicted."""

from __future__ import annotations

import logging

import numpy as np
from scipy import special

from fedtrain.errors import UserError, listing
from fedtrain.tasks.base import Task
from fedtrain.tasks.metric_sums import Ranked
from fedtrain.tasks.metrics import Metrics
from fedtrain.tasks.rankings import Levels

log = logging.getLogger(__name__)

USUAL = 0.5
_NEAREST_TO_THE_ENDS = 1e-15
_FEWEST_TO_JUDGE = 10
_SHARE_OF_CLASSES, _SHARE_OF_ROWS = 0.15, 0.05
_WIDEST_QUIET_MARGIN = 0.1


def as_logits(thresholds: tuple[float, ...]) -> np.ndarray:
    """Returns thresholds as float32 logits, so that NumPy and the export decide alike."""
    return special.logit(thresholds).astype(np.float32)


def is_chosen_later(rule: str | None) -> bool:
    """Whether --threshold is a rule such as f1, which is applied after training."""
    return rule is not None and rule[0].isalpha()


def before_training(task: Task, rule: str | None) -> Task:
    """Applies a numeric --threshold, and refuses the flag for a task that has no thresholds."""
    if rule is None:
        return task.with_thresholds(()) if task.decided_classes else task
    if not task.decided_classes:
        has_classes = task.label_kind == "class"
        remedy = "use --class_weights instead" if has_classes else "remove it"
        what = f"has {len(task.classes)} classes" if has_classes else f"is {task.name}"
        raise UserError(
            f"--threshold needs two classes or several labels, but this {what}; {remedy}."
        )
    fixed = () if is_chosen_later(rule) else (float(rule),) * len(task.decided_classes)
    return task.with_thresholds(fixed)


def chosen(
    task: Task, rule: str, validation: Ranked, warns: bool = True, min_count: int = 1
) -> Task:
    """Returns the task with a threshold for each class that meets `rule` on the validation rows.

    Args:
      task: a task with `decided_classes`.
      rule: f1, recall:LEVEL or precision:LEVEL.
      validation: the metric sums of the validation rows.
      warns: whether to warn of a rule that is not met, or that rests on few rows.
      min_count: the smallest count that a warning may show.
    """
    assert validation.ranking is not None
    thresholds = []
    for column, name in enumerate(task.decided_classes):
        levels = validation.ranking.levels(column)
        threshold, shortfall = _meeting(rule, levels)
        thresholds.append(min(max(threshold, _NEAREST_TO_THE_ENDS), 1 - _NEAREST_TO_THE_ENDS))
        if shortfall and warns:
            log.warning("--threshold=%s cannot be met for %r: %s.", rule, str(name), shortfall)
        elif warns and rule.startswith("recall:"):
            _warn_of_few_rows(rule, str(name), int(levels.positives.sum()), min_count)
    return task.with_thresholds(tuple(thresholds))


def _warn_of_few_rows(rule: str, name: str, positives: int, min_count: int) -> None:
    """Warns if the validation has so few positives that the recall on new rows is uncertain."""
    recall = float(rule.partition(":")[2])
    margin = 1.96 * np.sqrt(recall * (1 - recall) / max(positives, min_count))
    if margin > _WIDEST_QUIET_MARGIN:
        log.warning(
            "--threshold=%s rests on %s validation rows of %r, so the recall on new rows may be "
            "off by %.2f; a larger --validation_fraction narrows that.",
            rule, positives if positives >= min_count else "a few", name, margin,
        )  # fmt: skip


def _meeting(rule: str, levels: Levels) -> tuple[float, str]:
    """Returns the threshold that meets `rule`, and the reason if it falls short."""
    if not levels.positives.any():
        return USUAL, f"no validation row has it, so the threshold stays {USUAL}"
    metric, _, level = rule.partition(":")
    recalls, precisions, shortfall = levels.recalls, levels.precisions, ""
    if metric == "f1":
        best = np.argmax(recalls * precisions / np.maximum(recalls + precisions, 1e-300))
    elif metric == "recall":
        best = np.argmax(recalls >= float(level))
    elif (precisions >= float(level)).any():
        best = np.argmax(np.where(precisions >= float(level), recalls, -1))
    else:
        best = np.argmax(precisions)
        shortfall = f"the best precision on the validation rows is {precisions[best]:.3f}"
    return float(levels.cuts[best]), shortfall


def warn_of_neglected_classes(task: Task, test: Metrics) -> None:
    """Warns of classes that the model hardly ever predicts, which a high accuracy can hide.

    Among many classes, missing a rare one is usual, and hides nothing that the mean recall does not
    show. So the neglected classes must be a good part of all the classes, or of the rows.
    """
    per_class = test.get("per_class", {}) if task.label_kind != "mask" else {}  # Dice shows it.
    neglected = {
        name: scores
        for name, scores in per_class.items()
        if (scores["support"] or 0) >= _FEWEST_TO_JUDGE
        and scores["recall"] < 0.2
        and (scores["tp"] or 0) + (scores["fp"] or 0) < scores["support"] / 3
    }
    rows = sum(scores["support"] for scores in neglected.values())
    if not neglected or (
        len(neglected) < _SHARE_OF_CLASSES * len(per_class)
        and rows < _SHARE_OF_ROWS * test["num_examples"]
    ):
        return
    name, scores = min(neglected.items(), key=lambda item: item[1]["recall"])
    remedies = ["--threshold=f1 or --threshold=recall:0.8"] * bool(task.decided_classes)
    if task.label_kind == "class":
        remedies += ["--class_weights=balanced"]
        if task.decided_classes and name != str(task.decided_classes[0]):
            remedies[0] += f" with --positive_class={name}"
    log.warning(
        "The model all but never predicts %s: of the %d test rows of %r it finds %s (recall %.2f). "
        "If those matter, try %s.",
        listing(neglected), scores["support"], name,
        "a few" if scores["tp"] is None else scores["tp"], scores["recall"], ", or ".join(remedies),
    )  # fmt: skip
