"""Has a spawned worker begin as a forked one does: with the registered schemes, and what is configured for them.

Libraries send their workers plain URLs, as `datasets.save_to_disk` does. Those would go to fsspec's driver and its
default endpoint. A process's `_config` is how multiprocessing hands its own secret key to each descendant, through
the pipe that starts it, so ours go the same way.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Collection
from typing import Any

from ...operations.urls.options import Options, for_new_process, inherit, protocol_of

_PACKAGES = ("multiprocessing", "multiprocess")  # the second is the copy that datasets uses
_ENTRY = "tensorenv_fsspec"

Serve = Callable[[list[str]], None]


class _Inheritance:
    """Is pickled with each new process, and does its work as it is unpickled there."""

    def __init__(self, package: str, schemes: Collection[str], serve: Serve) -> None:
        self._package, self._schemes, self._serve = package, schemes, serve

    def __reduce__(self) -> tuple[Any, ...]:
        if importlib.import_module(f"{self._package}.context").get_spawning_popen() is None:
            return type(None), ()  # any other pickle may be kept, and so gets no credentials
        by_prefix = for_new_process({protocol_of(scheme) for scheme in self._schemes})
        return _inherit, (self._package, sorted(self._schemes), self._serve, by_prefix)


def _inherit(package: str, schemes: list[str], serve: Serve, by_prefix: dict[str, dict[str, Options]]) -> object:
    """Gives the entry for this worker's own `_config`."""
    inherit(by_prefix)
    serve(schemes)
    return _config_of(package).get(_ENTRY)


def _config_of(package: str) -> dict[str, Any]:
    config: dict[str, Any] = importlib.import_module(package).current_process()._config
    return config


def hand_down(schemes: Collection[str], serve: Serve) -> None:
    """Each worker that is spawned from now on calls `serve` with what `schemes` holds by then."""
    for package in _PACKAGES:
        with contextlib.suppress(ImportError):
            if schemes:
                _config_of(package)[_ENTRY] = _Inheritance(package, schemes, serve)
            else:
                _config_of(package).pop(_ENTRY, None)
