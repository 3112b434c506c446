"""Finds everything in which two checkpoints differ, and whatever could not be compared. Start at `compare`."""

from __future__ import annotations

import functools
import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from filesystems.internal import Meter, Progress, format_size, reporting

from ..core import kinds, structure
from ..core.structure import Path, Tree, Typed
from ..core.tensors import BLOCK_BYTES
from ..formats.bundle.reader import BundleReader
from ..formats.others import keras
from ..formats.shared.other_members import Role
from ..formats.shared.reader import Extent, Reader
from ..formats.shared.region import Region
from ..read.catalog import Catalog, Names
from ..read.ranges import read_exactly
from ..read.streaming import Streams
from . import analysis

_ABSENT = "(absent)"
_ROOT = "(the state)"

Change = dict[str, Any]


def _picked(items: Mapping[str, Any], patterns: Any) -> dict[str, Any]:
    """Gives the items whose names the command's patterns match, or all if there are no patterns."""
    return {name: item for name, item in items.items() if not patterns or any(re.search(p, name) for p in patterns)}


def _compared_members(reader: Reader) -> dict[str, list[str]]:
    """Each asset of a zip, and its code as a whole."""
    groups = {name: [name] for name in reader.members_in(Role.ASSET)}
    code = reader.members_in(Role.CODE)
    return groups | {"code/": code} if code else groups


def _member_texts(reader: Reader, patterns: Names) -> dict[str, str]:
    texts = {}
    for name, members in _picked(_compared_members(reader), patterns).items():
        digests = {digest for member in members for digest in reader.member_digests(member)}
        texts[name] = f"content {hashlib.sha256(b''.join(sorted(digests))).hexdigest()[:16]}"
    return texts


def _tensor_keys(catalog: Catalog) -> dict[str, str]:
    """Gives the key for each tensor's name, without the other members that an npz lists among its tensors."""
    return {name: key for name, key in catalog.keys.items() if key not in catalog.reader.other_members}


def selects_any(catalog: Catalog, patterns: Names) -> bool:
    """Tells whether the patterns match a tensor, a plain value, a file or a constant of this checkpoint."""
    tables = (catalog.keys, catalog.plain_values(), catalog.files, catalog.reader.graph_constants)
    return any(_picked(items, patterns) for items in (*tables, _compared_members(catalog.reader)))


def _changed_texts(old: dict[str, str], new: dict[str, str]) -> list[Change]:
    pairs = {name: [old.get(name, _ABSENT), new.get(name, _ABSENT)] for name in old | new}
    return [{"name": name, "values": pair} for name, pair in pairs.items() if pair[0] != pair[1]]


def _plain_texts(catalog: Catalog) -> dict[str, str]:
    return {name: repr(value) for name, value in catalog.plain_values().items()}


def _metadata_texts(catalog: Catalog) -> dict[str, str]:
    metadata = catalog.metadata()
    if metadata.get("format") == "pt":  # which every safetensors file that we write has, for transformers
        del metadata["format"]
    return {str(key): repr(keras.comparable(key, value)) for key, value in metadata.items()}


def _types_in(node: Tree, path: Path = ()) -> Iterator[tuple[str, str]]:
    """The nodes that load as objects of a class of their own, such as a set or a date."""
    if isinstance(node, Typed):
        if node.kind not in kinds.HARMLESS_TO_IGNORE:
            yield structure.join(path), node.kind if node.notes is None else f"{node.kind}({node.notes!r})"
        yield from _types_in(node.content, path)
    elif isinstance(node, dict | list | tuple):
        for key, item in structure.children(node) or ():
            yield from _types_in(item, (*path, key))


def _type_texts(catalog: Catalog) -> dict[str, str]:
    return dict(_types_in(catalog.tree)) if "types" in catalog.reader.extras else {}


def _containers_in(node: Tree, path: Path = ()) -> Iterator[tuple[str, Any]]:
    node = structure.bare(node)
    if isinstance(node, dict | list | tuple):
        yield structure.join(path) if path else _ROOT, node
        for key, item in structure.children(node) or ():
            yield from _containers_in(item, (*path, key))


