"""The second tier, as one process knows it: what was last seen there, and the upload of each step that is owed."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable

from filesystems import internal as fs
from filesystems.errors import (
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
)
from filesystems.internal import Location, logger, reporting, rereading

from ...distributed.group import Group
from ...distributed.rendezvous import Meeting
from ...read.verifying import verify
from ...storage.run_index import sequencing
from ...storage.run_index.scanning import RunIndex
from ...storage.run_index.steps import Run, Step
from .. import editing
from ..saver import Saver
from .owed import MirrorState, owed, unannounced
from .upload import Orders, Upload, open_step, send_shards
from .uploader import RightOfWay

_log = logger(__name__)


class Mirror:
    """Uploads the first tier's steps through `saver`, the other run's. In a group, only rank 0 looks at the runs.

    Args:
        prune_first_tier: removes the steps that were spared only because they were owed.

    Attributes:
        seen: the mirror at the last look that succeeded.
        has_looked: some look has ended, with or without success.
        in_flight: the step that is being uploaded.
        own_newest: the sequence of the last step that this process has begun to save.
        damaged: the sequences of the steps that can never be uploaded.
    """

    def __init__(
        self, first_tier: Location, saver: Saver, group: Group | None, prune_first_tier: Callable[[], object]
    ) -> None:
        self.saver, self.directory = saver, saver.directory
        self._first_tier, self._group, self._prune_first_tier = RunIndex(first_tier), group, prune_first_tier
        self.seen: MirrorState | None = None
        self.has_looked = False
        self.in_flight: Step | None = None
        self.own_newest = 0
        self.damaged: set[int | None] = set()
        self.uploading, self.right_of_way = threading.Lock(), RightOfWay()
        self._looked_at = self._rollback_since = sequencing.now()
        self._last_refused: Step | None = None

    # Looking

    def owed(self, first_tier: Run) -> list[Step]:
        """The steps of that scan which the mirror lacks, going by the last look. It asks the mirror nothing."""
        return owed(first_tier, self.seen or MirrorState(self.saver.options), self._rollback_since, self.damaged)

    def look(self, thorough: bool = False) -> list[Run]:
        """Scans both tiers, and notes the mirror's state."""
        began = sequencing.now()
        try:
            mirror = self.saver.index.scan(thorough=thorough)
            first_tier = self._first_tier.scan(thorough=thorough)
            seen = MirrorState.of(mirror, self.saver.options, first_tier)
            if self.seen and self.seen.rollback != seen.rollback:
                self._rollback_since = self._looked_at
            self.seen, self._looked_at = seen, began
        finally:
            self.has_looked = True
        return [first_tier, mirror]

    def _copy_metadata(self) -> list[Run]:
        """Brings the mirror's pins and added metrics up to date. Gives the scans of both tiers."""
        first_tier, mirror = self.look()
        has_changed = editing.copy_metadata(first_tier, mirror, self.saver.index)
        return self.look() if has_changed else [first_tier, mirror]

    # Uploading

    def upload_one(self, meeting: Meeting | None, newest: int) -> bool:
        """Uploads the first step that is owed, up to the sequence `newest`; False if there is none.

        Without a `meeting`, this process sends every shard.
        """
        rank, size = (self._group.rank, self._group.size) if self._group and meeting else (0, 1)
        upload: Upload | None = None
        sequence: int | None = None

        def begin(_: object = None) -> Orders | None:
            nonlocal upload, sequence
            if (chosen := rereading(lambda: self._choose(newest))) is None:
                return None
            step, sequence = chosen
            if self.seen:  # the mirror may have this number from here on, even if no look gets to show that
                self.seen = dataclasses.replace(self.seen, sequences={step.number: 0} | self.seen.sequences)
            upload = Upload(files.enter_context(open_step(step.location, sequence)), self.saver, files)
            return upload.begin()

        def finish(shared_by_rank: list[list[int]]) -> None:
            assert upload and self.in_flight
            upload.finish(shared_by_rank)
            files.close()
            # Its pins come first, or this pruning could take a step that has been pinned meanwhile.
            rereading(self._copy_metadata)
            self.saver.announce_and_prune(self.in_flight.name, durable=True)
            _log.info("uploaded step %d to %s", self.in_flight.number, self.directory)

        with self.uploading, reporting("upload to", self.directory), contextlib.ExitStack() as files:
            try:
                if (orders := meeting.agree(None, begin) if meeting else begin()) is None:
                    return False
                shared = send_shards(
                    orders, self._first_tier.directory, self.directory, rank, size, self.right_of_way.give_way
                )
                if meeting:
                    meeting.conclude(shared, lambda hear: finish(hear()))
                else:
                    finish([shared])
            except BaseException as error:
                if upload and (meeting is None or meeting.has_heard_everyone):
                    upload.note_all_stopped()
                self._note_failure(error, sequence)
                raise
            finally:
                self.in_flight = None
        return True

    def _choose(self, newest: int) -> tuple[Step, int | None] | None:
        """The next step to upload, and its sequence. One that the mirror has refused lets the others go first.

        Steps above the sequence `newest` are left to the process that has saved them, unless that is this one.
        """
        if not self.seen and fs.is_same(self._first_tier.directory, self.directory, must_know=False):
            raise InvalidArgumentError("the mirror is the run's own directory")
        first_tier, mirror = self._copy_metadata()
        if last := unannounced(first_tier, mirror, self._rollback_since):
            self.saver.announce_and_prune(last.name, durable=True)
            self.look()
        first_tier = self._first_tier.scan()  # again, since saves may have gone on while the mirror was asked
        newest = max(newest, self.own_newest)  # it may have saved again during the look
        steps = [step for step in self.owed(first_tier) if (first_tier.known[step].sequence or 0) <= newest]
        if self.seen and self.seen.rollback:  # an upload ends it, so the first must not be a step that it rejects
            steps.reverse()
        steps.sort(key=lambda step: step == self._last_refused)
        self.in_flight = next(iter(steps), None)
        self._prune_first_tier()
        return (steps[0], first_tier.known[steps[0]].sequence) if steps else None

    def _note_failure(self, error: BaseException, sequence: int | None) -> None:
        """Puts the step in flight behind the others. If it is damaged in the first tier, it is owed no more."""
        if (step := self.in_flight) is None or isinstance(error, ConnectionError | TimeoutError):
            return
        self._last_refused = step
        with contextlib.suppress(NotFoundError):  # it has been deleted
            if isinstance(error, DataLossError | NotFoundError) and not verify(step.location):
                self.damaged.add(sequence)
