"""Writes shards from processes other than the one that commits, and lets that one check that it sees them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from filesystems import internal as fs
from filesystems.errors import FailedPreconditionError
from filesystems.internal import ABSENT, SILENT, Location, Meter, StagedFile, described, parallel

from ..core.tensors import Tensor
from ..formats.shared.base import WritableFormat
from ..formats.shared.extras import Extras


class _LeftOpen(StagedFile):
    """A staged file that leaving its `with` block does not commit."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.abort()


class ShardWriter(NamedTuple):
    """Writes shards for a process that does not hold the lock. They get the permissions of `like`."""

    format: WritableFormat
    durable: bool
    like: Location | None

    def write(self, location: Location, tensors: Sequence[Tensor]) -> Any:
        """Writes one shard, and gives what its format does."""
        written, file = self.stage(location, tensors, SILENT, {})
        file.close()
        self.sync_names(location.parent)
        return written

    def stage(
        self, location: Location, tensors: Sequence[Tensor], meter: Meter, extras: Extras
    ) -> tuple[Any, StagedFile]:
        """Writes one shard but leaves it open. Gives what its format does, and the file for the caller to close.

        Closing creates it exclusively, so a writer of a dead attempt that wakes up cannot replace this attempt's shard.
        """
        files: list[StagedFile] = []

        def create(size: int | None) -> StagedFile:
            files.append(
                _LeftOpen(location, over=ABSENT, durable=self.durable, size=size, checked=False, like=self.like)
            )
            return files[0]

        return self.format.write_file(create, tensors, extras, meter), files[0]

    def sync_names(self, directory: Location) -> None:
        """Makes the names of the closed shards durable, if the save is to be."""
        if self.durable:
            fs.sync_dir(directory)


def require_visible(files: Sequence[Location], sizes: Sequence[int | None]) -> None:
    """Raises FAILED_PRECONDITION unless this process sees each file, with its size where that is not None.

    That catches writers whose path, though spelled the same, is on a disk of their own.
    """
    found = parallel.mapped(fs.find, files, parallel.for_requests(files[0]))
    for file, stat, size in zip(files, found, sizes, strict=True):
        if stat is None or size not in (None, stat.length):
            raise described(
                FailedPreconditionError("its writer's file is not here; all must share one store"), "save", file
            )