def _changed_containers(a: Catalog, b: Catalog) -> Iterator[Change]:
    """What the leaves' names do not show: a list for a tuple, the key 0 for "0", or an empty dict more.

    Any other container that only one side has is no difference, so that a flat copy of a nested state is the same.
    """
    old, new = (dict(_containers_in(catalog.tree)) for catalog in (a, b))
    for name in old | new:
        pair = old.get(name), new.get(name)
        texts = [_ABSENT if each is None else type(each).__name__ for each in pair]
        if texts[0] != texts[1] and (_ABSENT not in texts or not any(pair)):
            yield {"name": name, "values": texts}
        elif texts == ["dict", "dict"]:
            old_keys, new_keys = ({str(key): f"key {key!r}" for key in each[name]} for each in (old, new))
            for key, text in old_keys.items():
                if new_keys.get(key, text) != text:
                    yield {"name": key if name == _ROOT else f"{name}/{key}", "values": [text, new_keys[key]]}


def _changed_types(a: Catalog, b: Catalog, patterns: Names) -> list[Change]:
    changes = [*_changed_containers(a, b), *_changed_texts(_type_texts(a), _type_texts(b))]
    return list(_picked({change["name"]: change for change in changes}, patterns).values())


def _constant_texts(catalog: Catalog) -> dict[str, str]:
    region_of = functools.cache(lambda number: Region(catalog.reader.file(number)))
    texts = {}
    with reporting("read", catalog.path):
        for name, extents in catalog.reader.graph_constants.items():
            digest = hashlib.sha256()
            for extent in extents:
                region_of(extent.file).seek(extent.offset)
                digest.update(region_of(extent.file).take(extent.size))
            texts[name] = f"constant with SHA-256 {digest.hexdigest()[:16]}"
    return texts


def _files_beside_tensors(catalog: Catalog) -> dict[str, str]:
    """Gives the side files, less the weights that are compared as tensors. As files they would fail any tolerance."""
    of_tensors = catalog.files.of_tensors()
    return {name: key for name, key in catalog.files.items() if name not in of_tensors}


def _changed_files(a: Catalog, b: Catalog, patterns: Names) -> list[Change]:
    old, new = (_picked(_files_beside_tensors(catalog), patterns) for catalog in (a, b))
    old_bytes, new_bytes = a.files.streams(old), b.files.streams(new)
    changed = []
    for name in old | new:
        sizes = [each.files.size(name) if name in files else None for each, files in ((a, old), (b, new))]
        texts = [_ABSENT if size is None else format_size(size) for size in sizes]
        if sizes[0] == sizes[1]:
            if not analysis.differ_in_bytes(old_bytes[name], new_bytes[name]):
                continue
            texts[1] += " of other bytes"
        changed.append({"name": name, "values": texts})
    return changed


def _stored_runs(reader: Reader) -> dict[str, list[Extent]]:
    """Where the bytes of each tensor lie, if the format says so even of one that has no array form."""
    if not isinstance(reader, BundleReader):
        return {key: [extent] for key, extent in (reader.extents | reader.encoded).items()}
    runs: dict[str, list[Extent]] = {}
    for number, entries in enumerate(reader.entries()):
        for entry in entries:
            runs.setdefault(entry.name, []).append(Extent(number, entry.offset, entry.size))
    return runs


def _stored_bytes(reader: Reader, key: str, runs: list[Extent]) -> Iterator[Any]:
    for run in runs:
        reader.require_present(key, run)
        for start in range(0, run.size, BLOCK_BYTES):
            block = np.empty(min(BLOCK_BYTES, run.size - start), np.uint8)
            read_exactly(reader, key, run.file, run.offset + start, [block], len(block))
            yield block


