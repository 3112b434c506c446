"""Implements `convert`, and the `Conversion` that it shares with `average` and `export`."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from filesystems.errors import FailedPreconditionError, InvalidArgumentError
from filesystems.internal import PathArg, locate_expanded, reporting, rereading

from ..core import casting, kinds, structure
from ..core.notices import some, warn
from ..core.structure import Ref, Tree
from ..core.tensors import Tensor
from ..formats.bundle.object_graph import GRAPH_NAME
from ..formats.safetensors.header import is_ours
from ..formats.shared import model_folder
from ..formats.shared.base import WritableFormat
from ..formats.shared.extras import FORMAT_VERSION, Extras, extras_of_tree
from ..formats.shared.other_members import Role
from ..formats.shared.reader import MAY_BE_LEFT_OUT, Reader, Spec
from ..frameworks import hugging_face
from ..read import assembly, views
from ..read.catalog import Catalog, Names, listed
from ..read.streaming import Streams
from ..read.views import Rename
from ..storage.run_index.steps import is_step_name
from ..write.flattening import require_held
from ..write.options import ConversionKeywords, SaveOptions
from ..write.plan import Plan, plan_for, write_alone
from ..write.side_files import bytes_spec
from . import in_place
from .changes import Cast, Change, Transform, Transformed

_OF_THE_TREE = ("structure", "types", "framework", "incomplete", "version")  # among the extras


@dataclasses.dataclass(frozen=True)
class ConvertReport:
    """What a conversion wrote, and what it left out."""

    written: list[str]  # under their new names
    left_out: dict[str, str]  # old name -> why
    overflowed: list[str]  # always empty: a value that does not fit its type is an error
    files: list[str] = dataclasses.field(default_factory=list)  # what was written, the commit record last


def _check_new_names(names: list[Any], format: WritableFormat) -> None:
    counts = collections.Counter(name for name in names if isinstance(name, str))
    for name in names:
        if not isinstance(name, str) or name in format.reserved_names or counts[name] > 1:
            raise InvalidArgumentError(
                f"{name!r} cannot be a tensor's name in {format.name}, or is the name of several"
            )
    format.check_names(names)


def _extras_of(catalog: Catalog, tree: Tree, kept: dict[str, str]) -> Extras:
    """Gives the extras for a tree's structure and types, with its tensors under their new names."""
    tree = structure.put_together(
        tree,
        lambda ref: Ref(kept[ref.name], ref.text, ref.origin),
        lambda typed, content: kinds.following(typed, kept).holding(content),
    )
    items, extras = structure.bare(tree), catalog.reader.extras
    is_flat = isinstance(items, dict) and all(
        isinstance(node, Ref) and node.name == key and not node.text for key, node in items.items()
    )
    framework = {key: extras[key] for key in ("framework",) if key in extras and not is_flat}
    return framework | extras_of_tree(tree, is_flat=is_flat)


def new_metadata(metadata: Mapping[Any, Any] | None) -> Extras:
    """Gives the extras that replace the source's metadata, or none if `metadata` is None."""
    return {} if metadata is None else {"metadata": structure.encode_plain(metadata)}


def require_whole(reader: Reader, advice: str = "") -> None:
    """Refuses one shard of a set, whose tensors would pass for the whole model."""
    if reader.part_of:
        cause = f"{reader.location.name} is only one shard of {reader.part_of}"
        raise FailedPreconditionError(f"{cause}: give the path of the whole set{advice}")


