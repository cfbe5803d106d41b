"""Pretrained sentence encoders, and a cache of what they have embedded."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedtrain.data import spill
from fedtrain.data.tables.hub import HubEncoder
from fedtrain.errors import UserError, first_line
from fedtrain.system import paths

if TYPE_CHECKING:
    from fedtrain.bridge import tf

log = logging.getLogger(__name__)

_BATCH = 32


def is_saved_model(name: str) -> bool:
    return (Path(name).expanduser() / "saved_model.pb").is_file()


class SavedModelEncoder:
    """A folder such as the Universal Sentence Encoder's: a batch of strings in, vectors out.

    Attributes:
      digest: a digest of the model's weights.
      cache_key: a digest of everything that its vectors depend on.
    """

    def __init__(self, name: str) -> None:
        self._folder = Path(name).expanduser()
        parts = [self._folder / "saved_model.pb", *self._folder.glob("variables/*.index")]
        self.digest = hashlib.sha256(b"".join(part.read_bytes() for part in parts)).hexdigest()
        assets = b"".join(path.read_bytes() for path in sorted(self._folder.glob("assets/*")))
        self.cache_key = hashlib.sha256(self.digest.encode() + assets).hexdigest()

    @functools.cached_property
    def loaded(self) -> tf.Module:
        from fedtrain.bridge import tf

        return tf.saved_model.load(paths.for_tensorflow(self._folder))

    def __call__(self, texts: Sequence[str] | tf.Tensor) -> tf.Tensor:
        from fedtrain.bridge import tf

        function = (
            self.loaded if callable(self.loaded) else self.loaded.signatures["serving_default"]
        )
        outputs = tf.nest.flatten(function(tf.convert_to_tensor(texts, tf.string)))
        if len(outputs) != 1 or outputs[0].shape.rank not in (2, None):
            raise ValueError("it must give one vector per text")
        return tf.cast(outputs[0], tf.float32)


SentenceEncoder = SavedModelEncoder | HubEncoder

_from_hub = functools.lru_cache(maxsize=2)(HubEncoder)


def load(name: str, revision: str = "", pooling: str = "auto") -> SentenceEncoder:
    """Opens a SavedModel folder, or a Hugging Face model with this `revision` and `pooling`."""
    if is_saved_model(name):
        return SavedModelEncoder(name)
    if os.path.exists(name) or name.startswith(("/", ".", "~")):
        raise UserError(f"--text_encoder: {name} holds no saved_model.pb; check the path.")
    with _explaining_failures(name):
        return _from_hub(name, revision, pooling)


def embed(name: str, texts: Sequence[str], revision: str = "", pooling: str = "auto") -> np.ndarray:
    """Returns a float32 vector for each text. A cache on disk keeps them for later runs."""
    encoder = load(name, revision, pooling)
    with _explaining_failures(name):
        return _embed(encoder, texts)


@contextlib.contextmanager
def _explaining_failures(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (sqlite3.Error, PermissionError) as error:
        raise spill.unwritable(error) from None
    except Exception as error:
        raise UserError(
            f"--text_encoder {name} cannot be used: {first_line(error)}. Name a SavedModel folder, "
            "or a model with ONNX weights such as Xenova/all-MiniLM-L6-v2."
        ) from error


def _embed(encoder: SentenceEncoder, texts: Sequence[str]) -> np.ndarray:
    keys = {text: hashlib.sha256(text.encode()).digest() for text in texts}
    path = spill.cache_folder() / f"embeddings-2-{encoder.cache_key[:24]}.sqlite"
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as cache:
        cache.execute("CREATE TABLE IF NOT EXISTS vectors (text BLOB PRIMARY KEY, vector BLOB)")

        def cached(text: str) -> tuple[bytes]:
            return cache.execute(
                "SELECT vector FROM vectors WHERE text = ?", [keys[text]]
            ).fetchone()

        # Texts of similar length need less padding.
        missing = sorted((text for text in keys if not cached(text)), key=len)
        if len(missing) > _BATCH:
            log.info("Embedding %d texts, into %s.", len(missing), path)
        for start in range(0, len(missing), _BATCH):
            batch = missing[start : start + _BATCH]
            vectors = np.asarray(encoder(batch), np.float32)
            with cache:
                rows = [(keys[t], v.tobytes()) for t, v in zip(batch, vectors, strict=True)]
                cache.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
        return np.stack([np.frombuffer(cached(text)[0], np.float32) for text in texts])
