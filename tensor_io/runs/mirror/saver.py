"""Saves into the first tier as any manager does, and sees to it that the mirror gets what it is owed."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from typing import Any, SupportsIndex

from filesystems import internal as fs
from filesystems.errors import (
    CancelledError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    ResourceExhaustedError,
    UnavailableError,
)
from filesystems.internal import Location, Lock, described, logger, reporting, rereading

from ...core.notices import warn
from ...distributed.group import Group
from ...distributed.rendezvous import Meeting
from ...formats.shared.base import WritableFormat
from ...formats.shared.extras import Extras
from ...read.verifying import verify
from ...storage.run_index import latest, pointer, sequencing
from ...storage.run_index.scanning import RunIndex
from ...storage.run_index.steps import Run, Step, number_in
from ...write.options import SaveOptions, StepKeywords
from ...write.plan import Plan
from .. import editing, tiers
from ..pruning import prune
from ..retention import Options
from ..saver import Metrics, Saver, require_free
from .owed import MirrorState, beyond_upload, owed, unannounced, with_unsent_metrics
from .upload import Orders, Upload, open_step, send_shards
from .uploader import RightOfWay, Uploader

_log = logger(__name__)
MOST_OWED = 16  # steps. A save that finds so many is refused
LONGEST_OUTAGE = 3600.0  # seconds, after which each save ends in an error
_QUIET_OUTAGE = 10.0  # seconds. A shorter one is not worth a warning


class MirroringSaver(Saver):
    """Its uploads go through `mirror`, the saver of the other run. In a group, only rank 0 looks at the two runs."""

    decides_exit_status = writes_in_a_thread = True

    def __init__(
        self,
        directory: Location,
        options: Options,
        format: WritableFormat,
        group: Group | None,
        dedupe: bool,
        mirror: Saver,
    ) -> None:
        super().__init__(directory, options, format, group, dedupe)
        self.mirror = mirror
        self._uploaders_index = RunIndex(directory)
        self._started_at = self._looked_at = self._rollback_since = sequencing.now()
        self._seen: MirrorState | None = None
        self._has_looked = False  # at the mirror, with or without success
        self._damaged: set[int | None] = set()  # the sequences of steps that can never be uploaded
        self._last_refused: Step | None = None
        self._has_spared = False  # a step that retention would have pruned
        self._warned_of = 0.0  # when that outage began
        self.start_idle()
        _savers.add(self)

    def start_idle(self) -> None:
        """Makes all that belongs to one process. A forked child has no upload in flight, and owes the mirror none."""
        self.uploading, self._right_of_way = threading.Lock(), RightOfWay()
        self._uploader = Uploader(
            lambda meeting: self._upload_one(meeting, self._newest_at_edit), self.mirror.directory, self.group
        )
        self._newest_at_edit = 0  # the highest sequence at the last edit
        self._in_flight: Step | None = None
        # The number and the sequence of the step that is being saved, and of the last that was. Only rank 0 has them.
        self._placed: tuple[int, int] | None = None
        self._last_saved: tuple[int, int] | None = None
        self._may_owe = False  # it has been used since the last `wait`, so an exit must see to the mirror

    # The first tier

    def save(
        self, step: SupportsIndex, state: Any, metrics: Metrics | None, blocking: bool, save_options: StepKeywords
    ) -> None:
        """The mirror's errors come after the save, so that they never cost the first tier a step."""
        self._answer_at_exit()
        with self._right_of_way.saving():
            super().save(step, state, metrics, blocking, save_options)
        self._uploader.raise_error()
        if outage := self._uploader.outage:
            seconds = time.monotonic() - self._uploader.outage_began
            cause = f"no upload has succeeded for {seconds:.0f} s, so the newest steps are only in {self.directory}"
            if seconds > LONGEST_OUTAGE:
                raise described(UnavailableError(f"{cause}: {outage}"), "upload to", self.mirror.directory)
            if seconds > _QUIET_OUTAGE and self._warned_of != self._uploader.outage_began:
                self._warned_of = self._uploader.outage_began
                warn(f"{self.mirror.directory}: {cause}; it keeps trying: {outage}")

    def _write(self, plan: Plan, meeting: Meeting | None) -> None:
        super()._write(plan, meeting)
        self._last_saved = self._placed
        self._uploader.request()

    def place_in_run(
        self, run: Run, name: str, number: int, metrics: dict[str, float], called_at: int, options: SaveOptions
    ) -> Extras:
        """The step also comes after all of the mirror's, whose machines' clocks may have been ahead of this one's."""
        self._require_room(run, number, options.overwrite)
        seen = self._seen or MirrorState({})
        called_at = max(called_at, max(seen.sequences.values(), default=0) + 1)
        extras = super().place_in_run(run, name, number, metrics, called_at, options)
        self._placed = number, extras["run"]["sequence"]
        if seen.rollback:
            extras["run"]["after_rollback"] = seen.rollback
        return extras

    def _require_room(self, run: Run, number: int, overwrite: bool) -> None:
        """Refuses a step that the mirror would, or one too many. Only where it may refuse does it ask the mirror."""
        seen = self._seen
        may_exist = seen is None or number in seen.sequences
        if (may_exist and not overwrite) or (seen and number in seen.pinned):
            require_free(self._look(self.index)[1], number, overwrite)
        if len(self._owed(run)) >= MOST_OWED and not self._seen:
            with contextlib.suppress(ConnectionError, TimeoutError):
                self._look(self.index)
        if (count := len(self._owed(run))) >= MOST_OWED:
            cause = f"the mirror {self.mirror.directory} is {count} steps behind, all of which it is to keep"
            raise ResourceExhaustedError(f"{cause}: call wait() to let it catch up, or have it keep fewer")

    def _owed(self, run: Run) -> list[Step]:
        return owed(run, self._seen or MirrorState(self.mirror.options), self._rollback_since, self._damaged)

    def _expired(self, run: Run, just_saved: str) -> list[Step]:
        """Spares what is owed. Until the mirror's retention is known, any of the last steps may be."""
        expired = super()._expired(run, just_saved)
        is_retention_known = self._seen or (self._has_looked and self.mirror.options)
        spared = {*self._owed(run), self._in_flight, *([] if is_retention_known else run.steps[-MOST_OWED:])}
        spared.update(with_unsent_metrics(run, self._seen) if self._seen else ())
        self._has_spared = not spared.isdisjoint(expired)
        return [step for step in expired if step not in spared]

    def _prune_spared(self) -> None:
        def work(run: Run, lock: Lock) -> None:
            if run.named in run.names and not latest.is_edited(run) and (expired := self._expired(run, run.named)):
                prune(run, lock, expired, True, after=lambda: pointer.forget(run, lock, expired))

        if self._has_spared:
            pointer.with_lock(self._uploaders_index, work)

    # The mirror

    def _answer_at_exit(self) -> None:
        self._may_owe = True
        fs.settle_at_exit(self)

    def scan_tiers(self, thorough: bool = False) -> list[Run]:
        runs = self._look(self.index, thorough)
        if self._owed(runs[0]):  # as after a kill
            self._answer_at_exit()
        return runs

    def tier_with(self, number: SupportsIndex) -> RunIndex:
        """A step that this process has saved is the last of its number, so an outage does not keep it from a pin."""
        run = self.index.scan()
        own = run.details([step for step in run.steps if step.number == number]).values()
        if any((details.sequence or 0) >= self._started_at for details in own):
            return self.index
        last = rereading(lambda: tiers.find_in(self._look(self.index), number)[-1])
        return self.mirror.index if last.tier else self.index

    def _look(self, index: RunIndex, thorough: bool = False) -> list[Run]:
        """Scans both tiers, and notes the mirror's state."""
        began = sequencing.now()
        try:
            mirror = self.mirror.index.scan(thorough=thorough)
            first_tier = index.scan(thorough=thorough)
            seen = MirrorState.of(mirror, self.mirror.options, first_tier)
            if self._seen and self._seen.rollback != seen.rollback:
                self._rollback_since = self._looked_at
            self._seen, self._looked_at = seen, began
        finally:
            self._has_looked = True
        return [first_tier, mirror]

    def _copy_notes(self) -> list[Run]:
        """Brings the mirror's pins and added metrics up to date. Gives the scans of both tiers."""
        first_tier, mirror = self._look(self._uploaders_index)
        has_changed = editing.copy_notes(first_tier, mirror, self.mirror.index)
        return self._look(self._uploaders_index) if has_changed else [first_tier, mirror]

    def _choose(self, newest: int) -> tuple[Step, int | None] | None:
        """The next step to upload, and its sequence. One that the mirror has refused lets the others go first.

        Steps above the sequence `newest` are left to the process that has saved them, unless that is this one.
        """
        if not self._seen and fs.is_same(self.directory, self.mirror.directory, must_know=False):
            raise InvalidArgumentError("the mirror is the run's own directory")
        first_tier, mirror = self._copy_notes()
        if last := unannounced(first_tier, mirror, self._rollback_since):
            self.mirror.announce_and_prune(last.name, durable=True)
            self._look(self._uploaders_index)
        first_tier = self._uploaders_index.scan()  # again, since saves may have gone on while the mirror was asked
        newest = max(newest, self._placed[1] if self._placed else 0)  # it may have saved again during the look
        steps = [step for step in self._owed(first_tier) if (first_tier.known[step].sequence or 0) <= newest]
        if self._seen and self._seen.rollback:  # an upload ends it, so the first must not be a step that it rejects
            steps.reverse()
        steps.sort(key=lambda step: step == self._last_refused)
        self._in_flight = next(iter(steps), None)
        self._prune_spared()
        return (steps[0], first_tier.known[steps[0]].sequence) if steps else None

    def _upload_one(self, meeting: Meeting | None, newest: int) -> bool:
        """Uploads the first step that is owed, up to the sequence `newest`; False if there is none.

        Without a `meeting`, this process sends every shard.
        """
        rank, size = (self.group.rank, self.group.size) if self.group and meeting else (0, 1)
        upload: Upload | None = None
        sequence: int | None = None

        def begin(_: object = None) -> Orders | None:
            nonlocal upload, sequence
            if (chosen := rereading(lambda: self._choose(newest))) is None:
                return None
            step, sequence = chosen
            upload = Upload(files.enter_context(open_step(step.location, sequence)), self.mirror, files)
            return upload.begin()

        def finish(shared_by_rank: list[list[int]]) -> None:
            assert upload and self._in_flight
            upload.finish(shared_by_rank)
            files.close()
            # Its pins come first, or this pruning could take a step that has been pinned meanwhile.
            rereading(self._copy_notes)
            self.mirror.announce_and_prune(self._in_flight.name, durable=True)
            _log.info("uploaded step %d to %s", self._in_flight.number, self.mirror.directory)

        with self.uploading, reporting("upload to", self.mirror.directory), contextlib.ExitStack() as files:
            try:
                if (orders := meeting.agree(None, begin) if meeting else begin()) is None:
                    return False
                shared = send_shards(
                    orders, self.directory, self.mirror.directory, rank, size, self._right_of_way.give_way
                )
                meeting.conclude(shared, lambda hear: finish(hear())) if meeting else finish([shared])
            except BaseException as error:
                if upload and (meeting is None or meeting.has_heard_everyone):
                    upload.note_all_stopped()
                self._note_failure(error, sequence)
                raise
            finally:
                self._in_flight = None
        return True

    def _note_failure(self, error: BaseException, sequence: int | None) -> None:
        """A step that is damaged in the first tier is not owed any more. The one before it then is."""
        if (step := self._in_flight) is None or isinstance(error, ConnectionError | TimeoutError):
            return
        self._last_refused = step
        with contextlib.suppress(NotFoundError):  # it has been deleted
            if isinstance(error, DataLossError | NotFoundError) and not verify(step.location):
                self._damaged.add(sequence)

    def note_edit(self, deleted: int | None = None) -> None:
        """A group's threads work only together, so there the mirror learns of it at the next save or `wait`."""
        self._answer_at_exit()
        if self._last_saved and self._last_saved[0] == deleted:
            self._last_saved = None
        if self.group is None:
            self._newest_at_edit = _newest_sequence(self.index.scan())
            self._uploader.request()

    def wait_for_mirror(self) -> None:
        """Returns once nothing is owed. What no save has requested, rank 0 uploads alone, in this thread."""
        self._may_owe = False
        try:
            try:
                self._uploader.wait()
            except CancelledError:  # another rank has given up on an outage, which may be over
                if not self._is_leader:
                    raise
            self._catch_up()
        except DataLossError:
            with contextlib.suppress(OpError):
                self._catch_up()  # with the step before the damaged one
            raise

    @property
    def _is_leader(self) -> bool:
        return not (self.group and self.group.rank)

    def _catch_up(self) -> None:
        """Uploads what is owed now. Steps that another process saves meanwhile are left to that one."""
        if not self._is_leader or not ((run := self.index.scan()).steps or self._last_saved):
            return
        newest = _newest_sequence(run)
        while rereading(lambda: self._upload_one(None, newest)):
            pass
        self._uploader.outage = None
        self._require_last_saved()
        rereading(self._require_none_beyond_upload)

    def _require_none_beyond_upload(self) -> None:
        run = self.index.scan()
        if not (steps := beyond_upload(run, self._seen or MirrorState({}))):
            return
        step = steps[-1]
        cause = f"{step.name} was not saved into the run by a manager, and so is not uploaded"
        if step == latest.up_to_chosen(run)[-1]:
            way_on = f"copy it with tensor_io.copy({str(step.location)!r}, {f'{self.mirror.directory}/'!r})"
        else:  # in the mirror, a copy could pass for the latest step
            way_on = "keep a copy of it outside the run, and unpin it"
        raise described(FailedPreconditionError(f"{cause}: {way_on}"), "upload to", self.mirror.directory)

    def _require_last_saved(self) -> None:
        """Gives DATA_LOSS, once, if the last step was lost here before its upload. A deleted one is named no more."""
        last_saved, self._last_saved = self._last_saved, None
        if last_saved is None or self._seen is None or self._seen.rollback:
            return
        (number, sequence), run = last_saved, self.index.scan()
        has_arrived = sequence <= max(self._seen.sequences.values(), default=0)
        is_latest = run.named is None or number_in(run.named) == number
        if is_latest and not has_arrived and sequence not in self._damaged:
            cause = f"step {number} was damaged or lost in {self.directory} before it could be uploaded"
            raise described(DataLossError(cause), "upload to", self.mirror.directory)

    def close(self) -> None:
        self._uploader.stop()
        super().close()

    def settle(self, last_round: bool) -> None:
        """At exit, it does as `close`."""
        if self.job:
            self.job.settle(last_round)
        try:
            if self._may_owe:
                self.wait_for_mirror()
        finally:
            self._uploader.stop()


def _newest_sequence(run: Run) -> int:
    return max((details.sequence or 0 for details in run.recent.values()), default=0)


def _start_all_idle() -> None:
    for saver in list(_savers):
        saver.start_idle()


_savers: weakref.WeakSet[MirroringSaver] = weakref.WeakSet()
fs.after_fork(_start_all_idle)
