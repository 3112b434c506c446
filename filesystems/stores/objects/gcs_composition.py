"""Does GCS's parallel composite upload: each part is a hidden object beside the file, and a request joins up to 32.

Its resumable upload takes parts only one after another, and the multipart upload of its XML API takes no condition.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from ...core import parallel
from ...core.logs import logger
from ...core.paths import hidden_name, staged_for, staging_name
from ...errors import NotFoundError, OpError, PermissionDeniedError
from .changes import Publication
from .client import Put

_log = logger(__name__)
MOST_SOURCES = 32
_AT_ONCE = 16

Source: TypeAlias = tuple[str, str | None]  # a key, and the generation that it must have


def _hidden_beside(key: str) -> str:
    """Gives a new staging name beside the key, so that the next save or sync clears what a kill leaves."""
    directory, slash, name = key.rpartition("/")
    return directory + slash + staging_name(name)


def may_compose(store: Any, put: Put) -> bool:
    """Tries, with one byte, whether parts could be read and deleted. A role or a bucket's retention may forbid that."""
    trial = Put(_hidden_beside(put.key), put.write_id)
    try:
        store.find_head(trial.key)  # first, since a role that may only create could not delete the byte either
        store.run(store.put, trial, b"0")
        store.run(store.delete, trial.key, None)
    except NotFoundError:  # an earlier attempt has deleted it, or there is no bucket, which the upload will find too
        pass
    except PermissionDeniedError as error:
        _log.info("sending parts one after another, since objects for them could not be read or deleted: %s", error)
        return False
    return True


class Composition:
    """An upload in parts. With `after`, they follow that generation of the file itself."""

    def __init__(self, put: Put, after: Source | None = None) -> None:
        self._put, self._after = put, after
        self._parts: dict[int, str] = {}  # by their numbers
        self._others: set[str] = set()  # which may exist, and are no part any more, or never became one
        # Sources that a composition deletes are spared soft delete, versioning and the fees for early deletion.
        self.consumes = after is None

    async def send_part(self, number: int, insert: Callable[[Put], Awaitable[object]]) -> None:
        """Stores one part as a hidden object.

        Each attempt has a key of its own, so that one which lands late changes no part.
        """
        key = _hidden_beside(self._put.key)
        self._others.add(key)
        await insert(Put(key, self._put.write_id))
        self._parts[number] = key
        self._others.remove(key)

    def sources(self) -> list[Source]:
        """Gives the objects to join, in order."""
        return [*filter(None, [self._after]), *((key, None) for _, key in sorted(self._parts.items()))]

    def reduce(self, store: Any) -> None:
        """Joins neighbouring parts until one request can take them all."""

        def join(numbers: list[int]) -> None:
            key = _hidden_beside(self._put.key)
            self._others.add(key)
            sources = [(self._parts[number], None) for number in numbers]
            Publication(store, key, if_absent=True).send(store.compose, sources, True)
            joined = [self._parts.pop(number) for number in numbers]
            self._parts[numbers[0]] = key
            self._others.remove(key)
            self._others.update(_unless_consumed(store, joined))

        while len(self._parts) > MOST_SOURCES:
            numbers = sorted(self._parts)
            groups = [numbers[first : first + MOST_SOURCES] for first in range(0, len(numbers), MOST_SOURCES)]
            parallel.for_each(join, [group for group in groups if len(group) > 1], _AT_ONCE)

    def clear_up(self, store: Any, is_finished: bool) -> None:
        """Deletes the hidden objects. A failure is ignored, since what stays only costs money."""
        parts = list(self._parts.values())
        keys = [*self._others, *(_unless_consumed(store, parts) if is_finished and self.consumes else parts)]
        self._parts, self._others = {}, set()
        with contextlib.suppress(OpError):  # after which the rest would fare no better
            parallel.for_each(functools.partial(_delete, store), keys, _AT_ONCE)


def drop_parts(store: Any, paths: Sequence[str]) -> None:
    """Deletes what killed uploads of these files, in one directory, have left."""
    directory = paths[0].rpartition("/")[0]
    stems = {hidden_name(path.rpartition("/")[2], "")[1:] for path in paths}
    hidden = store.list_dir(directory or "/", "." + os.path.commonprefix(list(stems))).files  # noqa: RUF071  of names
    keys = [f"{directory}/{name}"[1:] for name in hidden if staged_for(name) in stems]
    parallel.for_each(functools.partial(_delete, store), keys, _AT_ONCE)


def _delete(store: Any, key: str) -> bool:
    """Deletes an object. False if it was not there."""
    try:
        store.run(store.delete, key, None)
    except NotFoundError:
        return False
    return True


def _unless_consumed(store: Any, keys: list[str]) -> list[str]:
    """The sources of a composition that are left to delete. An emulator passes over the wish that they go."""
    with contextlib.suppress(OpError):
        return keys[1:] if _delete(store, keys[0]) else []
    return []
