"""Reads a record of any kind: which files it lists, whether they are intact, and how it reads under other names."""

from __future__ import annotations

import contextlib
import io
import os
import secrets
import string
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from ...core.location import Location
from ...errors import DataLossError, ReplacedError
from ...streams.raw import Source
from ...streams.reading import RandomAccessFile
from . import bundle, dcp, names, onnx, weight_map
from .alone import START_BYTES, has_telling_ending, own_check, starts_as_checkpoint
from .extents import GGUF_START, Extent, Listed, Stream, require
from .names import Kind

Opener = Callable[[str], AbstractContextManager[RandomAccessFile]]  # is given a name within the tree

_FORMATS = {Kind.BUNDLE: bundle, Kind.WEIGHT_MAP: weight_map, Kind.DCP: dcp, Kind.ONNX: onnx}
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)
_SPARE_COUNTS = 200  # above a bundle's own. A random one of them keeps a late request away from the next sync's files
_TRIES = 30
_BUFFER_BYTES = 1 << 16


class _Borrowed(Source):
    """A stream over a file that someone else owns.

    Closing it leaves the file open. It remembers a failure of the store, which `zipfile` would report as damage.
    """

    failure: OSError | None = None

    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer)
        except OSError as error:
            self.failure = error
            raise

    def close(self) -> None:
        self.closed = True


@contextlib.contextmanager
def _parsing(file: RandomAccessFile, name: str) -> Iterator[Stream]:
    """Gives a stream of a file. Whatever is wrong with the file's bytes becomes DATA_LOSS, under its name."""
    raw = _Borrowed(file)
    try:
        yield io.BufferedReader(raw, _BUFFER_BYTES)
    except (DataLossError, *_MALFORMED) as error:
        if raw.failure:
            raise raw.failure from None
        raise DataLossError(f"{name}: {error if isinstance(error, DataLossError) else 'it is malformed'}") from error


def is_within_directory(path: str) -> bool:
    """Whether a relative path that was read from a file is sure to stay within that file's directory."""
    has_odd_sign = any(sign in path for sign in ("\\", "\0", "::")) or (os.name == "nt" and ":" in path)
    return not has_odd_sign and all(segment.rstrip(" ") not in ("", ".", "..") for segment in path.split("/"))


def _listed(record: str, file: RandomAccessFile) -> Listed:
    """Gives what a record lists, by names within the tree, without files outside its directory or that are not data."""
    kind = names.kind_of(record)
    if kind is None:
        return {}
    with _parsing(file, record) as stream:
        if kind is Kind.FIRST_PART:
            require(stream.read(len(GGUF_START)) == GGUF_START, "it is no GGUF")
            return {part: [Extent(0, 1)] for part in names.parts_of(record)[1:]}
        found = _FORMATS[kind].listed(stream, names.base_name(record))
    inside = {names.beside(record, path): extents for path, extents in found.items() if is_within_directory(path)}
    return {name: extents for name, extents in inside.items() if names.stage(name) is names.Stage.DATA}


def shards_of(record: str, file: RandomAccessFile) -> dict[str, bool]:
    """The files that a record lists, and whether each must exist. DATA_LOSS if it cannot be read as a record."""
    return {shard: bool(extents) for shard, extents in _listed(record, file).items()}


def needs_of(record: str, file: RandomAccessFile) -> dict[str, int]:
    """For a publisher's patch, the records of the versions that it needs, with their sequences. For any other, none."""
    if names.kind_of(record) is not Kind.BUNDLE:
        return {}
    if bundle.PATCH_VERSION not in file.read(0, min(bundle.HEADER_START, file.size)):
        return {}
    with _parsing(file, record) as stream:
        chain = {f"{name}.index": sequence for name, sequence in bundle.extras(stream)["patch"]}
        return {names.beside(record, name): sequence for name, sequence in chain.items() if is_within_directory(name)}


def is_record(name: str, opened: Opener) -> bool:
    """Whether a file that is named as a record reads as one."""
    with contextlib.suppress(DataLossError, FileNotFoundError, ReplacedError), opened(name) as file:
        _listed(name, file)
        return names.kind_of(name) is not None
    return False


def may_be_checkpoint(name: str) -> bool:
    """Whether `damage_in` can tell anything of a file of that name."""
    return bool(names.kind_of(name) or own_check(names.base_name(name)))


