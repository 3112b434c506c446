"""Holds all that differs between Linux, macOS and Windows. The rest of the code sees only these names.

Start with `posix`, whose class `Posix` is the interface. `windows` overrides it with the calls in `kernel32`, and
`windows_paths` has that system's syntax of paths.
"""

from __future__ import annotations

import os
import types

from ....core.paths import SLASHES
from .posix import MAX_BUFFERS, UNSUPPORTED, Posix, has_descriptor, has_vectored_calls, preallocate, start_write_back

__all__ = [
    "MAX_BUFFERS", "SYNTAX", "UNSUPPORTED", "has_descriptor", "has_vectored_calls", "preallocate", "start_write_back",
    "system",
]  # fmt: skip

SYNTAX, _real, _fake = SLASHES, Posix(), Posix()
if os.name == "nt":
    from .windows import FakeOnWindows, Windows
    from .windows_paths import WindowsSyntax

    SYNTAX, _real, _fake = WindowsSyntax(), Windows(), FakeOnWindows()


def system() -> Posix:
    """Gives this platform's file operations, or those for a fake disk if `os` has been replaced, as by pyfakefs."""
    return _real if isinstance(os, types.ModuleType) else _fake
