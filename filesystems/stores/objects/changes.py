"""Sends the request that changes an object, so that it takes effect once and a copy that lands late is harmless."""

from __future__ import annotations

import contextlib
import functools
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from ...core.backend import FileStat
from ...core.logs import logger
from ...errors import (
    AbortedError,
    AlreadyExistsError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnimplementedError,
)
from ..shared.http_errors import TRANSIENT, RefusedError
from .client import Client, Head, OtherKindError, Put

_log = logger(__name__)
_LOOKS = 3  # at a version to replace, before a writer that keeps losing the race goes without


class Change(ABC):
    """A request that changes one object. Before each retry, it looks whether an earlier attempt has landed."""

    def __init__(self, store: Client, key: str) -> None:
        self._store = store
        self._key = key
        self._was_sent = False
        self.unanswered = 0  # attempts that may still land
        self.answer: Any = None

    @abstractmethod
    def _is_done(self, found: Head | None) -> bool:
        """Whether the object shows that the change has taken effect. `found` is None if there is no such object."""

    def _require_condition(self, found: Head | None) -> None:
        """Raises if what a look has found rules the change out."""
        return None

    async def _has_landed(self, driver: Any, key: str) -> bool:
        try:
            found = await self._store.head(driver, key)
        except Exception as error:
            ours = self._store.translate(error)
            if isinstance(ours, PermissionError):  # credentials may allow writing alone
                return False
            if not isinstance(ours, NotFoundError):
                raise
            found = None
        if not self._is_done(found):
            self._require_condition(found)  # so that a check is as fresh for a retry as for the first attempt
            return False
        self.unanswered = max(0, self.unanswered - 1)
        return True

    async def _attempt(self, request: Callable[..., Awaitable[object]], driver: Any, *arguments: Any) -> None:
        # After a lost answer, sending again could undo a later write or fail on our own object.
        if self._was_sent and await self._has_landed(driver, self._key):
            return
        self._was_sent = True
        self.unanswered += 1
        try:
            self.answer = await request(driver, *arguments)
        except Exception as error:
            ours = self._store.translate(error)
            if not isinstance(ours, TRANSIENT) or isinstance(ours, RefusedError):
                self.unanswered -= 1
            raise
        self.unanswered -= 1

    def _send(self, request: Callable[..., Awaitable[object]], *arguments: Any, size: int = 0) -> None:
        try:
            self._store.run(functools.wraps(request)(functools.partial(self._attempt, request)), *arguments, size=size)
        except (*TRANSIENT, AbortedError, NotFoundError):
            # Even a refusal may be of a repeat: aiohttp sends a PUT again, unseen, when a reused connection drops.
            with contextlib.suppress(OpError):
                if self._store.run(self._has_landed, self._key, retry=False):
                    return
            raise
        finally:
            if self.unanswered:
                self._store.unanswered_changes += 1


class Deletion(Change):
    """The removal of an object, or with `version` of that version only."""

    def __init__(self, store: Client, key: str, version: Any) -> None:
        super().__init__(store, key)
        self._version = version

    def _is_done(self, found: Head | None) -> bool:
        return found is None

    def send(self) -> None:
        """Deletes the object. If the store refuses to take a condition, it deletes without one."""
        try:
            self._send(self._store.delete, self._key, self._version)
        except (UnimplementedError, PermissionError):  # no such condition, or no right to read what it compares
            if self._version is None:
                raise
            _log.info("deleting %s without a condition, which the store has refused", self._key)
            self._send(self._store.delete, self._key, None)
        self._store.note_written(self._key)


class Extension(Change):
    """Bytes for the end of an object that grows in place. If an answer is lost, only they can show that it landed."""

    content = None

    def __init__(self, store: Client, key: str, offset: int, data: bytes) -> None:
        super().__init__(store, key)
        self._arguments = (key, offset, data)

    def _is_done(self, found: Head | None) -> bool:
        return False

    def finish(self) -> None:
        """Appends the bytes."""
        self._send(self._store.append_in_place, *self._arguments, size=len(self._arguments[2]))

    def cancel(self) -> None:
        """Does nothing, since nothing is staged. It lets a writer treat this as it does an `Upload`."""


