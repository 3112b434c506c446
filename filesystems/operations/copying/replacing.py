"""Commits the copy of a checkpoint so that, at every instant, the target has its old one or the new one.

Shards are sent first, and the record commits them. That is all, unless a new shard needs a name that the target's
record lists. Then the shards are sent under *spare* names, and:

1. A *bridge* is committed: the new record, rewritten to list the spare names. The old shards are now unused.
2. Each new shard gets its real name too, by a link or by the store's own copy.
3. The real record is committed.
4. The spares are deleted. A journal, written before any of them, lets a later copy do that after a kill.

There can be no bridge for a split GGUF, which has no record to rewrite, for a record that cannot be read, or if no
spare names are free. Then the files wait under staging names, and the old record (or first part) is deleted before
they are renamed. Such a checkpoint is absent for a moment, but never a mix.
"""

from __future__ import annotations

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Container, Iterable

from ...core import fsync, parallel
from ...core.backend import FileStat
from ...core.conditions import ABSENT, ANY, Condition, version_in
from ...core.failures import reporting
from ...core.location import Location
from ...core.paths import staging_name
from ...core.progress import Meter
from ...errors import DataLossError, OpError
from ...streams.reading import RandomAccessFile, read_bytes
from ...streams.writing import StagedFile
from .. import basic, layouts
from . import transfer
from .comparing import Fingerprint
from .grouping import Checkpoint
from .transfer import FileCopy

OnCopied = Callable[[str, FileStat | None], object]
_JOURNAL_TOKEN = "0" * 16  # so that its name is a staging file's, which no copy takes along, and is always the same


def sync_parents(files: Iterable[Location]) -> None:
    """Makes the names of these files survive a power cut."""
    parents = list({file.parent.path: file.parent for file in files}.values())
    if parents and parents[0].backend.guarantees.real_directories:
        parallel.for_each(fsync.sync_dir, parents, parallel.for_requests(parents[0]))


def is_journal(name: str) -> bool:
    """Whether a file is named as the journal of a copy."""
    return name.endswith(f".tmp-{_JOURNAL_TOKEN}")


def _read_journal(journal: Location) -> dict[str, list[str]]:
    """Gives a journal's `records`, `spares` and `superseded` shards, by their paths from its directory.

    One that is missing or malformed lists nothing.
    """
    keys = ("records", "spares", "superseded")
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        content = json.loads(read_bytes(journal))
        return {key: list(filter(layouts.is_within_directory, content[key])) for key in keys}
    return {key: [] for key in keys}


def clear_up(journal: Location, wanted: Container[str] = (), prefix: str = "") -> None:
    """Deletes the files of a journal that no record lists, and then the journal, unless a bridge still stands.

    It leaves those that are `wanted`, by names within a tree where the journal's directory is `prefix`.
    """
    content, directory = _read_journal(journal), journal.parent
    in_use: set[str] = set()
    for record in content["records"]:
        try:
            with RandomAccessFile(directory.child(record)) as file:
                in_use.update(layouts.shards_of(record, file))
        except (FileNotFoundError, DataLossError):
            continue
    unused = [
        path for path in content["spares"] + content["superseded"] if not (path in in_use or prefix + path in wanted)
    ]
    parallel.for_each(basic.discard, list(map(directory.child, unused)), parallel.for_requests(directory))
    sync_parents(map(directory.child, unused))
    bridge_stands = not in_use.isdisjoint(content["spares"])
    if not bridge_stands:
        basic.discard(journal)


def clear_journals(top: Location, names: Iterable[str], wanted: Container[str]) -> None:
    """Runs `clear_up` on each journal among these files of the tree `top`, which earlier copies have left."""
    for journal in filter(is_journal, names):
        clear_up(top.child(journal), wanted, layouts.beside(journal, ""))


