"""A run's checkpoints, in the same form under every backend."""

from __future__ import annotations

import errno
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedtrain.errors import RunError, UserError, first_line
from fedtrain.runs import state_files, storage
from fedtrain.runs.archives import DAMAGE, GivenGroups, Groups, read_arrays, write_arrays
from fedtrain.runs.client_states import ClientStates

log = logging.getLogger(__name__)

KEPT = 3
_PLACES = "state_files"  # This group says for each client which file holds its state.


class Snapshot(NamedTuple):
    """The arrays and clients' states from which a checkpoint is written."""

    groups: GivenGroups
    client_states: ClientStates | None = None

    def write(self, path: Path) -> None:
        streamed = {state_files.MEMBER: self.client_states.save} if self.client_states else {}
        write_arrays(path, self.groups, storage.TRAINING_FORMAT, streamed)


class Checkpoint(NamedTuple):
    """A checkpoint that has been read, apart from the clients' states."""

    step: int
    groups: Groups
    path: Path

    def load_client_states(self, states: ClientStates) -> None:
        if not states.bytes_per_client:
            return
        try:
            if _PLACES in self.groups:
                state_files.load(self.path.parent, self.groups[_PLACES][0], states)
            else:
                state_files.load_from(self.path, states)
        except (KeyError, ValueError):
            raise UserError(
                f"The clients' states in {self.path} do not fit this algorithm and model; use the "
                "same ones."
            ) from None


def read_or_set_aside(path: Path) -> Groups | None:
    """Reads a checkpoint, or renames a damaged one and returns None. An I/O error is raised."""
    try:
        return read_arrays(path, storage.TRAINING_FORMAT)
    except UserError:
        raise
    except DAMAGE as error:
        # zipfile turns some failures of the system into its own error. It also seeks to offsets
        # that it has read from the file, so an invalid argument does mean damage.
        for cause in (error, error.__context__):
            if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
                raise RunError(
                    f"Cannot read {path}: {cause.strerror}. Repeat the command once it can be "
                    "read, or remove the file to go on without it."
                ) from error
        log.warning("%s is damaged (%s); going on without it.", path, first_line(error))
        path.replace(path.with_suffix(".damaged"))
        return None


def check_shapes(
    stored: Iterable[np.ndarray], expected: Iterable[np.ndarray], source: object
) -> None:
    have, need = ([tuple(array.shape) for array in side] for side in (stored, expected))
    if have != need:
        raise UserError(
            f"The weights in {source} have shapes {str(have)[:120]}, but this model needs "
            f"{str(need)[:120]}; use the same model."
        )


def numbered(folder: Path, stem: str) -> list[int]:
    """Returns the numbers of the files STEM-NUMBER.npz, in ascending order."""
    found = (re.fullmatch(rf"{stem}-(\d+)\.npz", path.name) for path in folder.iterdir())
    return sorted(int(match[1]) for match in found if match)


class Checkpoints:
    """Keeps the latest few checkpoints in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, step: int, snapshot: Snapshot) -> None:
        states = snapshot.client_states
        if states and state_files.are_needed(states):
            groups = {**snapshot.groups, _PLACES: [state_files.save(self.folder, step, states)]}
            write_arrays(self._path(step), groups, storage.TRAINING_FORMAT)
        else:
            snapshot.write(self._path(step))
        for old in self.steps()[:-KEPT]:
            self._path(old).unlink()
        self._remove_unused_states()

    def latest(self) -> Checkpoint:
        """Returns the newest intact checkpoint, or else an empty one of step 0."""
        for partial in self.folder.glob(".*.partial"):
            partial.unlink()
        for step in reversed(self.steps()):
            if (groups := read_or_set_aside(self._path(step))) and self._has_states(step, groups):
                return Checkpoint(step, groups, self._path(step))
        return self.read(0)

    def read(self, step: int) -> Checkpoint:
        path = self._path(step)
        groups = read_arrays(path, storage.TRAINING_FORMAT) if step else {}
        return Checkpoint(step, groups, path)

    def steps(self) -> list[int]:
        return numbered(self.folder, "step")

    def _has_states(self, step: int, groups: Groups) -> bool:
        """Checks a checkpoint's state files, and sets it aside if one is lost with its copy."""
        for number in state_files.steps_in(groups[_PLACES][0]) if _PLACES in groups else ():
            path = state_files.path_of(self.folder, number)
            if path.exists() and read_or_set_aside(path) is not None:
                continue
            if not state_files.duplicate(state_files.copy_of(path), path):
                log.warning("%s needs %s; going on without it.", self._path(step), path.name)
                self._path(step).replace(self._path(step).with_suffix(".damaged"))
                return False
            log.warning("%s has been restored from its copy.", path)
        return True

    def _remove_unused_states(self) -> None:
        unused = set(numbered(self.folder, "states"))
        for step in self.steps() if unused else ():
            try:
                with np.load(self._path(step)) as stored:
                    places = stored.get(f"{_PLACES}/0", np.zeros(0, int))
            except DAMAGE:  # What it needs is not known, so all stays until it is gone.
                return
            unused -= set(state_files.steps_in(places))
        for step in unused:
            path = state_files.path_of(self.folder, step)
            state_files.copy_of(path).unlink(missing_ok=True)
            path.unlink()

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.npz"
