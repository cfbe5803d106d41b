"""Names the files of a run directory, locks it, and checks that a command may resume it."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from fedtrain.errors import UserError, listing
from fedtrain.migrations import manifests
from fedtrain.runs import identity, storage

_LOCK = ".lock"


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self.path / "run.json"
        self.flags = self.path / "flags.txt"
        self.setting = self.path / "setting.txt"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.checkpoints = self.path / "checkpoints"
        self.export = self.path / "export"
        self.clients = self.path / "clients.csv"
        self.coefficients = self.path / "coefficients.csv"
        self.report = self.path / "report.html"
        self.cluster = self.path / "cluster"
        self.privacy = self.path / "privacy.json"
        self.begun = self.path / ".study.json"
        self.noise_key = self.path / "noise.key"
        self.delivered = self.path / "delivered.json"
        self.logs = self.path / "logs"
        self.tensorboard = self.path / "tensorboard"

    @classmethod
    def new(cls, name: str) -> RunDirectory:
        """Makes a folder under runs/ that no other process has."""
        stem = f"runs/{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
        for attempt in itertools.count(1):
            path = Path(stem if attempt == 1 else f"{stem}-{attempt}")
            with _writing_to(path):
                path.parent.mkdir(exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        return cls(path)

    def check_same_run(self, current: dict[str, Any]) -> None:
        """Refuses a folder unless it is new, empty, or made by the same settings and data."""
        if self.manifest.exists():
            if changes := identity.differences(self.stored_identity(), current):
                raise UserError(
                    f"{self.path} holds another run: {'; '.join(changes)}. Undo that to resume, "
                    "or choose a new --run_dir."
                )
        elif self.path.exists():
            unfinished = (self.begun, *map(storage.partial_name, (self.manifest, self.begun)))
            ours = {_LOCK, "lost+found", *(path.name for path in unfinished)}
            with _writing_to(self.path):
                others = sorted({entry.name for entry in self.path.iterdir()} - ours)
            if others:
                raise UserError(
                    f"{self.path} is no run directory and holds {listing(others, 3)}; choose a new "
                    "or empty --run_dir."
                )

    def stored_setting(self, name: str) -> object:
        return self.stored_identity()["settings"].get(name) if self.manifest.exists() else None

    def stored_identity(self) -> dict[str, Any]:
        stored = storage.read_json(self.manifest, storage.SETTINGS_FORMAT)
        if not {"settings", "data"} <= set(stored):
            raise UserError(f"{self.path} is no run directory; choose a new or empty --run_dir.")
        return manifests.manifest(stored)

    @property
    def has_secret_noise(self) -> bool:
        """Whether all the noise of this run, which must be private, came from a secret key."""
        stored = self.stored_identity()
        return not stored.get("noise_is_from_seed") and "noise_seed" not in stored["settings"]

    def read_summary(self) -> dict[str, Any]:
        return manifests.summary(storage.read_json(self.summary, remedy=storage.WRITE_AGAIN))

    def finished_summary(self, step: int) -> dict[str, Any] | None:
        """Returns the summary, if the run has reached `step`, stopped early or converged."""
        if not self.summary.exists():
            return None
        summary = self.read_summary()
        has_ended = summary["stopped_early"] or summary.get("fit")
        return summary if summary["step"] >= step or has_ended else None

    def clear(self) -> None:
        """Removes what a run has written before it had a model."""
        for folder in (self.checkpoints, self.tensorboard):
            shutil.rmtree(folder, ignore_errors=True)
        for path in (self.metrics, self.flags, self.manifest):
            path.unlink(missing_ok=True)

    def make(self) -> None:
        with _writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def claimed(self, current: dict[str, Any]) -> Iterator[None]:
        """Locks the folder and writes run.json. The system frees the lock if the process dies."""
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        self.make()
        with _writing_to(self.path):
            try:
                lock.acquire()
            except filelock.Timeout:
                raise UserError(
                    f"Another process is training in {self.path}; wait for it, or choose another "
                    "--run_dir."
                ) from None
        try:
            self.check_same_run(current)
            with _writing_to(self.path):
                if not self.manifest.exists():
                    storage.write_json(self.manifest, current, storage.SETTINGS_FORMAT)
                self.begun.unlink(missing_ok=True)
                self.checkpoints.mkdir(exist_ok=True)
            yield
        finally:
            lock.release()


@contextlib.contextmanager
def _writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to {path}: {error.strerror}. Choose another --run_dir."
        ) from None
