"""Reads the format of torch 0.1 to 1.5: five pickles, and then each storage after its length."""

from __future__ import annotations

import io
from typing import Any

from filesystems.errors import DataLossError, UnimplementedError

from ...shared.reader import Extent
from ...shared.region import Region
from ..pickles import Unpickling
from .views import Storage, count, dtype_named

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_VERSION = 1001


def is_stream(start: bytes) -> bool:
    """Tells whether a file begins with the pickle of torch's magic number, in any protocol."""
    magic = b"\x8a\x0a" + _MAGIC_NUMBER.to_bytes(10, "little")
    is_binary = start.startswith(b"\x80") and magic in start[:32]
    return is_binary or start.startswith(b"L%dL" % _MAGIC_NUMBER)


def unpack(value: Any, length: int) -> tuple[Any, ...]:
    """Gives the parts of a storage's description. Raises DATA_LOSS unless it has `length` of them."""
    if not isinstance(value, tuple | list) or len(value) != length:
        raise DataLossError("its description of a storage is malformed")
    return tuple(value)


def key_of(value: Any) -> str:
    """Gives a storage's key as text, whether it was stored as text or as a number."""
    return value if type(value) is str else str(count(value))


def part_of(base: Storage, first: Any, length: Any) -> Storage:
    """Makes a storage that is `length` elements of `base`, from `first` on. Raises DATA_LOSS if it does not fit."""
    if base.base or count(first) + count(length) > base.length:
        raise DataLossError("a part of a storage reaches beyond it")
    return Storage(base.dtype, length, base=base, first=first)


def require_known(storage: Storage) -> Storage:
    """Gives the storage back. Raises UNIMPLEMENTED for an unknown type, whose size is then unknown too."""
    if not storage.dtype.has_values:
        raise UnimplementedError(f"it has a {storage.dtype}, and in torch's older format that hides what follows it")
    return storage


def load(unpickling: Unpickling, number: int, stream: Region | io.BytesIO) -> tuple[Any, int]:
    """Gives what was saved, and the size of the pickles. Each storage gets its extent, in the file or in the bytes."""
    storages: dict[str, Storage] = {}

    def storage_for(identity: Any) -> Any:
        if isinstance(identity, tuple) and identity[:1] == ("module",):  # a class, with its source code
            return identity[1]
        _, kind, key, _, length, part = unpack(identity, 6)
        whole = storages.setdefault(key_of(key), require_known(Storage(dtype_named(kind), count(length))))
        if (dtype := dtype_named(kind)) is not whole.dtype:
            return Storage(dtype, whole.nbytes // dtype.itemsize, base=whole)
        return whole if part is None else part_of(whole, *unpack(part, 3)[1:])

    _, version, _ = (unpickling.load(stream) for _ in range(3))
    if version != _VERSION:
        raise DataLossError("it is of no version of torch's older format")
    pickled, keys = unpickling.load(stream, storage_for), unpickling.load(stream)
    start = stream.start if isinstance(stream, Region) else 0
    pickle_size = end = stream.tell()
    last = None
    for key in unpack(keys, len(storages)):
        if (last := storages.get(key_of(key))) is None:
            raise DataLossError("its list of storages is malformed")
        last.extent = Extent(number, start + end + 8, last.nbytes)
        end += 8 + last.nbytes
    if end > (size := stream.seek(0, io.SEEK_END)):
        raise DataLossError(f"it is truncated to {size} bytes, and needs {end}")
    if last:  # a wrong length anywhere would have moved it
        stream.seek(end - 8 - last.nbytes)
        if int.from_bytes(stream.read(8), "little") != last.length:
            raise DataLossError("its storages are not of the lengths that its pickle gives")
    return pickled, pickle_size


def storage_in(unpickling: Unpickling, number: int, data: bytes | Region | None) -> Storage | None:
    """Gives the storage in `data`, or None if that is no file of this format.

    Outside `torch.save`, a storage pickles itself as a whole such file.
    """
    if data is None:
        return None
    stream = io.BytesIO(data) if isinstance(data, bytes) else Region(data.file, data.start, data.size)
    if not is_stream(stream.read(32)):
        return None
    stream.seek(0)
    storage, _ = load(unpickling, number, stream)
    if not isinstance(storage, Storage) or not (extent := (storage.base or storage).extent):
        raise DataLossError("a storage within its pickle is malformed")
    if isinstance(data, bytes):
        (storage.base or storage).inflate = lambda: memoryview(data)[extent.offset :][: extent.size]
    return storage
