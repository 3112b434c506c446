"""Carries what an object needs of another library's checkpoint, beside its tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .structure import Tree


class Contents(NamedTuple):
    """What a model's file holds beside its tensors."""

    config: Any  # the model's, as JSON values
    assets: dict[str, bytes]  # by their paths


class Archive(dict[str, Tree]):
    """The stored tree of a flat checkpoint with perhaps more in it. Only a holder tells it from a dict."""

    def __init__(self, tensors: dict[str, Tree], contents: Callable[[], Contents | None]) -> None:
        super().__init__(tensors)
        self.contents = contents  # reads them once; None if there are only tensors
