"""Checks a host's key against the user's `known_hosts` before any credential is sent, as ssh does.

ssh_config(5) says what `StrictHostKeyChecking` does about a host that is unknown, and about a key that has changed:

    yes, ask     refuses both; `ask` is the default, and we have nobody to ask
    accept-new   records the first, and refuses the second
    no, off      records the first, and goes on after the second, though without a password
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh.config import SSHClientConfig

from ...core.logs import logger
from ...errors import InvalidArgumentError, StoreWarning

_log = logger(__name__)
_USER_FILES = ("~/.ssh/known_hosts", "~/.ssh/known_hosts2")
_SYSTEM_FILES = ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2")
_STRICT = ("yes", "true", "ask")
_LAX = ("no", "false", "off")
_PLACE = ("host", "port", "username", "config", "host_key_alias")  # the options that choose what ssh's config says

# asyncssh passes over the keywords that it has no use for, and has no public way to ask for one.
SSHClientConfig._handlers.setdefault("stricthostkeychecking", ("StrictHostKeyChecking", SSHClientConfig._set_string))


class UntrustedHostError(asyncssh.HostKeyNotVerifiable):  # type: ignore[misc]
    """Its `reason` says why, and how to trust the host."""


class _ToleratedChangeError(UntrustedHostError):
    """The key has changed, and ssh's config allows a login that gives away no secret."""


def _read(files: Sequence[str]) -> asyncssh.SSHKnownHosts:
    """As ssh does, it passes over a file that is missing and a line that is malformed."""
    known = asyncssh.SSHKnownHosts()
    for file in files:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for line in Path(file).expanduser().read_text("utf-8-sig", "replace").splitlines():
                with contextlib.suppress(ValueError):
                    known.load(line)
    return known


def _record(file: Path, name: str, key: asyncssh.SSHKey) -> None:
    kind, text, *_ = key.export_public_key().split()
    try:
        file.parent.mkdir(0o700, exist_ok=True)
        with file.open("ab") as hosts:
            lacks_newline = hosts.tell() and not file.read_bytes().endswith(b"\n")
            hosts.write((b"\n" if lacks_newline else b"") + b" ".join([name.encode(), kind, text]) + b"\n")
    except OSError as error:  # ssh goes on too
        _log.info("the key of %s cannot be recorded in %s: %s", name, file, error.strerror)
    else:
        _log.info("recorded the key %s of %s in %s", key.get_fingerprint(), name, file)


@dataclasses.dataclass(frozen=True)
class _Policy:
    """What ssh's config says of one host. It keeps no state, so a driver that connects again can use it again."""

    user_files: tuple[str, ...]
    system_files: tuple[str, ...]
    alias: str | None  # which ssh records without a port
    strictness: str
    has_no_password: bool = False

    @classmethod
    def of(cls, configured: asyncssh.SSHClientConnectionOptions) -> _Policy:
        config = configured.config
        strictness = str(config.get("StrictHostKeyChecking", "ask")).lower()
        if strictness not in (*_STRICT, "accept-new", *_LAX):
            raise InvalidArgumentError(f"StrictHostKeyChecking must be yes, ask, accept-new or no, not {strictness!r}")
        user_files = tuple(map(os.path.expanduser, config.get("UserKnownHostsFile", _USER_FILES)))
        return cls(
            user_files, tuple(config.get("GlobalKnownHostsFile", _SYSTEM_FILES)), configured.host_key_alias, strictness
        )

    def name(self, host: str, port: int | None) -> str:
        return self.alias or (host if port in (None, 22) else f"[{host}]:{port}")

    def look_up(self, host: str, address: str, port: int | None) -> Any:
        """The host's keys, its authorities, and the revoked keys.

        By this port alone: asyncssh would fall back to the key of port 22, which is often another machine's.
        """
        return _read(self.user_files + self.system_files).match(self.name(host, port), "", None)[:3]

    def client(self) -> asyncssh.SSHClient:
        return _Client(self)

    def decide(self, host: str, port: int, key: asyncssh.SSHKey) -> None:
        """Raises unless the connection may go on with a key that is neither trusted nor revoked."""
        name = self.name(host, port)
        if self.look_up(host, "", port)[0]:
            self._decide_on_change(name, key)
        elif self.strictness in _STRICT:
            raise UntrustedHostError(
                f"{name} is not in known_hosts, so nothing vouches for its key {key.get_fingerprint()}; if that is "
                f"its key, connect once with `ssh -p {port} {host}` to record it, or set `StrictHostKeyChecking "
                "accept-new` for it in ~/.ssh/config"
            )
        elif self.user_files:
            _record(Path(self.user_files[0]), name, key)

    def _decide_on_change(self, name: str, key: asyncssh.SSHKey) -> None:
        cause = f"the host key is not the one in known_hosts, but {key.get_fingerprint()}"
        advice = f"if it was changed on purpose, remove the old one with `ssh-keygen -R '{name}'`"
        if self.strictness not in _LAX:
            raise UntrustedHostError(f"{cause}; {advice}")
        if not self.has_no_password:
            raise _ToleratedChangeError(f"{cause}, so no password is sent; {advice}")
        warnings.warn(f"{name}: {cause}; going on, as StrictHostKeyChecking is off", StoreWarning, stacklevel=1)


class _Client(asyncssh.SSHClient):  # type: ignore[misc]
    def __init__(self, policy: _Policy) -> None:
        self._policy = policy

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self._policy.decide(host, port, key)
        return True


def checking_host_key(options: dict[str, Any], *, without_password: bool = False) -> dict[str, Any]:
    """asyncssh's options, with the check. The user's own `known_hosts` is left to asyncssh: None checks nothing."""
    if "known_hosts" in options:
        return options
    place = {"config": ()} | {name: options[name] for name in _PLACE if name in options}  # () is ~/.ssh/config
    configured = asyncssh.SSHClientConnectionOptions(client_keys=None, **place)
    policy = dataclasses.replace(_Policy.of(configured), has_no_password=without_password)
    ours: dict[str, Any] = {"client_factory": policy.client, "known_hosts": policy.look_up}
    is_known = any(policy.look_up(configured.host, "", configured.port)[:2])
    if not (is_known or configured.config.get("HostKeyAlgorithms")):
        ours["server_host_key_algs"] = "-*-cert-v01@openssh.com"  # ask for the key itself, which can be recorded
    if without_password:
        return ours | options | {"password_auth": False, "kbdint_auth": False, "agent_forwarding": False}
    return ours | options


async def connect(options: dict[str, Any]) -> asyncssh.SSHClientConnection:
    """Logs in to a host that has passed the check."""
    try:
        return await asyncssh.connect(**checking_host_key(options))
    except _ToleratedChangeError as change:  # asyncssh has chosen its ways to log in before it sees the key
        try:
            return await asyncssh.connect(**checking_host_key(options, without_password=True))
        except asyncssh.PermissionDenied:
            raise change from None
