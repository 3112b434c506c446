"""Implements `tensorenv verify`, for a checkpoint or a whole run. It returns whether it has found a fault."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import click

from filesystems.errors import DataLossError, FailedPreconditionError, NotFoundError
from filesystems.internal import Location, locate_expanded

from ..core.limits import LimitError
from ..read import verifying
from ..storage.run_index import latest
from ..storage.run_index.scanning import run_at
from ..storage.run_index.steps import Run
from . import options, output
from .output import plural, say


def _print_report(report: verifying.VerifyReport) -> None:
    counts = [f"{plural(len(report.verified), 'tensor')} verified"]
    others = {
        "without a checksum": [name for name in report.unverified if name not in report.unread],
        "damaged": report.damaged,
        "not finite": report.non_finite,
        "not read": report.unread,
    }
    counts += [f"{len(names):,} {label}" for label, names in others.items() if names]
    fault = "DAMAGED" if report.damaged or report.error else "NOT FINITE" if report.non_finite else "NOT READ"
    output.table([], [[("ok", "green") if report else (fault, "red"), f"{report.path}: {', '.join(counts)}"]])
    causes = [report.error, *report.damaged.values(), *report.non_finite.values(), *report.unread.values()]
    for message in filter(None, causes):
        say(f"  {message}")


def _losses(directory: Location, run: Run) -> Iterator[tuple[Location, str]]:
    """What is wrong with a run beyond the bytes of the steps that it still has."""
    for name in sorted(run.orphans.intersection(run.in_state_file)):
        yield directory.child(name), f"open {directory.child(name)}: its index is missing"
    for pinned in sorted(run.pinned.difference(step.number for step in run.steps)):
        yield directory, f"step {pinned} is gone, though it is pinned"
    for sign in latest.unfinished_after(run, run.steps[-1]):
        yield directory, sign
    if run.metadata_fault:
        yield directory, str(run.metadata_fault)
    if not run.orphans.isdisjoint(run.in_state_file[-1:]):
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
    run = run_at(locate_expanded(path))
    reports = []
    first_non_finite = None
    checkpoints = [(step.number, step.location) for step in run.steps] if run else [(None, locate_expanded(path))]
    for step, location in checkpoints:
        try:
            with output.progress_bar(f"verifying {location.name}") as bar:
                report = verifying.verify(location, finite=finite, progress=bar)
                reports.append(report)
        except NotFoundError:
            if not run:
                raise
            continue  # pruned meanwhile
        if report.non_finite and first_non_finite is None:
            first_non_finite = step
        if not as_json:
            _print_report(report)
    for place, fault in _losses(locate_expanded(path), run) if run else ():
        reports.append(verifying.VerifyReport(str(place), [], [], {}, fault))
        if not as_json:
            _print_report(reports[-1])
    if as_json:
        summary = {"ok": all(reports)} | ({"first_non_finite_step": first_non_finite} if run and finite else {})
        output.print_json(summary | {"checkpoints": [{"ok": each.ok, **dataclasses.asdict(each)} for each in reports]})
    elif first_non_finite is not None:
        say(f"step {first_non_finite} is the first with NaN or Inf", "bold")
    return not all(reports)
