"""Finds which stored tensor each array gets, for an optimizer, whose state must go with its parameters' values."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from ...core.holders import Holder, Source
from ...core.structure import Ref, Tree, bare, child
from ...frameworks import adapters


class Sources:
    """Maps the template's arrays to their stored keys.

    It learns them from the targets, each with its key, and from the template's objects, each with its stored tree.

    An object also tells of the arrays that this load does not fill in place, such as a lazy layer's.
    """

    def __init__(self, targets: Iterable[tuple[Any, str]], lenders: Iterable[tuple[Holder, Any, Tree]]) -> None:
        self._keys: dict[Hashable, set[str]] = {}
        self._names: dict[Hashable, str] = {}
        for array, key in targets:
            self._keys.setdefault(adapters.label_of(array), set()).add(key)
        for holder, value, stored in lenders:
            for name, array in holder.lent(value).items():
                label, ref = adapters.label_of(array), bare(child(stored, name))
                self._names.setdefault(label, name)
                if isinstance(ref, Ref):
                    self._keys.setdefault(label, set()).add(ref.name)

    def of(self, array: Any) -> Source:
        """The stored keys that an array is loaded from, and its name in the object that lends it, if any does."""
        label = adapters.label_of(array)
        return Source(self._keys.get(label, set()), self._names.get(label))
