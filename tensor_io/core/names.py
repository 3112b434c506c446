"""Splits a tensor's name into its parts, for the few decisions that only the name can settle."""

from __future__ import annotations

import re

_TENSORFLOWS_ENDING = "/.ATTRIBUTES/VARIABLE_VALUE"


def _split(name: str) -> tuple[str, str]:
    name = name.removesuffix(_TENSORFLOWS_ENDING)
    at = max(name.rfind("."), name.rfind("/"))
    return name[: max(at, 0)], name[at + 1 :]


def parent_of(name: str) -> str:
    """Gives the module or branch: `model/fc` for `model/fc.weight_scale`."""
    return _split(name)[0]


def telling_part(name: str) -> str:
    """Drops the last parts that say nothing of a tensor: `step` for `step/value`, `fc/scale` for `fc/scale/0`."""
    parent, last = _split(name)
    while parent and (last.isdigit() or last == "value"):
        name = parent
        parent, last = _split(name)
    return name


def last_words(name: str) -> list[str]:
    """Gives the words of its last telling part: `weight` and `scale` for `fc.weight_scale` or `weightScale/0`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", _split(telling_part(name))[1])]
