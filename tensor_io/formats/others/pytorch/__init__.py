"""What `torch.save` and `torch.jit.save` write: a pickle that describes views, and the storages under them."""

from __future__ import annotations

from filesystems.internal import RandomAccessFile

from ....core.checksum import ZIP
from ....core.structure import Tree
from ...shared.region import Region
from ...shared.trees import TreeFormat, TreeReader
from . import containers, streams


class PytorchFormat(TreeFormat):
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
