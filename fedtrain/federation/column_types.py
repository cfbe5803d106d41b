"""Asks clients that each read their own file what its columns are, and agrees on one type for each.

A simulation needs none of this, since it types the pooled table.
"""

from __future__ import annotations

import collections
import dataclasses
import logging
from collections.abc import Mapping
from typing import Annotated

import numpy as np
import pandas as pd

from fedtrain.answers import Form, Values
from fedtrain.config import Config
from fedtrain.data import defaults, labels, limits, loading
from fedtrain.data.examples import Examples, Table
from fedtrain.data.named_inputs import NamedInput, described
from fedtrain.data.readers import arrays
from fedtrain.data.reading import ColumnFormat, Reading, loosely
from fedtrain.data.schema import Schema
from fedtrain.data.tables import identifiers, times
from fedtrain.data.tables.cells import Cells
from fedtrain.data.tables.columns import ColumnReader
from fedtrain.errors import UserError, listing
from fedtrain.federation.base import Conflict, DataTypes, Party, Question
from fedtrain.federation.client import Client
from fedtrain.tasks import TASKS, USUAL
from fedtrain.tasks.classification import class_keys
from fedtrain.tasks.label_statistics import LabelStatistics, are_numeric, classes_in

log = logging.getLogger(__name__)

_EARLIER = "the --warm_start run"
_HELD = {"number": "numbers", "date": "dates"}  # Every other kind holds text.


@dataclasses.dataclass(frozen=True)
class OwnColumn:
    """What a column is at one client.

    Attributes:
      is_filled: whether it has enough values to tell its kind by.
      mostly: "number" or "date", if over half of its cells are that.
      is_declared: whether the file marks it as one of categories.
    """

    format: ColumnFormat
    is_filled: bool
    mostly: str
    is_declared: bool


@dataclasses.dataclass(frozen=True)
class OwnTypes:
    """What one client's data looks like: the `columns` of a table, or the `shape` of arrays.

    Attributes:
      ignored: which of the run's --ignore_columns it has.
      identifiers: those of its `columns` that only name the rows.
      task: what its labels are, as far as they alone decide that.
      labels: under "label", the subjects of each class, or of each value of --event_column.
      has_common_labels: whether most of its rows have a label that many others have too.
    """

    columns: Annotated[dict[str, OwnColumn], Form()]
    time_formats: Annotated[dict[str, ColumnFormat], Form()]
    labels: Annotated[dict[str, dict[str, int]], Values()]
    task: Annotated[str, Form()] = ""
    label_width: Annotated[int, Form()] = 0
    label_names: Annotated[tuple[str, ...], Form()] = ()
    has_numeric_labels: Annotated[bool, Form()] = False
    has_common_labels: Annotated[bool, Form()] = False
    shape: Annotated[tuple[int, ...], Form()] = ()
    dtype: Annotated[str, Form()] = "float32"
    ignored: Annotated[tuple[str, ...], Form()] = ()
    absent_is_zero: Annotated[bool, Form()] = False
    identifiers: Annotated[tuple[str, ...], Form()] = ()
    inputs: Annotated[tuple[NamedInput, ...], Form()] = ()
    mask_shape: Annotated[tuple[int, ...], Form()] = ()

    @property
    def classes(self) -> list[str]:
        return list(self.labels.get("label", ()))


@dataclasses.dataclass(frozen=True)
class ColumnTypes(Question[OwnTypes]):
    kind = "survey"
    purpose = "to say which columns and labels it has"

    def empty(self, party: Party) -> OwnTypes:
        return OwnTypes({}, {}, {})

    def answer(self, client: Client) -> OwnTypes:
        reading, source = client.reading, loading.fit_to_train_on(client.source, client.reading)
        own = OwnTypes({}, {}, {}, reading.task, ignored=reading.ignore_columns)
        if isinstance(source, Examples):
            x = source.features
            own = dataclasses.replace(
                own, shape=x.shape[1:], dtype=x.dtype.name, inputs=source.inputs
            )
            return own if reading.reconstructs else _with_labels(own, source, client)
        reader, names = ColumnReader(source, reading), loading.feature_names(source, reading)
        formats = reader.formats(names)
        own = dataclasses.replace(
            own,
            columns={name: _own_column(reader, name, formats[name], client) for name in names},
            time_formats={
                name: ColumnFormat(known.kind)
                for name, known in reader.formats(reading.time_column).items()
            },
            absent_is_zero=source.absent_is_zero,
            identifiers=identifiers.to_leave_out(source, reader, formats, reading),
        )
        if not reading.labels_among(source.frame.columns):  # No column is a label.
            return own
        return _with_labels(own, _labels_of(source, reader, reading), client)


