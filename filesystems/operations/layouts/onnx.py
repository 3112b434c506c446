"""Reads and rewrites the names of an ONNX model's external data files. It skips the data that is inside the model."""

from __future__ import annotations

import collections
import io
import os
from collections.abc import Iterator, Mapping

from ...core.protobuf import FileBytes, fields
from .extents import Extent, Listed, Stream, require

# For each message of onnx.proto on the way to a tensor: the fields that lead on, and the message that each is.
_LEADS_TO = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_GRAPH = 7  # of a model
_EXTERNAL_DATA, _IS_EXTERNAL = 13, 14  # of a tensor
_KEY, _VALUE = 1, 2


def _read(stream: Stream, span: int | range) -> bytes:
    """Reads the bytes of a field, given what `fields` has yielded for it."""
    if not isinstance(span, range):
        raise TypeError("a number stands where bytes belong")
    stream.seek(span.start)
    return stream.read(len(span))


def _external_tensors(stream: Stream, span: range, message: str) -> Iterator[dict[bytes, range]]:
    """Yields, for each tensor with external data, where the values of its `location`, `offset` and `length` are."""
    data = FileBytes(stream)
    if message != "tensor":
        for field, value in fields(data, span):
            if field in _LEADS_TO[message] and isinstance(value, range):
                yield from _external_tensors(stream, value, _LEADS_TO[message][field])
        return
    place, is_external = {}, False
    for field, value in fields(data, span):
        if field == _IS_EXTERNAL:
            is_external = bool(value)
        elif field == _EXTERNAL_DATA and isinstance(value, range):
            entry = dict(fields(data, value))
            if isinstance(text := entry.get(_VALUE), range):
                place[_read(stream, entry[_KEY])] = text
    if is_external:
        yield place


def _file_at(stream: Stream, span: range) -> str:
    return os.fsdecode(_read(stream, span)).removeprefix("./")


def listed(stream: Stream, name: str) -> Listed:
    """Gives the data files that a model names, with the extent of each tensor in them."""
    whole = range(stream.seek(0, io.SEEK_END))
    require(_GRAPH in dict(fields(FileBytes(stream), whole)), "it has no graph")
    shards: Listed = collections.defaultdict(list)
    for place in _external_tensors(stream, whole, "model"):
        offset, size = (int(_read(stream, place[key])) if key in place else 0 for key in (b"offset", b"length"))
        shards[_file_at(stream, place[b"location"])].append(Extent(offset, size))
    return shards


def renamed(stream: Stream, new_names: Mapping[str, str]) -> bytes:
    """Gives the same model, with new names for its data files.

    Each new name is as long as the old one, so no message changes its length.
    """
    stream.seek(0)
    changed = bytearray(stream.read())
    for place in _external_tensors(stream, range(len(changed)), "model"):
        span = place[b"location"]
        if (old := _file_at(stream, span)) in new_names:
            new = os.fsencode(new_names[old])
            changed[span.stop - len(new) : span.stop] = new
    return bytes(changed)
