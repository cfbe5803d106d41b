"""Expands a sweep's grid into runs, and names their folders."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import re
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from fedtrain.config import OPTIONS, Config, applies
from fedtrain.config.options import flag_text
from fedtrain.errors import UserError


def configs_by_folder(
    grid: Mapping[str, Iterable[object]], options: dict[str, Any]
) -> dict[str, Config]:
    """Returns each run's Config by its folder. Points that differ in no effective option merge."""
    axes = {}
    if options.get("folds") is not None and "fold" not in {*options, *grid}:
        folds = typing.cast(int, OPTIONS["folds"].checked("folds", options["folds"]))
        grid = {**grid, "fold": range(folds)}
    for name, values in grid.items():
        if name in options or name == "run_dir":
            raise UserError(f"--{name} cannot be both fixed and part of --grid; remove one.")
        is_several = isinstance(values, Iterable) and not isinstance(values, str)
        axes[name] = list(enumerate(values if is_several else [values]))
    if not axes or not all(axes.values()):
        raise UserError("Each --grid needs values, as in --grid=seed=0,1,2.")

    configs, used = {}, set()
    for point in itertools.product(*axes.values()):
        given = {**options, **{name: value for name, (_, value) in zip(axes, point, strict=True)}}
        config = Config.from_applicable(**given)
        if config.federated and config.engine == "auto" and config.tff_aggregator is None:
            config = dataclasses.replace(config, engine="compiled")
        used |= (in_effect := {name for name in given if applies(name, given)})
        parts = [
            f"{name}={_format_value(getattr(config, name), index)}"
            for name, (index, _) in zip(axes, point, strict=True)
            if name in in_effect
        ]
        configs[_folder_name(parts)] = config
    for name in (name for name in (*options, *axes) if name not in used):
        scopes = " and ".join(scope.description for scope in OPTIONS[name].scopes)
        raise UserError(f"Every run would ignore --{name}, which is for {scopes}. Remove it.")
    return configs


def _format_value(value: object, index: int) -> str:
    is_plain = all(
        isinstance(item, str | int | float | None)
        for item in (value if isinstance(value, tuple) else [value])
    )
    return flag_text(value) if is_plain else f"object{index}"


def _folder_name(parts: list[str]) -> str:
    """Names a run's folder after its options. The name is never a path, nor another run's."""
    name = "+".join(parts) or "default"
    safe = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[:160]
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return name if safe == name else f"{safe}-{digest}"
