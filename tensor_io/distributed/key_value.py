"""Defines the small key-value stores through which processes coordinate. No tensor data passes through them."""

from __future__ import annotations

import base64
import concurrent.futures
import contextlib
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from filesystems import internal as fs
from filesystems.errors import AbortedError, AlreadyExistsError, DeadlineExceededError, UnavailableError
from filesystems.internal import ABSENT, Location, PathArg, StagedFile, locate_expanded, reporting, require_meant

from ..core.pickling import PickledWithPaths
from .membership import DEFAULT_TIMEOUT, Seat
from .rendezvous import Meeting


class KeyValueStore(ABC):
    """Keys that the processes of a job share, each of which is set once until it is deleted.

    A new store needs `insert`, `peek` and `delete`, each safe to call from any thread.
    """

    longest_pause = 0.02  # between two looks for a key

    @abstractmethod
    def insert(self, key: str, value: bytes) -> None:
        """Sets a key, or gives ALREADY_EXISTS if it is set. Of racing writers, exactly one succeeds."""

    @abstractmethod
    def peek(self, key: str) -> bytes | None:
        """The value, or None at once if the key is not set."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Deletes a key, and does nothing if it is not set."""

    def setdefault(self, key: str, value: bytes) -> bytes:
        """Inserts unless the key is set, and gives the value that it then has. Replace it if one call can do that."""
        while True:
            with contextlib.suppress(AlreadyExistsError):
                self.insert(key, value)
                return value
            if (held := self.peek(key)) is not None:
                return held

    def get(self, key: str, timeout: float | None = None) -> bytes:
        """Waits for the key, and gives DEADLINE_EXCEEDED after `timeout` seconds."""
        started = time.monotonic()
        while (value := self.peek(key)) is None:
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                raise DeadlineExceededError(f"get {key!r}: it was not set within {timeout:g} s")
            time.sleep(min(0.0005 + waited / 10, self.longest_pause))
        return value

    def barrier(self, name: str, rank: int, size: int, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Returns once all `size` ranks have called it, and otherwise names the missing. A name can be used again."""
        with Meeting(Seat(rank, size, self, timeout=timeout), "barrier", name) as meeting:
            meeting.agree(None, lambda _: None)


def _taken(key: str) -> AlreadyExistsError:
    return AlreadyExistsError(f"insert {key!r}: the key is set already")


class MemoryStore(KeyValueStore):
    """A store in memory, for the threads of one process."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._waiting: dict[str, list[threading.Event]] = {}
        self._lock = threading.Lock()

    def insert(self, key: str, value: bytes) -> None:
        with self._lock:
            if key in self._values:
                raise _taken(key)
            self._values[key] = bytes(value)
            for waiter in self._waiting.get(key, ()):
                waiter.set()

    def peek(self, key: str) -> bytes | None:
        return self._values.get(key)

    def delete(self, key: str) -> None:
        self._values.pop(key, None)

    def get(self, key: str, timeout: float | None = None) -> bytes:
        started, inserted = time.monotonic(), threading.Event()
        with self._lock:
            self._waiting.setdefault(key, []).append(inserted)
        try:
            if key not in self._values:
                inserted.wait(timeout)
        finally:
            with self._lock:
                self._waiting[key].remove(inserted)
                if not self._waiting[key]:
                    del self._waiting[key]
        if (value := self.peek(key)) is not None:
            return value
        return super().get(key, timeout and max(0, round(timeout - (time.monotonic() - started), 3)))


class DirectoryStore(PickledWithPaths, KeyValueStore):
    """One file for each key, in a directory that all processes can reach, on any store with exclusive create."""

    def __init__(self, directory: PathArg) -> None:
        self._directory = locate_expanded(directory).absolute()
        with reporting("open", self._directory):
            require_meant(directory)
        self._is_made = not self._directory.backend.guarantees.real_directories
        self.longest_pause = 0.25 if self._directory.is_remote else 0.05

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DirectoryStore) and self._directory.url == other._directory.url

    def __hash__(self) -> int:
        return hash(self._directory.url)

    def _file(self, key: str) -> Location:
        name = "k-" + quote(key, safe="", errors="surrogateescape")
        is_unfit = self._directory.syntax.ignores_case and (key != key.lower() or key.endswith("."))
        if is_unfit or len(name) > 200:
            import hashlib

            name = "h-" + hashlib.sha256(name.encode()).hexdigest()
        return self._directory.child(name)

    def insert(self, key: str, value: bytes) -> None:
        if self.peek(key) is not None:  # some stores accept the condition of an exclusive create, and ignore it
            raise _taken(key)
        self._create(key, value)

    def setdefault(self, key: str, value: bytes) -> bytes:
        while (held := self.peek(key)) is None:
            with contextlib.suppress(AlreadyExistsError):
                self._create(key, value)
                return value
        return held

    def _create(self, key: str, value: bytes) -> None:
        if not self._is_made:
            fs.create_dirs(self._directory)
            self._is_made = True
        try:
            with StagedFile(self._file(key), over=ABSENT, durable=False, checked=False) as file:
                file.append(value)
        except AlreadyExistsError as error:
            raise _taken(key) from error

    def peek(self, key: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError, AbortedError):  # deleted between the open and the read
            if file := fs.open_if_file(self._file(key)):
                with file:
                    return b"".join(file.chunks())
        return None

    def delete(self, key: str) -> None:
        fs.discard(self._file(key))


