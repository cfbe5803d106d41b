"""A site's folder: its audit log, its secret, a folder for each study, and the latest model."""

from __future__ import annotations

import collections
import contextlib
import datetime
import hmac
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from fedtrain.errors import RunError, UserError
from fedtrain.federation.base import Refused
from fedtrain.migrations import site_folders
from fedtrain.privacy.accounting import Release
from fedtrain.runs import storage
from fedtrain.sites.messages import Payload


class AuditLine(NamedTuple):
    """What the audit log says of the question that a message answers."""

    study: str | None = None
    question: str | None = None
    kind: str = "done"
    round: int | None = None


class Receipt(NamedTuple):
    """What a noisy answer has cost. One that `is_repeated` was paid for earlier."""

    release: Release
    is_repeated: bool


class SiteFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.export = self.path / "export"
        self.audit = self.path / "audit.jsonl"
        self.studies = self.path / "studies"
        self.privacy = self.path / "privacy.json"
        self._secrets = self.path / "site.json"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        if self.export.exists() and not self.audit.exists():
            raise UserError(
                f"{self.path} is no site's folder, and its export would be replaced; choose "
                "another --site_dir."
            )
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock.acquire()
            self.audit.touch(0o600)
            if not self.studies.exists():
                with storage.replacing_folder(self.studies) as studies:
                    site_folders.copy_studies(self.path, studies)
            if not self._secrets.exists():
                sent = site_folders.digests_sent_without_key(self.audit)
                content = {"key": secrets.token_hex(32), "digests_sent_without_key": sent}
                storage.write_json(self._secrets, content, secret=True)
        except filelock.Timeout:
            raise UserError(
                f"Another process has joined from {self.path}; end it, or give each site its own "
                "--site_dir."
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --site_dir."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def record(
        self,
        line: AuditLine,
        payload: Payload,
        sums: dict[str, str],
        unmasked: int,
        receipt: Receipt | None,
    ) -> None:
        """Writes a message into the audit log. Nothing is sent unless this has succeeded.

        Args:
          line: what it answers.
          payload: the message.
          sums: for each of its counts and sums by name, "masked" or "not masked".
          unmasked: how many bytes of a model's update it holds without masks.
          receipt: what it has cost, if it has noise.
        """
        message = json.loads(payload.text)
        entry = {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            **line._asdict(),
            "kind": "refusal" if message.pop("kind") == "refusal" else line.kind,
            "bytes": payload.size,
            "content": message.pop("content", {}) | {k: v for k, v in message.items() if v},
            "sums": sums,
            "unmasked_update_bytes": unmasked,
            "masking": sorted(payload.masking),
        }
        if receipt:
            entry["privacy"] = {**receipt.release._asdict(), "repeated": receipt.is_repeated}
        try:
            with self.audit.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise RunError(
                f"Cannot write {self.audit}: {error.strerror}. Nothing is sent without it."
            ) from None

    def noisy_answers(self) -> collections.Counter[str]:
        """Returns for each study how many answers the audit log shows to have cost privacy."""
        with self.audit.open(encoding="utf-8") as file:
            paid = (line for line in file if line.endswith('"repeated": false}}\n'))
            # A kill can leave half a line, which the next one then continues.
            entries = (json.loads(line[line.rindex('{"time": ') :]) for line in paid)
            return collections.Counter(entry["study"] for entry in entries)

    def secret_of(self, text: str) -> bytes:
        """Returns 32 bytes that follow from the text, and that only this site can know."""
        return hmac.digest(
            storage.read_json(self._secrets)["key"].encode(), text.encode(), "sha256"
        )

    def keyed_digest(self, study: str, digest: str, earlier: str | None) -> str:
        """Returns a digest of the rows that nobody else can test a guess against.

        Raises:
          Refused: the site has given another digest, `earlier`, in this study.
        """
        stored = storage.read_json(self._secrets)
        of_folder, of_rows = (self.secret_of(f"{study} {text}").hex() for text in ("", digest))
        keyed = of_folder[:16] + of_rows
        if earlier in (None, keyed) or earlier == digest in stored["digests_sent_without_key"]:
            return earlier or keyed
        if not str(earlier).startswith(of_folder[:16]) and not stored["digests_sent_without_key"]:
            raise Refused(
                f"{self.path} does not know this study. Join with the --site_dir that this run "
                "began with, or restore it.",
                "no_state",
            )
        raise Refused(
            "This site's rows are not those with which it began the run. Give the same --data, "
            "--test_data and reading flags again, or ask the coordinator for a new run.",
            "other_data",
        )

    def make_latest(self, study: str) -> None:
        with storage.replacing_folder(self.export) as partial:
            shutil.copytree(self.studies / study / "export", partial, dirs_exist_ok=True)
