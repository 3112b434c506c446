"""Holds a load's options, as one record that is checked when it is made, and as keywords that are handed on."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Self, TypedDict

from filesystems.errors import InvalidArgumentError
from filesystems.internal import Progress, require_options, require_progress

from ..core import casting
from ..core.dtypes import DType
from ..frameworks import adapters
from ..frameworks.adapters import FrameworkName
from ..frameworks.base import Framework
from .catalog import Names, listed
from .views import Rename, require_rename


class LoadKeywords(TypedDict, total=False):
    """The fields of `LoadOptions`, for a type checker."""

    names: Names
    subtree: str | None
    rename: Rename
    into: Any
    strict: bool
    cast: Any
    device: Any
    framework: FrameworkName
    verify: bool
    mmap: bool
    plain_names: bool
    optimizer_slots: bool
    progress: Progress


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LoadOptions:
    """The keywords of `load`, which documents them. One record can serve any number of loads.

    Making it refuses whatever is wrong for every checkpoint. Do so within `reporting`, which adds the path.
    """

    names: Names = None
    subtree: str | None = None
    rename: Rename = None
    into: Any = None
    strict: bool = True
    cast: Any = False
    device: Any = None
    framework: FrameworkName = "numpy"
    verify: bool = True
    mmap: bool = False
    plain_names: bool = False
    optimizer_slots: bool = True
    progress: Progress = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Makes the record from a caller's `**load_options`. An unknown keyword is refused, with the known ones."""
        require_options(keywords, [field.name for field in dataclasses.fields(cls)])
        return cls(**keywords)

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", listed(self.names))  # a generator would serve only the first load
        require_rename(self.rename)
        require_progress(self.progress)
        cast_to = self.cast_to
        if self.into is None and self.device is not None and self.framework in ("numpy", "dask"):
            advice = "give framework='torch', 'jax' or 'tensorflow'"
            raise InvalidArgumentError(f"{self.framework} has no devices: {advice}")
        if cast_to and self.framework == "dask":
            raise InvalidArgumentError("cast cannot apply to lazy arrays: call their astype")
        adapters.named(self.framework)

    @property
    def cast_to(self) -> DType | None:
        """The type that `cast` gives all floats. None with `into`, where each target has its own."""
        has_template = self.into is not None
        if self.cast is None or self.cast is False or (self.cast is True and has_template):
            return None
        if self.cast is True or has_template:
            raise InvalidArgumentError(
                "cast is True with into, whose types it takes, and otherwise a type such as float16"
            )
        return casting.float_type(self.cast, "cast")


def device_for(framework: Framework, given: Any) -> Any:
    """A load's `device=` as this framework understands it. None if none was given, or the framework has no devices."""
    try:
        return None if given is None else framework.device(given)
    except Exception as error:  # each framework has its own ways to refuse
        raise InvalidArgumentError(f"{framework.name} cannot use device={given!r}: {error!s:.300}") from error
