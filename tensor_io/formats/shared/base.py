"""Defines what a checkpoint format supplies: a `Format` is read, and a `WritableFormat` is also saved.

To add a format, write a module whose `FORMAT` is an instance of one of the classes below, and name the module in
`_MODULES` in `formats/__init__.py`.

- To read files, subclass `trees.TreeFormat`, and supply `name`, `recognizes` and `parse`.
- To be found in a directory, also set `usual_names` or `usual_suffixes`.
- To write files too, subclass `WritableFormat` instead, and supply `name`, `suffix`, `recognizes`, `holds`,
  `write_file`, and an `open_file` that gives a `reader.Reader`. Add its name to `FormatName`.
- For `sync`, `cp` and pins to know its files, add its suffix in `filesystems/operations/layouts`: see `names.py` and
  `alone.py` there.

A format only says where each tensor's bytes are, and writes single files. Threads, partial reads, verification and the
commit are done for it. `others/npy.py` is a small format that is read, and `npz.py` one that is also written.
"""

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

Create: TypeAlias = Callable[[int | None], StagedFile]  # starts a file, given its size if that is known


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
    """Recognizes and opens the checkpoints of one format.

    A format of one file needs only `name`, `recognizes` and `open_file`. A read-only one is best a `TreeFormat`.
    """

    name: ClassVar[str]  # as messages show it, and as `format=` takes it
    suffix: ClassVar[str | None] = None  # the usual ending of a checkpoint's name
    inner_name: ClassVar[str | None] = None  # a directory that holds a checkpoint of this name stands for it
    is_native: ClassVar[bool] = False  # ours or TensorFlow's, so that a save may replace it

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        """Tells whether a file of any name, which begins with `start`, is a checkpoint in this format.

        The formats are asked in turn, so read more of `file` only where `start` cannot tell.
        """
        return False

    def open_file(self, file: RandomAccessFile) -> Reader:
        """Reads the index of a file that `recognizes` has accepted, and gives a `Reader` that owns the file.

        Raises DATA_LOSS if the file is malformed, and UNIMPLEMENTED if it is sound but cannot be read.
        """
        raise NotImplementedError

    # Optional: how to find this format in a directory that holds no checkpoint of ours or TensorFlow's.

    usual_names: ClassVar[tuple[str, ...]] = ()  # a file that stands for its directory, whatever else is there
    usual_suffixes: ClassVar[tuple[str, ...]] = ()  # how its files' names end, for `usual_among`
    is_export = False  # it is usually made from a checkpoint beside it, so any other format's file is preferred

    def usual_among(self, files: Sequence[str]) -> set[str]:
        """Picks the files of a directory that are named as this format's usually are."""
        return {file for file in files if file.lower().endswith(self.usual_suffixes)}

    def within(self, directory: Location, listing: Listing) -> Location | None:
        """Gives the file to open if the directory is laid out in this format, as a run of steps may be; or None."""
        return None

    # Optional: for a checkpoint of several files side by side, which are shards and a record `name + record_suffix`.

    record_suffix: ClassVar[str | None] = None
    always_has_record: ClassVar[bool] = False  # even for a single shard, which cannot be read alone
    companions: ClassVar[tuple[str, ...]] = ()  # the suffixes of other files that go with it
    signposts: ClassVar[tuple[str, ...]] = ()  # files whose path stands for that of their directory

    @property
    def ending(self) -> str:
        """A regular expression for what follows a step's number in a name."""
        return re.escape(self.suffix or "")

    def open_record(self, record: RandomAccessFile) -> Reader:
        """Opens a checkpoint, given the record that lists its shards."""
        return self.open_file(record)

    def recognizes_record(self, file: str, start: bytes) -> bool:
        """Tells whether the file of this name, which begins with `start`, is a record of this format."""
        return False

    def other_records(self, name: str) -> list[str]:
        """Lists the names that other tools give the record of the checkpoint `name`."""
        return []

    def record_among(self, name: str, files: Sequence[str]) -> str | None:
        """Picks the record of the checkpoint `name` from a directory's files, if only a listing can find it."""
        return None

    def whole_of(self, shard: str) -> str | None:
        """Gives the name of the checkpoint that a file is a shard of, going by its name alone, or None."""
        return None

    def checkpoints_among(self, files: Sequence[str]) -> set[str]:
        """Gives the names of this format's checkpoints among a directory's files, going by their names alone."""
        return {file for file in files if self.suffix and file.lower().endswith(self.suffix)}


