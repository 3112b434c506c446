"""Implements `Publisher`, which saves each version of a model as a whole checkpoint or as a patch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, SupportsIndex

import numpy as np

from filesystems import internal as fs
from filesystems.errors import AbortedError, FailedPreconditionError, InvalidArgumentError
from filesystems.internal import (
    Closing,
    Location,
    Meter,
    PathArg,
    described,
    locate_expanded,
    reporting,
    require_meant,
    rereading,
)

from ... import formats
from ...core.tensors import Tensor
from ...distributed.group import Group, GroupArg, as_group
from ...distributed.rendezvous import Meeting
from ...formats.bundle import BundleFormat
from ...formats.bundle.index import PATCH_KEY
from ...formats.bundle.patch import Link
from ...formats.shared.base import Create, Entry
from ...formats.shared.extras import Extras
from ...storage.run_index.steps import Run, Step
from ...write import saving
from ...write.options import Files, SaveOptions
from ...write.plan import Plan
from ..retention import Retention, lacks_its_chain
from ..saver import Saver
from .last_weights import LastWeights, PieceKey


class Publisher(Closing):
    """Publishes a model's weights for `Follower`s: a whole checkpoint now and then, and exact patches in between.

    It keeps one copy of the last weights in host memory, until `close`. Creating one touches nothing.

    Args:
        url: a directory of its own. One that holds other checkpoints is refused.
        full_every: so many versions share one whole checkpoint. The first after a start or a failure is whole too.
        keep: that many of the last versions stay, with all that they need. By default `full_every`, and at least 2.
        group: as for `save`. All its members make the same calls, and each patches its own slices.
    """

    def __init__(self, url: PathArg, *, full_every: int = 20, keep: int | None = None, group: GroupArg = None) -> None:
        directory = locate_expanded(url).absolute()
        with reporting("publish to", directory):
            require_meant(url)
            for name, value in (("full_every", full_every), ("keep", 1 if keep is None else keep)):
                if not isinstance(value, int) or value < 1:
                    raise InvalidArgumentError(f"{name} must be an integer of at least 1, not {value!r}")
        self._saver = _PatchSaver(directory, as_group(group), full_every, keep or max(full_every, 2))

    def publish(
        self, step: SupportsIndex, state: Any, *, metadata: Mapping[Any, Any] | None = None, files: Files = None
    ) -> None:
        """Makes `state` the newest version. It returns once it has compared the state with the last, and copied it.

        It first waits for the version before, and raises that one's error. `metadata` and `files` are as for `save`.
        """
        self._saver.save(step, state, None, False, {"metadata": metadata, "files": files})

    @property
    def is_busy(self) -> bool:
        """Whether a version is on its way, for which the next `publish` would wait."""
        return self._saver.is_busy

    def wait(self) -> None:
        """Waits until the last version is committed, and raises its error."""
        self._saver.wait()

    def close(self) -> None:
        """Waits as `wait` does, and frees the copy. It can still be used, and then begins with a whole checkpoint."""
        try:
            self.wait()
        finally:
            self._saver.close()

    def __repr__(self) -> str:
        return f"Publisher({str(self._saver.directory)!r})"


class _PatchFormat(BundleFormat):
    """Writes a piece's difference, where it has one, in place of its values."""

    def __init__(self, differences: Mapping[PieceKey, bytes]) -> None:
        self._differences = differences

    def write_file(self, create: Create, tensors: Sequence[Tensor], extras: Extras, meter: Meter) -> list[Entry]:
        def as_stored(tensor: Tensor) -> Tensor:
            data = self._differences.get((tensor.name, tensor.cut))
            return tensor if data is None else tensor._replace(nbytes=len(data), data=np.frombuffer(data, np.uint8))

        return super().write_file(create, list(map(as_stored, tensors)), extras, meter)


