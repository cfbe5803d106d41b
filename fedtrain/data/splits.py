"""Divides the rows into train, validation and test."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedtrain.data import spill
from fedtrain.errors import UserError, listing, suggestion
from fedtrain.system import seeds
from fedtrain.system.refusals import refuse_in_a_new_run


@dataclasses.dataclass(frozen=True)
class Split:
    """The row numbers of the three parts. They are disjoint and ascending."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


@dataclasses.dataclass(frozen=True)
class SplitSettings:
    """The options of a split. `test_fraction` is 0 if folds, clients or a file give the test.

    With `protects_rows`, a row's part follows from its position and its client alone.
    """

    split: str
    validation_share: float
    test_fraction: float
    test_clients: tuple[str, ...]
    folds: int | None
    fold: int | None
    data_seed: int
    window: int | None
    ahead: int
    protects_rows: bool = False


def split(
    settings: SplitSettings,
    rows: np.ndarray,
    classes: np.ndarray | None = None,
    clients: pd.Categorical | None = None,
    times: np.ndarray | None = None,
    subjects: pd.Categorical | None = None,
) -> Split:
    """Divides `rows` into three parts. The later arguments have a value for every data row."""
    tested, rows = np.zeros(0, np.int64), spill.by_row(rows)
    if settings.protects_rows:
        classes = subjects = None
    if settings.test_clients:
        assert clients is not None
        is_tested = _belong_to(settings.test_clients, clients[rows])
        tested, rows = rows[is_tested], rows[~is_tested]
    columns = (classes, None if clients is None else clients.codes, times)
    strata, owners, when = (None if column is None else column[rows] for column in columns)
    if subjects is None or settings.split == "clients":
        parts = _split_units(settings, len(rows), strata, owners, when)
    else:
        parts = _split_subjects(settings, subjects.codes[rows], strata, owners, when)
    found = (rows[parts.train], rows[parts.validation], np.append(rows[parts.test], tested))
    if subjects is not None:
        _refuse_divided_subjects(subjects, found)
    return Split(*map(spill.by_row, found))


def _split_units(
    settings: SplitSettings,
    count: int,
    classes: np.ndarray | None,
    clients: np.ndarray | None,
    times: np.ndarray | None,
    unit: str = "row",
) -> Split:
    """Divides `count` rows or subjects, each of which has a class, a client and a time."""
    shares = (settings.validation_share, settings.test_fraction)
    fold = Fold(settings.fold or 0, settings.folds) if settings.folds else None
    if settings.split == "clients":
        assert clients is not None
        return split_clients(clients, *shares, settings.data_seed, fold)
    if settings.split == "time":
        assert times is not None
        return split_time(times, clients, *shares, settings.ahead - 1 if settings.window else 0)
    if settings.window:
        refuse_in_a_new_run(
            "With --split=rows, windows of the test would overlap those of training, which "
            "flatters a forecast. Remove it to test on the latest rows, or set --split=clients."
        )
    return split_rows(count, *shares, settings.data_seed, classes, clients, fold, unit)


def _split_subjects(
    settings: SplitSettings,
    subjects: np.ndarray,
    classes: np.ndarray | None,
    clients: np.ndarray | None,
    times: np.ndarray | None,
) -> Split:
    """Divides whole subjects. Each counts with its rarest class, and with its earliest time."""
    _, subjects = np.unique(subjects, return_inverse=True)

    def of_row_with_least(keys: np.ndarray) -> np.ndarray:
        return pd.Series(keys).groupby(subjects).idxmin().to_numpy()

    if classes is not None:
        classes = classes[of_row_with_least(np.bincount(classes)[classes])]
    if times is not None:
        first = of_row_with_least(times)
        clients, times = None if clients is None else clients[first], times[first]
    # Under --split=rows a client need not keep a row, since it may be a single subject.
    clients = clients if settings.split == "time" else None
    parts = _split_units(settings, subjects.max() + 1, classes, clients, times, "subject")
    return Split(*(np.flatnonzero(np.isin(subjects, part)) for part in vars(parts).values()))


def _refuse_divided_subjects(subjects: pd.Categorical, parts: tuple[np.ndarray, ...]) -> None:
    present = pd.Series(np.concatenate([np.unique(subjects.codes[rows]) for rows in parts]))
    if len(divided := subjects.categories[present[present.duplicated()].unique()]):
        raise UserError(
            f"Subject(s) {listing(divided, 3)} have rows at several clients, so holding out whole "
            "clients would divide them. Use --split=rows, or give each subject one client."
        )


def _belong_to(names: tuple[str, ...], clients: pd.Categorical) -> np.ndarray:
    """Marks the rows of --test_clients. A client that is a file may lack its ending there."""
    known = [str(name) for name in clients.remove_unused_categories().categories]
    chosen = set()
    for name in names:
        found = [name] if name in known else [k for k in known if k.startswith(f"{name}.")]
        if len(found) != 1:
            raise UserError(
                f"--test_clients names {name!r}, but the clients are {listing(known)}."
                + suggestion(name, known)
            )
        chosen.update(found)
    if len(chosen) == len(known):
        raise UserError("--test_clients leaves no client to train on; name fewer.")
    return np.array([str(name) in chosen for name in clients.categories])[clients.codes]


