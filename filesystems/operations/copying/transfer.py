"""Copies one file, inside a store or between two. The copy appears whole or not at all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from ...core import checks
from ...core.backend import FileStat
from ...core.conditions import ABSENT, Condition, if_allowed, is_same_file, version_in
from ...core.failures import described, reporting
from ...core.location import Location
from ...core.paths import staging_name
from ...errors import AlreadyExistsError, IsDirectoryError, ReplacedError, UnseenError
from ...streams.reading import RandomAccessFile
from ...streams.writing import StagedFile
from .. import basic, identity
from .comparing import Fingerprint

OnBytes = Callable[[int], object]
OnChunk = Callable[[bytes | bytearray], object]
_UNKNOWN = FileStat(0, 0, False)


class FileCopy(NamedTuple):
    """One file to copy, for a caller who has looked at both sides."""

    source: Location
    target: Location
    listed: FileStat  # the source, at that look
    over: Condition = ABSENT  # what the target must still be when the copy lands
    like: Location | None = None  # on the target's store: the file whose permissions the copy gets
    limits: Sequence[Location] = ()  # the copy lets in nobody whom one of these, or its source, keeps out
    may_link: bool = False  # the source will never change, so a hard link to it does as well
    held: RandomAccessFile | None = None  # the listed version, opened early, so that it outlasts its name
    content: bytes | None = None  # to write in place of the source's bytes
    check: Callable[[Fingerprint], object] | None = None  # is shown what was read, and may raise to drop the copy
    on_chunk: OnChunk | None = None  # is shown every byte before it is written, so no link or store can do the copy
    may_replace_any: bool = False  # `over` then only stops a request that has timed out from landing later

    def opened(self) -> AbstractContextManager[RandomAccessFile]:
        """Opens the source for a `with` block. One that is `held` stays open afterwards."""
        return contextlib.nullcontext(self.held) if self.held else RandomAccessFile(self.source)

    def require_as_listed(self) -> None:
        """Gives a `ReplacedError` unless what has been read of the source so far was the listed version."""
        now = basic.find(self.source)
        # A disk lets a file be rewritten under its reader. But a file that has only lost its name is as it was.
        has_lost_name = now is None or not is_same_file(now, self.listed)
        if now != self.listed and not (self.held and has_lost_name):
            raise described(ReplacedError("it has changed"), "copy", self.source)


def check_target(target: Location, overwrite: bool, *, directory_ok: bool = False) -> FileStat | None:
    """Refuses a target that cannot be written. Gives the stat of what is there, or None if nothing can be seen."""
    target.require_writable()
    try:
        found = target.backend.stat(target.path)
    except FileNotFoundError:
        checks.require_parent(target)
        return None
    except UnseenError:
        return None
    if not overwrite:
        raise AlreadyExistsError("target path exists")
    if found.is_directory and not directory_ok:
        raise IsDirectoryError("target path is a directory")
    return found


def _copy_in_store(source: Location, target: Location, over: Condition) -> bool:
    """Has the store copy a file by itself. False if it cannot."""
    backend = target.backend
    return source.backend is backend and backend.copy_if(source.path, target.path, over is not ABSENT, version_in(over))


def _link(copy: FileCopy) -> bool:
    """Makes the copy as a hard link, and says whether it could.

    It does not where the link would be too open, since a link shares its mode with the source's other names.
    """
    source, target, backend = copy.source, copy.target, copy.target.backend
    if not (copy.may_link and source.backend is backend):
        return False
    limits = target.paths_on_store([copy.like, *copy.limits] if copy.like else copy.limits)
    staging = target.sibling(staging_name(target.name))
    if any(backend.is_more_open(source.path, limit) for limit in limits):
        return False
    if not backend.link(source.real().path, staging.path):
        return False
    try:
        backend.rename(staging.path, target.path, copy.over is not ABSENT)
    finally:  # renaming onto another link to the same file leaves both names
        basic.discard(staging)
    return True


def _staged(copy: FileCopy, durable: bool) -> StagedFile:
    size = copy.listed.length if copy.content is None else len(copy.content)
    limits = [copy.source, *copy.limits]
    return StagedFile(
        copy.target, durable=durable, size=size, checked=False, over=copy.over, like=copy.like, limits=limits
    )


def _transfer(copy: FileCopy, durable: bool, on_bytes: OnBytes | None) -> FileStat | None:
    """Copies in the cheapest way: by a hard link, by the store's own copy, or through this process.

    Gives the version that it made, where the store's answer tells it.
    """
    count = on_bytes or (lambda size: None)
    is_plain = copy.content is None and not (copy.held or copy.on_chunk)
    if is_plain and (_link(copy) or _copy_in_store(copy.source, copy.target, copy.over)):
        count(copy.listed.length)
        return None
    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(copy.opened()) if copy.content is None else None
        file = stack.enter_context(_staged(copy, durable))
        if copy.may_replace_any:
            file.skip_check()
        if reader and copy.target.is_remote and (headers := reader.stored_headers()):
            # Tags take a right of their own, and each cloud has other rules for them.
            file.use_headers(headers if copy.source.backend is copy.target.backend else headers._replace(tags={}))
        taken, check = Fingerprint(), copy.check
        if check:
            file.before_commit = lambda: check(taken)
        chunks: Iterable[bytes | bytearray] = reader.chunks() if reader else [copy.content or b""]
        for chunk in chunks:
            if copy.on_chunk:
                copy.on_chunk(chunk)
            file.append(chunk)
            if check:
                taken.add(chunk)
            count(len(chunk))
    return file.made


def send(copy: FileCopy, on_bytes: OnBytes | None = None) -> FileStat | None:
    """Copies durably, and gives the version that it made. Syncing the directory is left to the caller."""
    with reporting("copy", copy.source, copy.target):
        return _transfer(copy, True, on_bytes) or checks.find_in_way(copy.target)


def copy_file(
    source: Location,
    target: Location,
    *,
    overwrite: bool = True,
    durable: bool = False,
    limits: Sequence[Location] = (),
) -> None:
    """Checks both paths, and copies. The target lets in nobody whom the source or one of `limits` keeps out."""
    with reporting("copy", source, target):
        existing = check_target(target, overwrite)
        found = checks.require_file(source, "source path")
        if not (existing and identity.is_same(source, target, must_know=False)):  # a staged copy onto it is harmless
            copy = FileCopy(source, target.following_links(), found, if_allowed(overwrite), limits=limits)
            _transfer(copy, durable, None)


def duplicate(
    source: Location,
    target: Location,
    *,
    durable: bool,
    over: Condition = ABSENT,
    like: Location | None = None,
    may_link: bool = True,
    through_client: bool = True,
    on_bytes: OnBytes | None = None,
    on_chunk: OnChunk | None = None,
) -> bool:
    """Copies a file that will never change, by a hard link where there are any. It replaces only the version `over`.

    Without `through_client` it gives False, rather than move the bytes itself. With `on_chunk` it always moves them.
    """
    with reporting("copy", source, target):
        copy = FileCopy(source, target, _UNKNOWN, over, like, on_chunk=on_chunk)
        if _link(copy._replace(may_link=may_link and not on_chunk)):
            return True
        if not through_client:
            return _copy_in_store(source, target, over)
        _transfer(copy._replace(listed=checks.require_file(source, "source path")), durable, on_bytes)
        return True


def take_back(file: Location, made: FileStat | None) -> None:
    """Deletes a file that a failed operation has made, unless someone else has written there since."""
    with contextlib.suppress(OSError):
        if made and (found := checks.find(file)) and made in (found, found._replace(mtime_nsec=0)):
            basic.discard(file, made)
