"""Reads and writes NumPy's npz, a zip file of arrays. Members that are not compressed are read in place."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from filesystems.errors import DataLossError, InvalidArgumentError, OpError, UnimplementedError
from filesystems.internal import Meter, RandomAccessFile, Sink, Source, as_bytes, described

from ..core import limits
from ..core.checksum import ZIP
from ..core.dtypes import Array, DType
from ..core.tensors import Tensor, chunks
from .others.npy import MAGIC, ArrayHeader, parse_header, read_header_bytes
from .shared import blocks
from .shared.base import Create, WritableFormat
from .shared.extras import Extras, decode_extras, encode_extras
from .shared.other_members import OtherMember, member_url, role_of_file
from .shared.reader import OTHER_FILE, RUN_BYTES, Decoder, Extent, Reader, Spec
from .shared.zip_members import Member, MemberStream, encode_field, find_field, find_member, list_entries

_EXTRAS_MEMBER = "__tensorenv__.json"
_BLOCK_CRCS_FIELD = 0x6574  # "te"; an extra field of a member, since NumPy would list one more member as an array
_MOST_BLOCKS = 16_000  # a member has 64 KiB for such fields
_UNPACK = "if you trust the file, zip its members again without compression"
_UNREADABLE = DType("unreadable", 0, None)


def _inflation_fault(size: int, text: bytes, stored: int) -> str | None:
    """Why the extras may not inflate from `stored` bytes. Without their `text`, this goes by their size alone."""
    if size > max(limits.INFLATED_BYTES, limits.SNAPPY_RATIO * stored):
        return f"{size} bytes, above the limit of {limits.INFLATED_BYTES}"
    if sum(map(text.count, b",[{")) > max(limits.INFLATED_VALUES, 4 * stored):
        return f"more values than the limit of {limits.INFLATED_VALUES}"
    return None


class _NpzReader(Reader):
    format = "npz"
    crc = ZIP

    def __init__(self, file: RandomAccessFile) -> None:
        super().__init__(file)
        self._buffered = io.BufferedReader(Source(file))
        self._headers: dict[bytes, ArrayHeader] = {}
        self._opaque_members: dict[str, Member] = {}  # pickles, and files that are no arrays
        self._header_bytes_left = limits.INFLATED_HEADER_BYTES + 8 * file.size
        for entry in list_entries(self._buffered):
            member = find_member(self._buffered, entry)
            if member.info.filename == _EXTRAS_MEMBER:
                self.extras = decode_extras(self._read_extras(member))
            elif not member.info.is_dir():
                name = member.info.filename.removesuffix(".npy")
                self._add(name, member)
                if name in self.specs and self.specs[name].dtype is OTHER_FILE:
                    self.other_members[name] = OtherMember(0, 0, entry, role_of_file(name))
        kinds = {spec.dtype for spec in self.specs.values()}
        self.holds_other_files = OTHER_FILE in kinds
        if kinds == {OTHER_FILE} and not (self.extras or self.broken):
            raise InvalidArgumentError("it is a zip file that holds no arrays")

    def _read_at(self, offset: int, size: int) -> bytes:
        self._buffered.seek(offset)
        return self._buffered.read(size)

    def _read_extras(self, member: Member) -> bytes:
        size, stored = member.info.file_size, member.info.compress_size
        stream, text = MemberStream(member, self._read_at), b""
        if size > limits.INDEX_BYTES:
            raise limits.LimitError(f"its tensorenv extras of {size} bytes are above the limit of {limits.INDEX_BYTES}")
        if (fault := _inflation_fault(size, text, stored)) is None:
            text = stream.read(size)
            stream.check()
        if fault := fault or _inflation_fault(size, text, stored):
            raise limits.LimitError(f"its tensorenv extras inflate to {fault}; {_UNPACK}")
        return text

    def _add(self, name: str, member: Member) -> None:
        if name in self.specs and not member.info.filename.endswith(".npy"):
            return
        # As in NumPy, the last of a name counts.
        for table in (self.specs, self.extents, self.pieces, self.unreadable, self._opaque_members, self.other_members):
            table.pop(name, None)
        try:
            stream = MemberStream(member, self._read_at)
        except (UnimplementedError, limits.LimitError) as error:
            return self._add_unreadable(name, member, error)
        except DataLossError as error:
            self.broken[name] = self.damage(name, 0, error.message)
            return
        try:
            try:
                self._add_content(name, member, stream)
            except UnimplementedError as error:
                stream.check()  # which tells what is beyond us from what is damaged
                self._add_unreadable(name, member, error)
        except DataLossError as error:
            self.broken[name] = self.damage(name, 0, error.message)

    def _add_unreadable(self, name: str, member: Member, why: OpError) -> None:
        is_array = member.info.filename.endswith(".npy")
        self.specs[name] = Spec(_UNREADABLE if is_array else OTHER_FILE, (), member.info.file_size)
        if is_array:
            cause = type(why)(f"tensor {name!r} cannot be read: {why}; `names=` can select the others")
            self.unreadable[name] = described(cause, "read", self.location)

    def _parse(self, header: bytes) -> ArrayHeader:
        if header not in self._headers:
            self._header_bytes_left -= len(header)
            if self._header_bytes_left < 0:
                raise limits.LimitError(f"its headers inflate beyond {limits.INFLATED_HEADER_BYTES} bytes; {_UNPACK}")
            self._headers[header] = parse_header(header)
        return self._headers[header]

    def _add_content(self, name: str, member: Member, stream: MemberStream) -> None:
        if (header := read_header_bytes(stream)) is None:
            if member.info.filename.endswith(".npy"):  # as the `._` files are that macOS adds to a zip
                stream.check()
            self.specs[name], self._opaque_members[name] = Spec(OTHER_FILE, (), member.info.file_size), member
            return
        parsed, size = self._parse(header), stream.left
        spec = parsed.spec(size)
        if spec.nbytes < size:
            stream.check()  # or a damaged shape would pass for padding
        self.specs[name] = spec
        if not spec.dtype.has_values:
            self._opaque_members[name] = member
            url = member_url("zip", member.info.filename, self.location)
            advice = f"`names=` can select the others, and {url} gives any arrays in it"
            cause = f"tensor {name!r} is of type {spec.dtype}, which has no array form; {advice}"
            self.unreadable[name] = described(UnimplementedError(cause), "read", self.location)
            return
        piece = parsed.piece()
        if member.is_compressed or spec.nbytes < size:  # padding, which NumPy passes over, is under the CRC too
            runs = functools.partial(self._inflate, member, len(header), spec.nbytes)
            self.pieces[name] = [piece._replace(decoder=Decoder(0, runs))]
            return
        # The zip's CRC covers the header too. Joining is an XOR, so it also takes the header's share out again.
        extent = Extent(0, member.offset + len(header), size, ZIP.join(ZIP.update(header), member.info.CRC, size))
        if packed := find_field(member.info, _BLOCK_CRCS_FIELD):
            self.block_crcs[extent] = packed
        if not piece.is_plain:
            self.pieces[name] = [piece._replace(extent=extent)]
        else:
            self.extents[name] = extent

    def check_opaque(self, name: str) -> bool:
        if name not in self._opaque_members:
            return super().check_opaque(name)
        try:
            MemberStream(self._opaque_members[name], self.record.read).check()
        except DataLossError as error:
            raise self.damage(name, 0, error.message) from error
        return True

    def _inflate(self, member: Member, skip: int, size: int, verify: bool) -> Iterator[Array]:
        stream = MemberStream(member, self.record.read)
        stream.read(skip)
        for start in range(0, size, RUN_BYTES):
            yield np.frombuffer(stream.read(min(RUN_BYTES, size - start)), np.uint8)
        stream.check()


def _array_header(tensor: Tensor) -> bytes:
    described_type = np.lib.format.dtype_to_descr(tensor.dtype.storage)
    text = ascii({"descr": described_type, "fortran_order": False, "shape": tensor.shape}).encode()
    version, width = (1, 2) if len(text) < 65_000 else (2, 4)
    text += b" " * (-(len(text) + 9 + width) % 64) + b"\n"
    limits.require_writable(f"the header of {tensor.name!r}", len(text), limits.ARRAY_HEADER_BYTES, "use fewer fields")
    return MAGIC + bytes([version, 0]) + len(text).to_bytes(width, "little") + text


def _write_in_blocks(out: Any, tensor: Tensor, meter: Meter) -> bytes:
    """Writes a large tensor to a member, and gives the extra field with the CRCs of its blocks.

    They come from zipfile's running CRC, since a second pass would slow a save by a fifth. That is private; without
    it, or if it came to mean something else, a reader would find no block CRCs that fit, and verify the whole.
    """
    block_bytes = blocks.BLOCK_BYTES * -(-blocks.block_count(tensor.nbytes) // _MOST_BLOCKS)
    crcs = []
    for _, parts in itertools.groupby(blocks.numbered_parts(tensor, block_bytes), itemgetter(0)):
        before = getattr(out, "_crc", 0)
        size = sum(out.write(as_bytes(part)) for _, part in parts)
        crcs.append(ZIP.join(before, getattr(out, "_crc", 0), size))  # an XOR, which takes out what came before
        meter.add(size)
    return encode_field(_BLOCK_CRCS_FIELD, blocks.pack(crcs))


@functools.lru_cache(maxsize=256)
def _survives_a_header(dtype: np.dtype[Any]) -> bool:
    """A structured dtype does not if its fields overlap, or if one has a type that is not NumPy's own."""
    with contextlib.suppress(TypeError, ValueError):
        return bool(np.lib.format.descr_to_dtype(np.lib.format.dtype_to_descr(dtype)) == dtype)
    return False


