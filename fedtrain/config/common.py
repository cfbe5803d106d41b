"""Options of every backend."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from fedtrain.config.options import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    SEED,
    Range,
    Scope,
    boolean,
    integer,
    integers,
    name_or_names,
    names,
    number,
    option,
    pairs,
    separator,
    text,
    text_or_object,
    threshold_rule,
)
from fedtrain.config.scopes import (
    BACKENDS,
    HIDDEN_LAYERS,
    LEARNING_RATES,
    MODELS,
    PER_ROW,
    SGD,
    SYNTHETIC,
    TOKENS,
    given,
    unless,
    when,
)

# These say how the cells of a file are to be read.
READING_OPTIONS = (
    "encoding", "separator", "column_names", "decimal", "date_order", "first_year",
    "missing_values", "sheet", "accept_differences", "query",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RunSettings:
    """Run"""

    backend: str = option(
        "fedavg", text, "How to train. newton fits a regression exactly.", choices=BACKENDS
    )
    run_dir: str | None = option(
        None, text,
        "Folder for records, checkpoints and the export. The same command on the same folder "
        "resumes. Default: a new folder under runs/.",
        may_change=True,
    )  # fmt: skip
    seed: int = option(
        0, integer,
        "Seed of the weights, sampling, shuffling and dropout, but not of a private run's noise "
        "and sampling.",
        within=SEED,
    )  # fmt: skip
    data_seed: int = option(
        None, integer, "Seed of the data's draw, split and partition. Default: --seed.", within=SEED
    )
    eval_every: int = option(
        None, integer,
        "Rounds or steps between validations; 0 validates at the end only. Default: 10 rounds "
        "or 500 steps.",
        within=NOT_NEGATIVE, scopes=(SGD,), may_change=True,
    )  # fmt: skip
    record_confusion_matrix: bool = option(
        True, boolean,
        "Keep the confusion matrix in each validation record. Otherwise only the summary has it.",
        may_change=True,
    )  # fmt: skip
    early_stopping: int = option(
        0, integer,
        "Stop after this many validations without a better --select_by, and export the best model; "
        "0 never stops.",
        within=NOT_NEGATIVE, scopes=(SGD,),
    )  # fmt: skip
    select_by: str | None = option(
        None, text,
        "The validation metric for early stopping and for ranking runs. One from --metrics is "
        "NAME:max or NAME:min. Default: the loss for stopping, and accuracy or the like for "
        "ranking.",
    )  # fmt: skip
    checkpoint_every: int = option(
        None, integer,
        "Rounds or steps between checkpoints; 0 saves at the end only. Default: 10 rounds or "
        "500 steps.",
        within=NOT_NEGATIVE, scopes=(SGD,), may_change=True,
    )  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DataSettings:
    """Data"""

    data: object = option(
        "synthetic", text_or_object,
        "A file, folder or glob, or a built-in set: synthetic, iris, digits, wine, "
        "breast_cancer, diabetes.",
    )  # fmt: skip
    test_data: object = option(
        None, text_or_object, "Test examples, in place of a share split off --data."
    )
    validation_data: object = option(
        None, text_or_object, "Validation examples, in place of a share split off --data."
    )
    label: str | None = option(
        None, name_or_names, "The column to predict, or several with commas between them."
    )
    event_column: str | None = option(
        None, text,
        "The column that says whether the time in --label ended in the event, or was censored.",
        scopes=(when("task", "survival"),),
    )  # fmt: skip
    event_value: str | None = option(
        None, text, "The value of --event_column that stands for the event. Default: 1 or true.",
        scopes=(given("event_column"),),
    )  # fmt: skip
    exposure_column: str | None = option(
        None, text, "The column with the time or the population over which each count arose.",
        scopes=(when("task", "counts"),),
    )  # fmt: skip
    weight_column: str | None = option(
        None, text, "The column with each row's weight in the loss. It is never a feature."
    )
    subject_column: str | None = option(
        None, text,
        "The column that says who each row is about, such as a patient's number. A subject's rows "
        "stay in one part of the split, and a site's --min_count counts subjects. It is never a "
        "feature.",
    )  # fmt: skip
    task: str = option(
        "auto", text,
        "auto classifies text, booleans, one-hot rows, class folders and up to 100 repeating whole "
        "numbers. Several label columns are multilabel if all are binary. --event_column means "
        "survival, and --exposure_column counts.",
        choices=(
            "auto", "classification", "regression", "multilabel", "next_token", "survival",
            "counts", "segmentation", "reconstruction",
        ),
    )  # fmt: skip
    validation_fraction: float = option(
        0.1, number, "Share of the examples held out for validation. Under newton it is 0.",
        within=FRACTION, scopes=(unless("validation_data"),),
    )  # fmt: skip
    test_fraction: float = option(
        None, number,
        "Share of the examples held out for the test. Default: 0.2, or 0 where the data brings "
        "a test set, and under newton without a --split.",
        within=FRACTION,
    )  # fmt: skip
    split: str = option(
        "rows", text,
        "Hold out single rows, whole clients, or each client's latest rows by --time_column. With "
        "--window the default is time.",
        choices=("rows", "clients", "time"),
    )  # fmt: skip
    test_clients: tuple[str, ...] = option(
        (), names, "Clients whose rows are the test set.", scopes=(unless("test_data"),)
    )
    folds: int | None = option(
        None, integer, "Cut the data into this many folds, of which --fold is the test set.",
        within=Range("2 or more", lambda folds: folds >= 2), scopes=(unless("test_data"),),
    )  # fmt: skip
    fold: int | None = option(
        None, integer, "The fold to test on, from 0. Without it, sweep takes each in turn.",
        within=NOT_NEGATIVE, scopes=(given("folds"),),
    )  # fmt: skip
    query: str | None = option(
        None, text,
        "A DuckDB SELECT on the table data, which renames, recodes, converts or filters the rows "
        "before anything else is done with them.",
    )  # fmt: skip
    ignore_columns: tuple[str, ...] = option((), names, "Columns to leave out of the features.")
    column_names: tuple[str, ...] = option((), names, "Names for a file that has no header.")
    categorical_columns: tuple[str, ...] = option(
        (), names, "Columns to treat as categories although they hold numbers, dates or prose."
    )
    numeric_columns: tuple[str, ...] = option(
        (), names, "Columns to treat as numbers although they look like identifiers or categories."
    )
    text_columns: tuple[str, ...] = option((), names, "Columns to treat as free text.")
    text_encoder: str | None = option(
        None, text,
        "A sentence encoder for text columns: a Hugging Face model with ONNX weights, or a "
        "SavedModel folder. Default: hashed words.",
        scopes=(SGD,),
    )  # fmt: skip
    text_revision: str | None = option(
        None, text,
        "The commit, tag or branch of a Hugging Face --text_encoder. Default: the latest, to which "
        "the run then keeps.",
        scopes=(given("text_encoder"), unless("warm_start")),
    )  # fmt: skip
    text_pooling: str | None = option(
        None, text,
        "Which of its tokens' vectors a Hugging Face --text_encoder takes for a text. Default: as "
        "the model says.",
        choices=("mean", "first", "max", "last"),
        scopes=(given("text_encoder"), unless("warm_start")),
    )  # fmt: skip
    encoding: str = option("utf-8", text, "Encoding of text files, such as cp1252 or utf-16.")
    separator: str | None = option(
        None, separator,
        "What stands between the cells of a text file: one character, tab, or spaces for runs of "
        "spaces. Default: found from the file.",
    )  # fmt: skip
    decimal: str = option(
        "auto", text, "The decimal mark, for files in which 1,234 could be read both ways.",
        choices=("auto", "point", "comma"),
    )  # fmt: skip
    date_order: str = option(
        "auto", text, "The order in dates, for files in which 01/02/2024 could be read both ways.",
        choices=("auto", "dmy", "mdy", "ymd"),
    )  # fmt: skip
    first_year: int | None = option(
        None, integer,
        "The first of the hundred years that a year of two digits can mean. Default: 1969, "
        "unless a date would then lie years ahead.",
        within=Range("from 100 to 9800", lambda year: 100 <= year <= 9800),
    )  # fmt: skip
    missing_values: tuple[str, ...] = option(
        (), names, "Further cells that count as missing in any column, such as -200,Infinity."
    )
    accept_differences: tuple[str, ...] = option(
        (), names,
        "Columns to use although their units are mixed, or their values are unlike those that the "
        "model was trained on. Arrays are called x.",
        may_change=True,
    )  # fmt: skip
    sheet: str | None = option(
        None, text, "The sheet to read. Default: the only one that has the label."
    )
    label_map: tuple[str, ...] = option(
        (), pairs, "Labels to rename or merge, as OLD:NEW,OLD:NEW. Others stay as they are."
    )
    positive_class: str | None = option(
        None, text, "The class of two that precision, recall and F1 describe. Default: the last."
    )
    threshold: str | None = option(
        None, threshold_rule,
        "The probability from which the positive class or a label is predicted: a number, or f1, "
        "recall:0.9 or precision:0.9 to choose it on the validation rows. Default: 0.5.",
    )  # fmt: skip
    input_shape: tuple[int, ...] = option(
        (),
        integers,
        "Shape to give each example of array data, such as 28,28,1. Images are resized to it.",
        within=POSITIVE,
    )
    synthetic_alpha: float = option(
        1.0, number, "How much the synthetic clients' models differ.",
        within=NOT_NEGATIVE, scopes=(SYNTHETIC,),
    )  # fmt: skip
    synthetic_beta: float = option(
        1.0, number, "How much the synthetic clients' features differ.",
        within=NOT_NEGATIVE, scopes=(SYNTHETIC,),
    )  # fmt: skip
    synthetic_iid: bool = option(
        False, boolean, "Give all synthetic clients one model and one distribution.",
        scopes=(SYNTHETIC,),
    )  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SequenceSettings:
    """Time and tokens"""

    time_column: tuple[str, ...] = option(
        (), names,
        "The column with each row's time, as a date or a number, or several that are named after "
        "its parts, such as year,month,day,hour.",
        scopes=(Scope("runs with --window or --split=time",
                      lambda c: bool(c.window) or c.split == "time"),),
    )  # fmt: skip
    window: int | None = option(
        None, integer, "Forecast the label from this many of a client's rows, label included.",
        within=POSITIVE, scopes=(SGD,),
    )  # fmt: skip
    ahead: int = option(
        1, integer, "How many rows after its window a forecast lies.",
        within=POSITIVE, scopes=(given("window"),),
    )  # fmt: skip
    calendar: bool = option(False, boolean, "Let each date also give its hour, weekday and month.")
    tokens: str | None = option(
        None, text,
        "Give the model its text as a sequence of these. Default: chars for --task=next_token, and "
        "otherwise words for a sequence model.",
        choices=("chars", "words"), scopes=(SGD, unless("window"), unless("text_encoder")),
    )  # fmt: skip
    sequence_length: int | None = option(
        None, integer,
        "Tokens in one example. Default: 80 chars or 20 words for --task=next_token, and otherwise "
        "200 or 50.",
        within=Range("2 or more", lambda length: length >= 2), scopes=(TOKENS, unless("window")),
    )  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ModelSettings:
    """Model"""

    model: str | Callable[..., object] = option(
        "linear", text_or_object,
        f"{', '.join(MODELS)}, or FILE.py:FUNCTION, where FUNCTION(input_shape, num_outputs) "
        "returns a Keras model that gives logits. --task=segmentation takes unet unless it is "
        "told otherwise, and --task=reconstruction autoencoder.",
        scopes=(unless("model_fn"),),
    )  # fmt: skip
    warm_start: str | None = option(
        None, text, "A finished run whose weights, encoding and classes to start from.",
        scopes=(SGD, unless("model_fn"),),
    )  # fmt: skip
    loss: str | Callable[..., object] | None = option(
        None, text_or_object,
        "FILE.py:FUNCTION, where FUNCTION(labels, outputs) gives each example's loss in "
        "TensorFlow. Default: cross-entropy, or the squared error.",
        scopes=(SGD, unless("model_fn"), unless("step_fn")),
    )  # fmt: skip
    metrics: str | Callable[..., object] | None = option(
        None, text_or_object,
        "FILE.py:FUNCTION, where FUNCTION(labels, predictions) gives a dict of further metrics in "
        "NumPy.",
    )  # fmt: skip
    hidden_units: tuple[int, ...] = option(
        None, integers,
        "Widths of the hidden layers. Default: 200,200; 512 for cnn; 64,64 for transformer; 64 for "
        "lstm and gru, or 256 with --task=next_token. For unet they are the filters of each level "
        "(16,32,64), and for autoencoder the encoder's widths down to the code.",
        within=POSITIVE, scopes=(HIDDEN_LAYERS,),
    )  # fmt: skip
    dropout: float = option(
        0.0, number, "Dropout rate after each hidden layer.",
        within=FRACTION, scopes=(HIDDEN_LAYERS,),
    )  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class OptimizerSettings:
    """Optimiser (the clients', under a federated backend)"""

    optimizer: str = option(
        None, text, "Default: sgd when federated, otherwise adagrad, or adam for a sequence model.",
        choices=tuple(LEARNING_RATES), scopes=(SGD,),
    )  # fmt: skip
    learning_rate: float = option(
        None, number,
        f"Default: {', '.join(f'{rate} for {name}' for name, rate in LEARNING_RATES.items())}. "
        "The sequence models have their own, and so has --privacy_unit=row.",
        within=POSITIVE, scopes=(SGD,),
    )  # fmt: skip
    schedule: str = option(
        "constant", text, "How the learning rate falls until --horizon.",
        choices=("constant", "cosine", "linear", "exponential"), scopes=(SGD,),
    )  # fmt: skip
    final_rate_share: float = option(
        0.01, number, "The share of the learning rate that is left at --horizon.",
        within=Range("above 0 and at most 1", lambda share: 0 < share <= 1),
        scopes=(when("schedule", "cosine", "linear", "exponential"),),
    )  # fmt: skip
    horizon: int = option(
        None, integer,
        "Rounds or steps that a schedule or --target_epsilon spans. Default: --rounds or --steps "
        "as the run first had it.",
        within=POSITIVE,
        scopes=(Scope("runs with --schedule, --target_epsilon or --privacy_unit=row",
                      lambda c: c.schedule != "constant" or bool(c.target_epsilon)
                      or PER_ROW.holds(c)),),
    )  # fmt: skip
    batch_size: int = option(
        None, integer,
        "Examples per step; 0 takes all. Default: 10 when federated, otherwise 64. Under "
        "--privacy_unit=row it is their expected number, and sets each client's sampling rate.",
        within=NOT_NEGATIVE, scopes=(SGD,),
    )  # fmt: skip
    shuffle: bool = option(
        True, boolean, "Visit the examples in a new order each epoch.", scopes=(SGD,)
    )
    clip_norm: float = option(
        None, number,
        "Largest norm of a batch's gradient, or under --privacy_unit=row of each row's; 0 does not "
        "clip. Default: 0, or 1 for a sequence model. Under --privacy_unit=row it follows from the "
        "number of columns.",
        within=NOT_NEGATIVE, scopes=(SGD,),
    )  # fmt: skip
    stability_guard: bool = option(
        None, boolean,
        "Shorten the steps that could diverge on a table. Default: true for a loss with unbounded "
        "gradients, as in regression, unless --learning_rate or --clip_norm is given.",
        scopes=(SGD,),
    )  # fmt: skip
    weight_decay: float = option(
        0.0, number, "Adds this multiple of each weight to its gradient.",
        within=NOT_NEGATIVE, scopes=(SGD,),
    )  # fmt: skip
    class_weights: tuple[str, ...] = option(
        (),
        names,
        "Weights in the loss: balanced, or CLASS:WEIGHT,CLASS:WEIGHT.",
        scopes=(
            SGD,
            unless("model_fn"),
        ),
    )
