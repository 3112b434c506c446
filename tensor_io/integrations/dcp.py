"""Lets torch.distributed.checkpoint save and load on any store, in its own format."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import io
import pickle
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystemBase
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from filesystems import atomic_write
from filesystems import internal as fs
from filesystems.errors import AbortedError, DataLossError, InvalidArgumentError, UnimplementedError
from filesystems.internal import (
    Location,
    Lock,
    PathArg,
    RandomAccessFile,
    StagedFile,
    locate_expanded,
    parallel,
    reporting,
)

from ..core import limits
from ..core.pickling import PickledWithPaths
from ..formats.shared.reader import read_whole
from ..formats.shared.trees import file_below
from ..storage.journal import lock_name

__all__ = ["StorageReader", "StorageWriter"]

_RECORD, _SHARD_SUFFIX = ".metadata", ".distcp"
_OUR_SHARD = re.compile(r"__\d+_\d+\.tensorenv-[0-9a-f]+\.distcp")
_BATCH_BYTES = 64 << 20
_IN_A_RECORD = re.compile(
    r"torch\.distributed\.checkpoint\.metadata:(\w*Metadata|MetadataIndex|StorageMeta|TensorProperties|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.filesystem:_StorageInfo|torch\.serialization:_get_layout|torch:Size"
    r"|collections:OrderedDict|pathlib(\._local)?:(Posix|Windows)Path"
)


class _RecordUnpickler(pickle.Unpickler):
    """Unpickles a `.metadata` file, and refuses every class but the few that torch puts there."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if not _IN_A_RECORD.fullmatch(f"{module}:{name}"):
            raise InvalidArgumentError(f"it names {module:.200}.{name:.200}, and no code from a file is run")
        return _as_text if module.startswith("pathlib") else getattr(importlib.import_module(module), name)


def _as_text(*parts: str) -> str:
    """Stands in for pathlib's classes, since the path that a checkpoint was saved to may be another system's."""
    return "/".join(parts)


@contextlib.contextmanager
def _failure_as_damage(file: Location) -> Iterator[None]:
    with reporting("read", file):
        try:
            yield
        except (InvalidArgumentError, DataLossError, UnimplementedError, MemoryError):
            raise
        except Exception as error:  # bytes in memory fail in no other way, but with every kind of error
            raise DataLossError(f"it is damaged: {type(error).__name__} {error!s:.200}") from error


def _read_record(directory: Location) -> Any:
    with RandomAccessFile(directory.child(_RECORD)) as file:
        data = read_whole(file, limits.INDEX_BYTES)
    with _failure_as_damage(file.location):
        record = _RecordUnpickler(io.BytesIO(data)).load()
        if not isinstance(record, dcp.Metadata) or not isinstance(record.storage_data, dict):
            raise DataLossError("it is no checkpoint's index")
    return record


