"""Turns the keys of a pickle's dicts, and the members of its sets, into plain values."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from ....core import limits, structure
from ..pickles import StandIn
from .numpy_values import raw_bytes, scalar_in
from .views import counts

_LONGEST_INT = 2000  # bits; a key is part of a name, and Python may refuse to print more
_MOST_OF_ONE_HASH = 1000


def plain(key: Any) -> Any:
    """Gives a key with values in place of the calls that make NumPy scalars, `torch.Size` and protocol 2's bytes."""
    if type(key) is tuple:
        return tuple(map(plain, key))
    if not isinstance(key, StandIn):
        return key
    if key.name == "torch.Size" and key.args:
        return counts(key)
    return next(
        (value for value in (scalar_in(key), raw_bytes(key)) if structure.is_plain(value) and value is not None), key
    )


def is_kept(key: Any) -> bool:
    """Whether a tree can have it as a key. NaN could not be looked up again."""
    if type(key) is tuple:
        return all(map(is_kept, key))
    if type(key) is int:
        return key.bit_length() <= _LONGEST_INT
    return structure.is_plain(key) and key == key


def as_text(key: Any) -> str:
    """Spells a key as Python would, so an enum's member is `Colour(1)`. Empty if it is not plain or not short."""
    kind, parts = "", key if type(key) is tuple else [key]
    if isinstance(key, StandIn) and key.args:
        kind, parts = key.name.rpartition(".")[2], key.args
    if len(parts) >= 100 or not all(map(_is_short, parts)):
        return ""
    return f"{kind}({', '.join(map(repr, parts))})"[:200] if kind else repr(key)


def _is_short(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return len(value) <= 200
    return value.bit_length() < 200 if type(value) is int else structure.is_plain(value)


def require_spread(keys: Iterable[Any]) -> None:
    """Raises `LimitError` if too many keys have the same hash.

    Numbers can be chosen to have one hash, and a dict or a set of those takes quadratic time to build.
    """
    hashes = collections.Counter(hash(key) for key in keys if type(key) is not str)
    if max(hashes.values(), default=0) > _MOST_OF_ONE_HASH:
        raise limits.LimitError(f"over {_MOST_OF_ONE_HASH} keys of a dict or a set in its pickle have the same hash")
