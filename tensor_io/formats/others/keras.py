"""Reads Keras's files, which are HDF5 or a zip around it."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

from filesystems.errors import InvalidArgumentError, UnimplementedError
from filesystems.internal import Location, RandomAccessFile, list_if_present

from ...core import limits
from ...core.archives import Archive, Contents
from ...core.checksum import ZIP
from ...core.structure import Tree
from ..shared import shard_names, zip_members
from ..shared.extras import parse_json
from ..shared.other_members import OtherMember, Role, role_of_file
from ..shared.reader import Extent, Reader, read_whole
from ..shared.region import Region
from ..shared.trees import TreeFormat, TreeReader
from .hdf5.datasets import Datasets

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_WEIGHTS = "model.weights.h5"
_CONFIG, _ASSETS = "config.json", "assets"
_TEXTS = ("metadata.json", _CONFIG)
_DATE = re.compile(r', "date_saved": "[^"]*"')
_OBJECT_ID = re.compile(r'(?<="shared_object_id": )\d+')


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


def _files_below(reader: Reader, directory: Location) -> dict[str, bytes]:
    listing, files = list_if_present(directory), {}
    for name in listing.files:
        reader.folder.require_inside(directory.child(name))
        with RandomAccessFile(directory.child(name)) as file:
            files[name] = read_whole(file, limits.INDEX_BYTES)
    for name in listing.directories:
        reader.folder.require_inside(directory.child(name))
        files |= {f"{name}/{path}": data for path, data in _files_below(reader, directory.child(name)).items()}
    return files


def _assets(reader: Reader) -> dict[str, bytes]:
    """Reads the files in `assets/`, by their paths there: in the zip, or the directory of `save(zipped=False)`."""
    if reader.location.name == _WEIGHTS:
        files = _files_below(reader, reader.location.sibling(_ASSETS))
        return {name: data for name, data in files.items() if role_of_file(name) is Role.ASSET}
    region, assets = Region(reader.record), {}
    for name in reader.members_in(Role.ASSET):
        if name.startswith(f"{_ASSETS}/"):
            member = zip_members.find_member(region, reader.other_members[name].entry)
            assets[name.removeprefix(f"{_ASSETS}/")] = zip_members.read_member(region, member)
    return assets


def config(reader: Reader) -> Any:
    """Gives the model's configuration, or None if these are only weights."""
    if reader.location.name != _WEIGHTS:
        text = reader.metadata.get(_CONFIG) if isinstance(reader, TreeReader) else None
        return None if text is None else parse_json(text.encode(), _CONFIG)
    if not all(shard_names.exists(reader.location.sibling(name)) for name in _TEXTS):
        return None
    reader.folder.require_inside(reader.location.sibling(_CONFIG))
    with RandomAccessFile(reader.location.sibling(_CONFIG)) as file:
        return parse_json(read_whole(file, limits.HEADER_BYTES), _CONFIG)


def as_archive(reader: Reader, tensors: dict[str, Tree], *, is_whole: bool) -> Archive:
    """Gives the tensors, with the means to read the rest.

    Assets go by the stored names, and so only with all of those.
    """

    @functools.cache
    def contents() -> Contents | None:
        if (settings := config(reader)) is None:
            return None
        if (assets := _assets(reader)) and not is_whole:
            raise InvalidArgumentError("would not get the file's assets: load it without names, subtree and rename")
        return Contents(settings, assets) if is_whole else None

    return Archive(tensors, contents)


def comparable(key: Any, value: Any) -> Any:
    """Gives an item of metadata, without what Keras changes at each save: the date, and its objects' addresses."""
    if key not in _TEXTS or not isinstance(value, str):
        return value
    numbers: dict[str, str] = {}
    return _OBJECT_ID.sub(lambda found: numbers.setdefault(found[0], str(len(numbers))), _DATE.sub("", value))


class KerasFormat(TreeFormat):
    """A `.keras` zip, or any HDF5 file."""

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
        return Datasets(reader, Extent(number, 0, file.size) if is_bare else _weights_in_zip(reader, number)).tensors()


FORMAT = KerasFormat()
