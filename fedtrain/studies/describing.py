"""Describes the rows of a federation, and writes the folder of `describe`."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from fedtrain import tasks
from fedtrain.config import Config
from fedtrain.config.options import flag_text
from fedtrain.errors import UserError
from fedtrain.federation import description, groups, life_tables, participants
from fedtrain.federation.base import DataTypes, Federation
from fedtrain.federation.private import description as noisy_description
from fedtrain.reports import description_page
from fedtrain.reports.description_page import Description
from fedtrain.runs import spreadsheet, storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.studies.folders import check_folder
from fedtrain.tasks import small_counts

log = logging.getLogger(__name__)

_TABLE, _SURVIVAL, _REPORT, _SUMMARY = FILES = (
    "description.csv", "survival.csv", "report.html", "description.json",
)  # fmt: skip


def config_from(options: Mapping[str, object], group_by: str | None) -> Config:
    """Returns the config under which all rows are read as one part, without a label."""
    if options.get("event_column") and not options.get("label"):
        raise UserError("--event_column needs --label, the column with the times.")
    if options.get("partition", "files") != "files":
        raise UserError("describe takes only --partition=files, since it deals no rows. Remove it.")
    config = Config.from_options(**options, validation_fraction=0, test_fraction=0)
    if config.protects_clients:
        raise UserError("describe has no updates to add noise to; set --privacy_unit=row.")
    if config.protects_rows and config.event_column:
        raise UserError("Cannot combine --privacy_unit=row with --event_column. Remove one.")
    task = tasks.USUAL["numbers"] if config.task == "auto" else config.task
    return dataclasses.replace(config, task=task, purpose="describe", group_by=group_by)


def describe(config: Config, federation: Federation, asked: Mapping[str, object]) -> Description:
    """Asks all the questions anew, so the same command repeats a description that was cut off.

    Args:
      config: what `config_from` gave.
      federation: the clients.
      asked: the options that the user gave. A folder is used again only for the same.
    """
    settings = {
        name: flag_text(value)
        for name, value in asked.items()
        if isinstance(value, str | int | float | tuple | list)
    }
    run = RunDirectory(config.run_dir) if config.run_dir else None
    if run:
        _check_same_description(run.path, settings)
    # Sites repeat their noisy answers at no cost, but here they would get new noise.
    if run and config.protects_rows and federation.has_rows and (run.path / _SUMMARY).exists():
        raise UserError(
            f"{run.path} holds this description already. Another would spend the budget again; if "
            "that is meant, choose a new --run_dir."
        )
    with federation.connected():
        federation.resume(config, None, run if config.protects_rows else None)
        types, _ = federation.type_rows(config, None)
        config, survival = federation.config, None
        if config.protects_rows:
            table, rows, privacy = noisy_description.describe(federation, types)
            own = {"min_count": 1, "rows": rows, "flow": None, "privacy": privacy}
        else:
            found, sizes = groups.find(federation, "train")
            table = description.describe(federation, types, found)
            survival = _survival(federation, types, table, found) if config.event_column else None
            own = _counted(federation, found, sizes)
        summary = {
            "settings": settings,
            "label": config.label,
            "group_by": config.group_by,
            **own,
            "identifiers": list(types.identifiers),
            "warnings": list(dict.fromkeys(warning.text for warning in federation.warnings)),
        }
        folder = (run or RunDirectory.new("describe")).path
        result = Description(folder, table, survival, summary)
        with spreadsheet.writing(folder / _TABLE):
            spreadsheet.write_csv(folder / _TABLE, table)
            if survival is not None:
                spreadsheet.write_csv(folder / _SURVIVAL, survival)
            description_page.write(folder / _REPORT, result)
            storage.write_json(folder / _SUMMARY, summary)
        federation.end()
    return result


def _counted(
    federation: Federation, found: groups.Groups, sizes: groups.GroupSizes
) -> dict[str, object]:
    is_withheld = small_counts.to_withhold(sizes.rows, sizes.subjects, federation.min_count)
    rows = [None if hidden else n for n, hidden in zip(sizes.rows.tolist(), is_withheld)]
    return {
        "min_count": federation.min_count,
        "rows": {"": int(sizes.rows.sum()), **dict(zip(found.names, rows))},
        "flow": participants.count(federation, found),
        "privacy": None,
    }


def _check_same_description(folder: Path, settings: Mapping[str, str]) -> None:
    check_folder(folder, FILES, "--run_dir")
    stored = (
        storage.read_json(folder / _SUMMARY)["settings"]
        if (folder / _SUMMARY).exists()
        else settings
    )
    if changed := sorted(n for n in {*stored, *settings} if stored.get(n) != settings.get(n)):
        raise UserError(
            f"{folder} holds a description with another --{changed[0]}; choose a new --run_dir."
        )


def _survival(
    federation: Federation, types: DataTypes, table: pd.DataFrame, found: groups.Groups
) -> pd.DataFrame:
    config = federation.config
    for flag, name in (("--label", config.label), ("--event_column", config.event_column)):
        if name not in types.columns:
            raise UserError(f"{flag} names {name!r}, which is not among the described columns.")
    if types.columns[str(config.label)].kind != "number":
        raise UserError(f"--label must hold times as numbers, and {config.label!r} does not.")
    typical = table[table.column == config.label]["mean"].iloc[0]
    curves = life_tables.survival_curves(federation, 1.0 if pd.isna(typical) else typical, found)
    if not len(curves):
        log.warning("There are too few events for a survival curve.")
    return curves
