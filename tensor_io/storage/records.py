"""Says which file is the commit record of a checkpoint of a given name, and which wins if there are several."""

from __future__ import annotations

from collections.abc import Callable

from filesystems import internal as fs
from filesystems.errors import PermissionDeniedError
from filesystems.internal import Location, RandomAccessFile

from .. import formats
from ..formats.shared.base import Format
from ..formats.shared.reader import Reader


def candidates(name: str) -> dict[str, Format | None]:
    """The names that a checkpoint's record could have, each with its format, in the order that a reader tries.

    The checkpoint's very name has no format, since that file's content decides.
    """
    implied = formats.by_suffix(name)
    fitting = [implied] if implied else formats.FORMATS
    usual = [(each.always_has_record, name + each.record_suffix, each) for each in fitting if each.record_suffix]
    return {
        **{file: each for wins, file, each in usual if wins},
        name: None,
        **{file: each for wins, file, each in usual if not wins},
        **{file: each for each in fitting for file in each.other_records(name)},
    }


def checkpoint_name(file_name: str) -> str:
    """A record's name without its suffix; any other name as it is."""
    for each in formats.FORMATS:
        if each.record_suffix and file_name.endswith(each.record_suffix):
            return file_name.removesuffix(each.record_suffix)
    return file_name


def open_named(
    location: Location,
    on_other_file: Callable[[RandomAccessFile], Reader | None] = lambda file: None,
    *,
    native_only: bool = False,
) -> Reader | None:
    """Opens the checkpoint of exactly this name by the first record that exists, or gives None if none does.

    `on_other_file` may make sense of a file of that name that is no checkpoint.

    With `native_only`, another library's file is INVALID_ARGUMENT.
    """
    denial = None
    for name, format in candidates(location.name).items():
        try:
            file = fs.open_if_file(location.sibling(name))
        except PermissionDeniedError as error:  # a server that forbids listing says this of a missing file
            denial = denial or error
            continue
        if file is not None:
            if format is None and formats.by_content(file) is None and (reader := on_other_file(file)):
                return reader
            return formats.open_record(file, format, native_only=native_only)
    if denial:
        raise denial
    return None
