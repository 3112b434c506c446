"""Lists the checkpoint formats, and chooses the one that reads or writes a file.

Start with `shared/base.py`, which says what a format supplies and how to add one, and then `shared/reader.py`.
`bundle`, `safetensors` and `npz` are read and written. Those in `others` are only read.
"""

from __future__ import annotations

import importlib
from typing import Literal, TypeAlias

from filesystems.errors import DataLossError, InvalidArgumentError, OpError
from filesystems.internal import RandomAccessFile, described

from .others import sets
from .shared import file_types
from .shared.base import START_BYTES, Format, WritableFormat
from .shared.reader import Reader

# The first to recognise a file gets it, so those with the weakest signs come last.
_MODULES = (
    "bundle", "others.saved_model", "others.dcp", "others.gguf", "others.npy", "others.pytorch", "others.pt2",
    "others.keras", "safetensors", "others.archives", "npz", "others.v1", "others.orbax", "others.flax", "others.onnx",
    "others.pickled",
)  # fmt: skip
FORMATS: list[Format] = [importlib.import_module(f"{__name__}.{module}").FORMAT for module in _MODULES]
WRITABLE = {each.name: each for each in FORMATS if isinstance(each, WritableFormat)}
FormatName: TypeAlias = Literal["bundle", "safetensors", "npz"]  # those of `WRITABLE`, for type checkers
DEFAULT = WRITABLE["bundle"]  # for a name without a suffix, which is the prefix of its files' names


def by_suffix(name: str) -> Format | None:
    """Gives the format whose `suffix` ends the name, in any case, or None."""
    return next((each for each in FORMATS if each.suffix and name.lower().endswith(each.suffix)), None)


def by_content(file: RandomAccessFile) -> Format | None:
    """Gives the first format that recognizes the file, or None."""
    start = bytes(file.read(0, START_BYTES))
    return next((each for each in FORMATS if each.recognizes(start, file)), None)


def is_known(file: RandomAccessFile) -> bool:
    """Tells whether we can say what kind of file this is, even if we cannot read it."""
    return bool(file_types.identify(bytes(file.read(0, 16))) or by_content(file))


def whole_of(shard: str) -> str | None:
    """Gives the name of the checkpoint that a file is a shard of, going by its name alone, or None."""
    return next(filter(None, (each.whole_of(shard) for each in FORMATS)), None)


def named(name: str) -> WritableFormat:
    """Gives the writable format of this name. Raises INVALID_ARGUMENT if there is none."""
    if not isinstance(name, str) or name not in WRITABLE:
        raise InvalidArgumentError(f"format must be one of {', '.join(WRITABLE)}, not {name!r}")
    return WRITABLE[name]


def for_writing(name: str, format: str | None) -> WritableFormat:
    """Chooses the format of a save: `format` if it is given, or else by the name's suffix, or else a bundle.

    Raises INVALID_ARGUMENT if the suffix promises another format than the one that would be written.
    """
    read_only = {each.suffix: each.name for each in FORMATS if each.suffix and each.name not in WRITABLE}
    for suffix, owner in (read_only | file_types.SUFFIXES).items():
        if name.lower().endswith(suffix):
            raise InvalidArgumentError(
                f"{suffix} means a {owner} file, which this would not be: end the name in .safetensors or .npz, "
                "or in neither for a TensorFlow bundle"
            )
    implied = by_suffix(name)
    chosen = named((implied or DEFAULT).name if format is None else format)
    if implied not in (None, chosen):
        raise InvalidArgumentError(f"the name's ending contradicts format={format!r}")
    return chosen


def why_misleading(name: str) -> str | None:
    """Gives a warning for a name that makes a bundle but looks as if another format was meant, or else None."""
    if "." not in name or by_suffix(name):
        return None
    import difflib

    suffix = "." + name.lower().rpartition(".")[2]
    known = [each.suffix for each in FORMATS if each.suffix]
    if suffix not in file_types.LOOK_ALIKES and not difflib.get_close_matches(suffix, known, cutoff=0.8):
        return None
    files = f"{name}{DEFAULT.record_suffix} and {DEFAULT.shard_name(name, 0, 1, 1)}"
    return f"{suffix} names no format, so this is a TensorFlow bundle, in files such as {files}"


def _refusal(file: RandomAccessFile) -> OpError:
    """Makes the error for a file that no format reads."""
    name, kind = file.location.name, file_types.identify(bytes(file.read(0, 16)))
    if kind:
        return (DataLossError if by_suffix(name) else InvalidArgumentError)(f"it is {kind}")
    if not file.size:
        return DataLossError("it is empty")
    looks_like_one = by_suffix(name) or any(each.usual_among([name]) for each in FORMATS)
    unknown = f"not a checkpoint that tensorenv knows ({', '.join(sorted(each.name for each in FORMATS))})"
    return DataLossError(f"it is damaged, or {unknown}" if looks_like_one else f"it is {unknown}")


def _open(file: RandomAccessFile, record_of: Format | None, native_only: bool) -> Reader:
    if record_of:
        try:
            return record_of.open_record(file)
        except file_types.OtherShardsError:
            if native_only:
                raise
        return sets.open_set(file)
    if (format := by_content(file)) is None:
        raise _refusal(file)
    if native_only and not format.is_native:
        raise InvalidArgumentError(f"it is a {format.name} file")
    try:
        reader = format.open_file(file)
        reader.name_as_saved()
        return reader
    except file_types.NotACheckpointError:
        raise _refusal(file) from None


def open_record(file: RandomAccessFile, format: Format | None, *, native_only: bool = False) -> Reader:
    """Opens a checkpoint, given its open record. Without a `format`, the file's content decides which it has.

    With `native_only`, it refuses a format that is not ours or TensorFlow's. On any error it closes the file.
    """
    try:
        try:
            reader = _open(file, format, native_only)
            reader.refuse_valueless()
            return reader
        except DataLossError as error:
            if placeholder := file_types.placeholder_in(file):
                raise DataLossError(placeholder) from error
            raise
    except BaseException as error:
        file.close()
        if isinstance(error, OpError):
            raise described(error, "open", file.location)  # noqa: B904
        raise
