"""Parses a command line with absl, without touching the global flags of a host program."""

from __future__ import annotations

import dataclasses
from pathlib import PurePath
from typing import Any, cast

from absl import flags

from fedtrain.config import OPTIONS, options, sites
from fedtrain.config.common import READING_OPTIONS
from fedtrain.config.options import Option
from fedtrain.errors import UserError, suggestion
from fedtrain.migrations.manifests import flagfile_line

# Flags that steer a command but are no part of a run's Config.
COMMAND_FLAGS = {
    "json": Option(options.boolean, "Print the result as JSON, and nothing else on stdout."),
    "output": Option(
        options.text,
        "For predict, the CSV file to write, or an .npy file for masks; default: stdout. For "
        "export, the model's file. For evaluate, a folder for the summary, the clients' results "
        "and a report. For compare, a .csv, .tex, .md, .png, .pdf, .svg or .html file, or a "
        "folder.",
    ),
    "keep_columns": Option(
        options.text, "For predict, input columns to copy in front of the predictions."
    ),
    "at_times": options.AT_TIMES,
    "group_by": Option(
        options.text, "For describe and evaluate, a column by whose values they also report."
    ),
    "format": Option(options.text, "For export, keras, onnx or tflite."),
    "grid": Option(
        options.text,
        "For sweep, FLAG=VALUE,VALUE; give it once for each flag. A value that holds commas stands "
        "in double quotes.",
    ),
    "settings": Option(
        options.text,
        "For sweep, flagfiles, each of which is one setting with the file's name. Each runs at "
        "every point of --grid.",
    ),
    "pivot": Option(
        options.text, "For compare, the flags whose values go across the table, such as partition."
    ),
    "columns": Option(
        options.text, "For compare, the figures to show, such as test_accuracy,worst_tenth,bytes."
    ),
    "target": Option(
        options.text,
        "For compare, METRIC:VALUE. It adds the rounds, bytes and simulated time until a "
        "validation first reached that.",
    ),
    "plot": Option(
        options.text, "For compare, the curves to draw, such as validation_accuracy,train_loss."
    ),
    "x_axis": Option(
        options.text, "For compare, what the curves are drawn against: rounds, bytes or clock."
    ),
    "help": Option(options.boolean, "Show this help."),
    "version": Option(options.boolean, "Show the version."),
}


@dataclasses.dataclass(frozen=True)
class Command:
    help: str
    flags: tuple[str, ...]
    required: tuple[str, ...] = ()


COMMANDS = {
    "train": Command("Train a model, or resume a run. The default.", (*OPTIONS, "json")),
    "describe": Command(
        "Write Table 1, missing values and distributions by client, of --data or --federation.",
        ("data", *sites.DESCRIBE_OPTIONS, "group_by", *sites.SERVE_OPTIONS),
    ),
    "evaluate": Command(
        "Score a run's model on all the rows of --data or --federation.",
        (
            "run_dir",
            "data",
            *sites.EVALUATE_OPTIONS,
            "group_by",
            "output",
            "json",
            "model",
            *sites.SERVE_OPTIONS,
        ),
        required=("run_dir",),
    ),  # fmt: skip
    "predict": Command(
        "Write a run's predictions as CSV.",
        ("run_dir", "data", "output", "keep_columns", "at_times", *READING_OPTIONS),
        required=("run_dir", "data"),
    ),
    "export": Command(
        "Write a run's model to --output as Keras, ONNX or TFLite, and check it.",
        ("run_dir", "format", "output", "model"),
        required=("run_dir", "format", "output"),
    ),
    "sweep": Command(
        "Train every combination of --settings and --grid under --run_dir, and rank them.",
        (*OPTIONS, "grid", "settings", "json", *sites.SERVE_OPTIONS),
    ),
    "compare": Command(
        "Tabulate the run directories, or folders of them, that follow the command.",
        ("output", "select_by", "pivot", "columns", "target", "plot", "x_axis", "json"),
    ),
    "invite": Command(
        "Make a federation of real sites, with an invitation file for each; or add or revoke some.",
        sites.INVITE_OPTIONS,
        required=("federation",),
    ),
    "serve": Command(
        "Train across the sites of --federation, which keep their rows. It takes train's flags, "
        "except those about files.",
        (*OPTIONS, *sites.SERVE_OPTIONS, "json"),
        required=("federation",),
    ),
    "join": Command(
        "Take part in a study as one site, with --invitation and --data.",
        (*sites.JOIN_OPTIONS, *sites.SITES_OWN_OPTIONS),
        required=("invitation", "data"),
    ),
}


