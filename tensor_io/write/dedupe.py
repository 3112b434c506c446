"""Implements `dedupe=True`: a step shares those shards of the step before in which nothing has changed.

That earlier step is the *base*. Each step stores its tensors' digests, which tell the next one what is unchanged.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from filesystems import internal as fs
from filesystems.errors import AbortedError, DataLossError, InvalidArgumentError, ReplacedError
from filesystems.internal import FileStat, Location, as_bytes, logger, parallel

from ..core.dtypes import Array
from ..core.notices import warn
from ..core.tensors import S, Sized, Tensor, are_worth_threads, chunks, memory_threads, split_into_shards
from ..formats.shared.digests import OF_TENSORS, new_hash, of_values, stored_in
from ..formats.shared.reader import Reader
from ..read import streaming
from ..storage import records
from ..storage.commit import Commit
from .plan import Plan, ShardPlan, write_alone

_log = logger(__name__)
_SMALL_TENSOR = 4096  # such as a count or a rate, which may change only now and then
_MINOR_SHARE = 20  # the smaller tensors that make up this share, such as adapters, are the likeliest to thaw
_FROZEN_SHARDS = 8  # so that one tensor which thaws takes only its own shard along
_SMALLEST_FROZEN_SHARD = 16 << 20
_MOST_REUSED = 256  # a smaller share of the whole is written again, and so merges with others
_TRIES = 2  # saves in which a store shares nothing, before they stop asking


def digest_of(tensor: Tensor) -> str:
    """Hashes a tensor's type, shape and values."""
    if tensor.dtype.is_raw:
        return of_values(tensor.dtype, tensor.shape, chunks(tensor))
    strings = (item for chunk in chunks(tensor) for item in chunk.ravel().tolist())
    return of_values(
        tensor.dtype, tensor.shape, (np.frombuffer(b"%d:%b" % (len(each), each), np.uint8) for each in strings)
    )


def digests_of(tensors: Sequence[Tensor]) -> list[str | None]:
    """Hashes each tensor that is stored as raw bytes, and gives None for any other.

    It uses threads only if all are arrays already, since only the caller's thread may fetch from a device.
    """
    are_large = are_worth_threads([each.nbytes for each in tensors])
    threads = memory_threads() if are_large and not any(callable(each.data) for each in tensors) else 1
    return parallel.mapped(lambda each: digest_of(each) if each.dtype.is_raw else None, tensors, threads)


def held_to(digest: str, tensor: Tensor) -> Tensor:
    """The same tensor, whose writing gives ABORTED unless its bytes have this digest.

    A step that stored other bytes under it would hand them on to every later step in which the tensor has it.
    """

    def checked_chunks() -> Iterator[Array]:
        found = new_hash(tensor.dtype, tensor.shape)
        for chunk in chunks(tensor):
            copy = chunk.copy()  # which nothing can change between the hash and the write
            found.update(as_bytes(copy))
            yield copy
        if found.hexdigest() != digest:
            cause = f"tensor {tensor.name!r} changed while it was being saved"
            raise AbortedError(f"{cause}: save between updates, or with blocking=False, which copies the state first")

    return tensor._replace(data=checked_chunks)


def _least_major_size(tensors: Sequence[Sized], total: int) -> float:
    """The size from which a tensor is no longer among the smallest, which make up a minor share of `total`."""
    sizes = sorted(tensor.nbytes for tensor in tensors)
    major = (size for size, sum in zip(sizes, itertools.accumulate(sizes), strict=True) if sum * _MINOR_SHARE > total)
    return max(next(major, math.inf), _SMALL_TENSOR)


