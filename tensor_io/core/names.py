"""The parts of a tensor's name, for the few decisions that only the name can settle."""

from __future__ import annotations

import re

_TENSORFLOWS_ENDING = "/.ATTRIBUTES/VARIABLE_VALUE"


def _split(name: str) -> tuple[str, str]:
    name = name.removesuffix(_TENSORFLOWS_ENDING)
    at = max(name.rfind("."), name.rfind("/"))
    return name[: max(at, 0)], name[at + 1 :]


def parent_of(name: str) -> str:
    """The module or branch: `model/fc` for `model/fc.weight_scale`."""
    return _split(name)[0]


def last_words(name: str) -> list[str]:
    """The words of the rest, in lower case: `weight` and `scale` for `model/fc.weight_scale` or `fc.weightScale`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", _split(name)[1])]
