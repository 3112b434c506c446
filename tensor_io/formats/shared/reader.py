"""Defines `Reader`, an open checkpoint: tables that say where each tensor's bytes are, and the files that hold them.

A reader holds no values: `tensor_io.read` fetches and verifies them by its tables. A format subclasses `Reader`, sets
`format`, and in its constructor gives each tensor a `Spec` in `specs`, and one of these:

- an `Extent` in `extents`, if the tensor is one run of little-endian bytes in C order;
- a list of `Piece`s in `pieces`, if it is sliced, compressed, transposed or otherwise encoded.

For example, this describes a float32 tensor of shape (2, 3), at byte 128 of the only file:

    self.specs["w"] = raw_spec(dtypes.named("float32"), (2, 3))
    self.extents["w"] = Extent(file=0, offset=128, size=24)

The other tables may stay empty. A read-only format needs no subclass: `trees.TreeReader` fills the tables for it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from filesystems import internal as fs
from filesystems.errors import DataLossError, NotFoundError, OpError, ReplacedError, UnimplementedError
from filesystems.internal import Closing, FileStat, Location, RandomAccessFile, described, parallel

from ...core import boxes, limits
from ...core.boxes import Box, Shape
from ...core.checksum import CASTAGNOLI, crc32c
from ...core.dtypes import VARIANT, Array, DType
from .extras import Extras
from .file_types import placeholder_in
from .folder import Folder
from .marks import Marks
from .other_members import OtherMember, Role
from .region import Region

RUN_BYTES = 4 << 20  # about how much a decoder should yield at a time
_FEWEST_TO_LIST = 3

OTHER_FILE = DType("other file", 0, None)  # a member of an archive that is no array
UNLISTED_SHARD = DType("unlisted shard", 0, None)  # stands for the tensors of a shard that the index omits
MAY_BE_LEFT_OUT = (VARIANT, OTHER_FILE)  # they are listed, but hold no weights


class Extent(NamedTuple):
    """A run of raw elements in C order."""

    file: int  # its place in `Reader.data_files`
    offset: int
    size: int
    crc: int | None = None


class Spec(NamedTuple):
    """A tensor's type, shape and size in bytes."""

    dtype: DType
    shape: Shape
    nbytes: int


class Listed(NamedTuple):
    """How a tensor is shown, if it is stored in another type than it loads in."""

    dtype: str
    nbytes: int


class Decoder(NamedTuple):
    """Gives the values of a piece that is not raw bytes.

    `runs(verify)` yields arrays that hold the elements in their stored order, and raises DATA_LOSS for damage.
    """

    file: int
    runs: Callable[[bool], Iterable[Array]]
    has_checksum: bool = True


class Piece(NamedTuple):
    """A stored part of a tensor. It has an `extent` if it is raw bytes, and otherwise a `decoder` or a `find`."""

    box: Box
    extent: Extent | None = None
    decoder: Decoder | None = None
    stored_as: np.dtype[Any] | None = None  # if any of its bytes are not in this machine's order
    order: tuple[int, ...] | None = None  # its axes from the slowest to the fastest, unless that is C order
    strides: tuple[int, ...] | None = None  # in bytes, for a view that skips or repeats parts of its extent
    within: Extent | None = None  # a longer run that holds it, and has the only checksum
    find: Callable[[], Piece] | None = None  # if it takes a read to learn all this; it remembers its result

    @property
    def found(self) -> Piece:
        """The piece with its layout known. If it has a `find`, this may read from its file."""
        return self.find() if self.find else self

    @property
    def is_plain(self) -> bool:
        """Whether its bytes are contiguous, in C order and this machine's byte order, and within no longer run."""
        return self.stored_as is None and not (self.order or self.strides or self.within)

    @property
    def checksummed_run(self) -> Extent | None:
        """The run whose CRC covers its bytes."""
        return next((run for run in (self.extent, self.within) if run and run.crc is not None), None)

    @property
    def has_checksum(self) -> bool:
        return self.decoder.has_checksum if self.decoder else self.checksummed_run is not None


