"""Provides locks that outlive no holder: the store's own where it has one, and a lease anywhere else.

A lock is a small file that exists only while it is held. One that a crash left behind blocks nobody for long, and
tells the next writer that there may be something to clear up.
"""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ..errors import AbortedError, AlreadyExistsError, DeadlineExceededError, NotFoundError, OpError, UnimplementedError
from . import lifecycle
from .backend import FileStat, Lock, WriteMode, write_and_close
from .failures import reporting
from .location import Location
from .logs import logger

_log = logger(__name__)
LEASE_SECONDS = 15.0
_RENEWALS_PER_LEASE = 5
_FIRST_PAUSE = 0.005
_LEAST_RACE_SECONDS = 0.05

T = TypeVar("T")


class BusyError(DeadlineExceededError):
    """A live writer has the lock."""


class LockFile:
    """A writer's lock on one file: the store's own, or a lease.

    It exists before it is taken, so that an interrupt cannot lose the lock.
    """

    def __init__(self, location: Location) -> None:
        self._location = location
        self.lock = location.backend.native_lock(location.path) or Lease(location)

    def take(self, timeout: float | None = None) -> None:
        """Takes the lock. It waits for a live holder, and raises `BusyError` after any `timeout`, in seconds."""
        started = time.monotonic()
        pause = _FIRST_PAUSE
        with reporting("lock", self._location):
            self._location.require_writable()
            while not self._try():
                if timeout is not None and time.monotonic() - started >= timeout:
                    raise BusyError(f"another writer still holds it after {timeout:g} s")
                if pause == _FIRST_PAUSE:
                    _log.info("waiting for %s, which another writer holds", self._location)
                time.sleep(pause)
                pause = min(pause * 2, 0.5)
        if self.lock.was_abandoned or pause > _FIRST_PAUSE:
            verb = "took over the abandoned lock" if self.lock.was_abandoned else "got the lock"
            _log.info("%s %s after %.3f s", verb, self._location, time.monotonic() - started)

    def _try(self) -> bool:
        try:
            return self.lock.try_acquire()
        except UnimplementedError:
            if isinstance(self.lock, Lease):
                raise
        _log.info("using a lease for %s, since the store has refused its own lock", self._location)
        self.lock = Lease(self._location)
        return self.lock.try_acquire()

    def run(self, work: Callable[[], T]) -> T:
        """Calls `work` while it holds the lock, and gives the result."""
        try:
            try:
                self.take()
                return work()
            finally:
                self.lock.release()
        finally:  # Ctrl-C may have come just as the first began
            self.lock.release()


class _Sighting(NamedTuple):
    content: str  # of someone else's lease
    since: float


_held_leases: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()
_sightings: dict[str, _Sighting] = {}
lifecycle.after_fork(_held_leases.clear)


@functools.cache
def _process_space() -> str:
    """Equal for two processes only if they can check each other's ids; `-` where that cannot be told."""
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
            return boot.read().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return "-"


def _holder_is_gone(content: str) -> bool:
    """Whether a lease's content names a holder on this machine that is known to have ended."""
    match content.split():
        case [space, pid, token, _] if space == _process_space() != "-" and pid.isdecimal():
            if int(pid) == os.getpid():
                return token not in _held_leases
            try:
                os.kill(int(pid), 0)
            except (OSError, OverflowError) as error:
                return isinstance(error, ProcessLookupError)
    return False


def has_ended(holder: str) -> bool:
    """Whether a lock's earlier holder has stopped for good. One that only went silent may wake, and go on writing."""
    return not holder.strip() or _holder_is_gone(f"{holder} 0")


def _now() -> tuple[float, float]:
    return time.monotonic(), time.time()  # the first stands still while the machine sleeps; the second can be set


