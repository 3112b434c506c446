"""Stores each of `files=` as a tensor of bytes, so that it is committed, verified, copied and pruned with the rest.

Where there is no state, the weights among them are taken apart, into a header and ordinary tensors. So each has its own
checksum, and `dedupe` shares those that are frozen. Side by side they are the file again, byte for byte.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from filesystems import internal as fs
from filesystems.errors import AbortedError, DataLossError, InvalidArgumentError, UnimplementedError
from filesystems.internal import (
    BackendReader,
    FileStat,
    Location,
    RandomAccessFile,
    described,
    locate_expanded,
    require_type,
)

from ..core import dtypes, structure
from ..core.checksum import crc32c
from ..core.dtypes import Array
from ..core.limits import LimitError
from ..core.structure import Ref
from ..core.tensors import BLOCK_BYTES, Tensor
from ..formats.safetensors.reader import Layout, layout_of
from ..formats.shared import model_folder
from ..formats.shared.extras import FORMAT_VERSION, why_no_file_names
from ..formats.shared.reader import Extent, Spec
from .options import Files
from .plan import Plan

_PREFIX = ".files/"
_LONGEST_NAME = 4096  # which every format can hold


def files_below(directory: Location) -> dict[str, Location]:
    """All files below a directory, by their relative names."""
    return {name: directory.child(name) for name in sorted(fs.scan(directory).files)}


def bytes_spec(size: int) -> Spec:
    """The type and shape of the tensor that holds a file of this size."""
    return Spec(dtypes.named("uint8"), (size,), size)


class _InMemory(BackendReader):
    def __init__(self, data: bytes) -> None:
        self._data, self.stat = memoryview(data), FileStat(len(data), 0, False)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        part = self._data[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        return len(part)


class _Source:
    """One version of a file, which is read in parts that lie side by side. A change gives ABORTED."""

    def __init__(self, name: str, given: Any, checkpoint: Location) -> None:
        self._data: bytes | None = None
        if isinstance(given, Location) or (fs.is_path(given) and not isinstance(given, str | bytes)):
            self._location = locate_expanded(given).absolute()
        else:
            require_type(
                f"files[{name!r}]", given, bytes | bytearray | memoryview | str, "bytes, text or a pathlib.Path"
            )
            # `bytes` copies a buffer, which its owner may go on changing.
            self._data = given.encode(errors="surrogateescape") if isinstance(given, str) else bytes(given)
            self._location = checkpoint
        self._size = fs.file_size(self._location) if self._data is None else len(self._data)
        self._parts = [range(self._size)]
        self._layout: Layout | None = None
        self._version: FileStat | None = None

    def _open(self) -> RandomAccessFile:
        if self._data is not None:
            return RandomAccessFile(self._location, reader=_InMemory(self._data))
        file = self._version and fs.open_unread(self._location, self._version)
        file = file or RandomAccessFile(self._location)
        self._version = file.stat
        return file

    def read(self) -> bytes:
        with self._open() as file:
            return file.read_rest(0)

    def layout(self) -> Layout | None:
        """Where the tensors of a safetensors file lie, if it can be taken apart.

        None for any other file, and for a remote one, where each tensor would take a request.
        """
        if self._data is None and self._location.is_remote:
            return None
        try:
            with self._open() as file:
                return layout_of(file)
        except (DataLossError, UnimplementedError, LimitError):
            return None

    def whole(self, key: str) -> list[Tensor]:
        """The file as one tensor of bytes, under `key`."""
        return [self._tensor(key, bytes_spec(self._size), self._parts[0])]

    def taken_apart(self, key: str, layout: Layout) -> list[Tensor]:
        """Its header, under `key`, and its tensors."""
        located = {key: (bytes_spec(layout.header_size), Extent(0, 0, layout.header_size)), **layout.tensors}
        parts = {name: range(extent.offset, extent.offset + extent.size) for name, (_, extent) in located.items()}
        self._layout, self._parts = layout, list(parts.values())
        return [self._tensor(name, spec, parts[name]) for name, (spec, _) in located.items()]

    def _tensor(self, name: str, spec: Spec, part: range) -> Tensor:
        if self._data is None:
            return Tensor(name, *spec, functools.partial(self._chunks, part, spec.dtype.storage))
        values = np.frombuffer(memoryview(self._data)[part.start : part.stop], spec.dtype.storage)
        return Tensor(name, *spec, values.reshape(spec.shape))

    def _blocks(self, file: RandomAccessFile, part: range) -> Iterator[bytearray]:
        for start in range(part.start, part.stop, BLOCK_BYTES):
            block = bytearray(min(BLOCK_BYTES, part.stop - start))
            if file.read_in_parts(start, memoryview(block)) < len(block):
                raise self._changed()
            yield block

    @functools.cached_property
    def _first_reading(self) -> dict[range, int]:
        """The CRC of each part, unless the store reads by version.

        Only a second reading shows a change: a file's time may stay through a quick write, or one to a mapping.
        """
        with self._open() as file:
            crcs = dict.fromkeys([] if self._location.backend.reads_by_version else self._parts, 0)
            for part in crcs:
                for block in self._blocks(file, part):
                    crcs[part] = crc32c(block, crcs[part])
        if self._layout and self.layout() != self._layout:
            raise self._changed()
        return crcs

    def _chunks(self, part: range, storage: np.dtype[Any]) -> Iterator[Array]:
        expected, crc = self._first_reading.get(part), 0
        with self._open() as file:
            for block in self._blocks(file, part):
                crc = crc32c(block, crc)
                yield np.frombuffer(block, storage)
            if expected not in (None, crc) or file.size != self._size or file.read(self._size, 1):
                raise self._changed()

    def _changed(self) -> Exception:
        cause = "it changed while it was being saved: save when nothing writes to it, or give its bytes"
        return described(AbortedError(cause), "read", self._location)


def _layouts_of_weights(plan: Plan, sources: dict[str, _Source]) -> dict[str, Layout]:
    """The layouts of the files that are to be taken apart: all of the folder's own weights, or none."""
    if plan.tensors or plan.notes.unheld or "structure" in plan.extras:
        return {}
    names = model_folder.weight_files(sources, lambda name: sources[name].read())
    layouts = {name: layout for name in names if (layout := sources[name].layout())}
    tensors = [(name, spec.dtype) for layout in layouts.values() for name, (spec, _) in layout.tensors.items()]

    def fits(name: str, dtype: dtypes.DType) -> bool:
        is_free = name.isprintable() and name not in plan.format.reserved_names and not name.startswith(_PREFIX)
        return is_free and len(name) < _LONGEST_NAME and plan.format.holds(dtype)

    are_distinct = len(dict(tensors)) == len(tensors)
    return layouts if len(layouts) == len(names) and are_distinct and all(fits(*each) for each in tensors) else {}


