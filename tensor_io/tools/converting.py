"""`convert`."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from filesystems import internal as fs
from filesystems.errors import FailedPreconditionError, InvalidArgumentError
from filesystems.internal import PathArg, locate, reporting, require_options

from ..core import casting, dtypes, structure
from ..core.dtypes import Array, DType
from ..core.notices import some, warn
from ..core.rereading import rereading
from ..core.tensors import Tensor, in_blocks
from ..formats.base import WritableFormat
from ..formats.extras import FORMAT_VERSION, Extras
from ..formats.object_graph import GRAPH_NAME
from ..formats.reader import Reader
from ..read import assembly, narrowing
from ..read.catalog import Catalog, Names, listed
from ..read.narrowing import Rename
from ..write.flattening import require_held
from ..write.plan import PLAN_OPTIONS, Plan, plan_for, write_alone


@dataclasses.dataclass(frozen=True)
class ConvertReport:
    written: list[str]  # under their new names
    left_out: dict[str, str]  # old name -> why
    overflowed: list[str]  # tensors in which the cast turned a finite value into Inf or NaN
    files: list[str] = dataclasses.field(default_factory=list)  # what was written, the commit record last


def _cast(
    chunks: Callable[[], Iterator[Array]], old: DType, new: DType, on_overflow: Callable[[], object]
) -> Iterator[Array]:
    for chunk in chunks():
        for block in in_blocks(chunk, chunk.shape, dtypes.named("float64")):
            yield casting.cast(block, old, new, on_overflow)


def _check_new_names(names: list[Any], format: WritableFormat) -> None:
    counts = collections.Counter(name for name in names if isinstance(name, str))
    for name in names:
        if not isinstance(name, str) or name in format.reserved_names or counts[name] > 1:
            raise InvalidArgumentError(
                f"{name!r} cannot be a tensor's name in {format.name}, or is the name of several"
            )
    format.check_names(names)


def _carried_extras(catalog: Catalog, is_unchanged: bool, left_out: dict[str, str]) -> Extras:
    """A step's place in its run stays behind, and so does a structure that no longer fits."""
    if not is_unchanged:
        left_out.update(dict.fromkeys(catalog.plain_values(), "a plain value, and the result is flat"))
    kept = ("metadata", "structure", "types", "framework", "version") if is_unchanged else ("metadata",)
    return {key: value for key, value in catalog.reader.extras.items() if key in kept}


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
        metadata: replaces the source's.
        save_options: `format`, `overwrite`, `durable`, `max_shard_size`, `compress` and `progress`, as for `save`.
    """
    with reporting("convert", locate(source), locate(target)):
        require_options(save_options, ("format", *PLAN_OPTIONS))
        narrowing.require_rename(rename)
        names = listed(names)
        cast_to = None if dtype is None else casting.float_type(dtype, "dtype")
        new_metadata = {} if metadata is None else {"metadata": structure.encode_plain(metadata)}
        plan = plan_for(target, **save_options)

    def attempt() -> ConvertReport:
        with Catalog(source, plain_names=plain_names, optimizer_slots=optimizer_slots) as catalog:
            new_names = narrowing.new_names(catalog, catalog.select(names), rename)
            return write_converted(catalog, plan, new_names, cast_to, new_metadata)

    return rereading(attempt)


def write_converted(
    catalog: Catalog,
    plan: Plan,
    new_names: dict[str, Any],
    cast_to: DType | None,
    new_metadata: Extras,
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
    is_unchanged = not tensors_only and all(kept.get(name) == name for name in specs if name != GRAPH_NAME)
    plan.extras, plan.tensors = _carried_extras(catalog, is_unchanged, report.left_out) | new_metadata, []
    report.written.extend(kept.values())
    if file_keys and not tensors_only:
        plan.extras |= {"files": catalog.files, "version": FORMAT_VERSION}
        kept |= {key: key for key in catalog.files.values()}

    streams = assembly.Streams(reader, kept)
    overflowed: dict[str, None] = {}
    with reporting("convert", catalog.path, plan.location):
        if [name for name in unasked if name != GRAPH_NAME] and _replaces(plan, reader):
            raise FailedPreconditionError(f"that would lose {some(unasked)}: give another target, or select with names")
        _check_new_names(list(kept.values()), plan.format)
        for stored, name in kept.items():
            kind, shape, nbytes = reader.specs[stored]
            data: Any = functools.partial(streams.chunks, stored)
            if cast_to and kind.is_float and kind.plain is not cast_to:
                kind.require_in_numpy(stored)
                cast_to.require_in_numpy(name)
                data = functools.partial(_cast, data, kind, cast_to, functools.partial(overflowed.setdefault, name))
                kind, nbytes = cast_to, math.prod(shape) * cast_to.itemsize
            kind = kind if plan.format.holds(kind) else kind.plain
            require_held(stored, kind, plan.format)
            plan.tensors.append(Tensor(name, kind, shape, nbytes, data))
    assembly.require_readable(reader, [(stored, None) for stored in kept])
    report.files.extend(map(str, write_alone(plan)))
    report.overflowed.extend(overflowed)
    if unasked:
        warn(f"{catalog.path}: left out {some(unasked)}, which {plan.format.name} cannot take")
    if overflowed:
        warn(f"{catalog.path}: values of {some(report.overflowed)} are too large for {cast_to}, and became Inf or NaN")
    return report
