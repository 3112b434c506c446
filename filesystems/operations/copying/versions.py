"""Takes snapshots of files and trees, by which a later look can tell whether they have changed."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ...core import parallel
from ...core.backend import FileStat, Stamp
from ...core.failures import reporting
from ...core.location import Location
from ...errors import ReplacedError
from ...streams.reading import RandomAccessFile
from .. import basic, layouts
from ..trees import walking

_END_BYTES = 64 << 10


class FileVersion(NamedTuple):
    """A file as it was at one look. Its `proof` differs whenever its bytes do, as far as the store can tell."""

    stat: FileStat
    stamp: Stamp | None

    @property
    def proof(self) -> str | None:
        """The text of its stamp, if it has one."""
        return self.stamp.text if self.stamp else None

    @property
    def is_file(self) -> bool:
        """Whether it is a file, as opposed to a link that leads nowhere, or to a directory."""
        return self.stat is not walking.DANGLING and not self.stat.is_directory

    def is_like(self, other: FileVersion | None) -> bool:
        """Whether two looks have found the same version: by their proofs, or by their stats where they have none."""
        return other is not None and (self.proof or self.stat) == (other.proof or other.stat)


def _is_only_size_and_time(store: Location, found: FileStat) -> bool:
    """Whether the store tells a file's versions apart only by size and time, as SFTP and HTTP do.

    A web server's ETag is no better, since most make it of those two.
    """
    return store.is_remote and not store.backend.reads_by_version and bool(found.mtime_nsec)


def _with_ends(file: Location, stamp: Stamp) -> Stamp | None:
    """Adds the file's first and last bytes, which tell most files of one size and time apart, as after `cp -p`."""
    with contextlib.suppress(PermissionError, ReplacedError), RandomAccessFile(file) as reader:
        digest = hashlib.sha256(reader.read(0, min(reader.size, _END_BYTES)))
        if reader.size > _END_BYTES:
            start = max(_END_BYTES, reader.size - _END_BYTES)
            digest.update(reader.read(start, reader.size - start))
        return stamp._replace(text=f"{stamp.text} {digest.hexdigest()[:32]}")
    return None


def see(file: Location, found: FileStat | None) -> FileVersion | None:
    """Gives the version of the file that has this stat, by adding its stamp. None if it has gone."""
    if found is None or found is walking.DANGLING or found.is_directory:
        return found and FileVersion(found, None)
    with reporting("stat", file), contextlib.suppress(FileNotFoundError):
        stamp = file.backend.stamp(file.path, found)
        if stamp and found.length and _is_only_size_and_time(file, found):
            stamp = _with_ends(file, stamp)
        return FileVersion(found, stamp)
    return None


def see_all(directory: Location, stats: Mapping[str, FileStat]) -> dict[str, FileVersion]:
    """Gives the versions of these files of a directory, without those that have gone."""
    threads = 1 if directory.backend.reads_by_version else parallel.for_requests(directory)
    found = parallel.mapped(lambda name: see(directory.child(name), stats[name]), list(stats), threads)
    return {name: version for name, version in zip(stats, found, strict=True) if version}


def wait_out(files: Iterable[FileVersion | None]) -> None:
    """Sleeps for one tick of these files' clock, after which any change to one of them gives it another stamp."""
    time.sleep(max((file.stamp.tick for file in files if file and file.stamp), default=0))


@dataclasses.dataclass
class Snapshot:
    """The files and directories of a tree at one listing, by their names within it.

    Staging files, locks and journals are set apart as `scaffolding`.
    """

    top: Location
    files: dict[str, FileVersion] = dataclasses.field(default_factory=dict)
    directories: list[str] = dataclasses.field(default_factory=list)
    scaffolding: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, top: Location, follows: walking.Follows = walking.always) -> Snapshot:
        """Lists the tree `top`, and takes the version of each file."""
        tree = walking.scan(top, follows)
        scaffolding = [name for name, found in tree.files.items() if layouts.is_scaffolding(name, found.length)]
        for name in scaffolding:
            del tree.files[name]
        return cls(top, see_all(top, tree.files), tree.directories, scaffolding)

    def require_no_dangling_link(self) -> None:
        """Raises NOT_FOUND for a link that leads nowhere. Its file may only be unmounted, so it is not skipped."""
        for name, seen in self.files.items():
            if seen.stat is walking.DANGLING:
                basic.stat(self.top.child(name))