def raw_spec(dtype: DType, shape: Shape) -> Spec:
    """Gives the spec of a tensor that is stored as raw elements. Raises DATA_LOSS for an impossible shape."""
    return Spec(dtype, shape, limits.element_count(shape, dtype.itemsize) * dtype.itemsize)


def read_whole(file: RandomAccessFile, most_bytes: int) -> bytes:
    """Reads all of a file. Raises `LimitError` if it has more than `most_bytes`."""
    if file.size > most_bytes:
        raise limits.LimitError(f"its {file.size} bytes are above the limit of {most_bytes}")
    return bytes(file.read(0, file.size))


class Reader(Closing):
    """An open checkpoint. A format's constructor fills in the tables, and checks whatever needs no tensor data."""

    format: str  # its name, which a subclass sets
    crc = CASTAGNOLI  # the kind of CRC that its extents have
    most_open_files = 64
    stands_for_run = False  # it was opened as a run's latest, so a newer step would serve its caller as well

    def __init__(self, record: RandomAccessFile) -> None:
        # The files.
        self.record = record  # the file whose appearance committed the checkpoint
        self.location = record.location  # the path that people know it by
        self.data_files: Sequence[Location] = [record.location]  # `Extent.file` is a place in this list
        self.folder = Folder(record.location)  # which they must not lead out of

        # The tensors. Most formats fill in only these.
        self.specs: dict[str, Spec] = {}  # every tensor, in the order in which it was saved
        self.extents: dict[str, Extent] = {}  # the tensors that are one little-endian run, which most are
        self.pieces: dict[str, list[Piece]] = {}  # the others
        self.listed: dict[str, Listed] = {}  # the tensors that are stored in another type than they load in
        self.extras: Extras = {}

        # What cannot be loaded, and what else the files hold.
        self.broken: dict[str, OpError] = {}  # tensors already known to be damaged
        self.unreadable: dict[str, OpError] = {}  # tensors that are listed, and fail only the reads that want them
        self.unlisted: dict[str, OpError] = {}  # the tensors and shards of a set that its index omits
        self.encoded: dict[str, Extent] = {}  # the bytes of tensors that we may lack the means to decode
        self.holds_other_files = False  # it is an archive with more in it than a checkpoint
        self.other_members: dict[str, OtherMember] = {}  # of a zip, beside its tensors and their index
        self.notes: list[str] = []  # what a user who opens it should be warned of
        self.left_out: dict[str, str] = {}  # what the format's parser has dropped with such a warning, and why
        self.unread: dict[str, str] = {}  # those of `left_out` whose bytes `verify` cannot vouch for
        self.graph_constants: dict[str, list[Extent]] = {}  # those of `left_out` that `diff` compares by their bytes
        self.part_of: str | None = None  # the name of the set, if this is only one of its shards

        # Checksums, and what reads have learned so far.
        self.block_crcs: dict[Extent, bytes] = {}  # for large extents, as they are stored: `Marks` judges them
        self.sound_enclosures: dict[Extent, bool] = {}  # the verdict on each run that pieces lie `within`, once read
        self.last_decoded: tuple[object, Array] | None = None  # which piece was last decoded for a part, and its values
        self._marks: dict[Extent, Marks] = {}
        self._record_crc: int | None = None
        self.record_has_checksums = True  # of the data. If not, another save may write the very same record

        # The open data files, by their places in `data_files`.
        self._open: dict[int, RandomAccessFile] = {}
        self._versions: dict[int, FileStat] = {}  # of the data files, as seen while the record stood
        self._opening = threading.Lock()
        self._closed = False

    def read_record(self, most_bytes: int) -> bytes:
        """Reads the whole record, and notes its CRC, by which `require_unchanged` knows it again."""
        data = read_whole(self.record, most_bytes)
        self._record_crc = crc32c(data)
        return data

    def names(self) -> Collection[str]:
        """Gives the names of all tensors: those in `specs`, and any that `describe` has yet to add."""
        return self.specs

    def describe(self, names: Iterable[str] | None = None) -> None:
        """Makes sure that the tables have these tensors, or all if `names` is None.

        It does nothing by default. A format overrides it to put off reads, such as those of each shard's header.
        """

    def stored_metadata(self) -> Any:
        """Gives the user's metadata, as `structure.encode` stored it."""
        return self.extras.get("metadata", {"dict": []})

    def total_bytes(self) -> int:
        """Gives the size of all tensors together."""
        return sum(spec.nbytes for spec in self.specs.values())

    def files(self) -> list[Location]:
        """Lists every file of the checkpoint, the commit record last."""
        record = self.record.location
        others = [file for file in self.data_files if file.path != record.path]
        parallel.for_each(self.folder.require_inside, others, parallel.for_requests(record))
        return [*others, record]

    def ties(self) -> dict[str, str]:
        """Maps each further name of a tensor that is stored once to its first name."""
        ties = self.extras.get("ties", {})
        if not isinstance(ties, dict) or not all(
            isinstance(first, str) and first not in ties for first in ties.values()
        ):
            raise DataLossError("its list of tied tensors is malformed")
        if max(collections.Counter(ties.values()).values(), default=0) >= limits.TIES:
            raise limits.LimitError(f"a tensor has more names than the limit of {limits.TIES}")
        return ties

    def saved_order(self) -> Iterable[str]:
        """Gives the names in the order in which they were saved. It is empty if the extras note no order."""
        order = self.extras.get("order", [])
        if not (isinstance(order, list) and all(isinstance(name, str) for name in order)):
            raise DataLossError("its order of tensors is malformed")
        return order

    def name_as_saved(self) -> None:
        """Adds the further names of tied tensors, and puts all in their order."""
        tables: tuple[dict[str, Any], ...] = (self.specs, self.extents, self.pieces, self.listed, self.broken)
        for name, first in self.ties().items():
            for table in tables:
                if first in table:
                    table.setdefault(name, table[first])
        if order := self.saved_order():
            self.specs = {name: self.specs[name] for name in order if name in self.specs} | self.specs

    def refuse_valueless(self) -> None:
        """Makes every tensor without an array form `unreadable`, so that no load or conversion passes over it."""
        kinds = {dtype for dtype in set(map(itemgetter(0), self.specs.values())) if not dtype.has_values}
        if not (kinds := kinds.difference(MAY_BE_LEFT_OUT)):
            return
        advice = "; `names=` can select the others" if len(self.names()) > 1 else ""
        for name, (dtype, _, _) in self.specs.items():
            if dtype in kinds and name not in self.unreadable and name not in self.broken:
                cause = UnimplementedError(f"tensor {name!r} is of type {dtype}, which has no array form{advice}")
                self.unreadable[name] = described(cause, "read", self.location)

    def note_one_shard(self, whole: str, count: int | None = None) -> None:
        """Notes, with a warning, that this is only one shard of the set `whole`, and so lacks the others' tensors."""
        self.part_of = whole
        self.notes.append(f"it is one of {count or 'several'} shards; their index or directory gives all of {whole}")

    def note_unlisted(self, name: str, file: str) -> None:
        """Notes the error for a tensor that the shard `file` holds and the index omits."""
        advice = "add it to the index's weight_map, or select the others with `names=`"
        cause = DataLossError(f"its index omits tensor {name!r}, which {file} holds: {advice}")
        self.unlisted[name] = described(cause, "read", self.location)

    def add_unlisted_shard(self, file: str) -> None:
        """Lists a shard that the index omits as one unreadable tensor, so that asking for everything fails.

        It stands in for the shard's tensors, whose names are unknown.
        """
        advice = "restore the index, or give `names=` the very names of the tensors that you want"
        cause = DataLossError(f"its index omits the shard {file}, and so some tensors: {advice}")
        self.specs[file] = Spec(UNLISTED_SHARD, (), 0)
        self.unlisted[file] = self.unreadable[file] = described(cause, "read", self.location)

    def unlisted_shards(self) -> list[str]:
        """Lists the shards that `add_unlisted_shard` has added."""
        return [name for name in self.unlisted if name in self.specs and self.specs[name].dtype is UNLISTED_SHARD]

    def shards_as_written(self) -> list[tuple[list[str], Any]]:
        """Describes each shard that another checkpoint could list too: its tensors, and what `write_file` gave."""
        return []

    def record_for_copy(self, name: str, generation: int) -> bytes:
        """Encodes the record for a copy of the data files under another name, and in that generation."""
        raise NotImplementedError

    def is_directory(self) -> bool:
        """Tells whether the checkpoint is the directory that its record is in, as DCP's is."""
        return self.location.path == self.record.location.parent.path

    def name_for_copy(self, file: Location, name: str) -> str:
        """Gives the name that one of the files has in a copy called `name`. Only read-only formats need it."""
        return name + file.name.removeprefix(self.location.name)

    def pieces_of(self, name: str) -> list[Piece]:
        """Gives a tensor's stored parts, whichever table has it."""
        if name in self.extents:
            return [Piece(boxes.whole(self.specs[name].shape), self.extents[name])]
        return self.pieces.get(name, [])

    def has_checksum(self, name: str) -> bool:
        """Tells whether a checksum covers every piece of a tensor."""
        return all(piece.found.has_checksum for piece in self.pieces_of(name))

    def marks_of(self, run: Extent) -> Marks:
        """Gives what is known of the CRC within a run that has one. All reads of that run share it."""
        assert run.crc is not None
        if run not in self._marks:
            self._marks.setdefault(run, Marks(run.size, run.crc, self.crc, self.block_crcs.get(run, b"")))
        return self._marks[run]

    def check_opaque(self, name: str) -> bool:
        """Goes through the bytes of a tensor that has no values to load, and tells whether they have a checksum.

        Gives UNIMPLEMENTED if they cannot be found.
        """
        if (extent := self.encoded.get(name) or self.extents.get(name)) is None:
            cause = UnimplementedError(f"tensor {name!r} is of type {self.specs[name].dtype}, which cannot be read")
            raise self.unreadable.get(name) or described(cause, "read", self.location)
        self.require_present(name, extent)
        crc = 0
        for start in range(0, extent.size, RUN_BYTES):
            data = self.file(extent.file).read(extent.offset + start, min(RUN_BYTES, extent.size - start))
            crc = self.crc.update(data, crc)
        if extent.crc not in (None, crc):
            raise self.damage(name, extent.file, "its checksum does not match")
        return extent.crc is not None

    def members_in(self, role: Role) -> list[str]:
        """Lists the names of the `other_members` that have this role."""
        return [name for name, member in self.other_members.items() if member.role is role]

    def member_digests(self, name: str) -> set[bytes]:
        """Reads and verifies one of `other_members`, and gives the hashes by which it is compared."""
        member = self.other_members[name]
        try:
            return member.digests(Region(self.file(member.file), member.start))
        except (DataLossError, UnimplementedError, limits.LimitError) as error:
            fault = "is damaged" if isinstance(error, DataLossError) else "cannot be read"
            cause = type(error)(f"its member {name!r} {fault}: {error.message}")
            raise described(cause, "read", self.data_files[member.file]) from error

    def file(self, number: int) -> RandomAccessFile:
        """Opens a data file, or gives the one that is open. Gives ABORTED if the checkpoint has been replaced.

        Only so many stay open. One that is opened again must be the version that was seen before.
        """
        if self._closed or self.data_files[number].path == self.record.location.path:
            return self.record
        if (file := self._open.get(number)) is None:
            location, seen = self.data_files[number], self._versions.get(number)
            self.folder.require_inside(location)
            file = fs.open_unread(location, seen) if seen else None
            if not file:
                try:
                    file = fs.open_unread(location) or RandomAccessFile(location)
                except FileNotFoundError:
                    self.require_unchanged()
                    raise
                self.require_unchanged()
            self.keep_open(number, file)
        return file

    def keep_open(self, number: int, file: RandomAccessFile) -> None:
        """Remembers an open data file and its version. If it turns out not to belong to the record, `forget` it."""
        with self._opening:
            self._open[number], self._versions[number] = file, file.stat
            if len(self._open) > self.most_open_files:
                del self._open[next(iter(self._open))]  # it closes when its last reader is done

    def forget(self, numbers: Iterable[int]) -> None:
        """Drops these data files and their versions, so that the next use opens them anew."""
        with self._opening:
            for number in numbers:
                self._open.pop(number, None)
                self._versions.pop(number, None)

    def will_read(self, numbers: Iterable[int]) -> None:
        """Learns the versions of many data files by one listing, which on an object store saves opening each."""
        directory = self.record.location.parent
        if not directory.backend.reads_by_version:
            return
        files = {number: self.data_files[number] for number in numbers if number not in self._versions}
        names = {file.name: number for number, file in files.items() if file.parent.path == directory.path}
        if len(names) < _FEWEST_TO_LIST:
            return
        with contextlib.suppress(PermissionError):
            prefix = os.path.commonprefix(list(names))  # noqa: RUF071  of names, and so rightly by characters
            stats = fs.list_if_present(directory, prefix).stats or {}
            self.require_unchanged()
            self._versions |= {number: stats[name] for name, number in names.items() if name in stats}

    def take_versions(self, listed: Mapping[str, FileStat]) -> None:
        """Learns the data files' versions, as `will_read` does, from a listing that the caller has.

        The listing counts only if it shows this very record.
        """
        record = self.record.location
        if record.backend.reads_by_version and listed.get(record.name) == self.record.stat:
            beside = [
                (n, file.name) for n, file in enumerate(self.data_files) if file.parent.path == record.parent.path
            ]
            self._versions |= {number: listed[name] for number, name in beside if name in listed}

    def require_unchanged(self) -> None:
        """Gives ABORTED if the record has been replaced or removed since it was read.

        Data files change only after the record has, so one that was opened before this passes belongs to it.
        """
        location = self.record.location
        found = fs.find(location)
        if found and found == self.record.stat and found.version is not None:
            return
        try:
            may_stand = found and (self.record_has_checksums or found == self.record.stat)
            if may_stand and crc32c(fs.read_bytes(location)) == self._record_crc:
                return
        except FileNotFoundError:
            pass
        raise described(
            ReplacedError("the checkpoint was replaced or removed after it was opened"), "read", self.location
        )

    @functools.cached_property
    def fingerprint(self) -> object:
        """A value that is equal in two processes that have opened the same version of the checkpoint."""
        if self._record_crc:
            return self._record_crc
        runs = [extent[1:] for extent in self.extents.values()]  # files are numbered as threads come upon them
        return self.record.stat[:2], crc32c(repr((list(self.extents), runs)).encode())

    def damage(self, name: str, number: int, cause: str) -> DataLossError:
        """Makes the error for a damaged tensor in a data file.

        If that file is only a placeholder, it says so instead.
        """
        cause = placeholder_in(self.file(number)) or cause
        return described(DataLossError(f"tensor {name!r} is damaged: {cause}"), "read", self.data_files[number])

    def missing_shard(self, number: int) -> NotFoundError:
        """Makes the error for a data file that is not there. If it is a broken link, the error says so."""
        try:
            fs.explain_link(self.data_files[number])
        except NotFoundError as error:
            return error
        return NotFoundError("this shard is missing")

    def lost(self, name: str, number: int, why: OpError) -> OpError:
        """Makes the error for a tensor that is lost because of `why`, a fault of its data file."""
        return described(type(why)(f"tensor {name!r} is lost: {why}"), "read", self.data_files[number])

    def require_present(self, name: str, extent: Extent) -> None:
        """Gives NOT_FOUND if the extent's file is missing, and DATA_LOSS if it is too short."""
        number, offset, size, _ = extent
        try:
            length = self.file(number).size if size else offset
        except FileNotFoundError as error:
            cause = f"{self.missing_shard(number)}, and tensor {name!r} is in it"
            raise described(NotFoundError(cause), "read", self.data_files[number]) from error
        if offset + size > length:
            raise self.damage(name, number, f"the file is truncated to {length} bytes, and needs {offset + size}")

    def require_backed(self, name: str, piece: Piece) -> None:
        """Checks that a piece's file is large enough to hold it, before any memory is allocated for it."""
        if piece.extent:
            self.require_present(name, piece.extent)

    def close(self) -> None:
        """Closes the record and every open data file."""
        self._closed = True
        while self._open:
            self._open.popitem()[1].close()
        self.record.close()
