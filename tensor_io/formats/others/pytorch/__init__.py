"""Reads what `torch.save` and `torch.jit.save` write: a pickle that describes views, and the storages under them.

Start with `containers`, which finds the pickle and the storages. `objects` then turns the pickle into a tree, and
`views` says where each tensor's bytes are.
"""

from __future__ import annotations

from filesystems.internal import RandomAccessFile

from ....core.checksum import ZIP
from ....core.structure import Tree
from ...shared.region import Region
from ...shared.trees import TreeFormat, TreeReader
from . import containers, streams


class PytorchFormat(TreeFormat):
    """A torch file: a zip, or the older stream or tar."""

    name = "pytorch"
    usual_names = ("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin")
    usual_suffixes = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar")
    crc = ZIP
    framework = "torch"

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        return containers.is_zip(start, file) or streams.is_stream(start) or containers.is_tar(start, Region(file))

    def parse(self, reader: TreeReader, number: int) -> Tree:
        return containers.parse(reader, number, Region(reader.file(number)))


FORMAT = PytorchFormat()
