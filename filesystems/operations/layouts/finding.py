"""Finds the files of one checkpoint from its path, by asking its store."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Collection
from os.path import commonpath

from ...core import parallel
from ...core.backend import FileStat, Listing
from ...core.location import Location
from ...errors import DataLossError
from ...streams.reading import RandomAccessFile
from .. import basic
from ..trees import walking
from . import names, records


def _listing(directory: Location, prefix: str) -> Listing:
    with contextlib.suppress(PermissionError):  # a web server may forbid it
        return basic.list_if_present(directory, prefix)
    return Listing((), ())


def records_named(checkpoint: Location) -> list[Location]:
    """The records that exist for a name which is no file's, such as a bundle's prefix."""
    listed = _listing(checkpoint.parent, checkpoint.name.partition(".")[0]).files
    return [checkpoint.sibling(record) for record in names.records_for(checkpoint.name) if record in listed]


def shards_beside(record: Location, copy: Location | None = None, *, with_needs: bool = False) -> dict[str, FileStat]:
    """The files that a record lists and that exist, by their paths from its directory. It reads `copy`, if given.

    A file that cannot be read as a record lists nothing. `with_needs` adds the versions that a patch needs.
    """
    directory = record.parent
    try:
        with RandomAccessFile(copy or record) as file:
            shards, needs = records.shards_of(record.name, file), records.needs_of(record.name, file)
    except DataLossError:
        return {}
    prefix = commonpath(list(shards)).partition("/")[0] if shards else ""
    listing = _listing(directory, prefix) if len(shards) > 1 else Listing((), ())
    found = walking.with_stats(directory, listing._replace(files=[name for name in listing.files if name in shards]))
    unlisted = [name for name in shards if name not in found and (shards[name] or not listing.files)]
    stats = parallel.mapped(basic.find, list(map(directory.child, unlisted)), parallel.for_requests(directory))
    found |= {name: stat for name, stat in zip(unlisted, stats, strict=True) if stat}
    own = {name: found[name] for name in shards if name in found and not found[name].is_directory}
    earlier = list(map(record.sibling, needs)) if with_needs else []
    return functools.reduce(operator.or_, parallel.mapped(_with_shards, earlier, parallel.for_requests(record)), own)


def listed_by_others(directory: Location, records: Collection[str]) -> set[str]:
    """The files that the directory's records list, other than these records. It asks those that may list any name."""
    files = _listing(directory, "").files
    with_own_shards = {record for file in files for record in names.records_of(file)}
    others = [
        directory.child(name)
        for name in files
        if name not in records and names.may_list_any_name(name, name in with_own_shards)
    ]
    return set[str]().union(*parallel.mapped(shards_beside, others, parallel.for_requests(directory)))


def _with_shards(record: Location) -> dict[str, FileStat]:
    """Gives the stats of a record and its shards, or nothing if the record is missing."""
    return {record.name: stat} | shards_beside(record) if (stat := basic.find(record)) else {}