def _failure_of(put: Put) -> OpError:
    return AlreadyExistsError("the file exists") if put.if_absent else AbortedError("another writer changed the file")


def _require(put: Put, found: Head | None) -> None:
    """Checks a write's condition here, against what a look has found."""
    if put.needs and (found and found.stat.version) != put.if_version:
        raise _failure_of(put)


class Publication(Change):
    """The write that makes an object appear. After a failure, sending it again is safe.

    Its condition is the store's to enforce. A store that refuses the condition gets a check in its place: a look just
    before the write. An imitation may ignore it instead, and so gets both, unless it has shown that it obeys.
    """

    def __init__(self, store: Client, key: str, **fields: Any) -> None:
        """`fields` are a `Put`'s."""
        super().__init__(store, key)
        self.put = Put(key, secrets.token_hex(12), **fields)
        self._seen: list[FileStat | None] = []
        self.is_worth_a_check = True  # where the store may ignore the condition

    def _must_look(self) -> bool:
        """Whether a write with no condition must first find the version that it replaces, to use as one."""
        guarantees = self._store.guarantees
        return guarantees.exclusive_create and guarantees.conditional_replace and not self.put.needs

    def look_ahead(self) -> None:
        """Makes the first look of `send_repeatable` early."""
        with contextlib.suppress(PermissionDeniedError):
            self._seen = [self._store.find_object(self._key)] if self._must_look() else []

    def _is_done(self, found: Head | None) -> bool:
        return found is not None and found.write_id == self.put.write_id

    def _require_condition(self, found: Head | None) -> None:
        _require(self.put, found)

    def _send_as(self, put: Put, request: Callable[..., Any], arguments: tuple[Any, ...], size: int) -> None:
        self._store.wait_for_turn(self._key)
        try:
            self._send_on_condition(put, request, arguments, size)
        except (AbortedError, NotFoundError) as error:
            # S3 says NOT_FOUND if the version that it was to replace has gone.
            if put.if_version or (put.if_absent and isinstance(error, AbortedError)):
                raise _failure_of(put) from error
            raise
        self._store.note_written(self._key)

    def _send_on_condition(self, put: Put, request: Callable[..., Any], arguments: tuple[Any, ...], size: int) -> None:
        """Sends the write with its condition. Where the store takes no such condition, a look just before has to do."""
        if put.needs is None:
            return self._send(request, put, *arguments, size=size)
        if getattr(self._store.guarantees, put.needs):
            try:
                return self._send(request, put, *arguments, size=size)
            except UnimplementedError as error:
                if isinstance(error, OtherKindError):
                    raise
        found = self._store.find_head(self._key)
        if not self._is_done(found):
            _require(put, found)
            self._send(request, put._replace(if_absent=False, if_version=None), *arguments, size=size)
            self._store.withdraw(put.needs)

    def send(self, request: Callable[..., Any], *arguments: Any, size: int = 0) -> None:
        """Sends the write on its own condition, if any.

        It suits a request that a store takes only once, such as the end of an upload in parts.
        """
        store, needs = self._store, self.put.needs
        relies_on_store = needs and getattr(store.guarantees, needs) and self.is_worth_a_check
        if relies_on_store and store.may_ignore(self.put, in_parts=request == store.finish_upload):
            with contextlib.suppress(PermissionDeniedError):  # credentials may allow writing alone
                found = store.find_head(self._key)
                if not self._is_done(found):
                    self._require_condition(found)
        self._send_as(self.put, request, arguments, size)

    def send_repeatable(self, request: Callable[..., Any], *arguments: Any, size: int = 0) -> None:
        """Sends a write that names the version that it replaces, since a stray copy of it would undo any later write.

        It goes without if it may not look, or keeps losing the race.
        """
        looks = _LOOKS if self._must_look() else 0
        with contextlib.suppress(PermissionDeniedError):  # it may not look
            for _ in range(looks):
                seen = self._seen.pop() if self._seen else self._store.find_object(self._key)
                put = self.put._replace(if_absent=seen is None, if_version=seen and seen.version)
                with contextlib.suppress(AbortedError, AlreadyExistsError):
                    return self._send_as(put, request, arguments, size)
        if looks:
            _log.info("writing %s without a condition: looking was refused, or other writers kept winning", self._key)
        self.send(request, *arguments, size=size)
