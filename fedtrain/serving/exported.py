"""What an export holds beside the SavedModel. Reading it needs no TensorFlow."""

from __future__ import annotations

import hashlib
from pathlib import Path

from fedtrain.data.readers.files import reading
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError
from fedtrain.runs import storage
from fedtrain.runs.archives import Groups, read_arrays

SCHEMA_FILE = "assets.extra/fedtrain.json"
WEIGHTS_FILE = "assets.extra/weights.npz"


def find(run_dir: str | Path) -> Path:
    """Takes a run directory, or its export folder alone."""
    path = Path(run_dir).expanduser()
    folder = path if (path / SCHEMA_FILE).is_file() else path / "export"
    if not (folder / SCHEMA_FILE).is_file():
        raise UserError(f"{path} holds no exported model; name a run that has finished.")
    return folder


def read_schema(folder: Path) -> Schema:
    return Schema.from_dict(storage.read_json(folder / SCHEMA_FILE)["schema"])


def local_layers(folder: Path) -> list[str]:
    """The names of the layers that each client kept for itself, and whose mean the export holds."""
    return (storage.read_json(folder / SCHEMA_FILE).get("local_layers") or {}).get("names", [])


def read_weights(run_dir: str | Path) -> Groups:
    path = find(run_dir) / WEIGHTS_FILE
    with reading(path):
        return read_arrays(path)


def digest(folder: Path) -> str:
    arrays = (array for group in read_weights(folder).values() for array in group)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
