"""A save that has been checked and is ready to be written."""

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
    Progress,
    as_text,
    format_size,
    locate_expanded,
    logger,
    parallel,
    parse_size,
    require_meant,
    require_progress,
)

from .. import formats
from ..core.notices import warn
from ..core.tensors import Tensor, split_into_shards
from ..formats.base import WritableFormat
from ..formats.extras import Extras
from ..storage import records
from ..storage.claim import Claim
from ..storage.commit import Encode, NewShards, commit_file, commit_shards
from ..storage.joining import Joining

_log = logger(__name__)
PLAN_OPTIONS = ("overwrite", "durable", "max_shard_size", "compress", "progress")


class ShardPlan(NamedTuple):
    tensors: Sequence[Tensor]
    # Makes that one of the shards from a file which exists, and gives what `write_file` would; None if it cannot.
    share: Callable[[NewShards, int], Any] | None = None


@dataclasses.dataclass
class Plan:
    location: Location
    format: WritableFormat
    overwrite: bool = True
    durable: bool = True
    shard_bytes: int | None = None
    progress: Progress = None
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    extras: Extras = dataclasses.field(default_factory=dict)
    dask_arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    replaces_any_file: bool = False  # under its very name, even one that is no checkpoint of ours
    run: Location | None = None  # the directory, if this is a manager's step
    has_seen_directory: bool = False
    # Both run in the one process that commits: the first once the name is claimed, the second once it is free again.
    late_extras: Callable[[], Extras] = dict
    after_commit: Callable[[], object] = lambda: None

    def claim(self, wait: float | None = None) -> Claim:
        claim = Claim(
            self.location,
            durable=self.durable,
            overwrite=self.overwrite,
            wait=wait,
            is_step=self.run is not None,
            checked=not self.has_seen_directory,
        )
        claim.replaces_any_file = self.replaces_any_file
        return claim

    def all_extras(self) -> Extras:
        return self.extras | self.late_extras()

    def meter(self, tensors: list[Tensor]) -> Meter:
        total = sum([tensor.nbytes for tensor in tensors])
        _log.info("saving %s: %d tensors, %s", self.location, len(tensors), format_size(total))
        return Meter(self.progress, total, f"saving {self.location.name}")


def plan_for(
    path: PathArg | Location,
    *,
    format: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    max_shard_size: int | str | None = None,
    compress: bool = False,
    progress: Progress = None,
) -> Plan:
    """Settles where and how. The caller adds what."""
    require_progress(progress)
    require_meant(path)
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
    if max_shard_size is not None and not chosen.record_suffix:
        raise InvalidArgumentError(f"{chosen.name} has no shards, so max_shard_size cannot apply")
    shard_bytes = None if max_shard_size is None else parse_size(max_shard_size)
    plan = Plan(location, chosen.with_compression() if compress else chosen, overwrite, durable, shard_bytes, progress)
    joining = Joining(location, durable)
    plan.late_extras, plan.after_commit = joining.extras, joining.announce
    return plan


def write_alone(plan: Plan, layout: list[ShardPlan] | None = None) -> list[Location]:
    """Gives the checkpoint's files. The shards of a given `layout` get no metadata, as they may be reused."""
    format = plan.format
    groups = layout or list(map(ShardPlan, split_into_shards(plan.tensors, plan.shard_bytes)))

    def write_shards(shards: NewShards) -> list[Any]:
        def try_sharing(number: int) -> Any:
            tensors, share = groups[number]
            if written := share and share(shards, number):
                meter.add(sum(tensor.nbytes for tensor in tensors))
            return written

        shared = parallel.mapped(try_sharing, range(len(groups)), parallel.for_requests(plan.location) if layout else 1)
        extras = {} if layout else format.extras_for_shard(plan.extras)
        return [
            shared[n] or format.write_file(shards.create(n), each.tensors, extras, meter)
            for n, each in enumerate(groups)
        ]

    def write(shards: NewShards) -> Encode:
        return shards.record_of(*parallel.together(plan.location, lambda: write_shards(shards), plan.all_extras))

    with plan.meter(plan.tensors) as meter:
        if len(groups) > 1 or format.always_has_record or groups[0].share:
            files = commit_shards(plan.claim(), format, len(groups), write)
        else:
            tensors = groups[0].tensors
            files = commit_file(plan.claim(), lambda file: format.write_file(file, tensors, plan.all_extras(), meter))
    plan.after_commit()
    return files
