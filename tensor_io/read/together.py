"""Coordinates a load by all members of a group, whose templates together must have a place for all that is stored."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any, TypeAlias

from filesystems import internal as fs
from filesystems.errors import AbortedError
from filesystems.internal import parallel

from ..core import ranks
from ..distributed.group import Group, place_in
from ..formats.shared.reader import Reader
from ..storage.resolve import version_without_time

Agree: TypeAlias = Callable[[Any, Callable[[list[Any]], Any]], Any]  # (mine, decide): what one decides from everyone's


OTHER_VERSIONS = "the ranks have opened different versions of it"
MOST_TRIES = 3  # of a load in which they have


class OtherVersionsError(Exception):
    """The ranks have opened different versions. All raise it at once, before any target changes, and start again."""


def version_of(reader: Reader) -> str:
    """A hash that is equal on ranks that have opened the same checkpoint. With checksums, a copy has it too."""
    if isinstance(reader.fingerprint, int):  # of a record, which another tool writes alike for every save
        files = [] if reader.record_has_checksums else reader.data_files
        stats = parallel.mapped(fs.find, files, parallel.for_requests(reader.location))
        content: object = (
            reader.fingerprint,
            [stat and (stat.length, stat.mtime_nsec or stat.version) for stat in stats],
        )
    elif reader.extents and not reader.pieces and all(extent.crc is not None for extent in reader.extents.values()):
        content = [(name, extent.crc) for name, extent in reader.extents.items()], reader.extras
    else:
        content = reader.fingerprint, version_without_time(reader)
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def first_fault(outcomes: list[tuple[str | None, str | None]]) -> str | None:
    """Gives the lowest rank's fault, or else OTHER_VERSIONS if their versions differ, or else None.

    Each outcome is a rank's fault, if it has met one, and the version that it has opened, if any.
    """
    faults, versions = zip(*outcomes, strict=True)
    return next(filter(None, faults), OTHER_VERSIONS if len(set(versions) - {None}) > 1 else None)


def other_versions_error() -> AbortedError:
    """The error for ranks that have kept opening different versions."""
    return AbortedError(f"{OTHER_VERSIONS}: all must see the same files, and nobody may keep saving there")


def _union(lists: list[list[str]]) -> list[str]:
    return sorted(set[str]().union(*lists))


def _unplaced_on_any_rank(reports: list[tuple[list[str], str | None]]) -> list[str] | None:
    """All that some rank has no place for, from each rank's list and version. None if the versions differ."""
    return None if first_fault([(None, version) for _, version in reports]) else _union([each for each, _ in reports])


class GroupLoad(ranks.Load):
    """One rank's part in the load of one checkpoint. Without a `group`, the process is the only one that takes part."""

    def __init__(
        self,
        group: Group | None,
        agree: Agree,
        when_read: Callable[[], object] = lambda: None,
        begun: set[int] | None = None,
    ) -> None:
        self._group, self._agree, self._when_read = group, agree, when_read
        self._elsewhere: set[str] | None = None
        self.is_shared = bool(group and group.size > 1)
        self.begun = set() if begun is None else begun

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Makes this the current load within a `with` block, so that the match can ask it about the other ranks."""
        return ranks.acting_as((place_in(self._group) or ranks.in_torchs_world())._replace(load=self))

    def placed_elsewhere(self, unplaced: set[str], placed_among: Callable[[set[str]], set[str]]) -> set[str]:
        if self._elsewhere is None:  # a load starts again if its checkpoint is replaced
            on_any_rank = self._agree((sorted(unplaced), self.version), _unplaced_on_any_rank) if self.is_shared else []
            if on_any_rank is None:
                raise OtherVersionsError
            claimed = self._agree(sorted(placed_among(set(on_any_rank))), _union) if on_any_rank else ()
            self._elsewhere = unplaced.intersection(claimed)
        return self._elsewhere

    def settle(self) -> None:
        """Takes part in `placed_elsewhere` for a load that had no template, or failed before it was matched."""
        self.placed_elsewhere(set(), lambda labels: labels)

    def when_read(self) -> None:
        self._when_read()
