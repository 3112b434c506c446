"""Saves into the first tier as any manager does, and sees to it that the mirror gets what it is owed."""

from __future__ import annotations

import contextlib
import time
import weakref
from typing import Any, SupportsIndex

from filesystems import internal as fs
from filesystems.errors import (
    CancelledError,
    DataLossError,
    FailedPreconditionError,
    OpError,
    ResourceExhaustedError,
    UnavailableError,
)
from filesystems.internal import Location, Lock, described, rereading

from ...core.notices import warn
from ...distributed.group import Group
from ...distributed.rendezvous import Meeting
from ...formats.shared.base import WritableFormat
from ...formats.shared.extras import Extras
from ...storage.run_index import latest, pointer, sequencing
from ...storage.run_index.scanning import RunIndex
from ...storage.run_index.steps import Run, Step, number_in
from ...write.options import SaveOptions, StepKeywords
from ...write.plan import Plan
from .. import tiers
from ..pruning import prune
from ..retention import Options
from ..saver import Metrics, Saver, require_free
from .owed import MirrorState, beyond_upload, with_unsent_metrics
from .tier import Mirror
from .uploader import Uploader, is_passing

MOST_OWED = 16  # steps. A save that finds so many is refused
LONGEST_OUTAGE = 3600.0  # seconds, after which each save ends in an error
_QUIET_OUTAGE = 10.0  # seconds. A shorter one is not worth a warning


