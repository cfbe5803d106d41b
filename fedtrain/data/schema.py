"""The schema: what training learnt about its data's columns, with which later data is read."""

from __future__ import annotations

import dataclasses
import keyword
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedtrain import tasks
from fedtrain.data import limits
from fedtrain.data.examples import Examples
from fedtrain.data.frequencies import Frequency
from fedtrain.data.named_inputs import NamedInput
from fedtrain.data.reading import ColumnFormat
from fedtrain.data.statistics import (
    SCALAR_KINDS,
    DataStatistics,
    as_numbers,
    levels_differ,
    quantiles,
)
from fedtrain.data.tables import sentences
from fedtrain.errors import UserError
from fedtrain.system.overrides import overridable
from fedtrain.tasks import Task, tokens
from fedtrain.tasks.tokens import Tokenizer

ARRAY_KEY = "x"  # A model on arrays has one input, of this name.
BITS_PER_VALUE = 24  # float32 holds every whole number of so many bits.
_VALUES_PER_BATCH = 2**19
_FEWEST_STEPS_PER_DEVIATION = 1000  # float32 must tell this many values apart.


class TextEncoder(NamedTuple):
    """Identifies a --text_encoder. Its fields are the arguments of `sentences.load`."""

    name: str
    revision: str
    pooling: str


