"""`tensorenv diff` and `tensorenv verify`. Each returns whether it found something."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import click
import numpy as np

from filesystems.errors import DataLossError, FailedPreconditionError, NotFoundError
from filesystems.internal import Location, Meter, locate

from ..core.limits import LimitError
from ..read import verifying
from ..read.catalog import Catalog, Names
from ..read.streaming import Streams
from ..storage import latest
from ..storage.scanning import run_at
from ..storage.steps import Run
from ..tools import analysis
from . import options, output
from .output import Cell, number, plural, say

_ABSENT = "(absent)"


def _compare_values(a: Catalog, b: Catalog, names: list[str], atol: float, rtol: float) -> list[dict[str, Any]]:
    """The tensors that changed, the largest difference first."""
    old_values, new_values = (Streams(catalog.reader, map(catalog.key, names)) for catalog in (a, b))
    changed: list[dict[str, Any]] = []
    with output.progress_bar("comparing") as bar, Meter(bar, sum(a.spec(name).nbytes for name in names)) as meter:
        for name in names:
            old, new = a.spec(name), b.spec(name)
            if old.dtype is not new.dtype:  # or their bits can be compared
                for catalog, spec in ((a, old), (b, new)):
                    catalog.require_types([name], [spec.dtype])
            chunks = old_values.chunks(a.key(name)), new_values.chunks(b.key(name))
            found = analysis.difference(*chunks, (old.dtype, new.dtype), atol, rtol)
            # With a tolerance, the question is about values, and a cast is no difference.
            if found.count or (old.dtype.plain is not new.dtype.plain and not (atol or rtol)):
                at = None if found.at is None else list(map(int, np.unravel_index(found.at, old.shape)))
                change = {"name": name, "dtypes": [old.dtype.name, new.dtype.name], "differing": found.count}
                changed.append(change | {"of": math.prod(old.shape), "largest": found.largest, "at": at})
            meter.add(old.nbytes)
    return sorted(changed, key=lambda change: -(change["largest"] or 0))


def _compare(a: Catalog, b: Catalog, names: Names, atol: float, rtol: float) -> dict[str, Any]:
    in_a, in_b = a.select(names), b.select(names)
    if names and not in_a and not in_b:
        raise click.UsageError("--filter matches no tensor in either checkpoint")
    shared = [name for name in in_a if name in b.keys]
    alike = [name for name in shared if a.info(name).shape == b.info(name).shape]
    readable = [name for name in alike if all(catalog.spec(name).dtype.has_values for catalog in (a, b))]
    changed = _compare_values(a, b, readable, atol, rtol)
    old, new = ({} if names else {name: repr(v) for name, v in catalog.plain_values().items()} for catalog in (a, b))
    values = {name: [old.get(name, _ABSENT), new.get(name, _ABSENT)] for name in old | new}
    shapes = {name: [a.info(name).shape, b.info(name).shape] for name in shared}
    return {
        "removed": [name for name in in_a if name not in b.keys],
        "added": [name for name in in_b if name not in a.keys],
        "reshaped": [{"name": name, "shapes": pair} for name, pair in shapes.items() if len(set(pair)) > 1],
        "changed": changed,
        "values": [{"name": name, "values": pair} for name, pair in values.items() if len(set(pair)) > 1],
        "same": len(readable) - len(changed),
        "not_compared": sorted({*alike} - {*readable}),
    }


def _describe_change(change: dict[str, Any]) -> str:
    cast = f"{' -> '.join(change['dtypes'])}, " if len(set(change["dtypes"])) > 1 else ""
    largest = f", by up to {number(change['largest'])} at {change['at']}" if change["largest"] else ""
    return f"{cast}{change['differing']:,} of {plural(change['of'], 'value')}{largest}"


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--atol", "--tolerance", type=click.FloatRange(min=0), default=0.0, help="Values this close are equal.")
@click.option("--rtol", type=click.FloatRange(min=0), default=0.0, help="Adds this share of B's value to --atol.")
@options.name_filter
@options.plain_names
@options.as_json
@options.storage
def diff(a: str, b: str, atol: float, rtol: float, names: Names, plain_names: bool, as_json: bool) -> bool:
    """Compare two checkpoints, of any formats.

    NaN equals NaN. With a tolerance, a change of dtype alone is no difference. Metadata and side files are
    not compared.

    \b
    Examples:
      tensorenv diff run/ckpt-100 run/ckpt-200
      tensorenv diff model.safetensors half.safetensors --rtol 1e-3 --atol 1e-5
    """
    with Catalog(a, plain_names=plain_names) as old, Catalog(b, plain_names=plain_names) as new:
        report = _compare(old, new, names, atol, rtol)
    rows: list[list[Cell]] = [[("removed", "red"), name, ""] for name in report["removed"]]
    rows += [[("added", "green"), name, ""] for name in report["added"]]
    for each in report["reshaped"]:
        rows.append([("reshaped", "magenta"), each["name"], " -> ".join(str(list(shape)) for shape in each["shapes"])])
    rows += [[("changed", "yellow"), each["name"], _describe_change(each)] for each in report["changed"]]
    for each in report["values"]:
        rows.append([("changed", "yellow"), each["name"], " -> ".join(text[:80] for text in each["values"])])
    if as_json:
        output.print_json({"differs": bool(rows), **report})
    else:
        output.table([], rows + [[("skipped", "dim"), name, "it has no array form"] for name in report["not_compared"]])
        say(f"{plural(len(rows), 'difference')}, {plural(report['same'], 'tensor')} the same", "bold")
    return bool(rows)


def _print_report(report: verifying.VerifyReport) -> None:
    counts = [f"{plural(len(report.verified), 'tensor')} verified"]
    others = {"without a checksum": report.unverified, "damaged": report.damaged, "not finite": report.non_finite}
    counts += [f"{len(names):,} {label}" for label, names in others.items() if names]
    fault = "DAMAGED" if report.damaged or report.error else "NOT FINITE"
    output.table([], [[("ok", "green") if report else (fault, "red"), f"{report.path}: {', '.join(counts)}"]])
    for message in filter(None, [report.error, *report.damaged.values(), *report.non_finite.values()]):
        say(f"  {message}")


def _losses(directory: Location, run: Run) -> Iterator[tuple[Location, str]]:
    """What is wrong with a run beyond the bytes of the steps that it still has."""
    for name in sorted(run.orphans.intersection(run.pointed)):
        yield directory.child(name), f"open {directory.child(name)}: its index is missing"
    for pinned in sorted(run.pinned.difference(step.number for step in run.steps)):
        yield directory, f"step {pinned} is gone, though it is pinned"
    if run.notes_fault:
        yield directory, str(run.notes_fault)
    if not run.orphans.isdisjoint(run.pointed[-1:]):
        return  # the loss of its latest has been named
    try:
        latest.require_latest(run, latest.resumable(directory, run)[-1])
    except (DataLossError, FailedPreconditionError, LimitError, NotFoundError) as error:
        yield directory, error.message


@click.command()
@click.argument("path")
@click.option("--finite", is_flag=True, help="Also name the tensors that hold NaN or Inf.")
@options.as_json
@options.storage
def verify(path: str, finite: bool, as_json: bool) -> bool:
    """Check the checksums of a checkpoint, or of a whole run.

    \b
    Examples:
      tensorenv verify model.safetensors
      tensorenv verify gs://bucket/run --finite --json
    """
    run = run_at(locate(path))
    reports = []
    first_non_finite = None
    for step, location in [(step.number, step.location) for step in run.steps] if run else [(None, locate(path))]:
        try:
            with output.progress_bar(f"verifying {location.name}") as bar:
                reports.append(report := verifying.verify(location, finite=finite, progress=bar))
        except NotFoundError:
            if not run:
                raise
            continue  # pruned meanwhile
        if report.non_finite and first_non_finite is None:
            first_non_finite = step
        if not as_json:
            _print_report(report)
    for place, fault in _losses(locate(path), run) if run else ():
        reports.append(verifying.VerifyReport(str(place), [], [], {}, fault))
        if not as_json:
            _print_report(reports[-1])
    if as_json:
        summary = {"ok": all(reports)} | ({"first_non_finite_step": first_non_finite} if run and finite else {})
        output.print_json(summary | {"checkpoints": [{"ok": each.ok, **dataclasses.asdict(each)} for each in reports]})
    elif first_non_finite is not None:
        say(f"step {first_non_finite} is the first with NaN or Inf", "bold")
    return not all(reports)
