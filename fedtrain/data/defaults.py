"""Resolves the options whose defaults follow from the data, or from the run of a --warm_start."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from fedtrain.config import DEFAULTS, Config
from fedtrain.config.options import flag_text
from fedtrain.config.scopes import LEARNING_RATES, MODEL_OF_TASK, MODELS, SEQUENCE_MODELS
from fedtrain.data import builtin
from fedtrain.data.examples import Examples, Table
from fedtrain.data.readers import libsvm
from fedtrain.data.schema import Schema, TextEncoder
from fedtrain.data.tables import sentences, texts
from fedtrain.data.tables.hub import HubEncoder
from fedtrain.errors import UserError
from fedtrain.system import kernels
from fedtrain.system.overrides import overridable
from fedtrain.tasks.label_statistics import are_numeric

TEST_FRACTION = 0.2
CLIENTS = 10  # A simulation has so many clients, and so many of them in a round.
# These shape the model's input, so a warm start must have them as the earlier run did.
_INHERITED = ("window", "tokens", "sequence_length")


def before_reading(config: Config, earlier: Schema | None) -> Config:
    """Fills in a built-in set's label, and what the `earlier` schema of a warm start implies."""
    if isinstance(config.data, str) and config.data in builtin.LABELS:
        config = _with_format_defaults(config, {"label": builtin.LABELS[config.data]})
    return continuing(config, earlier) if earlier else config


def continuing(config: Config, earlier: Schema) -> Config:
    """Fills unset options from a warm start's schema, and refuses those that conflict with it."""
    had = earlier.reading
    for name in _INHERITED:
        if getattr(config, name) not in (None, had.get(name)):
            was = f"--{name}={had[name]}" if name in had else f"no --{name}"
            raise UserError(
                f"The --warm_start run had {was}, and its encoding stays; give the same."
            )
    if config.calendar and earlier.given_columns == earlier.columns:
        raise UserError(
            "The --warm_start run had no --calendar, and its encoding stays. Remove it."
        )
    if earlier.window and not config.window:
        raise UserError(
            f"The --warm_start run is a forecast; give --window={had['window']} and "
            f"--time_column={flag_text(had['time_column'])} again."
        )
    implied = {name: had[name] for name in _INHERITED if name in had}
    if earlier.task.continues_text and config.label is None:
        implied |= {"task": earlier.task.name, "text_columns": tuple(had["text_columns"])}
    elif not (config.continues_text or config.reconstructs):
        implied["label"] = had["label"]
    if earlier.task.name in MODEL_OF_TASK and config.label in (None, had["label"]):
        implied["task"] = earlier.task.name
    if (
        earlier.task.second_column
        and config.task == "auto"
        and config.label in (None, had["label"])
    ):
        names = ("event_column", "event_value", "exposure_column")
        implied |= {"task": earlier.task.name} | {name: had.get(name) for name in names}
    return _filled(config, implied)


def after_reading(config: Config, source: Examples | Table, earlier: Schema | None) -> Config:
    """Fills in the options that the file's format implies, such as the label's column."""
    if isinstance(source, Examples):
        return config
    implied = dict(source.defaults)
    if source.absent_is_zero:
        implied["label"] = libsvm.LABEL
    if config.continues_text:
        implied.pop("label", None)
    config = _with_format_defaults(config, implied)
    if earlier and not earlier.tokenizer and config.continues_text:
        raise UserError("The --warm_start run did not read tokens, which --task=next_token needs.")
    return for_a_table(config)


def _with_format_defaults(config: Config, implied: dict[str, object]) -> Config:
    """Fills in what the data implies. A reconstruction leaves out the column of its labels."""
    if not (config.reconstructs and "label" in implied):
        return _filled(config, implied)
    ignored = tuple(dict.fromkeys((*config.ignore_columns, str(implied.pop("label")))))
    return dataclasses.replace(_filled(config, implied), ignore_columns=ignored)


def for_a_table(config: Config) -> Config:
    """Resolves --tokens and --sequence_length, with which a sequence model reads a text."""
    if config.continues_text:
        config = config.with_defaults(tokens="chars")
    elif config.model in SEQUENCE_MODELS:
        config = config.with_defaults(tokens="words")
    if not config.tokens:
        return config
    if config.model in MODELS and config.model not in SEQUENCE_MODELS and config.model_fn is None:
        raise UserError(
            f"--model={config.model} cannot read tokens; use {', '.join(SEQUENCE_MODELS)} or your "
            "own."
        )
    return config.with_defaults(
        sequence_length=texts.default_length(config.tokens, config.continues_text)
    )


