"""Parses DCP's `.metadata`, which lists the chunks.

Each is a `torch.save` within a rank's file, or a tensor of a safetensors there.
"""

from __future__ import annotations

import functools
import io
import threading
from typing import Any, NamedTuple

from filesystems.errors import DataLossError, NotFoundError, UnimplementedError
from filesystems.internal import described, parallel, reporting

from ....core import boxes, limits
from ....core.boxes import Box, Shape
from ....core.dtypes import PACKED_F4, DType
from ....core.structure import Path, Tree
from ...safetensors.header import SIGN_BYTES, Header, is_header, read_header, slice_starts
from ...shared.reader import Extent, Piece, raw_spec, read_whole
from ...shared.region import Region
from ...shared.trees import Stored, TreeReader, file_below, nested, stored_opaque
from .. import pickles
from ..pickles import fields_of, name_of, text
from ..pytorch import containers
from ..pytorch.views import count, counts, dtype_named
from .keys import restore_keys
from .slices import in_values, piece_at

_WAY_ON = "load it with torch, and save it again"


class _Item(NamedTuple):
    extent: Extent
    start: Shape | None  # of a chunk within its tensor, as torch counts
    transforms: list[str]


class _Embedded(NamedTuple):
    """The safetensors within a rank's file."""

    header: Header
    starts: dict[str, Shape]


