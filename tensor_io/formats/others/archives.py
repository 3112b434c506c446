"""Reads a zip or a tar around torch files or pickles of arrays, as stable-baselines3 and NeMo write."""

from __future__ import annotations

import contextlib
import re
import zipfile
from typing import NamedTuple

from filesystems.errors import DataLossError, InvalidArgumentError, OpError, UnimplementedError
from filesystems.internal import RandomAccessFile

from ...core import limits, structure
from ...core.checksum import ZIP
from ...core.structure import Tree
from ..shared import file_types, tar_members, zip_members
from ..shared.base import START_BYTES
from ..shared.other_members import OtherMember, Role, member_url, role_of_file
from ..shared.region import Region
from ..shared.trees import TreeFormat, TreeReader, limit_expansion, stored_in, stored_opaque
from . import npy, pickled
from .pickles import Unpickling
from .pytorch import containers, streams

_WEIGHTS = (*file_types.CHECKPOINTS, ".safetensors", ".npz", ".pt2", ".th", ".zarray", ".pdopt")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)$")
_STARTS = (zip_members.MAGIC, npy.MAGIC, b"\x89HDF", b"GGUF")
_MOST_TO_LOOK_INTO = 100  # each takes a request; beyond the largest so many, only a name shows weights
_MOST_TO_INFLATE = 32 << 20  # of a compressed tar, to find a name for the refusal


class _Member(NamedTuple):
    name: str
    start: bytes  # its first bytes, if they were read
    content: Region | None  # if its bytes lie in the archive as they are
    entry: zip_members.Entry | None = None  # in a zip

    @property
    def may_hold_weights(self) -> bool:
        is_safetensors = self.start[4:9] == b"\0\0\0\0{"
        is_container = tar_members.is_tar(self.start) or streams.is_stream(self.start)
        is_known = self.start.startswith(_STARTS) or is_safetensors or is_container
        is_sign = _is_named_as_weights(self.name) or is_known or pickled.is_pickle(self.start)
        return is_sign and role_of_file(self.name) is Role.ASSET


def _is_named_as_weights(name: str) -> bool:
    return _COMPRESSED.sub("", name.lower()).endswith(_WEIGHTS) and role_of_file(name) is Role.ASSET


def _to_look_into(sizes: dict[str, int]) -> set[str]:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_TO_LOOK_INTO]
    return {*largest, *filter(_is_named_as_weights, sizes)}


def _in_zip(region: Region) -> list[_Member]:
    entries = [entry for entry in zip_members.list_entries(region) if not entry.info.is_dir()]
    members, chosen = [], _to_look_into({entry.info.filename: entry.info.file_size for entry in entries})
    for entry in entries:
        name, start, content = entry.info.filename, b"", None
        if name in chosen:
            member = zip_members.find_member(region, entry)
            with contextlib.suppress(UnimplementedError, limits.LimitError):  # opening it alone gives the reason
                start = zip_members.MemberStream(member, region.file.read).read(START_BYTES)
                if entry.info.compress_type == zipfile.ZIP_STORED:
                    content = Region(region.file, member.offset, entry.info.file_size)
        members.append(_Member(name, start, content, entry))
    return members


def _in_tar(region: Region) -> list[_Member]:
    listed = list(tar_members.members_of(region))
    chosen = _to_look_into({name: content.size if content else 0 for name, content in listed})
    return [_Member(name, each.read(START_BYTES) if each and name in chosen else b"", each) for name, each in listed]


def _weights_in_compressed_tar(file: RandomAccessFile) -> str | None:
    return next(filter(_is_named_as_weights, tar_members.first_names(Region(file), _MOST_TO_INFLATE)), None)


