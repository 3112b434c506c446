"""Tells whether two paths are one file, which `file://`, links, letter case and a store's second URL can hide."""

from __future__ import annotations

import contextlib
import unicodedata

from ..core import checks
from ..core.conditions import ABSENT
from ..core.failures import reporting
from ..core.location import Location
from ..core.paths import new_token, staging_name
from ..streams.writing import StagedFile
from . import basic


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _is_same_path(first: Location, second: Location) -> bool:
    return first.backend is second.backend and first.absolute().path == second.absolute().path


def is_same(first: Location, second: Location, *, must_know: bool = True) -> bool:
    """Whether removing what one leads to would take the other with it. Two hard links are therefore not the same.

    Without `must_know` it writes no probe, and so may say False of an alias.
    """
    if _is_same_path(first, second):
        return True
    with reporting("compare", first, second):
        one, other = checks.find(first), checks.find(second)
        if one is None or other is None or one.is_directory != other.is_directory:
            return False
        if first.backend is second.backend and one != other:
            return False
        if not one.is_directory and one.length != other.length:
            return False
        first, second = first.real(), second.real()
        if _is_same_path(first, second):
            return True
        if not must_know or first.is_root or _folded(first.name) != _folded(second.name):
            return False
        for beside, spelled in ((second, first), (first, second)):
            with contextlib.suppress(PermissionError):
                if beside.backend.guarantees.writable:
                    return _share_a_probe(spelled, beside)
        return False  # and nothing can be removed beside either


def _share_a_probe(first: Location, second: Location) -> bool:
    """Whether an empty file that is made beside `second` shows beside `first`.

    No store can be asked about another, or about its letter case, so only such a probe can tell.
    """
    token = new_token()
    probe = second.sibling(staging_name(second.name, token))
    StagedFile(probe, over=ABSENT, durable=False, checked=False).close()
    try:
        return checks.find(first.sibling(staging_name(first.name, token))) is not None
    finally:
        basic.discard(probe)


def is_inside(inner: Location, directory: Location) -> bool:
    """Whether `inner`, which need not exist, is `directory` or lies below it."""
    place = inner.real()
    with contextlib.suppress(PermissionError):  # the credentials end here, below any directory that they could move
        while not is_same(directory, place):
            if place.is_root:
                return False
            place = place.parent
        return True
    return False


def may_overlap(first: Location, second: Location) -> bool:
    """Whether two paths might share files. False for a disk and a bucket, which saves asking about their parents."""
    guarantees = (first.backend.guarantees, second.backend.guarantees)
    return not (
        any(each.precise_errors for each in guarantees) and any(each.conditional_replace for each in guarantees)
    )
