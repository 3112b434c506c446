"""Decides from an inventory whether a save may go ahead, before anything changes."""

from __future__ import annotations

import itertools

from filesystems.errors import AlreadyExistsError, FailedPreconditionError, IsDirectoryError

from . import pins
from .inventory import Inventory


def require_room(found: Inventory, record: str, *, overwrite: bool, replaces_any_file: bool) -> None:
    """Refuses a save under this record that may not replace what is there, or that a reader would not find."""
    name = found.location.name
    in_place = [found.found[file] for file in (name, record) if file in found.found]
    if any(each.is_directory for each in in_place):
        raise IsDirectoryError("target path is a directory; name a checkpoint inside it")
    if not overwrite and (found.records or in_place):
        raise AlreadyExistsError("it exists, and overwrite is off")

    preferred = list(itertools.takewhile(record.__ne__, found.formats))  # the records that a reader tries before ours
    may_take_name = record == name and (found.is_name_replaceable or replaces_any_file)
    for file in found.files_among(preferred if may_take_name else [*preferred, record]):
        if file not in found.records:
            raise AlreadyExistsError(f"{file} is in the way, and is no checkpoint that tensorenv can replace")
    for journal in found.journals:
        if journal.record in preferred and not journal.is_settled:
            # A writer that did not live to tell has sent its record only if it had made all its shards.
            was_sent = journal.writer is None or found.files_among(journal.shards).keys() == journal.shards
            if was_sent:
                cause = f"an earlier save's {journal.record} may still arrive, and would hide {record}"
                raise FailedPreconditionError(f"{cause}: save as that one did, under another name, or in an hour")

    if found.records:
        pins.require_saveable(found.location)
