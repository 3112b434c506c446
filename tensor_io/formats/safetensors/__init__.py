"""Reads and writes safetensors: one file, or shards listed by `NAME.safetensors.index.json`.

Start with `SafetensorsFormat`, at the end. `header` reads and writes the header of one file.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import threading
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from filesystems.errors import (
    AbortedError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from filesystems.internal import Meter, RandomAccessFile, described, parallel

from ...core import limits, packing, structure
from ...core.checksum import crc32c
from ...core.dtypes import PACKED_F4, DType
from ...core.tensors import Tensor, chunks
from ..shared import file_types, shard_names
from ..shared.base import Create, WritableFormat
from ..shared.blocks import write_checksummed
from ..shared.decoding import packed_piece
from ..shared.extras import Extras, decode_extras, encode_extras, parse_any_json
from ..shared.reader import Extent, Listed, Reader, Spec, raw_spec, read_whole
from .header import (
    CODES,
    EXTRAS_KEY,
    METADATA,
    Header,
    HeaderWriter,
    is_header,
    read_header,
    slice_starts,
    text_metadata,
)

SUFFIX = ".safetensors"
_INDEX_SUFFIX = ".index.json"
_EXTRAS_CRC_KEY = "tensorenv.crc32c"
# A variant such as fp16 has stood in several places, in transformers and in diffusers.
_INDEX_NAME = re.compile(r"(.+)\.safetensors(?:\.index(\.[^.]+)?|(\.[^.]+)\.index)\.json", re.S)
# Short numbers count only after "model": `fold-1-of-5` is no shard.
_SHARD_NAME = re.compile(
    r"(.*model|.+?(?=(?:\.safetensors)?[-_]\d{3}))(?:\.safetensors)?[-_]\d+[-_]of[-_](\d+)(\.[^.]+)?\.safetensors", re.S
)
_GENERATION = r"-g(\d{5})"  # ends the stem of a shard that does not have its usual name
_MOST_LOOKS = 8  # at single shards, before all the other headers are fetched at once
_PLAIN_STEM = ".shard"  # for the shards of a name that does not end in SUFFIX
_READ_BY_TRANSFORMERS = ("total_size", "dtype")  # in an index's metadata


def _name_for_index(file: str) -> str | None:
    """The checkpoint that a file is the index of, going by its name."""
    match = _INDEX_NAME.fullmatch(file)
    return match and f"{match[1]}{match[2] or match[3] or ''}{SUFFIX}"


def _shard_count(file: str) -> int:
    return int(match[2]) if (match := _SHARD_NAME.fullmatch(file)) else 0


def _parse_index(name: str, text: bytes) -> dict[str, Any]:
    """Parses and checks an index, whose `weight_map` leads from each tensor to a file beside it."""
    index = parse_any_json(text, "the index")
    # Many files are named `*.index.json`, and one that is sound JSON is not damaged.
    if not isinstance(index, dict) or not ("weight_map" in index or (_name_for_index(name) and "metadata" in index)):
        raise InvalidArgumentError("it is JSON, but has no weight_map, and so is no checkpoint's index")
    homes = index.get("weight_map")
    if isinstance(homes, dict) and homes and all(map(_is_in_other_format, homes.values())):
        raise file_types.OtherShardsError("it lists shards that are not safetensors")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise DataLossError("it has no weight_map of file names")
    homes = index["weight_map"] = {tensor: file.removeprefix("./") for tensor, file in homes.items()}
    files = set(homes.values())
    for file in files:
        if not _is_shard_name(file):
            raise DataLossError(f"the shard name {file!r} is not a file in the index's own directory")
    return index


def _is_in_other_format(home: Any) -> bool:
    first = home[0] if isinstance(home, list) and home else home  # Keras lists several
    return isinstance(first, str) and first.endswith((*file_types.WEIGHTS, ".ckpt"))


def _is_shard_name(name: str) -> bool:
    return name not in ("", ".", "..") and not re.search(r"[/\\\0]|::", name)


class WrittenShard(NamedTuple):
    """What the index needs to know of a shard."""

    names: list[str]
    nbytes: int
    header_crc: int


def _checked_header(file: RandomAccessFile, number: int) -> Header:
    header = read_header(file, number)
    if file.size > header.file_size:
        raise DataLossError(f"{file.size - header.file_size} bytes follow its last tensor")
    return header


class Layout(NamedTuple):
    """A file that is nothing but its header and then these tensors."""

    header_size: int
    tensors: dict[str, tuple[Spec, Extent]]


def layout_of(file: RandomAccessFile) -> Layout:
    """Reads where a file's header ends, and where each tensor lies.

    Raises DATA_LOSS unless it is a whole safetensors file, and UNIMPLEMENTED if it has packed or unknown types.
    """
    header = _checked_header(file, 0)
    if file.size < header.file_size:
        raise DataLossError(f"it has {file.size} of its {header.file_size} bytes")
    for dtype in {spec.dtype for spec in header.specs.values()}:
        if not dtype.is_raw or dtype is PACKED_F4:
            raise UnimplementedError(f"it has tensors of type {dtype}")
    names = sorted(header.extents, key=header.extents.__getitem__)
    header_size = file.size - sum(extent.size for extent in header.extents.values())
    return Layout(header_size, {name: (header.specs[name], header.extents[name]) for name in names})


class _SafetensorsReader(Reader):
    format = "safetensors"

    def _note_truncation(self, number: int, header: Header) -> None:
        if self.file(number).size < header.file_size:
            for name, extent in header.extents.items():
                try:
                    self.require_present(name, extent)
                except DataLossError as error:
                    self.broken[name] = error

    def _refuse_slices(self, number: int, header: Header) -> None:
        """Makes tensors unreadable if they may be only one rank's slices.

        That is so in a file of torch.distributed.checkpoint that has lost the name by which the others are found.
        """
        starts = slice_starts(header)
        if not any(map(any, starts.values())):
            return
        way_on = "save with `save_distributed=True`, keep the files' names, and give their directory"
        # One that starts at 0 may be a slice as well, since each tensor can be cut in a way of its own.
        for name in header.specs.keys() & starts.keys():
            cause = FailedPreconditionError(f"it holds one rank's slices, and so maybe not all of {name!r}: {way_on}")
            self.unreadable[name] = described(cause, "read", self.data_files[number])

    def _describe_packed(self) -> None:
        if PACKED_F4 not in map(itemgetter(0), self.specs.values()):
            return
        for name in [name for name, spec in self.specs.items() if spec.dtype is PACKED_F4 and name in self.extents]:
            extent, shape = self.extents.pop(name), self.specs[name].shape
            self.specs[name], self.listed[name] = raw_spec(PACKED_F4, shape), Listed(PACKED_F4.name, extent.size)
            self.pieces[name] = [packed_piece(self, extent, shape, 4)]


class _FileReader(_SafetensorsReader):
    def __init__(self, file: RandomAccessFile) -> None:
        super().__init__(file)
        header = _checked_header(file, 0)
        self.specs, self.extents, self.extras = header.specs, header.extents, header.extras
        self.block_crcs = header.block_crcs
        self._note_truncation(0, header)
        self._refuse_slices(0, header)
        self._describe_packed()
        whole, count = FORMAT.whole_of(file.location.name), _shard_count(file.location.name)
        if whole and count > 1 and shard_names.belongs_to(file.location, whole):
            self.note_one_shard(whole, count)


class _SetReader(_SafetensorsReader):
    """Reads a sharded set. On a remote store, a shard's header is fetched only when it is needed."""

    def __init__(self, record: RandomAccessFile) -> None:
        super().__init__(record)
        self.location = record.location.sibling(record.location.name.removesuffix(_INDEX_SUFFIX))
        index = _parse_index(record.location.name, self.read_record(limits.HEADER_BYTES))
        homes, metadata = index["weight_map"], index.get("metadata")
        files = {name: number for number, name in enumerate(sorted(set(homes.values())))}
        self.data_files = list(map(record.location.sibling, files))
        self._homes: dict[str, int] = {name: files[file] for name, file in homes.items()}
        self._metadata = metadata if isinstance(metadata, dict) else {}
        self._lacks_metadata = metadata is None and len(index) > 1
        self.extras = self._own_extras(self._metadata)
        self._crcs = self.extras.pop("shards", None)
        self.record_has_checksums = self._crcs is not None
        self._stored = dict(self._homes)
        self._homes |= {name: self._homes[first] for name, first in self.ties().items() if first in self._homes}
        self._homes = {name: self._homes[name] for name in super().saved_order() if name in self._homes} | self._homes
        self._headers: dict[int, Header | OpError] = {}
        self._describing, self._looks = threading.Lock(), 0
        for file in self._omitted_shards(files):
            self.add_unlisted_shard(file)
        if not record.location.is_remote:
            self.describe()
        elif self._crcs is None:  # the first shard may have extras
            self._read_headers(range(len(files))[:1])

    def _omitted_shards(self, files: Collection[str]) -> list[str]:
        if not isinstance(self._crcs, list):
            return shard_names.gaps_among(files) or self._omitted_neighbours(files)
        # Our own index counts its shards. The names that 0.1.0 gave to a replacement's may count further.
        lacking = max(0, len(self._crcs) - len(files))
        return [*shard_names.gaps_among(files), "(of unknown name)"][:lacking]

    def _omitted_neighbours(self, files: Collection[str]) -> list[str]:
        omitted = []
        for neighbour in shard_names.neighbours_of(files, self.record.location):
            self.describe()
            listed_bytes = sum(extent.size for extent in self.extents.values())
            # One that cannot be read is not known to be of this set.
            with contextlib.suppress(DataLossError, InvalidArgumentError):
                self.folder.require_inside(neighbour)
                with RandomAccessFile(neighbour) as file:
                    held = read_header(file, 0).specs
                if shard_names.are_omitted(held, self._homes, listed_bytes, self._metadata):
                    omitted.append(neighbour.name)
        return omitted

    def names(self) -> Collection[str]:
        return self._homes | self.unlisted if self.unlisted else self._homes

    def saved_order(self) -> Iterable[str]:
        return self._homes

    def describe(self, names: Iterable[str] | None = None) -> None:
        everything = range(len(self.data_files))
        wanted = everything if names is None else {self._homes[name] for name in names if name in self._homes}
        with self._describing:
            if any(number not in self._headers for number in wanted):
                if names is not None:
                    self._looks += 1
                self._read_headers(everything if self._looks > _MOST_LOOKS else sorted(wanted))

    def stored_metadata(self) -> Any:
        self.describe(None if self._crcs is None else ())
        return super().stored_metadata()

    def total_bytes(self) -> int:
        size = self._metadata.get("total_size")
        if self._crcs is None or type(size) is not int:  # only our own index is trusted to have it right
            self.describe()
            return super().total_bytes()
        return int(size)

    def _read_headers(self, numbers: Iterable[int]) -> None:
        unread = [number for number in numbers if number not in self._headers]
        try:
            found = parallel.mapped(self._try_header, unread, parallel.for_requests(self.location))
            self.require_unchanged()
        except BaseException:
            self.forget(unread)
            raise
        new = dict(zip(unread, found, strict=True))
        self._headers |= new
        if self._crcs is None:
            intact = [header for _, header in sorted(self._headers.items()) if isinstance(header, Header)]
            if self._lacks_metadata and any(header.crc is not None for header in intact):
                raise DataLossError("its metadata is missing")
            self.extras = _joined_extras(self._metadata, intact)
        for number, header in new.items():
            if isinstance(header, Header):
                self.block_crcs |= header.block_crcs
                self._note_truncation(number, header)
                self._refuse_slices(number, header)
                for name in itertools.filterfalse(self._homes.__contains__, header.specs):
                    self.note_unlisted(name, self.data_files[number].name)
                    self.specs[name], self.unreadable[name] = header.specs[name], self.unlisted[name]
                if isinstance(self._crcs, list) and header.crc not in (None, *self._crcs):
                    new[number] = DataLossError("this shard belongs to another save")
        self._take_in(new)

    def _take_in(self, headers: dict[int, Header | OpError]) -> None:
        for name, number in self._stored.items():
            header = headers.get(number)
            if isinstance(header, Header) and name in header.specs:
                self.specs[name], self.extents[name] = header.specs[name], header.extents[name]
            elif header is not None:
                error = DataLossError("the shard does not hold it") if isinstance(header, Header) else header
                self.broken[name] = self.lost(name, number, error)
        self._describe_packed()
        self.name_as_saved()
        self.refuse_valueless()

    def shards_as_written(self) -> list[tuple[list[str], Any]]:
        self.describe()
        found: list[tuple[list[str], Any]] = []
        for _, header in sorted(self._headers.items()):
            if isinstance(header, Header) and header.crc is not None and self.broken.keys().isdisjoint(header.specs):
                nbytes = sum(extent.size for extent in header.extents.values())
                found.append((list(header.specs), WrittenShard(list(header.specs), nbytes, header.crc)))
            else:
                found.append(([], None))
        return found

    def record_for_copy(self, name: str, generation: int) -> bytes:
        if omitted := self.unlisted_shards():  # a copy numbers its shards anew, and so would look whole
            raise self.unlisted[omitted[0]]
        index = _parse_index(self.record.location.name, self.read_record(limits.HEADER_BYTES))
        count = len(self.data_files)
        renamed = {file.name: _shard_name(name, n, count, generation) for n, file in enumerate(self.data_files)}
        return _encode_index(index.get("metadata"), {each: renamed[file] for each, file in index["weight_map"].items()})

    def _own_extras(self, metadata: dict[str, Any]) -> Extras:
        text, crc = metadata.get(EXTRAS_KEY), metadata.get(_EXTRAS_CRC_KEY)
        if text is None and crc is None:
            return {}
        if not isinstance(text, str) or crc != f"{crc32c(text.encode(errors='replace')):08x}":
            raise DataLossError("the checksum of its tensorenv extras does not match")
        return decode_extras(text)

    def _try_header(self, number: int) -> Header | OpError:
        try:
            self.folder.require_inside(self.data_files[number])
        except InvalidArgumentError as error:  # not raised, so that a run still counts this as one of its steps
            return error
        try:
            file = RandomAccessFile(self.data_files[number])
            self.keep_open(number, file)
        except NotFoundError:
            return self.missing_shard(number)
        try:
            return _checked_header(file, number)
        except DataLossError as error:
            return DataLossError(file_types.placeholder_in(file) or error.message)


