"""Finds options that are invalid or contradict each other, whatever the data is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedtrain.config.scopes import (
    AGGREGATORS,
    MODEL_OF_TASK,
    MODELS,
    SEQUENCE_MODELS,
    TASK_OF_COLUMN,
)
from fedtrain.errors import suggestion

if TYPE_CHECKING:
    from fedtrain.config import Config


def problems(config: Config) -> Iterator[str]:
    """Yields an error message for each problem with the options."""
    model, aggregator = config.model, config.aggregator
    if not (callable(model) or model in MODELS or ":" in str(model)):
        yield (
            f"Unknown --model {model!r}: use {', '.join(MODELS)} or FILE.py:FUNCTION."
            + suggestion(str(model), MODELS)
        )
    if not (callable(aggregator) or aggregator in AGGREGATORS or ":" in str(aggregator)):
        yield (
            f"--aggregator must be one of {', '.join(AGGREGATORS)} or FILE.py:FUNCTION, not "
            f"{aggregator!r}.{suggestion(str(aggregator), AGGREGATORS)}"
        )
    if config.is_exact_fit and model != "linear":
        yield "--backend=newton fits only --model=linear. Remove --model, or see --num_buckets."
    if config.is_exact_fit and (config.continues_text or config.task in MODEL_OF_TASK):
        yield f"--backend=newton cannot fit --task={config.task}; use another backend."
    if config.window and config.task in (*TASK_OF_COLUMN.values(), *MODEL_OF_TASK):
        yield f"--window cannot forecast with --task={config.task}; remove one."
    if config.validation_share + (config.test_fraction or 0) >= 1:
        yield "--validation_fraction and --test_fraction leave nothing to train on; lower them."
    if config.early_stopping and (not config.validation_fraction or config.eval_every == 0):
        yield "--early_stopping needs --validation_fraction and --eval_every above 0."
    if config.label is not None and config.label == config.client_column:
        yield f"--label and --client_column both name {config.label!r}; change one."
    yield from _of_splits(config)
    yield from _of_sequences(config)
    yield from _of_reconstruction(config)
    if config.threshold and config.threshold[0].isalpha() and not config.validation_fraction:
        yield f"--threshold={config.threshold} needs validation rows to be chosen on."
    if config.select_by and not config.validation_fraction:
        yield "--select_by needs validation rows; raise --validation_fraction."
    for name in ("model_fn", "step_fn"):
        if config.weight_column and getattr(config, name):
            yield f"--weight_column would be ignored: --{name} has its own loss. Remove one."


def _of_splits(config: Config) -> Iterator[str]:
    if (config.window or config.split == "time") and not config.time_column:
        yield f"{'--window' if config.window else '--split=time'} needs --time_column."
    if config.subject_column and config.window:
        yield (
            "--subject_column would not hold: a --window runs over all the rows of a client. Make "
            "each subject a client with --client_column and --split=clients instead."
        )
    if config.folds and config.test_clients:
        yield "--folds and --test_clients both choose the test set; remove one."
    if config.test_fraction and (config.folds or config.test_clients):
        chooser = "--folds" if config.folds else "--test_clients"
        yield f"--test_fraction would be ignored: {chooser} chooses the test set. Remove it."
    if config.folds and config.split == "time":
        yield (
            "--folds would train on rows that come after the test, which --split=time forbids; "
            "remove it, or set --split=clients."
        )
    if config.folds and (config.fold is None or config.fold >= config.folds):
        yield (
            f"--folds={config.folds} needs a --fold from 0 to {config.folds - 1}. To run them all, "
            "use the command sweep without --fold."
        )


def _of_sequences(config: Config) -> Iterator[str]:
    if config.text_encoder and (config.window or config.model in SEQUENCE_MODELS):
        other = "--window" if config.window else f"--model={config.model}"
        yield f"--text_encoder makes one vector of a text, which {other} cannot take; remove one."
    if not config.continues_text:
        return
    for name in ("label", "label_map", "window", "calendar", "categorical_columns", "text_encoder"):
        if getattr(config, name):
            yield f"--{name} would be ignored: --task=next_token has only its text. Remove it."
    if config.partition in ("dirichlet", "shards"):
        yield f"--partition={config.partition} deals by label, which --task=next_token has not."


def _of_reconstruction(config: Config) -> Iterator[str]:
    if not config.reconstructs:
        return
    task = f"--task={config.task}"
    if config.label or config.label_map:
        yield f"{task} has no label. Remove --label, and name its column in --ignore_columns."
    if config.partition in ("dirichlet", "shards"):
        yield f"--partition={config.partition} deals by label, which {task} has not."
    for name in ("tokens", "feature_columns", "crosses", "num_buckets", "embedding_width"):
        if getattr(config, name):
            yield f"{task} cannot give back the inputs that --{name} makes. Remove it."
