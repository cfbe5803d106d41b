"""The coordinator's folder of keys, and the invitation that each site gets from it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import re
import ssl
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from fedtrain.errors import UserError, first_line, listing, suggestion
from fedtrain.runs import storage
from fedtrain.sites import keys

log = logging.getLogger(__name__)

MOST_SITES = 1000  # The sum of more masked updates would overflow.


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, spelled: str, flag: str) -> Address:
        match = re.fullmatch(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", spelled)
        if not match or not 0 < int(match[2]) < 2**16:
            raise UserError(
                f"{flag} must be HOST:PORT, such as fl.example.org:8443, not {spelled!r}."
            )
        return cls(match[1].strip("[]").lower(), int(match[2]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclasses.dataclass(frozen=True)
class Invitation:
    """All that a site needs to reach its coordinator, and to know that it is the right one."""

    site: str
    address: str
    certificate: str
    private_key: str = dataclasses.field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Invitation:
        content = storage.read_json(path)
        try:
            invitation = cls(*(str(content[field.name]) for field in dataclasses.fields(cls)))
            Address.parse(invitation.address, "its address")
            keys.load(invitation.private_key)
            invitation.tls_context()
        except (KeyError, ValueError, TypeError, ssl.SSLError):
            raise UserError(
                f"{path} is no invitation, or is damaged; ask the coordinator for it again."
            ) from None
        if problem := keys.validity_problem(invitation.certificate):
            raise UserError(
                f"The coordinator's certificate in {path} {problem}. Ask for a new invitation, "
                "which `fedtrain invite --renew` makes."
            )
        if path.stat().st_mode & 0o077:
            log.warning("Other users of this machine can read the key in %s; chmod 600 it.", path)
        return invitation

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.load_verify_locations(cadata=self.certificate)
        return context


class Register(NamedTuple):
    """Who may connect.

    Attributes:
      invited: each site's name, by its public key.
      revoked: the same for the keys that no longer count.
    """

    address: Address
    invited: dict[str, str]
    revoked: dict[str, str]


class FederationFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.key = self.path / "coordinator.key"
        self.certificate = self.path / "coordinator.crt"
        self._register = self.path / "federation.json"
        self._invitations = self.path / "invitations"
        self._last_read: tuple[tuple[int, int], Register] | None = None

    def register(self) -> Register:
        """Reads the register anew if it has changed, so that a running `serve` heeds `invite`."""
        if not self._register.is_file():
            raise UserError(f"{self.path} holds no federation; make one with `fedtrain invite`.")
        status = self._register.stat()
        version = (status.st_ino, status.st_mtime_ns)
        if self._last_read is None or self._last_read[0] != version:
            content = storage.read_json(self._register)
            try:
                address = Address.parse(content["address"], "its address")
                register = Register(address, dict(content["invited"]), dict(content["revoked"]))
            except (KeyError, TypeError, ValueError) as error:
                raise UserError(
                    f"{self._register} is damaged ({first_line(error)}); restore it."
                ) from None
            self._last_read = (version, register)
        return self._last_read[1]

    def invite(
        self, address: str | None, sites: Sequence[str], revoke: Sequence[str], renew: bool
    ) -> dict[str, Path]:
        """Revokes, then adds. Returns the invitation of each of `sites`.

        A site that is invited already keeps its key, unless it is also in `revoke`. To `renew` is
        to make a new certificate, and so a new invitation for every site. Its old key is revoked.
        """
        if not (sites or revoke or renew):
            raise UserError("invite needs --sites, --revoke or --renew.")
        _check(self._changeable_register(address), sites, revoke)
        with self._locked():
            register = self._changeable_register(address)
            if renew:
                staying = [name for name in register.invited.values() if name not in revoke]
                sites, revoke = [*dict.fromkeys([*staying, *sites])], [*staying, *revoke]
            if renew or not self._register.exists():
                self._make_coordinator(register.address)
            for key, name in list(register.invited.items()):
                if name in revoke:
                    register.revoked[key] = register.invited.pop(key)
                    self._invitation_of(name).unlink(missing_ok=True)
            for name in sites:
                if name not in register.invited.values():
                    register.invited[self._write_invitation(name, register.address)] = name
                elif not self._invitation_of(name).exists():
                    log.warning("%s is invited already; for a new key, add --revoke.", name)
            content = {**register._asdict(), "address": str(register.address)}
            storage.write_json(self._register, content)
        return {name: path for name in sites if (path := self._invitation_of(name)).exists()}

    def _changeable_register(self, spelled: str | None) -> Register:
        address = Address.parse(spelled, "--address") if spelled else None
        if self._register.exists():
            stored = self.register()
            if address not in (None, stored.address):
                raise UserError(
                    f"The invitations of {self.path} are for {stored.address}; remove --address, "
                    "or choose a new --federation."
                )
            return Register(stored.address, dict(stored.invited), dict(stored.revoked))
        if address is None:
            raise UserError(f"{self.path} is a new federation, so invite needs --address.")
        if address.host in ("0.0.0.0", "::"):
            raise UserError("--address must be one that the sites can dial; see --listen of serve.")
        return Register(address, {}, {})

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._invitations.mkdir(mode=0o700, exist_ok=True)
            with filelock.FileLock(self.path / ".lock"):
                yield
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from None

    def _make_coordinator(self, address: Address) -> None:
        key = keys.new_private_key()
        storage.write_text(self.key, key, secret=True)
        storage.write_text(self.certificate, keys.certificate(key, address.host))

    def _invitation_of(self, name: str) -> Path:
        return self._invitations / f"{name}.json"

    def _write_invitation(self, name: str, address: Address) -> str:
        """Returns the site's public key."""
        key = keys.new_private_key()
        invitation = Invitation(name, str(address), self.certificate.read_text(), key)
        storage.write_json(self._invitation_of(name), dataclasses.asdict(invitation), secret=True)
        return keys.public_key(key)


def _check(register: Register, sites: Sequence[str], revoke: Sequence[str]) -> None:
    known = [*register.invited.values(), *register.revoked.values()]
    for name in revoke:
        if name not in known:
            raise UserError(
                f"--revoke names {name!r}, but the sites are "
                f"{listing(sorted(register.invited.values())) or 'none'}.{suggestion(name, known)}"
            )
    # A name becomes a file's name, and some file systems do not tell upper from lower case.
    spellings = {name.casefold(): name for name in register.invited.values()}
    for name in sites:
        if not re.fullmatch(r"\w[\w.-]{0,59}", name):
            raise UserError(
                f"--sites names {name!r}; use up to 60 letters, digits, dots, dashes and "
                "underscores, beginning with a letter or digit."
            )
        other = spellings.setdefault(name.casefold(), name)
        if other != name or sites.count(name) > 1:
            raise UserError(f"--sites has {name!r} beside {other!r}; give each site its own name.")
    if len(spellings) > MOST_SITES:
        raise UserError(f"A federation has at most {MOST_SITES:,} sites; name fewer in --sites.")
