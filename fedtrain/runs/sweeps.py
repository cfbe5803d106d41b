"""Expands a sweep's settings and grid into runs, and names their folders."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import re
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fedtrain.config import OPTIONS, Config, applies
from fedtrain.config.options import flag_text
from fedtrain.errors import UserError

Options = Mapping[str, object]
Grid = Mapping[str, Iterable[object]]
Settings = Sequence[Options] | Mapping[str, Options]


class SweptRun(typing.NamedTuple):
    """One run of a sweep.

    Attributes:
      setting: the name of its setting, if that has one.
      varied: the options that its setting or the grid gave.
    """

    config: Config
    setting: str
    varied: tuple[str, ...]


def runs_by_folder(grid: Grid, settings: Settings, options: Options) -> dict[str, SweptRun]:
    """Returns each setting at each point of the grid. Those with no effective difference merge."""
    runs, used, named = {}, set[str](), list(_named(settings))
    for number, (setting, own) in enumerate(named or [("", {})]):
        axes = _axes(grid, {**options, **own}, may_be_empty=bool(named))
        used_here = set[str]()
        for point in itertools.product(*axes.values()):
            places = {name: index for name, (index, _) in zip(axes, point, strict=True)}
            given = {
                **options,
                **own,
                **{name: v for name, (_, v) in zip(axes, point, strict=True)},
            }
            config = Config.from_applicable(**given)
            if config.federated and config.engine == "auto" and config.tff_aggregator is None:
                config = dataclasses.replace(config, engine="compiled")
            used_here |= (in_effect := {name for name in given if applies(name, given)})
            in_name = places if setting else {**dict.fromkeys(own, number), **places}
            parts = [
                f"{name}={_format_value(getattr(config, name), index)}"
                for name, index in in_name.items()
                if name in in_effect
            ]
            folder = _folder_name([setting] * bool(setting) + parts)
            runs[folder] = SweptRun(config, setting, (*own, *axes))
        _refuse_unused(own, used_here, f"Setting {setting or number + 1!r}")
        used |= used_here
    _refuse_unused((*options, *grid), used, "Every run")
    return runs


def _named(settings: Settings) -> Iterator[tuple[str, Options]]:
    """Yields each setting's name, which may be empty, and its options."""
    pairs = settings.items() if isinstance(settings, Mapping) else (("", each) for each in settings)
    seen = set()
    for name, own in pairs:
        if not isinstance(own, Mapping):
            raise UserError(
                f"Each of a sweep's settings must be a dict of options, not {own!r:.60}."
            )
        name = str(own.get("name", name))
        if name and name.casefold() in seen:  # Some file systems would give them one folder.
            raise UserError(f"Two settings are named {name!r}; rename one.")
        if "run_dir" in own:
            raise UserError("A setting cannot have --run_dir: the sweep names each run's folder.")
        seen.add(name.casefold())
        yield name, {option: value for option, value in own.items() if option != "name"}


def _axes(grid: Grid, fixed: Options, may_be_empty: bool) -> dict[str, list[tuple[int, object]]]:
    """Returns the numbered values of each option of the grid, and of --fold if all are to run."""
    if fixed.get("folds") is not None and "fold" not in {*fixed, *grid}:
        folds = typing.cast(int, OPTIONS["folds"].checked("folds", fixed["folds"]))
        grid = {**grid, "fold": range(folds)}
    axes = {}
    for name, values in grid.items():
        if name in fixed or name == "run_dir":
            raise UserError(f"--{name} cannot be both fixed and part of --grid; remove one.")
        is_several = isinstance(values, Iterable) and not isinstance(values, str)
        axes[name] = list(enumerate(values if is_several else [values]))
    if not (axes or may_be_empty) or not all(axes.values()):
        raise UserError("Each --grid needs values, as in --grid=seed=0,1,2.")
    return axes


def _refuse_unused(given: Iterable[str], used: set[str], who: str) -> None:
    for name in (name for name in given if name not in used):
        scopes = " and ".join(scope.description for scope in OPTIONS[name].scopes)
        raise UserError(f"{who} would ignore --{name}, which is for {scopes}. Remove it.")


def _format_value(value: object, index: int) -> str:
    is_plain = all(
        isinstance(item, str | int | float | None)
        for item in (value if isinstance(value, tuple) else [value])
    )
    return flag_text(value) if is_plain else f"object{index}"


def _folder_name(parts: list[str]) -> str:
    """Names a run's folder after its options. The name is never a path, nor another run's."""
    name = "+".join(parts) or "default"
    safe = re.sub(r"^\.|[^\w.,=+-]", "_", name, flags=re.ASCII)[:160]
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return name if safe == name else f"{safe}-{digest}"
