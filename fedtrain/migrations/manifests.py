"""Brings the settings of a run that an earlier release stored up to today's format, in memory.

A run states every setting that it has. When an option is added, the step for the format before it
fills in the value under which the older runs were trained. The files stay as they are.
"""

from __future__ import annotations

import dataclasses
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from fedtrain.runs import storage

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


def continue_data(federation, stored_digest: str) -> None:  # type: ignore[no-untyped-def]  # noqa: ANN001
    """Takes the data of a run of format 1 or 2 as it is read today, and makes it as it was."""
    data, client = federation.data, federation.pooled
    columns = tuple(
        dataclasses.replace(c, words=_WORDS_OF_FORMAT_2) if c.kind == "text" else c
        for c in data.schema.columns
    )
    digest = federation.study.fingerprint
    if digest != stored_digest:  # Under pandas 2, the digest told -0.0 from 0.0.
        for part in (data.examples, data.test_examples):
            digest = digest.replace(part.fingerprint(), part.fingerprint(keeps_signs=True))
    federation.schema = client.schema = dataclasses.replace(data.schema, columns=columns)
    client.data = dataclasses.replace(data, schema=client.schema)
    federation.study = dataclasses.replace(federation.study, fingerprint=digest)


def site_folder(path: Path, studies: Path) -> list[str]:
    """Gives each study of a site's folder a place under `studies`, and keeps the originals.

    Format 2 had one export, which the next study replaced, and sent digests without a key.

    Returns:
      The digests that its audit log shows as sent.
    """
    if not studies.exists():
        with storage.replacing_folder(studies) as partial:
            for states in path.glob("states/*"):
                shutil.copytree(states, partial / states.name / "states")
            if (path / "export").exists():
                shutil.copytree(path / "export", partial / "earlier/export")
    return sorted({*re.findall(r'"digest": "([0-9a-f]{64})"', (path / "audit.jsonl").read_text())})
