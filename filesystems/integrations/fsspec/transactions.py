"""Implements fsspec's transactions, so that each belongs to the thread that began it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any, Self

from ...errors import AbortedError
from . import arrow
from .files import WriteFile


class _Level:
    """One `with` block of a transaction."""

    def __init__(self, outer: _Level | None) -> None:
        self.outer = outer
        self.files: list[WriteFile] = []
        self.has_ended = self.has_failed = False


class Transaction(threading.local):
    """Holds back the files that its thread opens on one protocol, whatever their storage options.

    fsspec's own class belongs to an instance, which threads share, and so takes other threads' files too.
    One that is begun inside another can fail alone, and otherwise leaves its files to the outer one.
    """

    def __init__(self) -> None:
        self._by_process: dict[int, list[_Level]] = {}  # a forked child would never reach the commit

    @property
    def _levels(self) -> list[_Level]:
        return self._by_process.setdefault(os.getpid(), [])

    @property
    def is_open(self) -> bool:
        return bool(self._levels)

    @property
    def files(self) -> list[WriteFile]:
        return self._levels[-1].files if self._levels else []

    @property
    def held(self) -> list[WriteFile]:
        """All that wait for a commit, those of outer transactions too."""
        files: list[WriteFile] = []
        level = self._levels[-1] if self._levels else None
        while level:  # a thread that shares a transaction has only the innermost in its own list
            files += (file for file in level.files if file.is_pending)
            level = level.outer
        return files

    def start(self) -> None:
        """Begins a transaction on this thread, inside any that is already open."""
        arrow.share_transactions()
        self._levels.append(_Level(self._levels[-1] if self._levels else None))

    def hold(self, file: WriteFile) -> None:
        """Keeps a new file for the commit. A thread that opens one after the transaction has failed is refused."""
        if self._levels[-1].has_failed:
            file.discard()
            raise AbortedError("the transaction that this write belongs to has failed")
        self.files.append(file)

    def complete(self, commit: bool = True) -> None:
        """Ends the innermost transaction, and drops its files unless `commit`.

        The outermost publishes them in the order of their opening, and after a failure drops the rest.
        """
        if not self.is_open:
            return
        level = self._levels.pop()
        level.has_failed, level.has_ended = not commit, True
        files = level.files
        if commit and self.is_open:
            self.files.extend(files)
            return
        with contextlib.ExitStack() as unpublished:
            for file in files:
                unpublished.callback(file.discard)  # which does nothing after a commit
            if commit:
                for file in files:
                    file.commit()

    def shared_with(self, work: Callable[..., object]) -> Callable[..., object]:
        """Wraps `work` so that it is part of the calling thread's transaction on whichever thread it runs.

        Once that has failed, another thread's `work` stays part of it, or a straggler would publish a part of a file.
        """
        if not self.is_open:
            return work
        began, home, pid = self._levels[-1], threading.current_thread(), os.getpid()

        def within(*arguments: Any, **options: Any) -> object:
            if self.is_open or threading.current_thread() is home or os.getpid() != pid:
                return work(*arguments, **options)
            level: _Level | None = began
            while level and level.has_ended and not level.has_failed:
                level = level.outer
            if level is None:
                return work(*arguments, **options)
            self._levels.append(level)
            try:
                return work(*arguments, **options)
            finally:
                self._levels.pop()

        return within

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.complete(commit=error is None)