class Fold(NamedTuple):
    number: int
    among: int

    def members(self, count: int, what: str) -> np.ndarray:
        """Marks which of `count` ordered items are in this fold. Each is in exactly one."""
        if count < self.among:
            raise UserError(f"{count} {what} cannot fill {self.among} folds; lower --folds.")
        return np.arange(count) * self.among // count == self.number


def split_rows(
    count: int,
    validation: float,
    test: float,
    seed: int,
    classes: np.ndarray | None = None,
    clients: np.ndarray | None = None,
    fold: Fold | None = None,
    unit: str = "row",
) -> Split:
    """Splits rows at random, holding out each class in proportion.

    Every class and client keeps a row to train on, unless all its rows are in the `fold`.

    Args:
      count: the number of rows.
      validation, test: the fractions to hold out.
      seed: the run's --data_seed.
      classes, clients: a code for each row, if there are any.
      fold: the fold that is the test set, under --folds.
      unit: what an error message calls a row.
    """
    strata = np.zeros(count, np.int8) if classes is None else classes
    queue = _stratified_queue(strata, seeds.generator(seed, seeds.SPLIT))
    role = np.zeros(count, np.int8)
    if fold:
        is_tested = fold.members(count, f"{unit}s")
        role[queue[is_tested]], queue = 2, queue[~is_tested]

    kept = np.zeros(count, bool)
    for groups in (strata, clients):
        if groups is not None:
            kept[queue[~pd.Index(groups[queue]).duplicated("last")]] = True
    queue = queue[~kept[queue]]
    tested, validated = _share(test, count), _share(validation, count)
    if tested + validated > len(queue):
        raise UserError(
            f"{count} {unit}(s) are too few to hold any out and keep one per class and client for "
            "training; lower --validation_fraction and --test_fraction (0 is allowed)."
        )
    role[queue[:tested]], role[queue[tested : tested + validated]] = 2, 1
    return _by_role(role)


def _stratified_queue(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """All rows in a random order, in which any stretch holds each class in proportion."""
    order = np.arange(len(strata), dtype=np.int32)
    rng.shuffle(order)
    order = order[np.argsort(strata[order], kind="stable")]
    sizes = np.bincount(strata)
    ends, offsets = np.cumsum(sizes), rng.random(len(sizes))
    position = np.empty(len(strata))  # This is a row's position within its class, from 0 to 1.
    for part in spill.slices(len(strata)):
        rows, own = order[part], strata[order[part]]
        rank = part.start + np.arange(len(rows)) - (ends - sizes)[own]
        position[rows] = (rank + offsets[own]) / sizes[own]
    del order
    return np.argsort(position, kind="stable").astype(np.int32)


def split_clients(
    clients: np.ndarray, validation: float, test: float, seed: int, fold: Fold | None = None
) -> Split:
    """Holds out whole clients; the fractions count clients, not rows."""
    names, owner = np.unique(clients, return_inverse=True)
    tested, validated = _share(test, len(names)), _share(validation, len(names))
    if fold:
        is_tested = fold.members(len(names), "clients")
        tested = int(is_tested.sum())
    if tested + validated >= len(names):
        raise UserError(
            f"--split=clients leaves none of the {len(names)} client(s) to train on; set "
            "--validation_fraction=0, or use --split=rows."
        )
    role = np.repeat([2, 1, 0], [tested, validated, len(names) - tested - validated])
    if fold:
        role = np.roll(role, is_tested.argmax())
    return _by_role(seeds.generator(seed, seeds.SPLIT).permutation(role)[owner])


def split_time(
    times: np.ndarray, clients: np.ndarray | None, validation: float, test: float, margin: int = 0
) -> Split:
    """Holds out each client's latest rows for the test, and those before them for validation.

    Rows of the same time stay together. The last `margin` rows before each held-out part are in no
    part: they forecast a time that the first held-out window has not reached.
    """
    clients = np.zeros(len(times), np.int8) if clients is None else clients
    table = pd.DataFrame({"time": times, "client": clients}).groupby("client")["time"]
    sizes, earlier = table.transform("size").to_numpy(), table.rank(method="min").to_numpy() - 1
    tested, validated = (np.maximum(1, np.round(s * sizes)) * (s > 0) for s in (test, validation))
    first_tested = np.maximum(sizes - tested, 1)
    first_validated = np.maximum(first_tested - validated, 1)
    role = np.select([earlier >= first_tested, earlier >= first_validated], [2, 1], 0)
    if margin:
        for first in (first_tested, first_validated):
            role[
                (earlier >= np.maximum(first - margin, 1)) & (earlier < first) & (first < sizes)
            ] = -1
    parts = _by_role(role)
    if (test and not len(parts.test)) or (validation and not len(parts.validation)):
        raise UserError(
            "--split=time finds too few different times to hold any out; check --time_column, or "
            "lower --validation_fraction and --test_fraction (0 is allowed)."
        )
    return parts


def _share(fraction: float, count: int) -> int:
    return max(1, round(fraction * count)) if fraction else 0


def _by_role(role: np.ndarray) -> Split:
    return Split(*(np.flatnonzero(role == index) for index in range(3)))
