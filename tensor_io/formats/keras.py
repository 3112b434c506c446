"""Keras's files, which are HDF5 or a zip around it. h5py reads the index; most tensors are then plain runs of bytes."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from filesystems.errors import DataLossError, OpError, UnimplementedError
from filesystems.internal import RandomAccessFile

from ..core import boxes, dtypes
from ..core.checksum import ZIP
from ..core.dtypes import Array
from ..core.notices import some
from ..core.structure import Tree
from . import shard_names, zip_members
from .other_members import OtherMember, role_of_file
from .reader import Decoder, Extent, Piece, Reader, raw_spec
from .region import Region
from .trees import Stored, TreeFormat, TreeReader, extra, limit_expansion, stored_opaque, stored_raw

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_WEIGHTS = "model.weights.h5"
_TEXTS = ("metadata.json", "config.json")
_BUILT_IN_FILTERS = {1, 2, 3, 4, 5, 6, 32000}  # for any other, HDF5 would look for a plugin to load
_BLOCK_BYTES = 16 << 20
_DATE = re.compile(r', "date_saved": "[^"]*"')
_OBJECT_ID = re.compile(r'(?<="shared_object_id": )\d+')


@contextlib.contextmanager
def _hdf5(file: RandomAccessFile, extent: Extent) -> Iterator[Any]:
    h5py = extra("h5py", "keras")
    try:
        with h5py.File(Region(file, extent.offset, extent.size), "r") as opened:
            yield opened
    except OpError:
        raise
    except (OSError, KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise DataLossError(f"its HDF5 is malformed or cut short: {str(error)[:300]}") from error


def _why_unreadable(dataset: Any) -> str | None:
    settings = dataset.id.get_create_plist()
    if dataset.is_virtual or dataset.external:
        return "its values are in another file"
    if filters := {settings.get_filter(n)[0] for n in range(settings.get_nfilters())} - _BUILT_IN_FILTERS:
        return f"it needs HDF5's plugin for filter {min(filters)}"
    is_text = extra("h5py", "keras").check_string_dtype(dataset.dtype) is not None
    if (dataset.dtype.hasobject and not is_text) or dataset.dtype.subdtype or not dataset.dtype.itemsize:
        return f"its dtype is {dataset.dtype}"
    return None


class _Parser:
    def __init__(self, reader: TreeReader, extent: Extent) -> None:
        self._reader, self._extent = reader, extent
        self._within = None if extent.crc is None else extent
        self._h5py = extra("h5py", "keras")

    def tree(self) -> Tree:
        """The file's attributes are not read: HDF5 can crash or hang on one that is damaged."""
        tensors: dict[str, Stored] = {}
        groups, links = set[int](), []

        def visit(name: bytes, link: Any) -> None:
            shown = name.decode(errors="surrogateescape")
            if link.type not in (self._h5py.h5l.TYPE_HARD, self._h5py.h5l.TYPE_SOFT):
                tensors[shown] = stored_opaque("link", fault=UnimplementedError("its values are in another file"))
            elif link.type == self._h5py.h5l.TYPE_SOFT or link.u in groups:  # a soft one may lead on to another file
                links.append(shown)
            elif not isinstance(node := file[name], self._h5py.Dataset):
                groups.add(link.u)
            elif node.shape is not None:
                tensors[shown] = self._tensor(name, node)

        with _hdf5(self._reader.file(self._extent.file), self._extent) as file:
            file.id.links.visit(visit, info=True)
        if links:
            why = "a link is a second name for what is listed under its first"
            self._reader.left_out |= dict.fromkeys(links, why)
            self._reader.notes.append(f"the links {some(links)} are not followed: {why}")
        limit_expansion(tensors.values(), self._extent.size)
        return tensors

    def _tensor(self, name: bytes, dataset: Any) -> Stored:
        shape, theirs, (number, start, size, _) = dataset.shape, dataset.dtype, self._extent
        if why := _why_unreadable(dataset):
            return stored_opaque("unreadable", shape, fault=UnimplementedError(why))
        is_bfloat16 = theirs == "V2" and dataset.attrs.get("dtype") == "bfloat16"
        bare = theirs if theirs.names else np.dtype(theirs.str)  # without h5py's notes on it
        spec = raw_spec(dtypes.named("bfloat16") if is_bfloat16 else dtypes.of_numpy(bare), shape)
        stored_as = None if dtypes.is_native(theirs) else theirs
        offset = dataset.id.get_offset()
        is_as_in_numpy = theirs.kind in "biufcV" and dataset.id.get_type() == self._h5py.h5t.py_create(
            theirs, logical=True
        )
        if offset is not None and is_as_in_numpy and dataset.id.get_storage_size() == spec.nbytes:
            if offset + spec.nbytes > size:
                raise DataLossError(f"tensor {dataset.name!r} lies beyond the end of the file")
            extent = Extent(number, start + offset, spec.nbytes)
            return stored_raw(spec.dtype, shape, extent, stored_as=stored_as, within=self._within)
        decoder = Decoder(number, functools.partial(self._runs, name), bool(self._within or dataset.fletcher32))
        return Stored(spec, [Piece(boxes.whole(shape), decoder=decoder, stored_as=stored_as, within=self._within)])

    def _runs(self, name: bytes, verify: bool) -> Iterator[Array]:
        with _hdf5(self._reader.file(self._extent.file), self._extent) as file:
            dataset = file[name]
            for box in boxes.blocks(dataset.shape, dataset.dtype.itemsize, _BLOCK_BYTES):
                yield np.asarray(dataset[boxes.as_index(box)], dataset.dtype)


