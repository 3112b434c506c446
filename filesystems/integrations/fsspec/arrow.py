"""Has pyarrow resolve a registered scheme's URLs through fsspec, and open its files within its caller's transaction.

pyarrow has its own clients for S3, GCS and Azure, and no registry that Python can reach. Its readers and writers,
and pandas's for Parquet and ORC, find a client by `pyarrow.fs.FileSystem.from_uri`. That class is compiled and cannot
be changed, so its name in that module is given to a subclass that differs only in `from_uri`.
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import fsspec

from ...core.paths import split_scheme
from ...stores.shared.drivers import StandIn, has_stand_in


class _AsItsBase(type):
    """Whatever is of pyarrow's own class passes for one of the subclass that has taken its name."""

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.__mro__[1]) if _is_ours(cls) else super().__subclasscheck__(subclass)


def _is_ours(cls: type) -> bool:
    """False for pyarrow's class, and for one that a user has derived from ours."""
    return isinstance(cls, _AsItsBase) and not isinstance(cls.__mro__[1], _AsItsBase)


def _pyarrow_fs() -> Any:
    """The module `pyarrow.fs`, or None where it is not installed."""
    try:
        return importlib.import_module("pyarrow.fs")
    except ImportError:
        return None


def _stand_in_below(fs: Any) -> Any:
    """Our filesystem, which fsspec's wrappers keep as `fs`. None if it is not ours."""
    while isinstance(fs, fsspec.AbstractFileSystem):
        if isinstance(fs, StandIn):
            return fs
        fs = vars(fs).get("fs")
    return None


@functools.cache
def share_transactions() -> None:
    """Has the threads on which pyarrow opens a dataset's files work within the transaction of their caller.

    Those threads serve all callers, who may share one filesystem too, so neither tells whose file it is. But each call
    first passes its `filesystem` through `_ensure_filesystem` on the caller's thread. There it gets one of its own.
    """
    module = _pyarrow_fs()
    if (ensure := getattr(module, "_ensure_filesystem", None)) is None:
        return

    class Handler(module.FSSpecHandler):  # type: ignore[misc,name-defined]
        """Takes along the transaction of the thread that makes it."""

        def __init__(self, fs: Any) -> None:
            super().__init__(fs)
            plain, transaction = module.FSSpecHandler(fs), _stand_in_below(fs).transaction
            for name in ("open_output_stream", "open_input_stream", "open_input_file"):
                setattr(self, name, transaction.shared_with(getattr(plain, name)))

            def empty(path: str, missing_dir_ok: bool) -> None:
                if transaction.held:
                    fs.find(path)  # which refuses a directory that has one of those
                plain.delete_dir_contents(path, missing_dir_ok)

            self.delete_dir_contents = transaction.shared_with(empty)

        def __reduce__(self) -> tuple[Any, ...]:
            return module.FSSpecHandler, (self.fs,)

    def for_caller(given: Any) -> Any:
        if type(given) is module.SubTreeFileSystem:
            base = given.base_fs
            own = for_caller(base)
            return given if own is base else module.SubTreeFileSystem(given.base_path, own)
        is_fsspec = type(given) is module.PyFileSystem and type(given.handler) in (module.FSSpecHandler, Handler)
        if is_fsspec and _stand_in_below(given.handler.fs):
            return module.PyFileSystem(Handler(given.handler.fs))
        return given

    module._ensure_filesystem = lambda *arguments, **options: for_caller(ensure(*arguments, **options))


def redirect() -> None:
    """Makes pyarrow resolve the registered schemes through fsspec. Does nothing where pyarrow is not installed."""
    module = _pyarrow_fs()
    if module is None or _is_ours(module.FileSystem):
        return
    native = module.FileSystem

    def from_uri(uri: Any) -> Any:
        if not (isinstance(uri, str) and has_stand_in(scheme := split_scheme(uri)[0])):
            return native.from_uri(uri)
        fs = fsspec.filesystem(scheme)
        return module._ensure_filesystem(fs), fs._strip_protocol(uri)

    members = {"from_uri": staticmethod(from_uri), "__doc__": native.__doc__, "__module__": module.__name__}
    module.FileSystem = _AsItsBase("FileSystem", (native,), members)


def restore() -> None:
    """Undoes `redirect`."""
    module: Any = sys.modules.get("pyarrow.fs")
    if module and _is_ours(module.FileSystem):
        module.FileSystem = module.FileSystem.__mro__[1]