class _Parser:
    def __init__(self, reader: TreeReader) -> None:
        self._reader = reader
        number_of = functools.cache(lambda path: reader.number_of(file_below(reader.location, path)))
        fields = fields_of(pickles.load(io.BytesIO(read_whole(reader.record, limits.INDEX_BYTES))))
        self._described = fields_of(fields["state_dict_metadata"])
        self._paths = fields_of(fields.get("planner_data"))
        self._embedded: dict[tuple[int, int], _Embedded] = {}
        self._header_locks: dict[int, threading.Lock] = {}
        self._items: dict[tuple[str, Shape | None], _Item] = {}
        if name_of(fields["storage_data"]) != "builtins.dict":
            raise UnimplementedError(f"a storage writer of another kind laid it out: {_WAY_ON}")
        for index, place in fields["storage_data"].pairs:
            if "relative_path" not in fields_of(place) and not name_of(place).endswith("._StorageInfo"):
                raise UnimplementedError(f"a storage writer of another kind laid it out: {_WAY_ON}")
            index, place = fields_of(index), fields_of(place)
            if type(index["fqn"]) is int:
                raise UnimplementedError(f"it has a number for a name: {_WAY_ON} with `flatten_state_dict=True`")
            extent = Extent(number_of(text(place["relative_path"])), count(place["offset"]), count(place["length"]))
            start = None if index.get("offset") is None else counts(index["offset"])
            self._items[text(index["fqn"]), start] = _Item(extent, start, place.get("transform_descriptors") or [])

    def _parse_item(self, name: str, item: _Item) -> Tree:
        reader, (number, offset, size, _) = self._reader, item.extent
        with reporting("read", reader.data_files[number]):
            try:
                return containers.parse(reader, number, Region(reader.file(number), offset, size))
            except DataLossError as error:
                raise reader.damage(name, number, error.message) from error

    def _require_readable(self, name: str, item: _Item) -> None:
        self._reader.require_present(name, item.extent)
        if item.transforms:
            raise self._unread(name, item, "was saved through an extension, such as zstd: save it without one")

    def _unread(self, name: str, item: _Item, cause: str) -> UnimplementedError:
        file = self._reader.data_files[item.extent.file]
        return described(UnimplementedError(f"{name!r} {cause}"), "read", file)

    def _safetensors_at(self, name: str, extent: Extent) -> _Embedded | None:
        """Gives the safetensors header at a chunk's offset, or None.

        With that serialization, all the chunks of a file have the offset of one header, which is read once.
        """
        number, offset = extent.file, extent.offset
        with self._header_locks.setdefault(number, threading.Lock()):
            if (number, offset) not in self._embedded:
                file = self._reader.file(number)
                if not is_header(bytes(file.read(offset, SIGN_BYTES))):
                    return None
                try:
                    header = read_header(file, number, offset)
                    self._embedded[number, offset] = _Embedded(header, slice_starts(header))
                except DataLossError as error:
                    raise self._reader.damage(name, number, error.message) from error
            return self._embedded[number, offset]

    def _find(self, name: str, item: _Item, dtype: DType, box: Box) -> Piece:
        """Reads a chunk's own header, checks it against the index, and gives the piece."""
        self._require_readable(name, item)
        shape, number = boxes.shape_of(box), item.extent.file
        # A `torch.save` is longer than its values, so most chunks need no look to tell which they are.
        size_of_values = boxes.volume(box) // 2 if dtype is PACKED_F4 else boxes.volume(box) * dtype.itemsize
        if item.extent.size == size_of_values and (embedded := self._safetensors_at(name, item.extent)):
            spec = embedded.header.specs.get(name)
            if spec is None or spec[:2] != (dtype, shape) or embedded.starts.get(name) != item.start:
                raise self._reader.damage(name, number, "a chunk is not what the index says")
            extent = embedded.header.extents[name]
            self._reader.require_present(name, extent)
            return piece_at(self._reader, dtype, box, extent)
        chunk = self._parse_item(name, item)
        if not isinstance(chunk, Stored):
            cause = "is a sparse or quantized tensor, or of a subclass that keeps its values in attributes"
            raise self._unread(name, item, f"{cause}: load it with torch, or select the others with `names=`")
        if chunk.spec.shape != shape or isinstance(chunk.fault, DataLossError | NotFoundError):
            raise self._reader.damage(name, number, "a chunk is not what the index says")
        if chunk.fault:
            raise described(type(chunk.fault)(f"{name!r} cannot be read: {chunk.fault}"), "read", self._reader.location)
        if chunk.spec.dtype != dtype:  # a planner may cast what it writes
            raise self._unread(name, item, f"is listed as {dtype} and stored as {chunk.spec.dtype}: {_WAY_ON}")
        return chunk.pieces[0]._replace(box=box)

    def _tensor(self, name: str, fields: dict[str, Any]) -> Stored:
        properties = fields["properties"]
        dtype = dtype_named(properties.state[0] if type(properties.state) is tuple else fields_of(properties)["dtype"])
        if not dtype.has_values:
            return stored_opaque(dtype.name, counts(fields["size"]))
        spec, pieces = raw_spec(dtype, in_values(counts(fields["size"]), dtype)), {}
        for chunk in map(fields_of, fields["chunks"]):
            offsets, sizes = counts(chunk["offsets"]), counts(chunk["sizes"])
            if 0 in sizes:  # of a rank that has no part of the tensor
                continue
            cut = tuple(zip(in_values(offsets, dtype), in_values(sizes, dtype), strict=True))
            if (box := boxes.from_cut(cut, spec.shape)) is None:
                raise DataLossError(f"a chunk of tensor {name!r} lies outside it")
            find = functools.partial(self._find, name, self._items[name, offsets], dtype, box)
            pieces[box] = Piece(box, find=functools.cache(find))
        return Stored(spec, list(pieces.values()))

    def _value(self, name: str) -> Tree:
        try:
            item = self._items[name, None]
            self._require_readable(name, item)
            return self._parse_item(name, item)
        except (DataLossError, NotFoundError, UnimplementedError) as error:
            return stored_opaque("unreadable", fault=error)

    def _path(self, name: str) -> Path:
        """Gives a value's path.

        The default planner notes where each value was in the tree. Another may note anything, or nothing.
        """
        path = self._paths.get(name, ())
        is_path = type(path) in (tuple, list) and all(type(key) in (str, int) for key in path)
        return tuple(path) if path and is_path else (name,)

    def tree(self) -> Tree:
        names = [name for name, each in self._described.items() if "chunks" not in fields_of(each)]
        threads = parallel.for_requests(self._reader.location)
        values = dict(zip(names, parallel.mapped(self._value, names, threads), strict=True))
        tree = nested(
            (self._path(name), values[name] if name in values else self._tensor(name, fields_of(each)))
            for name, each in self._described.items()
        )
        restore_keys(tree)
        return tree


def parse_index(reader: TreeReader) -> Tree:
    """Gives the checkpoint's tree. Plain values are read now, and a tensor's chunks only when it is."""
    return _Parser(reader).tree()
