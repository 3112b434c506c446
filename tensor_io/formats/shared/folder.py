"""Keeps the files that a record names within its folder, so that no link leads out of it.

An archive or a repository from an untrusted source may hold a link to any file of ours. Read as a shard, that file
would end up in a model that we go on to publish.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from filesystems import internal as fs
from filesystems.errors import InvalidArgumentError
from filesystems.internal import Location, described, reporting

_HUB_REPOSITORIES = ("models--", "datasets--", "spaces--")


def _above(place: Location) -> Iterator[Location]:
    while not place.is_root:
        place = place.parent
        yield place


def _hub_blobs(folder: Location) -> Iterator[Location]:
    """The Hub's cache has links in `REPOSITORY/snapshots/COMMIT`, to the repository's blobs or to those of all."""
    for place in _above(folder):
        if place.name == "snapshots":
            repository = place.parent
            yield repository.child("blobs")
            if repository.name.startswith(_HUB_REPOSITORIES):
                yield repository.sibling("blobs")


class Folder:
    """Where the files that a record names may really lie.

    That is its folder, however that is reached; the folder of the file that the record itself is a link to, since
    whoever opens a link has chosen its target; and the blobs of the Hub's cache.
    """

    def __init__(self, record: Location) -> None:
        self._record = record

    @functools.cached_property
    def _homes(self) -> set[str]:
        folders = [self._record.parent.real(), self._record.real().parent]
        blobs = [each for folder in folders for each in _hub_blobs(folder)]
        return {home.path for home in (*folders, *blobs)}

    def require_inside(self, file: Location) -> None:
        """Raises INVALID_ARGUMENT if a link leads from `file` to a place outside.

        A link that leads nowhere passes, and is reported as a missing file.
        """
        with reporting("open", file):
            real = file.real()
            if real.path == file.absolute().path or any(place.path in self._homes for place in _above(real)):
                return
            if fs.find(file) is None:
                return
        cause = (
            f"{self._record.name} names this file, but a link leads out of its folder, to {real}; if you trust that, "
            "put the file itself or a hard link in the link's place, or copy the folder with `cp -rL`"
        )
        raise described(InvalidArgumentError(cause), "open", file)