def add_files(plan: Plan, files: Files) -> None:
    """Adds a save's `files=` to its plan, as tensors and as the extras that list them."""
    if files is None:
        return
    if not isinstance(files, Mapping):
        if isinstance(files, bytes) or not fs.is_path(files):
            require_type("files", files, Mapping, "a directory, or a dict of names and contents")
        directory = locate_expanded(files).absolute().at_one_commit()
        if fs.is_inside(plan.location, directory):
            raise InvalidArgumentError(
                f"files={str(directory)!r} holds the checkpoint itself: name the files in a dict"
            )
    contents: Mapping[str, Any] = files if isinstance(files, Mapping) else files_below(directory)
    if why := why_no_file_names(contents):
        raise InvalidArgumentError(f"files: {why}")
    refs = {name: Ref(_PREFIX + name) for name in contents}
    structure.make_distinct(list(refs.values()), [*(t.name for t in plan.tensors), *plan.extras.get("ties", ())])
    plan.format.check_names([ref.name for ref in refs.values()])
    sources = {name: _Source(name, given, plan.location) for name, given in contents.items()}
    layouts = _layouts_of_weights(plan, sources)
    for name, source in sources.items():
        key = refs[name].name
        plan.tensors += source.taken_apart(key, layouts[name]) if name in layouts else source.whole(key)
    if refs:
        plan.extras |= {"files": {name: ref.name for name, ref in refs.items()}, "version": FORMAT_VERSION}
    if layouts:
        plan.extras["parts"] = {name: list(layout.tensors) for name, layout in layouts.items()}
