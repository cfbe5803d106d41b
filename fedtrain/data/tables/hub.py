"""A sentence encoder from Hugging Face, run from its ONNX file."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedtrain.errors import UserError
from fedtrain.system.quiet import import_onnxruntime

log = logging.getLogger(__name__)

MOST_TOKENS = 256
_POOLING_FILE = "1_Pooling/config.json"
# Once a vector has length 1, the mean's divisor makes no difference.
_POOLINGS = {
    "cls_token": "first",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean",
    "max_tokens": "max",
    "lasttoken": "last",
}


class HubEncoder:
    """Pools the vectors of a text's tokens into one, and scales that to length 1.

    Attributes:
      revision: the commit from which all its files come.
      pooling: mean, first, max or last.
      digest, cache_key: as for `sentences.SavedModelEncoder`.
    """

    def __init__(self, name: str, revision: str, pooling: str) -> None:
        """Fetches a model. An empty `revision` is the latest.

        `pooling` may be auto, for the model's own, or empty, for the first token if the model
        states that and otherwise the mean.
        """
        try:
            import huggingface_hub  # noqa: F401
            import tokenizers

            onnxruntime = import_onnxruntime()
        except ImportError:
            raise UserError(
                "A Hugging Face --text_encoder needs: pip install huggingface_hub onnxruntime "
                "'tokenizers<1'"
            ) from None

        tokenizer = _fetch(name, revision, "tokenizer.json")
        # The cache keeps each revision in a folder that is named after its commit.
        commit = tokenizer and re.fullmatch("[0-9a-f]{40}", tokenizer.parent.name)
        self.revision = revision = commit[0] if commit else revision
        model = _fetch(name, revision, "onnx/model.onnx") or _fetch(name, revision, "model.onnx")
        if not model or not tokenizer:
            at = f" at revision {revision}" if revision else ""
            raise ValueError(f"cannot fetch its onnx/model.onnx and tokenizer.json{at}")
        if not pooling:
            takes_first = _settings(name, revision, _POOLING_FILE).get("pooling_mode_cls_token")
            pooling = "first" if takes_first else "mean"
        self.pooling = _own_pooling(name, revision) if pooling == "auto" else pooling

        with model.open("rb") as file:
            self.digest = hashlib.file_digest(file, "sha256").hexdigest()
        described = f"{self.digest} {self.pooling}".encode() + tokenizer.read_bytes()
        self.cache_key = hashlib.sha256(described).hexdigest()
        self._tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer))
        self._tokenizer.enable_truncation(MOST_TOKENS)
        self._tokenizer.enable_padding(**{**(self._tokenizer.padding or {}), "length": None})
        self._session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])

    def cuts(self, texts: Sequence[str]) -> np.ndarray:
        """Whether each text has more tokens than the encoder reads."""

        def is_cut(text: str) -> bool:
            is_long = len(text.encode()) > MOST_TOKENS / 2  # A token is seldom less than a byte.
            return is_long and bool(self._tokenizer.encode(text).overflowing)

        return np.array([is_cut(text) for text in texts], bool)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        encoded = self._tokenizer.encode_batch(list(texts))
        given = {
            "input_ids": np.array([each.ids for each in encoded], np.int64),
            "attention_mask": np.array([each.attention_mask for each in encoded], np.int64),
            "token_type_ids": np.array([each.type_ids for each in encoded], np.int64),
        }
        inputs = {each.name: given[each.name] for each in self._session.get_inputs()}
        vectors = self._session.run(None, inputs)[0]
        if vectors.ndim == 3:  # Otherwise the model has pooled them itself.
            vectors = _pooled(vectors, given["attention_mask"], self.pooling)
        # Some tokenizers give an empty text no token at all.
        vectors = np.where(given["attention_mask"].any(axis=1, keepdims=True), vectors, 0)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def _pooled(tokens: np.ndarray, mask: np.ndarray, pooling: str) -> np.ndarray:
    """Pools each text's token vectors. `mask` is 0 for padding, which may be on either side."""
    if pooling == "mean":
        return (tokens * mask[..., None]).sum(axis=1)
    if pooling == "max":
        return np.where(mask[..., None], tokens, -np.inf).max(axis=1)
    positions = mask if pooling == "first" else mask.cumsum(axis=1)
    return tokens[np.arange(len(tokens)), positions.argmax(axis=1)]


def _own_pooling(name: str, revision: str) -> str:
    """Returns the pooling that a model states, or that of the model it was converted from."""
    stated = _settings(name, revision, _POOLING_FILE)
    origin = (
        "" if stated else str(_settings(name, revision, "config.json").get("_name_or_path", ""))
    )
    if re.fullmatch(r"[\w-]+/[\w.-]+", origin):
        with contextlib.suppress(OSError, ValueError):  # That model may be private, or gone.
            stated = _settings(origin, "", _POOLING_FILE)
    modes = [
        key.removeprefix("pooling_mode_")
        for key, value in stated.items()
        if value is True and key.startswith("pooling_mode_")
    ]
    if not stated:
        log.warning(
            "%s does not say how it pools its tokens, so their mean is taken; see --text_pooling.",
            name,
        )
        return "mean"
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise UserError(
            f"{name} pools its tokens in a way that fedtrain lacks; set --text_pooling."
        )
    return _POOLINGS[modes[0]]


def _settings(name: str, revision: str, file: str) -> dict[str, object]:
    path = _fetch(name, revision, file)
    return json.loads(path.read_bytes()) if path else {}


def _fetch(name: str, revision: str, file: str) -> Path | None:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision or None))
    except EntryNotFoundError:
        return None
