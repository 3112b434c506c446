"""Reads Orbax: a directory of zarr arrays with `_METADATA` for their tree; a step of such items; or a run of steps.

This module finds the step and builds its tree. `arrays` reads one array, whose chunks `stores` finds.
"""

from __future__ import annotations

import re
from typing import Any

from filesystems import internal as fs
from filesystems.errors import DataLossError, InvalidArgumentError, NotFoundError, UnimplementedError
from filesystems.internal import Listing, Location, RandomAccessFile, parallel

from ....core import limits, structure
from ....core.notices import some
from ....core.structure import Path, Tree
from ...shared.base import START_BYTES
from ...shared.extras import parse_any_json, parse_json
from ...shared.reader import read_whole
from ...shared.trees import TreeFormat, TreeReader, file_below, malformed_as_damage, nested, stored_opaque
from .. import flax
from .arrays import find_array
from .stores import MANIFEST, Database, Files, Store

_OF_STEP, _OF_TREE, _AGGREGATE, _STRINGS = "_CHECKPOINT_METADATA", "_METADATA", "checkpoint", "_strings.json"
_OF_LATER_STEP = "orbax.checkpoint"
_JSON_ITEMS = ("metadata", "metrics", "data.json")
_TEXT_SUFFIXES = (".json", ".pbtxt", ".txt", ".yaml")  # such as a data iterator's state
_UNFINISHED, _COMMITTED = ".orbax-checkpoint-tmp", "commit_success.txt"
_PLACEHOLDER = "PLACEHOLDER://"
_EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": (), "NamedTuple": None}
_NUMBERED = re.compile(r"(|.*[-_])(\d{1,18})", re.S)
_STRING = "string"
_ONE_ARRAY = ".ArrayCheckpointHandler"
_RANDOM_KEYS = {"JaxRandomKeyCheckpointHandler": "jax_random_key", "NumpyRandomKeyCheckpointHandler": "np_random_key"}
_SEQUENCE_KEY = 1
_MOST_ITEMS = 20
_MOST_UNFINISHED = 5


def _has_tree(files: Any) -> bool:
    return any(name in files for name in (_OF_TREE, MANIFEST, _AGGREGATE))


def _is_array(entry: dict[str, Any]) -> bool:
    value = entry["value_metadata"]
    return value["value_type"] not in (*_EMPTY, _STRING) and not value.get("skip_deserialize")


class _Item:
    """One saved tree."""

    def __init__(self, reader: TreeReader, directory: Location, files: Any, is_finished: bool) -> None:
        self._reader, self._directory = reader, directory
        self._described = _json(reader, directory, _OF_TREE) if _OF_TREE in files else {}
        # Older releases omit a chunk of zeros. In an unfinished save, one that is not there may be yet to come.
        self._has_every_chunk = bool(self._described.get("store_array_data_equal_to_fill_value")) or not is_finished
        self._strings = _json(reader, directory, _STRINGS) if _STRINGS in files else {}
        # A tree of strings alone gets no database, whatever its metadata says.
        entries = self._described.get("tree_metadata", {}).values()
        has_arrays = not entries or any(map(_is_array, entries))
        has_database = MANIFEST in files or (self._described.get("use_ocdbt") and has_arrays)
        self._store: Store = Database(reader, directory) if has_database else Files(reader, directory)
        # Older releases kept the tree, and some or all of the values, in one msgpack.
        has_aggregate = _AGGREGATE in files
        self._aggregate = (
            flax.FORMAT.parse(reader, reader.number_of(directory.child(_AGGREGATE))) if has_aggregate else None
        )

    def _string(self, name: str) -> str | None:
        """Orbax uses the name as a JSON pointer, so each slash in it leads into another object."""
        node = self._strings
        for step in name.split("/"):
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return next((each for each in (node, self._strings.get(name)) if isinstance(each, str)), None)

    def _stored(self, name: str, is_scalar: bool = False) -> Tree:
        if (string := self._string(name)) is not None:
            return string
        is_zarr3 = bool(self._described.get("use_zarr3"))
        try:
            array = find_array(self._reader, self._store, name, self._has_every_chunk, is_zarr3)
            if array is None:
                raise NotFoundError("its array is missing")
            stored = array.stored()
            if is_scalar and not stored.spec.shape and not stored.fault:
                item = array.item()
                if structure.is_plain(item):  # it was saved from a Python number, and comes back as one
                    return item
        except (DataLossError, NotFoundError) as error:
            return stored_opaque("lost", fault=error)
        return stored

    def _leaf(self, entry: dict[str, Any]) -> tuple[Path, Tree]:
        keys, value = entry["key_metadata"], entry["value_metadata"]
        path = tuple(int(key["key"]) if key["key_type"] == _SEQUENCE_KEY else str(key["key"]) for key in keys)
        if value["value_type"] in _EMPTY:
            return path, _EMPTY[value["value_type"]]
        if value.get("skip_deserialize"):
            node: Any = self._aggregate
            for key in path:
                node = node[int(key)] if isinstance(node, list) else node[str(key)]
            return path, node
        return path, self._stored(".".join(map(str, path)), value["value_type"] == "scalar")

    def _resolved(self, node: Tree) -> Tree:
        if isinstance(node, str) and node.startswith(_PLACEHOLDER):
            return self._stored(node.removeprefix(_PLACEHOLDER))
        if isinstance(node, dict):
            return {key: self._resolved(each) for key, each in node.items()}
        return list(map(self._resolved, node)) if isinstance(node, list) else node

    def tree(self) -> Tree:
        threads = parallel.for_requests(self._directory)
        if "tree_metadata" in self._described:
            leaves = parallel.mapped(self._leaf, list(self._described["tree_metadata"].values()), threads)
            return leaves[0][1] if len(leaves) == 1 and not leaves[0][0] else nested(leaves)
        if self._aggregate is not None:
            return self._resolved(self._aggregate)
        names = self._store.folders()  # with no record of the tree, the arrays keep their flat names
        return dict(zip(names, parallel.mapped(self._stored, names, threads), strict=True)) | self._strings