class _Parser:
    def __init__(self, reader: TreeReader, number: int) -> None:
        self._reader, self._number = reader, number
        self._region = Region(reader.file(number))
        self._is_zip = self._region.read(len(zip_members.MAGIC)) == zip_members.MAGIC
        self._unpickling = Unpickling(self._region.size)

    def _weights(self, member: _Member) -> Tree:
        """Parses a member that may hold weights. None for a pickle without arrays."""
        reader, content = self._reader, member.content
        if content and containers.is_torch_file(member.start, content):
            return containers.parse(reader, self._number, content, self._unpickling)
        if content and pickled.is_pickle(member.start):
            content.seek(0)
            tree = pickled.parse(reader, self._number, content, self._unpickling)
            return tree if structure.refs(tree) else None
        url = member_url("zip" if self._is_zip else "tar", member.name, reader.location)
        cause = f"its member {member.name!r} is compressed, a link or in another format: open it alone, as {url}"
        return stored_opaque("archive member", fault=UnimplementedError(cause))

    def _weights_or_fault(self, member: _Member) -> Tree:
        try:
            return self._weights(member)
        except (DataLossError, UnimplementedError) as error:
            self._unpickling.made.clear()
            kind: type[OpError] = DataLossError if isinstance(error, DataLossError) else UnimplementedError
            return stored_opaque("archive member", fault=kind(f"in its member {member.name!r}: {error.message}"))

    def _note(self, member: _Member, is_read: bool) -> None:
        """Notes a member with the reader, so that `verify`, `diff` and `convert` know of it."""
        if member.entry is None:
            if not is_read and role_of_file(member.name) is Role.ASSET:
                self._reader.omitted[f"its member {member.name!r}"] = None
        elif not is_read:
            self._reader.other_members[member.name] = OtherMember(
                self._number, 0, member.entry, role_of_file(member.name)
            )
        elif not member.start.startswith(zip_members.MAGIC):  # it has no checksums of its own
            self._reader.other_members[member.name] = OtherMember(self._number, 0, member.entry, Role.INCIDENTAL)

    def tree(self) -> Tree:
        """Gives the tree of the one member with weights, or a dict of several by their names."""
        members = _in_zip(self._region) if self._is_zip else _in_tar(self._region)
        by_name, trees = {member.name: member for member in members}, {}  # the last of a name counts
        for member in by_name.values():
            if member.may_hold_weights and (tree := self._weights_or_fault(member)) is not None:
                trees[member.name] = tree
            self._note(member, is_read=member.name in trees)
        if not trees and any(
            f"{name.partition('/')[0]}/model.json" in by_name for name in by_name if "/tensors/" in name
        ):
            raise UnimplementedError("it is early TorchScript, with a model.json: have its torch save its state_dict()")
        if not trees:
            raise InvalidArgumentError(f"it is a {'zip' if self._is_zip else 'tar'} file that holds no arrays")
        limit_expansion(stored_in(trees), self._region.size)
        return next(iter(trees.values())) if len(trees) == 1 else trees


class ArchiveFormat(TreeFormat):
    """A zip or a tar with weights among its members. A compressed tar is recognized only to be refused."""

    name = "archive"
    usual_suffixes = (".nemo",)
    is_export = True
    crc = ZIP
    framework = "torch"

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        if tar_members.is_compressed(start):
            return _weights_in_compressed_tar(file) is not None
        if tar_members.is_tar(start):
            with contextlib.suppress(DataLossError):
                return any(member.may_hold_weights for member in _in_tar(Region(file)))
            return True  # a damaged one, of which `parse` says so
        if zip_members.names_unless_arrays(start, file):
            with contextlib.suppress(DataLossError):
                members = _in_zip(Region(file))
                is_npz = any(member.start.startswith(npy.MAGIC) for member in members)
                return not is_npz and any(member.may_hold_weights for member in members)
        return False

    def parse(self, reader: TreeReader, number: int) -> Tree:
        file = reader.file(number)
        if tar_members.is_compressed(bytes(file.read(0, START_BYTES))):
            url = member_url("tar", _weights_in_compressed_tar(file) or "NAME", reader.location)
            raise UnimplementedError(f"it is a compressed tar: open its member as {url}, or unpack it, which is faster")
        return _Parser(reader, number).tree()


FORMAT = ArchiveFormat()
