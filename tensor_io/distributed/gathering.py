"""Brings every rank's value to rank 0 up a tree, so that no rank reads more than a few keys."""

from __future__ import annotations

import itertools
import json
from typing import Any

from filesystems.internal import parallel

from .channel import Channel


class Gathering:
    """One rank's part. It collects what the ranks below it have put, and puts that with its own under `PREFIX.RANK`."""

    def __init__(self, channel: Channel, prefix: str, mine: Any) -> None:
        self._channel, self._prefix = channel, prefix
        self._waiting_for = self._staying = list(channel.children_of(channel.rank))
        self._texts: list[Any] = [(channel.rank, json.dumps(mine))]  # text, which the ranks on the way need not parse
        self._is_done = False

    def _key(self, rank: int) -> str:
        return f"{self._prefix}.{rank}"

    def _look(self, rank: int) -> Any:
        return self._channel.look(self._key(rank))

    def advance(self) -> bool:
        """Does what it can without waiting. True once this rank's part is done."""
        if self._waiting_for and (first := self._look(self._waiting_for[0])):  # until then, one look does for all
            others = self._waiting_for[1:]
            found = parallel.mapped(self._look, others, len(others))
            self._texts += [text for texts in (first, *found) for text in texts or ()]
            self._waiting_for = [rank for rank, texts in zip(others, found, strict=True) if texts is None]
        if not (self._waiting_for or self._is_done):
            if self._channel.rank:
                self._channel.put(self._key(self._channel.rank), self._texts)
            self._is_done = True
        return self._is_done

    def values(self) -> list[Any]:
        """On rank 0, once it is done: each rank's value, in their order."""
        return [json.loads(text) for _, text in sorted(self._texts, key=lambda each: each[0])]

    def missing(self, below: int = 0) -> list[int]:
        """The ranks that hold the others up: each has put nothing, though it has no one to wait for."""
        silent = [rank for rank in self._channel.children_of(below) if self._look(rank) is None]
        return [culprit for rank in silent for culprit in self.missing(rank)] or [below]

    def withdraw(self) -> None:
        """Deletes this rank's key."""
        if self._channel.rank:
            self._channel.delete(self._key(self._channel.rank))

    def have_children_withdrawn(self) -> bool:
        """Whether all ranks that report to this one have deleted their keys. It does not wait."""
        if self._staying and not self._look(self._staying[0]):
            others = self._staying[1:]
            self._staying = list(itertools.compress(others, parallel.mapped(self._look, others, len(others))))
        return not self._staying
