"""Cuts texts into characters or words, and numbers those: in NumPy, and in the export's graph."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    from fedtrain.bridge import tf

PADDING, UNKNOWN, START = range(3)
RESERVED = ("<padding>", "<unknown>", "<start>")
MOST_IDS = 10_000

# These scripts are written without spaces between their words.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# A word may hold apostrophes. Any other sign is a word of its own, and so is a character of those
# scripts. Arrow and TensorFlow both run these patterns with RE2.
_SPACING = (
    ("\u2019", "'"),
    (f"({UNSPACED})", r" \1 "),
    (r"([\pL\pM]+(?:'[\pL\pM]+)*|\pN+|[^\s\x0b])", r" \1 "),
    (r"[\s\x0b]+", " "),
)


def split(texts: Iterable[str], unit: str) -> list[Sequence[str]]:
    """Cuts each text into lower-case words, or into its characters as they are."""
    if unit == "chars":
        return list(texts)
    array = pa.array([text.lower() for text in texts], pa.large_string())
    for pattern, replacement in _SPACING:
        array = pc.replace_substring_regex(array, pattern, replacement)
    return [list(filter(None, text.split(" "))) for text in array.to_pylist()]


def joined(tokens: Sequence[str], unit: str) -> str:
    """A text that `split` cuts into these tokens."""
    return ("" if unit == "chars" else " ").join(tokens)


def counts_of(texts: collections.Counter[str], unit: str) -> collections.Counter[str]:
    """For each token, how many of the texts hold it."""
    counts: collections.Counter[str] = collections.Counter()
    for tokens, times in zip(split(texts, unit), texts.values(), strict=True):
        counts.update(dict.fromkeys(tokens, times))
    return counts


def vocabulary_of(counts: collections.Counter[str], unit: str) -> tuple[str, ...]:
    """Returns the commonest tokens. Words of only one text are left out, to train UNKNOWN."""
    kept = [token for token in counts if unit == "chars" or counts[token] > 1] or list(counts)
    kept.sort(key=lambda token: (-counts[token], token))
    return tuple(sorted(kept[: MOST_IDS - len(RESERVED)]))


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Turns a text into ids: START, then its tokens, and then PADDING up to `length`."""

    unit: str
    length: int
    vocabulary: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        """The token of each id."""
        return [*RESERVED, *self.vocabulary]

    def ids(self, texts: pd.Series | pd.Categorical, count: int, last: bool = False) -> np.ndarray:
        """The first or `last` `count` tokens of each text, padded. There is no START."""
        texts = pd.Categorical(texts).remove_unused_categories()
        known = {token: index for index, token in enumerate(self.vocabulary, len(RESERVED))}
        ids = np.zeros((len(texts.categories), count), np.int32)
        for row, tokens in zip(ids, split(texts.categories, self.unit), strict=True):
            kept = tokens[-count:] if last else tokens[:count]
            row[: len(kept)] = [known.get(token, UNKNOWN) for token in kept]
        return ids[texts.codes]

    def sequences(self, texts: pd.Series | pd.Categorical, last: bool = False) -> np.ndarray:
        ids = self.ids(texts, self.length - 1, last)
        return np.pad(ids, ((0, 0), (1, 0)), constant_values=START).astype(np.float32)

    def sequences_in_graph(
        self, texts: tf.Tensor, table: tf.lookup.StaticHashTable, last: bool
    ) -> tf.Tensor:
        """Like `sequences`. `table` gives a token's place in the vocabulary, or -1."""
        from fedtrain.bridge import tf

        if self.unit == "chars":
            tokens = tf.strings.unicode_split(texts, "UTF-8")
        else:
            texts = tf.strings.lower(texts, "utf-8")
            for pattern, replacement in _SPACING:
                texts = tf.strings.regex_replace(texts, pattern, replacement)
            tokens = tf.strings.split(texts)
        places, count = table.lookup(tokens.flat_values), self.length - 1
        ids = tf.cast(tf.where(places < 0, np.int64(UNKNOWN), places + len(RESERVED)), tf.float32)
        starts, ends = tokens.row_splits[:-1, None], tokens.row_splits[1:, None]
        wanted = (tf.maximum(starts, ends - count) if last else starts) + np.arange(count)
        # Place 0 of the padded ids is PADDING.
        kept = tf.gather(tf.pad(ids, [[1, 0]]), (wanted + 1) * tf.cast(wanted < ends, tf.int64))
        return tf.pad(kept, [[0, 0], [1, 0]], constant_values=START)