def _joined_extras(of_index: dict[str, Any], headers: list[Header]) -> Extras:
    """Joins the metadata of another tool's set, from its index and its shards. The first shard to give a key counts."""
    metadata: dict[Any, Any] = {}
    for header in headers:
        metadata = structure.decode_plain(header.extras.get("metadata", {"dict": []})) | metadata
    metadata = {key: value for key, value in of_index.items() if isinstance(value, str)} | metadata
    extras = headers[0].extras if headers else {}
    return extras | {"metadata": structure.encode_plain(metadata)} if metadata else extras


def _stem(name: str) -> str:
    return name.removesuffix(SUFFIX) if name.endswith(SUFFIX) else name + _PLAIN_STEM


def _shard_name(name: str, number: int, count: int, generation: int) -> str:
    """Gives a shard's file name.

    Other tools read `-of-` as the number of shards, so the generation stands apart from it.
    """
    if re.search(rf"{_GENERATION}\Z", _stem(name)):
        raise InvalidArgumentError("a sharded set's name cannot end in -g and five digits, which mark a generation")
    stem = _stem(name) if generation == count else f"{_stem(name)}-g{generation:05d}"
    return f"{stem}-{number + 1:05d}-of-{count:05d}{SUFFIX}"


def _encode_index(metadata: Any, homes: dict[str, str]) -> bytes:
    if refused := [file for file in set(homes.values()) if not _is_shard_name(file)]:
        raise InvalidArgumentError(f"an index cannot list the shard {min(refused)!r}: choose a name without \\ or ::")
    text = json.dumps({"metadata": metadata, "weight_map": homes}, indent=2).encode() + b"\n"
    limits.require_writable("the index", len(text), limits.HEADER_BYTES, "store large plain values as arrays")
    return text


