"""Brings the settings of a run that an earlier release stored up to today's format, in memory.

A run states every setting that it has. When an option is added, the step for the format before it
fills in the value under which the older runs were trained. The files stay as they are.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from fedtrain.data.schema import Schema

Settings = dict[str, object]

_WORDS_OF_FORMAT_2 = 256  # It read no more of a text.


def settings_of(stored: Mapping[str, object], version: int) -> Settings:
    """Returns the settings of run.json, or the options of summary.json, with none missing."""
    settings = dict(stored)
    for step in (_from_format_1, _from_format_2)[version - 1 :]:
        settings = step(settings)
    return settings


def _from_format_1(settings: Settings) -> Settings:
    """Of the options that format 2 added, the others are unset by default."""
    return {"calendar": False, **settings}


def _from_format_2(settings: Settings) -> Settings:
    """Format 2 left clip_norm unset on a table, which stood for the stability guard."""
    return {"stability_guard": "clip_norm" not in settings, "clip_norm": 0.0, **settings}


def had_noise_from_seed(manifest: Mapping[str, object], version: int) -> bool:
    """Whether a private run's first rounds drew their noise from --seed, which is no secret.

    Up to format 2 every simulation did. A run across sites, which has an agreement, never has.
    """
    return version <= 2 and "agreement" not in manifest


def schema_to_continue(schema: Schema, version: int) -> Schema:
    """Takes the schema that today's release makes of a stored run's data, and returns the run's."""
    if version > 2:
        return schema
    columns = (
        dataclasses.replace(c, words=_WORDS_OF_FORMAT_2) if c.kind == "text" else c
        for c in schema.columns
    )
    return dataclasses.replace(schema, columns=tuple(columns))
