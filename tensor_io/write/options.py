"""Holds a save's options, as one record and as the keywords that hand them on. `save` says what each means."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self, TypeAlias, TypedDict

from filesystems.internal import Location, PathArg, Progress, parse_size, require_options, require_progress

from ..formats import FormatName

Files: TypeAlias = PathArg | Mapping[str, bytes | bytearray | memoryview | str | os.PathLike[str] | Location] | None
Size: TypeAlias = float | str | None  # bytes, or text such as "2GB"


class _WritingKeywords(TypedDict, total=False):
    overwrite: bool
    durable: bool
    max_shard_size: Size
    progress: Progress
    compress: bool


class ConversionKeywords(_WritingKeywords, total=False):
    """The keywords of `convert` and `average`, which take the content from their source."""

    format: FormatName | None


class StepKeywords(_WritingKeywords, total=False):
    """The keywords of a manager's `save`. The format and `dedupe` are the manager's own."""

    metadata: Mapping[Any, Any] | None
    files: Files
    object_graph: bool


@dataclasses.dataclass(frozen=True)
class SaveOptions:
    """The keywords of `save`, which documents them."""

    format: FormatName | None = None
    metadata: Mapping[Any, Any] | None = None
    files: Files = None
    overwrite: bool = True
    durable: bool = True
    max_shard_size: Size = None
    object_graph: bool = False
    progress: Progress = None
    compress: bool = False
    dedupe: bool = False

    def __post_init__(self) -> None:
        require_progress(self.progress)

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any], known: type, **fixed: Any) -> Self:
        """Makes the record from a caller's `**save_options`. It refuses any but those that are `known` to that call."""
        require_options(given, list(known.__annotations__))
        return cls(**given, **fixed)

    @property
    def shard_bytes(self) -> int | None:
        return None if self.max_shard_size is None else parse_size(self.max_shard_size)
