"""The half of `Path` that only works on text. pathlib does that for the part after a URL's root."""

from __future__ import annotations

import functools
import os
import pathlib
from typing import Any, Self

from ..core.paths import (
    PathArg,
    as_text,
    child_url,
    is_path,
    kept_literal,
    options_of,
    split_chain,
    split_scheme,
    with_options,
)
from ..core.redaction import without_credentials
from .registry import split_root


def _parse(text: str) -> tuple[str, pathlib.PurePath]:
    if not (split_scheme(text)[0] or split_chain(text)):
        return "", pathlib.PurePath(text)
    root, rest = split_root(text)
    if root.endswith("/") and not root.endswith("//") and "://::" not in root:
        root = root[:-1]
    return with_options(root, options_of(text)), pathlib.PurePosixPath("/" + rest.lstrip("/"))


@functools.total_ordering
class PurePath:
    __slots__ = ("_inner", "_is_literal", "_root")

    def __init__(self, *segments: PathArg) -> None:
        self._root, self._inner = "", pathlib.PurePath()  # the first is empty for a local path
        self._is_literal = False  # it began with `./`, which pathlib drops, and which `./s3:/a` and `./~` need
        for text in map(as_text, segments):
            if text.startswith("./") and not self._inner.parts:
                self._is_literal = True
            root, inner = _parse(text)
            self._root, self._inner = (root, inner) if root else (self._root, self._inner / inner.as_posix())

    def _with(self, inner: pathlib.PurePath) -> Self:
        path = type(self)()
        path._root, path._inner, path._is_literal = self._root, inner, self._is_literal
        return path

    @property
    def _dot(self) -> str:
        """The `./` that it began with, where it would name another place without that."""
        is_needed = self._is_literal and kept_literal(inner := self._inner.as_posix()) != inner
        return "./" if is_needed else ""

    def __fspath__(self) -> str:
        if not self._root:
            return self._dot + str(self._inner)
        return child_url(self._root, str(self._inner).lstrip("/")) if self._inner.name else self._root

    def __str__(self) -> str:
        return "".join(os.fspath(self))  # plain text, without a UPath's options

    def __bytes__(self) -> bytes:
        return os.fsencode(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({without_credentials(self.as_posix())!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (os.fspath(self),)

    def __hash__(self) -> int:
        return hash((self._root, self._inner))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PurePath):
            return NotImplemented
        return self._is_on_store_of(other) and (self._inner, self._dot) == (other._inner, other._dot)

    def __lt__(self, other: PurePath) -> bool:
        if not isinstance(other, PurePath):
            return NotImplemented
        return (self._root, self._inner, self._dot) < (other._root, other._inner, other._dot)

    def _is_on_store_of(self, other: PurePath) -> bool:
        return self._root == other._root and options_of(self._root) == options_of(other._root)

    def __truediv__(self, other: PathArg) -> Self:
        return self.joinpath(other) if is_path(other) else NotImplemented

    def __rtruediv__(self, other: PathArg) -> Self:
        return type(self)(other, self) if is_path(other) else NotImplemented

    def joinpath(self, *segments: PathArg) -> Self:
        return type(self)(self, *segments)

    def with_segments(self, *segments: PathArg) -> Self:
        return type(self)(*segments)

    @property
    def drive(self) -> str:
        return str(self._root) or self._inner.drive

    @property
    def root(self) -> str:
        return self._inner.root

    @property
    def anchor(self) -> str:
        return child_url(self._root, "") if self._root else self._inner.anchor

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.anchor, *self._inner.parts[1:]) if self._root else self._inner.parts

    @property
    def parent(self) -> Self:
        return self._with(self._inner.parent)

    @property
    def parents(self) -> tuple[Self, ...]:
        return tuple(map(self._with, self._inner.parents))

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def stem(self) -> str:
        return self._inner.stem

    @property
    def suffix(self) -> str:
        return self._inner.suffix

    @property
    def suffixes(self) -> list[str]:
        return self._inner.suffixes

    def with_name(self, name: str) -> Self:
        return self._with(self._inner.with_name(name))

    def with_stem(self, stem: str) -> Self:
        return self._with(self._inner.with_stem(stem))

    def with_suffix(self, suffix: str) -> Self:
        return self._with(self._inner.with_suffix(suffix))

    def as_posix(self) -> str:
        return str(self) if self._root else self._dot + self._inner.as_posix()

    def as_uri(self) -> str:
        return str(self) if self._root else pathlib.Path(self._inner).as_uri()

    def is_absolute(self) -> bool:
        return self._inner.is_absolute()

    def match(self, pattern: str, **options: Any) -> bool:
        root, inner = _parse(pattern)
        return root in ("", self._root) and self._inner.match(str(inner) if root else pattern, **options)

    def is_relative_to(self, other: PathArg) -> bool:
        base = PurePath(other)
        return self._root == base._root and self._inner.is_relative_to(base._inner)

    def relative_to(self, other: PathArg, **options: Any) -> Self:
        if self._root != (base := PurePath(other))._root:
            raise ValueError(f"{self!r} is not on the store of {base!r}")
        return type(self)(self._inner.relative_to(base._inner, **options))
