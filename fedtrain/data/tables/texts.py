"""A text column as a sequence of tokens: for sequence models, and for language modelling."""

from __future__ import annotations

import dataclasses
import logging

import numpy as np
import pandas as pd

from fedtrain.data.examples import Examples, Table
from fedtrain.data.reading import ColumnFormat, Reading
from fedtrain.data.schema import Schema
from fedtrain.data.tables import hub, sentences
from fedtrain.data.tables.cells import Cells, as_text
from fedtrain.errors import UserError, listing
from fedtrain.tasks import tokens

log = logging.getLogger(__name__)

# Tidying a text would strip its end, but what follows "the" is not what follows "the ". So this
# mark is put after the text meanwhile, here and in the export.
END_MARK = "|"
_LENGTHS = {"chars": 200, "words": 50}
_LENGTHS_OF_PIECES = {"chars": 80, "words": 20}


def default_length(unit: str, continues_text: bool) -> int:
    return (_LENGTHS_OF_PIECES if continues_text else _LENGTHS)[unit]


def with_tokens(formats: dict[str, ColumnFormat], settings: Reading) -> dict[str, ColumnFormat]:
    """Returns the formats with the table's one feature as tokens, or refuses other tables."""
    assert settings.tokens and settings.sequence_length
    texts = [name for name, known in formats.items() if known.kind == "text"]
    texts = texts or [name for name, known in formats.items() if known.kind == "category"]
    if not texts or (len(formats) > 1 and formats[texts[0]].kind != "text"):
        raise UserError(
            "A sequence model needs a sequence: name a text in --text_columns, or forecast with "
            "--time_column and --window."
        )
    if others := [name for name in formats if name != texts[0]]:
        raise UserError(
            f"A model of tokens reads the text in {texts[0]!r} and nothing else; leave "
            f"{listing(others)} out with --ignore_columns."
        )
    known = dataclasses.replace(
        formats[texts[0]], kind="tokens", tokens=settings.tokens, length=settings.sequence_length
    )
    return {texts[0]: known}


def with_their_ends(table: Table, name: str) -> pd.Categorical:
    """The tidy texts of a column, with the spaces and line breaks at their ends."""
    marked = table.frame[name].map(as_text, na_action="ignore").astype(object).fillna("") + END_MARK
    column = Cells.of(name, marked, table.locate)
    return column.categorical(column.distinct.str[:-1])


def in_pieces(examples: Examples) -> Examples:
    """Cuts each text into pieces that fit into a sequence. A piece is also its own label."""
    [(name, known)] = examples.formats.items()
    column = pd.Categorical(examples.features[name])
    pieces = [
        [
            tokens.joined(each[i : i + known.length], known.tokens)
            for i in range(0, len(each), known.length)
        ]
        for each in tokens.split(column.categories, known.tokens)
    ]
    counts = np.array([len(each) for each in pieces], int)[column.codes]
    if not counts.any():
        raise UserError(f"Column {name!r} holds no text; check --text_columns.")
    examples.warn_of_rows_without("text", counts == 0)
    origins = np.repeat(np.arange(len(examples)), counts)
    texts = pd.Series([piece for code in column.codes for piece in pieces[code]], dtype=object)
    texts = texts.astype("category")
    return dataclasses.replace(
        examples.take(origins), features=pd.DataFrame({name: texts}), labels=texts, origins=origins
    )


def warn_of_cut_texts(features: pd.DataFrame | np.ndarray, schema: Schema) -> None:
    """Warns of texts that are longer than a sequence or a sentence encoder can take."""
    for column in schema.columns:
        known = column.format
        is_sequence = column.kind == "tokens" and not schema.task.continues_text
        if not is_sequence and not (column.encoder and not column.encoder_is_exported):
            continue
        values = pd.Categorical(features[column.name])
        if is_sequence:
            lengths = np.array(list(map(len, tokens.split(values.categories, known.tokens))))
            is_cut = lengths >= known.length
            room = f"{known.length - 1} {known.tokens} (--sequence_length)"
        else:
            encoder = sentences.load(
                column.encoder, column.encoder_revision, column.encoder_pooling
            )
            assert isinstance(encoder, hub.HubEncoder)
            is_cut, room = encoder.cuts(values.categories), f"{hub.MOST_TOKENS} tokens"
        if count := is_cut[values.codes].sum():
            log.warning(
                "Of %d of the %d texts in column %r, the model reads only the first %s.",
                count, len(values), column.name, room,
            )  # fmt: skip
