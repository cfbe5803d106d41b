"""What an export holds beside the SavedModel. Reading it needs no TensorFlow."""

from __future__ import annotations

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

from fedtrain.data.schema import Schema
from fedtrain.errors import UserError, first_line
from fedtrain.migrations import exports
from fedtrain.runs import storage
from fedtrain.runs.archives import DAMAGE, Groups, read_arrays
from fedtrain.runs.keras_compatibility import ReferenceOutputs

SCHEMA_FILE = "assets.extra/fedtrain.json"
WEIGHTS_FILE = "assets.extra/weights.npz"
PRECISE_SIGNATURE = "float64"  # An export has this one too if a column needs it.
TOKENS_SIGNATURE = "tokens"  # A language model has this one, for the outputs at every position.


MODEL_OPTIONS = ("model", "hidden_units", "dropout", "model_fn", "feature_columns")


def find(run_dir: str | Path) -> Path:
    """Returns the export folder, given a run directory or that folder itself."""
    path = Path(run_dir).expanduser()
    folder = path if (path / SCHEMA_FILE).is_file() else path / "export"
    if not (folder / SCHEMA_FILE).is_file():
        raise UserError(f"{path} holds no exported model; name a run that has finished.")
    return folder


def _read_description(folder: Path) -> dict[str, Any]:
    stored = storage.read_json(folder / SCHEMA_FILE, storage.SCHEMA_FORMAT, storage.WRITE_AGAIN)
    return exports.description(stored, folder)


def read_schema(folder: Path) -> Schema:
    return Schema.from_dict(_read_description(folder)["schema"])


@dataclasses.dataclass(frozen=True)
class Notes:
    """What users of an export must know of its training. A field is None if it is unknown.

    Attributes:
      private: whether the weights, or those that they started from, had noise added.
      feature_columns: whether the run had its own --feature_columns.
      local_layers: the `names` of the local layers, and what the `export_holds` of them.
      probe: the reference outputs, which show whether the other Keras builds the same model.
      model: the options that build its Keras model again. None stands for a Python object.
    """

    private: bool | None = None
    feature_columns: bool | None = None
    local_layers: dict[str, Any] | None = None
    probe: ReferenceOutputs | None = None
    model: dict[str, Any] | None = None


def read_notes(run_dir: str | Path) -> Notes:
    content = _read_description(find(run_dir))
    return Notes(**{field.name: content.get(field.name) for field in dataclasses.fields(Notes)})


def read_weights(run_dir: str | Path) -> Groups:
    path = find(run_dir) / WEIGHTS_FILE
    try:
        return read_arrays(path)
    except UserError:
        raise
    except DAMAGE as error:
        raise storage.Damaged(path, first_line(error), storage.WRITE_AGAIN) from None


def digest(folder: Path) -> str:
    arrays = (array for group in read_weights(folder).values() for array in group)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
