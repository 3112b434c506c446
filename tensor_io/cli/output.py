"""Printing. Whatever came from a file goes through `printable` first, and no text is ever read as markup."""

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

from filesystems.internal import Progress, printable

Cell = str | tuple[str, str]  # text, or text and its colour


def paint(text: str, colour: str) -> str:
    if not colour or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return click.style(text, **{colour: True}) if colour in ("bold", "dim") else click.style(text, fg=colour)


def say(text: str = "", colour: str = "", *, err: bool = False) -> None:
    click.echo(paint(printable(text), colour), err=err)


def can_show(characters: str) -> bool:
    return (
        characters.encode(sys.stdout.encoding or "ascii", "ignore").decode(sys.stdout.encoding or "ascii") == characters
    )


def table(heading: Sequence[str], rows: Sequence[Sequence[Cell]], right: Sequence[int] = ()) -> None:
    """One line a row, never wrapped or cut, so that it can be searched. `right` lists the columns of numbers."""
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
    """Strict JSON has no NaN and no bytes; they become text."""
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    return repr(value) if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)) else value


def print_json(value: Any) -> None:
    click.echo(json.dumps(jsonable(value), indent=2).replace("\x7f", "\\u007f"))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def natural_order(name: str) -> list[Any]:
    """Puts layer 2 before layer 10."""
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """On stderr, and only if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    import rich.console
    import rich.progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    console = rich.console.Console(stderr=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(printable(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
