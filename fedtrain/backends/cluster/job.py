"""Passes a job's settings and data to the tasks of a cluster, through the run directory."""

from __future__ import annotations

import dataclasses
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedtrain.config import Config
from fedtrain.data.schema import Schema
from fedtrain.data.spill import in_slices
from fedtrain.errors import UserError
from fedtrain.runs import identity, storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.system import references

if TYPE_CHECKING:
    from fedtrain.bridge import tf


@dataclasses.dataclass(frozen=True)
class Rows:
    """A selection of rows from an array that may not fit in memory. A task reads it as an array."""

    array: np.ndarray
    rows: np.ndarray

    def save(self, path: Path) -> tuple[str, tuple[int, ...]]:
        """Writes the bare values, which TensorFlow too can map. Returns their type and shape."""
        with path.open("wb") as file:
            file.writelines(part.tobytes() for part in in_slices(self.array, self.rows))
        return self.array.dtype.str, (len(self.rows), *self.array.shape[1:])


@dataclasses.dataclass(frozen=True)
class Job:
    """Everything that a task needs in order to train.

    Attributes:
      entry: the MODULE:FUNCTION that each task calls with the job and its connection.
      start: the step of the checkpoint to resume from, or 0.
    """

    entry: str
    config: Config
    schema: Schema
    run: RunDirectory
    start: int
    arrays: dict[str, Any]
    texts: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def files_in(self, folder: Path) -> list[Path]:
        """Returns the files that `write` makes. They hold the user's rows."""
        return [folder / "job.json", *(folder / f"{n}.bin" for n in range(len(self.arrays)))]

    def write(self, folder: Path) -> None:
        forms = {}
        for index, (name, array) in enumerate(self.arrays.items()):
            rows = array if isinstance(array, Rows) else Rows(array, np.arange(len(array)))
            forms[name] = rows.save(folder / f"{index}.bin")
        content = {
            "entry": self.entry,
            "options": identity.portable_options(self.config),
            "schema": self.schema.to_dict(),
            "start": self.start,
            "arrays": forms,
            "texts": self.texts,
        }
        storage.write_text(folder / "job.json", json.dumps(content), durable=False)

    @classmethod
    def read(cls, folder: Path, run: RunDirectory) -> Job:
        """Reads a job. Its arrays are memory-mapped, so the tasks on one machine share them."""
        content = json.loads((folder / "job.json").read_bytes())
        arrays = {
            name: np.memmap(folder / f"{index}.bin", dtype, "r", shape=tuple(shape))
            if math.prod(shape)
            else np.zeros(shape, dtype)  # An empty file cannot be mapped.
            for index, (name, (dtype, shape)) in enumerate(content["arrays"].items())
        }
        config = Config.from_applicable(**content["options"])
        schema = Schema.from_dict(content["schema"])
        return cls(
            content["entry"], config, schema, run, content["start"], arrays, content["texts"]
        )


def file_of(array: np.ndarray) -> str:
    """Returns the file behind an array from `Job.read`."""
    assert isinstance(array, np.memmap)
    return str(array.filename)


def mapped_in_graph(array: np.ndarray) -> tf.Tensor:
    """Returns an array from `Job.read` as a tensor that the task running the graph maps itself.

    So the workers of a machine share one copy, and each loads only the rows that it touches.
    """
    from fedtrain.bridge import tf

    return tf.raw_ops.ImmutableConst(
        dtype=array.dtype, shape=array.shape, memory_region_name=file_of(array)
    )


def refuse_closures(config: Config) -> None:
    """Refuses user code that another process could not load by its file and name."""
    options = identity.portable_options(config)
    for name in identity.CODE_OPTIONS:
        if name in options and options[name] is None:
            code = getattr(config, name)
            raise UserError(
                f"--{name} is {getattr(code, '__qualname__', 'an object')}, which other processes "
                "cannot load; give a function or class at the top level of a .py file."
            )
        is_object = name in options and callable(getattr(config, name))
        if is_object and references.is_of_an_unguarded_script(options[name], f"--{name}"):
            raise UserError(
                f"--{name} is {options[name]}, and each task would run that whole script again to "
                'fetch it; put its work under `if __name__ == "__main__":`.'
            )
