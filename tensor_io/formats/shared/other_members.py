"""Describes what a zip checkpoint holds beside its tensors and their index."""

from __future__ import annotations

import enum
import hashlib
import re
from typing import NamedTuple

from filesystems.internal import Location

from . import zip_members
from .region import Region

_BLOCK_BYTES = 4 << 20
_MANGLING = re.compile(rb"\.___torch_mangle_\d+")  # TorchScript numbers each use of a class in a process
_DEFINITION = re.compile(rb"^(?=class |def )", re.MULTILINE)


class Role(enum.Enum):
    """What a member means to the model, which decides how it is compared. Members of every role are verified."""

    ASSET = enum.auto()  # such as a vocabulary, which gives the weights their meaning
    CODE = enum.auto()  # TorchScript's
    INCIDENTAL = enum.auto()  # it may differ between saves of one model, as the paths in debug records do


class OtherMember(NamedTuple):
    """A member of a zip that holds neither tensors nor their index."""

    file: int  # the zip's place in `Reader.data_files`
    start: int  # of the zip, within that file
    entry: zip_members.Entry
    role: Role

    def digests(self, region: Region) -> set[bytes]:
        """Reads and verifies the member, and gives its SHA-256 hashes.

        Code has one for each definition, since those move between its files.
        """
        member = zip_members.find_member(region, self.entry)
        if self.role is Role.CODE:
            code = _MANGLING.sub(b"", zip_members.read_member(region, member))
            return {hashlib.sha256(each).digest() for each in _DEFINITION.split(code) if each}
        stream = zip_members.MemberStream(member, lambda offset, size: region.file.read(region.start + offset, size))
        digest = hashlib.sha256()
        while stream.left:
            digest.update(stream.read(_BLOCK_BYTES))
        if member.info.CRC:  # torch can be told to leave them all at zero
            stream.check()
        return {digest.digest()}


def member_url(protocol: str, name: str, archive: Location) -> str:
    """Gives the URL that opens a member of a zip or a tar as a file of its own."""
    return f"{protocol}://{name}::{archive}"


def role_of_file(name: str) -> Role:
    """Gives a member's role where its format gives it none: an asset, unless macOS added it to the zip."""
    return Role.INCIDENTAL if name.rpartition("/")[2].startswith(("._", ".DS_Store")) else Role.ASSET
