"""Turns a user's state into the tensors that a format writes. Whatever cannot be stored is refused here."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from filesystems.errors import InvalidArgumentError

from .. import formats
from ..core import boxes, dtypes, kinds, limits, structure
from ..core.boxes import Shape
from ..core.columns import rows_of
from ..core.dtypes import STRING, Array, DType
from ..core.holders import Fit, Holder
from ..core.staging import DeviceData
from ..core.structure import Path, Ref, Tree, Typed
from ..core.tensors import BLOCK_BYTES, Data, Tensor, in_blocks
from ..formats.bundle import object_graph
from ..formats.shared.base import WritableFormat
from ..formats.shared.extras import FORMAT_VERSION, Extras, extras_of_tree
from ..frameworks import adapters, attributes, hugging_face, objects
from ..frameworks.base import Fetcher, Part


class GroupNotes(NamedTuple):
    """What rank 0 must know of a rank's state, beyond what is stored."""

    buffers: Collection[str] = ()  # the tensors that replicas may differ in
    # Where each object's state begins, and whether all ranks must have the same keys in it.
    objects: Mapping[str, bool] = {}
    ties: Mapping[str, str] = {}  # as in the extras. They hold only if all ranks have them, so no tensor is left out
    unheld: Sequence[str] = ()  # the tensors of which this rank has no part


class Flat(NamedTuple):
    """A flattened state: its tensors, and the extras from which a load makes the state again."""

    tensors: list[Tensor]
    extras: Extras
    dask_arrays: dict[str, Any]  # those among `tensors` that workers can write
    notes: GroupNotes = GroupNotes()


class _Leaf(NamedTuple):
    path: Path
    ref: Ref
    value: Any


def require_held(name: str, dtype: DType, format: WritableFormat) -> None:
    """Refuses a tensor whose dtype the format cannot hold, and names the formats that can."""
    if not format.holds(dtype):
        others = [other for other, each in formats.WRITABLE.items() if each.holds(dtype)]
        advice = f"{' or '.join(others)} can" if others else "no format can"
        raise InvalidArgumentError(f"tensor {name!r} has dtype {dtype}, which {format.name} cannot hold; {advice}")


def _as_strings(array: Array, ref: Ref) -> Array:
    """Turns text or bytes into an object array of bytes. `ref` learns what to turn them back into."""
    items = array.ravel().tolist()
    types = set(map(type, items))
    if types and all(issubclass(kind, str) for kind in types):
        items = [item.encode("utf-8", "surrogatepass") for item in items]
        ref.text = "str"
    elif not all(issubclass(kind, bytes) for kind in types):
        found = ", ".join(sorted(kind.__name__ for kind in types))
        raise InvalidArgumentError(f"is an object array of {found}; only all bytes or all str can be stored")
    if array.dtype.kind != "O":
        ref.text = "T" if array.dtype.kind == "T" else array.dtype.str
    strings = np.empty(len(items), object)
    strings[:] = items
    return strings.reshape(array.shape)


def _joined(parts: list[Part], shape: Shape, dtype: DType) -> Iterator[Array]:
    """The whole of a sharded array, block by block, from its parts."""
    for block in boxes.blocks(shape, dtype.itemsize, BLOCK_BYTES):
        out = np.empty(boxes.shape_of(block), dtype.storage)
        for box, values in parts:
            if shared := boxes.overlap(block, box or boxes.whole(shape)):
                out[boxes.as_index(shared.in_result)] = values[boxes.as_index(shared.in_box)].view(dtype.storage)
        yield out


def _fetched(values: Fetcher, shape: Shape, dtype: DType) -> Data:
    chunks = functools.partial(in_blocks, values, shape, dtype)
    return DeviceData(chunks, values.source) if values.source else chunks


def _tensor(name: str, dtype: DType, shape: Shape, part: Part) -> Tensor:
    box, values = part
    own = shape if box is None else boxes.shape_of(box)
    nbytes = sum(map(len, values.ravel().tolist())) if dtype is STRING else math.prod(own) * dtype.itemsize
    data = values if isinstance(values, np.ndarray) else _fetched(values, own, dtype)
    return Tensor(name, dtype, shape, nbytes, data, None if box is None or own == shape else boxes.to_cut(box, shape))


