"""Pickles objects that name a place on a store."""

from __future__ import annotations

from typing import Any

from filesystems import Path
from filesystems.internal import Location, locate, url_with_options


class PickledWithPaths:
    """Pickles each `Location` among its attributes as a `Path`, which gives its credentials only to multiprocessing."""

    def __getstate__(self) -> dict[str, Any]:
        places = {name: each for name, each in vars(self).items() if isinstance(each, Location)}
        return vars(self) | {name: Path(url_with_options(each)) for name, each in places.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {name: locate(each) for name, each in state.items() if isinstance(each, Path)})
