"""Saves a checkpoint whose shards are those of other checkpoints, as they are: a copy, or a merge."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..formats.shared.base import WritableFormat
from ..formats.shared.reader import Reader
from ..storage.commit import Commit, Encode


@contextlib.contextmanager
def unless_replaced(readers: Sequence[Reader]) -> Iterator[None]:
    """Within it, a shard that has gone because its checkpoint was replaced gives ABORTED, and not NOT_FOUND."""
    try:
        yield
    except FileNotFoundError:
        for reader in readers:
            reader.require_unchanged()
        raise


def write_copies(
    commit: Commit, format: WritableFormat, readers: Sequence[Reader], encode: Encode, **options: Any
) -> None:
    """Commits the readers' shards, in order, under a record from `encode`. `options` are those of `fs.duplicate`."""
    sources = [file for reader in readers for file in reader.data_files]

    def write(commit: Commit) -> None:
        commit.begin(format, len(sources), limits=[reader.record.location for reader in readers])
        with unless_replaced(readers):
            for number, source in enumerate(sources):
                commit.copy(number, source, **options)
        for reader in readers:
            reader.require_unchanged()
        commit.finish(encode)

    commit.run(write)
