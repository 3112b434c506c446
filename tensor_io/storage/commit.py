"""The one commit rule: data first, then one small record that makes it visible.

Whatever the instant of a crash, the name opens as the old checkpoint or the new one. So a file that a visible record
refers to is never changed, and each step is durable before a later one relies on it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from filesystems.errors import AlreadyExistsError, InvalidArgumentError
from filesystems.internal import Location, logger, reporting

from ..core import limits
from ..core.notices import some, warn
from ..formats.base import Create, WritableFormat
from ..formats.extras import Extras
from ..formats.reader import Reader
from .claim import Claim

_log = logger(__name__)
Encode: TypeAlias = Callable[[int], bytes]  # gives the record, for the count that is in the shards' names


def commit_file(claim: Claim, write: Callable[[Create], object]) -> list[Location]:
    """For a checkpoint that is one file, and so its own record. Gives the checkpoint's files."""

    def work(claim: Claim) -> None:
        name = claim.location.name
        claim.make_room_for(name)
        claim.ledger.note(claim.survey.in_use)
        with claim.racing():
            write(lambda size: claim.staged(name, size))
        claim.sync()
        claim.retire(name, [])
        claim.clear_leftovers()

    claim.run(work)
    return [claim.location]


def commit_shards(
    claim: Claim, format: WritableFormat, count: int, write: Callable[[NewShards], Encode]
) -> list[Location]:
    """Claims the name, has `write` make the shards, and commits them. Gives the checkpoint's files, the record last."""
    return claim.run(lambda _: (shards := NewShards(claim, format, count)).commit(write(shards)))


def commit_copies(
    claim: Claim, format: WritableFormat, readers: Sequence[Reader], encode: Encode, **options: Any
) -> None:
    """The shards are other checkpoints', as they are. `options` are those of `fs.duplicate`."""
    sources = [file for reader in readers for file in reader.data_files]
    claim.limits = [reader.record.location for reader in readers]

    def write(shards: NewShards) -> Encode:
        for source, name in zip(sources, shards.names, strict=True):
            claim.copy_in(source, name, **options)
        for reader in readers:
            reader.require_unchanged()
        return encode

    commit_shards(claim, format, len(sources), write)


class NewShards:
    """The two halves of `commit_shards`, for a writer that holds its claim over several calls."""

    def __init__(self, claim: Claim, format: WritableFormat, count: int) -> None:
        self.claim, self._format, self._count = claim, format, count
        self._record = f"{claim.location.name}{format.record_suffix}"
        self._chosen = self._choose_count()
        self.names = list(self._names(self._chosen))[:count]

    def _names(self, count: int) -> Iterator[str]:
        return (self._format.shard_name(self.claim.location.name, number, count) for number in range(count))

    def _choose_count(self) -> int:
        """The shard count to write under: the true one, unless those names are taken."""
        claim, usual = self.claim, set(self._names(self._count))
        claim.make_room_for(self._record)
        survey, held = claim.survey, claim.ledger.held
        if self._record in survey.damaged:  # of its shards, only those go whose very names the new ones take
            survey.live[self._record] = usual & survey.files.keys()
        known, present = claim.ledger.owned | survey.in_use, survey.files.keys() | survey.directories
        taken = known | present | held
        with reporting("save", claim.location):
            counts = range(self._count, limits.SHARDS + 1)
            chosen = next((each for each in counts if taken.isdisjoint(self._names(each))), None)
            if chosen is None:
                raise InvalidArgumentError(f"{self._count} shards are above the limit of {limits.SHARDS}")
            if strangers := sorted(usual & (present - known)):
                self._step_aside(strangers)
        if chosen != self._count:
            _log.info("the shard names of %s are taken, so writing under a count of %d", claim.location, chosen)
        self._takes_usual_names = not strangers and usual.isdisjoint(held)
        planned = set(self._names(chosen)) | (usual if self._takes_usual_names else set())
        claim.untouched = planned - known
        claim.ledger.note(planned | survey.in_use)
        return chosen

    def _step_aside(self, strangers: list[str]) -> None:
        """Where a save of ours has been before, they are most likely its own, only without proof."""
        claim, cause = self.claim, f"no index lists {some(strangers, 3)}"
        has_saved_here = claim.is_step or claim.turn.lock.was_abandoned or claim.survey.live
        if not (claim.overwrite and has_saved_here):
            raise AlreadyExistsError(f"{cause}, which is in the way; move it, or save under another name")
        warn(f"{claim.location}: {cause}, so that was left alone, and the shards have other names")

    def create(self, number: int) -> Create:
        return lambda size: self.claim.staged(self.names[number], size)

    def hand_out(self) -> list[Location]:
        """For writers that create the shards themselves: exclusively, and with the permissions of the claim's model."""
        self.claim.untouched.difference_update(self.names)
        return list(map(self.claim.location.sibling, self.names))

    def record_of(self, written: Sequence[Any], extras: Extras) -> Encode:
        """`written` has what the format's `write_file` gave for each shard."""
        return lambda count: self._format.encode_record(self.claim.location.name, written, count, extras)

    def commit(self, encode: Encode) -> list[Location]:
        claim, record, beside = self.claim, self._record, self.claim.location.sibling
        claim.has_stragglers = False
        names = list(self._names(self._chosen)) if self._format.always_has_record else self.names
        with reporting("save", claim.location):
            content = encode(self._chosen)
        for name in names[self._count :]:  # so that the set of files is complete
            claim.staged(name, None).close()
        claim.write_record(record, content)
        claim.retire(record, names)
        # A stray copy of that request would fit again, if the same state came back under the usual names.
        if self._chosen != self._count and self._takes_usual_names and not claim.is_record_unanswered():
            claim.survey.list_files()
            claim.model = beside(self.names[0])
            names = list(self._names(self._count))
            source_of = dict(zip(names, map(beside, self.names), strict=True))
            claim.each(lambda name: claim.copy_in(source_of[name], name), names)
            claim.write_record(record, encode(self._count))
            claim.retire(record, names)
        claim.clear_leftovers()
        return list(map(beside, [*names, record]))