def after_typing(config: Config, examples: Examples, task: str, has_test_set: bool) -> Config:
    """Refuses options that the data makes pointless, and then applies `with_task`."""
    for name in ("test_fraction", "test_clients", "folds"):
        if has_test_set and getattr(config, name):
            raise UserError(f"--{name} would be ignored: there is a test set. Remove it.")
    flag = "--model_fn" if config.model_fn else "--step_fn" if config.step_fn else None
    if flag and examples.weights is not None:
        raise UserError(f"The data's weights w would be ignored: {flag} has its own loss.")
    if flag and are_numeric(examples.labels) and np.isnan(examples.labels[examples.rows]).any():
        raise UserError(f"Some rows lack one of the labels, which {flag} cannot take; remove them.")
    return with_task(config, task, has_test_set)


def with_task(config: Config, task: str, has_test_set: bool) -> Config:
    """Sets the task, and the default --test_fraction: 0 if the test comes from elsewhere."""
    return dataclasses.replace(config, task=task).with_defaults(
        test_fraction=0.0 if has_test_set else test_share(config)
    )


def test_share(config: Config) -> float:
    """Returns the --test_fraction for data that brings no test set."""
    is_wanted = not config.is_exact_fit or config.split != "rows"
    default = TEST_FRACTION * (is_wanted and not (config.test_clients or config.folds))
    return default if config.test_fraction is None else config.test_fraction


def with_cohort_size(config: Config, population: int) -> Config:
    usual = population if config.protects_rows else min(CLIENTS, population)
    config = config.with_defaults(clients_per_round=usual)
    if config.clients_per_round > population:
        raise UserError(
            f"--clients_per_round is {config.clients_per_round}, but there are only "
            f"{population} clients; lower it."
        )
    return config


def text_encoder_of(config: Config) -> TextEncoder | None:
    if config.text_encoder is None:
        return None
    return TextEncoder(config.text_encoder, config.text_revision or "", config.text_pooling or "")


@overridable
def with_pinned_encoder(config: Config) -> Config:
    """Pins a Hugging Face model to its present commit and its own pooling."""
    if config.text_encoder is None:
        return config
    encoder = sentences.load(
        config.text_encoder, config.text_revision or "", config.text_pooling or "auto"
    )
    if isinstance(encoder, HubEncoder):
        return dataclasses.replace(
            config, text_revision=encoder.revision or None, text_pooling=encoder.pooling
        )
    if config.text_revision or config.text_pooling:
        raise UserError(
            "--text_revision and --text_pooling would be ignored: a SavedModel has neither."
        )
    return config


def with_step_size(config: Config, schema: Schema) -> Config:
    """Resolves --learning_rate, --clip_norm and --stability_guard.

    The guard cancels the learning rate, so it is on only where the default rate could diverge. It
    is made for standardised columns, so arrays and tokens go without it.
    """
    if config.is_exact_fit:
        return config
    has_columns = schema.is_table and not schema.tokenizer
    if config.stability_guard and not has_columns:
        raise UserError(
            "--stability_guard is for a table's columns, not arrays or tokens. Remove it."
        )
    is_given = config.learning_rate is not None or config.clip_norm is not None
    return config.with_defaults(
        stability_guard=has_columns and not is_given and _has_unbounded_gradients(config, schema),
        learning_rate=LEARNING_RATES[config.optimizer],
        clip_norm=0.0,
    )


def _has_unbounded_gradients(config: Config, schema: Schema) -> bool:
    if config.loss is None:
        return schema.task.has_unbounded_gradients
    kernels.choose_kernels(config.model, schema.input_shape)  # That must precede TensorFlow.
    from fedtrain.tasks.losses import has_unbounded_gradients

    return has_unbounded_gradients(schema.task, config.loss)


def _filled(config: Config, implied: dict[str, Any]) -> Config:
    unset = {name: v for name, v in implied.items() if getattr(config, name) == DEFAULTS[name]}
    return dataclasses.replace(config, **unset)
