"""Turns rows into columns and back, so that many tensors can be handled by one `map` or one NumPy call."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

Row = TypeVar("Row", bound=tuple[Any, ...])


def columns(rows: Sequence[Sequence[Any]], *positions: int) -> list[list[Any]]:
    """Gives the columns at these positions, each as a list.

    `zip(*rows)` makes an iterator for each row, and so keeps the garbage collector busy.
    """
    return [list(map(itemgetter(position), rows)) for position in positions]


def rows_of(kind: type[Row], rows: Iterable[tuple[Any, ...]]) -> list[Row]:
    """Makes named tuples without their constructor, which is Python and would cost as much as all the rest."""
    return list(map(tuple.__new__, itertools.repeat(kind), rows))
