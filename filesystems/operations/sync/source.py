"""The source of one pass of `sync`, which a trainer may be changing meanwhile."""

from __future__ import annotations

import contextlib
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
    """A quarter of the files that the process may have open, and few on a server."""
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no `sysconf`
        if not store.is_remote:
            return max(0, min(os.sysconf("SC_OPEN_MAX") // 4, 4096))
    return 64


class Pointer(NamedTuple):
    content: bytes
    version: FileVersion  # with no stamp, if it was not the listed one that was read


class LiveSource:
    """Two looks at a tree, `first` and `now`, and what was taken from it before it could change."""

    def __init__(self, first: Snapshot) -> None:
        self.first = self.now = first
        self.pointers: dict[str, Pointer] = {}
        self.held: dict[str, RandomAccessFile] = {}

    def read_pointers(self, names: Iterable[str]) -> None:
        """Before the second look, which is then sure to show all that they point to and that still exists."""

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
        for file in self.held.values():
            with contextlib.suppress(OpError):
                file.close()

    def is_steady(self, name: str) -> bool:
        """Whether both looks found the same file, so that any later change shows. A new link to it is no change."""
        return name in self.first.files and self.first.files[name].stat == self.now.files[name].stat

    def may_change_unseen(self, name: str) -> bool:
        """It is new, on a store whose times are so coarse that the next version may have the same."""
        stamp = self.now.files[name].stamp
        return not self.is_steady(name) and stamp is not None and stamp.tick > _FINE_TICK

    def has_changed(self, name: str) -> bool:
        return basic.find(self.now.top.child(name)) != self.now.files[name].stat

    def checkpoints_being_written(self) -> set[str]:
        """The records of those that have a lock or a journal, or that were there at the first look and have gone."""
        claims = (name for look in (self.first, self.now) for name in look.scaffolding)
        claimed = {
            layouts.beside(name, each) for name in claims if (each := layouts.claimed_name(layouts.base_name(name)))
        }
        gone = self.first.files.keys() - self.now.files.keys()
        return gone.union(*map(layouts.records_for, claimed))

    def newest_steps(self) -> dict[str, layouts.StepName]:
        """Of each run, by its stem: the step that was committed last."""
        oldest_first = sorted(self.now.files, key=lambda name: self.now.files[name].stat.mtime_nsec)
        steps = (layouts.step_of(name) for name in oldest_first if not layouts.records_of(name))
        return {step.stem: step for step in steps if step}

    def latest_in(self, state_file: str) -> str | None:
        """The checkpoint that TensorFlow's `checkpoint` file names as the latest, by its name within the tree."""
        pointer = self.pointers.get(state_file)
        match = _LATEST.match(pointer.content if pointer else read_bytes(self.now.top.child(state_file)))
        return match and layouts.beside(state_file, os.fsdecode(match[1]))


def require_current(copy: FileCopy, least_length: int, taken: Fingerprint) -> None:
    """A disk lets a file be rewritten under its reader, whose copy is then stale, or a mix of two versions.

    A log that has only grown since is neither: it would never hold still. A file that was emptied and is being
    written again grows too, but is shorter than it has been: than `least_length`.
    """
    try:
        copy.require_as_listed()
    except ReplacedError:
        if taken.length < least_length or not taken.is_start_of(copy.source):
            raise