class _Files(FileSystemBase):  # type: ignore[misc]
    """What torch's own writer writes through. A shard never takes the name of an earlier save's."""

    token = ""
    record = b""  # as torch has made it, for the writer to commit

    def stored_name(self, name: str) -> str:
        """Gives a shard's name with this save's token in it. Any other name stays as it is."""
        return name.replace(_SHARD_SUFFIX, f".tensorenv-{self.token}{_SHARD_SUFFIX}")

    def init_path(self, path: PathArg | Location) -> Location:
        return locate_expanded(path).absolute()

    def concat_path(self, path: Location, suffix: str) -> Location:
        return path.child(self.stored_name(suffix))

    @contextlib.contextmanager
    def create_stream(self, path: Location, mode: str) -> Iterator[Any]:
        if path.name.startswith(_RECORD):
            content = io.BytesIO()
            yield content
            self.record = content.getvalue()
        else:
            with atomic_write(path.url) as file:
                yield file

    def mkdir(self, path: Location) -> None:
        fs.create_dirs(path)

    def exists(self, path: Location) -> bool:
        return fs.find(path) is not None

    def rm_file(self, path: Location) -> None:
        """Does nothing. Torch asks this only to make way for the new record, and a crash then would leave none."""

    def rename(self, path: Location, new_path: Location) -> None:
        """Does nothing. Torch asks this only to publish the record, which the writer does on a condition."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathArg) -> bool:
        return True


class StorageWriter(PickledWithPaths, dcp.FileSystemWriter):  # type: ignore[misc]
    """Writes for `dcp.save` and `dcp.async_save`. After a crash, `url` holds the old checkpoint or the new, whole."""

    def __init__(self, url: PathArg, *, overwrite: bool = True) -> None:
        super().__init__("", sync_files=False, overwrite=overwrite)  # each file is synced as it is closed
        self.fs = _Files()
        self.path = self.fs.init_path(url)

    @property
    def checkpoint_id(self) -> str:
        return str(self.path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathArg) -> bool:
        return True

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UnimplementedError(f"save {self.path}: with use_collectives=False no one record commits it")
        super().set_up_storage_writer(is_coordinator, *args, **kwargs)
        present = fs.list_if_present(self.path).files if is_coordinator else ()
        self._earlier = {name for name in present if _OUR_SHARD.fullmatch(fs.staged_for(name) or name)}

    def write_data(self, plan: Any, planner: Any) -> Any:
        self.fs.token = fs.new_token()

        def renamed(result: Any) -> Any:
            name = self.fs.stored_name(result.storage_data.relative_path)
            return dataclasses.replace(
                result, storage_data=dataclasses.replace(result.storage_data, relative_path=name)
            )

        return _finished(list(map(renamed, super().write_data(plan, planner).wait())))

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        super().finish(metadata, results)
        lock_file = fs.LockFile(self.path.child(lock_name(_RECORD)))
        lock_file.run(lambda: self._commit(lock_file.lock, results))

    def _commit(self, lock: Lock, results: list[list[Any]]) -> None:
        """Writes the record over the version that it finds, as any commit does.

        Then it deletes the shards that the old record listed, and those of any save that began before this one.
        """
        record = self.path.child(_RECORD)
        version, present = fs.find(record), set(fs.list_dir(self.path).files)
        new = {result.storage_data.relative_path for of_rank in results for result in of_rank}
        if missing := new - present:
            cause = "a later save has replaced it, or its ranks do not share one store"
            raise AbortedError(f"save {self.path}: {min(missing)} is gone: {cause}")
        old: set[str] = set()
        with contextlib.suppress(FileNotFoundError, DataLossError, InvalidArgumentError):
            old = {place.relative_path for place in _read_record(self.path).storage_data.values()}
        fs.sync_dir(self.path)
        with StagedFile(record, over=fs.as_seen(version), checked=False) as file:
            file.before_commit = lock.check
            file.append(self.fs.record)
        fs.sync_dir(self.path)
        obsolete = self._earlier | {name for name in old if name.endswith(_SHARD_SUFFIX)}
        for name in obsolete & (present - new):
            fs.discard(self.path.child(name))


def _finished(result: Any) -> Any:
    future = Future()
    future.set_result(result)
    return future


def _batches(places: list[Any]) -> Iterator[list[Any]]:
    batch: list[Any] = []
    size = 0
    for place in places:
        batch.append(place)
        if (size := size + place.length) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


class StorageReader(PickledWithPaths, dcp.StorageReader):  # type: ignore[misc]
    """Reads for `dcp.load`. Unlike torch's own, it checks each item's CRC, and runs no code from the checkpoint.

    So a value that is no tensor must be one that `torch.load(weights_only=True)` takes. False lifts that.
    """

    def __init__(self, url: PathArg, *, weights_only: bool = True) -> None:
        self._directory, self._weights_only = locate_expanded(url).absolute(), weights_only

    def reset(self, checkpoint_id: PathArg | None = None) -> None:
        self._directory = locate_expanded(checkpoint_id).absolute() if checkpoint_id else self._directory

    @property
    def checkpoint_id(self) -> str:
        return str(self._directory)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathArg) -> bool:
        return True

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        self._opened = self._directory.at_one_commit()
        return _read_record(self._opened)

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._places = metadata.storage_data

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        wanted: dict[str, dict[int, list[Any]]] = {}  # by file and offset
        for item in plan.items:
            place = self._places[item.storage_index]
            wanted.setdefault(place.relative_path, {}).setdefault(place.offset, []).append(item)
        for name, by_offset in wanted.items():
            with reporting("read", self._opened), RandomAccessFile(file_below(self._opened, name)) as file:
                self._read_file(file, by_offset, planner)
        return _finished(None)

    def _read_file(self, file: RandomAccessFile, by_offset: dict[int, list[Any]], planner: Any) -> None:
        places = [self._places[by_offset[offset][0].storage_index] for offset in sorted(by_offset)]
        for batch in _batches(places):
            fetched = parallel.mapped(lambda place: _fetch(file, place), batch, parallel.for_requests(file.location))
            for place, data in zip(batch, fetched, strict=True):
                for item in by_offset[place.offset]:
                    self._deliver(item, data, planner)

    def _deliver(self, item: Any, data: bytes, planner: Any) -> None:
        """Decodes one stored item, and hands the planner its bytes or the wanted part of its tensor."""
        is_tensor = item.type != LoadItemType.BYTE_IO
        value: Any = None
        try:
            # The planner unpickles any other value itself, without limits, so this first shows it to be harmless.
            if is_tensor or self._weights_only:
                value = torch.load(io.BytesIO(data), "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            advice = "give its classes to torch.serialization.add_safe_globals, or trust it with weights_only=False"
            raise InvalidArgumentError(f"{item.storage_index.fqn!r} would run code: {advice}") from error
        except (EOFError, RuntimeError, ValueError) as error:  # in the zip's headers, which have no checksum
            raise DataLossError(f"{item.storage_index.fqn!r} is damaged: {error!s:.200}") from error
        if not is_tensor:
            return planner.load_bytes(item, io.BytesIO(data))  # type: ignore[no-any-return]
        box = tuple(slice(start, start + size) for start, size in zip(item.storage_offsets, item.lengths, strict=True))
        target = planner.resolve_tensor(item).detach()
        if target.shape != value[box].shape:
            raise DataLossError(f"a chunk of {item.storage_index.fqn!r} is not what the index says")
        planner.commit_tensor(item, target.copy_(value[box]))


def _fetch(file: RandomAccessFile, place: Any) -> bytes:
    """Reads one item and verifies it. An item is a zip of torch.save's, whose checksums torch.load ignores."""
    with reporting("read", file.location):
        if getattr(place, "transform_descriptors", None):
            raise UnimplementedError("it was saved through an extension, such as zstd: save it without one")
        if place.offset + place.length > file.size:
            raise DataLossError(f"it is truncated to {file.size} bytes")
    data = bytes(file.read(place.offset, place.length))
    with _failure_as_damage(file.location), zipfile.ZipFile(io.BytesIO(data)) as archive:
        has_checksums = any(member.CRC for member in archive.infolist())  # torch can be told to leave them out
        if has_checksums and archive.testzip():
            raise DataLossError(f"the item at offset {place.offset} is damaged: its checksum does not match")
    return data
