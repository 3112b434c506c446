"""Provides the driver for `tar://`.

fsspec's own does not find a member named `./NAME`, nor see that a tar is compressed.
"""

from __future__ import annotations

import contextlib
import io
import posixpath
import tarfile
from typing import IO, Any

from fsspec.archive import AbstractArchiveFileSystem

_MODES = {b"\x1f\x8b": "r:gz", b"BZh": "r:bz2", b"\xfd7zXZ\0": "r:xz"}


def _tidy(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))[1:]


class TarDriver(AbstractArchiveFileSystem):  # type: ignore[misc]
    """Reads the members of a plain or compressed tar.

    Of several members with one name the last counts, as when the tar is unpacked.
    """

    root_marker = ""
    cachable = False

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        start = file.read(tarfile.BLOCKSIZE)
        file.seek(0)
        # Left to try each kind in turn, tarfile would take an outage for a sign that it is not of that kind.
        mode = next((mode for magic, mode in _MODES.items() if start.startswith(magic)), "r:")
        mode = "r:" if start[257:262] == b"ustar" else mode  # a plain one begins with a name, which may be any
        self._tar: tarfile.TarFile = tarfile.open(fileobj=file, mode=mode)  # type: ignore[call-overload]  # noqa: SIM115
        self._members = {name: member for member in self._tar if (name := _tidy(member.name))}
        self.dir_cache = {
            name: {"name": name, "size": 0, "type": "directory"} for name in self._all_dirnames(self._members)
        }
        self.dir_cache |= {name: self._describe(name, member) for name, member in self._members.items()}

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return _tidy(path)

    def _get_dirs(self) -> None:
        """`dir_cache` is complete from the start."""

    def _content(self, member: tarfile.TarInfo) -> IO[bytes] | None:
        """Opens a member, following links. Gives None if it leads to no file."""
        with contextlib.suppress(KeyError, RecursionError):
            return self._tar.extractfile(member)
        return None

    def _describe(self, name: str, member: tarfile.TarInfo) -> dict[str, Any]:
        size = member.size
        if (member.islnk() or member.issym()) and (target := self._content(member)):
            size = target.seek(0, io.SEEK_END)
        return {"name": name, "size": size, "mtime": member.mtime, "type": "directory" if member.isdir() else "file"}

    def _open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
        if path not in self._members or (content := self._content(self._members[path])) is None:
            raise FileNotFoundError(path)
        return content
