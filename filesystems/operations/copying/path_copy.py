"""Carries out `Path.copy`, which copies one file, or a whole tree to a new name."""

from __future__ import annotations

import os

from ...core import checks
from ...core.failures import reporting
from ...core.location import Location
from ...core.progress import SILENT
from ...errors import InvalidArgumentError, UnimplementedError
from ...stores.local.disk import LOCAL
from .. import basic, identity
from ..trees import walking
from . import copier, transfer
from .transfer import FileCopy


def copy_as_pathlib_does(source: Location, target: Location, follows_links: bool, keeps_metadata: bool) -> None:
    """Copies a file over any that is there, or a directory to a new name. A directory's failed copy is taken back."""
    with reporting("copy", source, target):
        source = source.at_one_commit()
        is_on_disk = source.backend is target.backend is LOCAL
        target.require_writable()
        if not follows_links and basic.is_link(source):
            return _copy_links({source: target})
        is_directory = checks.require(source).is_directory
        if checks.find_in_way(target) and identity.is_same(source, target, must_know=False):
            raise InvalidArgumentError("they are the same file")
        if is_directory:
            names = _copy_tree(source, target, follows_links)
        else:
            transfer.copy_file(source, target, durable=True)
            names = []
        if keeps_metadata and is_on_disk:  # an object keeps its headers in any case
            import shutil

            for old, new in [*((source.child(name), target.child(name)) for name in names), (source, target)]:
                shutil.copystat(old.path, new.path)


def _copy_tree(source: Location, target: Location, follows_links: bool) -> list[str]:
    """Copies a directory, and gives the names of what it has copied, other than links, each before its directory."""
    transfer.check_target(target, overwrite=False)
    if target.backend.guarantees.real_directories:
        checks.require_directory(target.parent)
    if identity.may_overlap(source, target) and identity.is_inside(target, source):
        raise InvalidArgumentError("a directory cannot be copied into itself")
    tree = walking.scan(source, walking.always if follows_links else walking.never)
    names = [] if follows_links else [name for name in tree.files if basic.is_link(source.child(name))]
    links = {source.child(name): target.child(name) for name in names}
    _require_linkable(links)
    copies = {name: FileCopy(source.child(name), target.child(name), tree.files[name]) for name in tree.files}
    for name in names:
        del copies[name]

    def make_directory(name: str, new: Location) -> bool:
        basic.create_dirs(new, like=source.child(name) if name else source)
        return True

    with copier.undoing(target, ["", *tree.directories], make_directory) as copy:
        copy(copies, (), SILENT)
        for each in copies.values():  # or the files of one checkpoint might come from two saves
            each.require_as_listed()
        _copy_links(links)
    return [*copies, *reversed(tree.directories)]


def _require_linkable(links: dict[Location, Location]) -> None:
    for source, target in links.items():
        if not (source.backend is target.backend is LOCAL):
            raise UnimplementedError(f"{source} is a link, which can be copied as one only within a local disk")


def _copy_links(links: dict[Location, Location]) -> None:
    _require_linkable(links)
    for source, target in links.items():
        os.symlink(os.readlink(source.path), target.path, os.path.isdir(source.path))