class _PatchSaver(Saver):
    """Saves with `dedupe`, for the digests that it stores, and for tied weights. No shard is shared."""

    prunes_patches = True

    def __init__(self, directory: Location, group: Group | None, full_every: int, keep: int) -> None:
        super().__init__(directory, {}, formats.DEFAULT, group, dedupe=True)
        self._full_every, self._retention = full_every, Retention(max_to_keep=keep)
        self._weights = LastWeights()
        self._chain: list[Link] = []  # the version that `_weights` holds, after those that it needs; empty if none
        self._ties: Mapping[str, str] = {}  # of that version
        self._shards: dict[str, set[str]] = {}  # of those versions, as listed after their commits
        self._sequence = 0  # of the version that is being committed. Only the process that commits learns it

    def _detached(self, plan: Plan, meeting: Meeting | None) -> Callable[[], None]:
        chain, self._chain = self._chain, []  # until this one is committed, the copy is no version's
        # A tied name is stored as its first name's difference, which is right only if they were tied before too.
        old_ties, self._ties = self._ties, plan.extras.get("ties") or plan.notes.ties
        is_in_chain = plan.location.name in dict(chain)  # it would replace a version that it needs
        may_patch = 0 < len(chain) < self._full_every and self._ties == old_ties and not is_in_chain
        chain = chain if may_patch else []
        has_chain = self._check_meanwhile(chain)
        plan.tensors, differences = self._weights.update(plan.tensors, compares=may_patch)
        return functools.partial(self._publish, plan, meeting, chain, has_chain, differences)

    def _check_meanwhile(self, chain: list[Link]) -> Callable[[], bool]:
        """Begins to ask whether the store still has these versions, which takes less time than comparing weights."""
        if not chain or (self.group and self.group.rank):
            return lambda: False
        fs.connect(self.directory)
        with contextlib.suppress(RuntimeError):  # no new threads at exit
            thread = ThreadPoolExecutor(1, "tensorenv-worker")
            answer = thread.submit(rereading, lambda: self._has_all(chain))
            thread.shutdown(wait=False)
            return answer.result
        return lambda: rereading(lambda: self._has_all(chain))

    def _publish(
        self,
        plan: Plan,
        meeting: Meeting | None,
        chain: list[Link],
        has_chain: Callable[[], bool],
        differences: dict[PieceKey, bytes],
    ) -> None:
        """Writes a version: as a patch if all ranks compared with the same one, and the store has all it needs."""

        def can_patch(names_by_rank: list[list[str]]) -> bool:
            return has_chain() and all(names == names_by_rank[0] for names in names_by_rank)

        names = [link.name for link in chain]
        with saving.telling(meeting):
            is_patch = meeting.agree(names, can_patch) if meeting else can_patch([names])
        if is_patch:
            plan.format, plan.extras[PATCH_KEY] = _PatchFormat(differences), chain
        self._write(plan, meeting)
        self._chain = [*(chain if is_patch else []), Link(plan.location.name, self._sequence)]

    def _has_all(self, chain: list[Link]) -> bool:
        """Whether the store still has these very versions, with the shards that they were committed with."""
        run = self.index.scan()
        present = {Link(step.name, details.sequence or 0) for step, details in run.details(run.steps).items()}
        files = set(run.listing.files)
        shards = (shard for name, _ in chain for shard in self._shards.get(name, ()))
        return all(link in present for link in chain) and all(shard in files for shard in shards)

    def step_to_share(self) -> None:
        return None

    def place_in_run(
        self, run: Run, name: str, number: int, metrics: dict[str, float], called_at: int, options: SaveOptions
    ) -> Extras:
        for step, details in run.details(run.steps).items():
            if not (details.is_published or details.damage):
                cause = f"it holds {step.name}, which no Publisher has made, and which publishing could replace"
                raise FailedPreconditionError(f"{cause}: give the publisher a directory of its own")
        extras = super().place_in_run(run, name, number, metrics, called_at, options)
        extras["run"]["published"] = True
        self._sequence = extras["run"]["sequence"]
        return extras

    def announce_and_prune(self, name: str, durable: bool) -> None:
        self._is_orphaned = False
        super().announce_and_prune(name, durable)
        if self._is_orphaned:
            cause = "another publisher has pruned the versions that this patch needs, so it was taken back"
            raise described(AbortedError(cause), "publish to", self.directory)

    def _expired(self, run: Run, just_saved: str) -> list[Step]:
        """The versions to prune, or only the new patch if it has lost its chain. Under the run's lock, that is sure."""
        own = [step for step in run.steps if step.name == just_saved]
        self._shards = {name: shards for name, shards in self._shards.items() if name in run.candidates}
        self._shards[just_saved] = {file for file in run.listing.files if self.format.whole_of(file) == just_saved}
        self._is_orphaned = any(lacks_its_chain(run, step) for step in own)
        return own if self._is_orphaned else self._retention.expired(run, just_saved)

    def close(self) -> None:
        self._chain = []
        self._weights.free()
