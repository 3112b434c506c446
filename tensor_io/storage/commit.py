"""Saves, replaces and removes a checkpoint, so that its name always opens as the old one or the new one.

A checkpoint is shards, and one small *record* that lists them, which is its index. Writing the record commits it; a
checkpoint of one file is its own record. A shard's name holds the *generation* of its save, and a save takes no name
that the record or a journal lists. So no shard is ever changed, and a *late request*, which has timed out but still
takes effect, cannot hit a newer save's.

To save, or to replace:

1. Take the name's lock, and look at what is there. Note the old record's version. On a disk the lock is the kernel's.
   Elsewhere it is a *lease*: a file that its holder keeps rewriting, and that others take over once it stops doing so.
2. Choose the generation: one above the highest that the old record or any journal names.
3. Write a *journal* that lists the new shards and the old ones. After a crash, it proves that they are ours to delete.
4. Create the shards, exclusively.
5. Write the record, on the condition that the old one is still the version of step 1. This is the commit. A store
   without conditional writes can only look first, so there a late record can still win.
6. Delete the shards that the old record and the journals list. If that fails, the save raises, but stays committed.
7. Delete the journal, and unlock.

For example, the bundle `c` is `c.index` and `c.data-00000-of-00001`. The number after `-of-` is the generation, which
starts at the count of shards. A replacement writes its one shard as `c.data-00000-of-00002`, then a `c.index` that
lists it, and only then deletes the old shard.

On a local disk no request lands late, so names may be used again. There step 6 goes on to link the new shard as
`c.data-00000-of-00001`, the *usual name*, and commits once more.

To remove or prune: steps 1 and 3, then delete the record, then its shards, then step 7. A user can *pin* a checkpoint
of a training run, to keep it from being replaced or removed. `refusals` checks that for a save, and the caller does for
a removal.

A journal stays past step 7 until it is *settled*: its writer has ended and reported no unanswered request, or an hour
has passed. Each step is durable before the next. docs/commit-protocol.md has an example, what each failure leaves, and
the few things that a late request can still do.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypeVar

from filesystems import internal as fs
from filesystems.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    OpError,
)
from filesystems.internal import (
    ABSENT,
    ANY,
    Condition,
    FileStat,
    Location,
    Lock,
    StagedFile,
    described,
    logger,
    parallel,
    reporting,
)

from ..core.notices import some, warn
from ..formats.shared.base import Create, WritableFormat
from ..formats.shared.extras import Extras
from . import journal, refusals
from .generations import ShardNames
from .inventory import Inventory
from .journal import Journal, shards_in

_log = logger(__name__)
T = TypeVar("T")
Encode: TypeAlias = Callable[[int], bytes]  # gives the record for a generation

# A thread that waited for a lock of its own would wait for ever.
_open_commits: weakref.WeakValueDictionary[tuple[int, str], Commit] = weakref.WeakValueDictionary()


class Commit:
    """One change to the checkpoint of one name. It has the name's lock during `run`, or within `with`.

    A save calls `begin`, makes the shards with `create`, `copy` or `hand_out`, and calls `finish`. A save of one file
    calls only `write_one_file`. To remove, call `remove_record`, `remove_all` or `clear_leftovers`.

    Args:
        wait: the most seconds to wait for the lock.
        is_step: it is a manager's checkpoint, which takes other names if someone's files have its shards' usual ones.
        check_parents: refuses a path below a file. A caller who has seen the directory can spare the requests.
        replaces_any_file: under the checkpoint's very name, even one that is no checkpoint of ours.
        expected, thorough: how to look, as for an `Inventory`.
    """

    def __init__(
        self,
        location: Location,
        verb: str = "save",
        *,
        durable: bool = True,
        overwrite: bool = True,
        wait: float | None = None,
        is_step: bool = False,
        check_parents: bool = True,
        replaces_any_file: bool = False,
        expected: str | None = None,
        thorough: bool = False,
    ) -> None:
        self._location = location = location.absolute()
        self._verb, self._durable, self._overwrite, self._wait = verb, durable, overwrite, wait
        self._is_step, self._check_parents, self._replaces_any_file = is_step, check_parents, replaces_any_file
        self._expected, self._thorough = expected, thorough
        self._lock_file = journal.lock_file_of(location)
        self._key = (id(location.backend), location.syntax.module.normcase(location.path))
        self._thread = (os.getpid(), threading.get_ident())
        self._journal: Journal | None = None
        self._not_created: set[str] = set()  # names in our journal under which we have made nothing
        self._spared: set[str] = set()  # shards that no record lists, but that another writer's still may
        self._others_may_write = False  # the shards were handed out, and not all their writers have reported
        self._record_in_flight = ""  # the name of one that was sent and may yet land, if there is one

    @property
    def location(self) -> Location:
        """The checkpoint's path. Once the lock is held, it has the letter case of the checkpoint's files."""
        return self._location

    @property
    def _lock(self) -> Lock:
        return self._lock_file.lock

    @property
    def _has_kernel_lock(self) -> bool:
        """Whether the lock is the kernel's, as on a local disk, and not a lease.

        A kernel's lock passes on only when its holder has let go or ended, and so need not name that holder.
        """
        return not self._lock.holder

    def run(self, work: Callable[[Commit], T]) -> T:
        """Calls `work` with this commit while it holds the lock, and gives the result. Errors name the checkpoint."""
        try:
            with self:
                return work(self)
        except OpError as error:
            raise described(error, self._verb, self._location)  # noqa: B904
        finally:  # Ctrl-C may have come just as `__exit__` began
            self.unlock()

    # 1. Lock, and look

    def __enter__(self) -> Self:
        try:
            with reporting(self._verb, self._location):
                self._location.require_writable()
                if self._wait is None and (other := _open_commits.get(self._key)) and other._thread == self._thread:
                    raise FailedPreconditionError("this thread has an unfinished writer for it")
                if self._location.backend.guarantees.real_directories:
                    fs.create_dirs(self._location.parent)
                self._lock_and_look()
            _open_commits[self._key] = self
        except BaseException:
            self.unlock(leave_file=self._lock.was_abandoned)
            raise
        return self

    def _lock_and_look(self) -> None:
        """Takes the lock, notes what is there in `_old`, and clears up after a holder that has crashed."""
        self._lock_file.take(self._wait)
        self._locked_at, self._unanswered_before = time.monotonic(), self._location.backend.unanswered_changes
        self._sync()  # a writer that was killed may have left a record that is visible, but not yet durable
        thorough = self._thorough or self._lock.was_abandoned
        look = functools.partial(Inventory, self._location, thorough=thorough, expected=self._expected)
        found, is_below_a_file = parallel.together(self._location, look, self._is_below_a_file)
        if is_below_a_file:  # it may be a directory too, which cannot be told while our lock makes it one
            self.unlock(leave_file=False)
            fs.require_parent(self._location)
            self._lock_file, self._check_parents = journal.lock_file_of(self._location), False
            return self._lock_and_look()
        self._old: Inventory = found
        self._location = self._old.location
        self._settled = [each for each in self._old.journals if each.is_settled]
        self._delete(self._old.staging_files)
        if self._lock.was_abandoned:
            self._take_over()
        self._unsettled = [each for each in self._old.journals if each not in self._settled]

    def _is_below_a_file(self) -> bool:
        """Whether a parent of the path is a file, which a store without real directories would not refuse."""
        is_needed = self._check_parents and not self._location.backend.guarantees.real_directories
        return is_needed and fs.has_file_above(self._location)

    def _take_over(self) -> None:
        """Takes the name over from a writer that has crashed, or has only gone silent."""
        for each in self._old.journals:
            if each.writer and not fs.has_ended(each.writer):  # its hour begins now, however long it had been saving
                journal.write(self._location, each, self._durable, over=ANY)
                self._settled = [other for other in self._settled if other is not each]
        names = [*shards_in(self._old.journals), *self._old.formats]
        try:  # the store bills for unfinished uploads, and no listing shows them
            self._location.backend.drop_unfinished([self._location.sibling(name).path for name in names])
        except OpError as error:
            _log.info("any unfinished uploads of %s stay: %s", self._location, error)

    def _make_room_for(self, record: str) -> None:
        """Refuses a save under this record if it may not go ahead, and otherwise prepares the directory for it."""
        refusals.require_room(self._old, record, overwrite=self._overwrite, replaces_any_file=self._replaces_any_file)
        if self._durable and not self._old.records:
            fs.sync_ancestors(self._location.parent)
        self._like = self._old.most_private_file()  # whose permissions the new files take
        if self._has_kernel_lock:  # so no record is on its way, and the new shards may need the space
            self.clear_leftovers()

    # 2. Choose the generation

    def begin(self, format: WritableFormat, count: int, limits: Sequence[Location] = ()) -> None:
        """Names the `count` shards of a save, and writes the journal: steps 2 and 3.

        The new files let in nobody whom the permissions of one of `limits` keep out.
        """
        self._record, self._limits = f"{self._location.name}{format.record_suffix}", limits
        self._names = ShardNames(format, self._location.name, count)
        with reporting(self._verb, self._location):
            self._make_room_for(self._record)
            replaced = self._replaced_shards()
            earlier = replaced | shards_in(self._old.journals)
            self._generation = self._names.generation_after(earlier, self._old)
            self._shards, usual = self._names.of(self._generation), self._names.usual
            # Under a lease, a late request could hit usual names that are used again. So only a first save wants those.
            wants_usual_names = self._has_kernel_lock or not earlier
            in_the_way = self._old.existing(usual).keys() - earlier if wants_usual_names else set()
            if in_the_way:
                self._refuse_or_warn_of(in_the_way)
            self._restores_names = self._has_kernel_lock and self._shards != usual and not in_the_way
            new = {*self._shards, *usual} if self._restores_names else set(self._shards)
            self._not_created = new - earlier
            self._write_journal(new | replaced, self._record)

    def _replaced_shards(self) -> set[str]:
        """The shards that the old record lists. If it is damaged, only those with the new shards' usual names."""
        old = self._old
        if not (self._record in old.records and old.records[self._record].is_damaged):
            return old.shards
        presumed = old.files_among(self._names.usual).keys()
        if others := sorted(old.named_as_shards_of(self._record) - presumed - shards_in(old.journals)):
            warn(f"{self._location}: its old index is damaged, so {some(others, 3)} was left alone, and is now unused")
        return old.shards | presumed

    def _refuse_or_warn_of(self, files: set[str]) -> None:
        """Deals with files that have the usual names, though no record or journal lists them. They are never deleted.

        Where a save of ours has been before they are most likely its own, so this save only warns and goes round them.
        """
        cause = f"no index lists {some(sorted(files), 3)}"
        has_saved_here = self._is_step or self._lock.was_abandoned or self._old.records or self._old.journals
        if not (self._overwrite and has_saved_here):
            raise AlreadyExistsError(f"{cause}, which is in the way; move it, or save under another name")
        warn(f"{self._location}: {cause}, so that was left alone, and the shards have other names")

    # 3. Write the journal

    def _write_journal(self, shards: set[str], record: str = "") -> None:
        if shards:
            self._journal = journal.new(self._location, shards, record, self._lock.holder)
            journal.write(self._location, self._journal, self._durable)
            self._sync()

    # 4. Create the shards

    def create(self, number: int) -> Create:
        """Gives the function by which a format creates one of the shards in this process."""
        return functools.partial(self._stage, self._shards[number], ABSENT)

    def copy(self, number: int, source: Location, **options: Any) -> bool:
        """Makes one of the shards from a file that exists. The `options` and the result are those of `fs.duplicate`."""
        self._lock.check()
        self._not_created.discard(name := self._shards[number])
        return fs.duplicate(source, self._location.sibling(name), like=self._like, durable=self._durable, **options)

    def hand_out(self) -> tuple[list[Location], Location | None]:
        """Gives the shards' paths, for other processes to create exclusively, and the file whose mode they take."""
        self._lock.check()
        self._not_created.difference_update(self._shards)
        self._others_may_write = True
        return list(map(self._location.sibling, self._shards)), self._like

    def require_lock(self) -> None:
        """Raises ABORTED if another writer has taken over, which explains whatever has become of our shards."""
        self._lock.check()

    def writers_have_stopped(self) -> None:
        """Says that all who were handed a shard have reported, so that a failed save need not leave its journal."""
        self._others_may_write = False

    def _stage(self, name: str, over: Condition, size: int | None = None) -> StagedFile:
        """Opens a shard or the record for writing. It appears when it is closed, if `over` then holds."""
        self._not_created.discard(name)
        like = self._like if over is ABSENT else None  # otherwise the file that it replaces
        place = self._location.sibling(name)
        file = StagedFile(
            place, over=over, like=like, limits=self._limits, durable=self._durable, size=size, checked=False
        )
        file.before_commit = functools.partial(self._before_sending, name)
        return file

    def _before_sending(self, name: str) -> None:
        """Makes sure that the lock is still ours, and notes if a record is about to go to a remote store."""
        self._lock.check()
        if name in self._old.formats and self._location.is_remote:
            self._record_in_flight = name

    # 5. Write the record

    def finish(self, encode: Encode) -> list[Location]:
        """Commits the shards, which must be whole, and deletes what they replace: steps 5 and 6.

        Gives the checkpoint's files, the record last.
        """
        self.writers_have_stopped()
        with reporting(self._verb, self._location):
            self._write_record(encode(self._generation), fs.as_seen(self._old.found.get(self._record)))
            self._delete_replaced(self._record, self._shards)
            if self._restores_names:
                self._restore_usual_names(encode)
        return list(map(self._location.sibling, [*self._shards, self._record]))

    def _write_record(self, content: bytes, over: Condition) -> None:
        self._sync()  # the shards' names
        with self._publishing(self._record), self._stage(self._record, over) as file:
            file.append(content)

    def write_one_file(self, write: Callable[[Create, Extras], object]) -> list[Location]:
        """Saves a checkpoint of one file, in place of steps 2 to 6, and gives a list of that file.

        `write` makes the file, and stores the extras that it is given.
        """
        name, self._limits = self._location.name, ()
        self._make_room_for(name)
        self._write_journal(self._old.shards, name)
        # On S3 equal bytes have equal versions. If the old file came back, a late write over it would fit again.
        # Such a write is told of by an unsettled journal, or by the lease of a writer that has died.
        write_may_land = self._unsettled or (self._lock.was_abandoned and not self._has_kernel_lock)
        nonce = {"nonce": fs.new_token()} if write_may_land else {}
        with self._publishing(name):
            write(functools.partial(self._stage, name, fs.as_seen(self._old.found.get(name))), nonce)
        self._delete_replaced(name, ())
        return [self._location]

    @contextlib.contextmanager
    def _publishing(self, record: str) -> Iterator[None]:
        """Surrounds the writing of a record, which is in flight until the store has answered each request for it."""
        backend, is_answered = self._location.backend, False
        unanswered_before = backend.unanswered_changes
        try:
            yield
            is_answered = True
        except OpError as error:
            is_answered = not isinstance(error, ConnectionError | TimeoutError)
            if isinstance(error, AlreadyExistsError) and self._overwrite:
                raise AbortedError("another writer got there first") from error
            raise
        finally:
            if is_answered and backend.unanswered_changes == unanswered_before:
                self._record_in_flight = ""
        self._sync()
        seconds = time.monotonic() - self._locked_at
        _log.info("committed %s, %.3f s after locking it", self._location.sibling(record), seconds)

    # 6. Delete what was replaced

    def _delete_replaced(self, record: str, shards: Iterable[str]) -> None:
        """Deletes the old checkpoint's shards, and its records under other names.

        After our commit, no earlier writer's record can meet its condition. So the shards of those writers go too.
        """
        self._delete_records([name for name in self._old.records if name != record])
        found = Inventory(self._location) if self._old.journals else self._old  # one may have come meanwhile
        self._delete(found.files_among(self._journaled() - self._not_created - set(shards)))

    def _restore_usual_names(self, encode: Encode) -> None:
        """Commits once more, under the usual names. On a disk no delete lands late, and a hard link costs nothing."""
        usual, beside = self._names.usual, self._location.sibling
        for number, (shard, name) in enumerate(zip(self._shards, usual, strict=True)):
            self._not_created.discard(name)
            if not fs.link(beside(shard), beside(name)):
                return self._delete(dict.fromkeys(usual[:number]))
        self._write_record(encode(self._names.shard_count), ANY)  # the lowest generation
        replaced, self._shards = self._shards, usual
        self._delete(dict.fromkeys(replaced))

    # In place of steps 2 to 6: removing

    def remove_record(self, record: str, version: Hashable) -> None:
        """Prunes one record, and the shards that it lists. With its `version`, one that was saved again stays."""
        records = self._old.records
        record = next((name for name in records if name.lower() == record.lower()), record)
        if record in records and (version is None or version == records[record].version):
            self._remove([record], set(records[record].shards))
        else:
            self.clear_leftovers()

    def remove_all(self, version: FileStat | None) -> None:
        """Removes a checkpoint that a user has named, in every format. With its record's `version`, only that one."""
        old = self._old
        if version and version not in [record.version for record in old.records.values()]:
            raise AbortedError("it has been saved again meanwhile, so it stays")
        # A damaged record cannot list its shards. That the user has named it must do as proof.
        unlisted = [old.named_as_shards_of(name) for name, record in old.records.items() if record.is_damaged]
        companions = old.companions()
        self._remove(list(old.records), old.shards.union(*unlisted))
        for file in companions:
            fs.discard(file)
        if borrowed := sorted(old.borrowed):
            warn(f"{self._location}: left {some(borrowed, 3)}, which by their names may be another's shards")
        if spared := sorted(self._spared):
            cause = "an earlier save's index may still arrive"
            warn(f"{self._location}: left {some(spared, 3)}, since {cause}; remove it again in an hour")

    def _remove(self, records: list[str], shards: set[str]) -> None:
        self._write_journal(shards)
        self._delete_records(records)
        self._delete_unlisted(self._old, removed=records)

    def clear_leftovers(self) -> None:
        """Deletes the shards that crashed writers have left."""
        self._delete_unlisted(self._old)

    def _delete_unlisted(self, found: Inventory, removed: Sequence[str] = ()) -> None:
        """Deletes the shards that a journal lists and no record does, except those that a record may yet list."""
        standing = [record for name, record in found.records.items() if name not in removed]
        in_use = {shard for record in standing for shard in record.shards}
        unlisted = found.files_among(self._journaled() - self._not_created - in_use)
        if any(record.is_damaged for record in standing):  # it may list any but ours, for someone to salvage
            self._spared = unlisted.keys() & self._old.existing(unlisted)
        else:
            # Even a dead writer's record may be on its way. If it would replace one that stands, its shards are spared,
            # or a good checkpoint would turn into a broken one. If none stands, nothing is lost by deleting them.
            maybe_in_flight = [each for each in self._old.journals if each.may_land_even_if_dead] if standing else []
            may_yet_commit = [each for each in (*self._unsettled, *maybe_in_flight) if each.record]
            self._spared = unlisted.keys() & shards_in(may_yet_commit)
        self._delete({name: version for name, version in unlisted.items() if name not in self._spared})

    def _delete_records(self, names: list[str]) -> None:
        for name in reversed(names):  # the one that readers find goes last, so that an older one never shows
            self._delete({name: self._old.records[name].version})

    # 7. Delete the journal, and unlock

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._thread[0] != os.getpid():  # a forked child leaves it all to its parent
            return
        try:
            with contextlib.suppress(OpError):  # the journal lets the next writer finish what fails here
                try:
                    if error is not None and not self._record_in_flight:
                        self._take_back(error)
                finally:
                    is_kept = self._keep_journal_if_unanswered()
                files_may_yet_appear = bool(self._record_in_flight) or self._others_may_write
                if error is None or not files_may_yet_appear:
                    self._delete_journals_and_unlock(is_kept)
        finally:
            self.unlock()

    def _take_back(self, error: BaseException) -> None:
        """Deletes what a failed change has left.

        The failure may have come just after the commit, so only a new look tells which shards are in use.
        """
        if isinstance(error, AlreadyExistsError):  # someone else's file has taken one of the names
            self._not_created.add(self._location.syntax.module.basename(error.filename2 or error.filename or ""))
        self._sync()
        found = Inventory(self._location, thorough=True)
        self._delete(found.staging_files)
        self._delete_unlisted(found)

    def _keep_journal_if_unanswered(self) -> bool:
        """Keeps our journal for an hour if one of its files may yet change, and says whether it did.

        A request that got no answer may land later, as may the shard of a rank that never reported. On a disk, where
        names are used again anyway, it is enough that the rank creates its shard exclusively, and so replaces none.
        """
        has_unanswered = self._location.backend.unanswered_changes != self._unanswered_before
        shards_may_yet_land = self._others_may_write and not self._has_kernel_lock
        if not (has_unanswered or shards_may_yet_land):
            return False
        _log.info("keeping a journal of %s for an hour, since a file that it names may yet change", self._location)
        ours = self._journal or journal.new(self._location, (), "", self._lock.holder)
        shards = frozenset(self._journaled() - self._not_created)
        journal.keep(self._location, ours._replace(shards=shards, record=self._record_in_flight))
        return True

    def _delete_journals_and_unlock(self, keeps_ours: bool) -> None:
        """Deletes the settled journals and our own, except those that list a spared shard, and unlocks."""
        ended = [*self._settled, self._journal] if self._journal and not keeps_ours else self._settled
        done = [each for each in ended if self._spared.isdisjoint(each.shards)]
        deletions = [functools.partial(fs.discard, self._location.sibling(each.file)) for each in done]
        self._lock.check()
        if self._old.hides_journals:  # the next writer looks for them only if it finds the lock's file
            parallel.together(self._location, *deletions)
            leaves_journals = bool(self._unsettled) or len(done) < len(ended)
            self.unlock(leave_file=leaves_journals)
        else:
            parallel.together(self._location, *deletions, functools.partial(self.unlock, leave_file=False))

    def unlock(self, *, leave_file: bool = True) -> None:
        """Lets go, if the lock is still held. Its file, left as by a crash, tells the next writer to clear up."""
        if _open_commits.get(self._key) is self:
            del _open_commits[self._key]
        self._lock.release(leave_file=leave_file)

    # What the steps share

    def _journaled(self) -> set[str]:
        """The shards that any journal lists."""
        return shards_in([*self._old.journals, self._journal] if self._journal else self._old.journals)

    def _delete(self, versions: Mapping[str, FileStat | None]) -> None:
        def delete(name: str) -> None:
            self._lock.check()  # a writer that has lost the lock deletes nothing
            fs.discard(self._location.sibling(name), versions[name])

        if names := list(versions):
            _log.info("deleting %s in %s", some(names), self._location.parent)
            parallel.for_each(delete, names, parallel.for_requests(self._location))
            self._sync()

    def _sync(self) -> None:
        if self._durable:
            fs.sync_dir(self._location.parent)


def remove(checkpoint: Location, version: FileStat | None = None) -> None:
    """Removes a checkpoint in every format, under a lock of its own. See `Commit.remove_all`."""
    Commit(checkpoint, "remove", check_parents=False).run(lambda commit: commit.remove_all(version))


def prune(checkpoint: Location, record: str, version: Hashable = None) -> None:
    """Removes one record and its shards, under a lock of its own. See `Commit.remove_record`."""
    commit = Commit(checkpoint, "remove", check_parents=False, expected=record)
    commit.run(lambda locked: locked.remove_record(record, version))
