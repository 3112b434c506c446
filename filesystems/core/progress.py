"""Reports how many bytes are done."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Self, TypeAlias

from ..errors import InvalidArgumentError
from .sizes import format_size

Progress: TypeAlias = bool | Callable[[int, int], object] | None


def require_progress(progress: object) -> None:
    """Refuses a `progress=` that is neither None, a bool nor a function."""
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InvalidArgumentError(f"progress must be True or a function of (done, total), not {progress!r}")


class _Bar:
    """A progress bar on stderr. It is plain text, so that it works in a terminal, a notebook and a log alike."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._started = time.monotonic()
        self._drawn = 0.0

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now - self._drawn < 0.2 and done < total:
            return
        self._drawn = now
        share = done / total if total else 1
        rate = done / max(now - self._started, 1e-9)
        left = f"{(total - done) / rate:.0f} s left" if rate else ""
        text = (
            f"{self._label} [{'#' * int(24 * share):<24}] {share:4.0%} of {format_size(total)}  {format_size(rate)}/s"
        )
        print(f"\r{text}  {left:<12}", end="", file=sys.stderr, flush=True)


class Meter:
    """Calls `progress(done, total)` from one thread at a time; last with `done == total`, if all went well."""

    def __init__(self, progress: Progress = None, total: int = 0, label: str = "") -> None:
        require_progress(progress)
        self._report = _Bar(label) if progress is True else progress or None
        self._total = total
        self._done = 0
        self._lock = threading.Lock()

    def add(self, size: int) -> None:
        """Counts `size` more bytes as done."""
        if self._report is not None and size:
            with self._lock:
                self._done += size
                if self._done < self._total:
                    self._report(self._done, self._total)

    def __enter__(self) -> Self:
        if self._report is not None and self._total:
            self._report(0, self._total)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._report is not None and error is None:
            self._report(self._total, self._total)
        if isinstance(self._report, _Bar):
            print(file=sys.stderr)


SILENT = Meter()
