"""`tensorenv ls`, `cat` and `cp`."""

from __future__ import annotations

import datetime
import sys

import click

from filesystems import gfile
from filesystems import internal as fs
from filesystems.internal import FileStat, Location, RandomAccessFile, format_size, locate, parallel

from ..core.notices import warn_of_unexpanded
from ..core.rereading import rereading
from ..storage.finding import open_reader
from ..tools import copying
from . import options, output
from .output import Cell

_NOTHING = FileStat(0, 0, False)  # for a dangling link


def _entries(path: str) -> dict[str, FileStat]:
    location = locate(path)
    if fs.find(location) is None and (matches := gfile.glob(path)):
        return {str(locate(match)): fs.find(locate(match)) or _NOTHING for match in matches}
    if not (found := fs.stat(location)).is_directory:
        return {str(location): found}
    listing = fs.list_dir(location)
    known = listing.stats or {}
    threads = parallel.for_requests(location)
    stats = parallel.mapped(
        lambda name: known.get(name) or fs.find(location.child(name)) or _NOTHING, listing.files, threads
    )
    return {name + "/": FileStat(0, 0, True) for name in listing.directories} | dict(
        zip(listing.files, stats, strict=True)
    )


@click.command()
@click.argument("path", default=".")
@options.as_json
@options.storage
def ls(path: str, as_json: bool) -> None:
    """List a directory, or what a pattern matches.

    \b
    Examples:
      tensorenv ls s3://bucket/runs
      tensorenv ls 'gs://bucket/runs/*/checkpoint' --json
    """
    entries = sorted(_entries(path).items(), key=lambda entry: output.natural_order(entry[0]))
    if as_json:
        fields = ("length", "mtime_nsec", "is_directory")
        return output.print_json(
            [{"name": name.rstrip("/"), **dict(zip(fields, found, strict=False))} for name, found in entries]
        )
    rows: list[list[Cell]] = [
        [
            "" if found.is_directory else format_size(found.length),
            f"{datetime.datetime.fromtimestamp(found.mtime_nsec // 10**9):%Y-%m-%d %H:%M}" if found.mtime_nsec else "",
            (name, "blue" if found.is_directory else ""),
        ]
        for name, found in entries
    ]
    output.table([], rows, right=[0])


@click.command()
@click.argument("paths", nargs=-1, required=True)
@options.storage
def cat(paths: tuple[str, ...]) -> None:
    """Write files to standard output, as they are.

    \b
    Example:
      tensorenv cat hf://openai-community/gpt2/config.json
    """
    for path in paths:
        with RandomAccessFile(locate(path)) as file:
            for chunk in file.chunks():
                sys.stdout.buffer.write(chunk)
    sys.stdout.buffer.flush()


def _destination(name: str, target: str) -> Location:
    warn_of_unexpanded(target)
    location = locate(target)
    found = fs.find(location)
    is_directory = target.endswith(location.syntax.separators) or (found and found.is_directory)
    return location.child(name) if is_directory else location


@click.command()
@click.argument("source")
@click.argument("target")
@click.option("-r", "--recursive", is_flag=True, help="Copy a directory and all that it holds.")
@options.force
@options.storage
def cp(source: str, target: str, recursive: bool, force: bool) -> None:
    """Copy a file, a checkpoint or a directory between stores.

    Given a checkpoint's prefix, it copies all its files, the commit record last. If TARGET is a directory or ends in
    a slash, the copy goes inside it.

    \b
    Examples:
      tensorenv cp run/ckpt-200 s3://bucket/best
      tensorenv cp -r gs://bucket/run ./run
    """
    location = locate(source).absolute()
    found = fs.find(location)
    if found and found.is_directory and not recursive:
        raise click.UsageError(f"{location} is a directory: add -r, or give a checkpoint's prefix")
    with output.progress_bar("copying") as bar:
        if found:
            copy = copying.copy_tree if found.is_directory else copying.copy_file
            return copy(location, _destination(location.name, target), force, bar)

        def copy_checkpoint() -> None:
            with open_reader(location) as reader:
                copying.copy_checkpoint(reader, _destination(reader.location.name, target), force, bar)

        rereading(copy_checkpoint)
