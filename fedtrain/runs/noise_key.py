"""Keeps a private simulation's secret key in its run directory, for as long as it is unfinished.

With the key a killed run resumes exactly, but anyone who has it can subtract the noise.
"""

from __future__ import annotations

from fedtrain.errors import RunError
from fedtrain.runs import storage
from fedtrain.runs.directory import RunDirectory
from fedtrain.system.secret_draws import KEY_BYTES, SecretDraws


def load_or_store(run: RunDirectory, draws: SecretDraws) -> None:
    """Loads an unfinished run's key into `draws`, or else stores the key that `draws` has."""
    if not draws.is_secret:
        return
    if not run.noise_key.exists():
        with storage.replacing(run.noise_key, secret=True) as file:
            file.write(draws.key)
    draws.key = run.noise_key.read_bytes()
    if len(draws.key) != KEY_BYTES:
        raise RunError(f"{run.noise_key} is damaged; restore it, or choose a new --run_dir.")


def delete(run: RunDirectory) -> None:
    """Deletes the key once training has ended. A run that is extended then draws a new one."""
    for path in (run.noise_key, storage.partial_name(run.noise_key)):
        path.unlink(missing_ok=True)