class Arrival:
    """The copy of one checkpoint: `begin`, then `send` for each of `changed_shards`, then `commit`.

    Any thread may send. After a failure, call `abandon`.
    """

    def __init__(self, checkpoint: Checkpoint, meter: Meter, on_copied: OnCopied) -> None:
        self.checkpoint, self._meter, self._on_copied = checkpoint, meter, on_copied
        self._files, self._top = checkpoint.files, checkpoint.top
        self.changed_shards = [name for name in checkpoint.shards if name in checkpoint.changed]
        self._spares: dict[str, str] = {}  # the spare or staging name under which each file waits, by its real name
        self._has_bridge = self._has_journal = self._may_be_visible = False
        self.has_unanswered_request = False  # so a spare may yet appear, and the journal must stay
        self._sent: dict[str, FileStat | None] = {}
        self._waiting, self._counting = len(self.changed_shards) + 1, threading.Lock()
        journal = staging_name(layouts.base_name(checkpoint.name), _JOURNAL_TOKEN)
        self._journal = self._top.child(layouts.beside(checkpoint.name, journal))

    def begin(self) -> None:
        """Chooses where the shards go, and writes the journal if anything is to be deleted afterwards."""
        checkpoint = self.checkpoint
        would_overwrite_shard_in_use = not checkpoint.in_use.isdisjoint(self.changed_shards)
        if would_overwrite_shard_in_use:
            spares = None
            if checkpoint.is_readable:
                spares = layouts.spare_names(checkpoint.name, checkpoint.shards, self._are_free)
            self._has_bridge = spares is not None
            self._spares = spares or {
                name: layouts.beside(name, staging_name(layouts.base_name(name)))
                for name in (*self.changed_shards, *checkpoint.records)
            }
        if self._has_bridge or checkpoint.superseded:
            self._write_journal()

    def _are_free(self, names: list[str]) -> bool:
        found = parallel.mapped(basic.find, list(map(self._top.child, names)), parallel.for_requests(self._top))
        return not any(found) and self._files.keys().isdisjoint(names)

    def _write_journal(self) -> None:
        """Writes down the files that may have to be deleted later, with those that an earlier journal lists."""
        checkpoint, content = self.checkpoint, _read_journal(self._journal)
        start = len(layouts.beside(checkpoint.name, ""))
        ours = {"records": checkpoint.records, "spares": self._spares.values(), "superseded": checkpoint.superseded}
        for key, names in ours.items():
            content[key] = sorted({*content[key], *(name[start:] for name in names)})
        record = checkpoint.records[checkpoint.name]
        self._has_journal = True
        with StagedFile(self._journal, checked=False, limits=[record.source, record.target, *record.limits]) as file:
            file.append(json.dumps(content).encode())
        sync_parents([self._journal])

    def _place(self, name: str) -> Location:
        """Where a file is sent: to its spare name if it has one, and otherwise to its real name."""
        return self._top.child(self._spares[name]) if name in self._spares else self._files[name].target

    def send(self, name: str) -> None:
        """Sends a file that no reader sees yet. It is no more open than the checkpoint that it replaces."""
        copy = self._files[name]
        old_records = [record.target for record in self.checkpoint.records.values()]
        copy = copy._replace(limits=[*copy.limits, copy.target, *old_records])
        if name in self._spares:
            copy = copy._replace(target=self._place(name), over=ABSENT)
        self._sent[name] = made = transfer.send(copy, self._meter.add)
        copy.require_as_listed()
        if name not in self._spares:
            self._on_copied(name, made)

    def count_down(self) -> bool:
        """Counts one task as done, and says whether it was the last, so that the commit is due.

        Call it once after each `send`, and once more.
        """
        with self._counting:
            self._waiting -= 1
            return not self._waiting

    def commit(self) -> None:
        """Makes the new checkpoint the target's, and deletes what it no longer needs.

        Raises `ReplacedError` if the source's checkpoint has changed since it was listed.
        """
        unsent = [copy for name, copy in self._files.items() if name not in self._sent]
        parallel.for_each(FileCopy.require_as_listed, unsent, parallel.for_requests(unsent[0].source))
        if self._has_bridge:
            self._commit_over_bridge()
        elif self._spares:
            self._commit_by_renames()
        else:
            sync_parents(map(self._place, self.changed_shards))
            for name in self.checkpoint.changed.intersection(self.checkpoint.records):
                self._on_copied(name, self._write_record(name, self._files[name].over))
        if self._has_journal:
            clear_up(self._journal)
        if self._spares:
            for name in self._files:  # only now, since losing a link changes a file's version
                self._on_copied(name, basic.find(self._files[name].target))

    def _write_record(self, name: str, over: Condition, bridge: bytes | None = None) -> FileStat | None:
        """Writes a record, or its bridge. Its bytes pass through this machine, so that the listed version arrives."""
        copy = self._files[name]

        def before_publishing(taken: Fingerprint) -> None:
            copy.require_as_listed()
            self._may_be_visible = True

        with reporting("copy", copy.source, copy.target), copy.opened() as file:
            sending = copy._replace(over=over, held=file, content=bridge, check=before_publishing)
            made = transfer.send(sending, None if bridge else self._meter.add)
        sync_parents([copy.target])
        return made

    def _commit_over_bridge(self) -> None:
        """Takes steps 1 to 3 of the module's list, once the unchanged shards have spare names too."""
        shards, records, threads = self.checkpoint.shards, self.checkpoint.records, parallel.for_requests(self._top)

        # ONNX's own loader refuses a data file that has a second link.
        may_link = all(layouts.kind_of(name) is not layouts.Kind.ONNX for name in records)
        duplicate = functools.partial(transfer.duplicate, durable=True, may_link=may_link)

        def give_spare_name(name: str) -> None:
            duplicate(shards[name].target, self._place(name))

        def give_real_name(name: str) -> None:
            duplicate(self._place(name), shards[name].target, over=shards[name].over)

        parallel.for_each(give_spare_name, [name for name in shards if name not in self._sent], threads)
        sync_parents(map(self._place, shards))
        bridges = {}
        for name, copy in records.items():
            with reporting("copy", copy.source), copy.opened() as file:
                content = layouts.renamed(name, file, self._spares)
            bridges[name] = self._write_record(name, copy.over, content)
        parallel.for_each(give_real_name, self.changed_shards, threads)
        sync_parents(shards[name].target for name in self.changed_shards)
        for name, bridge in bridges.items():
            self._write_record(name, bridge or ANY)

    def _commit_by_renames(self) -> None:
        """Renames the staged files into place, for a checkpoint whose record cannot be rewritten as a bridge."""
        records = self.checkpoint.records
        # One rename is atomic, and several are not, so a reader could pair the old record with new shards.
        delete_record_first = len(self.checkpoint.changed) > 1
        if delete_record_first:
            for name in records:
                self.send(name)
            for record in records.values():
                basic.discard(record.target, version_in(record.over))
            sync_parents(record.target for record in records.values())
        for name in self._sent:  # the records last
            staged, target = self._place(name), self._files[name].target
            with reporting("rename", staged, target):
                if not target.backend.rename(staged.path, target.path, True):
                    transfer.duplicate(staged, target, durable=True, over=ANY)
                    basic.discard(staged)
            sync_parents([target])

    def abandon(self, kept: Container[str] = ()) -> None:
        """Takes back what was sent, but for the shards `kept`.

        It does nothing once a record is on its way, since that may yet land.
        """
        if self._may_be_visible:
            return
        for name, made in self._sent.items():
            is_new = self._files[name].over is ABSENT  # one that has replaced a file may be all that is left of it
            if name in self._spares or (is_new and name not in kept):
                transfer.take_back(self._place(name), made)
        with contextlib.suppress(OpError):
            if self._has_journal and not self.has_unanswered_request:
                clear_up(self._journal)
