"""A save that has been checked and is ready to be written."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from filesystems import operations
from filesystems.errors import InvalidArgumentError, IsDirectoryError
from filesystems.location import Location
from filesystems.paths import PathArg, as_text
from filesystems.registry import locate

from . import formats, records
from .commit import Claim
from .formats.base import Extras, Format
from .progress import Meter, Progress
from .sizes import parse_size
from .tensors import Tensor, split_into_shards


@dataclasses.dataclass
class Plan:
    location: Location
    format: Format
    overwrite: bool = True
    durable: bool = True
    shard_bytes: int | None = None
    progress: Progress = None
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    extras: Extras = dataclasses.field(default_factory=dict)
    dask_arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Both run in the one process that commits: the first once the name is claimed, the second once it is free again.
    late_extras: Callable[[], Extras] = dict
    after_commit: Callable[[], object] = lambda: None

    def claim(self, wait: float | None = None) -> Claim:
        return Claim(self.location, durable=self.durable, overwrite=self.overwrite, wait=wait)

    def meter(self, total: int) -> Meter:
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
    location = locate(path).absolute()
    looks_like_directory = location.is_root or (not isinstance(path, Location) and as_text(path).endswith("/"))
    if format == "safetensors" and not formats.by_suffix(location.name):
        found = None if looks_like_directory else operations.find(location)
        if looks_like_directory or (found and found.is_directory):
            location, looks_like_directory = location.child("model.safetensors"), False
    if looks_like_directory:
        raise IsDirectoryError("target path is a directory; name a checkpoint inside it")
    location = location.sibling(records.checkpoint_name(location.name) or location.name)
    chosen = formats.for_writing(location.name, format)
    if max_shard_size is not None and not chosen.record_suffix:
        raise InvalidArgumentError(f"{chosen.name} has no shards, so max_shard_size cannot apply")
    shard_bytes = None if max_shard_size is None else parse_size(max_shard_size)
    return Plan(location, chosen.with_compression() if compress else chosen, overwrite, durable, shard_bytes, progress)


def write_alone(plan: Plan) -> None:
    format, name = plan.format, plan.location.name
    shards = split_into_shards(plan.tensors, plan.shard_bytes)
    with plan.meter(sum([tensor.nbytes for tensor in plan.tensors])) as meter, plan.claim() as claim:
        extras = plan.extras | plan.late_extras()
        if len(shards) == 1 and not format.always_has_record:
            claim.commit_file(lambda create: format.write_file(create, shards[0], extras, meter))
        else:
            chosen = claim.choose_count(format, len(shards))
            written = [
                format.write_file(claim.create_shard(format, number, chosen), shard, {}, meter)
                for number, shard in enumerate(shards)
            ]
            claim.commit_shards(format, len(shards), chosen, lambda n: format.encode_record(name, written, n, extras))
    plan.after_commit()
