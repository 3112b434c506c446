"""The three ways in which torch has put a pickle and its storages into one file: a zip, a stream and a tar."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import struct
import zipfile
from typing import Any

from filesystems.errors import DataLossError, UnimplementedError
from filesystems.internal import RandomAccessFile

from ...core.structure import Tree
from .. import pickles, zip_members
from ..other_members import OtherMember, Role
from ..pickles import StandIn
from ..reader import Extent
from ..region import Region
from ..trees import TreeReader
from ..zip_members import Entry, Member, MemberStream
from .objects import tree_of
from .views import Storage, count, dtype_named

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STREAM_VERSION = 1001
_PICKLE = "/data.pkl"
_TAR_MEMBERS = {"storages", "tensors", "pickle"}
_OF_EVERY_SAVE = ("data.pkl", "data/", "constants.pkl", "constants/", "byteorder", "version", ".")
_ALIGNMENT = 64
_HAS_DESCRIPTOR, _ZIP64_FIELD = 0x8, b"\1\0"


def _is_laid_out_by_torch(start: bytes) -> bool:
    """It pads each member's header with a field named FB, so that the bytes are aligned."""
    return start[zip_members.LOCAL_HEADER.size + len(zip_members.first_name(start)) :].startswith(b"FB")


def _pickle_among(names: list[str]) -> str | None:
    return min((name for name in names if name.endswith(_PICKLE) and name.count("/") == 1), default=None)


def is_zip(start: bytes, file: RandomAccessFile) -> bool:
    if zip_members.first_name(start).endswith(_PICKLE.encode()) and _is_laid_out_by_torch(start):
        return True
    return _pickle_among(zip_members.names_unless_arrays(start, file)) is not None


def is_stream(start: bytes) -> bool:
    is_binary = start.startswith(b"\x80") and _MAGIC_NUMBER.to_bytes(10, "little") in start[:32]
    return is_binary or start.startswith(b"L%dL" % _MAGIC_NUMBER)


def _tar_members(region: Region) -> dict[str, Region]:
    import tarfile

    try:
        with tarfile.open(fileobj=region, mode="r:") as archive:  # type: ignore[call-overload]
            members = list(itertools.islice(archive, 8))
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise DataLossError(f"the tar is malformed: {error}") from error
    return {each.name: Region(region.file, region.start + each.offset_data, each.size) for each in members}


def is_tar(start: bytes, file: RandomAccessFile) -> bool:
    if start[257:262] == b"ustar":
        with contextlib.suppress(DataLossError):
            return _tar_members(Region(file)).keys() >= _TAR_MEMBERS
    return False


def parse(reader: TreeReader, number: int, region: Region) -> Tree:
    start = region.read(512)
    region.seek(0)
    if start.startswith(zip_members.MAGIC):
        return _Zip(reader, number, region, _is_laid_out_by_torch(start)).tree()
    return _parse_stream(reader, number, region) if is_stream(start) else _parse_tar(reader, number, region)


def _unpack(value: Any, length: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list) or len(value) != length:
        raise DataLossError("its description of a storage is malformed")
    return tuple(value)


def _key(value: Any) -> str:
    return value if type(value) is str else str(count(value))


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
        """Where torch has laid it out, the alignment tells the place, and that spares a request for each."""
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
        _, kind, key, _, length = _unpack(identity, 5)
        storage = Storage(dtype_named(kind), count(length), is_big_endian=self._is_big_endian)
        if (entry := self._entries.get(f"{folder}/{_key(key)}")) is None:
            raise DataLossError(f"its storage {_key(key)[:100]!r} is missing")
        member, info = self._member(entry), entry.info
        member.require_readable()
        if storage.dtype.has_values and storage.nbytes > info.file_size:
            raise DataLossError(f"its storage {info.filename!r} has {info.file_size} bytes, not {storage.nbytes}")
        crc = info.CRC if self._has_crcs else None
        storage.extent = Extent(self._number, self._region.start + member.offset, info.file_size, crc)
        storage.inflate = functools.partial(self._inflate, member) if member.is_compressed else None
        return storage

    def _tree_in(self, folder: str) -> Tree:
        text = self._read(f"{folder}.pkl")
        pickled = pickles.load(io.BytesIO(text), functools.partial(self._storage, folder))
        return tree_of(self._reader, self._number, pickled, len(text), self._has_crcs)

    def tree(self) -> Tree:
        shard = f"{self._reader.data_files[self._number].name}/" if self._number else ""
        for name, entry in self._entries.items():
            if not name.startswith(_OF_EVERY_SAVE) and not entry.info.is_dir():
                member = OtherMember(self._number, self._region.start, entry, _role_of(name))
                self._reader.other_members[shard + name] = member
        tree = self._tree_in("data")
        if "constants.pkl" in self._entries and isinstance(tree, dict):  # a frozen TorchScript model's weights
            constants = self._tree_in("constants")
            for place, constant in enumerate(constants if isinstance(constants, tuple) else ()):
                tree[f"CONSTANTS.c{place}"] = constant
        return tree


