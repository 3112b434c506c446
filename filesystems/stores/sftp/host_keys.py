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
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import asyncssh
from asyncssh.config import SSHClientConfig
from asyncssh.public_key import get_default_public_key_algs

from ...core.logs import logger
from ...errors import InvalidArgumentError, StoreWarning

_log = logger(__name__)
_USER_FILES = ("~/.ssh/known_hosts", "~/.ssh/known_hosts2")
_SYSTEM_FILES = ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2")
_STRICT = ("yes", "true", "ask")
_LAX = ("no", "false", "off")
_PLACE = ("host", "port", "username", "config", "host_key_alias", "tunnel")  # what chooses, or overrides, ssh's config
_JUMP_HOST = re.compile(r"(?:ssh://)?(?:(?P<username>.+)@)?\[?(?P<host>.*?)\]?(?::(?P<port>\d+))?")

# asyncssh passes over the keywords that it has no use for, and has no public way to ask for one.
SSHClientConfig._handlers.setdefault("stricthostkeychecking", ("StrictHostKeyChecking", SSHClientConfig._set_string))


class UntrustedHostError(asyncssh.HostKeyNotVerifiable):  # type: ignore[misc]
    """Its `reason` says why, and how to trust the host."""


class _ToleratedChangeError(UntrustedHostError):
    """The key has changed, and ssh's config allows a login that gives away no secret."""


class _Entries(NamedTuple):
    """What known_hosts has for one name."""

    keys: Sequence[asyncssh.SSHKey]
    authorities: Sequence[asyncssh.SSHKey]
    revoked: Sequence[asyncssh.SSHKey]


def _read(files: Sequence[str]) -> asyncssh.SSHKnownHosts:
    """Loads known_hosts files. As ssh does, it passes over a file that is missing and a line that is malformed."""
    known = asyncssh.SSHKnownHosts()
    for file in files:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for line in Path(file).expanduser().read_text("utf-8-sig", "replace").splitlines():
                with contextlib.suppress(ValueError):
                    known.load(line)
    return known


