"""What a format supplies. Any `Format` is read; a `WritableFormat` is also saved."""

from __future__ import annotations

import contextlib
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from filesystems.errors import InvalidArgumentError
from filesystems.internal import Listing, Location, Meter, RandomAccessFile, StagedFile

from ...core.boxes import Cut, Shape
from ...core.dtypes import DType
from ...core.tensors import Tensor
from .extras import Extras
from .reader import Reader

START_BYTES = 512  # how much of a file `recognizes` is shown

Create: TypeAlias = Callable[[int | None], StagedFile]  # given the file's size, if that is known


class Entry(NamedTuple):
    """A tensor, or a slice of one, that a shard holds."""

    name: str
    dtype: DType
    shape: Shape  # of the whole tensor
    cut: Cut | None
    offset: int
    size: int
    crc: int
    block_crcs: bytes = b""  # from `blocks.pack`


class Format:
    """A format of one file needs `name`, `recognizes` and `open_file`. A read-only one is best a `TreeFormat`."""

    name: ClassVar[str]
    suffix: ClassVar[str | None] = None  # the usual ending of a checkpoint's name
    inner_name: ClassVar[str | None] = None  # a directory that holds a checkpoint of this name stands for it
    is_native: ClassVar[bool] = False  # ours or TensorFlow's, so that a save may replace it

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        """Whether a file of any name, which begins with `start`, is a checkpoint in this format."""
        return False

    def open_file(self, file: RandomAccessFile) -> Reader:
        raise NotImplementedError

    # A directory that holds no checkpoint of ours or TensorFlow's is searched by these. They say nothing about writing.

    usual_names: ClassVar[tuple[str, ...]] = ()  # a file that stands for its directory, whatever else is there
    usual_suffixes: ClassVar[tuple[str, ...]] = ()
    is_export = False  # as a rule, of a checkpoint beside it, which then stands for the directory

    def usual_among(self, files: Sequence[str]) -> set[str]:
        return {file for file in files if file.lower().endswith(self.usual_suffixes)}

    def within(self, directory: Location, listing: Listing) -> Location | None:
        """The file to open, for a directory that is another library's run."""
        return None

    # The rest is for a checkpoint of several files side by side: shards, and a record named `name + record_suffix`.

    record_suffix: ClassVar[str | None] = None
    always_has_record: ClassVar[bool] = False  # even for a single shard, which cannot be read alone
    companions: ClassVar[tuple[str, ...]] = ()  # the suffixes of other files that go with it
    signposts: ClassVar[tuple[str, ...]] = ()  # files whose path stands for that of their directory

    @property
    def ending(self) -> str:
        """A regular expression for what follows a step's number in a name."""
        return re.escape(self.suffix or "")

    def open_record(self, record: RandomAccessFile) -> Reader:
        return self.open_file(record)

    def recognizes_record(self, file: str, start: bytes) -> bool:
        return False

    def other_records(self, name: str) -> list[str]:
        """The names that other tools give the record of a checkpoint."""
        return []

    def record_among(self, name: str, files: Sequence[str]) -> str | None:
        """For a record that only a listing can find."""
        return None

    def whole_of(self, shard: str) -> str | None:
        """The name of the checkpoint that a file is a shard of, going by its name alone."""
        return None

    def checkpoints_among(self, files: Sequence[str]) -> set[str]:
        """Going by their names alone."""
        return {file for file in files if self.suffix and file.lower().endswith(self.suffix)}


class WritableFormat(Format, ABC):
    """It writes single files, and `storage.commit` does the rest. With a `record_suffix` it needs the last six too.

    A shard's name tells the *generation* of its save, so that a replacement never needs the names of the shards that
    it replaces. A generation is never below the count of shards, and where it equals it they have their usual names.
    """

    is_native = True
    holds_slices: ClassVar[bool] = False  # so many writers can share a tensor; `write_file` gives a list of Entry
    holds_object_graph: ClassVar[bool] = False
    reserved_names: ClassVar[frozenset[str]] = frozenset({""})

    @abstractmethod
    def holds(self, dtype: DType) -> bool: ...

    @abstractmethod
    def write_file(self, create: Create, tensors: Sequence[Tensor], extras: Extras, meter: Meter) -> Any:
        """Writes and commits one file. For a shard, the result goes to `encode_record`."""

    def check_names(self, names: Iterable[str]) -> None:
        require_encodable(names, "strict")

    def with_compression(self) -> WritableFormat:
        raise InvalidArgumentError(f"the {self.name} format has no compression; npz has")

    def extras_for_shard(self, extras: Extras) -> Extras:
        """What each shard repeats, for readers that never look at the record."""
        return {}

    def shard_name(self, name: str, number: int, count: int, generation: int) -> str:
        raise NotImplementedError

    def generation_of(self, shard: str) -> int:
        """The generation in a name that `shard_pattern` matches."""
        raise NotImplementedError

    def shard_pattern(self, name: str) -> re.Pattern[str] | None:
        """Matches the names that shards of `name` have in any generation."""
        return None

    def listed_shards(self, record: RandomAccessFile) -> list[str]:
        """Gives INVALID_ARGUMENT for a file that is something else, and DATA_LOSS if it cannot tell."""
        raise NotImplementedError

    def encode_record(self, name: str, shards: Sequence[Any], generation: int, extras: Extras) -> bytes:
        """The record that lists these shards, each as `write_file` gave it."""
        raise NotImplementedError


def require_encodable(names: Iterable[str], errors: str) -> None:
    for name in itertools.filterfalse(str.isascii, names):
        with contextlib.suppress(UnicodeError):
            if name.encode(errors=errors).decode(errors=errors) == name:
                continue
        raise InvalidArgumentError(f"the tensor name {name!r} is not valid Unicode")