def _own_column(reader: ColumnReader, name: str, known: ColumnFormat, client: Client) -> OwnColumn:
    """Describes a column, so that a few odd cells show in neither its kind nor its unit."""
    cells, k = reader.cell_counts(name), client.min_count
    common = collections.Counter({word: n for word, n in cells.words.items() if n >= k})
    rare = cells.words.total() - common.total()
    usual = dataclasses.replace(cells, words=common, filled=cells.filled - rare)
    is_asked_for = name in client.reading.categorical_columns
    is_boolean = known.kind == "category" and rare < k and usual.kind == "boolean"
    shared = ColumnFormat(
        "boolean" if is_boolean and not is_asked_for else known.kind,
        known.decimal,
        known.unit if cells.numbers[known.unit] >= k else "",
        known.is_duration,
        known.date_order,
        keeps_zeros=known.keeps_zeros,
    )
    fitting = {"number": cells.comparable_numbers, "date": cells.dates}
    mostly = next((kind for kind, count in fitting.items() if count > cells.filled / 2), "")
    if cells.filled >= k:
        return OwnColumn(shared, True, mostly, cells.is_declared)
    is_named = is_asked_for or name in client.reading.text_columns
    return OwnColumn(ColumnFormat(known.kind if is_named else "number"), False, "", False)


def _labels_of(table: Table, reader: ColumnReader, reading: Reading) -> Examples:
    return Examples(
        table.frame,
        table.labels(reading.labels_among(table.frame.columns)),
        locate=table.locate,
        label_format=loading.label_format(table, reader, (), reading),
        subjects=arrays.subjects_in(table, reading),
    )


def _with_labels(own: OwnTypes, examples: Examples, client: Client) -> OwnTypes:
    are_numbers = False

    def may_be_classes(numbers: np.ndarray, known: ColumnFormat) -> bool:
        """Whether they are classes also depends on the other clients' numbers."""
        nonlocal are_numbers
        are_numbers, are_whole = True, not known.is_duration and (numbers % 1 == 0).all()
        return bool(are_whole) and len(pd.unique(numbers)) <= labels.MOST_WHOLE_CLASSES

    typed, task = labels.with_typed_labels(examples, client.reading, may_be_classes)
    own = dataclasses.replace(own, task=task, label_names=typed.label_names)
    if name := client.reading.event_column:
        # Once they are typed, 1 and 2 with --event_value=1 would look like 1 and 0.
        events = pd.Series(Cells.of(name, examples.labels[name], examples.locate).categories())
        who = np.arange(len(typed)) if examples.subjects is None else examples.subjects.codes
        counts = events[~pd.DataFrame({"event": events, "who": who}).duplicated()].value_counts()
        own = dataclasses.replace(own, labels={"label": counts.drop("", errors="ignore").to_dict()})
    if are_numeric(typed.labels):
        return dataclasses.replace(own, label_width=typed.labels.shape[1], has_numeric_labels=True)
    subjects = np.arange(len(typed)) if examples.subjects is None else examples.subjects.codes
    if isinstance(typed.labels, np.ndarray):
        held = {
            (name, who) for mask, who in zip(typed.labels, subjects) for name in classes_in(mask)
        }
        by_class = dict(collections.Counter(sorted(name for name, _ in held)))
        return dataclasses.replace(
            own, labels={"label": by_class}, mask_shape=typed.labels.shape[1:]
        )
    rows = pd.DataFrame({"label": np.asarray(typed.labels), "subject": subjects})
    counts = rows[rows.label != ""].drop_duplicates().label.value_counts()
    limits.CLASSES.check(len(counts), "The label")
    common = counts[counts >= client.min_count].sum()
    return dataclasses.replace(
        own,
        labels={"label": counts.to_dict()},
        has_numeric_labels=are_numbers,
        has_common_labels=bool(common > max(len(counts), counts.sum() - common)),
    )