def _user_files(configured: asyncssh.SSHClientConnectionOptions) -> tuple[str, ...]:
    """Gives the user's known_hosts files, with ssh's tokens (`%h`, `%d`) expanded.

    asyncssh does that for other keywords only, and lacks two tokens.
    """
    config = configured.config
    if (files := config.get("UserKnownHostsFile")) is None:
        return tuple(map(os.path.expanduser, _USER_FILES))
    config._tokens |= {"k": configured.host_key_alias or config._tokens["n"], "j": config.get("ProxyJump") or ""}
    return tuple(config._expand_val(os.path.expanduser(file)) for file in files)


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

    typed_host: str  # as in the URL, which is the name that finds this host's settings
    user_files: tuple[str, ...]
    system_files: tuple[str, ...]
    alias: str | None  # which ssh records without a port
    strictness: str
    has_no_password: bool = False

    @classmethod
    def of(cls, typed_host: str, configured: asyncssh.SSHClientConnectionOptions) -> _Policy:
        config = configured.config
        strictness = str(config.get("StrictHostKeyChecking", "ask")).lower()
        if strictness not in (*_STRICT, "accept-new", *_LAX):
            raise InvalidArgumentError(f"StrictHostKeyChecking must be yes, ask, accept-new or no, not {strictness!r}")
        system_files = tuple(config.get("GlobalKnownHostsFile", _SYSTEM_FILES))
        return cls(typed_host, _user_files(configured), system_files, configured.host_key_alias, strictness)

    def name(self, host: str, port: int | None) -> str:
        """Gives the name under which known_hosts has the host."""
        return self.alias or (host if port in (None, 22) else f"[{host}]:{port}")

    def _entries(self, host: str, port: int | None) -> _Entries:
        """Gives the entries for this port alone.

        asyncssh would fall back to port 22, which is often another machine.
        """
        return _Entries(*_read(self.user_files + self.system_files).match(self.name(host, port), "", None)[:3])

    def look_up(self, host: str, address: str, port: int | None) -> _Entries:
        """Gives the entries for asyncssh. As with ssh, those without a port count too, unless this port has a key.

        Their keys are left to `decide`, since asyncssh would ask the host for no other kind of key than theirs.
        """
        own, bare = self._entries(host, port), self._entries(host, None)
        if own.keys:
            return own
        return _Entries([], [*own.authorities, *bare.authorities], [*own.revoked, *bare.revoked])

    def algorithms(self, host: str, port: int) -> str | None:
        """The kinds of key to ask for. None leaves it to asyncssh, which asks only for those that it trusts."""
        trusted = self.look_up(host, "", port)
        if trusted.keys:
            return None
        if trusted.authorities:
            return "default"  # a certificate, or else a plain key
        # A plain key, which can be recorded; best of a kind that an entry without a port could match.
        likely = {algorithm for key in self._entries(host, None).keys for algorithm in key.sig_algorithms}
        return b",".join(sorted(get_default_public_key_algs(), key=lambda each: each not in likely)).decode()

    def client(self) -> asyncssh.SSHClient:
        return _Client(self)

    def decide(self, host: str, port: int, key: asyncssh.SSHKey) -> None:
        """Raises unless the connection may go on with a key that is neither trusted nor revoked."""
        name = self.name(host, port)
        if self._entries(host, port).keys:
            self._decide_on_change(name, key)
        elif key in self._entries(host, None).keys:
            return  # ssh records nothing either
        elif self.strictness in _STRICT:
            raise UntrustedHostError(
                f"{name} is not in known_hosts, so nothing vouches for its key {key.get_fingerprint()}; if that is "
                f"its key, connect once with `ssh -p {port} {self.typed_host}` to record it, or set "
                f"`StrictHostKeyChecking accept-new` for {self.typed_host} in ~/.ssh/config"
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


@dataclasses.dataclass(frozen=True)
class _Jump:
    """A tunnel through the hosts of a `ProxyJump`. asyncssh's own would not check them by ssh's rules."""

    hosts: str  # with commas between, the nearest first
    inherited: dict[str, Any] = dataclasses.field(repr=False)

    async def create_connection(self, session_factory: Any, host: str, port: int) -> Any:
        nearer, _, last = self.hosts.rpartition(",")
        match = _JUMP_HOST.fullmatch(last.strip())
        assert match  # any text is a host's name
        place = match.groupdict() | {"port": int(match["port"] or 0), "tunnel": nearer}
        jump_host = await connect(self.inherited | {name: value for name, value in place.items() if value})
        try:
            channel, connection = await jump_host.create_connection(session_factory, host, port)
        except BaseException:
            jump_host.close()
            raise
        connection.set_tunnel(jump_host)  # which it closes with itself
        return channel, connection


def checking_host_key(options: dict[str, Any], *, without_password: bool = False) -> dict[str, Any]:
    """Adds the check of the host's key to asyncssh's options.

    A `known_hosts` option of the user's is left to asyncssh, to which None means no check.
    """
    place = {"config": ()} | {name: options[name] for name in _PLACE if name in options}  # () is ~/.ssh/config
    configured = asyncssh.SSHClientConnectionOptions(client_keys=None, **place)
    if isinstance(configured.tunnel, str):
        inherited = {name: value for name, value in options.items() if name in ("config", "passphrase")}
        options = options | {"tunnel": _Jump(configured.tunnel, inherited)}
    if "known_hosts" in options:
        return options
    policy = dataclasses.replace(_Policy.of(options["host"], configured), has_no_password=without_password)
    ours: dict[str, Any] = {"client_factory": policy.client, "known_hosts": policy.look_up}
    algorithms = policy.algorithms(configured.host, configured.port)
    if algorithms and not configured.config.get("HostKeyAlgorithms"):
        ours["server_host_key_algs"] = algorithms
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
