"""Where the user's cache is."""

from __future__ import annotations

import os

from ...core.location import Location
from .registry import locate_expanded


def user_cache(purpose: str) -> Location:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return locate_expanded(os.path.join(home, "tensorenv", purpose)).absolute()
