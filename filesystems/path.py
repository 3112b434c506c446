"""Defines `Path`, with the methods that talk to a store. Those that only work on text are in `pure_paths`."""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import os
import pathlib
import re
import stat
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any, BinaryIO, Self, TextIO, overload

from .core.backend import Buffer
from .core.failures import described, reporting
from .core.location import Location
from .core.paths import LOCAL_SCHEMES, PathArg, as_text, split_chain, split_scheme
from .errors import AlreadyExistsError, InvalidArgumentError, NotFoundError, OpError, UnimplementedError
from .operations import basic, identity
from .operations.copying import renaming
from .operations.copying.path_copy import copy_as_pathlib_does
from .operations.opening import open_file
from .operations.opening.open_file import BinaryMode, TextMode
from .operations.trees import globbing, walking
from .operations.urls.pure_paths import PurePath
from .operations.urls.registry import locate_as_system_does
from .stores.local.disk import LOCAL

_STARS_END_IN_FILES = sys.version_info >= (3, 13)  # before, pathlib gives only directories for a last `**`


class PathInfo:
    """`Path.info`: what kind of thing a path names. It asks once, and keeps the answer."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._modes: dict[bool, int] = {}

    def _mode(self, follow_symlinks: bool) -> int:
        if follow_symlinks not in self._modes:
            self._modes[follow_symlinks] = self._path._mode(follow_symlinks)
        return self._modes[follow_symlinks]

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        """Whether anything has that name."""
        return bool(self._mode(follow_symlinks))

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        """Whether it is a directory."""
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        """Whether it is a regular file."""
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        """Whether it is a symbolic link."""
        return stat.S_ISLNK(self._mode(follow_symlinks=False))


class Path(PurePath):
    """`pathlib.Path`'s methods, on any store. A failure is an `OpError`, and also the builtin that pathlib raises."""

    __slots__ = ("_info",)

    @property
    def _location(self) -> Location:
        return locate_as_system_does(self)

    @contextlib.contextmanager
    def _on_disk(self, operation: str, *, writes: bool = False) -> Iterator[pathlib.Path]:
        """Gives pathlib's path, for what only a local disk has."""
        location = self._location
        with reporting(operation, location):
            if location.backend is not LOCAL:
                raise UnimplementedError("only a local disk has that")
            if writes:
                location.require_writable()
            yield pathlib.Path(location.path)

    # Other paths

    @classmethod
    def cwd(cls) -> Self:
        """Gives the local working directory."""
        return cls(os.getcwd())

    @classmethod
    def home(cls) -> Self:
        """Gives the user's local home directory."""
        return cls(pathlib.Path.home())

    @classmethod
    def from_uri(cls, uri: str) -> Self:
        """The local path of a `file:` URI, with its %-escapes undone; any other URL as it is."""
        if split_chain(uri) or split_scheme(uri)[0] not in ("", *LOCAL_SCHEMES):
            return cls(uri)
        from urllib.parse import unquote

        if not uri.startswith("file:"):
            raise InvalidArgumentError(f"URI does not start with 'file:': {uri!r}")
        rest = unquote(uri.removeprefix("file:"), sys.getfilesystemencoding(), "surrogateescape")
        if not rest.startswith("/"):
            raise InvalidArgumentError(f"URI is not absolute: {uri!r}")
        return cls(locate_as_system_does("file:" + (rest if rest.startswith("//") else "//" + rest)).path)

    def expanduser(self) -> Self:
        """Replaces a leading `~` or `~user` by that home directory. A URL and `./~` stay as they are."""
        return self if self._root or self._is_literal else type(self)(pathlib.Path(self).expanduser())

    def absolute(self) -> Self:
        """Makes a local path absolute, without resolving links or `..`. A URL stays as it is."""
        return self if self._root else type(self)(pathlib.Path(self).absolute())

    def resolve(self, strict: bool = False) -> Self:
        """Makes it absolute, and resolves `..` and any links that the store knows of. With `strict` it must exist."""
        if strict:
            self.stat()
        location = self._location
        with reporting("resolve", location):
            if self._query:  # a web server has no links
                return self._with(pathlib.PurePosixPath(os.path.normpath(self._inner).replace(os.sep, "/")))
            return type(self)(location.real().url if self._root else pathlib.Path(self).resolve())

    def readlink(self) -> Self:
        """Gives the path that a symbolic link holds. It needs a local disk."""
        with self._on_disk("read the link") as path:
            return type(self)(path.readlink())

    # What it names

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """Gives the status of the file or directory, as `os.stat` does.

        Elsewhere than on a local disk, only the kind, the size and the time mean anything.
        """
        location = self._location
        if location.backend is LOCAL:
            if follow_symlinks:
                basic.stat(location)  # whose failure says which link leads nowhere
            with self._on_disk("stat") as path:
                return path.stat(follow_symlinks=follow_symlinks)
        if not follow_symlinks and basic.is_link(location):
            return _stat_result(stat.S_IFLNK | 0o777, 0, 0)
        found = basic.stat(location)
        mode = stat.S_IFDIR | 0o777 if found.is_directory else stat.S_IFREG | 0o666
        return _stat_result(mode, found.length, found.mtime_nsec)

    def lstat(self) -> os.stat_result:
        """Like `stat`, but of a link itself and not of what it leads to."""
        return self.stat(follow_symlinks=False)

    def _mode(self, follow_symlinks: bool = True) -> int:
        """Gives the `st_mode` of what it names, or 0 if nothing is there. An outage or a denial raises."""
        if "\0" in str(self):
            return 0
        location = self._location
        if location.backend is not LOCAL:  # where `stat` would spend requests on saying why it is missing
            if not follow_symlinks and basic.is_link(location):
                return stat.S_IFLNK
            found = basic.find(location)
            if found is None:
                return 0
            return stat.S_IFDIR if found.is_directory else stat.S_IFREG
        try:
            with reporting("stat", location):
                return os.stat(location.path, follow_symlinks=follow_symlinks).st_mode
        except OpError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL):
                raise
        return 0

    @property
    def info(self) -> PathInfo:
        """An object that tells what kind of thing the path names, and keeps its answers."""
        if not hasattr(self, "_info"):
            self._info = PathInfo(self._with(self._inner))
        return self._info

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        """Whether a file or a directory has this name.

        False only if the store says so: an outage or a denial raises.
        """
        return bool(self._mode(follow_symlinks))

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        """Whether it is a directory. False if nothing is there; an outage or a denial raises."""
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        """Whether it is a regular file. False if nothing is there; an outage or a denial raises."""
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        """Whether it is a symbolic link, even one that leads nowhere."""
        return basic.is_link(self._location)

    def _local_mode(self) -> int:
        """Like `_mode` on a local disk, and 0 elsewhere, for the kinds of file that no other store has."""
        return self._mode() if self._location.backend is LOCAL else 0

    def is_block_device(self) -> bool:
        """Whether it is a block device on a local disk."""
        return stat.S_ISBLK(self._local_mode())

    def is_char_device(self) -> bool:
        """Whether it is a character device on a local disk."""
        return stat.S_ISCHR(self._local_mode())

    def is_fifo(self) -> bool:
        """Whether it is a named pipe on a local disk."""
        return stat.S_ISFIFO(self._local_mode())

    def is_socket(self) -> bool:
        """Whether it is a Unix socket on a local disk."""
        return stat.S_ISSOCK(self._local_mode())

    def is_mount(self) -> bool:
        """Whether it is a mount point on a local disk."""
        location = self._location
        return location.backend is LOCAL and os.path.ismount(location.path)

    def is_junction(self) -> bool:
        """Whether it is Windows's kind of link to a directory."""
        location = self._location
        return location.backend is LOCAL and basic.is_link(location) and not os.path.islink(location.path)

    def samefile(self, other_path: PathArg) -> bool:
        """Whether two paths name the same file or directory. Both must exist."""
        first, second = self._location, locate_as_system_does(other_path)
        basic.stat(first)  # each raises if it is missing
        basic.stat(second)
        if first.backend is second.backend is LOCAL:
            return os.path.samefile(first.path, second.path)
        return identity.is_same(first, second, must_know=False)

    def owner(self, *, follow_symlinks: bool = True) -> str:
        """Gives the name of the user who owns it. It needs a local disk, and not Windows."""
        with self._on_disk("find the owner of") as path:
            number = path.stat(follow_symlinks=follow_symlinks).st_uid
        if sys.platform == "win32":
            raise UnimplementedError("Windows has no such owners")
        import pwd

        return pwd.getpwuid(number).pw_name

    def group(self, *, follow_symlinks: bool = True) -> str:
        """Gives the name of the group that owns it. It needs a local disk, and not Windows."""
        with self._on_disk("find the group of") as path:
            number = path.stat(follow_symlinks=follow_symlinks).st_gid
        if sys.platform == "win32":
            raise UnimplementedError("Windows has no such groups")
        import grp

        return grp.getgrgid(number).gr_name

    # What is below it

    def iterdir(self) -> Iterator[Self]:
        """Yields the paths of the directory's entries, in any order."""
        return (self._with(self._inner / name) for name in basic.children(self._location))

    def glob(
        self, pattern: PathArg, *, case_sensitive: bool | None = None, recurse_symlinks: bool = False
    ) -> Iterator[Self]:
        """Yields the paths below it that match a relative pattern, in which `**` stands for any number of directories.

        A name goes through a link, and `**` only with `recurse_symlinks`.
        """
        location, text = self._location, as_text(pattern)
        syntax = location.syntax
        if (written := type(self._inner)(text)).anchor or not written.parts:
            raise described(_PatternError(f"{text!r} is no relative pattern"), "glob", location)
        parts = [_compile(name, syntax.ignores_case, case_sensitive) for name in written.parts]
        only_directories = text.endswith(syntax.separators)
        follows = walking.always if recurse_symlinks else walking.never
        search = globbing.Search(syntax, follows, self._locate_found, is_strict=True)
        top = self._address()
        found = search.expand(top, parts, only_directories)
        if _STARS_END_IN_FILES and parts[-1] is globbing.ANY_DEPTH and not only_directories:
            found = list(dict.fromkeys(found + search.expand(top, [*parts, globbing.ANY_NAME])))
        return map(self._found, found)

    def rglob(
        self, pattern: PathArg, *, case_sensitive: bool | None = None, recurse_symlinks: bool = False
    ) -> Iterator[Self]:
        """Yields the paths at any depth below it that match: `glob`, with `**/` before the pattern."""
        text = as_text(pattern)
        if type(self._inner)(text).anchor:
            raise described(_PatternError(f"{text!r} is no relative pattern"), "glob", self._location)
        return self.glob(f"**/{text}", case_sensitive=case_sensitive, recurse_symlinks=recurse_symlinks)

    def walk(
        self, top_down: bool = True, on_error: Callable[[OpError], object] | None = None, follow_symlinks: bool = False
    ) -> Iterator[tuple[Self, list[str], list[str]]]:
        """Yields (directory, subdirectory names, file names) for it and each directory below it.

        Without `on_error`, a directory that is missing is passed over, and other failures raise.
        """
        follows = walking.always if follow_symlinks else walking.never
        for url, directories, files in walking.walk(self._location, self._address(), top_down, on_error, follows):
            yield self._found(url), directories, files

    def _address(self) -> str:
        """Its URL without any query, for a search to extend."""
        bare = self._with(self._inner)
        bare._query = ""
        return bare._as_url()

    def _found(self, address: str) -> Self:
        """The path for an address that a search has made from this one's."""
        path = type(self)(address)
        path._query = path._query or self._query
        return path

    def _locate_found(self, address: str) -> Location:
        return locate_as_system_does(self._found(address) if self._query else address)

    # Its content

    @overload
    def open(
        self,
        mode: TextMode = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> TextIO: ...
    @overload
    def open(
        self, mode: BinaryMode, buffering: int = -1, encoding: None = None, errors: None = None, newline: None = None
    ) -> BinaryIO: ...
    @overload
    def open(
        self,
        mode: str,
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]: ...
    def open(
        self,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]:
        """Opens it with `filesystems.open`, so that text is UTF-8 by default."""
        return open_file.open(self, mode, buffering, encoding, errors, newline)

    def read_bytes(self) -> bytes:
        """Gives the whole content of the file."""
        with self.open("rb", buffering=0) as file, reporting("read", self._location):
            return file.read()

    def read_text(self, encoding: str | None = None, errors: str | None = None, newline: str | None = None) -> str:
        """Gives the whole content of the file as text, which is UTF-8 by default."""
        with self.open("r", encoding=encoding, errors=errors, newline=newline) as file:
            return file.read()

    def write_bytes(self, data: Buffer) -> int:
        """Makes `data` the content of the file, and gives the number of bytes written."""
        view = memoryview(data)  # which refuses text before the file is emptied
        with self.open("wb") as file:
            return file.write(view)

    def write_text(
        self, data: str, encoding: str | None = None, errors: str | None = None, newline: str | None = None
    ) -> int:
        """Makes `data` the content of the file, in UTF-8 by default, and gives the number of characters written."""
        with contextlib.suppress(LookupError):  # which `open` explains
            str.encode(data, encoding or "utf-8", errors or "strict")  # fails before the file is emptied
        with self.open("w", encoding=encoding, errors=errors, newline=newline) as file:
            return file.write(data)

    # Making, moving and removing

    def touch(self, mode: int = 0o666, exist_ok: bool = True) -> None:
        """Makes an empty file. Only on a local disk does a file that exists get a new time."""
        if self._location.backend is LOCAL:
            with self._on_disk("touch", writes=True) as path:
                return path.touch(mode, exist_ok)
        try:
            self.open("xb").close()
        except AlreadyExistsError:
            if not exist_ok:
                raise

    def mkdir(
        self, mode: int = 0o777, parents: bool = False, exist_ok: bool = False, *, parent_mode: int | None = None
    ) -> None:
        """Makes a directory, but never a bucket. The modes count only on a local disk."""
        location = self._location
        if location.backend is LOCAL:
            with self._on_disk("create directory", writes=True) as path:
                if parents and parent_mode is not None:
                    for parent in reversed(basic.missing_directories(location.parent)):
                        pathlib.Path(parent.path).mkdir(parent_mode, exist_ok=True)
                return path.mkdir(mode, parents, exist_ok)
        with reporting("create directory", location):
            missing = [] if self.exists() else basic.missing_directories(location)
        if len(missing) > 1 and not parents:
            raise described(NotFoundError(f"the directory {missing[1]} does not exist"), "create directory", location)
        if missing:
            basic.create_dirs(location)
        elif not (exist_ok and self.is_dir()):
            raise described(AlreadyExistsError("the path exists"), "create directory", location)

    def symlink_to(self, target: PathArg, target_is_directory: bool = False) -> None:
        """Makes this path a symbolic link to `target`. Both must be on a local disk."""
        with self._on_disk("link", writes=True) as path:
            path.symlink_to(_local_name(target), target_is_directory)

    def hardlink_to(self, target: PathArg) -> None:
        """Makes this path a hard link to the file `target`. Both must be on a local disk."""
        with self._on_disk("link", writes=True) as path:
            path.hardlink_to(_local_name(target))

    def chmod(self, mode: int, *, follow_symlinks: bool = True) -> None:
        """Changes its permissions, as `os.chmod` does. It needs a local disk."""
        with self._on_disk("change the mode of", writes=True) as path:
            path.chmod(mode, follow_symlinks=follow_symlinks)

    def lchmod(self, mode: int) -> None:
        """Like `chmod`, but of a link itself and not of what it leads to."""
        self.chmod(mode, follow_symlinks=False)

    def rmdir(self) -> None:
        """Removes the directory, which must be empty."""
        basic.delete_dir(self._location)

    def unlink(self, missing_ok: bool = False) -> None:
        """Deletes the file, or a link itself. With `missing_ok`, it need not exist."""
        try:
            basic.delete_file(self._location)
        except NotFoundError:
            if not missing_ok:
                raise

    def replace(self, target: PathArg) -> Self:
        """Moves it to `target`, also on another store, in place of any file there. Gives the new path."""
        renaming.rename(self._location, locate_as_system_does(target), overwrite=True, directories=True)
        return type(self)(target)

    rename = replace

    def move(self, target: PathArg) -> Self:
        """Moves it as `replace` does, but refuses a target that is the same file."""
        if self.exists() and (other := type(self)(target)).exists() and self.samefile(other):
            raise described(InvalidArgumentError("they are the same file"), "move", self._location, other._location)
        return self.replace(target)

    def move_into(self, target_dir: PathArg) -> Self:
        """Moves it into a directory, under its own name, and gives the new path."""
        return self.move(self._within(target_dir))

    def copy(self, target: PathArg, *, follow_symlinks: bool = True, preserve_metadata: bool = False) -> Self:
        """Copies a file over any that is there, or a directory to a new name, between any two stores."""
        copy_as_pathlib_does(self._location, locate_as_system_does(target), follow_symlinks, preserve_metadata)
        return type(self)(target)

    def copy_into(self, target_dir: PathArg, *, follow_symlinks: bool = True, preserve_metadata: bool = False) -> Self:
        """Copies it into a directory, under its own name, and gives the new path."""
        return self.copy(self._within(target_dir), follow_symlinks=follow_symlinks, preserve_metadata=preserve_metadata)

    def _within(self, directory: PathArg) -> Self:
        if not self.name:
            raise InvalidArgumentError(f"{self!r} has an empty name")
        return type(self)(directory, self.name)


class _PatternError(InvalidArgumentError, NotImplementedError):
    """pathlib raises the second for an absolute pattern, and a ValueError for an empty one."""


def _local_name(target: PathArg) -> str:
    """What a link is to lead to, spelled as it was given."""
    location = locate_as_system_does(target)
    if location.backend is not LOCAL:
        raise UnimplementedError(f"a link cannot lead to {location}")
    return location.path if location.head else as_text(target)


def _stat_result(mode: int, length: int, mtime_nsec: int) -> os.stat_result:
    times: dict[str, float] = {}
    for name in ("st_atime", "st_mtime", "st_ctime"):
        times |= {name: mtime_nsec / 1e9, f"{name}_ns": mtime_nsec}
    return os.stat_result((mode, 0, 0, 1, 0, 0, length, *[mtime_nsec // 10**9] * 3), times)


def _compile(name: str, store_ignores_case: bool, case_sensitive: bool | None) -> globbing.Part:
    """Compiles one name of a pattern as pathlib does, to which a backslash escapes nothing."""
    if name == "**":
        return globbing.ANY_DEPTH
    ignores_case = store_ignores_case if case_sensitive is None else not case_sensitive
    prefix = re.split(r"[*?[]", name)[0]
    if prefix == name and (ignores_case == store_ignores_case or name == ".."):
        return globbing.Part(name)
    regex = re.compile(fnmatch.translate(name), re.I if ignores_case else 0)
    return globbing.Part(prefix if ignores_case == store_ignores_case else "", regex)