def _json(reader: TreeReader, directory: Location, name: str) -> Any:
    text = read_whole(reader.file(reader.number_of(directory.child(name))), limits.HEADER_BYTES)
    return parse_any_json(text, f"{directory.name}/{name}")


def _plain(value: Any, depth: int = 0) -> Any:
    """Gives a JSON value back, once it has checked that it is not nested too deep."""
    if depth > limits.NESTING - 2:
        raise limits.LimitError(f"its JSON is nested over {limits.NESTING} deep")
    for _, each in structure.children(value) or ():
        _plain(each, depth + 1)
    return value


def _files_in(directory: Location) -> Listing:
    """Lists a directory. A server that lists nothing is asked for each name that matters."""
    listing = fs.list_if_present(directory)
    if listing.files or listing.directories:
        return listing
    names = (_OF_STEP, _OF_TREE, MANIFEST, _AGGREGATE, _STRINGS, *_JSON_ITEMS)
    return Listing([name for name in names if fs.find(directory.child(name))], ())


def _saved_by(handler: str, reader: TreeReader, directory: Location, files: Any, is_finished: bool) -> Tree:
    """What that handler restores. The one for a single array wraps it in a dict to save it."""
    tree = _Item(reader, directory, files, is_finished).tree()
    is_wrapped = handler.endswith(_ONE_ARRAY) and isinstance(tree, dict) and len(tree) == 1
    return next(iter(tree.values())) if is_wrapped else tree


def _random_key(handler: str, reader: TreeReader, directory: Location, is_finished: bool) -> Tree:
    """A JAX key's data, or NumPy's state. Either is an item within the item."""
    place = directory.child(_RANDOM_KEYS[handler])
    inner_handler = _ONE_ARRAY if handler.startswith("Jax") else ""
    key = _saved_by(inner_handler, reader, place, _files_in(place).files, is_finished)
    return tuple(key) if isinstance(key, list) else key


