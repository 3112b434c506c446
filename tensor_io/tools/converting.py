"""`convert`."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from filesystems import internal as fs
from filesystems.errors import FailedPreconditionError, InvalidArgumentError
from filesystems.internal import PathArg, locate, reporting, require_options

from ..core import casting, structure
from ..core.notices import some, warn
from ..core.rereading import rereading
from ..core.structure import Ref
from ..core.tensors import Tensor
from ..formats.base import WritableFormat
from ..formats.extras import FORMAT_VERSION, Extras, extras_of_tree
from ..formats.object_graph import GRAPH_NAME
from ..formats.reader import Reader
from ..read import assembly, narrowing, streaming
from ..read.catalog import Catalog, Names, listed
from ..read.narrowing import Rename
from ..write.flattening import require_held
from ..write.plan import PLAN_OPTIONS, Plan, plan_for, write_alone
from .changes import Cast, Change, Transform, Transformed


@dataclasses.dataclass(frozen=True)
class ConvertReport:
    written: list[str]  # under their new names
    left_out: dict[str, str]  # old name -> why
    overflowed: list[str]  # tensors in which the cast turned a finite value into Inf or NaN
    files: list[str] = dataclasses.field(default_factory=list)  # what was written, the commit record last


def _check_new_names(names: list[Any], format: WritableFormat) -> None:
    counts = collections.Counter(name for name in names if isinstance(name, str))
    for name in names:
        if not isinstance(name, str) or name in format.reserved_names or counts[name] > 1:
            raise InvalidArgumentError(
                f"{name!r} cannot be a tensor's name in {format.name}, or is the name of several"
            )
    format.check_names(names)


def _carried_extras(catalog: Catalog, kept: dict[str, str], is_whole: bool, left_out: dict[str, str]) -> Extras:
    """A step's place in its run stays behind, and so does a structure that no longer fits."""
    extras = catalog.reader.extras
    if is_whole and not catalog.is_narrowed:
        return {key: extras[key] for key in ("metadata", "structure", "types", "framework", "version") if key in extras}
    carried = {key: extras[key] for key in ("metadata",) if key in extras}
    if not is_whole:
        left_out.update(dict.fromkeys(catalog.plain_values(), "a plain value, and the result is flat"))
        return carried
    tree = structure.put_together(catalog.tree, lambda ref: Ref(kept[ref.name], ref.text, ref.origin))
    items = structure.bare(tree)
    is_flat = isinstance(items, dict) and all(
        isinstance(node, Ref) and node.name == key and not node.text for key, node in items.items()
    )
    framework = {key: extras[key] for key in ("framework",) if key in extras and not is_flat}
    return carried | framework | extras_of_tree(tree, is_flat=is_flat)


def new_metadata(metadata: Mapping[Any, Any] | None) -> Extras:
    return {} if metadata is None else {"metadata": structure.encode_plain(metadata)}


def _replaces(plan: Plan, reader: Reader) -> bool:
    record = reader.record.location
    return plan.location.name == reader.location.name and fs.is_same(record, plan.location.sibling(record.name))


