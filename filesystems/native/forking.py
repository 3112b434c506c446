"""Keeps a forked child from hanging on an import that another thread of its parent was in the middle of.

The first call on a store imports its driver. A child that is forked meanwhile has half of that module, and its lock,
which no thread will ever release. The fork cannot wait for the import: `bridge.c` says why.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, NoReturn

from ..errors import FailedPreconditionError


class _AbandonedLock:
    """Stands in for the lock of such a module, so that importing it fails where it would have hung."""

    def __init__(self, module: str) -> None:
        self._module = module

    def acquire(self) -> NoReturn:
        cause = f"this process was forked while another thread was importing {self._module}, so it cannot use that"
        raise FailedPreconditionError(f"{cause}: fork before or after the first call on a store")


def refuse_half_imported_modules() -> None:
    """In a forked child, makes it an error to import a module that another thread was importing at the fork."""
    # Python has no public view of imports in progress. This table maps each one's name to a weak reference to its lock.
    locks: dict[str, Any] = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    for module, reference in list(locks.items()):
        lock = reference()
        if isinstance(lock, _AbandonedLock):  # by an earlier fork
            continue
        owner = getattr(lock, "owner", None)
        if owner is None:  # a thread was about to take it, or had just let go, and may hold its inner mutex
            locks.pop(module, None)
        elif owner != threading.get_ident():
            locks[module] = functools.partial(_AbandonedLock, module)