class NpzFormat(WritableFormat):
    """The npz format, which is always one file, and holds only NumPy's own types."""

    name = "npz"
    suffix = ".npz"
    reserved_names = frozenset({"", _EXTRAS_MEMBER})

    def __init__(self, compression: int = zipfile.ZIP_STORED) -> None:
        self._compression = compression

    def with_compression(self) -> WritableFormat:
        return NpzFormat(zipfile.ZIP_DEFLATED)

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        return start.startswith((b"PK\3\4", b"PK\5\6"))

    def open_file(self, file: RandomAccessFile) -> Reader:
        return _NpzReader(file)

    def holds(self, dtype: DType) -> bool:
        storage = dtype.storage
        is_numpys_own = storage.isbuiltin != 2 and storage.kind != "T"
        is_plain = dtype.is_raw and not dtype.from_ml_dtypes and is_numpys_own and storage.itemsize > 0
        return is_plain and (storage.names is None or _survives_a_header(storage))

    def check_names(self, names: Iterable[str]) -> None:
        names = list(names)
        super().check_names(names)
        for name in names:
            if "\0" in name or len(name.encode()) > 65_000:
                raise InvalidArgumentError(f"npz cannot hold the tensor name {name[:100]!r}; a bundle can")

    def write_file(self, create: Create, tensors: Sequence[Tensor], extras: Extras, meter: Meter) -> None:
        def member(name: str, compression: int) -> zipfile.ZipInfo:
            info = zipfile.ZipInfo(name)  # dated 1980, so equal tensors give equal files
            info.compress_type = compression
            return info

        # A nonce is the archive's comment, since `np.load` would show a member for it among the arrays.
        extras = dict(extras)
        nonce = extras.pop("nonce", "")
        text = encode_extras(extras).encode()
        limits.require_writable("the extras", len(text), limits.INDEX_BYTES, "store large plain values as arrays")
        one_of_each_kind = {(tensor.dtype, tensor.shape): tensor for tensor in tensors}
        headers = {kind: _array_header(tensor) for kind, tensor in one_of_each_kind.items()}
        # What a reader would refuse to inflate is written plain.
        text_compression = zipfile.ZIP_STORED if _inflation_fault(len(text), text, 0) else self._compression
        are_headers_few = sum(map(len, headers.values())) <= limits.INFLATED_HEADER_BYTES
        compression = self._compression if are_headers_few else zipfile.ZIP_STORED
        expected = None if compression else sum(tensor.nbytes for tensor in tensors)
        with create(expected) as file:
            sink = Sink(file)
            stream = io.BufferedWriter(sink, 1 << 20)
            archive = zipfile.ZipFile(stream, "w")
            archive.comment = nonce.encode()
            try:
                for tensor in tensors:
                    info, field = member(tensor.name + ".npy", compression), b""
                    out = archive.open(info, "w", force_zip64=True)
                    out.write(headers[tensor.dtype, tensor.shape])
                    if blocks.block_count(tensor.nbytes) and not compression:
                        field = _write_in_blocks(out, tensor, meter)
                    else:
                        for chunk in chunks(tensor):
                            out.write(as_bytes(chunk))
                            meter.add(chunk.nbytes)
                    out.close()
                    info.extra += field  # for the directory alone: the member's own header is written
                if extras:
                    archive.writestr(member(_EXTRAS_MEMBER, text_compression), text)
                archive.close()
                stream.close()
            except BaseException:
                # Left alone, zipfile would go on writing from its finalizers, and hide the error behind its own.
                sink.file = _Nowhere()  # type: ignore[assignment]
                with contextlib.suppress(Exception):
                    out.close()
                with contextlib.suppress(Exception):
                    archive.close()
                raise


class _Nowhere:
    """Takes the place of the file after a failure, and discards what zipfile still writes."""

    def append_some(self, data: memoryview) -> int:
        return len(data)

    def tell(self) -> int:
        return 0


FORMAT = NpzFormat()
