"""Parses the three ways in which torch has put a pickle and its storages into one file: a zip, a stream and a tar."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import re
import struct
import zipfile
from typing import Any

from filesystems.errors import DataLossError
from filesystems.internal import RandomAccessFile

from ....core.structure import Tree
from ...shared import file_types, tar_members, zip_members
from ...shared.other_members import OtherMember, Role, role_of_file
from ...shared.reader import Extent
from ...shared.region import Region
from ...shared.trees import TreeReader
from ...shared.zip_members import Entry, Member, MemberStream
from ..pickles import StandIn, Unpickling
from . import streams
from .objects import tree_of
from .streams import is_stream, key_of, part_of, require_known, unpack
from .views import Storage, count, dtype_named

_PICKLE = "/data.pkl"
_OWN_MEMBER = re.compile(
    r"(data|constants|traced_inputs|bytecode)(\.pkl|/\d+)|byteorder|version|(\.data|code|extra)/.*|\.[a-z_]+"
)
_TAR_MEMBERS = {"storages", "tensors", "pickle"}
_OF_EVERY_SAVE = ("data.pkl", "data/", "constants.pkl", "constants/", "byteorder", "version", ".")
_ALIGNMENT = 64
_HAS_DESCRIPTOR, _ZIP64_FIELD = 0x8, b"\1\0"


def _is_laid_out_by_torch(start: bytes) -> bool:
    """It pads each member's header with a field named FB, so that the bytes are aligned."""
    return start[zip_members.LOCAL_HEADER.size + len(zip_members.first_name(start)) :].startswith(b"FB")


def _pickle_among(names: list[str]) -> str | None:
    return min((name for name in names if name.endswith(_PICKLE) and name.count("/") == 1), default=None)


def _are_torchs(names: list[str]) -> bool:
    """Tells whether these members are those of a torch file that another tool has zipped again.

    A zipped folder may have a `data.pkl` too, among other things.
    """
    inner = {name.partition("/")[2] for name in names if not name.endswith("/")}
    others = [name for name in inner if not _OWN_MEMBER.fullmatch(name) and role_of_file(name) is Role.ASSET]
    has_version = not inner.isdisjoint(("version", ".data/version"))
    has_weights = any(name.startswith("data/") or name.endswith(file_types.CHECKPOINTS) for name in others)
    return _pickle_among(names) is not None and (not others or (has_version and not has_weights))


def is_zip(start: bytes, file: RandomAccessFile) -> bool:
    """Tells whether a file is a zip of torch's, even one that has been zipped again."""
    if zip_members.first_name(start).endswith(_PICKLE.encode()) and _is_laid_out_by_torch(start):
        return True
    return _are_torchs(zip_members.names_unless_arrays(start, file))


def _tar_members(region: Region) -> dict[str, Region]:
    """Those of torch's own names. It stops once it has them."""
    found = {}
    for name, content in itertools.islice(tar_members.members_of(region), 8):
        if name in _TAR_MEMBERS and content:
            found[name] = content
        if len(found) == len(_TAR_MEMBERS):
            break
    return found


def is_tar(start: bytes, region: Region) -> bool:
    """Tells whether a file is a tar with the three members of torch's first format."""
    if tar_members.is_tar(start):
        with contextlib.suppress(DataLossError):
            return _tar_members(region).keys() >= _TAR_MEMBERS
    return False


def is_torch_file(start: bytes, region: Region) -> bool:
    """Tells whether a part of another file is a torch file, in any of the three forms."""
    if not start.startswith(zip_members.MAGIC):
        return is_stream(start) or is_tar(start, region)
    if zip_members.first_name(start).endswith(_PICKLE.encode()) and _is_laid_out_by_torch(start):
        return True
    with contextlib.suppress(DataLossError):
        return _are_torchs([entry.info.filename for entry in zip_members.list_entries(region)])
    return False


def parse(reader: TreeReader, number: int, region: Region, unpickling: Unpickling | None = None) -> Tree:
    """Gives the tree of the torch file in `region`. Several that lie in one archive share its `unpickling`."""
    unpickling = unpickling or Unpickling(region.size)
    region.seek(0)
    start = region.read(512)
    region.seek(0)
    if start.startswith(zip_members.MAGIC):
        return _Zip(reader, number, region, _is_laid_out_by_torch(start)).tree(unpickling)
    if is_stream(start):
        return tree_of(reader, number, unpickling, *streams.load(unpickling, number, region))
    return _parse_tar(reader, number, region, unpickling)


def _role_of(name: str) -> Role:
    if name.startswith("extra/"):
        return Role.ASSET
    return Role.CODE if name.startswith("code/") and name.endswith(".py") else Role.INCIDENTAL