def _weights_in_zip(reader: TreeReader, number: int) -> Extent:
    region = Region(reader.file(number))
    entries = {entry.info.filename: entry for entry in zip_members.list_entries(region)}
    for name in filter(entries.__contains__, _TEXTS):
        text = zip_members.read_member(region, zip_members.find_member(region, entries[name]))
        reader.metadata[name] = text.decode(errors="replace")
    for name, entry in entries.items():
        if name not in (_WEIGHTS, *_TEXTS) and not entry.info.is_dir():
            reader.other_members[name] = OtherMember(number, 0, entry, role_of_file(name))
    if _WEIGHTS not in entries:
        raise UnimplementedError(f"it is a Keras model without {_WEIGHTS}: unzip it, and open the weights")
    member = zip_members.find_member(region, entries[_WEIGHTS])
    member.require_readable()
    if member.is_compressed:
        raise UnimplementedError(f"its {_WEIGHTS} is compressed, which Keras does not do: unzip it, and open that")
    return Extent(number, member.offset, member.info.file_size, member.info.CRC)


def comparable(key: Any, value: Any) -> Any:
    """An item of metadata, without what Keras changes at each save: the date, and its objects' addresses."""
    if key not in _TEXTS or not isinstance(value, str):
        return value
    numbers: dict[str, str] = {}
    return _OBJECT_ID.sub(lambda found: numbers.setdefault(found[0], str(len(numbers))), _DATE.sub("", value))


class KerasFormat(TreeFormat):
    name = "keras"
    usual_names = (_WEIGHTS, "model.weights.json", "tf_model.h5", "tf_model.h5.index.json")
    usual_suffixes = (".keras", ".h5", ".hdf5")
    crc = ZIP

    def usual_among(self, files: Sequence[str]) -> set[str]:
        indexes = {file for file in files if file.endswith(".weights.json")}
        return indexes | {
            file for file in super().usual_among(files) if shard_names.keras_index_of(file) not in indexes
        }

    def open_file(self, file: RandomAccessFile) -> Reader:
        reader, index = super().open_file(file), shard_names.keras_index_of(file.location.name)
        if index and shard_names.exists(file.location.sibling(index)):
            reader.note_one_shard(index)
        return reader

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        if start.startswith(_SIGNATURE):
            return True
        if zip_members.first_name(start) == _TEXTS[0].encode() and file.location.name.endswith(".keras"):
            return True  # even if it is cut short
        return _WEIGHTS in zip_members.names_unless_arrays(start, file)

    def parse(self, reader: TreeReader, number: int) -> Tree:
        file = reader.file(number)
        is_bare = file.read(0, len(_SIGNATURE)) == _SIGNATURE
        return _Parser(reader, Extent(number, 0, file.size) if is_bare else _weights_in_zip(reader, number)).tree()


FORMAT = KerasFormat()
