"""Unicode's composition (NFC) as graph operations, since TensorFlow itself has none.

It joins a letter with the marks that follow it, so the u and the dots of a Mac's "Zürich" become
the ü that training saw. Unlike NFC it does not reorder marks: programs write them in order.
"""

from __future__ import annotations

import functools
import sys
import unicodedata

import numpy as np

from fedtrain.bridge import tf

_MOST_MARKS = 3
_BASE = sys.maxunicode + 1  # The key of two characters is first * _BASE + second.
_LAST_DECOMPOSABLE = 0x2FA1D
# Korean syllables follow from their letters by arithmetic, which spares a table of 11,172.
_SYLLABLES, _LEADS, _VOWELS, _TAILS = 0xAC00, 0x1100, 0x1161, 0x11A7


@functools.cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
    """Sorted (key, character) rows: for characters that NFC replaces, and pairs that it joins."""
    replaced, joined = [], []
    for character in map(chr, range(_LAST_DECOMPOSABLE + 1)):
        parts = unicodedata.decomposition(character).split()
        if not parts or parts[0].startswith("<") or "\uac00" <= character <= "\ud7a3":
            continue
        normal = unicodedata.normalize("NFC", character)
        if normal == character:
            joined.append((int(parts[0], 16) * _BASE + int(parts[1], 16), ord(character)))
        elif len(normal) == 1:
            replaced.append((ord(character), ord(normal)))
    return np.array(sorted(replaced), np.int64), np.array(sorted(joined), np.int64)


def _looked_up(table: np.ndarray, keys: tf.Tensor) -> tf.Tensor:
    """Returns the table's character for each key, or 0 if it has none."""
    rows = tf.constant(table)
    found = tf.gather(rows, tf.minimum(tf.searchsorted(rows[:, 0], keys), len(table) - 1))
    return found[:, 1] * tf.cast(tf.equal(found[:, 0], keys), tf.int64)


def _joined(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Returns the character that each pair composes into, or 0 if there is none."""
    lead, vowel, tail, syllable = (
        first - _LEADS,
        second - _VOWELS,
        second - _TAILS,
        first - _SYLLABLES,
    )
    takes_vowel = (lead >= 0) & (lead < 19) & (vowel >= 0) & (vowel < 21)
    takes_tail = (syllable >= 0) & (syllable < 11172) & tf.equal(syllable % 28, 0)
    takes_tail &= (tail > 0) & (tail < 28)
    others = tf.where(takes_tail, first + tail, _looked_up(_tables()[1], first * _BASE + second))
    return tf.where(takes_vowel, _SYLLABLES + (lead * 21 + vowel) * 28, others)


def composed(texts: tf.Tensor) -> tf.Tensor:
    """Returns the composed form of each of a vector of UTF-8 strings."""
    decoded = tf.raw_ops.UnicodeDecode(input=texts, input_encoding="UTF-8")
    characters = tf.cast(decoded.char_values, tf.int64)
    owners = tf.ragged.row_splits_to_segment_ids(decoded.row_splits)
    replacements = _looked_up(_tables()[0], characters)
    characters = tf.where(replacements > 0, replacements, characters)

    def join_once(characters: tf.Tensor, owners: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        joined = _joined(characters, tf.roll(characters, -1, 0))
        is_last = tf.equal(tf.range(tf.size(owners)), tf.size(owners) - 1)
        joins = (joined > 0) & tf.equal(owners, tf.roll(owners, -1, 0)) & ~is_last
        stays = ~tf.roll(joins, 1, 0)
        return tf.where(joins, joined, characters)[stays], owners[stays]

    characters, owners = tf.while_loop(
        lambda *_: True, join_once, (characters, owners), maximum_iterations=_MOST_MARKS
    )
    splits = tf.searchsorted(
        owners, tf.range(tf.size(decoded.row_splits, tf.int64)), out_type=tf.int64
    )
    return tf.raw_ops.UnicodeEncode(
        input_values=tf.cast(characters, tf.int32), input_splits=splits, output_encoding="UTF-8"
    )