class Lease(Lock):
    """A lock for a store that has none: a file that its holder keeps rewriting.

    Whoever sees it unchanged for LEASE_SECONDS takes it over, so no two clocks are ever compared.
    """

    def __init__(self, location: Location) -> None:
        self._location = location.absolute()
        self._token = secrets.token_hex(12)
        self._renewals = 0
        self._made: FileStat | None = None  # until it is first renewed
        self._is_held_by_another = False
        self.holder = f"{_process_space()} {os.getpid()} {self._token}"
        self._renewed_at = (0.0, 0.0)
        self._renewing = threading.Lock()
        self._released = threading.Event()

    def _content(self) -> bytes:
        self._renewals += 1
        return f"{self.holder} {self._renewals}\n".encode()

    def _read(self) -> tuple[str, FileStat]:
        with reporting("lock", self._location):
            reader = self._location.backend.open_reader(self._location.path)
            try:
                content = bytearray(256)
                return content[: reader.read_scattered(0, [content], len(content))].decode("latin-1"), reader.stat
            finally:
                reader.close()

    def _create(self) -> None:
        """Creates the lease's file. Raises ALREADY_EXISTS if another writer has it."""
        backend, path = self._location.backend, self._location.path
        exclusive, is_won = backend.guarantees.exclusive_create, False
        started = time.monotonic()
        with reporting("lock", self._location):
            if not exclusive:
                with contextlib.suppress(FileNotFoundError):
                    backend.stat(path)
                    raise AlreadyExistsError("it is held")
            writer = backend.open_writer(path, WriteMode.EXCLUSIVE if exclusive else WriteMode.CREATE)
            content = self._content()
            write_and_close(writer, content)
        if not backend.guarantees.exclusive_create:  # which that write may just have shown
            # Another writer may have looked before our write. Its own lands in about the time that ours took, and wins.
            time.sleep(max(2 * (time.monotonic() - started), _LEAST_RACE_SECONDS))
            with contextlib.suppress(NotFoundError):
                is_won = self._token in self._read()[0]
            if not is_won:
                raise AlreadyExistsError("it is held")
        self._made = FileStat(len(content), 0, False, writer.version) if writer.version else None

    def _take_over(self) -> bool:
        """Takes another writer's lease if its holder has ended or it has expired, and says whether that worked."""
        content, stat = self._read()
        url, now = self._location.url, time.monotonic()
        if (sighting := _sightings.get(url)) is None or sighting.content != content:
            sighting = _sightings[url] = _Sighting(content, now)
        if not _holder_is_gone(content) and now - sighting.since < LEASE_SECONDS:
            return False
        with reporting("lock", self._location):
            self._location.backend.swap(self._location.path, stat, self._content())
        return self._token in self._read()[0]

    def _take(self) -> bool:
        """Tries once to create the lease or to take it over.

        A waiter only reads: GCS counts even a refused write against the rate that the holder's renewals need.
        """
        if not self._is_held_by_another:
            with contextlib.suppress(AlreadyExistsError):
                self._create()
                return True
        self._is_held_by_another = True
        try:
            self.was_abandoned = self._take_over()
        except NotFoundError:  # released
            self._is_held_by_another = False
        except AbortedError:  # taken by a third writer
            pass
        return self.was_abandoned

    def try_acquire(self) -> bool:
        self._renewed_at = _now()
        _held_leases[self._token] = self
        acquired = False
        try:
            acquired = self._take()
        finally:
            if not acquired:
                del _held_leases[self._token]
        if acquired:
            _sightings.pop(self._location.url, None)
            with contextlib.suppress(RuntimeError):  # no new threads at exit; `check` still renews
                keeping = (weakref.ref(self), self._released)
                threading.Thread(target=_keep_alive, args=keeping, name="tensorenv-lease", daemon=True).start()
        return acquired

    def _require_own(self) -> FileStat:
        with contextlib.suppress(NotFoundError):
            content, stat = self._read()
            if self._token in content:
                return stat
        raise AbortedError("another writer took over while this one was stalled")

    def renew(self) -> None:
        """Rewrites the file, to show that its holder lives. Raises ABORTED if another writer has taken over."""
        with self._renewing, reporting("lock", self._location):
            if not self._released.is_set():
                started, self._made = _now(), None
                self._location.backend.swap(self._location.path, self._require_own(), self._content())
                self._renewed_at = started

    def _is_fresh(self) -> bool:
        return all(now - then < LEASE_SECONDS / 2 for now, then in zip(_now(), self._renewed_at, strict=True))

    def check(self) -> None:
        if not self._is_fresh():
            self.renew()

    def release(self, *, leave_file: bool = False) -> None:
        if self._token not in _held_leases:
            return
        backend, path = self._location.backend, self._location.path
        try:
            if leave_file:
                return
            with self._renewing, contextlib.suppress(OpError), reporting("unlock", self._location):  # else it expires
                self._released.set()
                seen = self._made or backend.stat(path)
                backend.delete_version(path, seen if self._is_fresh() else self._require_own())
        finally:
            self._released.set()
            _held_leases.pop(self._token, None)


def _keep_alive(reference: weakref.ref[Lease], released: threading.Event) -> None:
    """Renews a lease until it is released. A lease that nothing else refers to is left to expire."""
    while not released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE) and (lease := reference()):
        with contextlib.suppress(OpError):  # the holder learns of it from its own `check`
            lease.renew()
        del lease
