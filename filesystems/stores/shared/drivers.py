"""Finds a driver in fsspec's registry, makes it on first use and after a fork, and closes it with its backend."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from fsspec.registry import _registry, get_filesystem_class, known_implementations, register_implementation, registry

from ...core import lifecycle
from ...errors import UnimplementedError
from .http_errors import applying_options

T = TypeVar("T")

_in_use: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()
_inherited: list[object] = []  # collecting a parent's driver would close the sockets that it shares with the child
_displaced: dict[str, Any] = {}  # by scheme: the class that fsspec had loaded, before a `StandIn` took its place


class StandIn:
    """Marks an fsspec class that is built on our stores, and so can never be the driver of one."""


def has_stand_in(scheme: str) -> bool:
    """Whether fsspec's registry has one of our own classes for the scheme, in place of its driver."""
    return scheme in registry and issubclass(registry[scheme], StandIn)


def displace(scheme: str, stand_in: type[StandIn]) -> None:
    """Gives `stand_in` to all who ask fsspec for the scheme. `driver_class` goes on giving the driver."""
    if not has_stand_in(scheme):
        _displaced[scheme] = registry.get(scheme)
    register_implementation(scheme, stand_in, clobber=True)


def reinstate(scheme: str) -> None:
    """Undoes `displace`, unless another class has been registered since."""
    driver = _displaced.pop(scheme, None)
    if not has_stand_in(scheme):
        return
    if driver:
        register_implementation(scheme, driver, clobber=True)
    else:
        del _registry[scheme]  # fsspec has no call for this, and will import the driver when it is next asked


def driver_class(scheme: str) -> Any:
    """Gives the class that fsspec has for a scheme, or would have without our `StandIn`."""
    if not has_stand_in(scheme):
        if scheme in registry or scheme in known_implementations:
            return get_filesystem_class(scheme)
    elif driver := _displaced.get(scheme):
        return driver
    elif scheme in known_implementations:
        return pkgutil.resolve_name(known_implementations[scheme]["class"])
    raise UnimplementedError(f"no filesystem is known for the scheme {scheme!r}")


def _finalizers(driver: object) -> list[weakref.finalize[Any, Any]]:
    """Finds a driver's `weakref.finalize` callbacks, which are all that fsspec's drivers have for a `close`."""
    registered = list(getattr(weakref.finalize, "_registry", ()))
    return [finalizer for finalizer in registered if (state := finalizer.peek()) and state[0] is driver]


def _close(made: list[Any]) -> None:
    """Runs a driver's finalizers in a new thread.

    adlfs's finalizer holds its driver, and so would never run by itself. Each waits for the loop, where we may be now.
    """

    def run_finalizers() -> None:
        if getattr(made[0], "storage_options", {}).get("credential"):
            made[0].credential = None  # or adlfs would close the user's, which other clients share
        for finalizer in _finalizers(made[0]):
            with contextlib.suppress(Exception):
                finalizer()

    with contextlib.suppress(RuntimeError):  # no new threads at exit
        if made:
            threading.Thread(target=run_finalizers, name="tensorenv-closing", daemon=True).start()


class PerProcess(Generic[T]):
    """Holds a value, usually a driver, that is made on first use and made again in a forked child."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: list[T] = []
        self._making = threading.Lock()
        self._pid = os.getpid()
        _in_use.add(self)
        weakref.finalize(self, _close, self._made).atexit = False

    def disown(self) -> None:
        """Sets the parent's value aside in a forked child, without closing it.

        A driver's finalizer closes its session on the parent's loop, and at exit would wait for that for ever.
        """
        self._pid, self._making = os.getpid(), threading.Lock()
        while self._made:
            _inherited.append(driver := self._made.pop())
            for finalizer in _finalizers(driver):
                finalizer.detach()

    def get(self) -> T:
        """Gives this process's value, making it if there is none yet."""
        if self._pid != os.getpid():  # a fork from C runs no hooks
            self.disown()
        if not self._made:
            with self._making, applying_options():
                if not self._made:
                    self._made.append(self._make())
        return self._made[0]


@lifecycle.around_late_handlers
@contextlib.contextmanager
def _kept_open() -> Iterator[None]:
    """Puts off the drivers' closing, which weakref's exit handler would do before other handlers have written."""
    put_off = [each.detach() for held in list(_in_use) for driver in held._made for each in _finalizers(driver)]
    yield
    for _, close, arguments, options in filter(None, put_off):
        with contextlib.suppress(Exception):
            close(*arguments, **options)


@lifecycle.after_fork
def _disown_all() -> None:
    for each in list(_in_use):
        each.disown()
