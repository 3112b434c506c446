"""Reports how many bytes are done."""

from __future__ import annotations

import math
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


def require_progress(progress: object) -> None:
    """Refuses a `progress=` that is neither None, a bool nor a function."""
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InvalidArgumentError(f"progress must be True or a function of (done, total), not {progress!r}")


class Bar:
    """A progress bar on stderr, and its `progress` function.

    rich lays out the line, and a carriage return redraws it. That works in a terminal, a notebook and a log alike,
    whereas rich's own live display shows a log nothing until the end.
    """

    def __init__(self, label: str) -> None:
        from rich import console, progress, table  # which is slow to import

        self._console = console.Console(stderr=True, force_jupyter=False)
        label_column = table.Column(no_wrap=True, max_width=self._console.width // 3)
        self._line = progress.Progress(
            progress.TextColumn("{task.description}", markup=False, table_column=label_column),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.fields[share]}"),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            expand=True,  # so that each line covers the one before
        )
        self._task = self._line.add_task(printable(label), total=None, share="")
        self._drawn_at = -math.inf

    def __call__(self, done: int, total: int) -> None:
        if done < total and time.monotonic() - self._drawn_at < _REDRAW_SECONDS:
            return
        self._drawn_at = time.monotonic()
        share = f"{done / total if total else 1:4.0%} of {format_size(total)}"
        self._line.update(self._task, completed=done, total=total, share=share)
        self.draw()

    def draw(self) -> None:
        """Draws the bar as it stands, over the last one."""
        from rich.segment import Segment, Segments

        line = self._console.render_lines(self._line)[0]
        self._console.print(Segments([Segment("\r"), *line]), end="", crop=False)

    def erase(self) -> None:
        """Blanks the bar's line, and puts the cursor at its start."""
        print("\r" + " " * self._console.width, end="\r", file=sys.stderr, flush=True)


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