def selected(catalog: Catalog, names: Names) -> list[str]:
    """Gives the tensors that `names` selects. It refuses one that is named exactly, and has no values to read."""
    chosen = catalog.select(names)
    literal = [name for name in names if isinstance(name, str)] if isinstance(names, list) else []
    valueless = [catalog.key(name) for name in literal if not catalog.spec(name).dtype.has_values]
    assembly.require_readable(catalog.reader, [(key, None) for key in valueless])
    return chosen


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
    **save_options: Unpack[ConversionKeywords],
) -> ConvertReport:
    """Streams a checkpoint into another format or store, verifying it on the way.

    In place, with the source as its own target, it keeps the structure, the plain values and a step's place in its
    run, and refuses to lose anything but what `names`, `rename` or `subtree` drops.

    Args:
        names: which tensors to keep, as for `load`.
        rename: old name to new name, as a dict or a function. A function may return None to leave a tensor out.
        dtype: the type for every float tensor but counts, such as Adam's step. A value that does not fit is an error.
        cast_names: limits that cast to some tensors, selected as by `names`.
        subtree: takes one branch for the whole, as for `load`.
        transform: `transform(name, array)` gives the array to store, before any cast. It is not called for strings.
        metadata: replaces the source's.
        save_options: `format`, `overwrite`, `durable`, `max_shard_size`, `compress` and `progress`, as for `save`.
    """
    with reporting("convert", locate_expanded(source), locate_expanded(target)):
        options = SaveOptions.from_keywords(save_options, ConversionKeywords)
        views.require_rename(rename)
        names, cast_names = listed(names), listed(cast_names)
        cast_to = None if dtype is None else casting.float_type(dtype, "dtype")
        if cast_names is not None and cast_to is None:
            raise InvalidArgumentError("cast_names limits a cast, so it needs dtype")
        if not (transform is None or callable(transform)):
            raise InvalidArgumentError(f"transform must be a function of a name and an array, not {transform!r}")
        extras, plan = new_metadata(metadata), plan_for(target, options)

    def attempt() -> ConvertReport:
        with contextlib.ExitStack() as opened:
            whole = opened.enter_context(Catalog(source, plain_names=plain_names, optimizer_slots=optimizer_slots))
            with reporting("convert", whole.path, plan.location):
                if names is None:
                    require_whole(whole.reader, ", or select this shard's tensors with names (--filter)")
                is_in_place = in_place.replaces(plan, whole.reader)
            catalog = views.below(whole, subtree)
            new_names = views.new_names(catalog, selected(catalog, names), rename)
            changes: list[Change] = []
            if transform:
                changes.append(opened.enter_context(Transformed(transform, whole.path, plan.format)))
            if cast_to:
                changes.append(Cast(catalog, cast_to, set(catalog.select(cast_names))))
            conversion = Conversion(whole, subtree, plan, new_names)
            if is_in_place:
                conversion.replace(whole, names)
            return conversion.write(conversion.tensors(changes), extras)

    return rereading(attempt)


