"""Brings the settings of a run that an earlier release stored up to today's format, in memory.

A run states every setting that it has. When an option is added, the step for the format before it
fills in the value under which the older runs were trained. The files stay as they are.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedtrain.data.dataset import Dataset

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


def data_to_continue(data: Dataset, stored_digest: str) -> Dataset:
    """Takes the data of a run of format 1 or 2 as it is read today, and returns it as it was."""
    columns = tuple(
        dataclasses.replace(c, words=_WORDS_OF_FORMAT_2) if c.kind == "text" else c
        for c in data.schema.columns
    )
    digest = data.fingerprint
    if digest != stored_digest:  # Under pandas 2, the digest told -0.0 from 0.0.
        for part in (data.examples, data.test_examples):
            digest = digest.replace(part.fingerprint(), part.fingerprint(keeps_signs=True))
    schema = dataclasses.replace(data.schema, columns=columns)
    return dataclasses.replace(data, schema=schema, fingerprint=digest)
