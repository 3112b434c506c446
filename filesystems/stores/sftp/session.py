"""Keeps the connection to one server, and runs requests over it."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import asyncssh
import fsspec.config
import sshfs

from ... import errors
from ...core.redaction import remember_secrets
from ...errors import AlreadyExistsError, OpError, UnimplementedError, UnknownError
from ..shared.drivers import PerProcess
from ..shared.http_errors import applying_options, classify_driver_error
from ..shared.requests import Requests
from ..shared.switches import for_driver
from . import host_keys

T = TypeVar("T")

_NOT_FOR_ASYNCSSH = ("pool_type", "max_sessions", "timeout", "skip_instance_cache", "use_listings_cache")
_ERRORS: tuple[tuple[Any, type[OpError]], ...] = (
    ((asyncssh.SFTPNoSuchFile, asyncssh.SFTPNoSuchPath), errors.NotFoundError),
    ((asyncssh.SFTPPermissionDenied, asyncssh.SFTPWriteProtect), errors.PermissionDeniedError),
    (asyncssh.SFTPFileAlreadyExists, AlreadyExistsError),
    ((asyncssh.SFTPNoSpaceOnFilesystem, asyncssh.SFTPQuotaExceeded), errors.ResourceExhaustedError),
    (asyncssh.SFTPOpUnsupported, UnimplementedError),
    ((asyncssh.PermissionDenied, asyncssh.KeyExchangeFailed), errors.UnauthenticatedError),
    (
        (asyncssh.SFTPNoConnection, asyncssh.SFTPConnectionLost, asyncssh.DisconnectError, asyncssh.ChannelOpenError),
        errors.UnavailableError,
    ),
    (BrokenPipeError, errors.UnavailableError),
    (asyncssh.SFTPError, UnknownError),
)


def _translate(error: BaseException) -> OpError:
    if isinstance(error, host_keys.UntrustedHostError):
        return errors.UnauthenticatedError(error.reason)
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        advice = "if you trust it, put it there, as `ssh-keyscan` prints it"
        return errors.UnauthenticatedError(f"known_hosts does not vouch for the host key ({error.reason}); {advice}")
    for theirs, ours in _ERRORS:
        if isinstance(error, theirs):
            return ours(f"the server answered: {error}")
    return classify_driver_error(error)


def _hang_up(loop: asyncio.AbstractEventLoop, reference: weakref.ref[asyncssh.SSHClientConnection]) -> None:
    if ssh := reference():
        loop.call_soon_threadsafe(ssh.close)


class _Connection:
    """One SFTP session, made again when it has broken."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = dict(options)
        self._session_options = {
            "path_errors": "surrogateescape",
            **(self._options.pop("sftp_client_kwargs", None) or {}),
        }
        self._connecting = asyncio.Lock()
        self._ssh: Any = None
        self._client: Any = None

    async def client(self) -> Any:
        """Gives asyncssh's SFTP client, connecting first if there is no live one."""
        async with self._connecting:
            if self._client is None or self._ssh.is_closed():
                try:
                    with applying_options():
                        self._ssh = await host_keys.connect(self._options)
                    weakref.finalize(self, _hang_up, asyncio.get_running_loop(), weakref.ref(self._ssh)).atexit = False
                except FileNotFoundError as error:  # a key file, which must not pass for the remote path
                    raise errors.UnauthenticatedError(f"cannot read {error.filename}") from error
                self._client = await self._ssh.start_sftp_client(**self._session_options)
            return self._client

    async def use(self, request: Callable[[Any], Awaitable[T]]) -> T:
        """Runs one attempt, and drops the connection if the failure shows that it is broken."""
        client = await self.client()
        try:
            return await request(client)
        except BaseException as error:
            # An OpError is our own verdict on a file, and says nothing of the connection that other files share.
            is_broken = not isinstance(error, OpError) and isinstance(_translate(error), errors.UnavailableError)
            if is_broken and client is self._client:
                self._client = None
                self._ssh.abort()
            raise


def _all_options(authority: str, options: dict[str, Any]) -> dict[str, Any]:
    """Merges `options` with what the URL names and with fsspec's own settings."""
    url = urlsplit("//" + authority)
    named = {"host": url.hostname, "port": url.port, "username": url.username, "password": url.password}
    from_url = {name: unquote(value) if isinstance(value, str) else value for name, value in named.items() if value}
    return for_driver(sshfs.SSHFileSystem, fsspec.config.apply_config(sshfs.SSHFileSystem, options | from_url))


def host_key_options(authority: str, options: dict[str, Any]) -> dict[str, Any]:
    """What sshfs needs beside `options` when it connects by itself, since by default it checks no key."""
    given = _all_options(authority, options)
    checked = host_keys.checking_host_key(given)
    return {name: value for name, value in checked.items() if value is not given.get(name)}


class Session:
    """Runs requests on one server. A request is an async function that is given asyncssh's SFTP client."""

    def __init__(self, authority: str, options: dict[str, Any]) -> None:
        self._requests = Requests(options, _translate)
        options = {"keepalive_interval": 15} | _all_options(authority, options)
        remember_secrets(options)
        for name in _NOT_FOR_ASYNCSSH:
            options.pop(name, None)
        self._connection = PerProcess(lambda: _Connection(options))

    def run(self, what: str, request: Callable[[Any], Awaitable[T]], *, size: int = 0, retry: bool = True) -> T:
        """Runs a request and waits for its result. Even without `retry`, connecting is retried."""
        connection = self._connection.get()
        if not retry:
            self._requests.run("connect", connection.client)  # connecting is always safe to repeat
        return self._requests.run(what, lambda: connection.use(request), size=size, retry=retry)

    def call(self, method: str, *arguments: str, retry: bool = True) -> Any:
        """Runs one method of the SFTP client, by its name."""
        return self.run(" ".join([method, *arguments]), lambda sftp: getattr(sftp, method)(*arguments), retry=retry)

    def start(self, what: str, request: Callable[[Any], Awaitable[object]]) -> None:
        """Starts a request without retries, and does not wait for it."""
        connection = self._connection.get()
        self._requests.start(what, lambda: connection.use(request), retry=False)
