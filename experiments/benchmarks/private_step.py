"""Times a step of DP-SGD with batches of 256, beside our plain step and beside Opacus.

The models are those of the workloads mlp and cnn, and one client has 10,000 images. Each run is a
process of its own, and the contenders take turns. Opacus is installed into a venv under --venvs.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

OPACUS = "opacus==1.6.0 torch==2.13.0"
STEPS = {"mlp": 100, "cnn": 2}
CONTENDERS = ("plain", "private", "torch", "opacus hooks", "opacus ghost")


def by_fedtrain(model: str, is_private: bool) -> float:
    """Returns a median round's seconds per step, with the drawing of batches and noise."""
    import fedtrain

    rng = np.random.default_rng(0)
    data = (rng.integers(0, 256, (10_000, 28, 28, 1), np.uint8), rng.integers(0, 10, 10_000))
    privacy = {"privacy_unit": "row", "noise_multiplier": 1.0, "classes": [*"0123456789"]}
    with tempfile.TemporaryDirectory() as folder:
        run = fedtrain.train(
            data=data, model=model, num_clients=1, batch_size=256, local_steps=STEPS[model],
            rounds=7, learning_rate=0.05, validation_fraction=0, test_fraction=0, engine="compiled",
            run_dir=folder, **(privacy if is_private else {}),
        )  # fmt: skip
    return statistics.median(record["seconds"] for record in run.history[1:]) / STEPS[model]


def opacus_python(venvs: Path) -> Path:
    python = venvs / "opacus/bin/python"
    if not (installed := venvs / "opacus/installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venvs / "opacus"], check=True)
        subprocess.run([python, "-m", "pip", "install", *OPACUS.split()], check=True)
        installed.touch()
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="mlp,cnn")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--venvs", type=Path, default=Path("runs/benchmark-venvs"))
    parser.add_argument("--only", choices=CONTENDERS[:2], help="run this one here")
    args = parser.parse_args()
    if args.only:
        print(by_fedtrain(args.models, args.only == "private"))
        return
    peer = [opacus_python(args.venvs), Path(__file__).parent / "contenders/run_opacus.py"]
    for model in args.models.split(","):
        seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
        for name in CONTENDERS * args.repeats:
            command = [sys.executable, __file__, f"--models={model}", f"--only={name}"]
            if name not in CONTENDERS[:2]:
                command = [*peer, model, name.split()[-1], str(STEPS[model])]
            seconds[name].append(float(subprocess.check_output(command)))
        for name, each in seconds.items():
            print(f"{model} {name:13} {1000 * statistics.median(each):8.2f} ms per step")


if __name__ == "__main__":
    main()
