"""Saves Dask arrays by having the workers write the chunks. A pickled Location carries the storage options."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import dask
import dask.array
import numpy as np

from filesystems import internal as fs
from filesystems.errors import AlreadyExistsError, InvalidArgumentError
from filesystems.internal import Location, described, staging_name

from ..core import boxes
from ..core.tensors import Tensor, split_into_shards
from ..formats.shared.base import Entry
from ..storage.commit import Commit
from .plan import Plan
from .shards import ShardWriter, require_visible

_SMALL_CHUNKS_SHARE_BYTES = 16 << 20


def _write_task(
    writer: ShardWriter, location: Location, tensors: Sequence[Tensor], *chunks: Any
) -> tuple[str, list[Entry]]:
    """Writes computed chunks as one shard, on a worker. Gives the name of the file, and its entries."""
    filled = []
    for tensor, chunk in zip(tensors, chunks, strict=True):
        array = np.asarray(chunk)
        if array.shape != tensor.stored_shape or array.dtype.newbyteorder("=") != tensor.dtype.numpy:
            found, wanted = f"{array.dtype}{list(array.shape)}", f"{tensor.dtype}{list(tensor.stored_shape)}"
            cause = f"a chunk of {tensor.name!r} is {found}, where the dask array says {wanted}"
            raise described(InvalidArgumentError(cause), "save", location)
        filled.append(tensor._replace(data=array))
    try:
        return location.name, writer.write(location, filled)
    except AlreadyExistsError:
        # An earlier run of this task got there, perhaps with other values. Each answer names its own file.
        spare = location.sibling(staging_name(location.name))
        return spare.name, writer.write(spare, filled)


def _chunk_tensors(tensor: Tensor, array: Any) -> list[Tensor]:
    """One slice for each chunk, whose `data` is the delayed chunk."""
    edges = [
        [range(a, b) for a, b in itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))]
        for sizes in array.chunks
    ]
    found = []
    for box, chunk in zip(itertools.product(*edges), array.to_delayed(optimize_graph=False).ravel(), strict=True):
        if nbytes := boxes.volume(box) * tensor.dtype.itemsize:
            cut = None if nbytes == tensor.nbytes else boxes.to_cut(box, tensor.shape)
            found.append(tensor._replace(nbytes=nbytes, data=chunk, cut=cut))
    return found


def write_from_workers(plan: Plan) -> None:
    """Saves a plan whose Dask arrays the workers write. This process writes the others as shard 0, and commits."""
    local = [tensor for tensor in plan.tensors if tensor.name not in plan.dask_arrays]
    lazy = [tensor for tensor in plan.tensors if tensor.name in plan.dask_arrays]
    chunks = [chunk for tensor in lazy for chunk in _chunk_tensors(tensor, plan.dask_arrays[tensor.name])]
    groups = split_into_shards(chunks, plan.options.shard_bytes or _SMALL_CHUNKS_SHARE_BYTES)

    def write(commit: Commit) -> None:
        commit.begin(plan.format, 1 + len(groups))
        extras = plan.all_extras()
        entries = [plan.format.write_file(commit.create(0), local, {}, meter)]
        files, like = commit.hand_out()
        writer, tasks = ShardWriter(plan.format, plan.options.durable, like), []
        for file, group in zip(files[1:], groups, strict=True):
            task = functools.partial(_write_task, writer, file, [tensor._replace(data=np.empty(0)) for tensor in group])
            tasks.append(dask.delayed(task, pure=False)(*(tensor.data for tensor in group)))
        for file, (name, written) in zip(files[1:], dask.compute(*tasks), strict=True):
            if name != file.name:
                fs.rename(file.sibling(name), file)
            entries.append(written)
        require_visible(files, [sum(entry.size for entry in shard) for shard in entries])
        commit.finish(plan.record_of(commit, entries, extras))

    with plan.meter(plan.tensors) as meter:
        plan.new_commit().run(write)
    plan.after_commit()
