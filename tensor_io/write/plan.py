"""Holds a save that has been checked and is ready to be written, and writes one from a single process."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from filesystems import internal as fs
from filesystems.errors import InvalidArgumentError, IsDirectoryError
from filesystems.internal import (
    Location,
    Meter,
    PathArg,
    as_text,
    format_size,
    locate_expanded,
    logger,
    parallel,
    require_meant,
)

from .. import formats
from ..core.notices import warn
from ..core.tensors import Tensor, split_into_shards
from ..formats.shared.base import Create, WritableFormat
from ..formats.shared.extras import Extras
from ..storage import pins, records
from ..storage.commit import Commit, Encode
from ..storage.run_index.joining import Joining
from .flattening import GroupNotes
from .options import SaveOptions

_log = logger(__name__)


class ShardPlan(NamedTuple):
    """The tensors of one shard, and perhaps a way to get it without writing them."""

    tensors: Sequence[Tensor]
    # Makes that one of the shards from a file which exists, and gives what `write_file` would; None if it cannot.
    share: Callable[[Commit, int], Any] | None = None


@dataclasses.dataclass
class Plan:
    """All that a save will write, where and how. Each way of writing takes one."""

    location: Location
    format: WritableFormat
    options: SaveOptions
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    extras: Extras = dataclasses.field(default_factory=dict)
    dask_arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: GroupNotes = dataclasses.field(default_factory=GroupNotes)
    replaces_any_file: bool = False  # under its very name, even one that is no checkpoint of ours
    run: Location | None = None  # the directory, if this is a manager's step
    has_seen_directory: bool = False
    # Both run in the one process that commits: the first once the name is locked, the second once it is free again.
    late_extras: Callable[[], Extras] = dict
    after_commit: Callable[[], object] = lambda: None

    def new_commit(self, wait: float | None = None) -> Commit:
        """Makes the `Commit` for this save, which has yet to take the lock. `wait` limits the wait for that."""
        return Commit(
            self.location,
            durable=self.options.durable,
            overwrite=self.options.overwrite,
            wait=wait,
            is_step=self.run is not None,
            check_parents=not self.has_seen_directory,
            replaces_any_file=self.replaces_any_file,
        )

    def record_of(self, commit: Commit, written: Sequence[Any], extras: Extras) -> Encode:
        """Gives the function that encodes the record. `written` has what `write_file` gave for each shard."""
        return lambda generation: self.format.encode_record(commit.location.name, written, generation, extras)

    def all_extras(self) -> Extras:
        """The extras, with those that can be known only once the name is locked."""
        return self.extras | self.late_extras()

    def meter(self, tensors: list[Tensor]) -> Meter:
        """Logs the start of the writing of these tensors, and gives its progress meter."""
        total = sum([tensor.nbytes for tensor in tensors])
        _log.info("saving %s: %d tensors, %s", self.location, len(tensors), format_size(total))
        return Meter(self.options.progress, total, f"saving {self.location.name}")


def plan_for(path: PathArg | Location, options: SaveOptions) -> Plan:
    """Settles a save's path and format, and gives a plan to which the caller adds the tensors."""
    require_meant(path)
    format = options.format
    location = locate_expanded(path).absolute()
    ends_in_separator = not isinstance(path, Location) and as_text(path).endswith(location.syntax.separators)
    looks_like_directory = location.is_root or ends_in_separator
    if format and (inner_name := formats.named(format).inner_name) and not formats.by_suffix(location.name):
        found = None if looks_like_directory else fs.find(location)
        if looks_like_directory or (found and found.is_directory):
            location, looks_like_directory = location.child(inner_name), False
    if looks_like_directory:
        raise IsDirectoryError("target path is a directory; name a checkpoint inside it")
    given_name, location = location.name, location.sibling(records.checkpoint_name(location.name) or location.name)
    chosen = formats.for_writing(location.name, format)
    if given_name not in (location.name, f"{location.name}{chosen.record_suffix}"):
        raise InvalidArgumentError(f"{given_name} is named as the index of another format than {chosen.name}")
    if format is None and (why := formats.why_misleading(location.name)):
        warn(f"{location}: {why}")
    if options.shard_bytes is not None and not chosen.record_suffix:
        raise InvalidArgumentError(f"{chosen.name} has no shards, so max_shard_size cannot apply")
    plan = Plan(location, chosen.with_compression() if options.compress else chosen, options)
    joining = Joining(location, options.durable)

    # A pinned step of a run must not be replaced. The commit checks that only if it overwrites, but `ckpt-7.npz` would
    # also take the place of `ckpt-7`. So it is checked here too, beside a request that is made anyway.
    def late_extras() -> Extras:
        extras: Extras = parallel.together(location, joining.extras, lambda: pins.require_saveable(location))[0]
        return extras

    plan.late_extras = late_extras
    plan.after_commit = joining.announce
    return plan


def write_alone(plan: Plan, layout: list[ShardPlan] | None = None) -> list[Location]:
    """Writes and commits a plan from this process alone, and gives the checkpoint's files.

    The shards of a given `layout` get no metadata, as they may be reused.
    """
    format = plan.format
    groups = layout or list(map(ShardPlan, split_into_shards(plan.tensors, plan.options.shard_bytes)))

    def write_shards(commit: Commit) -> list[Any]:
        def try_sharing(number: int) -> Any:
            tensors, share = groups[number]
            if written := share and share(commit, number):
                meter.add(sum(tensor.nbytes for tensor in tensors))
            return written

        shared = parallel.mapped(try_sharing, range(len(groups)), parallel.for_requests(plan.location) if layout else 1)
        extras = {} if layout else format.extras_for_shard(plan.extras)
        return [
            shared[n] or format.write_file(commit.create(n), each.tensors, extras, meter)
            for n, each in enumerate(groups)
        ]

    def write_set(commit: Commit) -> list[Location]:
        commit.begin(format, len(groups))
        written, extras = parallel.together(plan.location, lambda: write_shards(commit), plan.all_extras)
        return commit.finish(plan.record_of(commit, written, extras))

    def write_file(create: Create, more_extras: Extras) -> None:
        format.write_file(create, groups[0].tensors, plan.all_extras() | more_extras, meter)

    has_record = len(groups) > 1 or format.always_has_record or groups[0].share
    with plan.meter(plan.tensors) as meter:
        files = plan.new_commit().run(write_set if has_record else lambda commit: commit.write_one_file(write_file))
    plan.after_commit()
    return files
