"""Stores what a user's step function returns. step_outputs/step-N.npz has the steps up to N."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from fedtrain.runs.archives import as_groups, from_groups, read_arrays, write_arrays

_FOLDER = "step_outputs"


def write(run_dir: Path, step: int, outputs: dict[str, np.ndarray]) -> None:
    (run_dir / _FOLDER).mkdir(exist_ok=True)
    write_arrays(run_dir / _FOLDER / f"step-{step:08d}.npz", as_groups(outputs))


def forget_after(run_dir: Path, step: int) -> None:
    for path in run_dir.glob(f"{_FOLDER}/step-*.npz"):
        if int(path.stem.removeprefix("step-")) > step:
            path.unlink()


def read(run_dir: Path) -> dict[str, np.ndarray]:
    paths = sorted(run_dir.glob(f"{_FOLDER}/step-*.npz"))
    parts = [from_groups(read_arrays(path)) for path in paths]
    return {name: np.concatenate([p[name] for p in parts]) for name in (parts[0] if parts else ())}