@dataclasses.dataclass(frozen=True)
class Request:
    """A command with the flags that the user set.

    Attributes:
      options: the flags that belong to `Config` or `SiteSettings`, still as text.
      extras: the flags that belong to `COMMAND_FLAGS`.
    """

    command: str
    options: dict[str, Any]
    extras: dict[str, Any]
    paths: tuple[str, ...] = ()


def _read(argv: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the flags that are set, and the other words."""
    values = _define()
    try:
        lines = values.read_flags_from_files(argv)
        lines = [new for old in lines for new in ([old] if old in argv else flagfile_line(old))]
        arguments = map(options.plain_argument, lines)
        words = values(["fedtrain", *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        hint = suggestion(f"--{error.flagname}", [f"--{name}" for name in values])
        raise UserError(f"Unknown flag --{error.flagname}.{hint or ' See --help.'}") from None
    except (flags.Error, UnicodeError) as error:
        raise UserError(str(error).removeprefix("ERROR:: ")) from None
    return {
        flag.name: flag.value for flag in (values[name] for name in values) if flag.present
    }, words


def parse(argv: list[str]) -> Request:
    given, words = _read(argv)
    for name in ("help", "version"):
        if given.pop(name, False):
            return Request(name, {}, {})
    name, *rest = words or ["train"]
    if name not in COMMANDS:
        raise UserError(
            f"Unknown command {name!r}: use {', '.join(COMMANDS)}. Flags start with --, and a "
            f"glob needs quotes.{suggestion(name, COMMANDS)}"
        )
    if rest and name != "compare":
        raise UserError(f"Unexpected {rest[0]!r}: flags start with --, and a glob needs quotes.")
    for flag in given:
        if flag not in COMMANDS[name].flags:
            raise UserError(f"--{flag} would be ignored by {name}. Remove it.")
    for flag in COMMANDS[name].required:
        if flag not in given:
            raise UserError(f"{name} needs --{flag}.")
    if name == "sweep" and not given.keys() & {"grid", "folds", "settings"}:
        raise UserError("sweep needs --grid or --settings.")
    extras = {flag: given.pop(flag) for flag in COMMAND_FLAGS if flag in given}
    if "grid" in extras:
        extras["grid"] = _grid(extras["grid"])
    if "settings" in extras:
        extras["settings"] = list(map(_setting, options.names(extras["settings"])))
    return Request(name, given, extras, tuple(rest))


def _setting(path: str) -> dict[str, object]:
    given, words = _read([f"--flagfile={path}"])
    for other in (*words, *(f"--{name}" for name in given if name not in OPTIONS)):
        raise UserError(f"--settings: {path} has {other!r}, which is no flag of a run. Remove it.")
    return {**given, "name": PurePath(path).stem}


def _grid(axes: list[str]) -> dict[str, tuple[str, ...]]:
    grid = {}
    for name, _, values in (axis.removeprefix("--").partition("=") for axis in axes):
        if name in grid:
            raise UserError(f"--grid names {name} twice; list all its values in one.")
        grid[name] = cast(tuple[str, ...], Option(options.names, "").checked("grid", values))
    return grid


def _define() -> flags.FlagValues:
    values = flags.FlagValues()
    for name, option in {**OPTIONS, **sites.SITE_OPTIONS, **COMMAND_FLAGS}.items():
        define = flags.DEFINE_boolean if option.convert is options.boolean else flags.DEFINE_string
        define = flags.DEFINE_multi_string if name == "grid" else define
        short = {"short_name": "h"} if name == "help" else {}
        define(name, None, option.help, flag_values=values, **short)
    return values