def agreed(by_client: Mapping[str, OwnTypes], config: Config, earlier: Schema | None) -> DataTypes:
    """Returns the types for all clients. Those of a warm start's `earlier` schema stay as they are.

    Raises:
      Conflict: the clients' data cannot be typed alike.
    """
    forms = {name: _form(own) for name, own in by_client.items()}
    if earlier:
        forms[_EARLIER] = _form(earlier)
    Conflict.check("The data is", forms)
    for name in config.ignore_columns:
        if not any(name in own.ignored for own in by_client.values()):
            raise UserError(f"--ignore_columns names {name!r}, which no site has. Remove it.")
    first = next(iter(by_client.values()))
    types = dataclasses.replace(
        _label_types(by_client, config, earlier),
        shape=first.shape,
        dtype=first.dtype,
        inputs=first.inputs,
        mask_shape=first.mask_shape,
    )
    Conflict.check(
        "A mask has shape", {name: str(own.mask_shape) for name, own in by_client.items()}
    )
    if first.shape:
        return types
    held = {
        n: "dates" if times.are_dates(o.time_formats) else "numbers" for n, o in by_client.items()
    }
    Conflict.check("--time_column holds", held)
    trained = {column.name: column.format for column in earlier.columns} if earlier else {}
    # A column that is an identifier at one site is left out at all, and they need not all have it.
    found = [] if earlier else [name for own in by_client.values() for name in own.identifiers]
    left_out = {loosely(name): name for name in reversed(found)}
    types = dataclasses.replace(types, identifiers=tuple(sorted(left_out.values())))
    by_client = {
        client: dataclasses.replace(
            own, columns={n: c for n, c in own.columns.items() if loosely(n) not in left_out}
        )
        for client, own in by_client.items()
    }
    columns = {
        name: _agreed_format(name, own, trained.get(name))
        for name, own in _by_column(by_client, earlier).items()
    }
    if not earlier:
        reading = defaults.for_a_table(config).select(Reading)
        columns = loading.as_the_model_takes(columns, first.time_formats, reading)
    return dataclasses.replace(types, columns=trained or columns)


def _form(data: OwnTypes | Schema) -> str:
    if data.inputs:
        return described(data.inputs)
    return f"{data.dtype} arrays of shape {data.shape}" if data.shape else "a table"


def _by_column(
    by_client: Mapping[str, OwnTypes], earlier: Schema | None
) -> dict[str, dict[str, OwnColumn]]:
    """Returns each column at each client. Names and order are those of the first client."""
    by_column: dict[str, dict[str, OwnColumn]] = {}
    by_column |= {column.name: {} for column in (earlier.given_columns if earlier else ())}
    for client, types in by_client.items():
        spare = collections.defaultdict(list)
        for name in (name for name in by_column if name not in types.columns):
            spare[loosely(name)].append(name)
        for own, column in types.columns.items():
            alike = spare.pop(loosely(own), []) if own not in by_column else []
            name = alike[0] if len(alike) == 1 else own
            if name in by_column or not earlier:
                by_column.setdefault(name, {})[client] = column
    limits.COLUMNS.check(len(by_column), "The sites' data")
    for name, found in by_column.items():
        states = {
            client: "present" if client in found or types.absent_is_zero else "missing"
            for client, types in by_client.items()
        }
        if earlier:
            states[_EARLIER] = "present"
        remedy = "add it" if earlier else "add it, or leave it out with --ignore_columns"
        Conflict.check(f"Column {name!r} is", states, remedy)
    return by_column


