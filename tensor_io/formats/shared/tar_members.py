"""Lists the members of a tar, from its headers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from filesystems.errors import DataLossError, OpError

from .region import Region

_COMPRESSIONS = {b"\x1f\x8b": "gz", b"BZh": "bz2", b"\xfd7zXZ\0": "xz"}
_BLOCK_BYTES = 512


class Member(NamedTuple):
    """A file in a tar."""

    name: str  # without the `./` that `tar -C directory .` puts in front
    content: Region | None  # unless it is a link, or has holes


def is_tar(start: bytes) -> bool:
    """Whether a file's first bytes are those of a tar archive."""
    return start[257:262] == b"ustar"


def is_compressed(start: bytes) -> bool:
    """Tells whether a file begins as gzip, bzip2 or xz, and so may be a compressed tar."""
    return start.startswith(tuple(_COMPRESSIONS)) and not is_tar(start)


def _tidy(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def members_of(region: Region) -> Iterator[Member]:
    """Yields all members but the directories, reading one header for each. Raises DATA_LOSS for a damaged tar."""
    import tarfile

    region.seek(0)
    try:
        with tarfile.open(fileobj=region, mode="r:") as archive:  # type: ignore[call-overload]
            for each in archive:
                if each.isreg() and not each.issparse():
                    yield Member(_tidy(each.name), Region(region.file, region.start + each.offset_data, each.size))
                elif not each.isdir():
                    yield Member(_tidy(each.name), None)
            region.seek(archive.offset)
    except OpError:
        raise
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise DataLossError(f"the tar is malformed: {error}") from error
    if region.read(_BLOCK_BYTES) != bytes(_BLOCK_BYTES):  # tarfile takes a damaged or missing header for the end
        raise DataLossError("the tar is cut short, or the header of a member is damaged")


def first_names(region: Region, most_bytes: int) -> list[str]:
    """Names the members that begin within the first `most_bytes` of a compressed tar. Empty if it is no tar."""
    import tarfile

    start = region.read(8)
    region.seek(0)
    mode = "r:" + next(name for magic, name in _COMPRESSIONS.items() if start.startswith(magic))
    names = []
    try:
        with tarfile.open(fileobj=region, mode=mode) as archive:  # type: ignore[call-overload]
            for each in archive:
                names.append(_tidy(each.name))
                if archive.offset > most_bytes:
                    break
    except Exception as error:  # each compression has its own, and some are bare OSErrors
        if outage := next((each for each in (error, error.__context__) if isinstance(each, OpError)), None):
            raise outage from None
    return names
