"""Writes, reads and merges bundles by tensor or slice, as TensorFlow's SaveV2, RestoreV2 and MergeV2Checkpoints do."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
from collections.abc import Sequence

import numpy as np

from filesystems import internal as fs
from filesystems.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from filesystems.internal import SILENT, Location, PathArg, RandomAccessFile, described, locate_expanded, reporting

from .. import formats
from ..core import boxes
from ..core.boxes import Cut, Shape
from ..core.dtypes import Array, DType
from ..core.tensors import Tensor
from ..formats.bundle import FORMAT as BUNDLE
from ..formats.bundle.index import INDEX_SUFFIX, encode_index
from ..formats.bundle.reader import BundleReader
from ..formats.bundle.writer import write_tensors
from ..formats.shared.base import Entry
from ..formats.shared.extras import FORMAT_VERSION
from ..read import assembly
from ..read.catalog import Catalog
from ..storage.commit import Commit, prune
from ..write.copies import unless_replaced, write_copies
from ..write.flattening import require_held

_SLICE_SPEC = re.compile(r"((?:\d+ )+)((?:-|\d+,\d+)(?::(?:-|\d+,\d+))*)")


def parse_slice(spec: str) -> tuple[Shape, Cut]:
    """Parses a slice spec into the full shape and the cut: "13 10 -:1,5" is columns 1 to 5 of a 13 x 10 tensor."""
    if match := _SLICE_SPEC.fullmatch(spec):
        shape = tuple(map(int, match[1].split()))
        pairs = [("0", "", "-1") if axis == "-" else axis.partition(",") for axis in match[2].split(":")]
        cut = tuple((int(start), int(length)) for start, _, length in pairs)
        if boxes.from_cut(cut, shape) is not None and all(length for _, length in cut) and max(shape) < 1 << 63:
            return shape, cut
    raise InvalidArgumentError(f"{spec!r} is not a full shape and a slice within it, such as '13 10 -:1,5'")


def _bundle_location(prefix: PathArg) -> Location:
    location = locate_expanded(prefix).absolute()
    with reporting("save", location):
        fs.require_meant(prefix)
        formats.for_writing(location.name, BUNDLE.name)
    return location


class BundleWriter:
    """Streams tensors into a bundle, which appears at `finish`. Until then it has the name to itself.

    Threads may share it. Their calls take turns, since a tensor's bytes must lie together at the offset that is noted.
    """

    def __init__(self, prefix: PathArg) -> None:
        self._entries: list[Entry] = []
        self._cuts: dict[str, tuple[DType, Shape, set[Cut | None]]] = {}
        self._pid = os.getpid()
        self._busy = threading.RLock()
        self._stack: contextlib.ExitStack | None = None
        self._location = _bundle_location(prefix)
        with contextlib.ExitStack() as stack:
            self._commit = stack.enter_context(Commit(self._location))
            self._commit.begin(BUNDLE, 1)
            self._file = stack.enter_context(self._commit.create(0)(None))
            self._stack = stack.pop_all()
        fs.settle_at_exit(self)

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        """Gives the writer's lock, or no lock in a forked child.

        A child may have inherited it from a thread that it lacks, and can write nothing anyway.
        """
        return self._busy if self._pid == os.getpid() else contextlib.nullcontext()

    def _require_open(self) -> contextlib.ExitStack:
        if self._stack is None:
            raise described(FailedPreconditionError("the writer has finished, or was aborted"), "save", self._location)
        return self._stack

    def add(self, name: str, dtype: DType, array: Array, slice_spec: str = "") -> None:
        """Writes a tensor, or one slice of it.

        A tensor that is refused changes nothing. A failed write makes `finish` fail too.
        """
        with self._locked():
            self._require_open()
            tensor = self._accept(name, dtype, array, slice_spec)
            self._entries += write_tensors(self._file, [tensor], SILENT)

    def _accept(self, name: str, dtype: DType, array: Array, slice_spec: str) -> Tensor:
        with reporting(f"save {name!r} to", self._location):
            require_held(name, dtype, BUNDLE)
            BUNDLE.check_names([name])
            shape, cut = parse_slice(slice_spec) if slice_spec else (array.shape, None)
            tensor = Tensor(name, dtype, shape, array.nbytes, array, cut)
            if tensor.stored_shape != array.shape:
                raise InvalidArgumentError(
                    f"the slice {slice_spec!r} does not have the tensor's shape {list(array.shape)}"
                )
            tensor = tensor._replace(cut=None) if array.shape == shape else tensor
            *kind, cuts = self._cuts.setdefault(name, (dtype, shape, set()))
            if not name or kind != [dtype, shape] or tensor.cut in cuts or (cuts and None in {tensor.cut, *cuts}):
                raise InvalidArgumentError("the name is empty or was added before, or its slices do not agree")
            cuts.add(tensor.cut)
        return tensor

    def finish(self) -> None:
        """Commits the bundle. Whether or not that succeeds, the writer takes nothing more."""
        with self._locked(), self._require_open():
            self._stack = None
            self._file.close()
            self._commit.finish(lambda generation: encode_index([self._entries], generation, {}))

    def abort(self) -> None:
        """Drops what was written, and releases the name. After `finish` or `abort` it does nothing."""
        with self._locked():
            stack, self._stack = self._stack, None
            if stack is not None:
                stack.__exit__(OpError, OpError("aborted"), None)

    def settle(self, last_round: bool) -> None:
        """Aborts an unfinished writer, in the last round of the exit hook."""
        if last_round:
            self.abort()

    def __del__(self) -> None:
        if self._stack is not None:
            fs.finalize(self._pid, self.abort)


def restore(prefix: PathArg, wanted: Sequence[tuple[str, str, DType]]) -> list[Array]:
    """Reads an array for each (name, slice spec or "", dtype). Everything is verified, slices too."""
    with Catalog(prefix) as catalog:
        reader = catalog.reader
        selections = []
        for name, spec, dtype in wanted:
            stored = reader.specs[catalog.key(name)]
            with reporting(f"restore {name!r} from", catalog.path):
                shape, cut = parse_slice(spec) if spec else (stored.shape, None)
                if dtype != stored.dtype or shape != stored.shape:
                    raise InvalidArgumentError(f"it is {stored.dtype}{list(stored.shape)}, not {dtype}{list(shape)}")
            selection = cut and boxes.from_cut(cut, shape)
            if dtype.has_values and not assembly.is_covered(reader, name, selection or None):
                raise described(
                    InvalidArgumentError("the stored slices do not cover it"), f"restore {name!r} from", catalog.path
                )
            selections.append((name, selection or None))
        assembly.require_readable(reader, selections)
        requests = []
        for name, box in selections:
            dtype, shape, _ = reader.specs[name]
            requests.append(assembly.Request(name, box, np.empty(boxes.shape_of(box) if box else shape, dtype.storage)))
        assembly.fill(reader, requests, verify=True)
    return [request.out for request in requests]


def _open_parts(prefixes: Sequence[PathArg], allow_missing: bool, stack: contextlib.ExitStack) -> list[BundleReader]:
    readers = []
    for prefix in prefixes:
        try:
            index = RandomAccessFile(locate_expanded(prefix).absolute().plus(INDEX_SUFFIX))
        except NotFoundError as error:
            if allow_missing:
                continue
            raise InvalidArgumentError(f"{error}, and allow_missing_files is off") from error
        reader = stack.enter_context(formats.open_record(index, formats.DEFAULT))
        if not isinstance(reader, BundleReader):
            raise described(UnimplementedError("it is a patch; convert it first"), "merge", reader.location)
        if reader.big_endian:
            raise described(UnimplementedError("it is big-endian; convert it first"), "merge", reader.location)
        readers.append(reader)
    if not readers:
        raise InvalidArgumentError("merge: none of the checkpoints exists")
    return readers


def merge(prefixes: Sequence[PathArg], destination: PathArg, *, delete_old_dirs: bool, allow_missing: bool) -> None:
    """Merges several bundles into one at `destination`, and removes them once that is committed."""
    target = _bundle_location(destination)
    with contextlib.ExitStack() as stack:
        readers = _open_parts(prefixes, allow_missing, stack)
        shards = [entries for reader in readers for entries in reader.entries()]
        files = [file for reader in readers for file in reader.data_files]
        ties = {name: first for reader in readers for name, first in reader.ties().items()}
        extras = {"ties": ties, "version": FORMAT_VERSION} if ties else {}
        encode = functools.cache(lambda generation: encode_index(shards, generation, extras))
        with reporting("merge", target), unless_replaced(readers):
            encode(len(files))  # which refuses parts that do not fit together, before anything is written
            for file, entries in zip(files, shards, strict=True):
                if fs.file_size(file) < max((entry.offset + entry.size for entry in entries), default=0):
                    raise DataLossError(f"{file} is truncated")
        # Asked first: afterwards, a part that is the target under another name looks like any other.
        merged = target.plus(INDEX_SUFFIX)
        parts = [reader for reader in readers if not fs.is_same(reader.record.location, merged)]
        write_copies(Commit(target), BUNDLE, readers, encode)
    for part in parts:
        if part.location.backend.guarantees.writable:
            prune(part.location, part.record.location.name, part.record.stat)
    if not delete_old_dirs:
        return
    for directory in {part.location.parent.url: part.location.parent for part in parts}.values():
        with contextlib.suppress(OpError):  # it holds other files, such as the merged bundle
            fs.delete_dir(directory)
