"""Reads a protobuf message that stays in its file, since its large fields may hold gigabytes."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from filesystems.internal import protobuf

from ...shared import varints
from ...shared.region import Region

_SMALL_FIELD = 256
_FEWEST_IN_A_RUN = 16  # more than a shape is likely to have
_LONGEST_RUN = 1 << 20


class Span(NamedTuple):
    """Where a field's bytes are. A list of numbers that is not packed comes in runs, each number after its tag."""

    start: int
    size: int
    run_of: int | None = None  # the wire type, for a run


@functools.cache
def _run_pattern(tag: int) -> re.Pattern[bytes]:
    value = (
        rb"[\x80-\xff]{0,9}+[\x00-\x7f]" if tag & 7 == protobuf.VARINT else b".{%d}" % protobuf.FIXED_WIDTHS[tag & 7]
    )
    return re.compile(rb"(?:\x%02x%b)++" % (tag, value), re.S)


def _without_tags(run: bytes, kind: int) -> bytes:
    data = np.frombuffer(run, np.uint8)
    tags = (
        np.flatnonzero(data < 0x80)[::2]
        if kind == protobuf.VARINT
        else slice(None, None, 1 + protobuf.FIXED_WIDTHS[kind])
    )
    return np.delete(data, tags).tobytes()


def fields(region: Region, message: Span) -> Iterator[tuple[int, Span]]:
    """Yields the number of each field of a message, and where its bytes are.

    A long list of numbers that is not packed has a field for each, so those are found in runs, by one regex match.
    The caller may read elsewhere in between.
    """
    data, at, end = protobuf.FileBytes(region), message.start, message.start + message.size
    last_tag, repeats, first_at = 0, 0, at
    while at < end:
        tag, start, stop, _ = protobuf.read_field(data, at, end)
        field, kind = divmod(tag, 8)
        last_tag, repeats, first_at = (tag, repeats + 1, first_at) if tag == last_tag else (tag, 0, at)
        if repeats >= _FEWEST_IN_A_RUN and kind != protobuf.BYTES and tag < 0x80:
            # Looking ahead only as far as the list has come fetches little of what follows it.
            region.seek(at)
            if run := _run_pattern(tag).match(region.read(min(end - at, at - first_at, _LONGEST_RUN))):
                yield field, Span(at, run.end(), kind)
                at += run.end()
                continue
        yield field, Span(start, stop - start)
        at = stop


class LazyMessage:
    """A message whose large fields stay in the file until they are asked for.

    Numbers stay encoded, so that a repeated field reads the same whether or not it was packed.
    """

    def __init__(self, region: Region, span: Span) -> None:
        self._region, self.span = region, span
        self._spans: dict[int, list[Span]] = {}
        self._small: dict[Span, bytes] = {}  # taken in passing, so that no window is fetched twice
        for field, each in fields(region, span):
            self._spans.setdefault(field, []).append(each)
            if each.size <= _SMALL_FIELD:
                self._small[each] = self._read(region, each)

    def _read(self, region: Region, span: Span) -> bytes:
        if span in self._small:
            return self._small[span]
        region.seek(span.start)
        data = region.take(span.size)
        return data if span.run_of is None else _without_tags(data, span.run_of)

    def spans(self, field: int) -> list[Span]:
        """Gives the place of each of a field's values."""
        return self._spans.get(field, [])

    def all(self, field: int, region: Region | None = None) -> list[bytes]:
        """Reads the bytes of each of a field's values. Another thread must give a `region` of its own."""
        return [self._read(region or self._region, span) for span in self.spans(field)]

    def texts(self, field: int) -> list[str]:
        """Reads each of a field's values as text."""
        return [each.decode(errors="surrogateescape") for each in self.all(field)]

    def text(self, field: int) -> str:
        """Reads a field's last value as text; empty if it is absent."""
        return (self.texts(field) or [""])[-1]

    def numbers(self, field: int) -> list[int]:
        """Reads a repeated field of signed integers."""
        values: list[int] = varints.unpack(b"".join(self.all(field))).astype(np.int64).tolist()
        return values

    def number(self, field: int) -> int:
        """Reads a field's last value as a varint; 0 if it is absent."""
        return protobuf.read_varint((self.all(field) or [b"\0"])[-1], 0)[0]

    def messages(self, field: int) -> list[LazyMessage]:
        """Parses each of a field's values as a message."""
        return [LazyMessage(self._region, span) for span in self.spans(field)]

    def properties(self, field: int) -> dict[str, str]:
        """Reads a repeated field of keys and values, both text, as a dict."""
        return {entry.text(1): entry.text(2) for entry in self.messages(field)}
