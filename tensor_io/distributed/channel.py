"""Wraps a key-value store for the protocols, with JSON values of any size, retries, and polling that backs off."""

from __future__ import annotations

import itertools
import json
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from filesystems.internal import classify

T = TypeVar("T")

FAN_OUT = 8  # how many ranks report to one

_LONGEST_VALUE = 2 << 20  # torch's TCPStore drops a connection that sends more than 8 MiB at once
_IN_PARTS = b"parts "  # begins no zlib stream
_RETRY_PAUSES = (0.02, 0.2, 1.0)
_QUICK_FAILURE_SECONDS = 2.0


class Channel:
    """One rank's calls to the store. No value is None, which stands for a key that is not set."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self._parts: dict[str, list[str]] = {}  # the further keys of the long values that this rank has put
        # The larger the group and the dearer a call, the less often a rank looks: with 1,000 ranks, a beat is a second
        # on a bucket, and a tenth of one on torch's store.
        self._beat: float = min(size * max(store.longest_pause, 0.025) / 250, 1.0)
        self.seldom = max(0.1, 5 * self._beat)  # the seconds between looks at a key that rarely changes

    def children_of(self, rank: int) -> range:
        """The ranks that report to this one."""
        return range(rank * FAN_OUT + 1, min((rank + 1) * FAN_OUT + 1, self.size))

    def put(self, key: str, value: Any) -> Any:
        """Sets the key unless it is set, and gives the value that it then has. A long value must have one writer."""
        data = zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)
        if len(data) > _LONGEST_VALUE:
            starts = range(0, len(data), _LONGEST_VALUE)
            self._parts[key] = _part_keys(key, len(starts))
            for part, start in zip(self._parts[key], starts, strict=True):
                _retrying(self.store.setdefault, part, data[start : start + _LONGEST_VALUE])
            data = _IN_PARTS + b"%d" % len(starts)
        held = _retrying(self.store.setdefault, key, data)
        return value if held == data else self._decode(key, held)

    def look(self, key: str) -> Any:
        """The key's value, or None at once if it is not set."""
        data = _retrying(self.store.peek, key)
        return None if data is None else self._decode(key, data)

    def _decode(self, key: str, data: bytes) -> Any:
        if data.startswith(_IN_PARTS):
            parts = [_retrying(self.store.peek, each) for each in _part_keys(key, int(data[len(_IN_PARTS) :]))]
            if None in parts:  # its writer is deleting it
                return None
            data = b"".join(parts)
        return json.loads(zlib.decompress(data))

    def delete(self, key: str) -> None:
        """Deletes a key, and the further keys of a long value that this rank has put there."""
        for each in (key, *self._parts.pop(key, ())):
            _retrying(self.store.delete, each)

    def pause(self, waited: float = 0.0, *, is_relaying: bool = False) -> float:
        """The seconds until the next look. They grow with the wait, so that a long one costs few calls.

        The few ranks that wait for reports to pass on look more often, since all others wait for them.
        """
        shortest, longest = (self._beat / 6, self._beat) if is_relaying else (1.5 * self._beat, 4 * self._beat)
        return max(shortest, min(waited / 2, max(longest, float(self.store.longest_pause))))

    def poll(self, attempt: Callable[[], T | None], deadline: float, *, is_relaying: bool = False) -> T | None:
        """Calls `attempt` until it gives something. None if it has not by the `deadline`, a monotonic time."""
        started = time.monotonic()
        while (result := attempt()) is None and (now := time.monotonic()) < deadline:
            time.sleep(min(self.pause(now - started, is_relaying=is_relaying), deadline - now))
        return result


def _part_keys(key: str, count: int) -> list[str]:
    return [f"{key}.part-{number}" for number in range(count)]


def _retrying(call: Callable[..., T], *arguments: Any) -> T:
    """Makes a call to the store, again if it fails. Each call of ours is harmless to repeat.

    A call that is slow to fail has had the store's own retries, and so gets only one more try.
    """
    started = time.monotonic()
    for failures in itertools.count():
        try:
            return call(*arguments)
        except Exception as error:
            is_slow = time.monotonic() - started > _QUICK_FAILURE_SECONDS
            if failures == len(_RETRY_PAUSES) or (failures and is_slow):
                raise classify(error)  # noqa: B904
        time.sleep(_RETRY_PAUSES[failures])
    raise AssertionError