def lay_out(
    tensors: Sequence[S],
    unchanged: set[str],
    old_shards: Sequence[Sequence[str]],
    limit: int | None,
    is_sound: Callable[[int, list[S]], bool] = lambda number, tensors: True,
) -> tuple[dict[int, list[S]], list[Sequence[S]]]:
    """Puts tensors into shards. Gives the old shards that serve again, by their numbers, and the new ones.

    In new shards, what has not changed lies apart from what has, so that the next step can share it.
    """
    left = {tensor.name: tensor for tensor in tensors}
    total = sum(tensor.nbytes for tensor in tensors)
    kept = {}
    for number, names in enumerate(old_shards):
        is_reusable = all(name in unchanged and name in left for name in names)
        if names and is_reusable:
            held = [left[name] for name in names]
            size = sum(tensor.nbytes for tensor in held)
            fits = limit is None or size <= limit or len(names) == 1
            is_worth_sharing = size * _MOST_REUSED >= total
            if fits and is_worth_sharing and is_sound(number, held):
                kept[number] = [left.pop(name) for name in names]
    frozen = [tensor for tensor in left.values() if tensor.name in unchanged]
    major_from = _least_major_size(frozen, total)
    frozen_limit = min(limit or total, max(total // _FROZEN_SHARDS, _SMALLEST_FROZEN_SHARD))
    new = []
    for least, above in ((major_from, math.inf), (_SMALL_TENSOR, major_from), (0, _SMALL_TENSOR)):
        new += split_into_shards([tensor for tensor in frozen if least <= tensor.nbytes < above], frozen_limit)
    new += split_into_shards([tensor for tensor in left.values() if tensor.name not in unchanged], limit)
    return kept, [shard for shard in new if shard]


def suppressing_a_bad_base() -> contextlib.suppress:
    """Suppresses the errors of a base that cannot be read, which just has nothing to share."""
    return contextlib.suppress(DataLossError, InvalidArgumentError, FileNotFoundError, AbortedError)


def open_base(base: Location | None, opened: contextlib.ExitStack) -> Reader | None:
    """Opens the base until `opened` closes. None if there is none."""
    reader = records.open_named(base, native_only=True) if base else None
    return opened.enter_context(reader) if reader else None


def shards_to_share(base: Reader, plan: Plan) -> list[tuple[list[str], Any]]:
    """The shards that a base with digests can offer this save, as `Reader.shards_as_written` gives them.

    There are none if it has another format, or was less durable: a link does not sync what was left unsynced.
    """
    is_durable_enough = base.extras["digests"].get("durable") or not plan.options.durable
    return base.shards_as_written() if base.format == plan.format.name and is_durable_enough else []


class Reuse:
    """What one manager remembers between its saves: which shards are sound, and whether the store can share any."""

    def __init__(self) -> None:
        self._sound: dict[str, FileStat] = {}  # the last step's shards, on a remote store, as we left them
        self._refusals = 0

    @property
    def is_worth_trying(self) -> bool:
        return self._refusals < _TRIES

    def doubt(self) -> None:
        """Forgets which shards are sound, so that each is read again before it is shared."""
        self._sound = {}

    def sound_version(self, shard: str) -> FileStat | None:
        """The version in which a shard of the last step need not be read again."""
        return self._sound.get(shard)

    def note_sharing(self, has_worked: bool) -> None:
        """Counts the saves in a row in which the store could neither link nor copy."""
        self._refusals = 0 if has_worked else self._refusals + 1

    def note_saved(self, plan: Plan, files: list[Location]) -> None:
        """Remembers the versions of a new step's remote files, and warns once if the store cannot share."""
        if self._refusals == _TRIES:
            self._refusals += 1  # so that it is said once
            warn(f"{plan.run}: this store can neither link nor copy a file, so dedupe only stores tied weights once")
        self._sound = {}
        with contextlib.suppress(OSError):  # the step is saved
            if files[0].is_remote:
                stats = fs.list_if_present(files[0].parent, files[-1].name.partition(".")[0]).stats or {}
                self._sound = {file.name: stats[file.name] for file in files if file.name in stats}

    def write(self, plan: Plan, base: Location | None) -> None:
        """Saves a step from one process, and shares the unchanged shards of `base`."""
        if not plan.format.record_suffix:
            write_alone(plan)
            return
        digests = {
            each.name: digest for each, digest in zip(plan.tensors, digests_of(plan.tensors), strict=True) if digest
        }
        plan.tensors = [held_to(digests[each.name], each) if each.name in digests else each for each in plan.tensors]
        plan.extras["digests"] = {OF_TENSORS: digests, "durable": plan.options.durable}
        all_new = (
            list(map(ShardPlan, split_into_shards(plan.tensors, plan.options.shard_bytes))) if plan.tensors else []
        )
        with contextlib.ExitStack() as opened:
            shards = None
            with suppressing_a_bad_base():
                if self.is_worth_trying and (reader := open_base(base, opened)):
                    shards = self._layout(plan, reader, digests)
            try:
                files = write_alone(plan, shards or all_new)
            except ReplacedError:
                files = write_alone(plan, all_new)
        self.note_saved(plan, files)

    def _layout(self, plan: Plan, base: Reader, digests: dict[str, str]) -> list[ShardPlan]:
        if not (old := stored_in(base, OF_TENSORS)):
            return []
        unchanged = {name for name, digest in digests.items() if old.get(name) == digest}
        old_shards = shards_to_share(base, plan)
        is_sound = functools.partial(self._is_sound, base, digests)
        kept, new = lay_out(
            plan.tensors, unchanged, [names for names, _ in old_shards], plan.options.shard_bytes, is_sound
        )
        shared = [
            ShardPlan(held, functools.partial(self._share, base, n, old_shards[n][1])) for n, held in kept.items()
        ]
        return [*shared, *map(ShardPlan, new)]

    def _is_sound(self, base: Reader, digests: dict[str, str], number: int, tensors: Sequence[Tensor]) -> bool:
        """Whether a shard is intact, and holds the bytes of these digests.

        A local one is read each time, since a disk may rot in silence. A remote one, once for each version.
        """
        file = base.data_files[number]
        try:
            if base.file(number).stat != self._sound.get(file.name):
                streams = streaming.Streams(base, [tensor.name for tensor in tensors])
                return all(
                    of_values(each.dtype, each.shape, streams.chunks(each.name)) == digests[each.name]
                    for each in tensors
                )
        except (DataLossError, FileNotFoundError) as error:
            warn(f"a damaged shard is written anew, but the steps that share it stay damaged: {error}")
            return False
        return True

    def _share(self, base: Reader, number: int, written: Any, commit: Commit, place: int) -> Any:
        """Links or copies the base's shard `number` as the new shard `place`. Gives `written`, or None if it cannot."""
        source = base.data_files[number]
        try:
            is_shared = commit.copy(place, source, through_client=False)
        except (FileNotFoundError, AbortedError):
            base.require_unchanged()
            raise
        base.require_unchanged()
        if is_shared or place == 0:  # a refusal counts once for each save
            self.note_sharing(is_shared)
        _log.info("%s %s", "reused" if is_shared else "this store can neither link nor copy", source)
        return written if is_shared else None