class TorchStore(KeyValueStore):
    """A store over a `torch.distributed.Store`. It polls, since a blocking call would hold up torch's own use of it.

    A call that has had no answer for `timeout` seconds gives DEADLINE_EXCEEDED, as do all others until it has one.
    """

    longest_pause = 0.005
    _TAG_BYTES = 8

    def __init__(self, store: Any, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._store, self.timeout = store, timeout
        self._unanswered: concurrent.futures.Future[Any] | None = None

    def _call(self, method: str, key: str, *arguments: object) -> Any:
        """Calls torch's store on a thread of its own, since its client waits for ever once its host is cut off."""
        answer = concurrent.futures.Future[Any]()

        def call() -> None:
            try:
                answer.set_result(getattr(self._store, method)(f"tensorenv/{key}", *arguments))
            except Exception as error:
                answer.set_exception(error)

        host = "torch's store, which rank 0 or the launcher hosts,"
        if self._unanswered is None or self._unanswered.done():
            try:
                threading.Thread(target=call, name="tensorenv-store", daemon=True).start()
            except RuntimeError:  # no new threads at exit
                call()
            if concurrent.futures.wait([answer], self.timeout).done:
                if error := answer.exception():
                    raise UnavailableError(f"{host} has gone: {str(error).splitlines()[0]}") from error
                return answer.result()
            self._unanswered = answer
        raise DeadlineExceededError(f"{host} did not answer within {self.timeout:g} s")

    def insert(self, key: str, value: bytes) -> None:
        tagged = os.urandom(self._TAG_BYTES) + value  # tells our own write from an equal one
        if self._call("compare_set", key, "", tagged) != tagged:
            raise _taken(key)

    def setdefault(self, key: str, value: bytes) -> bytes:
        return bytes(self._call("compare_set", key, "", os.urandom(self._TAG_BYTES) + value)[self._TAG_BYTES :])

    def peek(self, key: str) -> bytes | None:
        # `get` would block if the key went just after a `check`. No value is "?", so this changes nothing.
        value = bytes(self._call("compare_set", key, "?", "?"))
        return value[self._TAG_BYTES :] if len(value) >= self._TAG_BYTES else None

    def delete(self, key: str) -> None:
        self._call("delete_key", key)


class JaxStore(KeyValueStore):
    """A store over the client of JAX's coordination service, whose errors begin with their status code."""

    longest_pause = 0.005

    def __init__(self, client: Any) -> None:
        self._client = client

    @contextlib.contextmanager
    def _reaching(self, key: str) -> Iterator[str]:
        """Gives the directory that stands for a key. Only a directory can be read without waiting in every JAX."""
        try:
            yield "tensorenv/k-" + quote(key, safe="", errors="surrogateescape")
        except RuntimeError as error:
            if (cause := str(error).splitlines()[0]).startswith("ALREADY_EXISTS"):
                raise _taken(key) from error
            raise UnavailableError(f"JAX's coordination service, which process 0 hosts, failed: {cause}") from error

    def insert(self, key: str, value: bytes) -> None:
        with self._reaching(key) as directory:
            self._client.key_value_set(f"{directory}/value", base64.b64encode(value).decode())

    def peek(self, key: str) -> bytes | None:
        with self._reaching(key) as directory:
            found = self._client.key_value_dir_get(directory)  # as text, since the call for bytes crashes JAX 0.4
        return base64.b64decode(found[0][1]) if found else None

    def delete(self, key: str) -> None:
        with self._reaching(key) as directory:
            self._client.key_value_delete(f"{directory}/value")
