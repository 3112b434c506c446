"""Reads and encodes a run's metadata: pins and added metrics, in one plain file beside the steps."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping

from filesystems import internal as fs
from filesystems.errors import DataLossError, FailedPreconditionError, UnimplementedError
from filesystems.internal import Location, reporting, rereading

from ...core import limits, structure
from ...formats.shared.extras import parse_json
from ...formats.shared.reader import read_whole

NAME = "tensorenv-run.json"
_VERSION = 1

StepCommit = tuple[int, int | None]  # a step's number and its sequence, so that one which is saved again starts afresh


@dataclasses.dataclass
class RunMetadata:
    """The numbers of a run's pinned steps, and the metrics that were added to steps after their commit."""

    pinned: set[int] = dataclasses.field(default_factory=set)
    metrics: dict[StepCommit, dict[str, float]] = dataclasses.field(default_factory=dict)


def has_all(known: Mapping[str, float], added: Mapping[str, float]) -> bool:
    """Whether the `known` metrics have each of the `added` ones. It goes by their text, since NaN is not NaN."""
    return all(repr(value) == repr(known.get(name)) for name, value in added.items())


def encode(metadata: RunMetadata) -> bytes:
    """The content of the file for this metadata."""
    metrics = [
        {
            "step": number,
            "sequence": sequence,
            "values": {name: structure.encode(each) for name, each in values.items()},
        }
        for (number, sequence), values in metadata.metrics.items()
    ]
    return json.dumps({"version": _VERSION, "pinned": sorted(metadata.pinned), "metrics": metrics}).encode() + b"\n"


def _parse(data: bytes) -> RunMetadata:
    try:
        content = parse_json(data, "it")
        if content["version"] > _VERSION:
            raise UnimplementedError(f"it has version {content['version']}, from a later tensorenv: upgrade to read it")
        metrics = {
            (each["step"], each["sequence"]): {name: float(structure.decode(v)) for name, v in each["values"].items()}
            for each in content["metrics"]
        }
        if not all(type(number) is int for number in content["pinned"]):
            raise TypeError("a pinned step is no integer")
        return RunMetadata(set(content["pinned"]), metrics)
    except (DataLossError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataLossError(
            f"it is malformed ({error}): mend it, or remove it and lose the pins and added metrics"
        ) from error


def read(directory: Location) -> RunMetadata:
    """Reads a run's metadata. It is empty if there is no such file, and a damaged one gives DATA_LOSS."""

    def attempt() -> RunMetadata:
        if (file := fs.open_if_file(directory.child(NAME))) is None:
            return RunMetadata()
        with file, reporting("read", file.location):
            return _parse(read_whole(file, limits.HEADER_BYTES))

    return rereading(attempt)


def pinned_error(directory: Location, number: int) -> FailedPreconditionError:
    """The refusal for whatever would replace or remove a pinned step."""
    how = f"tensor_io.CheckpointManager({str(directory)!r}).unpin({number})"
    return FailedPreconditionError(f"step {number} is pinned; unpin it first, with {how}")
