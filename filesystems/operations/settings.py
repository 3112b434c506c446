"""Settings from the environment: the user's cache, and storage options for programs that cannot call `configure`."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Collection, Sequence
from typing import Any

from ..core.location import Location
from ..core.redaction import is_secret_option
from ..errors import InvalidArgumentError
from ..stores.switches import YES_OR_NO
from .registry import configure, locate_expanded, protocol_of

OPTIONS_VARIABLE = "TENSORENV_OPTIONS"
_SETTING = re.compile(r"(?:([A-Za-z][\w+-]*)\.)?(\w+)=(.*)", re.S)
_NAMES_SOMETHING = ("name", "user", "profile", "host")  # how such an option's key ends


def user_cache(purpose: str) -> Location:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return locate_expanded(os.path.join(home, "tensorenv", purpose)).absolute()


def _value(key: str, text: str) -> Any:
    """A bool for yes, off and the like, or JSON where it parses. A password or a name such as `1234` stays text."""
    try:
        value = YES_OR_NO[text.lower()] if text.lower() in YES_OR_NO else json.loads(text)
    except ValueError:
        return text
    is_text = is_secret_option(key) or key.endswith(_NAMES_SOMETHING)
    is_switch = key.endswith("_auth") or (key == "token" and value is False)  # the Hub's way to send none
    return text if is_text and not is_switch and isinstance(value, int | float) else value


def _inherited() -> list[str]:
    """Split as a shell would, except that where paths have backslashes, those escape nothing."""
    words = shlex.shlex(os.environ.get(OPTIONS_VARIABLE, ""), posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.escape = words.escape.replace(os.sep, "")
    try:
        return list(words)
    except ValueError as error:
        raise InvalidArgumentError(f"${OPTIONS_VARIABLE} cannot be read: {error}") from error


def configure_from_text(settings: Sequence[str] = (), schemes: Collection[str] | None = None) -> None:
    """Those of the variable, and then `settings`. One that names no scheme is for `schemes`, if there can be any."""
    by_scheme: dict[str, dict[str, Any]] = {}
    for setting in (*_inherited(), *settings):
        if not (match := _SETTING.fullmatch(setting)):
            raise InvalidArgumentError("a storage option is written KEY=VALUE or SCHEME.KEY=VALUE")
        if not match[1] and schemes is None:
            raise InvalidArgumentError(f"{match[2]} in ${OPTIONS_VARIABLE} needs its scheme, as in s3.{match[2]}=")
        for scheme in [match[1]] if match[1] else schemes or ():
            by_scheme.setdefault(protocol_of(scheme), {})[match[2]] = _value(match[2], match[3])
    for scheme, options in by_scheme.items():
        configure(scheme, **options)
