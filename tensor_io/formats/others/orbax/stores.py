"""Finds zarr's keys where Orbax keeps them: as files, or in one OCDBT database."""

from __future__ import annotations

import urllib.parse
from typing import Any, NamedTuple, Protocol

from filesystems import internal as fs
from filesystems.errors import DataLossError
from filesystems.internal import Location, described, parallel

from ....core import limits
from ...shared.reader import Extent, read_whole
from ...shared.region import Region
from ...shared.trees import TreeReader, extra, file_below

MANIFEST = "manifest.ocdbt"


class Value(NamedTuple):
    """Where one key's bytes are."""

    extent: Extent
    inline: bytes | None = None  # a small one lies in the database's index, under its checksum

    def read(self, reader: TreeReader) -> bytes:
        """Gives the bytes, from the index or from their file."""
        if self.inline is not None:
            return self.inline
        return bytes(reader.file(self.extent.file).read(self.extent.offset, self.extent.size))


class Store(Protocol):
    """A map from zarr's keys to their values."""

    chunks: int  # how many its arrays have claimed so far

    def find(self, key: str) -> Value | None:
        """Gives where a key's value is, or None if there is no such key."""

    def folders(self) -> list[str]:
        """Lists the names that may be those of arrays, sorted."""


def key_below(name: str, key: str) -> str:
    """Gives the key of a part of the array `name`. An array that is the whole tree has no name."""
    return f"{name.removesuffix('/')}/{key}" if name else key


def in_memory(values: dict[str, bytes]) -> Any:
    """Makes a tensorstore store of these values.

    It sees only the bytes that we hand it, and so can reach no file or address.
    """
    store = extra("tensorstore", "orbax").KvStore.open({"driver": "memory"}).result()
    for key, value in values.items():
        store[key] = value
    return store


def reason(error: Exception) -> str:
    """Gives tensorstore's message, without its source locations and its spec."""
    return str(error).partition(" [")[0][:300]


class Files:
    """A `Store` in which each key is a file below a directory."""

    chunks = 0

    def __init__(self, reader: TreeReader, directory: Location) -> None:
        self._reader, self._directory = reader, directory

    def find(self, key: str) -> Value | None:
        location = file_below(self._directory, key)
        found = fs.find(location)
        return (
            Value(Extent(self._reader.number_of(location), 0, found.length))
            if found and not found.is_directory
            else None
        )

    def folders(self) -> list[str]:
        return sorted(fs.list_if_present(self._directory).directories)


class Database:
    """A `Store` in an OCDBT database. Its whole index, a B-tree, is read at once, level by level."""

    chunks = 0

    def __init__(self, reader: TreeReader, directory: Location) -> None:
        self._reader, self._directory = reader, directory
        self._values: dict[str, Value] = {}
        self._manifest = reader.number_of(directory.child(MANIFEST))
        manifest = read_whole(reader.file(self._manifest), limits.INDEX_BYTES)
        root = self._dump({MANIFEST: manifest}, None, self._manifest)["versions"][-1]["root"]
        level, seen = [(b"", root["location"])] if "location" in root else [], set[str]()
        while level:
            places = [place for _, place in level]
            expected = len(seen) + len(places)
            seen.update(places)
            if len(seen) != expected:
                raise DataLossError("its database holds a part of itself twice")
            nodes = parallel.mapped(self._node, places, parallel.for_requests(directory))
            level = [
                child for (prefix, _), node in zip(level, nodes, strict=True) for child in self._take(prefix, node)
            ]

    def _extent(self, place: str) -> Extent:
        _, base, path, offset, size = map(urllib.parse.unquote, place.split(":"))
        return Extent(self._reader.number_of(file_below(self._directory, base + path)), int(offset), int(size))

    def _dump(self, values: dict[str, bytes], place: str | None, number: int) -> Any:
        store = in_memory(values)
        try:
            return extra("tensorstore", "orbax").ocdbt.dump(store, place).result()
        except ValueError as error:
            raise described(DataLossError(reason(error)), "open", self._reader.data_files[number]) from error

    def _node(self, place: str) -> Any:
        """Reads one node of the tree. The places in a node are relative to the base of its own."""
        (number, offset, size, _), base = self._extent(place), place.split(":")[1]
        with fs.reporting("open", self._reader.data_files[number]):
            data = Region(self._reader.file(number), offset, size).take(size)
        return self._dump({urllib.parse.unquote(base) + "node": data}, f"btreenode:{base}:node:0:{size}", number)

    def _take(self, prefix: bytes, node: Any) -> list[tuple[bytes, str]]:
        """Notes a node's values, and gives the nodes below it."""
        children = []
        for entry in node["entries"]:
            key = (prefix + entry["key"]).decode(errors="surrogateescape")
            if "location" in entry:
                children.append((prefix + entry["subtree_common_prefix"], entry["location"]))
            elif (inline := entry.get("inline_value")) is not None:
                self._values[key] = Value(Extent(self._manifest, 0, len(inline)), inline)
            else:
                self._values[key] = Value(self._extent(entry["indirect_value"]))
        return children

    def find(self, key: str) -> Value | None:
        return self._values.get(key)

    def folders(self) -> list[str]:
        return sorted({key.rpartition("/")[0] for key in self._values if key.endswith(("/.zarray", "/zarr.json"))})
