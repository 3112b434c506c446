"""`verify`."""

from __future__ import annotations

import dataclasses

from filesystems.errors import DataLossError, NotFoundError, UnimplementedError
from filesystems.internal import Location, Meter, PathArg, Progress, locate

from ..core.rereading import rereading
from ..formats.reader import Reader
from ..storage.finding import open_reader
from . import assembly
from .catalog import Catalog


@dataclasses.dataclass(frozen=True)
class VerifyReport:
    """True if nothing is damaged."""

    path: str
    verified: list[str]  # tensors whose checksums match
    unverified: list[str]  # tensors that have no checksum, or are stored in a way that cannot be read
    damaged: dict[str, str]  # tensor name -> what is wrong
    error: str | None = None  # damage to the index or header, which hides any other

    @property
    def ok(self) -> bool:
        return not self.damaged and self.error is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        counts = (
            f"{len(self.verified)} verified, {len(self.unverified)} without a checksum, {len(self.damaged)} damaged"
        )
        return self.error or "\n  ".join([f"{self.path}: {counts}", *self.damaged.values()])


def _check(reader: Reader, name: str, streams: assembly.Streams, meter: Meter) -> bool:
    """Whether there was a checksum to check."""
    if not reader.specs[name].dtype.has_values or name in reader.unreadable:
        return reader.check_opaque(name)
    if streams.prefetched(name) is None:
        assembly.check(reader, name, meter)
    else:
        meter.add(reader.specs[name].nbytes)
    return reader.has_checksum(name)


def verify(path: PathArg | Location, *, progress: Progress = None) -> VerifyReport:
    """Reads every tensor, in bounded memory, and reports all damage. An outage, a denial or a wrong path raises."""
    return rereading(lambda: _verify(path, progress))


def _verify(path: PathArg | Location, progress: Progress) -> VerifyReport:
    try:
        reader = open_reader(path, tolerant=True)
    except DataLossError as error:
        return VerifyReport(str(locate(path)), [], [], {}, error.message)
    report = VerifyReport(str(reader.location), [], [], {name: error.message for name, error in reader.broken.items()})
    names = [name for name in reader.specs if name not in reader.broken]
    # The checksum of a view with gaps is its storage's, so its own values need no fetching.
    views = {name for name, pieces in reader.pieces.items() if any(piece.strides for piece in pieces)}
    streams = assembly.Streams(reader, [name for name in names if name not in views])
    total = sum(reader.specs[name].nbytes for name in names)
    with Catalog(reader) as catalog, Meter(progress, total, f"verifying {reader.location.name}") as meter:
        for name in names:
            try:
                (report.verified if _check(reader, name, streams, meter) else report.unverified).append(name)
            except (DataLossError, NotFoundError) as error:
                report.damaged[name] = error.message
            except UnimplementedError:
                report.unverified.append(name)
        try:
            _ = report.damaged or (catalog.tree, catalog.metadata())
        except DataLossError as error:
            return dataclasses.replace(report, error=error.message)
    return report
