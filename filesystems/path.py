"""`Path`."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import pathlib
import re
import stat
from collections.abc import Callable, Iterator
from typing import Any, Self

from .core.failures import described, reporting
from .core.paths import PathArg
from .errors import AlreadyExistsError, InvalidArgumentError, NotFoundError, OpError, UnimplementedError
from .gfile import exists, isdir
from .operations import basic, globbing, identity, moving, trees
from .operations.opening import GFile, open_now
from .operations.pure_paths import PurePath
from .operations.registry import locate
from .stores.local.disk import LOCAL


def _on_local_disk(method: str, *, writes: bool = False) -> Callable[..., Any]:
    def call(self: Path, *arguments: Any, **options: Any) -> Any:
        with reporting(method, location := locate(self)):
            if location.backend is not LOCAL:
                raise UnimplementedError("only a local disk has that")
            if writes:
                location.require_writable()
            result = getattr(pathlib.Path(location.path), method)(*arguments, **options)
        return type(self)(result) if isinstance(result, pathlib.Path) else result

    return call


class Path(PurePath):
    """`pathlib.Path`'s methods, on any store. A failure is an `OpError`, and also the builtin that pathlib raises."""

    __slots__ = ()

    @classmethod
    def cwd(cls) -> Self:
        return cls(os.getcwd())

    @classmethod
    def home(cls) -> Self:
        return cls(pathlib.Path.home())

    def expanduser(self) -> Self:
        return self if self._root or self._is_literal else type(self)(pathlib.Path(self).expanduser())

    def absolute(self) -> Self:
        return self if self._root else type(self)(pathlib.Path(self).absolute())

    def resolve(self, strict: bool = False) -> Self:
        if strict:
            self.stat()
        with reporting("resolve", location := locate(self)):
            return type(self)(location.real().url if self._root else pathlib.Path(self).resolve())

    def stat(self) -> os.stat_result:
        found = basic.stat(location := locate(self))
        if location.backend is LOCAL:
            return os.stat(location.path)
        mode = stat.S_IFDIR | 0o777 if found.is_directory else stat.S_IFREG | 0o666
        times: dict[str, float] = {}
        for name in ("st_atime", "st_mtime", "st_ctime"):
            times |= {name: found.mtime_nsec / 1e9, f"{name}_ns": found.mtime_nsec}
        return os.stat_result((mode, 0, 0, 1, 0, 0, found.length, *[found.mtime_nsec // 10**9] * 3), times)

    def exists(self) -> bool:
        return exists(self)

    def is_dir(self) -> bool:
        return isdir(self)

    def is_file(self) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return stat.S_ISREG(self.stat().st_mode)
        return False

    def is_symlink(self) -> bool:
        with reporting("stat", location := locate(self)):
            return location.backend.is_link(location.path)

    def samefile(self, other: PathArg) -> bool:
        first, second = locate(self), locate(other)
        basic.stat(first), basic.stat(second)
        if first.backend is second.backend is LOCAL:
            return os.path.samefile(first.path, second.path)
        return identity.is_same(first, second, must_know=False)

    def iterdir(self) -> Iterator[Self]:
        return (self._with(self._inner / name) for name in basic.children(locate(self)))

    def glob(self, pattern: str) -> Iterator[Self]:
        """`**` follows no links, and at the end of a pattern gives only directories."""
        syntax = locate(self).syntax
        if (written := type(self._inner)(pattern)).anchor or not written.parts:
            raise described(InvalidArgumentError(f"{pattern!r} is no relative pattern"), "glob", locate(self))
        parts = [_compile(name, syntax.ignores_case) for name in written.parts]
        only_directories = os.fspath(pattern).endswith(syntax.separators)
        return map(type(self), globbing.Search(syntax, trees.never).expand(os.fspath(self), parts, only_directories))

    def rglob(self, pattern: str) -> Iterator[Self]:
        return self.glob(f"**/{pattern}")

    def walk(
        self, top_down: bool = True, on_error: Callable[[OpError], object] | None = None, follow_symlinks: bool = False
    ) -> Iterator[tuple[Self, list[str], list[str]]]:
        follows = trees.always if follow_symlinks else trees.never
        for url, directories, files in trees.walk(locate(self), os.fspath(self), top_down, on_error, follows):
            yield type(self)(url), directories, files

    def open(
        self,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> GFile:
        """Text is UTF-8 by default, and `buffering` changes nothing."""
        return open_now(self, mode, encoding=encoding, errors=errors, newline=newline)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return bytes(file.read())

    def read_text(self, encoding: str | None = None, errors: str | None = None, newline: str | None = None) -> str:
        with self.open("r", encoding=encoding, errors=errors, newline=newline) as file:
            return str(file.read())

    def write_bytes(self, data: Any) -> int:
        view = memoryview(data)  # which refuses text before the file is emptied
        with self.open("wb") as file:
            return file.write(view)

    def write_text(
        self, data: str, encoding: str | None = None, errors: str | None = None, newline: str | None = None
    ) -> int:
        str.encode(data, encoding or "utf-8", errors or "strict")  # likewise
        with self.open("w", encoding=encoding, errors=errors, newline=newline) as file:
            return file.write(data)

    def touch(self, mode: int = 0o666, exist_ok: bool = True) -> None:
        """Only on a local disk does a file that exists get a new time."""
        if locate(self).backend is LOCAL:
            _on_local_disk("touch", writes=True)(self, mode, exist_ok)
            return
        with contextlib.suppress(*[AlreadyExistsError] * exist_ok):
            self.open("xb").close()

    def mkdir(self, mode: int = 0o777, parents: bool = False, exist_ok: bool = False) -> None:
        location = locate(self)
        if location.backend is LOCAL:
            _on_local_disk("mkdir", writes=True)(self, mode, parents, exist_ok)
            return
        with reporting("create directory", location):
            missing = [] if self.exists() else basic.missing_directories(location)
        if len(missing) > 1 and not parents:
            raise described(NotFoundError(f"the directory {missing[1]} does not exist"), "create directory", location)
        if missing:
            basic.create_dirs(location)
        elif not (exist_ok and self.is_dir()):
            raise described(AlreadyExistsError("the path exists"), "create directory", location)

    def rmdir(self) -> None:
        basic.delete_dir(locate(self))

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(*[NotFoundError] * missing_ok):
            basic.delete_file(locate(self))

    def replace(self, target: PathArg) -> Self:
        """Also between stores."""
        moving.rename(locate(self), locate(target), overwrite=True, directories=True)
        return type(self)(target)

    rename = replace

    chmod = _on_local_disk("chmod", writes=True)
    group = _on_local_disk("group")
    hardlink_to = _on_local_disk("hardlink_to", writes=True)
    lstat = _on_local_disk("lstat")
    owner = _on_local_disk("owner")
    readlink = _on_local_disk("readlink")
    symlink_to = _on_local_disk("symlink_to", writes=True)


def _compile(name: str, ignores_case: bool) -> globbing.Part:
    """As pathlib does, to which a backslash escapes nothing."""
    if name == "**":
        return globbing.ANY_DEPTH
    prefix = re.split(r"[*?[]", name)[0]
    return globbing.Part(prefix, None if prefix == name else re.compile(fnmatch.translate(name), re.I * ignores_case))
