"""Handles the syntax of paths on Windows: drives, shares and backslashes."""

from __future__ import annotations

import ntpath
import re

from ....core.paths import Syntax
from ....errors import InvalidArgumentError


def is_device(path: str) -> bool:
    """Whether a plain path names a device, as `nul` and `aux` do anywhere, and before Windows 11 `aux.index`."""
    return ntpath.abspath(path).startswith("\\\\.\\") and not path.startswith("\\\\.\\")


class WindowsSyntax(Syntax):
    """Paths with either separator, a drive or a share, and names that ignore case."""

    module = ntpath
    separators = ("/", "\\")
    ignores_case = True
    forbidden = '<>:"|?*'  # with a colon, NTFS would hide the bytes in a stream of another file

    def tidy(self, path: str) -> str:
        return path and ntpath.normpath(path)

    def through_links(self, path: str) -> str:
        return path  # Windows itself removes `..` as text

    def absolute(self, path: str) -> str:
        directory, name = ntpath.split(path)
        return ntpath.join(super().absolute(directory), name) if is_device(path) else super().absolute(path)

    def child(self, directory: str, name: str) -> str:
        # Any of these would lead elsewhere: to a parent, a drive, a hidden stream, or the name without its ending.
        loses_ending = re.search(r"[^/][. ](/|$)", name) and name != ".." and not directory.startswith("\\\\?\\")
        if loses_ending or re.search(r"[\\:]", name):
            cause = "a name on Windows cannot hold \\ or :, or, except below \\\\?\\, end in a dot or a space"
            raise InvalidArgumentError(f"name {name!r} in {directory or '.'}: {cause}")
        return ntpath.join(directory, name.replace("/", "\\"))

    def extend(self, spelling: str, name: str) -> str:
        if not spelling or spelling.endswith(self.separators) or re.fullmatch("[A-Za-z]:", spelling):
            return spelling + name
        return spelling + self.spelled_like(spelling, "/") + name

    def spelled_like(self, example: str, path: str) -> str:
        return path.replace("/", "\\") if "\\" in example else path.replace("\\", "/")

    def from_file_url(self, rest: str) -> tuple[str, str]:
        """`/C:/a` and `C:/a` are on a drive; `server/share/a` and `//server/share/a` are on a share."""
        path = re.sub("^localhost/(?=[A-Za-z]:)", "/", rest.replace("\\", "/"))
        if drive := re.fullmatch("/?([A-Za-z]:)(/.*)?", path, re.S):
            return self.tidy(drive[1] + (drive[2] or "/")), ""
        is_on_share = re.match("//|[^/]", path)
        return self.tidy(("//" if is_on_share else "/") + path.lstrip("/")), ""
