"""Reads the source of one pass of `sync`, which a trainer may be changing meanwhile."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ...core import parallel
from ...core.location import Location
from ...errors import OpError, ReplacedError
from ...streams.reading import RandomAccessFile, read_bytes
from .. import basic, layouts
from ..copying.comparing import Fingerprint
from ..copying.transfer import FileCopy
from ..copying.versions import FileVersion, Snapshot
from ..layouts import Stage

_FINE_TICK = 0.1
_LATEST = re.compile(rb'model_checkpoint_path: *"(?:.*[/\\])?([^"/\\]+)"')


def _most_held(store: Location) -> int:
    """How many files to hold open: a quarter of those that the process may have, and few on a server."""
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no `sysconf`
        if not store.is_remote:
            return max(0, min(os.sysconf("SC_OPEN_MAX") // 4, 4096))
    return 64


class Pointer(NamedTuple):
    """The bytes of a small file that names others or declares them ready, as they were read early in a pass."""

    content: bytes
    version: FileVersion  # with no stamp, if it was not the listed one that was read


class LiveSource:
    """Two listings of a tree, `first` and `now`, and what was taken from it before it could change.

    The two are the same until the pass lists the source again. `pointers` has the pointers that were read, and `held`
    the files that were opened early.
    """

    def __init__(self, first: Snapshot) -> None:
        self.first = self.now = first
        self.pointers: dict[str, Pointer] = {}
        self.held: dict[str, RandomAccessFile] = {}

    def read_pointers(self, names: Iterable[str]) -> None:
        """Reads the small pointers among `names` into `pointers`.

        Call it before the second listing, which is then sure to show all that they point to and that still exists.
        """

        def read(name: str) -> None:
            version = self.first.files[name]
            with contextlib.suppress(FileNotFoundError, ReplacedError), RandomAccessFile(top.child(name)) as file:
                is_as_listed = file.stat == version.stat
                self.pointers[name] = Pointer(
                    file.read_rest(0), version if is_as_listed else FileVersion(file.stat, None)
                )

        top = self.first.top
        parallel.for_each(read, list(filter(self.is_small_pointer, names)), parallel.for_requests(top))

    def is_small_pointer(self, name: str) -> bool:
        """Whether a file is named as a pointer, and is small enough to be one. A pin file may have any size."""
        version = self.first.files.get(name) or self.now.files[name]
        is_small = version.stat.length <= layouts.LARGEST_POINTER or layouts.base_name(name) == layouts.PIN_FILE
        return layouts.stage(name) is Stage.POINTER and is_small

    def hold(self, names: list[str]) -> None:
        """Opens the first of these files now. On a disk they can then be read to the end, even if they are pruned."""

        def open_early(name: str) -> None:
            with contextlib.suppress(OpError):  # its copy will tell
                file = RandomAccessFile(top.child(name))
                if file.stat == self.now.files[name].stat:
                    self.held[name] = file
                else:
                    file.close()

        top = self.now.top
        parallel.for_each(open_early, names[: _most_held(top)], parallel.for_requests(top))

    def close(self) -> None:
        """Closes the files that are held open."""
        for file in self.held.values():
            with contextlib.suppress(OpError):
                file.close()

    def is_steady(self, name: str) -> bool:
        """Whether both looks found the same file, so that any later change shows. A new link to it is no change."""
        return name in self.first.files and self.first.files[name].stat == self.now.files[name].stat

    def may_change_unseen(self, name: str) -> bool:
        """Whether a file is new, on a store whose times are so coarse that its next version may have the same."""
        stamp = self.now.files[name].stamp
        return not self.is_steady(name) and stamp is not None and stamp.tick > _FINE_TICK

    def has_changed(self, name: str) -> bool:
        """Asks the store whether a file has changed or gone since the last listing."""
        return basic.find(self.now.top.child(name)) != self.now.files[name].stat

    def has_moved_on(self, pointer: str) -> bool:
        """Asks the store whether a pointer has changed since it was read, or else since the last listing."""
        read = self.pointers[pointer].version if pointer in self.pointers else self.now.files[pointer]
        return basic.find(self.now.top.child(pointer)) != read.stat

    def is_being_saved(self, name: str) -> bool:
        """Whether a file is named as a shard of a checkpoint that a writer is at work on."""
        return layouts.is_named_as_our_shard(name) and not self.being_written.isdisjoint(layouts.records_of(name))

    @functools.cached_property
    def being_written(self) -> set[str]:
        """The records of checkpoints with a lock or a journal, and the files that went between the two listings."""
        claims = (name for look in (self.first, self.now) for name in look.scaffolding)
        claimed = set()
        for name in claims:
            if checkpoint := layouts.claimed_name(layouts.base_name(name)):
                claimed.add(layouts.beside(name, checkpoint))
        gone = self.first.files.keys() - self.now.files.keys()
        return gone.union(*map(layouts.records_for, claimed))

    def newest_steps(self) -> dict[str, layouts.StepName]:
        """Gives the step of each run whose record has the newest modification time, by the run's stem."""
        oldest_first = sorted(self.now.files, key=lambda name: self.now.files[name].stat.mtime_nsec)
        steps = (layouts.step_of(name) for name in oldest_first if not layouts.records_of(name))
        return {step.stem: step for step in steps if step}

    def latest_in(self, state_file: str) -> str | None:
        """The checkpoint that one of the source's `checkpoint` files names as the latest."""
        pointer = self.pointers.get(state_file)
        return named_as_latest(state_file, pointer.content if pointer else read_bytes(self.now.top.child(state_file)))


def named_as_latest(state_file: str, content: bytes) -> str | None:
    """The checkpoint that a `checkpoint` file with this content names as the latest, by its name within the tree."""
    match = _LATEST.match(content)
    return match and layouts.beside(state_file, os.fsdecode(match[1]))


def require_current(copy: FileCopy, least_length: int, taken: Fingerprint) -> None:
    """Raises `ReplacedError` unless the bytes `taken` are the listed version, or the start of a file that has grown.

    A disk lets a file be rewritten under its reader, whose copy is then stale, or a mix of two versions. A log that has
    only grown is neither, and would never hold still. A file that was emptied and is being written again grows too, but
    is told from a log by being shorter than `least_length`, which it has had before.
    """
    try:
        copy.require_as_listed()
    except ReplacedError:
        if taken.length < least_length or not taken.is_start_of(copy.source):
            raise
