"""Reads what `torch.export.save` writes: a zip with a program's graph, its weights and its constants.

The weights are in torch files within it, or since torch 2.9 in raw members that a JSON file describes.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from filesystems.errors import DataLossError, UnimplementedError
from filesystems.internal import RandomAccessFile

from ...core.checksum import ZIP
from ...core.dtypes import DType
from ...core.structure import Tree
from ..shared import zip_members
from ..shared.extras import parse_json
from ..shared.other_members import OtherMember, Role
from ..shared.reader import Extent
from ..shared.region import Region
from ..shared.trees import (
    Stored,
    TreeFormat,
    TreeReader,
    limit_expansion,
    malformed_as_damage,
    stored_in,
    stored_opaque,
)
from ..shared.zip_members import Member
from .pickles import StandIn, Unpickling
from .pytorch import containers
from .pytorch.views import Storage, dtype_named, view

_MARK = re.compile(r"([^/]+/)?archive_format|serialized_exported_program\.json")
_PROGRAM = re.compile(r"models/([^/]+)\.json")
_FIRST_LAYOUT = re.compile(r"serialized_(state_dict|constants)\.(pt|json)")  # torch files, whatever their suffix
_DTYPES = {  # torch._export.serde.schema.ScalarType
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip


def _role_of(name: str) -> Role:
    return Role.ASSET if name.startswith(("extra/", "extra_files/")) else Role.INCIDENTAL


class _Parser:
    def __init__(self, reader: TreeReader, number: int) -> None:
        self._reader, self._number = reader, number
        self._region = Region(reader.file(number))
        self._unpickling = Unpickling(self._region.size)
        entries = {entry.info.filename: entry for entry in zip_members.list_entries(self._region)}
        top = next(filter(None, map(_MARK.fullmatch, entries)))[1] or ""
        self._entries = {name.removeprefix(top): entry for name, entry in entries.items() if name.startswith(top)}
        self._unread = {name for name, entry in self._entries.items() if not entry.info.is_dir()}
        self._has_crcs = any(entry.info.CRC for entry in entries.values())
        self._member = functools.cache(self._find)
        self._is_big_endian = "byteorder" in self._entries and self._read("byteorder") == b"big"

    def _find(self, name: str) -> Member:
        if name not in self._entries:
            raise DataLossError(f"its member {name[:200]!r} is missing")
        self._unread.discard(name)
        return zip_members.find_member(self._region, self._entries[name])

    def _read(self, name: str) -> bytes:
        return zip_members.read_member(self._region, self._member(name))

    def _extent(self, name: str) -> Extent:
        (member := self._member(name)).require_readable()
        if member.is_compressed:
            raise UnimplementedError("this file of torch.export was zipped again: zip its members without compression")
        return Extent(self._number, member.offset, member.info.file_size, member.info.CRC if self._has_crcs else None)

    def _torch_file(self, name: str) -> Tree:
        _, offset, size, _ = self._extent(name)
        region = Region(self._region.file, offset, size)
        return containers.parse(self._reader, self._number, region, self._unpickling) if size else {}

    def _raw_tensor(self, name: str, meta: dict[str, Any]) -> Stored:
        dtype: DType = dtype_named(StandIn(f"torch.{_DTYPES.get(meta['dtype'], 'unknown')}"))
        shape, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
        extent = self._extent(name)
        if not extent.size and all(shape):  # a fake tensor
            return stored_opaque("meta", tuple(shape))
        storage = Storage(dtype, extent.size // (dtype.itemsize or 1), extent, is_big_endian=self._is_big_endian)
        return view(self._reader, storage, meta["storage_offset"]["as_int"], shape, strides)

    def _described(self, folder: str, payload: dict[str, Any]) -> Tree:
        name = f"{folder}/{payload['path_name']}"
        if payload["path_name"].startswith(("custom_obj_", "opaque_obj_")):
            return stored_opaque("custom object")
        return self._torch_file(name) if payload["use_pickle"] else self._raw_tensor(name, payload["tensor_meta"])

    def _table(self, program: str, kind: str) -> Tree:
        """A program's "weights" or "constants"."""
        folder = f"data/{kind}"
        if (name := f"{folder}/{program}.pt") in self._entries:
            return self._torch_file(name)
        text = self._read(f"{folder}/{program}_{kind}_config.json")
        self._unpickling.spend(32 * len(text))  # about the most that JSON takes as Python's objects
        payloads = parse_json(text, f"the list of its {kind}")["config"]
        return {name: self._described(folder, payload) for name, payload in payloads.items()}

    def _programs(self) -> dict[str, Tree]:
        """Each has its state dict, and then its constants, among which are the buffers that are not persistent."""
        if names := sorted(filter(_FIRST_LAYOUT.fullmatch, self._entries), reverse=True):
            return {"model": {key: node for name in names for key, node in self._torch_file(name).items()}}
        programs = [found[1] for found in map(_PROGRAM.fullmatch, self._entries) if found]
        return {name: {**self._table(name, "weights"), **self._table(name, "constants")} for name in programs}

    def tree(self) -> Tree:
        if not (programs := self._programs()):
            advice = "save the exported program with torch.export.save"
            raise UnimplementedError(
                f"it is a PT2 archive of compiled models, with the weights in their code: {advice}"
            )
        for name in sorted(self._unread):
            self._reader.other_members[name] = OtherMember(self._number, 0, self._entries[name], _role_of(name))
        self._reader.left_out["the program's graph"] = "it holds no tensor"
        limit_expansion(stored_in(programs), self._region.size)
        return next(iter(programs.values())) if len(programs) == 1 else programs


class Pt2Format(TreeFormat):
    """A PT2 archive. Its programs' weights and constants are read, and their graphs are left out."""

    name = "pt2"
    usual_suffixes = (".pt2",)
    is_export = True
    crc = ZIP
    framework = "torch"

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        return any(map(_MARK.fullmatch, zip_members.names_unless_arrays(start, file)))

    def parse(self, reader: TreeReader, number: int) -> Tree:
        with malformed_as_damage("its description of the weights"):
            return _Parser(reader, number).tree()


FORMAT = Pt2Format()
