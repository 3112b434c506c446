"""Implements `tensorenv inspect`, which shows a checkpoint's tensors or a run's steps, as text, JSON or a page."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable
from importlib import resources
from typing import Any

import click

import filesystems
from filesystems import internal as fs
from filesystems.errors import AlreadyExistsError
from filesystems.internal import Meter, format_size, locate_expanded, printable

from ..core.notices import some, warn
from ..read.catalog import Catalog, Names
from ..read.streaming import Streams
from ..read.values import is_numeric
from ..runs.retention import retention_of
from ..storage.inventory import leftovers_in
from ..storage.run_index.scanning import run_at
from ..storage.run_index.steps import Run
from ..tools import analysis
from . import folding, options, output
from .output import Cell, number, plural, say

_LONGEST_VALUE = 200
_MOST_VALUES = 20


def _statistics(catalog: Catalog, names: list[str]) -> dict[str, analysis.Statistics]:
    reader = catalog.reader
    stored = {name: catalog.keys[name] for name in names if is_numeric(reader.specs[catalog.keys[name]].dtype)}
    if unknown := [name for name in names if catalog.spec(name).dtype.needs_upgrade]:
        warn(f"{catalog.path}: the statistics of {some(unknown)} need a later ml_dtypes")
    streams = Streams(reader, stored.values())
    found = {}
    with output.progress_bar("reading") as bar, Meter(bar, sum(catalog.spec(name).nbytes for name in stored)) as meter:
        for name, key in stored.items():
            found[name] = analysis.statistics(streams, key, reader.specs[key].dtype)
            meter.add(reader.specs[key].nbytes)
    return found


def _report(catalog: Catalog, names: list[str], stats: dict[str, analysis.Statistics]) -> dict[str, Any]:
    tensors = [catalog.info(name)._asdict() for name in names]
    for tensor in tensors:
        if tensor["name"] in stats:
            tensor["stats"] = dataclasses.asdict(stats[tensor["name"]])
    return {
        "path": catalog.path,
        "format": catalog.reader.format,
        "parameters": sum(math.prod(tensor["shape"]) for tensor in tensors),
        "nbytes": sum(tensor["nbytes"] for tensor in tensors),
        "metadata": catalog.metadata(),
        "values": catalog.plain_values(),
        "files": {name: catalog.files.size(name) for name in catalog.files},
        "tensors": tensors,
    }


def _statistics_cells(found: analysis.Statistics | None) -> list[Cell]:
    if found is None:
        return [""] * 7
    levels = " ▁▂▃▄▅▆▇█" if output.can_show("▁█") else " .:-=+*#@"
    bars = "".join(levels[math.ceil(8 * count / max(found.histogram))] for count in found.histogram)
    counts = [(f"{count:,}", "red" if count else "dim") for count in (found.nan, found.inf)]
    return [*map(number, (found.min, found.max, found.mean, found.std)), *counts, (bars, "cyan")]


def _print_tensors(root: folding.Node, as_tree: bool, stats: dict[str, analysis.Statistics] | None) -> None:
    guides = ("├─ ", "└─ ", "│  ", "   ") if output.can_show("├─└│") else ("|- ", "`- ", "|  ", "   ")
    rows = []
    for label, node, count in folding.tree_rows(root, guides) if as_tree else folding.flat_rows(root):
        info = node.info
        row: list[Cell] = [
            (label, "" if info else "bold"),
            (f"x{count}" if count > 1 else "", "magenta"),
            (info.dtype if info else "", "cyan"),
            str(list(info.shape)) if info else "",
            f"{node.values * count:,}",
            format_size(node.nbytes * count),
        ]
        rows.append(row if stats is None else row + _statistics_cells(stats.get(info.name) if info else None))
    heading = ["name", "", "dtype", "shape", "parameters", "size"]
    if stats is not None:
        heading += ["min", "max", "mean", "std", "NaN", "Inf", "histogram"]
    output.table(heading, rows, right=range(4, 12))


def _print_values(title: str, values: dict[Any, Any], show: Callable[[Any], str] = repr) -> None:
    if values:
        say()
        rows: list[list[Cell]] = [[str(key), show(values[key])[:_LONGEST_VALUE]] for key in list(values)[:_MOST_VALUES]]
        if left := len(values) - len(rows):
            rows.append([f"... and {left:,} more", ("see --json", "dim")])
        output.table([title, ""], rows)


def _steps(run: Run) -> list[dict[str, Any]]:
    if run.metadata_fault:
        warn(f"{run.metadata_fault}; so no pin or added metric shows")
    best = retention_of(run, {}).best(run)
    return [
        {
            "step": step.number,
            "path": str(step.location),
            "nbytes": details.nbytes,
            "metrics": run.metrics(step),
            "damage": details.damage,
            "best": step is best,
            "pinned": step.number in run.pinned,
            "patch": bool(details.needs),
        }
        for step, details in run.details(run.steps).items()
    ]


def _print_run(path: str, run: Run, as_json: bool) -> None:
    steps = _steps(run)
    leftovers = leftovers_in(run.directory, set(run.listing.files))
    if as_json:
        return output.print_json({"path": path, "steps": steps, "leftovers": leftovers})
    metrics = list({name: None for facts in steps for name in facts["metrics"]})
    size = format_size(sum(facts["nbytes"] for facts in steps))
    say(f"{path}: a run of {plural(len(steps), 'step')}, {size}", "bold")
    rows: list[list[Cell]] = []
    for name, facts in zip(run.names, steps, strict=True):
        marks = ["damaged"] if facts["damage"] else ["latest"] if facts is steps[-1] else []
        marks += [mark for mark in ("best", "pinned", "patch") if facts[mark]]
        scores = [number(facts["metrics"].get(metric)) for metric in metrics]
        remark = (", ".join(marks), "red" if facts["damage"] else "green")
        rows.append([str(facts["step"]), name, format_size(facts["nbytes"]), *scores, remark])
    output.table(["step", "name", "size", *map(printable, metrics), ""], rows, right=[0, *range(2, 3 + len(metrics))])
    if leftovers:
        amount = f"{format_size(sum(leftovers.values()))} in {plural(len(leftovers), 'file')}"
        say(f"{amount} left by saves that have crashed, or are running; the next save clears a crashed one's", "yellow")


def _write_page(report: dict[str, Any], path: str, force: bool) -> None:
    data = json.dumps(output.jsonable(report)).replace("<", "\\u003c")  # nothing in it can end the script element
    page = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    with filesystems.atomic_write(path, overwrite=force) as file:
        file.write(page.replace("REPORT_JSON", data).encode())


@click.command()
@click.argument("path")
@click.option("--tree", is_flag=True, help="Show a tree, with totals for each branch.")
@click.option("--no-fold", is_flag=True, help="List each of a run of like layers.")
@click.option("--stats", is_flag=True, help="Read the values: range, mean, deviation, NaN, Inf and a histogram.")
@click.option(
    "--html", metavar="FILE", help="Write a self-contained page with a size map, histograms and a run's metrics."
)
@options.name_filter
@options.plain_names
@options.force
@options.as_json
@options.storage
def inspect(
    path: str,
    tree: bool,
    no_fold: bool,
    stats: bool,
    html: str | None,
    names: Names,
    plain_names: bool,
    force: bool,
    as_json: bool,
) -> None:
    """List a checkpoint's tensors, or a run's steps.

    For a run's directory, any option about tensors shows its latest step.

    \b
    Examples:
      tensorenv inspect model.safetensors --tree
      tensorenv inspect s3://bucket/run
      tensorenv inspect run/ckpt-200 --stats --filter attention
      tensorenv inspect saved_model/ --plain-names --html model.html
    """
    is_about_tensors = tree or no_fold or stats or html or names or plain_names
    if not is_about_tensors and (run := run_at(locate_expanded(path), even_if_only_begun=True)):
        return _print_run(str(locate_expanded(path)), run, as_json)
    if html and not force and fs.find(locate_expanded(html)):
        raise AlreadyExistsError(f"{locate_expanded(html)} exists")
    with Catalog(path, plain_names=plain_names) as catalog:
        selected = catalog.select(names)
        found = _statistics(catalog, selected) if stats or html else {}
        report = _report(catalog, selected, found)
        root = None if as_json or html else folding.build_tree(map(catalog.info, selected), not (no_fold or stats))
    if html:
        run = run_at(locate_expanded(path))
        _write_page(report | {"steps": _steps(run) if run else []}, html, force)
    if as_json:
        return output.print_json(report)
    count = plural(len(selected), "tensor") + (f" of {len(catalog.keys):,}" if names else "")
    totals = f"{count}, {plural(report['parameters'], 'parameter')}, {format_size(report['nbytes'])}"
    say(f"{catalog.path}: {catalog.reader.format}, {totals}", "bold")
    if root is None:
        return say(f"wrote {locate_expanded(html or '')}")
    _print_tensors(root, tree, found if stats else None)
    if not names:  # a filter asks about tensors alone
        _print_values("value", report["values"])
        _print_values("metadata", report["metadata"])
        _print_values("side file", report["files"], format_size)