def _check_file(name: str, file: RandomAccessFile, extents: list[Extent], by_itself: bool) -> None:
    with _parsing(file, name) as stream:
        for extent in sorted(extents, key=lambda extent: extent.offset):
            require(extent.offset + extent.size <= file.size, f"it is truncated to {file.size} bytes")
            if extent.check:
                stream.seek(extent.offset)
                extent.check(stream, extent.size)
        if by_itself and (check := own_check(names.base_name(name))):
            stream.seek(0)
            check(stream, file.size)


def damage_in(record: str, present: Container[str], opened: Opener) -> str | None:
    """Reads a checkpoint through, and says what is wrong with it. `record` may also be its only file.

    It finds a file that is missing, one that is shorter than the record or its own header says, and any bytes that
    differ from a checksum, also in the versions that a patch needs. None means only that there is no such sign.
    """
    try:
        for other, sequence in _check_own_files(record, present, opened).items():
            require(other in present, f"{other}, which this patch needs, is missing")
            with opened(other) as file, _parsing(file, other) as stream:
                require(bundle.extras(stream)["run"]["sequence"] == sequence, "it is not the one that the patch needs")
            _check_own_files(other, present, opened)
    except DataLossError as error:
        return error.message
    return None


def _check_own_files(record: str, present: Container[str], opened: Opener) -> dict[str, int]:
    """Checks a record and its shards, and raises DATA_LOSS at any damage. Gives what `needs_of` does."""
    kind = names.kind_of(record)
    with opened(record) as file:
        shards, needs = _listed(record, file), needs_of(record, file)
        _check_file(record, file, [], by_itself=kind in (None, Kind.FIRST_PART))
    for shard, extents in shards.items():
        require(shard in present or not extents, f"{shard} is missing")
        if extents:
            with opened(shard) as file:
                _check_file(shard, file, extents, by_itself=kind in (Kind.WEIGHT_MAP, Kind.FIRST_PART))
    return needs


def is_intact(record: str, present: Container[str], opened: Opener) -> bool:
    """Whether it is a checkpoint, and shows no damage. A name such as `table.bin` does not make a file one."""
    if not (names.kind_of(record) or has_telling_ending(record)):
        with opened(record) as file:
            is_known = starts_as_checkpoint(bytes(file.read(0, min(START_BYTES, file.size))))
            end = len(bundle.TABLE_END)
            if not (is_known or file.read(max(0, file.size - end), end) == bundle.TABLE_END):
                return False
    return damage_in(record, present, opened) is None


def _under_another_count(record: str, shards: Collection[str]) -> dict[str, str]:
    """Gives a bundle's shards new names, by changing the count at their end."""
    count = int(next(iter(shards)).rpartition("-")[2])
    spare = 1 + (count + secrets.randbelow(_SPARE_COUNTS)) % bundle.MOST_SHARDS
    pairs = zip(bundle.shard_names(record, count), bundle.shard_names(record, spare), strict=False)
    return {old: new for old, new in pairs if old in shards}


def _under_other_stems(shards: Collection[str]) -> dict[str, str]:
    """Gives shards new names with random stems.

    Each keeps its length and its ending, by which its format is known. Those that share a stem share the new one.
    """
    stems: dict[str, str] = {}
    new_names = {}
    for shard in shards:
        base = names.base_name(shard)
        stem = base.partition(".")[0] or base
        letters = "".join(secrets.choice(string.ascii_lowercase) for _ in os.fsencode(stem))
        new_names[shard] = names.beside(shard, stems.setdefault(stem, letters) + base[len(stem) :])
    return new_names


def spare_names(record: str, shards: Collection[str], are_free: Callable[[list[str]], bool]) -> dict[str, str] | None:
    """Other names for all of a checkpoint's shards, for `renamed`. None if its record cannot list any others."""
    kind = names.kind_of(record)
    if kind not in _FORMATS:
        return None
    for _ in range(_TRIES):
        spares = _under_another_count(record, shards) if kind is Kind.BUNDLE else _under_other_stems(shards)
        if len(set(spares.values())) == len(shards) and are_free(list(spares.values())):
            return spares
    return None


def renamed(record: str, file: RandomAccessFile, spares: Mapping[str, str]) -> bytes:
    """The bytes of a record that lists the same shards under their `spare_names`."""
    kind, start = names.kind_of(record), len(names.beside(record, ""))
    assert kind is not None
    new_names = {old[start:]: new[start:] for old, new in spares.items() if old.startswith(record[:start])}
    with _parsing(file, record) as stream:
        content: bytes = _FORMATS[kind].renamed(stream, new_names)
    return content


def opener_in(top: Location) -> Opener:
    """Gives a function that opens a file by its name within the tree `top`."""
    return lambda name: RandomAccessFile(top.child(name))