def _agreed_format(
    name: str, by_client: Mapping[str, OwnColumn], trained: ColumnFormat | None
) -> ColumnFormat:
    filled = {client: own for client, own in by_client.items() if own.is_filled}
    if trained and trained.kind not in _HELD:
        return trained
    if not filled:
        return trained or next(iter(by_client.values())).format
    if not trained and any(own.is_declared for own in filled.values()):
        return ColumnFormat("category")
    formats = [own.format for own in filled.values()]
    kinds = {known.kind for known in formats}
    first_choices = ("number", "date", "text", "category", "boolean")
    kind = trained.kind if trained else next(each for each in first_choices if each in kinds)
    # A few stray words do not make text of a small client's numbers or dates.
    held = {
        client: _HELD.get(kind if own.mostly == kind else own.format.kind, "text")
        for client, own in filled.items()
    }
    remedy = "make them alike, or give serve --categorical_columns or --ignore_columns"
    if trained:
        held[_EARLIER] = _HELD[kind]
    Conflict.check(f"Column {name!r} holds", held, remedy)
    units = {client: repr(own.format.unit) for client, own in filled.items() if own.format.unit}
    Conflict.check(f"Column {name!r} has the unit", units, "use one, since none is converted")

    def if_unanimous(values: set[str]) -> str:
        """Returns the clients' common format, or nothing if they write their values differently."""
        return max(values) if len(values - {""}) == 1 else ""

    return ColumnFormat(
        kind,
        if_unanimous({known.decimal for known in formats}),
        if_unanimous({known.unit for known in formats}),
        any(known.is_duration for known in formats),
        if_unanimous({known.date_order for known in formats}),
        keeps_zeros=any(known.keeps_zeros for known in formats),
    )


def _label_types(
    by_client: Mapping[str, OwnTypes], config: Config, earlier: Schema | None
) -> DataTypes:
    """Decides the task and its classes. The columns are yet to be filled in."""
    each, subject = list(by_client.values()), f"The label {config.label or 'y'!r}"
    widths = {name: f"{own.label_width or 1} column(s)" for name, own in by_client.items()}
    Conflict.check(f"{subject} has", widths)
    numeric = DataTypes({}, USUAL["numbers"], (), each[0].label_width or 1, each[0].label_names)
    if len({own.task for own in each}) == 1 and TASKS[each[0].task].label_kind not in (
        "class",
        "mask",
    ):
        return dataclasses.replace(numeric, task=each[0].task, label_width=each[0].label_width)
    if config.protects_rows:  # The classes are named later, with noise.
        found = {name: TASKS[own.task].title for name, own in by_client.items()}
        Conflict.check(f"{subject} is one for", found, "set --task")
        return DataTypes({}, each[0].task)
    if config.task == "auto":
        held = {
            name: "numbers" if own.has_numeric_labels or _are_numbers(own.classes) else "text"
            for name, own in by_client.items()
            if own.has_numeric_labels or own.classes
        }
        remedy = "match them with --label_map, or confirm that with --task=classification"
        Conflict.check(f"{subject} holds", held, remedy)
    if any(own.label_width for own in each):
        return numeric
    named = sorted({name for own in each for name in own.classes})
    if config.task == "auto" and all(own.has_numeric_labels for own in each):
        are_classes = len(set(class_keys(named))) <= labels.MOST_WHOLE_CLASSES
        are_classes &= 2 * sum(own.has_common_labels for own in each) >= len(each)
        if not (earlier.task.classes if earlier else are_classes):
            log.info("The label's whole numbers are taken for a quantity; see --task.")
            return numeric
    as_labels = LabelStatistics.of(pd.Series(named, dtype="category"))
    if earlier and earlier.task.label_kind == "class" and earlier.task.can_predict(as_labels):
        named = list(map(str, earlier.task.classes))
    if len(set(class_keys(named))) < 2:
        raise UserError(
            f"The sites name fewer than two classes of the label ({listing(named) or 'none'}). A "
            "class needs --min_count subjects at one site; check --label and --task."
        )
    return DataTypes({}, each[0].task, tuple(named))


def _are_numbers(names: list[str]) -> bool:
    return bool(names) and isinstance(class_keys(names)[0], float)
