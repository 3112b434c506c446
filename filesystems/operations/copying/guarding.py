"""Keeps private what a private directory holds, when it is copied into one that is more open."""

from __future__ import annotations

from ...core.failures import reporting
from ...core.location import Location
from ..layouts import directories_above


class Guards:
    """Finds the source directories whose permissions must limit each file in the copy of one tree.

    A directory that exists at the target is not ours to close, since it may hold other people's files. If it lets in
    more people than its source does, that source is a *guard*: a limit on the permissions of what goes in. As with
    `cp`, the directories above the one that the caller named do not count.
    """

    def __init__(self, source: Location, target: Location) -> None:
        self._source, self._target = source, target
        self._by_directory: dict[str, list[Location]] = {}

    def of(self, name: str) -> list[Location]:
        """The guards of a file or a directory, by its name within the tree. Its parent at the target must exist."""
        if not (name and self._source.backend is self._target.backend):
            return []
        guards: list[Location] = []
        for directory in directories_above(name):
            if directory not in self._by_directory:
                self._by_directory[directory] = self._still_needed(directory, guards)
            guards = self._by_directory[directory]
        return guards

    def _still_needed(self, directory: str, above: list[Location]) -> list[Location]:
        """Gives the guards for what goes into a directory, given those of its parent.

        A guard is needed down to the first directory at the target that keeps out the same people.
        """
        source, target = (top.child(directory) if directory else top for top in (self._source, self._target))
        with reporting("stat", target):
            return [guard for guard in (*above, source) if target.backend.is_more_open(target.path, guard.path)]
