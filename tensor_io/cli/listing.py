"""Implements the commands that only read files: `tensorenv ls`, `du` and `cat`."""

from __future__ import annotations

import datetime
import sys

import click

from filesystems import gfile
from filesystems import internal as fs
from filesystems.internal import FileStat, RandomAccessFile, format_size, locate

from ..tools.as_files import selection
from . import options, output
from .output import Cell, plural

_NOTHING = FileStat(0, 0, False)  # for a dangling link
_DIRECTORY = FileStat(0, 0, True)


def _entries(path: str, recursive: bool) -> dict[str, FileStat]:
    location = locate(path)
    if fs.find(location) is None and (matches := gfile.glob(path, recursive=recursive)):
        return {str(locate(match)): fs.find(locate(match)) or _NOTHING for match in matches}
    if not (found := fs.stat(location)).is_directory:
        return {str(location): found}
    if recursive:
        files, directories, _ = fs.scan(location, fs.never)
    else:
        listing = fs.list_dir(location)
        files, directories = fs.with_stats(location, listing), list(listing.directories)
    return {name + "/": _DIRECTORY for name in directories} | files


@click.command()
@click.argument("path", type=options.path, default=".")
@click.option("-r", "-R", "--recursive", is_flag=True, help="List all levels; in a pattern, let ** cross them.")
@options.as_json
@options.storage
def ls(path: str, recursive: bool, as_json: bool) -> None:
    """List a directory, or what a pattern matches.

    \b
    Examples:
      tensorenv ls -r s3://bucket/runs
      tensorenv ls 'gs://bucket/runs/*/checkpoint' --json
    """
    entries = sorted(_entries(path, recursive).items(), key=lambda entry: output.natural_order(entry[0]))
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
@click.argument("paths", type=options.path, nargs=-1)
@options.as_json
@options.storage
def du(paths: tuple[str, ...], as_json: bool) -> None:
    """Add up the sizes of directories, checkpoints and files.

    \b
    Examples:
      tensorenv du s3://bucket/run/ckpt-200
      tensorenv du 's3://bucket/runs/*'
    """
    items = selection.select(paths or ["."], "measure", follow_links=True).items
    wholes = [item._replace(parts=(*item.borrowed, *item.parts)) for item in items]
    sizes = {str(item.location): [size for _, size in item.files()] for item in wholes}
    names = sorted(sizes, key=output.natural_order)
    if as_json:
        return output.print_json([{"path": n, "nbytes": sum(sizes[n]), "files": len(sizes[n])} for n in names])
    rows = [(name, sizes[name]) for name in names]
    if len(rows) > 1:
        rows.append(("total", [size for name in names for size in sizes[name]]))
    output.table([], [[format_size(sum(each)), plural(len(each), "file"), name] for name, each in rows], right=[0, 1])


@click.command()
@click.argument("paths", type=options.path, nargs=-1, required=True)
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
