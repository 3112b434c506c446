"""Implements `save`: it turns the arguments into a plan, and chooses who writes that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from filesystems.errors import InvalidArgumentError, OpError
from filesystems.internal import Location, PathArg, Progress, described, locate_expanded

from .. import formats
from ..core import ranks, structure
from ..distributed import Group
from ..distributed.group import GroupArg, as_group, place_in, process_group_of
from ..distributed.rendezvous import Meeting
from ..formats import FormatName
from ..storage import records
from .flattening import flatten
from .options import Files, SaveOptions, Size
from .plan import Plan, plan_for, write_alone
from .side_files import add_files


@contextlib.contextmanager
def telling(meeting: Meeting | None) -> Iterator[None]:
    """Tells the group of any error within it, so that the others never wait for this rank in vain."""
    try:
        yield
    except BaseException as error:
        if meeting:
            meeting.__exit__(type(error), error, None)  # which does nothing if it has left already
        raise


@contextlib.contextmanager
def describing(place: Location) -> Iterator[None]:
    """Names the path in our own errors. Any other comes from the user's objects, and stays as it is."""
    try:
        yield
    except OpError as error:
        raise described(error, "save", place)  # noqa: B904


def prepare(path: PathArg | Location, state: Any, group: Group | None, options: SaveOptions) -> Plan:
    """Makes the plan for a save. It refuses whatever cannot be stored, before anything is written."""
    plan, object_graph, dedupe = plan_for(path, options), options.object_graph, options.dedupe
    if group:
        _require_writable_together(plan, group)
    if object_graph and not plan.format.holds_object_graph:
        raise InvalidArgumentError(f"object_graph needs the {formats.DEFAULT.name} format")
    with ranks.acting_as(place_in(group)):
        plan.tensors, plan.extras, plan.dask_arrays, plan.notes = flatten(
            state, plan.format, with_graph=object_graph, in_slices=group is not None, with_ties=dedupe
        )
    if dedupe:
        plan.dask_arrays = {}  # so that this process writes them
    add_files(plan, options.files)
    if options.metadata is not None and (encoded := structure.encode_plain(options.metadata))["dict"]:
        plan.extras["metadata"] = encoded
    return plan


def _require_writable_together(plan: Plan, group: Group) -> None:
    if plan.options.object_graph and group.size > 1:
        raise InvalidArgumentError("object_graph cannot be used with group")
    if not plan.format.record_suffix:
        raise InvalidArgumentError(f"a group writes a bundle or safetensors, and not {plan.format.name}")
    if not (plan.format.holds_slices or process_group_of(group)):
        cause = (
            f"{plan.format.name} holds whole tensors, and this group has no collectives to bring their slices together"
        )
        raise InvalidArgumentError(f"{cause}: give a torch process group, or save a bundle and convert it")


def write(plan: Plan) -> None:
    """Writes and commits a plan without a group: from this process, or from its Dask workers."""
    if plan.dask_arrays and plan.format.holds_slices:
        from .dask import write_from_workers

        write_from_workers(plan)
    else:
        write_alone(plan)


def save(
    path: PathArg,
    state: Any,
    *,
    format: FormatName | None = None,
    metadata: Mapping[Any, Any] | None = None,
    files: Files = None,
    overwrite: bool = True,
    durable: bool = True,
    max_shard_size: Size = None,
    object_graph: bool = False,
    group: GroupArg = None,
    progress: Progress = None,
    compress: bool = False,
    dedupe: bool = False,
) -> None:
    """Saves any nest of arrays, plain values, modules and the like. After a crash, `path` is the old one or the new.

    Args:
        format: "bundle", "safetensors" or "npz". By default the suffix decides, and without one it is a bundle.
        metadata: a dict of plain values, which `open(path).metadata` gives back.
        files: side files to store within it: a directory, or a dict from names to bytes, text or `pathlib.Path`s.
        overwrite: False gives ALREADY_EXISTS if there is a checkpoint at `path`.
        durable: False skips the syncs. The save then survives a killed process, but not a power cut.
        max_shard_size: bytes, or text such as "2GB". A larger tensor gets a shard to itself.
        object_graph: also writes what `tf.train.Checkpoint` needs to restore the state.
        group: a torch process group or a `tensor_io.distributed.Group`, all of whose members make this call. What
            several of them give under one name must be equal, or in a `PerRank`.
        progress: True for a bar on stderr, or a function of (bytes done, bytes in all).
        compress: deflates an npz.
        dedupe: stores tied weights once. A manager that is given it also reuses what has not changed.
    """
    members, place = as_group(group), locate_expanded(path)
    subject = place.absolute().sibling(records.checkpoint_name(place.name)) if members else None
    meeting = Meeting(members, "save", subject) if members else None
    with telling(meeting):
        with describing(place):
            options = SaveOptions(
                format, metadata, files, overwrite, durable, max_shard_size, object_graph, progress, compress, dedupe
            )
            plan = prepare(path, state, members, options)
        if members and meeting:
            from .group import write_together

            write_together(plan, members, meeting)
        else:
            write(plan)