def _step(reader: TreeReader, directory: Location) -> Tree:
    """Gives a step's tree: that of its only, unnamed item, or a dict of its items."""
    listing = _files_in(directory)
    described = _json(reader, directory, _OF_STEP) if _OF_STEP in listing.files else {}
    is_finished = described.get("commit_timestamp_nsecs", 0) is not None or _COMMITTED in listing.files
    if not is_finished:
        reader.notes.append("Orbax has not recorded that it finished saving this")
    for key in ("custom_metadata", "metrics"):
        if described.get(key):
            reader.metadata[key] = _plain(described[key])
    handlers = described.get("item_handlers")
    only_handler = handlers if isinstance(handlers, str) else ""
    if _has_tree(listing.files) or only_handler.endswith(_ONE_ARRAY):
        return _saved_by(only_handler, reader, directory, listing.files, is_finished)
    handlers = handlers if isinstance(handlers, dict) else {}
    items: dict[str, Tree] = {}
    for name in sorted({*listing.directories, *handlers}):
        place = file_below(directory, name)
        inner = _files_in(place)
        files, is_item = inner.files, name in handlers or not (handlers or name.startswith("."))
        handler = str(handlers.get(name))
        kind = handler.rpartition(".")[2]
        # Older releases wrote no metadata beside a single array.
        if _has_tree(files) or (handler.endswith(_ONE_ARRAY) and inner.directories):
            items[name] = _saved_by(handler, reader, place, files, is_finished)
        elif _RANDOM_KEYS.get(kind) in inner.directories:
            items[name] = _random_key(kind, reader, place, is_finished)
        elif text := next(filter(files.__contains__, _JSON_ITEMS), None):
            items[name] = _plain(_json(reader, place, text))
        elif not files and re.search("PyTree|Standard|Array", kind):
            items[name] = stored_opaque("lost", fault=NotFoundError("this item of the step is missing"))
        elif is_item and (inner.directories or not all(file.endswith(_TEXT_SUFFIXES) for file in files)):
            items[name] = stored_opaque("item", fault=UnimplementedError("it is neither a tree of arrays nor JSON"))
        elif files:
            reader.leave_out(f"the folder {name!r}", "it holds only text" if is_item else "it is no item of the step")
    if not items:
        raise DataLossError("it is an Orbax step with nothing in it")
    is_one_unnamed_tree = items.keys() - {"metrics"} == {"default"}  # Orbax's name for an item that was given none
    if is_one_unnamed_tree:
        if "metrics" in items:
            reader.metadata["metrics"] = items["metrics"]
        return items["default"]
    return items


def _latest_first(names: list[str]) -> list[str]:
    """Sorts the names that end in a step's number, latest first. There are none unless all begin alike."""
    matches = sorted(filter(None, map(_NUMBERED.fullmatch, names)), key=lambda match: -int(match[2]))
    return [match[0] for match in matches] if len({match[1] for match in matches}) == 1 else []


def _has_ended(step: Location, listing: Listing) -> bool:
    """Tells whether a step's save has finished.

    On an object store a step is written under its final name, and one of these two marks ends it.
    """
    if _COMMITTED in listing.files or _OF_STEP not in listing.files:
        return _COMMITTED in listing.files
    with RandomAccessFile(step.child(_OF_STEP)) as file:
        return bool(parse_json(read_whole(file, limits.HEADER_BYTES), str(file.location)).get("commit_timestamp_nsecs"))


class OrbaxFormat(TreeFormat):
    """An Orbax directory."""

    name = "orbax"
    usual_names = (_OF_STEP, _OF_TREE, MANIFEST, _OF_LATER_STEP)
    framework = "jax"

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        """Recognizes any of Orbax's own files, each of which stands for its directory."""
        name = file.location.name
        return name in self.usual_names or (name == _AGGREGATE and flax.FORMAT.recognizes(start, file))

    def within(self, directory: Location, listing: Listing) -> Location | None:
        """Finds the latest step of a run; or the one tree of an old step, which has no file of its own."""
        finished = [name for name in listing.directories if _UNFINISHED not in name]
        steps = [directory.child(name) for name in _latest_first(finished)[:_MOST_UNFINISHED]]
        listed = [(step, fs.list_if_present(step)) for step in steps]
        ended = next((each for each in listed if _has_ended(*each)), None)
        for step, inner in [ended] if ended else listed:
            if found := self._record_in(step, inner) or self._only_item(step, inner):
                return found
        is_step = directory.name[-1:].isdigit() or "default" in finished
        return self._only_item(directory, listing) if is_step else None

    def _record_in(self, directory: Location, listing: Listing) -> Location | None:
        if name := next(filter(listing.files.__contains__, self.usual_names), None):
            return directory.child(name)
        if _AGGREGATE not in listing.files:
            return None
        with RandomAccessFile(directory.child(_AGGREGATE)) as file:  # TensorFlow's state file has that name too
            return file.location if self.recognizes(bytes(file.read(0, START_BYTES)), file) else None

    def _only_item(self, step: Location, listing: Listing) -> Location | None:
        places = [step.child(name) for name in listing.directories[:_MOST_ITEMS]]
        records = list(filter(None, (self._record_in(place, fs.list_if_present(place)) for place in places)))
        if len(records) > 1:
            raise InvalidArgumentError(
                f"{step.name} holds several trees; give the path of one: {some([each.parent.name for each in records])}"
            )
        return records[0] if records else None

    def parse(self, reader: TreeReader, number: int) -> Tree:
        reader.location = directory = reader.record.location.parent
        if _UNFINISHED in directory.name:
            raise DataLossError("Orbax had not finished saving it")
        try:
            with malformed_as_damage("its metadata"):
                return _step(reader, directory)
        except NotFoundError as error:
            raise DataLossError(f"a part of its index is missing: {error.message}") from error


FORMAT = OrbaxFormat()
