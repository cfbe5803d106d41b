"""What a user's step function returned: step_outputs/step-N.npz holds the steps up to N."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from fedtrain.runs.archives import read_arrays, write_arrays

_FOLDER = "step_outputs"


def write(run_dir: Path, step: int, outputs: dict[str, np.ndarray]) -> None:
    (run_dir / _FOLDER).mkdir(exist_ok=True)
    groups = {"names": list(map(np.array, outputs)), "values": list(outputs.values())}
    write_arrays(run_dir / _FOLDER / f"step-{step:08d}.npz", groups)


def forget_after(run_dir: Path, step: int) -> None:
    for path in run_dir.glob(f"{_FOLDER}/step-*.npz"):
        if int(path.stem.removeprefix("step-")) > step:
            path.unlink()


def read(run_dir: Path) -> dict[str, np.ndarray]:
    parts = [read_arrays(path) for path in sorted(run_dir.glob(f"{_FOLDER}/step-*.npz"))]
    names = map(str, parts[0]["names"]) if parts else ()
    return {name: np.concatenate([p["values"][i] for p in parts]) for i, name in enumerate(names)}
