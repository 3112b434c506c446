"""Defines `Location`, which pairs a path with the backend that serves it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..errors import InvalidArgumentError, UnimplementedError
from .backend import Backend
from .commits import BackendWithCommits, OneCommitBackend
from .paths import Syntax, kept_literal, options_of, with_options
from .redaction import without_credentials


class Location:
    """A path that has found its backend.

    `path` is what the backend is given. The URL is `head + path + tail`; as a string it hides credentials.

    `lost_scheme` is the `s3` of a local path that was given as `s3:/bucket`. Only that spelling can tell, so it is
    decided once, and every location that is made from this one inherits it.

    `unwrap` is for a chained URL. Given a path, it gives the place that holds its bytes, such as the archive.
    """

    __slots__ = ("backend", "head", "lost_scheme", "path", "tail", "unwrap")

    def __init__(
        self,
        backend: Backend,
        path: str,
        head: str = "",
        tail: str = "",
        lost_scheme: str = "",
        unwrap: Callable[[str], Location] | None = None,
    ) -> None:
        self.backend = backend
        self.path = path
        self.head = head
        self.tail = tail
        self.lost_scheme = lost_scheme
        self.unwrap = unwrap

    def _at(self, path: str) -> Location:
        return Location(self.backend, path, self.head, self.tail, self.lost_scheme, self.unwrap)

    @property
    def url(self) -> str:
        """The text that leads to this place again. Unlike `str`, it keeps any credentials and options."""
        if not (self.head or self.lost_scheme):
            return kept_literal(self.path)
        return with_options(self.head + self.path + self.tail, options_of(self.head))

    @property
    def syntax(self) -> Syntax:
        return self.backend._syntax

    @property
    def name(self) -> str:
        name: str = self.syntax.module.basename(self.path)
        return name

    @property
    def is_root(self) -> bool:
        """Whether it has no parent that its text can name: a root, `.`, or a path that ends in `..`."""
        directory, name = self.syntax.module.split(self.path)
        return self.path in (directory, ".") or name == ".."

    @property
    def is_remote(self) -> bool:
        return self.backend.guarantees.remote

    @property
    def parent(self) -> Location:
        return self._at(self.syntax.module.dirname(self.path) or ".")

    def child(self, name: str) -> Location:
        """Gives the location of a name in this directory. The name may have several parts, as `a/b` has."""
        return self._at(self.syntax.child("" if self.path == "." else self.path, name))

    def untidy_child(self, name: str) -> Location:
        """Like `child`, for a name from `Backend.unnamed_files`, which is appended as it is."""
        return self._at(f"{self.path.rstrip('/')}/{name}")

    def resolve(self, path: str) -> Location:
        """Like `child`, for a path that may be absolute or hold `..`."""
        return self._at(self.syntax.tidy(self.syntax.module.join(self.path, path)))

    def follow(self, url: str) -> Location | None:
        """Where a whole URL or an absolute path leads, unless that is another store or spells this one otherwise."""
        path, here = url.removeprefix(self.head), self.absolute()
        if not url.startswith(self.head) or not (path.startswith("/") or self.syntax.module.splitdrive(path)[0]):
            return None
        there, module = here.resolve(path), self.syntax.module
        own, other = (module.normcase(module.splitdrive(each.path)[0]) for each in (here, there))
        is_other_share = other.startswith(self.syntax.separators) and other != own  # which Windows would log in to
        return None if is_other_share else there

    def sibling(self, name: str) -> Location:
        """Gives the location of another name in the same directory."""
        return self.parent.child(name)

    def plus(self, suffix: str) -> Location:
        """Gives the location whose path is this one's with `suffix` appended."""
        return self._at(self.path + suffix)

    def absolute(self) -> Location:
        """The same place, whatever the working directory becomes."""
        return self if self.head or not self.path else self._at(self.syntax.absolute(self.path))

    def real(self) -> Location:
        """The same place, with every link resolved that the store can tell of."""
        return self._at(self.backend.real_path(self.absolute().path))

    def following_links(self) -> Location:
        """Gives the file that writing to this one would change."""
        return self._at(self.backend.follow_links(self.path))

    def on(self, backend: Backend) -> Location:
        """The same path and URL, served by another view of its store."""
        return Location(backend, self.path, self.head, self.tail, self.lost_scheme, self.unwrap)

    def at_one_commit(self) -> Location:
        """The same place, held to one commit where the store has commits: the one that its first request finds.

        Every location that is made from the result stays on that commit, as does a pickled one. Its `url` does not.
        """
        return self.on(self.backend.at_one_commit()) if isinstance(self.backend, BackendWithCommits) else self

    def commit(self) -> str:
        """The commit that it is held to; empty if there is none."""
        return self.backend.commit() if isinstance(self.backend, OneCommitBackend) else ""

    def _holder(self) -> Location:
        """The place whose permissions protect this one: itself, or what a chained URL wraps."""
        return self.unwrap(self.path)._holder() if self.unwrap else self

    def paths_on_store(self, others: Iterable[Location]) -> list[str]:
        """Gives the paths of those `others` that are on this store, since only their permissions mean anything here."""
        return [holder.path for holder in map(Location._holder, others) if holder.backend is self.backend]

    def require_intact_url(self) -> None:
        """Refuses a URL that has become a local path, where data would land on a disk that nobody looks at."""
        if scheme := self.lost_scheme:
            raise InvalidArgumentError(
                f"this is a local path, and pathlib drops a slash of a URL: give {scheme}://... as a str or a "
                f"filesystems.Path, or write ./{scheme}:/... for a local directory of that name; its absolute path "
                f"works once ./{scheme}: has been made"
            )

    def require_writable(self) -> None:
        """Refuses a store that is read-only, and a URL that has become a local path."""
        self.require_intact_url()
        if not self.backend.guarantees.writable:
            why = self.backend.why_read_only
            raise UnimplementedError("this store is read-only" + (f": {why}" if why else ""))

    def __str__(self) -> str:
        if not self.head:
            return self.path or "''"
        return without_credentials(self.head + self.path + ("?***" if self.tail.startswith("?") else self.tail))

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"
