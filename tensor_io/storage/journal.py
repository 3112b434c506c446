"""A journal is a hidden file that names a checkpoint's shards before they are created or deleted.

It proves that shards which no record lists are ours to delete. And while it is there, no save takes those names.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterable
from typing import NamedTuple

from filesystems import internal as fs
from filesystems.errors import DataLossError
from filesystems.internal import ABSENT, ANY, Condition, Location, StagedFile, claimed_name, hidden_name, new_token

from ..core import limits
from ..formats.shared.extras import parse_json
from ..formats.shared.reader import read_whole

# No request lands later than this: S3 and Azure refuse one that was signed over 15 minutes before.
LONGEST_DELAY = 3600

_kept_here: set[str] = set()  # by this process, which the outage that it met may have stopped from saying so in them


class Journal(NamedTuple):
    """The content of one journal: the shards that it names, and what is known of its writer.

    | `writer` | means | the journal is settled |
    |---|---|---|
    | "" | it had a kernel's lock, and so has ended if we have the lock | at once |
    | its name in its lease | it may be dead, or only silent | once it is known to have ended, or in an hour |
    | None | it has left a request unanswered | in an hour |
    """

    file: str
    shards: frozenset[str] = frozenset()
    record: str = ""  # the one that its writer may yet publish
    writer: str | None = ""
    expires: float = 0

    @property
    def may_land_even_if_dead(self) -> bool:
        """Whether a request that its writer was sending as it was killed could still take effect.

        That can hold for a settled journal too, since such a writer has ended without telling of the request.
        """
        return self.writer != "" and time.time() < self.expires

    @property
    def is_settled(self) -> bool:
        """Whether its writer has ended without telling of an unanswered request, or an hour has passed."""
        if time.time() >= self.expires:
            return True
        return self.writer is not None and self.file not in _kept_here and fs.has_ended(self.writer)


def lock_name(name: str) -> str:
    """The name of the hidden file that locks `name`. The names of its journals begin with it."""
    return hidden_name(name, ".lock")


def lock_file_of(checkpoint: Location) -> fs.LockFile:
    """The checkpoint's lock, which is not yet taken."""
    return fs.LockFile(checkpoint.sibling(lock_name(checkpoint.name)))


def is_journal_of(name: str, file: str) -> bool:
    """Whether `file` is named as a journal of the checkpoint `name`."""
    return claimed_name(file) is not None and file.startswith(lock_name(name) + "-")


def shards_in(journals: Iterable[Journal]) -> set[str]:
    """The names of all shards that these journals list."""
    return {shard for journal in journals for shard in journal.shards}


def new(checkpoint: Location, shards: Iterable[str], record: str, writer: str) -> Journal:
    """A journal that has yet to be written, under a name that no other ever has."""
    file = f"{lock_name(checkpoint.name)}-{new_token()}"
    return Journal(file, frozenset(shards), record, writer, time.time() + LONGEST_DELAY)


def write(checkpoint: Location, journal: Journal, durable: bool, over: Condition = ABSENT) -> None:
    """Writes a journal beside its checkpoint. By default its file must be new."""
    content = {
        "name": checkpoint.name,
        "shards": sorted(journal.shards),
        "record": journal.record,
        "writer": journal.writer or "",
        "time": int(time.time()),
        "until": int(journal.expires) if journal.writer is None else 0,
    }
    with StagedFile(checkpoint.sibling(journal.file), over=over, durable=durable, checked=False) as file:
        file.append(json.dumps(content).encode())


def keep(checkpoint: Location, journal: Journal) -> None:
    """Writes a journal that only time settles, for a writer with a request that got no answer."""
    _kept_here.add(journal.file)
    write(checkpoint, journal._replace(writer=None, expires=time.time() + LONGEST_DELAY), durable=True, over=ANY)


def read(checkpoint: Location, name: str) -> Journal | None:
    """The journal in the file of that name. None if it has gone, or is of a checkpoint whose long name begins alike."""
    if (file := fs.open_if_file(checkpoint.sibling(name))) is None:
        return None
    with file, contextlib.suppress(DataLossError, limits.LimitError, AttributeError, KeyError, TypeError, ValueError):
        content = parse_json(read_whole(file, limits.HEADER_BYTES), "the journal")
        if content["name"] != checkpoint.name:
            return None
        shards, record = frozenset(map(str, content["shards"])), str(content.get("record", ""))
        if until := float(content["until"]):
            return Journal(name, shards, record, None, until)
        written_at = float(content.get("time", file.stat.mtime_nsec / 1e9))
        return Journal(name, shards, record, str(content["writer"]), written_at + LONGEST_DELAY)
    return Journal(name)  # garbled, so it proves nothing
