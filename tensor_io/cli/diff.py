"""Implements `tensorenv diff`, which prints the report of `tools.diff`, and returns whether anything differs."""

from __future__ import annotations

import math
from typing import Any

import click

from filesystems.errors import UnimplementedError
from filesystems.internal import described

from ..core.notices import some
from ..read.catalog import Catalog, Names
from ..storage.resolve import on_one_commit
from ..tools.diff import compare, selects_any
from . import options, output
from .output import Cell, number, plural, say


def _tolerance(context: click.Context, parameter: click.Parameter, value: float) -> float:
    if not 0 <= value < math.inf:  # nothing is beyond a tolerance of NaN
        raise click.BadParameter(f"{value} is not a finite number of at least 0")
    return value


def _describe_change(change: dict[str, Any]) -> str:
    cast = f"{' -> '.join(change['dtypes'])}, " if len(set(change["dtypes"])) > 1 else ""
    if change["differing"] is None:  # it has no array form
        return f"{cast}its stored bytes differ"
    largest = f", by up to {number(change['largest'])} at {change['at']}" if change["largest"] else ""
    return f"{cast}{change['differing']:,} of {plural(change['of'], 'value')}{largest}"


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--atol", "--tolerance", default=0.0, callback=_tolerance, help="Values this close are equal.")
@click.option("--rtol", default=0.0, callback=_tolerance, help="Adds this share of B's value to --atol.")
@options.name_filter
@options.plain_names
@options.as_json
@options.storage
def diff(a: str, b: str, atol: float, rtol: float, names: Names, plain_names: bool, as_json: bool) -> bool:
    """Compare two checkpoints, of any formats.

    It compares tensors, plain values, types, metadata and side files. NaN equals NaN. With a tolerance, a change of
    dtype alone is no difference. If it finds none, but could not read something, it exits with 2.

    \b
    Examples:
      tensorenv diff run/ckpt-100 run/ckpt-200
      tensorenv diff model.safetensors half.safetensors --rtol 1e-3 --atol 1e-5
    """
    first, second = on_one_commit([a, b])
    with Catalog(first, plain_names=plain_names) as old, Catalog(second, plain_names=plain_names) as new:
        if names and not any(selects_any(catalog, names) for catalog in (old, new)):
            raise click.UsageError("--filter matches no tensor in either checkpoint")
        with output.progress_bar("comparing") as bar:
            report = compare(old, new, names, atol, rtol, bar)
    rows: list[list[Cell]] = [[("removed", "red"), name, ""] for name in report["removed"]]
    rows += [[("added", "green"), name, ""] for name in report["added"]]
    for each in report["reshaped"]:
        rows.append([("reshaped", "magenta"), each["name"], " -> ".join(str(list(shape)) for shape in each["shapes"])])
    rows += [[("changed", "yellow"), each["name"], _describe_change(each)] for each in report["changed"]]
    for key, label in {"values": "", "types": "type of ", "metadata": "metadata ", "files": "file "}.items():
        for each in report[key]:
            change = " -> ".join(text[:80] for text in each["values"])
            rows.append([("changed", "yellow"), label + each["name"], change])
    unread = report["not_compared"]
    if as_json:
        output.print_json({"differs": bool(rows), **report})
    else:
        output.table([], rows + [[("skipped", "dim"), name, "it cannot be read"] for name in unread])
        say(f"{plural(len(rows), 'difference')}, {plural(report['same'], 'tensor')} the same", "bold")
    if unread and not rows:
        cause = f"the rest is the same, but {some(unread)} cannot be read: use --filter, or convert both first"
        raise described(UnimplementedError(cause), "compare", old.path, new.path)
    return bool(rows)