class Conversion:
    """What a new checkpoint takes from a source, and what it leaves out. `convert`, `average` and `export` share it.

    `new_names` has the selected tensors, by their names within the `subtree`. With `tensors_only`, the result is flat,
    and has no side files.
    """

    def __init__(
        self, whole: Catalog, subtree: str | None, plan: Plan, new_names: dict[str, Any], *, tensors_only: bool = False
    ) -> None:
        self._whole, self._subtree, self.plan, self._tensors_only = whole, subtree, plan, tensors_only
        self._catalog = catalog = views.below(whole, subtree)
        self._shown = {key: name for name, key in catalog.keys.items()}
        self._kept: dict[str, str] = {}  # the new name for each key
        self._unselected: dict[str, str] = {}
        self._unfit: dict[str, str] = {}  # selected, but of no use in the result; and why
        self._in_place: Extras = {}  # what the result takes from the checkpoint that it replaces
        self._is_in_place = self._changes_values = False
        self._sort_tensors(new_names)
        file_keys = set(catalog.files.values())
        stored = {key: key for key in catalog.reader.specs if key != GRAPH_NAME and key not in file_keys}
        names = self._shown if catalog.is_narrowed else stored
        self._is_whole = not tensors_only and all(self._kept.get(key) == name for key, name in names.items())
        self._tree: Tree = catalog.tree if self._is_whole else structure.ABSENT  # the result's, unless it is flat
        self._dropped_values = set() if self._is_whole else set(catalog.plain_values())

    def _sort_tensors(self, new_names: dict[str, Any]) -> None:
        reader, file_keys = self._catalog.reader, set(self._catalog.files.values())
        for key, (dtype, _, _) in reader.specs.items():
            name = self._shown.get(key, key)
            if key in file_keys:
                continue
            if key not in self._shown or new_names.get(name) is None:
                self._unselected[name] = "not selected"
            elif dtype in MAY_BE_LEFT_OUT:
                self._unfit[name] = f"{dtype} tensors have no array form"
            elif key == GRAPH_NAME and not self.plan.format.holds(dtype):
                self._unfit[name] = "only TensorFlow's own format has an object graph"
            else:
                self._kept[key] = new_names[name]

    def replace(self, old: Catalog, names: Names) -> None:
        """Prepares to write over `old`, which is the source or another checkpoint that is being read.

        It refuses to lose what has no copy.
        """
        catalog, reader = self._catalog, self._catalog.reader
        with reporting("convert", old.path, self.plan.location):
            if old.reader.extras.get("run", {}).get("published") and is_step_name(old.reader.location.name):
                raise FailedPreconditionError("it is published, and later patches may need it: give another target")
            unreadable = [self._shown[key] for key in self._kept if key in reader.unreadable]
            lost = list(dict.fromkeys([*self._unfit, *unreadable, *old.reader.unlisted, *old.reader.left_out]))
            if names is None and not catalog.is_narrowed and GRAPH_NAME in reader.specs.keys() - self._shown:
                lost.append(GRAPH_NAME)  # plain names have no place for it
            in_place.require_none(lost)
            if not (self._is_whole or self._tensors_only):
                self._dropped_values = in_place.dropped_values(catalog, self._kept, names)
                self._tree = in_place.remaining_tree(catalog, self._kept, self._dropped_values)
        self._is_in_place = True
        self._in_place = {key: old.reader.extras[key] for key in ("run",) if key in old.reader.extras}
        self.plan.late_extras = functools.partial(in_place.require_current, old.reader)

    def _extras(self) -> Extras:
        extras = self._catalog.reader.extras
        carried = {key: extras[key] for key in ("metadata",) if key in extras} | self._in_place
        if not self._tensors_only and (models := self._catalog.model_records(self._subtree)):
            shown = {self._shown[key]: new for key, new in self._kept.items()}
            carried[hugging_face.KEY] = models if self._is_whole else hugging_face.records_after(models, shown)
        if self._is_whole and not self._catalog.is_narrowed:
            carried |= {key: extras[key] for key in _OF_THE_TREE if key in extras}
        elif self._tree is not structure.ABSENT:
            if self._subtree is None:
                carried |= self._incomplete()
            carried |= _extras_of(self._catalog, self._tree, self._kept)
        return carried

    def _incomplete(self) -> Extras:
        """Where the tree has lost something, now or earlier, by the two outermost keys."""
        found = {key: dict.fromkeys(inner) for key, inner in self._catalog.reader.extras.get("incomplete", {}).items()}
        for path, leaf in structure.leaves(self._catalog.tree):
            is_lost = (
                leaf.name not in self._kept if isinstance(leaf, Ref) else structure.join(path) in self._dropped_values
            )
            if is_lost and path[1:] and isinstance(path[0], str):
                found.setdefault(path[0], {})[path[1] if isinstance(path[1], str) else None] = None
        return {"incomplete": {key: list(inner) for key, inner in found.items()}} if found else {}

    def _values_outside_subtree(self) -> list[str]:
        if (subtree := self._subtree) is None:
            return []
        subtree = subtree.removesuffix("/").removesuffix(".")
        starts = (f"{subtree}/", f"{subtree}.")
        return [name for name in self._whole.plain_values() if name != subtree and not name.startswith(starts)]

    def left_out(self) -> dict[str, str]:
        """Gives every tensor, plain value, object and asset of the source that the result lacks, and why."""
        why = "a plain value, and the result is flat" if self._tree is structure.ABSENT else "not selected"
        values = {name: why for name in self._catalog.plain_values() if name in self._dropped_values}
        outside = dict.fromkeys(self._values_outside_subtree(), "not selected")
        reader = self._catalog.reader
        assets = dict.fromkeys(reader.members_in(Role.ASSET), "a file in the source's zip, which holds no tensor")
        return assets | self._unselected | self._unfit | outside | values | reader.left_out

    def tensors(self, changes: Sequence[Change]) -> list[Tensor]:
        """Gives the result's tensors, changed and under their new names. Their values are read as they are written."""
        catalog, reader, plan = self._catalog, self._catalog.reader, self.plan
        with reporting("convert", catalog.path, plan.location):
            file_keys = [] if self._tensors_only else catalog.files.values()
            _check_new_names([*self._kept.values(), *file_keys], plan.format)
        assembly.require_readable(reader, [(key, None) for key in self._kept])
        # A change may look at a scalar now, which must not fetch its neighbours twice.
        scalars = {key: None for key in self._kept if changes and casting.may_be_count(*reader.specs[key][:2])}
        early, late = Streams(reader, scalars), Streams(reader, [key for key in self._kept if key not in scalars])
        tensors, self._changes_values = [], bool(changes)
        for key, name in self._kept.items():
            streams = early if key in scalars else late
            tensor = Tensor(name, *reader.specs[key], functools.partial(streams.chunks, key))
            for change in changes:
                tensor = change.apply(self._shown[key], tensor)
            kind = tensor.dtype if plan.format.holds(tensor.dtype) else tensor.dtype.plain
            with reporting("convert", catalog.path, plan.location):
                require_held(key, kind, plan.format)
            tensors.append(tensor._replace(dtype=kind))
        return tensors

    def _add_side_files(self, report: ConvertReport) -> None:
        """Adds the source's side files to the plan.

        A file whose weights are the source's tensors gets the result's. If those no longer fit it, it goes.
        """
        files, reader, plan = self._catalog.files, self._catalog.reader, self.plan
        specs = {tensor.name: Spec(*tensor[1:4]) for tensor in plan.tensors}
        headers = {name: files.header(name) for name in files.weights}
        # A header that we wrote has the checksums of the old values.
        still_fit = all(
            file.header_size
            and not (self._changes_values and is_ours(headers[name].tobytes()))
            and all(self._kept.get(key) == key and specs[key] == reader.specs[key] for key in file.keys)
            for name, file in files.weights.items()
        )
        stale: list[str] = []
        if not still_fit:  # a `pytorch_model.bin` that was beside them would now stand for the tensors, so it goes too
            headers, stale = {}, list(filter(model_folder.is_own_weights, files))
        if self._is_in_place:
            with reporting("convert", self._catalog.path, plan.location):
                in_place.require_none(sorted(set(stale) - files.of_tensors()), "give another target")
        report.left_out.update(dict.fromkeys(stale, "a side file, whose place the tensors take"))
        kept = {name: key for name, key in files.items() if name not in stale}
        whole = [key for name, key in kept.items() if name not in headers]
        assembly.require_readable(reader, [(key, None) for key in whole])
        streams = Streams(reader, whole)
        plan.tensors += [Tensor(kept[name], *bytes_spec(len(header)), header) for name, header in headers.items()]
        plan.tensors += [Tensor(key, *reader.specs[key], functools.partial(streams.chunks, key)) for key in whole]
        if kept:
            plan.extras |= {"files": kept, "version": FORMAT_VERSION}
        if headers:
            plan.extras["parts"] = {name: list(files.weights[name].keys) for name in headers}

    def write(self, tensors: list[Tensor], more_extras: Extras) -> ConvertReport:
        """Commits what `tensors` gave, or what has been made of that."""
        plan = self.plan
        plan.extras, plan.tensors = self._extras() | more_extras, list(tensors)
        report = ConvertReport([tensor.name for tensor in tensors], self.left_out(), [])
        if not self._tensors_only:
            self._add_side_files(report)
        report.files.extend(map(str, write_alone(plan)))
        if self._unfit:
            warn(f"{self._catalog.path}: left out {some(list(self._unfit))}, which {plan.format.name} cannot take")
        return report
