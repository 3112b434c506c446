"""Reads a sharded set: an index, and the safetensors files that it lists."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Collection, Iterable
from typing import Any

from filesystems.errors import DataLossError, InvalidArgumentError, NotFoundError, OpError
from filesystems.internal import RandomAccessFile, parallel

from ...core import limits, structure
from ...core.checksum import crc32c
from ..shared import file_types, shard_names
from ..shared.extras import Extras, decode_extras
from .header import EXTRAS_KEY, Header, read_header
from .index import EXTRAS_CRC_KEY, WrittenShard, encode_index, parse_index
from .names import INDEX_SUFFIX, shard_name
from .reader import SafetensorsReader, checked_header

_MOST_LOOKS = 8  # at single shards, before all the other headers are fetched at once


class SetReader(SafetensorsReader):
    """Reads a sharded set. On a remote store, a shard's header is fetched only when it is needed."""

    def __init__(self, record: RandomAccessFile) -> None:
        super().__init__(record)
        self.location = record.location.sibling(record.location.name.removesuffix(INDEX_SUFFIX))
        index = parse_index(record.location.name, self.read_record(limits.HEADER_BYTES))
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
        index = parse_index(self.record.location.name, self.read_record(limits.HEADER_BYTES))
        count = len(self.data_files)
        renamed = {file.name: shard_name(name, n, count, generation) for n, file in enumerate(self.data_files)}
        return encode_index(index.get("metadata"), {each: renamed[file] for each, file in index["weight_map"].items()})

    def _own_extras(self, metadata: dict[str, Any]) -> Extras:
        text, crc = metadata.get(EXTRAS_KEY), metadata.get(EXTRAS_CRC_KEY)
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
            return checked_header(file, number)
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