def _packed(tensor: Tensor) -> Tensor:
    if tensor.nbytes % 2:
        cause = f"tensor {tensor.name!r} has an odd number of FP4 values, which safetensors cannot hold; bundle can"
        raise InvalidArgumentError(cause)
    return tensor._replace(nbytes=tensor.nbytes // 2, data=lambda: packing.pack_runs(chunks(tensor)))


class SafetensorsFormat(WritableFormat):
    """The safetensors format, with our checksums and extras in its metadata."""

    name = "safetensors"
    suffix = SUFFIX
    inner_name = "model.safetensors"
    record_suffix = _INDEX_SUFFIX
    reserved_names = frozenset({"", METADATA})

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        return is_header(start)

    def open_file(self, file: RandomAccessFile) -> Reader:
        return _FileReader(file)

    def open_record(self, record: RandomAccessFile) -> Reader:
        return _SetReader(record)

    def recognizes_record(self, file: str, start: bytes) -> bool:
        return _name_for_index(file) is not None or (file.endswith(".json") and b'"weight_map"' in start)

    def checkpoints_among(self, files: Sequence[str]) -> set[str]:
        sets = set(filter(None, map(_name_for_index, files)))
        found = set(sets)
        for file in itertools.filterfalse(shard_names.RankFile.named, super().checkpoints_among(files)):
            if (whole := self.whole_of(file)) is None:
                found.add(file)
            elif not sets:  # else the shards are taken to be theirs
                found.add(whole if _shard_count(file) != 1 and shard_names.is_surely_a_shard(file) else file)
        return found

    def holds(self, dtype: DType) -> bool:
        return dtype.plain.name in CODES

    def write_file(self, create: Create, tensors: Sequence[Tensor], extras: Extras, meter: Meter) -> WrittenShard:
        if float4s := {dtype for dtype in set(map(attrgetter("dtype"), tensors)) if dtype.plain is PACKED_F4.plain}:
            tensors = [_packed(tensor) if tensor.dtype in float4s else tensor for tensor in tensors]
        header = HeaderWriter(tensors, extras)
        advice = "set max_shard_size, or store large plain values as arrays"
        limits.require_writable("the header", header.size - 8, limits.HEADER_BYTES, advice)
        with create(header.file_size) as file:
            if file.reserve(header.size):
                encoded, crc = header.encode(write_checksummed(file, header.in_data_order, meter))
                file.write_at(0, encoded)
            else:
                checksums = write_checksummed(None, header.in_data_order, meter)
                encoded, crc = header.encode(checksums)
                file.append(encoded)
                if write_checksummed(file, header.in_data_order, meter) != checksums:
                    raise AbortedError("a tensor changed while it was being saved")
        return WrittenShard([tensor.name for tensor in tensors], header.file_size - header.size, crc)

    def shard_name(self, name: str, number: int, count: int, generation: int) -> str:
        return _shard_name(name, number, count, generation)

    def generation_of(self, shard: str) -> int:
        stem, _, _, count = shard.removesuffix(SUFFIX).rsplit("-", 3)
        return int(match[1] if (match := re.search(rf"{_GENERATION}\Z", stem)) else count)

    def extras_for_shard(self, extras: Extras) -> Extras:
        return {"metadata": structure.encode_plain(text)} if (text := text_metadata(extras)) else {}

    def shard_pattern(self, name: str) -> re.Pattern[str]:
        return re.compile(rf"{re.escape(_stem(name))}(?:\.safetensors|{_GENERATION})?-\d+-of-\d+\.safetensors")

    def other_records(self, name: str) -> list[str]:
        stem, _, variant = name.removesuffix(SUFFIX).rpartition(".")
        if not (stem and name.endswith(SUFFIX)):
            return []
        return [f"{stem}{SUFFIX}.index.{variant}.json", f"{stem}{SUFFIX}.{variant}{_INDEX_SUFFIX}"]

    def whole_of(self, shard: str) -> str | None:
        if (match := _SHARD_NAME.fullmatch(shard)) is None:
            return None
        stem, _, variant = match.groups("")
        stem = re.sub(rf"{_GENERATION}\Z", "", stem)
        return stem.removesuffix(_PLAIN_STEM) if stem.endswith(_PLAIN_STEM) else f"{stem}{variant}{SUFFIX}"

    def listed_shards(self, record: RandomAccessFile) -> list[str]:
        index = _parse_index(record.location.name, read_whole(record, limits.HEADER_BYTES))
        return sorted(set(index["weight_map"].values()))

    def encode_record(self, name: str, shards: Sequence[WrittenShard], generation: int, extras: Extras) -> bytes:
        encoded = encode_extras({**extras, "shards": [shard.header_crc for shard in shards]})
        metadata = {
            **{key: text for key, text in text_metadata(extras).items() if key not in _READ_BY_TRANSFORMERS},
            "total_size": sum(shard.nbytes for shard in shards),
            EXTRAS_KEY: encoded,
            _EXTRAS_CRC_KEY: f"{crc32c(encoded.encode()):08x}",
        }
        files = [_shard_name(name, number, len(shards), generation) for number in range(len(shards))]
        homes = {tensor: file for file, shard in zip(files, shards, strict=True) for tensor in shard.names}
        return _encode_index(metadata, homes)


FORMAT = SafetensorsFormat()
