"""Implements `verify`, which reads every tensor of a checkpoint and reports all that is wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import functools

import numpy as np

from filesystems.errors import DataLossError, NotFoundError, OpError, UnimplementedError
from filesystems.internal import Location, Meter, PathArg, Progress, locate_expanded, rereading

from ..core.limits import LimitError
from ..formats.shared.reader import Reader
from ..storage.resolve import open_reader
from . import streaming, values
from .catalog import Catalog
from .side_files import SideFiles


@dataclasses.dataclass(frozen=True)
class VerifyReport:
    """What `verify` has found. It is true if all was read, nothing is damaged, and any check for NaN has passed."""

    path: str
    verified: list[str]  # tensors whose checksums match
    unverified: list[str]  # tensors that have no checksum, or are stored in a way that cannot be read
    damaged: dict[str, str]  # tensor name -> what is wrong
    error: str | None = None  # damage to the index or header, which hides any other
    non_finite: dict[str, str] = dataclasses.field(default_factory=dict)  # tensor name -> how many NaN and Inf it has
    unread: dict[str, str] = dataclasses.field(default_factory=dict)  # those of `unverified` that were not read -> why

    @property
    def ok(self) -> bool:
        """Whether nothing is damaged, unread or found not to be finite. A missing checksum does not count."""
        return not self.damaged and not self.non_finite and not self.unread and self.error is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        unchecked = len(self.unverified) - len(self.unread)
        counts = f"{len(self.verified)} verified, {unchecked} without a checksum, {len(self.damaged)} damaged"
        counts += f", {len(self.non_finite)} not finite" if self.non_finite else ""
        counts += f", {len(self.unread)} not read" if self.unread else ""
        findings = [*self.damaged.values(), *self.non_finite.values(), *self.unread.values()]
        return self.error or "\n  ".join([f"{self.path}: {counts}", *findings])


def _check(reader: Reader, name: str, streams: streaming.Streams, meter: Meter) -> bool:
    """Verifies one tensor, and says whether it had a checksum. Damage raises."""
    if not reader.specs[name].dtype.has_values or name in reader.unreadable or name in reader.encoded:
        meter.add(reader.specs[name].nbytes)
        return reader.check_opaque(name)
    if streams.prefetched(name) is None:
        streaming.check(reader, name, meter)
    else:
        meter.add(reader.specs[name].nbytes)
    return reader.has_checksum(name)


def _check_values(reader: Reader, name: str, streams: streaming.Streams, meter: Meter, found: dict[str, str]) -> bool:
    """`_check`, which also notes NaN and Inf."""
    dtype, counts = reader.specs[name].dtype, {"NaN": 0, "Inf": 0}
    if name in reader.unreadable:
        _check(reader, name, streams, meter)
        raise reader.unreadable[name]  # its bytes are sound, but its values were not seen
    if not values.is_inexact(dtype):
        return _check(reader, name, streams, meter)
    dtype.require_in_numpy(name)
    for run in values.runs(streams.chunks(name), dtype):
        if bad := len(run) - np.count_nonzero(np.isfinite(run)):
            nans = int(np.count_nonzero(np.isnan(run)))
            counts["NaN"] += nans
            counts["Inf"] += int(bad - nans)
        meter.add(len(run) * dtype.itemsize)
    if words := [f"{count:,} {kind}" for kind, count in counts.items() if count]:
        found[name] = f"tensor {name!r} has {' and '.join(words)}"
    return reader.has_checksum(name)


def _check_other_members(reader: Reader, report: VerifyReport) -> None:
    for name in reader.other_members:
        if name in reader.specs:  # an npz lists them among its tensors
            continue
        try:
            reader.member_digests(name)
        except (UnimplementedError, LimitError) as error:
            report.unverified.append(name)
            report.unread[name] = error.message
        except DataLossError as error:
            report.damaged[name] = error.message


def _find_weights(reader: Reader, report: VerifyReport) -> None:
    """Adds the tensors in side files to the reader's, so that their values are looked at."""
    with contextlib.suppress(DataLossError, NotFoundError):  # which the check of that file reports
        files = SideFiles(reader)
        files.show_weights()
        for name, why in files.find_other_weights().items():
            report.unverified.append(name)
            report.unread[name] = why


def verify(path: PathArg | Location, *, finite: bool = False, progress: Progress = None) -> VerifyReport:
    """Reads every tensor, in bounded memory, and reports all damage. An outage, a denial or a wrong path raises.

    With `finite`, it also reports the tensors that hold NaN or Inf.
    """
    return rereading(lambda: _verify(path, finite, progress))


def non_finite_in(path: Location, share: slice) -> list[str]:
    """A sentence for each tensor with NaN or Inf. It reads only that `share` of the tensors, and passes over damage."""
    return list(rereading(lambda: _verify(path, True, None, share)).non_finite.values())


def _verify(path: PathArg | Location, finite: bool, progress: Progress, share: slice = slice(None)) -> VerifyReport:
    try:
        reader = open_reader(path, tolerant=True)
    except DataLossError as error:
        return VerifyReport(str(locate_expanded(path)), [], [], {}, error.message)
    damaged = {name: error.message for name, error in (reader.unlisted | reader.broken).items()}
    report = VerifyReport(str(reader.location), [], list(reader.unread), damaged, unread=dict(reader.unread))
    if finite:
        _find_weights(reader, report)
    names = [name for name in reader.specs if name not in damaged][share]
    # The checksum of a view with gaps is its storage's, so its own values need no fetching.
    views = {name for name, pieces in reader.pieces.items() if any(piece.strides for piece in pieces)}
    streams = streaming.Streams(reader, [name for name in names if name not in views])
    total = sum(reader.specs[name].nbytes for name in names)
    check = functools.partial(_check_values, found=report.non_finite) if finite else _check
    with reader, Meter(progress, total, f"verifying {reader.location.name}") as meter:
        for name in names:
            try:
                if check(reader, name, streams, meter):
                    report.verified.append(name)
                else:
                    report.unverified.append(name)
            except (DataLossError, NotFoundError) as error:
                report.damaged[name] = error.message
            except OpError as error:
                if not isinstance(error, UnimplementedError) and error is not reader.unreadable.get(name):
                    raise
                report.unverified.append(name)
                report.unread[name] = error.message
        _check_other_members(reader, report)
        try:
            if not report.damaged:
                catalog = Catalog(reader)
                _ = catalog.tree, catalog.metadata()  # decoding them finds any damage
        except DataLossError as error:
            return dataclasses.replace(report, error=error.message)
    return report
