"""Reports how many bytes are done."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Self, TypeAlias

from ..errors import InvalidArgumentError
from .logs import printable
from .sizes import format_size

Progress: TypeAlias = bool | Callable[[int, int], object] | None
_REDRAW_SECONDS = 0.2
_LONGEST_LABEL = 30


def require_progress(progress: object) -> None:
    """Refuses a `progress=` that is neither None, a bool nor a function."""
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InvalidArgumentError(f"progress must be True or a function of (done, total), not {progress!r}")


class Bar:
    """A progress bar on stderr, and its `progress` function.

    It is plain text that a carriage return redraws, so that it works in a terminal, a notebook and a log alike.
    rich's bar would show a log nothing until the end, and ends the process if stderr is a broken pipe.
    """

    def __init__(self, label: str) -> None:
        label = printable(label)
        self._label = label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 3]}..."
        self._started, self._drawn_at = time.monotonic(), -math.inf
        self._width = 0  # of the line that shows

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done < total and now - self._drawn_at < _REDRAW_SECONDS:
            return
        self._drawn_at = now
        share, rate = done / total if total else 1, done / max(now - self._started, 1e-9)
        left = f"  {(total - done) / rate:.0f} s left" if rate else ""
        self.draw(f" [{'#' * int(20 * share):<20}] {share:4.0%} of {format_size(total)}  {format_size(rate)}/s{left}")

    def draw(self, figures: str = "") -> None:
        """Draws the label and these figures over the last line."""
        line = f"{self._label}{figures}".ljust(self._width)
        if columns := _terminal_columns():
            line = line[: columns - 1]  # a line that has wrapped cannot be redrawn
        self._width = len(line)
        print(f"\r{line}", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        """Blanks the bar's line, and puts the cursor at its start."""
        print("\r" + " " * self._width, end="\r", file=sys.stderr, flush=True)


def _terminal_columns() -> int:
    """The width of the terminal on stderr, or 0 if there is none."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return os.get_terminal_size(sys.stderr.fileno()).columns
    return 0


class Meter:
    """Calls `progress(done, total)` from one thread at a time; last with `done == total`, if all went well."""

    def __init__(self, progress: Progress = None, total: int = 0, label: str = "") -> None:
        require_progress(progress)
        self._report = Bar(label) if progress is True else progress or None
        self._has_own_bar = progress is True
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
        if self._has_own_bar:
            print(file=sys.stderr)


SILENT = Meter()
