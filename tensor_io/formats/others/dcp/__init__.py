"""Reads torch.distributed.checkpoint (DCP): a directory of each rank's chunks.

`index` reads one that has a `.metadata` file, and `slices` one that has only safetensors.
"""

from __future__ import annotations

import re

from filesystems.errors import UnimplementedError
from filesystems.internal import Listing, Location, RandomAccessFile

from ....core.checksum import ZIP
from ....core.structure import Tree
from ...safetensors.header import is_header, is_ours
from ...shared import zip_members
from ...shared.reader import Reader
from ...shared.shard_names import RankFile
from ...shared.trees import TreeFormat, TreeReader, malformed_as_damage
from ..pytorch import containers
from .index import parse_index
from .slices import open_slices

_RECORD = ".metadata"
_RECORD_START = re.compile(rb"\x80.{0,24}torch\.distributed\.(?:_shard\.)?checkpoint\.metadata", re.S)
_SHARD_SUFFIX = ".distcp"
_SHARD_NAME = re.compile(r"__\d+_\d+\.distcp")


class DcpFormat(TreeFormat):
    """A DCP directory, which is opened by its `.metadata` or by any rank's file."""

    name = "dcp"
    usual_names = (_RECORD, f"__0{_RECORD}")
    crc = ZIP
    framework = "torch"

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        name = file.location.name
        if RankFile.named(name):
            return (is_header(start) and not is_ours(start)) or start.startswith(zip_members.MAGIC)
        if name.endswith(_SHARD_SUFFIX):  # what one begins with depends on the serialization and the extensions
            return _SHARD_NAME.fullmatch(name) is not None or containers.is_zip(start, file)
        return _RECORD_START.match(start) is not None

    def within(self, directory: Location, listing: Listing) -> Location | None:
        """Gives the first rank's safetensors file, since any of them stands for them all."""
        first = min(filter(RankFile.named, listing.files), default=None)
        return directory.child(first) if first else None

    def open_file(self, file: RandomAccessFile) -> Reader:
        if RankFile.named(file.location.name):
            return open_slices(file, self)
        if re.fullmatch(r"__\d+\.metadata", file.location.name):
            raise UnimplementedError("it has an index for each rank: save it without `use_collectives=False`")
        if file.location.name.endswith(_SHARD_SUFFIX):
            with file:
                file = RandomAccessFile(file.location.sibling(_RECORD))
        return super().open_file(file)

    def parse(self, reader: TreeReader, number: int) -> Tree:
        reader.location = reader.record.location.parent
        with malformed_as_damage("its index"):
            return parse_index(reader)


FORMAT = DcpFormat()