def convert(
    source: PathArg,
    target: PathArg,
    *,
    names: Names = None,
    rename: Rename = None,
    dtype: Any = None,
    cast_names: Names = None,
    subtree: str | None = None,
    transform: Transform | None = None,
    plain_names: bool = False,
    optimizer_slots: bool = True,
    metadata: Mapping[Any, Any] | None = None,
    **save_options: Any,
) -> ConvertReport:
    """Streams a checkpoint into another format or store, verifying it on the way.

    Args:
        names: which tensors to keep, as for `load`.
        rename: old name to new name, as a dict or a function. A function may return None to leave a tensor out.
        dtype: the type to cast every float tensor to.
        cast_names: limits that cast to some tensors, selected as by `names`.
        subtree: takes one branch for the whole, as for `load`.
        transform: `transform(name, array)` gives the array to store, before any cast. It is not called for strings.
        metadata: replaces the source's.
        save_options: `format`, `overwrite`, `durable`, `max_shard_size`, `compress` and `progress`, as for `save`.
    """
    with reporting("convert", locate(source), locate(target)):
        require_options(save_options, ("format", *PLAN_OPTIONS))
        narrowing.require_rename(rename)
        names, cast_names = listed(names), listed(cast_names)
        cast_to = None if dtype is None else casting.float_type(dtype, "dtype")
        if cast_names is not None and cast_to is None:
            raise InvalidArgumentError("cast_names limits a cast, so it needs dtype")
        if not (transform is None or callable(transform)):
            raise InvalidArgumentError(f"transform must be a function of a name and an array, not {transform!r}")
        extras, plan = new_metadata(metadata), plan_for(target, **save_options)

    def attempt() -> ConvertReport:
        with contextlib.ExitStack() as opened:
            whole = opened.enter_context(Catalog(source, plain_names=plain_names, optimizer_slots=optimizer_slots))
            catalog = narrowing.below(whole, subtree)
            new_names = narrowing.new_names(catalog, catalog.select(names), rename)
            changes: list[Change] = (
                [opened.enter_context(Transformed(transform, whole.path, plan.format))] if transform else []
            )
            changes += [Cast(cast_to, set(catalog.select(cast_names)))] if cast_to else []
            return write_converted(catalog, plan, new_names, changes, extras)

    return rereading(attempt)


def write_converted(
    catalog: Catalog,
    plan: Plan,
    new_names: dict[str, Any],
    changes: Sequence[Change],
    more_extras: Extras,
    *,
    tensors_only: bool = False,
) -> ConvertReport:
    reader, report = catalog.reader, ConvertReport([], {}, [])
    file_keys = set(catalog.files.values())
    specs = {key: spec for key, spec in reader.specs.items() if key not in file_keys}
    shown = {stored: name for name, stored in catalog.keys.items()}
    kept: dict[str, str] = {}
    for stored, spec in specs.items():
        name = shown.get(stored, stored)
        if stored not in shown or new_names.get(name) is None:
            report.left_out[name] = "not selected"
        elif stored in reader.unreadable:
            raise reader.unreadable[stored]
        elif not spec.dtype.has_values:
            report.left_out[name] = f"{spec.dtype} tensors have no array form"
        elif stored == GRAPH_NAME and not plan.format.holds(spec.dtype):
            report.left_out[name] = "only TensorFlow's own format has an object graph"
        else:
            kept[stored] = new_names[name]
    unasked = [name for name, why in report.left_out.items() if why != "not selected"]
    names = shown if catalog.is_narrowed else {stored: stored for stored in specs if stored != GRAPH_NAME}
    is_whole = not tensors_only and all(kept.get(stored) == name for stored, name in names.items())
    plan.extras, plan.tensors = _carried_extras(catalog, kept, is_whole, report.left_out) | more_extras, []
    report.written.extend(kept.values())
    if file_keys and not tensors_only:
        plan.extras |= {"files": catalog.files, "version": FORMAT_VERSION}
        kept |= {key: key for key in catalog.files.values()}

    with reporting("convert", catalog.path, plan.location):
        if [name for name in unasked if name != GRAPH_NAME] and _replaces(plan, reader):
            raise FailedPreconditionError(f"that would lose {some(unasked)}: give another target, or select with names")
        _check_new_names(list(kept.values()), plan.format)
    assembly.require_readable(reader, [(stored, None) for stored in kept])
    streams = streaming.Streams(reader, kept)
    for stored, name in kept.items():
        tensor = Tensor(name, *reader.specs[stored], functools.partial(streams.chunks, stored))
        for change in changes if stored in shown else ():
            tensor = change.apply(shown[stored], tensor)
        kind = tensor.dtype if plan.format.holds(tensor.dtype) else tensor.dtype.plain
        with reporting("convert", catalog.path, plan.location):
            require_held(stored, kind, plan.format)
        plan.tensors.append(tensor._replace(dtype=kind))
    report.files.extend(map(str, write_alone(plan)))
    if unasked:
        warn(f"{catalog.path}: left out {some(unasked)}, which {plan.format.name} cannot take")
    for change in changes:
        report.overflowed.extend(change.finish(catalog.path))
    return report
