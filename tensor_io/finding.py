"""From any path that a person would give, to the open checkpoint."""

from __future__ import annotations

import re

from filesystems import operations
from filesystems.errors import AbortedError, InvalidArgumentError, NotFoundError, PermissionDeniedError
from filesystems.failures import reporting
from filesystems.location import Location
from filesystems.paths import PathArg
from filesystems.reading import RandomAccessFile, open_if_file
from filesystems.registry import locate

from . import formats, records, state_file
from .formats import v1
from .formats.base import Reader
from .formats.bundle.index import INDEX_SUFFIX, SHARD_SUFFIX
from .runs import steps

_PART_OF_BUNDLE = re.compile(rf"(.+)(?:{SHARD_SUFFIX}|\.meta)", re.S)
_SAFETENSORS_SHARD = re.compile(r".+-\d{5}-of-\d{5}\.safetensors", re.S)
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_MODEL_WEIGHTS = "model.safetensors"
_REOPENINGS = 5


def open_reader(path: PathArg | Location, *, tolerant: bool = False) -> Reader:
    """Unless `tolerant`, a tensor that is already known to be damaged fails the whole checkpoint."""
    location = locate(path).absolute()
    for tries_left in reversed(range(_REOPENINGS)):
        try:
            reader = _open(location)
            break
        except AbortedError:  # it is being replaced
            if not tries_left:
                raise
    if reader.broken and not tolerant:
        reader.close()
        raise next(iter(reader.broken.values()))
    return reader


def _open(location: Location) -> Reader:
    try:
        if reader := None if location.is_root else _open_as_file(location):
            return reader
    except PermissionDeniedError:  # credentials may cover `run/`, and not `run.index` beside it
        if not operations.is_directory(location):
            raise
        return _open_directory(location)
    return _open_directory(location) if operations.is_directory(location) else _open_v1_shards(location)


def _open_as_file(location: Location) -> Reader | None:
    name = location.name
    if name in _SAVED_MODEL_FILES:
        return _open_directory(location.parent)
    if part := _PART_OF_BUNDLE.fullmatch(name):
        if reader := records.open_named(location.sibling(part[1])):
            return reader
        if not name.endswith(".meta") and operations.find(location):
            raise NotFoundError(f"open {location}: this is a data shard, and its {part[1]}{INDEX_SUFFIX} is missing")
    if (base := records.checkpoint_name(name)) != name and (file := open_if_file(location)):
        return records.open_record(file, next((each for at, each in records.candidates(base) if at == name), None))
    return records.open_named(location, _follow_state_file)


def _follow_state_file(file: RandomAccessFile) -> Reader | None:
    start = bytes(file.read(0, 4096)).replace(b"\0", b"")
    if b"model_checkpoint_path" not in start and (
        file.location.name != state_file.NAME or formats.foreign.identify(start)
    ):
        return None
    with file, reporting("open", file.location):
        latest = state_file.parse_file(file).latest
        if (prefix := state_file.follow(file.location.parent, latest)) is None:
            raise NotFoundError(f"it names {latest!r}, which is neither there nor beside it")
    return records.open_named(prefix) or _open_v1_shards(prefix)


def _open_v1_shards(location: Location) -> Reader:
    """The last resort, which also explains why nothing was found."""
    pattern = v1.SHARD_NAME.fullmatch(location.name)
    stem = pattern[1] if pattern and pattern[2] == "?????" else location.name
    siblings = sorted(operations.list_if_present(location.parent, stem).files)
    for shard in filter(None, map(v1.SHARD_NAME.fullmatch, siblings)):
        if shard[1] == stem and (not pattern or pattern[3] == shard[3]):
            return records.open_record(RandomAccessFile(location.sibling(shard[0])), None)
    if any((part := _PART_OF_BUNDLE.fullmatch(name)) and part[1] == stem for name in siblings):
        raise NotFoundError(f"open {location}: {stem}{INDEX_SUFFIX} is missing; the save or the copy did not finish")
    similar = [name for name in _checkpoints_among(siblings) if name.startswith(stem)]
    hint = f"; there is {', '.join(similar[:5])}" if similar else ""
    raise NotFoundError(f"open {location}: no checkpoint is at this path{hint}")


def _checkpoints_among(names: list[str]) -> list[str]:
    """Judging by names alone."""
    has_set = any(name.endswith(".safetensors.index.json") for name in names)
    found = set()
    for name in names:
        base = records.checkpoint_name(name)
        if name.startswith(".") or _PART_OF_BUNDLE.fullmatch(name) or (has_set and _SAFETENSORS_SHARD.fullmatch(name)):
            continue
        if shard := v1.SHARD_NAME.fullmatch(name):
            found.add(shard[1])
        elif name.endswith(INDEX_SUFFIX) or formats.by_suffix(base) or re.search(r"\.ckpt(-\d+)?$", name):
            found.add(base)
    return sorted(found)


def latest_in(directory: Location, state_name: str = state_file.NAME) -> Location | None:
    """The newest checkpoint of a run, ours or TensorFlow's. None if the directory is not a run."""
    if state_name == state_file.NAME and (run := steps.run_at(directory)):
        return run.steps[-1].location
    state = state_file.read(directory, state_name)
    return state_file.follow(directory, state.latest) if state else None


def _open_directory(directory: Location) -> Reader:
    listing = operations.list_if_present(directory)
    names = _checkpoints_among(list(listing.files))
    if _MODEL_WEIGHTS in names and state_file.NAME not in listing.files:
        names = [_MODEL_WEIGHTS]
    elif latest := latest_in(directory):
        return records.open_named(latest) or _open_v1_shards(latest)
    if len(names) > 1:
        shown = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
        raise InvalidArgumentError(f"open {directory}: it holds several checkpoints; give the path of one: {shown}")
    if names:
        return records.open_named(directory.child(names[0])) or _open_v1_shards(directory.child(names[0]))
    for name in ("variables/variables", _MODEL_WEIGHTS):  # a SavedModel; a server that lists nothing
        if reader := records.open_named(directory.child(name)):
            return reader
    if state_file.NAME in listing.files:
        return _open(directory.child(state_file.NAME))
    others = [name for name in sorted(listing.files) if name.endswith((*formats.foreign.SUFFIXES, ".bin"))]
    hint = f"; {others[0]} is in a format that tensorenv does not read" if others else ""
    below = ", ".join(sorted(listing.directories)[:10])
    raise NotFoundError(
        f"open {directory}: the directory holds no checkpoint{hint}{below and '; below it are ' + below}"
    )