def _compare_packed(a: Catalog, b: Catalog, names: list[str]) -> tuple[list[Change], list[str]]:
    """For tensors without an array form: those whose types or bytes differ, and those whose bytes cannot be found."""
    old_runs, new_runs = (_stored_runs(catalog.reader) if names else {} for catalog in (a, b))
    changed, unread = [], []
    for name in names:
        old, new, old_key, new_key = a.spec(name), b.spec(name), a.key(name), b.key(name)
        if (old.dtype.name, old.nbytes) == (new.dtype.name, new.nbytes):
            if old_key not in old_runs or new_key not in new_runs:
                unread.append(name)
                continue
            old_bytes = _stored_bytes(a.reader, old_key, old_runs[old_key])
            if not analysis.differ_in_bytes(old_bytes, _stored_bytes(b.reader, new_key, new_runs[new_key])):
                continue
        change = {"name": name, "dtypes": [old.dtype.name, new.dtype.name], "differing": None}
        changed.append(change | {"of": math.prod(old.shape), "largest": None, "at": None})
    return changed, unread


def _compare_values(a: Catalog, b: Catalog, names: list[str], atol: float, rtol: float, bar: Progress) -> list[Change]:
    """The tensors that changed, the largest difference first."""
    old_values, new_values = (Streams(catalog.reader, map(catalog.key, names)) for catalog in (a, b))
    changed: list[Change] = []
    with Meter(bar, sum(a.spec(name).nbytes for name in names)) as meter:
        for name in names:
            old, new = a.spec(name), b.spec(name)
            if old.dtype is not new.dtype:  # or their bits can be compared
                for catalog, spec in ((a, old), (b, new)):
                    catalog.require_types([name], [spec.dtype])
            chunks = old_values.chunks(a.key(name)), new_values.chunks(b.key(name))
            found = analysis.difference(*chunks, (old.dtype, new.dtype), atol, rtol)
            # With a tolerance, the question is about values, and a cast is no difference.
            if found.count or (old.dtype.plain is not new.dtype.plain and not (atol or rtol)):
                at = None if found.at is None else list(map(int, np.unravel_index(found.at, old.shape)))
                change = {"name": name, "dtypes": [old.dtype.name, new.dtype.name], "differing": found.count}
                changed.append(change | {"of": math.prod(old.shape), "largest": found.largest, "at": at})
            meter.add(old.nbytes)
    return sorted(changed, key=lambda change: -(change["largest"] or 0))


def _passed_over(reader: Reader) -> list[str]:
    """What the reader has dropped. The names within it are unknown, so any pattern might match them."""
    return [name for name in reader.left_out if name not in reader.graph_constants] + reader.unlisted_shards()


def compare(a: Catalog, b: Catalog, patterns: Names, atol: float, rtol: float, progress: Progress) -> dict[str, Any]:
    """Gives the report of `tensorenv diff --json`. With `patterns`, it covers only the names that they match."""
    in_a, in_b = (_picked(_tensor_keys(catalog), patterns) for catalog in (a, b))
    shapes = {name: [a.spec(name).shape, b.spec(name).shape] for name in in_a if name in in_b}
    alike = [name for name, (old, new) in shapes.items() if old == new]
    packed = {name: None for name in alike if not all(each.spec(name).dtype.has_values for each in (a, b))}
    changed = _compare_values(a, b, [name for name in alike if name not in packed], atol, rtol, progress)
    changed_packed, unread = _compare_packed(a, b, list(packed))
    passed_over = _passed_over(a.reader) + _passed_over(b.reader)

    def changes_in(texts_of: Callable[[Catalog], dict[str, str]]) -> list[Change]:
        return _changed_texts(_picked(texts_of(a), patterns), _picked(texts_of(b), patterns))

    # Another format has a model's weights, and no graph to compare with.
    changed_constants = changes_in(_constant_texts) if a.reader.format == b.reader.format else []
    changed_members = _changed_texts(_member_texts(a.reader, patterns), _member_texts(b.reader, patterns))
    return {
        "removed": [name for name in in_a if name not in in_b],
        "added": [name for name in in_b if name not in in_a],
        "reshaped": [{"name": name, "shapes": pair} for name, pair in shapes.items() if pair[0] != pair[1]],
        "changed": changed + changed_packed,
        "values": changes_in(_plain_texts) + changed_constants,
        "types": _changed_types(a, b, patterns),
        "metadata": changes_in(_metadata_texts),
        "files": _changed_files(a, b, patterns) + changed_members,
        "same": len(alike) - len(changed) - len(changed_packed) - len(unread),
        "not_compared": sorted({*unread, *passed_over}),
    }