class WritableFormat(Format, ABC):
    """A format that can also be saved. It writes single files, and `storage.commit` does the rest.

    A format of one file adds only `holds` and `write_file`. One with a `record_suffix` can be sharded, and also needs
    `shard_name`, `generation_of`, `shard_pattern`, `listed_shards` and `encode_record`.

    A shard's name tells the *generation* of its save, so that a replacement never needs the names of the shards that
    it replaces. A generation is never below the count of shards, and where it equals it they have their usual names.
    """

    is_native = True
    holds_slices: ClassVar[bool] = False  # so many writers can share a tensor; `write_file` gives a list of Entry
    holds_object_graph: ClassVar[bool] = False  # it can store the graph that `tf.train.Checkpoint` needs
    reserved_names: ClassVar[frozenset[str]] = frozenset({""})  # no tensor may have one of these

    @abstractmethod
    def holds(self, dtype: DType) -> bool:
        """Tells whether the format can store tensors of this type."""

    @abstractmethod
    def write_file(self, create: Create, tensors: Sequence[Tensor], extras: Extras, meter: Meter) -> Any:
        """Writes the tensors and extras to one file, and commits it.

        Write inside `with create(size) as file`, whose end commits the file, and report progress to `meter`. For a
        shard, the result is passed on to `encode_record`.
        """

    def check_names(self, names: Iterable[str]) -> None:
        """Raises INVALID_ARGUMENT for a tensor name that the format cannot store."""
        require_encodable(names, "strict")

    def with_compression(self) -> WritableFormat:
        """Gives the variant of this format that compresses. Raises INVALID_ARGUMENT if there is none."""
        raise InvalidArgumentError(f"the {self.name} format has no compression; npz has")

    def extras_for_shard(self, extras: Extras) -> Extras:
        """Picks the extras that each shard repeats, for readers that never look at the record."""
        return {}

    def shard_name(self, name: str, number: int, count: int, generation: int) -> str:
        """Gives the file name of shard `number`, from 0, among the `count` shards of the checkpoint `name`."""
        raise NotImplementedError

    def generation_of(self, shard: str) -> int:
        """Gives the generation in a name that `shard_pattern` matches."""
        raise NotImplementedError

    def shard_pattern(self, name: str) -> re.Pattern[str] | None:
        """Gives a pattern for the names that shards of `name` have in any generation; None if there are no shards."""
        return None

    def listed_shards(self, record: RandomAccessFile) -> list[str]:
        """Reads a record, and gives the file names of the shards that it lists.

        Raises INVALID_ARGUMENT for a file that is something else, and DATA_LOSS if it cannot tell.
        """
        raise NotImplementedError

    def encode_record(self, name: str, shards: Sequence[Any], generation: int, extras: Extras) -> bytes:
        """Gives the bytes of a record that lists these shards, each described as `write_file` returned it."""
        raise NotImplementedError


def require_encodable(names: Iterable[str], errors: str) -> None:
    """Raises INVALID_ARGUMENT for a name that does not survive UTF-8 with the error handler `errors`."""
    for name in itertools.filterfalse(str.isascii, names):
        with contextlib.suppress(UnicodeError):
            if name.encode(errors=errors).decode(errors=errors) == name:
                continue
        raise InvalidArgumentError(f"the tensor name {name!r} is not valid Unicode")
