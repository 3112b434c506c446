"""Reads one safetensors file. `SafetensorsReader` has what that shares with reading a sharded set."""

from __future__ import annotations

from operator import itemgetter
from typing import NamedTuple

from filesystems.errors import DataLossError, FailedPreconditionError, UnimplementedError
from filesystems.internal import RandomAccessFile, described

from ...core.dtypes import PACKED_F4
from ..shared import shard_names
from ..shared.decoding import packed_piece
from ..shared.reader import Extent, Listed, Reader, Spec, raw_spec
from .header import Header, read_header, slice_starts
from .names import shard_count, whole_of


def checked_header(file: RandomAccessFile, number: int) -> Header:
    """Reads a file's header, and raises DATA_LOSS if the file is longer than that says."""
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
    header = checked_header(file, 0)
    if file.size < header.file_size:
        raise DataLossError(f"it has {file.size} of its {header.file_size} bytes")
    for dtype in {spec.dtype for spec in header.specs.values()}:
        if not dtype.is_raw or dtype is PACKED_F4:
            raise UnimplementedError(f"it has tensors of type {dtype}")
    names = sorted(header.extents, key=header.extents.__getitem__)
    header_size = file.size - sum(extent.size for extent in header.extents.values())
    return Layout(header_size, {name: (header.specs[name], header.extents[name]) for name in names})


class SafetensorsReader(Reader):
    """Takes in what a header says of a file's tensors, and marks those that cannot be read."""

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


class FileReader(SafetensorsReader):
    """Reads a checkpoint of one file."""

    def __init__(self, file: RandomAccessFile) -> None:
        super().__init__(file)
        header = checked_header(file, 0)
        self.specs, self.extents, self.extras = header.specs, header.extents, header.extras
        self.block_crcs = header.block_crcs
        self._note_truncation(0, header)
        self._refuse_slices(0, header)
        self._describe_packed()
        whole, count = whole_of(file.location.name), shard_count(file.location.name)
        if whole and count > 1 and shard_names.belongs_to(file.location, whole):
            self.note_one_shard(whole, count)
