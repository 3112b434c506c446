"""Finds out which conditions an imitation of S3 obeys. Many accept a condition, and write all the same."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ...core.logs import logger
from ...core.paths import staging_name
from ...errors import AbortedError, OpError
from ..shared.drivers import PerProcess
from ..shared.http_errors import TRANSIENT
from .client import Client, Put

_log = logger(__name__)
_DATA = b"?"
_NO_SUCH_PART = {"PartNumber": 1, "ETag": '"none"'}


class TriedConditions:
    """What one store has shown: on a single request, and on the end of an upload in parts, which may differ."""

    def __init__(self) -> None:
        self._obeyed: dict[bool, set[str | None]] = {}  # by `in_parts`, the `needs` of a `Put`
        self._asked_before: set[bool] = set()
        self._trying = PerProcess(threading.RLock)

    def is_obeyed(self, store: Client, put: Put, in_parts: bool) -> bool:
        """False unless the store has shown that it obeys such a condition. It is tried once, when that first pays."""
        # A trial costs several round trips and a check one, so a lone write goes with a check. A lock is never alone.
        more_may_follow = in_parts in self._asked_before or put.key.endswith(".lock")
        self._asked_before.add(in_parts)
        if more_may_follow and in_parts not in self._obeyed:
            with self._trying.get():
                if in_parts not in self._obeyed:  # else another thread has found out meanwhile
                    self._obeyed[in_parts] = _obeyed_by(store, put, in_parts)
        return put.needs in self._obeyed.get(in_parts, ())


def _obeyed_by(store: Client, put: Put, in_parts: bool) -> set[str | None]:
    """Tries the conditions, and gives those that the store obeys: none, if it does not let itself be tried.

    An outage raises, since the write would fare no better.
    """
    try:
        obeyed = _try_conditions(store, put.key, in_parts)
    except TRANSIENT:
        raise
    except OpError as error:
        _log.info("could not try the conditions of %s: %s", store.bucket, error)
        obeyed = set()
    else:
        if not in_parts and "exclusive_create" not in obeyed:  # a lease must know, and take more care
            store.withdraw("exclusive_create")
    if put.needs not in obeyed:
        _log.info("%s may ignore a condition, so checking too: keep to one writer for each path", store.bucket)
    return obeyed


def _try_conditions(store: Client, beside: str, in_parts: bool) -> set[str | None]:
    """Writes over a scratch object under each condition, made false. Gives the `needs` of those that were refused.

    The upload for `in_parts` has no parts, so a store that looks at those first is taken to ignore conditions.
    """
    with _scratch_object(store, beside) as scratch:
        if not in_parts:
            return _refused(store, store.put, scratch, _DATA)
        upload = store.run(store.begin_upload, scratch)
        try:
            return _refused(store, store.finish_upload, scratch, upload, [_NO_SUCH_PART], 0)
        finally:
            store.start(store.cancel_upload, scratch, upload, retry=False).exception()


@contextlib.contextmanager
def _scratch_object(store: Client, beside: str) -> Iterator[Put]:
    """A hidden object in the directory of the key `beside`, which the credentials reach.

    No file of the user's would do: a write that was meant to fail could bring it back after a delete.
    """
    directory, slash, name = beside.rpartition("/")
    scratch = Put(directory + slash + staging_name(name), secrets.token_hex(12))
    store.run(store.delete, scratch.key, None)  # without that right, the object would stay for ever
    try:
        store.run(store.put, scratch, _DATA)
        yield scratch
    finally:
        with contextlib.suppress(OpError):
            store.run(store.delete, scratch.key, None)


def _refused(store: Client, request: Callable[..., Any], scratch: Put, *arguments: Any) -> set[str | None]:
    false = (scratch._replace(if_absent=True), scratch._replace(if_version='"another"'))
    # One at a time: after two writes at once, rclone can go on listing an object that has been deleted.
    failures = {put.needs: store.start(request, put, *arguments, retry=False).exception() for put in false}
    return {needs for needs, failure in failures.items() if isinstance(failure, AbortedError)}