class _Zip:
    def __init__(self, reader: TreeReader, number: int, region: Region, is_aligned: bool) -> None:
        self._reader, self._number, self._region, self._is_aligned = reader, number, region, is_aligned
        entries = {entry.info.filename: entry for entry in zip_members.list_entries(region)}
        if (name := _pickle_among(list(entries))) is None:
            raise DataLossError("the zip has no data.pkl")
        top = name.removesuffix(_PICKLE) + "/"
        self._entries = {name.removeprefix(top): entry for name, entry in entries.items() if name.startswith(top)}
        self._has_crcs = any(entry.info.CRC for entry in entries.values())
        self._inflate = functools.lru_cache(maxsize=1)(self._inflate_anew)  # its views come one after another
        order = self._read("byteorder") if "byteorder" in self._entries else b"little"
        if order not in (b"little", b"big"):
            raise DataLossError("its byte order is unknown")
        self._is_big_endian = order == b"big"

    def _member(self, entry: Entry) -> Member:
        """Finds a member's bytes.

        Where torch has laid it out, the alignment tells the place, and that spares a request for each.
        """
        info, room_ends = entry
        if self._is_aligned and info.compress_type == zipfile.ZIP_STORED:
            earliest = info.header_offset + zip_members.LOCAL_HEADER.size + len(info.filename)
            descriptor = 0 if not info.flag_bits & _HAS_DESCRIPTOR else 24 if info.extra[:2] == _ZIP64_FIELD else 16
            offset = room_ends - descriptor - info.compress_size
            if offset % _ALIGNMENT == 0 and offset > earliest and self._has_crcs:
                return Member(info, offset)
        return zip_members.find_member(self._region, entry)

    def _read(self, name: str) -> bytes:
        try:
            return zip_members.read_member(self._region, self._member(self._entries[name]))
        except DataLossError as error:
            raise DataLossError(f"its {name} is damaged: {error}") from error

    def _inflate_anew(self, member: Member) -> bytes:
        file, start = self._reader.file(self._number), self._region.start
        stream = MemberStream(member, lambda offset, size: file.read(start + offset, size))
        data = stream.read(stream.left)
        stream.check()
        return data

    def _storage(self, folder: str, identity: Any) -> Storage:
        _, kind, key, _, length = unpack(identity, 5)
        storage = Storage(dtype_named(kind), count(length), is_big_endian=self._is_big_endian)
        if (entry := self._entries.get(f"{folder}/{key_of(key)}")) is None:
            raise DataLossError(f"its storage {key_of(key)[:100]!r} is missing")
        member, info = self._member(entry), entry.info
        member.require_readable()
        if storage.dtype.has_values and storage.nbytes > info.file_size:
            raise DataLossError(f"its storage {info.filename!r} has {info.file_size} bytes, not {storage.nbytes}")
        crc = info.CRC if self._has_crcs else None
        storage.extent = Extent(self._number, self._region.start + member.offset, info.file_size, crc)
        storage.inflate = functools.partial(self._inflate, member) if member.is_compressed else None
        return storage

    def _tree_in(self, folder: str, unpickling: Unpickling) -> Tree:
        text = self._read(f"{folder}.pkl")
        unpickling.spend(len(text))
        pickled = unpickling.load(io.BytesIO(text), functools.partial(self._storage, folder))
        return tree_of(self._reader, self._number, unpickling, pickled, len(text), self._has_crcs)

    def tree(self, unpickling: Unpickling) -> Tree:
        prefix = f"{self._reader.data_files[self._number].name}/" if self._number else ""
        if self._region.start:  # several zips in one file may have members of one name
            prefix += f"{self._region.start}/"
        for name, entry in self._entries.items():
            if not name.startswith(_OF_EVERY_SAVE) and not entry.info.is_dir():
                member = OtherMember(self._number, self._region.start, entry, _role_of(name))
                self._reader.other_members[prefix + name] = member
        tree = self._tree_in("data", unpickling)
        if "constants.pkl" in self._entries and isinstance(tree, dict):  # a frozen TorchScript model's weights
            constants = self._tree_in("constants", unpickling)
            for place, constant in enumerate(constants if isinstance(constants, tuple) else ()):
                tree[f"CONSTANTS.c{place}"] = constant
        return tree


def _parse_tar(reader: TreeReader, number: int, region: Region, unpickling: Unpickling) -> Tree:
    """Parses torch's first format, in which torchvision's classic weights still are."""
    if not (members := _tar_members(region)).keys() >= _TAR_MEMBERS:
        raise DataLossError("it is in none of torch's formats")
    known: dict[str, Any] = {}
    stream = members["storages"]
    for _ in range(count(unpickling.load(stream))):
        key, _, kind = unpack(unpickling.load(stream), 3)
        known[key_of(key)] = storage = require_known(Storage(dtype_named(kind), count(stream.number("<q"))))
        storage.extent = Extent(number, stream.skip(storage.nbytes), storage.nbytes)

    def stored(key: Any) -> Storage:
        found = known.get(key_of(key))
        if not isinstance(found, Storage):
            raise DataLossError("a storage is missing")
        return found

    parts = unpickling.load(stream)
    for key, base, first, length in (unpack(part, 4) for part in (parts if isinstance(parts, list) else [None])):
        known[key_of(key)] = part_of(stored(base), first, length)
    stream = members["tensors"]
    for _ in range(count(unpickling.load(stream))):
        key, base, _ = unpack(unpickling.load(stream), 3)
        rank = stream.number("<I4x")
        *sizes, offset = (value for (value,) in struct.iter_unpack("<q", stream.take(8 * (2 * rank + 1))))
        known[key_of(key)] = StandIn("torch._utils._rebuild_tensor", (stored(base), offset, sizes[:rank], sizes[rank:]))
    stream = members["pickle"]
    pickled = unpickling.load(stream, lambda key: key[0] if isinstance(key, tuple) else known[key_of(key)])
    unpickling.made += known.values()
    return tree_of(reader, number, unpickling, pickled, stream.size)
