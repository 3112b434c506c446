"""Implements `tensorenv check`, which prints the findings of `tools.store_check`."""

from __future__ import annotations

import contextlib

import click

from filesystems.internal import locate

from ..tools.store_check import Finding, check_store
from . import options, output
from .output import say


def _print(finding: Finding) -> None:
    if finding.holds:
        verdict = ("holds", "green")
    elif finding.needed:
        verdict = ("FAILS", "red")
    else:
        verdict = ("lacks", "yellow")
    output.table([], [[verdict, finding.guarantee + (f": {finding.cause}" if finding.cause else "")]])


@click.command()
@click.argument("url", type=options.path)
@options.as_json
@options.storage
def check(url: str, as_json: bool) -> bool:
    """Try each guarantee on a store, and say whether a save there would be safe.

    It works in a new directory below URL, sends about 35 MB, and removes it all again.

    \b
    Examples:
      tensorenv check s3://bucket/team
      tensorenv check /mnt/shared --json
    """
    location, findings = locate(url), []
    with contextlib.closing(check_store(location)) as trying:
        for finding in trying:
            findings.append(finding)
            if not as_json:
                _print(finding)
    is_safe = all(finding.holds for finding in findings if finding.needed)
    if as_json:
        output.print_json({"url": str(location), "safe": is_safe, "guarantees": [each._asdict() for each in findings]})
    else:
        say(f"a save to {location} would {'be' if is_safe else 'NOT be'} safe", "bold")
    return not is_safe