def tensors_of(ref: Ref, value: Any, format: WritableFormat, in_slices: bool) -> list[Tensor]:
    """The tensors that store one array: a whole one, or with `in_slices` one for each part that this process has."""
    framework = adapters.of(value)
    if framework is None:
        advice = "leave it out, or give its class to register_type"
        advice = "save its state_dict(), as it has no load_state_dict" if hasattr(value, "state_dict") else advice
        raise InvalidArgumentError(f"is a {type(value).__name__}, which cannot be stored: {advice}")
    dtype, shape = framework.describe(value)
    parts = framework.parts(value)
    if dtype is STRING or (dtype.storage.kind in "SUT" and not format.holds(dtype)):
        dtype, parts = STRING, [Part(box, _as_strings(values, ref)) for box, values in parts]
    if 0 in shape:
        return [Tensor(ref.name, dtype, shape, 0, np.empty(shape, dtype.storage))]
    parts = [part for part in parts if part.box is None or boxes.volume(part.box)]
    if in_slices or (len(parts) == 1 and parts[0].box in (None, boxes.whole(shape))):
        return [_tensor(ref.name, dtype, shape, part) for part in parts]
    if not boxes.tiles([box or boxes.whole(shape) for box, _ in parts], shape):
        raise InvalidArgumentError("is only partly held by this process: save it from every process, with group=")
    nbytes = math.prod(shape) * dtype.itemsize
    return [Tensor(ref.name, dtype, shape, nbytes, functools.partial(_joined, parts, shape, dtype))]


class _StateCollector:
    """Gives each object's state, and afterwards notes which stored tensors the optimizers and the attributes share."""

    def __init__(self) -> None:
        self._borrowing: list[tuple[Sequence[Any], list[Tree]]] = []  # some arrays, and the notes that they are to get
        self._lenders: list[tuple[Path, Holder, Any]] = []
        self._attribute_notes: dict[Path, Tree] = {}

    def state_of(self, path: Path, value: Any) -> Any:
        """Gives what is to be stored for a value: an object's state, or else the value, with any attributes."""
        try:
            holder = objects.holder_of(value)
            state = holder.state(value) if holder else value
            if holder is None or holder.goes_by_items:
                if (whole := attributes.added_to(state, value)) is not state:
                    self._attribute_notes[path] = whole.notes
                return whole
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{structure.join(path)!r} {error}") from error
        self._lenders.append((path, holder, value))
        if arrays := holder.borrowed(value):
            state = Typed(kinds.STATE_DICT, state, [])
            self._borrowing.append((arrays, state.notes))
        return state

    def for_group(self, found: list[_Leaf], ties: dict[str, str]) -> GroupNotes:
        """Notes which tensors are buffers, and where each object's state begins, for a group's save."""
        paths = {(*path, key) for path, holder, value in self._lenders for key in holder.buffers(value)}
        buffers = {leaf.ref.name for leaf in found if leaf.path in paths}
        are_whole = {
            structure.join(path) if path else "": not holder.may_differ_in_keys
            for path, holder, _ in self._lenders
            if holder.fit is not Fit.OPEN  # which is as a plain dict
        }
        return GroupNotes(buffers | _batch_norm_statistics([leaf.ref.name for leaf in found]), are_whole, ties)

    def models(self) -> Extras:
        return hugging_face.extras_of({structure.join(path) if path else "": value for path, _, value in self._lenders})

    def note_shared(self, found: list[_Leaf]) -> None:
        if self._attribute_notes:
            attributes.note_shared(self._attribute_notes, [(leaf.path, leaf.value) for leaf in found])

    def note_borrowed(self, found: list[_Leaf]) -> None:
        """Notes in each optimizer's state under which names its parameters are stored."""
        if not self._borrowing:
            return
        at = {leaf.path: leaf.ref.name for leaf in found}
        stored = [(leaf.value, leaf.ref.name) for leaf in found]
        for path, holder, value in self._lenders:
            stored += [(array, at[*path, key]) for key, array in holder.lent(value).items() if (*path, key) in at]
        keys: dict[Hashable, set[str]] = {}
        for array, key in stored:
            keys.setdefault(adapters.label_of(array), set()).add(key)
        for arrays, notes in self._borrowing:
            for array in arrays:
                notes.append(None)
                with contextlib.suppress(InvalidArgumentError):  # as for a lazy layer's
                    if framework := adapters.of(array):
                        own = sorted(keys.get(adapters.label_of(array), ()))
                        notes[-1] = kinds.Borrowed(own, *framework.describe(array)).as_note()


def _batch_norm_statistics(names: Collection[str]) -> set[str]:
    """The names of batch norm's buffers. A state dict does not mark them, but torch's have three known names."""
    layers = [name.removesuffix("num_batches_tracked") for name in names if name.endswith("num_batches_tracked")]
    return {layer + end for layer in layers for end in ("running_mean", "running_var", "num_batches_tracked")}


def _plain_arrays(state: Any, format: WritableFormat) -> list[Tensor] | None:
    """A short way for the commonest state: a flat dict of NumPy arrays of types that the format holds as they are."""
    if type(state) is not dict or {*map(type, state.values())} != {np.ndarray} or {*map(type, state)} != {str}:
        return None
    known = {dtype: dtypes.of_numpy(dtype) for dtype in {array.dtype for array in state.values()}}
    are_held = all(dtype.is_raw and format.holds(dtype) for dtype in known.values())
    if not are_held or format.reserved_names & state.keys():
        return None
    return rows_of(Tensor, [(name, known[a.dtype], a.shape, a.nbytes, a, None) for name, a in state.items()])


