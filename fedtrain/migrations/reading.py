"""Has the files of a stored run or export read as its own release read them.

Its weights fit those values, and a run is known by their digest. `format_1.py` and `format_2.py`
name functions that are marked `overridable`, and give the versions that take the place of today's.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import cast

from fedtrain.config import Config
from fedtrain.data.schema import Schema
from fedtrain.migrations import format_1, format_2
from fedtrain.migrations.exports import FORMAT_1, FORMAT_2
from fedtrain.system import overrides

_VALUES = {FORMAT_1: {**format_2.VALUES, **format_1.VALUES}, FORMAT_2: format_2.VALUES}


def for_model(schema: Schema) -> contextlib.AbstractContextManager[None]:
    """Returns the context in which data is read for an exported model, or its export is written."""
    return overrides.applied(_VALUES.get(schema.conventions, {}))


def for_warm_start(earlier: Schema | None) -> contextlib.AbstractContextManager[None]:
    """Returns the context in which a warm start reads its data. Only format 1 needs its own."""
    return overrides.applied({} if can_be_read_anew(earlier) else _VALUES[FORMAT_1])


def can_be_read_anew(earlier: Schema | None) -> bool:
    return not earlier or earlier.conventions != FORMAT_1


def for_run(manifest: Mapping[str, object]) -> contextlib.AbstractContextManager[None]:
    """Returns the context in which a stored run is resumed."""
    of_format_2 = {**format_2.VALUES, **format_2.ROWS, **format_2.digests(str(manifest["data"]))}
    by_version = {1: {**of_format_2, **format_1.VALUES, **format_1.ROWS}, 2: of_format_2}
    return overrides.applied(by_version.get(cast(int, manifest["format_version"]), {}))


def for_study(conventions: str) -> contextlib.AbstractContextManager[None]:
    """Returns the context in which a site answers for a run that has these conventions."""
    is_earlier = conventions == FORMAT_2
    return overrides.applied({**format_2.VALUES, **format_2.ROWS} if is_earlier else {})


def options_of_run(config: Config, manifest: Mapping[str, object]) -> Config:
    """Gives a run's command the defaults that only its own release had."""
    if manifest["format_version"] != 1:
        return config
    stored = cast(Mapping[str, object], manifest["settings"])
    return dataclasses.replace(
        config.with_defaults(clip_norm=stored["clip_norm"]),  # It clipped on a table by default.
        # It guessed the task from the numbers even where folders or one-hot rows name classes.
        task=str(stored["task"]) if config.task == "auto" else config.task,
        # Its sweeps left --partition out of a central backend's runs.
        partition=config.partition if config.federated else None,
    )