@dataclasses.dataclass(frozen=True)
class Column:
    """One feature column of a table, with statistics of the training split.

    Attributes:
      key: the name of its tensor: TensorFlow allows fewer characters than tables do.
      kind: number, boolean, date, category, hashed, text, tokens or embedding.
      format: how its cells are read.
      missing: the share of the rows that have no value.
      is_constant: whether training saw one value at most, so that no other may count.
      origin: what is taken off a number before it becomes float32, which could not otherwise tell
        such values as seconds since 1970 apart.
      size: the number of hash buckets, or an embedding's width.
      words: the most words that are read of a text, or 0 for all.
      has_pairs: whether a text is also cut into single characters and pairs of them.
      encoder: the --text_encoder of an embedding.
      encoder_is_exported: whether the export holds the encoder. It can hold a SavedModel, but no
        Hugging Face model.
      is_label: whether it holds the earlier labels of a forecast.
      source_key: for a part of a date, the name of that date's tensor.
      steps: for a scalar, the values above each of which a further input is 1.
    """

    name: str
    key: str
    kind: str
    format: ColumnFormat
    missing: float = 0.0
    is_constant: bool = False
    origin: float = 0.0
    mean: float = 0.0
    scale: float = 1.0
    quantiles: tuple[float, ...] = ()
    vocabulary: tuple[str, ...] = ()
    size: int = 0
    words: int = 0
    has_pairs: bool = False
    encoder: str = ""
    encoder_is_exported: bool = False
    encoder_revision: str = ""
    encoder_pooling: str = ""
    is_label: bool = False
    source_key: str = ""
    steps: tuple[float, ...] = ()

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.format.tokens, self.format.length, self.vocabulary)

    @property
    def input_key(self) -> str:
        """The name of the export's input that the column comes from."""
        return self.source_key or self.key

    @property
    def is_scalar(self) -> bool:
        return self.kind in SCALAR_KINDS

    @property
    def has_indicator(self) -> bool:
        """Whether a scalar is followed by an input that says that it is missing."""
        return bool(self.missing or self.is_label)

    @property
    def width(self) -> int:
        """The number of model inputs."""
        if self.is_scalar:
            return 1 + self.has_indicator + len(self.steps)
        return self.format.length or self.size or len(self.vocabulary)

    @property
    def stored_width(self) -> int:
        """The number of values kept per row. A category stays an index, and words stay bits."""
        if self.kind in ("category", "hashed"):
            return 1
        return -(-self.size // BITS_PER_VALUE) if self.kind == "text" else self.width

    @overridable
    def continued(self, known: ColumnFormat) -> Column:
        """Returns the column for a warm start, whose own files are in the format `known`."""
        return dataclasses.replace(self, format=known, words=0)

    def embedded_by(self, encoder: TextEncoder) -> Column:
        is_local = sentences.is_saved_model(encoder.name)
        return dataclasses.replace(
            self,
            encoder=str(Path(encoder.name).expanduser().resolve()) if is_local else encoder.name,
            encoder_revision=encoder.revision,
            encoder_pooling=encoder.pooling,
            encoder_is_exported=is_local,
        )


@dataclasses.dataclass(frozen=True)
class Window:
    """What a forecast is made from.

    Attributes:
      length: the number of rows.
      step, weekdays, opens, closes: the rows' `Frequency`.
      persistence: for each numeric label, its correlation with its last known value.
      is_relative: whether the model sees and forecasts its labels in each window's own scale.
      has_relative_errors: whether the loss counts each error in that scale too.
    """

    length: int
    step: float
    weekdays: str = Frequency.weekdays
    opens: float = Frequency.opens
    closes: float = Frequency.closes
    persistence: tuple[float, ...] = ()
    is_relative: bool = False
    has_relative_errors: bool = False


@dataclasses.dataclass(frozen=True)
class Schema:
    """Either a table's columns or an array's shape, and the task.

    Attributes:
      reading: the options with which new data must be read.
      label_format: how the cells of a table's label are read.
      conventions: the name under which `migrations` has another way of reading this model's data.
      scales_bytes: whether uint8 examples are divided by 255, as they are unless they are tokens.
      time_formats: how the cells of the time columns are read.
      mean_weight: the mean of the training rows' weights, or 0 if they have none.
      magnitude: roughly the size of the values of an array of floats, or 0 if it is not known.
      identifiers: the columns that training left out, because they only name the rows.
      had_query: whether the holder of this model trained it on the result of a --query.
      had_complete_rows: whether training left out the rows that lacked a feature.
      is_noisy: whether the statistics are those of privacy per row, which lack the rarer values.
      inputs: the named inputs that lie end to end in `shape`, if the model has several.
      magnitudes: the `magnitude` of each of them.
    """

    task: Task
    columns: tuple[Column, ...] = ()
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)
    label_format: ColumnFormat | None = None
    conventions: str = ""
    scales_bytes: bool = True
    window: Window | None = None
    time_formats: dict[str, ColumnFormat] = dataclasses.field(default_factory=dict)
    mean_weight: float = 0.0
    magnitude: float = 0.0
    identifiers: tuple[str, ...] = ()
    had_query: bool = False
    had_complete_rows: bool = False
    is_noisy: bool = False
    inputs: tuple[NamedInput, ...] = ()
    magnitudes: tuple[float, ...] = ()

    @property
    def is_table(self) -> bool:
        return bool(self.columns)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer of the table's one column, if the model reads that as tokens."""
        is_tokens = self.is_table and self.columns[0].kind == "tokens"
        return self.columns[0].tokenizer if is_tokens else None

    @property
    def is_sequence(self) -> bool:
        """Whether a table becomes windows or tokens. The backends then take it like arrays."""
        return bool(self.window or self.tokenizer)

    @property
    def is_flat_table(self) -> bool:
        return self.is_table and not self.is_sequence

    @property
    def given_columns(self) -> tuple[Column, ...]:
        """The columns that a file must have. --calendar makes the others."""
        return tuple(column for column in self.columns if not column.format.source)

    @property
    def input_names(self) -> dict[str, str]:
        """Maps the key of each of the export's inputs to its column's name in the data."""
        if names := [each.name for each in self.inputs]:
            return dict(zip(_tensor_names(names), names, strict=True))
        return {c.input_key: c.format.source or c.name for c in self.columns}

    @property
    def frequency(self) -> Frequency | None:
        if not (window := self.window):
            return None
        return Frequency(window.step, window.weekdays, window.opens, window.closes)

    @property
    def has_relative_errors(self) -> bool:
        return bool(self.window and self.window.has_relative_errors)

    @property
    def weighs_rows(self) -> bool:
        """Whether the training targets have a last column with each row's weight in the loss."""
        return bool(self.mean_weight) or self.has_relative_errors

    @property
    def _window_axis(self) -> tuple[int, ...]:
        return (self.window.length,) if self.window else ()

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example as the model gets it."""
        return self.shape or (*self._window_axis, sum(column.width for column in self.columns))

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row in stored form."""
        return self.shape or (sum(column.stored_width for column in self.columns),)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of one example as `take` returns it."""
        return (*self._window_axis, *self.row_shape)

    def rows_of(self, examples: np.ndarray) -> np.ndarray:
        """Returns the row of each example, or for a forecast the rows of its window."""
        return examples[:, None] + np.arange(1 - self.window.length, 1) if self.window else examples

    def take(self, stored_rows: np.ndarray, examples: np.ndarray) -> np.ndarray:
        return stored_rows.take(self.rows_of(examples), axis=0)

    @property
    def batch_rows(self) -> int:
        """How many examples to evaluate at once."""
        values = max(128, math.prod(self.input_shape))
        if (
            self.is_sequence
        ):  # A sequence model has a state, and may have outputs, at each position.
            values = max(values, 32 * self.input_shape[0], math.prod(self.task.output_shape) // 32)
        if self.task.label_kind == "mask":  # Each layer has many filters at each position.
            values = max(values, math.prod(self.task.output_shape))
        return max(1, _VALUES_PER_BATCH // values)

    @classmethod
    @overridable
    def fit(cls, statistics: DataStatistics, task: Task, encoder: TextEncoder | None) -> Schema:
        """Builds a schema from the statistics of the training split."""
        sources = [column.format.source for column in statistics.columns.values()]
        names = list(dict.fromkeys([*statistics.columns, *filter(None, sources)]))
        keys = dict(zip(names, _tensor_names(names), strict=True))
        columns = tuple(
            dataclasses.replace(
                _fit_column(name, keys[name], statistics, encoder),
                source_key=keys.get(column.format.source, ""),
            )
            for name, column in statistics.columns.items()
        )
        schema = cls(task, columns, statistics.shape, statistics.dtype)
        return dataclasses.replace(schema, task=task.reading(schema.tokenizer))

    def with_window(
        self, length: int, frequency: Frequency, statistics: DataStatistics, labels: Sequence[str]
    ) -> Schema:
        """Returns the schema of a forecast of the columns `labels` from `length` rows."""
        persistence: tuple[float, ...] = ()
        if statistics.changes.count:
            # A steady series of variance v and correlation r changes with variance 2 v (1 - r).
            variance = np.maximum(statistics.labels.moments.variance, 1e-300)
            persistence = tuple(
                (1 - statistics.changes.variance / variance / 2).clip(-1, 1).tolist()
            )
        columns = tuple(dataclasses.replace(c, is_label=c.name in labels) for c in self.columns)
        are_numbers = all(column.kind == "number" for column in columns if column.is_label)
        is_relative = bool(statistics.changes.count and are_numbers and levels_differ(statistics))
        window = Window(length, **vars(frequency), persistence=persistence, is_relative=is_relative)
        return dataclasses.replace(self, columns=columns, window=window)

    def from_input_to_target(self, label: str) -> tuple[float, float]:
        """Returns the factor and the offset that take a label in a window to the target's scale."""
        [column] = (column for column in self.columns if column.name == label)
        place = self.task.label_names.index(label) if self.task.label_names else 0
        zero, one = self.task.unscaled(np.outer([0, 1], np.ones(self.task.num_outputs)))[:, place]
        return float(column.scale / (one - zero)), float((column.mean - zero) / (one - zero))

    def with_quantiles(self, examples: Examples, rows: np.ndarray) -> Schema:
        """Adds the quantiles of each scalar column, which Estimator's buckets need.

        Quantiles do not merge, so this takes pooled rows.
        """

        def completed(column: Column) -> Column:
            numbers = as_numbers(examples.features[column.name], column.kind)
            present = rows[~np.isnan(numbers)[rows]]
            present = present[:: 1 + len(present) // 100_000]
            sample = numbers[present] if len(present) else np.zeros(1)
            if column.kind == "number" and not column.origin:
                # A cut must equal the values that lie on it, and the model gets those as float32.
                sample = sample.astype(np.float32).astype(np.float64)
            copies = examples.copies(present) if len(present) else None
            return dataclasses.replace(column, quantiles=tuple(quantiles(sample, copies)))

        columns = tuple(completed(c) if c.is_scalar else c for c in self.columns)
        return dataclasses.replace(self, columns=columns)

    def to_dict(self) -> dict[str, Any]:
        # `asdict` would copy each quantile on its own, which takes a second for a wide table.
        columns = tuple({**vars(c), "format": dataclasses.asdict(c.format)} for c in self.columns)
        fields = dataclasses.asdict(dataclasses.replace(self, columns=())) | {"columns": columns}
        del fields["task"]
        return {"target": tasks.to_dict(self.task), **fields}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Schema:
        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

        def format_of(fields: dict[str, Any]) -> ColumnFormat:
            return ColumnFormat(**frozen(fields))

        label, window = stored.get("label_format"), stored.get("window")
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(
            **{name: value for name, value in frozen(stored).items() if name in names}
            | {
                "task": tasks.from_dict(frozen(stored["target"])),
                "columns": tuple(
                    Column(**frozen(each) | {"format": format_of(each["format"])})
                    for each in stored["columns"]
                ),
                "inputs": tuple(NamedInput(**frozen(each)) for each in stored.get("inputs", ())),
                "label_format": label and format_of(label),
                "window": window and Window(**frozen(window)),
                "time_formats": {
                    n: format_of(f) for n, f in stored.get("time_formats", {}).items()
                },
            }
        )


@overridable
def conventions_in_force() -> str:
    """Returns the `Schema.conventions` by which files are being read. Today's have no name."""
    return ""


@overridable
def _fit_column(
    name: str, key: str, of_rows: DataStatistics, encoder: TextEncoder | None
) -> Column:
    statistics, rows = of_rows.columns[name], of_rows.rows
    missing, kind = of_rows.missing_share(name), statistics.format.kind
    column = Column(name, key, kind, statistics.format, missing, is_constant=missing == 1)
    if column.is_scalar:
        mean, deviation = (
            float(statistics.moments.mean),
            float(np.sqrt(statistics.moments.variance)),
        )
        is_coarse = 0 < deviation < _FEWEST_STEPS_PER_DEVIATION * np.spacing(np.float32(abs(mean)))
        return dataclasses.replace(
            column,
            mean=mean,
            scale=deviation or 1.0,
            is_constant=not deviation,
            origin=mean if is_coarse else 0.0,
        )
    if column.kind == "text":
        has_pairs = statistics.unspaced > statistics.characters / 100
        return dataclasses.replace(column, size=limits.TEXT_BUCKETS, has_pairs=has_pairs)
    if column.kind == "tokens":
        if not statistics.counts:
            raise UserError(f"Column {name!r} gives no token to train on; check --text_columns.")
        vocabulary = tokens.vocabulary_of(statistics.counts, statistics.format.tokens)
        return dataclasses.replace(column, vocabulary=vocabulary)
    if column.kind == "embedding":
        assert encoder is not None
        vectors = sentences.embed(encoder.name, ["a"], encoder.revision, encoder.pooling)
        # The moments are those of the mean square of each distinct text's vector.
        mean_square = statistics.moments.mean if statistics.moments.count else np.mean(vectors**2)
        scale = float(f"{np.sqrt(mean_square):.3g}") or 1.0
        return dataclasses.replace(column, size=vectors.shape[1], scale=scale).embedded_by(encoder)
    if 0 < len(statistics.counts) <= limits.VOCABULARY:
        vocabulary = tuple(sorted(statistics.counts))
        is_constant = len(vocabulary) == 1 and statistics.counts.total() == rows
        return dataclasses.replace(column, vocabulary=vocabulary, is_constant=is_constant)
    return dataclasses.replace(column, kind="hashed", size=limits.HASH_BUCKETS)


def _tensor_names(names: list[str]) -> list[str]:
    """Returns a valid tensor name for each column: without odd characters, and unique.

    A signature's inputs become the arguments of a Python method, and SavedModel lowers their case.
    """
    keys: dict[str, str] = {}
    taken: set[str] = set()
    plain = {name for name in names if re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)}
    plain -= {*keyword.kwlist, "self"}
    # Plain names choose first, and among them those in lower case.
    for name in sorted(
        names, key=lambda name: (name not in plain, name in plain and not name.islower())
    ):
        key = name if name in plain else re.sub("[^A-Za-z0-9]+", "_", name).strip("_")
        key = key if key[:1].isalpha() else f"column_{key}"
        while key.lower() in taken or key == "self" or keyword.iskeyword(key):
            key += "_"
        taken.add(key.lower())
        keys[name] = key
    return [keys[name] for name in names]