def _name_as_objects(found: list[_Leaf], is_flat: bool) -> Tensor:
    """Gives the leaves TensorFlow's keys, and returns the graph."""
    paths = [str(path[0]).split("/") if is_flat else list(map(str, path or [ref.name])) for path, ref, _ in found]
    for path, (_, ref, _) in zip(paths, found, strict=True):
        if ref.name == object_graph.GRAPH_NAME:
            raise InvalidArgumentError("the state has an object graph already: save it without object_graph=True")
        ref.name = object_graph.key_for(path)
    graph = object_graph.encode_graph(paths)
    return Tensor(object_graph.GRAPH_NAME, STRING, (), len(graph), np.array(graph, object))


class _Ties:
    """Tensors that are one and the same memory. Equal values are not enough: other readers tie only what they know."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        self._names: dict[Hashable, list[str]] = {}

    def is_tied(self, value: Any, tensor: Tensor) -> bool:
        """Notes a tensor, and says whether an earlier one is the same memory. `found` then has that one's name."""
        if not (tensor.nbytes and tensor.dtype.is_raw and (framework := adapters.of(value))):
            return False
        names = self._names.setdefault((framework.identity(value) or id(value), tensor.dtype, tensor.shape), [])
        if len(names) == limits.TIES:
            names.clear()
        names.append(tensor.name)
        is_tied = len(names) > 1
        if is_tied:
            self.found[tensor.name] = names[0]
        return is_tied


def flatten(
    state: Any, format: WritableFormat, *, with_graph: bool = False, in_slices: bool = False, with_ties: bool = False
) -> Flat:
    """Takes a state apart into tensors, and the extras that describe its structure.

    `with_graph` adds TensorFlow's object graph, and `with_ties` stores tied weights once. `in_slices` keeps the parts
    of a sharded array apart, for a save by many processes.
    """
    if not (with_graph or with_ties) and (plain := _plain_arrays(state, format)) is not None:
        format.check_names(state)
        return Flat(plain, {}, {}, GroupNotes(_batch_norm_statistics(state) if in_slices else ()))
    found: list[_Leaf] = []

    def note(path: Path, value: Any) -> Ref:
        ref = Ref(structure.join(path))
        found.append(_Leaf(path, ref, value))
        return ref

    collector = _StateCollector()
    tree = structure.take_apart(state, note, collector.state_of)
    items = structure.bare(tree)
    is_a_dict = isinstance(state, Mapping) and isinstance(items, dict)
    is_flat = is_a_dict and all(isinstance(key, str) and isinstance(node, Ref) for key, node in items.items())
    graph = [_name_as_objects(found, is_flat)] if with_graph else []
    structure.make_distinct([leaf.ref for leaf in found], format.reserved_names)
    format.check_names([leaf.ref.name for leaf in found])
    collector.note_borrowed(found)
    collector.note_shared(found)
    flat = Flat([], {}, {})
    origins, ties = {}, _Ties()
    for path, ref, value in found:
        try:
            tensors = tensors_of(ref, value, format, in_slices)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{structure.join(path)!r} {error}") from error
        for tensor in tensors:
            require_held(structure.join(path), tensor.dtype, format)
        is_tied = with_ties and bool(tensors) and ties.is_tied(value, tensors[0])
        if in_slices or not is_tied:
            flat.tensors.extend(tensors)
        origins[ref] = origin = getattr(adapters.of(value), "name", "")
        if origin == "dask" and tensors[0].nbytes:
            flat.dask_arrays[ref.name] = value
    flat.tensors.extend(graph)
    is_flat = is_flat and not graph and not any(ref.text or (ref.name,) != path for path, ref, _ in found)
    if not is_flat:
        # A framework that all its arrays share is stored once. Only an array of another stores its own.
        others = set(origins.values()) - {"numpy", "dask"}
        if len(others) == 1:
            flat.extras["framework"] = min(others)
        for ref, origin in origins.items():
            ref.origin = origin if others and origin != flat.extras.get("framework") else None
    flat.extras.update(extras_of_tree(tree, is_flat=is_flat) | collector.models())
    if with_ties:
        flat.extras["order"] = [leaf.ref.name for leaf in found]
    if in_slices:
        held = {tensor.name for tensor in flat.tensors}
        unheld = [leaf.ref.name for leaf in found if leaf.ref.name not in held]
        return flat._replace(notes=collector.for_group(found, ties.found)._replace(unheld=unheld))
    if ties.found:
        flat.extras.update(ties=ties.found, version=FORMAT_VERSION)
    return flat
