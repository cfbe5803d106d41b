"""Saves large client states beside the checkpoints, so that each saves only what has changed.

states-STEP.npz has the states that changed up to that step. A checkpoint lists, for each client,
the step of the file that holds its state. A file that a later checkpoint comes to need as well gets
a copy, states-STEP.copy.npz, so that no single damaged file loses more than one checkpoint.
"""

from __future__ import annotations

import functools
import shutil
import zipfile
from pathlib import Path

import numpy as np

from fedtrain.runs import storage
from fedtrain.runs.archives import DAMAGE, read_arrays, write_arrays
from fedtrain.runs.client_states import ClientStates

MEMBER = "client_states"
MOST_BYTES_IN_A_CHECKPOINT = 2**25
# A file with less than this share of present states is written anew, which bounds the disk's use.
_LEAST_LIVE_SHARE = 0.25


def are_needed(states: ClientStates) -> bool:
    return len(states.clients) * states.bytes_per_client > MOST_BYTES_IN_A_CHECKPOINT


def path_of(folder: Path, step: int) -> Path:
    return folder / f"states-{step:08d}.npz"


def copy_of(path: Path) -> Path:
    return path.with_suffix(".copy.npz")


def duplicate(source: Path, target: Path) -> bool:
    """Copies a file of states if it is intact, and returns whether it was."""
    try:
        read_arrays(source, storage.TRAINING_FORMAT)
    except DAMAGE:
        return False
    with source.open("rb") as original, storage.replacing(target) as file:
        shutil.copyfileobj(original, file)  # type: ignore[misc]
    return True


def steps_in(places: np.ndarray) -> list[int]:
    return np.unique(places[places >= 0]).tolist()


def save(folder: Path, step: int, states: ClientStates) -> np.ndarray:
    """Writes the changed states. Returns for each client the step of the file with its state."""
    places = states.saved_in.copy()
    for earlier in steps_in(places):
        path, is_there = path_of(folder, earlier), places == earlier
        live_bytes = int(is_there.sum()) * states.bytes_per_client
        is_worth_keeping = path.exists() and live_bytes >= _LEAST_LIVE_SHARE * path.stat().st_size
        if not (is_worth_keeping and (copy_of(path).exists() or duplicate(path, copy_of(path)))):
            places[is_there] = -1
    changed = states.clients[np.isin(places[states.clients], (-1, step))]
    streamed = {MEMBER: functools.partial(states.save, clients=changed)}
    copy_of(path_of(folder, step)).unlink(missing_ok=True)  # An undone attempt may have left one.
    write_arrays(path_of(folder, step), {}, storage.TRAINING_FORMAT, streamed)
    places[changed] = step
    states.saved_in = places.copy()
    return places


def load(folder: Path, places: np.ndarray, states: ClientStates) -> None:
    for step in steps_in(places):
        load_from(path_of(folder, step), states, places == step)
    states.saved_in = places.copy()


def load_from(path: Path, states: ClientStates, is_wanted: np.ndarray | None = None) -> None:
    with zipfile.ZipFile(path) as archive, archive.open(f"{MEMBER}.npy") as member:
        states.load(member, is_wanted)
