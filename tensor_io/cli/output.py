"""Prints the commands' lines, tables, JSON and progress bars.

Whatever came from a file goes through `printable` first, and no text is ever read as markup.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click
from rich.cells import cell_len

from filesystems.internal import Bar, Progress, printable

Cell = str | tuple[str, str]  # text, or text and its colour


def paint(text: str, colour: str) -> str:
    """Gives the text in a colour, or "bold" or "dim", unless the environment turns colours off."""
    if not colour or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return click.style(text, **{colour: True}) if colour in ("bold", "dim") else click.style(text, fg=colour)


def say(text: str = "", colour: str = "", *, err: bool = False) -> None:
    """Prints one line, made printable, to stdout or with `err` to stderr."""
    click.echo(paint(printable(text), colour), err=err)


def can_show(characters: str) -> bool:
    """Tells whether the encoding of stdout has all these characters."""
    return (
        characters.encode(sys.stdout.encoding or "ascii", "ignore").decode(sys.stdout.encoding or "ascii") == characters
    )


def table(heading: Sequence[str], rows: Sequence[Sequence[Cell]], right: Sequence[int] = ()) -> None:
    """Prints aligned columns.

    `right` lists the columns of numbers. A row is one line, never wrapped or cut, so that it can be searched.
    """
    lines = [
        [(printable(cell), "") if isinstance(cell, str) else (printable(cell[0]), cell[1]) for cell in row]
        for row in rows
    ]
    if heading:
        lines.insert(0, [(title, "bold") for title in heading])
    widths = [min(max(cell_len(text) for text, _ in column), 100) for column in zip(*lines, strict=True)]

    def render(line: list[tuple[str, str]]) -> str:
        cells = []
        for number, (text, colour) in enumerate(line):
            gap = " " * (widths[number] - cell_len(text))
            colour = colour if text else ""
            cells.append(gap + paint(text, colour) if number in right else paint(text, colour) + gap)
        return "  ".join(cells).rstrip()

    if lines:
        click.echo("\n".join(map(render, lines)))


def jsonable(value: Any) -> Any:
    """Gives a value that strict JSON can hold: bytes, NaN and Inf become text, as do all keys."""
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    return repr(value) if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)) else value


def print_json(value: Any) -> None:
    """Prints a value as strict, indented JSON in ASCII."""
    click.echo(json.dumps(jsonable(value), indent=2).replace("\x7f", "\\u007f"))


def plural(count: int, noun: str) -> str:
    """Gives a count with its noun, such as "1 file" or "1,024 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float | None) -> str:
    """Gives a number with four significant digits, or nothing for None."""
    return "" if value is None else f"{value:.4g}"


def natural_order(name: str) -> list[Any]:
    """Gives a sort key that puts layer 2 before layer 10."""
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Shows a bar on stderr, and gives the `progress` callback for it. It gives None unless that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    bar = Bar(label)
    bar.draw()  # the label shows while the total is still unknown
    try:
        yield bar
    finally:
        bar.erase()
