"""Pretrained sentence encoders, and a cache of what they have embedded."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fedtrain.data import spill
from fedtrain.errors import UserError, first_line
from fedtrain.system import paths

if TYPE_CHECKING:
    from fedtrain.bridge import tf

log = logging.getLogger(__name__)

_BATCH, _MOST_TOKENS = 32, 256


class SentenceEncoder(Protocol):
    """Turns a batch of texts into a matrix with a vector in each row.

    Attributes:
      digest: a digest that changes when the model does.
    """

    digest: str

    def __call__(self, texts: Sequence[str]) -> ArrayLike: ...


def is_saved_model(name: str) -> bool:
    return (Path(name).expanduser() / "saved_model.pb").is_file()


class SavedModelEncoder:
    """A folder such as the Universal Sentence Encoder's: a batch of strings in, vectors out."""

    def __init__(self, name: str) -> None:
        self._folder = Path(name).expanduser()
        parts = [self._folder / "saved_model.pb", *self._folder.glob("variables/*.index")]
        self.digest = hashlib.sha256(b"".join(part.read_bytes() for part in parts)).hexdigest()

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


class HuggingFaceEncoder:
    """A model's ONNX file, pooled as its repository says and scaled to length 1."""

    def __init__(self, name: str) -> None:
        try:
            import huggingface_hub
            import onnxruntime
            import tokenizers
            from huggingface_hub.errors import EntryNotFoundError
        except ImportError:
            raise UserError(
                "A Hugging Face --text_encoder needs: pip install huggingface_hub onnxruntime "
                "'tokenizers<1'"
            ) from None

        def fetch(*candidates: str) -> str | None:
            for candidate in candidates:
                with contextlib.suppress(EntryNotFoundError):
                    return huggingface_hub.hf_hub_download(name, candidate)
            return None

        model, tokenizer = fetch("onnx/model.onnx", "model.onnx"), fetch("tokenizer.json")
        if not model or not tokenizer:
            raise ValueError("cannot fetch its onnx/model.onnx and tokenizer.json")
        pooling = fetch("1_Pooling/config.json")
        self._takes_first = pooling and json.loads(Path(pooling).read_bytes()).get(
            "pooling_mode_cls_token"
        )
        with open(model, "rb") as file:
            self.digest = hashlib.file_digest(file, "sha256").hexdigest()
        self._tokenizer = tokenizers.Tokenizer.from_file(tokenizer)
        self._tokenizer.enable_truncation(_MOST_TOKENS)
        self._tokenizer.enable_padding(**{**(self._tokenizer.padding or {}), "length": None})
        self._session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        encoded = [*self._tokenizer.encode_batch(list(texts))]
        fields = {
            "input_ids": "ids",
            "attention_mask": "attention_mask",
            "token_type_ids": "type_ids",
        }
        inputs = {
            k: np.array([getattr(e, f) for e in encoded], np.int64) for k, f in fields.items()
        }
        tokens = self._session.run(
            None, {i.name: inputs[i.name] for i in self._session.get_inputs()}
        )[0]
        pooled = (
            tokens[:, 0]
            if self._takes_first
            else (tokens * inputs["attention_mask"][..., None]).sum(1)
        )
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


@functools.lru_cache(maxsize=2)
def _from_hub(name: str) -> SentenceEncoder:
    return HuggingFaceEncoder(name)


def load(name: str) -> SentenceEncoder:
    if is_saved_model(name):
        return SavedModelEncoder(name)
    if os.path.exists(name) or name.startswith(("/", ".", "~")):
        raise UserError(f"--text_encoder: {name} holds no saved_model.pb; check the path.")
    return _from_hub(name)


def embed(name: str, texts: Sequence[str]) -> np.ndarray:
    """One float32 row per text. Each text is embedded once, in whichever run needs it first."""
    try:
        return _embed(load(name), texts)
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
    path = spill.cache_folder() / f"embeddings-1-{encoder.digest[:24]}.sqlite"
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