def _part_of(base: Storage, first: Any, length: Any) -> Storage:
    if base.base or count(first) + count(length) > base.length:
        raise DataLossError("a part of a storage reaches beyond it")
    return Storage(base.dtype, length, base=base, first=first)


def _require_known(storage: Storage) -> Storage:
    if not storage.dtype.has_values:
        raise UnimplementedError(f"it has a {storage.dtype}, and in torch's older format that hides what follows it")
    return storage


def _parse_stream(reader: TreeReader, number: int, region: Region) -> Tree:
    """Five pickles, and then each storage after its length."""
    storages: dict[str, Storage] = {}

    def storage_for(identity: Any) -> Any:
        if isinstance(identity, tuple) and identity[:1] == ("module",):  # a class, with its source code
            return identity[1]
        _, kind, key, _, length, part = _unpack(identity, 6)
        whole = storages.setdefault(_key(key), _require_known(Storage(dtype_named(kind), count(length))))
        if (dtype := dtype_named(kind)) is not whole.dtype:
            return Storage(dtype, whole.nbytes // dtype.itemsize, base=whole)
        return whole if part is None else _part_of(whole, *_unpack(part, 3)[1:])

    _, version, _ = (pickles.load(region) for _ in range(3))
    if version != _STREAM_VERSION:
        raise DataLossError("it is of no version of torch's older format")
    pickled, keys = pickles.load(region, storage_for), pickles.load(region)
    pickle_size, last = region.position, None
    for key in _unpack(keys, len(storages)):
        if (last := storages.get(_key(key))) is None:
            raise DataLossError("its list of storages is malformed")
        last.extent = Extent(number, region.skip(8 + last.nbytes) + 8, last.nbytes)
    if last:  # a wrong length anywhere would have moved it
        region.seek(-8 - last.nbytes, io.SEEK_CUR)
        if region.number("<q") != last.length:
            raise DataLossError("its storages are not of the lengths that its pickle gives")
    return tree_of(reader, number, pickled, pickle_size)


def _parse_tar(reader: TreeReader, number: int, region: Region) -> Tree:
    """torch's first format, in which torchvision's classic weights still are."""
    if not (members := _tar_members(region)).keys() >= _TAR_MEMBERS:
        raise DataLossError("it is in none of torch's formats")
    known: dict[str, Any] = {}
    stream = members["storages"]
    for _ in range(count(pickles.load(stream))):
        key, _, kind = _unpack(pickles.load(stream), 3)
        known[_key(key)] = storage = _require_known(Storage(dtype_named(kind), count(stream.number("<q"))))
        storage.extent = Extent(number, stream.skip(storage.nbytes), storage.nbytes)

    def stored(key: Any) -> Storage:
        if not isinstance(found := known.get(_key(key)), Storage):
            raise DataLossError("a storage is missing")
        return found

    parts = pickles.load(stream)
    for key, base, first, length in (_unpack(part, 4) for part in (parts if isinstance(parts, list) else [None])):
        known[_key(key)] = _part_of(stored(base), first, length)
    stream = members["tensors"]
    for _ in range(count(pickles.load(stream))):
        key, base, _ = _unpack(pickles.load(stream), 3)
        rank = stream.number("<I4x")
        *sizes, offset = (value for (value,) in struct.iter_unpack("<q", stream.take(8 * (2 * rank + 1))))
        known[_key(key)] = StandIn("torch._utils._rebuild_tensor", (stored(base), offset, sizes[:rank], sizes[rank:]))
    stream = members["pickle"]
    pickled = pickles.load(stream, lambda key: key[0] if isinstance(key, tuple) else known[_key(key)])
    return tree_of(reader, number, pickled, stream.size)
