"""Implements the commands that change files: `tensorenv cp`, `mv`, `rm` and `sync`."""

from __future__ import annotations

import dataclasses
import os

import click

import filesystems
from filesystems import internal as fs
from filesystems.internal import FileStat, Location, format_size, layouts, locate

from ..tools.as_files import copying, cp_mv_rm, removing
from ..tools.as_files.selection import Item, Kind, Selection, foreign, is_pattern, select, select_with_pointers
from . import options, output
from .output import Cell, plural, say

_dry_run = click.option("-n", "--dry-run", is_flag=True, help="Change nothing, and list what would change.")


def _require_no_directory(items: list[Item]) -> None:
    for item in items:
        if item.kind is Kind.DIRECTORY:
            raise click.UsageError(f"{item.location} is a directory: add -r, or give a checkpoint's prefix")


def _named_alone(location: Location, found: FileStat) -> Item:
    """Gives the item for a path that exists, and is the only source of `cp`.

    An index is copied by itself, since its checkpoint has another name. An ONNX model, say, has no other, so its data
    goes with it.
    """
    if found.is_directory:
        return Item(Kind.DIRECTORY, location)
    is_own_name = layouts.checkpoint_of(location.name) == location.name
    return (is_own_name and foreign(location, found)) or Item(Kind.FILE, location, found=found)


@click.command()
@click.argument("source", type=options.path, nargs=-1, required=True)
@click.argument("target", type=options.path)
@click.option("-r", "-R", "--recursive", is_flag=True, help="Copy a directory and all that it holds.")
@options.force
@options.storage
def cp(source: tuple[str, ...], target: str, recursive: bool, force: bool) -> None:
    """Copy files, checkpoints or directories between stores.

    Given a checkpoint's prefix, it copies all its files, the commit record last. The copies go inside TARGET if that
    is a directory or ends in a slash, or if there are several sources or a pattern.

    \b
    Examples:
      tensorenv cp run/ckpt-200 s3://bucket/best
      tensorenv cp -r gs://bucket/run ./run
      tensorenv cp 's3://bucket/logs/*.json' logs/
    """
    with output.progress_bar("copying") as bar:
        location = locate(source[0]).absolute().at_one_commit()
        found = fs.find(location)
        dotted = [text for text in source if os.path.basename(text.rstrip("/")) == "."]
        has_several = len(source) > 1
        if dotted and has_several:
            raise click.UsageError(f"{dotted[0]} stands for a directory's contents: copy it by itself")
        if has_several or (not found and is_pattern(source[0]) and not removing.exists(source[0])):
            selection = select_with_pointers(source, "copy", follow_links=True)
        elif found and found.is_directory and recursive and dotted:
            fs.require_meant(target)
            return copying.copy_tree(location, locate(target).absolute(), force, bar)  # its contents, as POSIX has it
        elif found:
            selection = Selection([_named_alone(location, found)], False)
        else:  # in any format
            return copying.copy(source[0], target, force, progress=bar)
        if not recursive:
            _require_no_directory(selection.items)
        cp_mv_rm.copy(selection, target, force, bar)


@click.command()
@click.argument("source", type=options.path_that_goes, nargs=-1, required=True)
@click.argument("target", type=options.path)
@options.force
@options.storage
def mv(source: tuple[str, ...], target: str, force: bool) -> None:
    """Move files, checkpoints or directories between stores.

    A checkpoint moves with all its files. A source goes only once its copy is complete. TARGET is as for `cp`.

    \b
    Examples:
      tensorenv mv run/ckpt-200 s3://bucket/best
      tensorenv mv 'logs/*.json' old/
    """
    with output.progress_bar("moving") as bar:
        cp_mv_rm.move(select_with_pointers(source, "move"), target, force, bar)


@click.command()
@click.argument("paths", type=options.path_that_goes, nargs=-1, required=True)
@click.option("-r", "-R", "--recursive", is_flag=True, help="Remove a directory and all that it holds.")
@click.option("-f", "--force", is_flag=True, help="Pass over what does not exist.")
@_dry_run
@options.storage
def rm(paths: tuple[str, ...], recursive: bool, force: bool, dry_run: bool) -> None:
    """Remove files, checkpoints or directories.

    A checkpoint goes with all its files. If a path is missing or a step is pinned, nothing is removed.

    \b
    Examples:
      tensorenv rm s3://bucket/run/ckpt-200
      tensorenv rm 'run/ckpt-1??' --dry-run
      tensorenv rm -r gs://bucket/old
    """
    items = select(paths, "remove", missing_ok=force).items
    if not recursive:
        _require_no_directory(items)
    if not dry_run:
        return cp_mv_rm.remove(items)
    cp_mv_rm.require_removable(items)
    files = {str(file): size for item in items for file, size in item.files()}
    output.table([], [[("remove", "red"), name] for name in sorted(files, key=output.natural_order)])
    say(f"would remove {plural(len(files), 'file')}, {format_size(sum(files.values()))}", "bold")


@click.command()
@click.argument("source", type=options.path)
@click.argument("target", type=options.path)
@click.option("--delete", is_flag=True, help="Afterwards, remove from TARGET what SOURCE lacks.")
@click.option("--allow-empty", is_flag=True, help="Let --delete empty TARGET when SOURCE has no file.")
@_dry_run
@options.as_json
@options.storage
def sync(source: str, target: str, delete: bool, allow_empty: bool, dry_run: bool, as_json: bool) -> None:
    """Copy what is new or changed from one directory to another.

    It can be stopped and run again. A checkpoint's record follows its data, so a mirror of a live run is valid.

    \b
    Examples:
      tensorenv sync run/ s3://bucket/run
      tensorenv sync s3://bucket/run gs://backup/run --delete --dry-run
    """
    with output.progress_bar("syncing") as bar:
        report = filesystems.sync(source, target, delete=delete, allow_empty=allow_empty, dry_run=dry_run, progress=bar)
    if as_json:
        return output.print_json(dataclasses.asdict(report))
    if dry_run:
        rows: list[list[Cell]] = [[("copy", "green"), name] for name in report.copied]
        output.table([], rows + [[("delete", "red"), name] for name in report.deleted])
    copied, deleted = ("would copy", "delete") if dry_run else ("copied", "deleted")
    deletions = f" and {deleted} {len(report.deleted):,}" if delete or report.deleted else ""
    say(f"{copied} {plural(len(report.copied), 'file')}{deletions}; {len(report.unchanged):,} unchanged", "bold")
