"""Finds the user's cache directory."""

from __future__ import annotations

import os

from ...core.location import Location
from .registry import locate_expanded


def user_cache(purpose: str) -> Location:
    """Gives the directory `tensorenv/PURPOSE` in `$XDG_CACHE_HOME`, or else in `~/.cache`. It need not exist."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return locate_expanded(os.path.join(home, "tensorenv", purpose)).absolute()