class MirroringSaver(Saver):
    """A saver that has each step uploaded, and prunes none that is owed. `mirror` is the saver of the other run."""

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
        self._mirrors_saver = mirror
        self._started_at = sequencing.now()
        self._uploaders_index = RunIndex(directory)
        self._has_spared = False  # a step that retention would have pruned
        self._warned_of = 0.0  # when that outage began
        self.start_idle()
        _savers.add(self)

    def start_idle(self) -> None:
        """Makes all that belongs to one process. A forked child has no upload in flight, and owes the mirror none."""
        self._mirror = Mirror(self.directory, self._mirrors_saver, self.group, self._prune_spared)
        self.uploading = self._mirror.uploading
        self._uploader = Uploader(
            lambda meeting: self._mirror.upload_one(meeting, self._newest_at_edit), self._mirror.directory, self.group
        )
        self._newest_at_edit = 0  # the highest sequence at the last edit
        # The number and the sequence of the step that is being saved, and of the last that was. Only rank 0 has them.
        self._placed: tuple[int, int] | None = None
        self._last_saved: tuple[int, int] | None = None
        self._may_owe = False  # it has been used since the last `wait`, so an exit must see to the mirror

    # The first tier

    def save(
        self, step: SupportsIndex, state: Any, metrics: Metrics | None, blocking: bool, save_options: StepKeywords
    ) -> None:
        """Saves into the first tier. The mirror's errors come afterwards, so that they never cost that a step."""
        self._answer_at_exit()
        with self._mirror.right_of_way.saving():
            super().save(step, state, metrics, blocking, save_options)
        self._uploader.raise_error()
        if outage := self._uploader.outage:
            seconds = time.monotonic() - self._uploader.outage_began
            cause = f"no upload has succeeded for {seconds:.0f} s, so the newest steps are only in {self.directory}"
            if seconds > LONGEST_OUTAGE:
                raise described(UnavailableError(f"{cause}: {outage}"), "upload to", self._mirror.directory)
            if seconds > _QUIET_OUTAGE and self._warned_of != self._uploader.outage_began:
                self._warned_of = self._uploader.outage_began
                warn(f"{self._mirror.directory}: {cause}; it keeps trying: {outage}")

    def _write(self, plan: Plan, meeting: Meeting | None) -> None:
        super()._write(plan, meeting)
        self._last_saved = self._placed
        self._answer_at_exit()  # again, since another thread may have waited, or ended, during this save
        self._uploader.request()
        _kept_for_exit.discard(self)

    def place_in_run(
        self, run: Run, name: str, number: int, metrics: dict[str, float], called_at: int, options: SaveOptions
    ) -> Extras:
        """Places the step after all of the mirror's too, whose machines' clocks may have been ahead of this one's."""
        self._require_room(run, number, options.overwrite)
        seen = self._mirror.seen or MirrorState({})
        called_at = max(called_at, seen.newest_sequence + 1)
        extras = super().place_in_run(run, name, number, metrics, called_at, options)
        self._mirror.own_newest = extras["run"]["sequence"]
        self._placed = number, self._mirror.own_newest
        if seen.rollback:
            extras["run"]["after_rollback"] = seen.rollback
        return extras

    def _require_room(self, run: Run, number: int, overwrite: bool) -> None:
        """Refuses a step that the mirror would, or one too many. Only where it may refuse does it ask the mirror."""
        seen = self._mirror.seen
        may_exist = seen is None or number in seen.sequences
        if (may_exist and not overwrite) or (seen and number in seen.pinned):
            require_free(self._mirror.look()[1], number, overwrite)
        if not self._mirror.seen and len(self._mirror.owed(run)) >= MOST_OWED:
            with contextlib.suppress(ConnectionError, TimeoutError):
                self._mirror.look()
        if (count := len(self._mirror.owed(run))) >= MOST_OWED:
            cause = f"the mirror {self._mirror.directory} is {count} steps behind, all of which it is to keep"
            raise ResourceExhaustedError(f"{cause}: call wait() to let it catch up, or have it keep fewer")

    def _expired(self, run: Run, just_saved: str) -> list[Step]:
        """Spares what is owed. Until the mirror's retention is known, any of the last steps may be."""
        expired = super()._expired(run, just_saved)
        is_retention_known = self._mirror.seen or (self._mirror.has_looked and self._mirror.saver.options)
        spared = {
            *self._mirror.owed(run),
            self._mirror.in_flight,
            *([] if is_retention_known else run.steps[-MOST_OWED:]),
        }
        spared.update(with_unsent_metrics(run, self._mirror.seen) if self._mirror.seen else ())
        self._has_spared = not spared.isdisjoint(expired)
        return [step for step in expired if step not in spared]

    def _prune_spared(self) -> None:
        def work(run: Run, lock: Lock) -> None:
            if run.named in run.names and not latest.is_edited(run) and (expired := self._expired(run, run.named)):
                prune(run, lock, expired, True, first=lambda: pointer.forget(run, lock, expired))

        if self._has_spared:
            pointer.with_lock(self._uploaders_index, work)

    # Asking, editing and waiting

    def _answer_at_exit(self, *, even_if_dropped: bool = False) -> None:
        """Has an exit see to the mirror. As a rule it is the uploader's thread that keeps this saver alive."""
        self._may_owe = True
        fs.settle_at_exit(self)
        if even_if_dropped:
            _kept_for_exit.add(self)

    def scan_tiers(self, thorough: bool = False) -> list[Run]:
        runs = self._mirror.look(thorough)
        if self._mirror.owed(runs[0]):  # as after a kill
            self._answer_at_exit(even_if_dropped=True)
        return runs

    def tier_with(self, number: SupportsIndex) -> RunIndex:
        """Finds the tier with the step's last commit. For a step that this process has saved, it needs no mirror."""
        run = self.index.scan()
        own = run.details([step for step in run.steps if step.number == number]).values()
        if any((details.sequence or 0) >= self._started_at for details in own):
            return self.index
        last = rereading(lambda: tiers.find_in(self._mirror.look(), number)[-1])
        return self._mirror.saver.index if last.tier else self.index

    def note_edit(self, deleted: int | None = None) -> None:
        """Has the edit sent on. A group's threads work only together, so there it waits for a save or a `wait`."""
        self._answer_at_exit()
        if self._last_saved and self._last_saved[0] == deleted:
            self._last_saved = None
        if self.group is None:
            self._newest_at_edit = self.index.scan().newest_sequence
            self._uploader.request()

    def wait_for_mirror(self) -> None:
        """Returns once nothing is owed. What no save has requested, rank 0 uploads alone, in this thread."""
        may_have_owed = self._may_owe
        self._forget_at_exit()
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
        except BaseException as error:
            # After an outage, or whatever a signal's handler has raised, an exit has another try.
            if may_have_owed and (is_passing(error) or not isinstance(error, OpError)):
                self._answer_at_exit(even_if_dropped=True)
            raise

    @property
    def _is_leader(self) -> bool:
        return not (self.group and self.group.rank)

    def _catch_up(self) -> None:
        """Uploads what is owed now. Steps that another process saves meanwhile are left to that one."""
        if not self._is_leader or not ((run := self.index.scan()).steps or self._last_saved):
            return
        while rereading(lambda: self._mirror.upload_one(None, run.newest_sequence)):
            pass
        self._uploader.outage = None
        self._require_last_saved()
        rereading(self._require_none_beyond_upload)

    def _require_none_beyond_upload(self) -> None:
        run = self.index.scan()
        if not (steps := beyond_upload(run, self._mirror.seen or MirrorState({}))):
            return
        step = steps[-1]
        cause = f"{step.name} was not saved into the run by a manager, and so is not uploaded"
        if step == latest.up_to_chosen(run)[-1]:
            advice = f"copy it with tensor_io.copy({str(step.location)!r}, {f'{self._mirror.directory}/'!r})"
        else:  # in the mirror, a copy could pass for the latest step
            advice = "keep a copy of it outside the run, and unpin it"
        raise described(FailedPreconditionError(f"{cause}: {advice}"), "upload to", self._mirror.directory)

    def _require_last_saved(self) -> None:
        """Gives DATA_LOSS, once, if the last step was lost here before its upload. A deleted one is named no more."""
        last_saved, self._last_saved = self._last_saved, None
        if last_saved is None or self._mirror.seen is None or self._mirror.seen.rollback:
            return
        (number, sequence), run = last_saved, self.index.scan()
        has_arrived = sequence <= self._mirror.seen.newest_sequence
        is_latest = run.named is None or number_in(run.named) == number
        if is_latest and not has_arrived and sequence not in self._mirror.damaged:
            cause = f"step {number} was damaged or lost in {self.directory} before it could be uploaded"
            raise described(DataLossError(cause), "upload to", self._mirror.directory)

    def give_up(self) -> None:
        self._forget_at_exit()

    def _forget_at_exit(self) -> None:
        self._may_owe = False
        _kept_for_exit.discard(self)

    def close(self) -> None:
        self._uploader.stop()
        super().close()

    def settle(self, last_round: bool) -> None:
        """At exit, it does as `close`."""
        try:
            if self.job:
                self.job.settle(last_round)
        finally:  # the steps before a failed save are still owed
            self._wait_at_exit()

    def _wait_at_exit(self) -> None:
        try:
            if self._may_owe:
                self.wait_for_mirror()
        except BaseException:
            self.give_up()  # or each later round of the exit would try again
            raise
        finally:
            self._uploader.stop()


def _start_all_idle() -> None:
    _kept_for_exit.clear()
    for saver in list(_savers):
        saver.start_idle()


_kept_for_exit: set[MirroringSaver] = set()
_savers: weakref.WeakSet[MirroringSaver] = weakref.WeakSet()
fs.after_fork(_start_all_idle)
