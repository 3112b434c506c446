"""Tries a store's guarantees, to tell whether a save there would be safe. It serves `tensorenv check`."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from filesystems import internal as fs
from filesystems.errors import NotFoundError, OpError, UnauthenticatedError
from filesystems.internal import Location, Trial, classify, expect, new_token, reporting, trials_for

from ..core.notices import warn
from ..read.load import load
from ..write.saving import save

# These say nothing about the store's guarantees.
_CANNOT_TELL = (ConnectionError, TimeoutError, UnauthenticatedError)


class Finding(NamedTuple):
    """The outcome of trying one guarantee."""

    guarantee: str
    holds: bool
    needed: bool  # for a safe save
    cause: str | None  # why it does not hold


def _save_and_replace(name: Location) -> None:
    for location in (name, name.plus(".safetensors")):
        for step in (1, 2):
            save(location.url, {"weights": np.full(1000, step)})
            expect((load(location.url)["weights"] == step).all(), "a load did not give what was last saved")


def _finding(trial: Trial, location: Location) -> Finding:
    try:
        trial.run(location)
    except OSError as error:
        if isinstance(ours := classify(error), _CANNOT_TELL):
            raise
        return Finding(trial.guarantee, False, trial.is_needed, ours.strerror or ours.message)
    return Finding(trial.guarantee, True, trial.is_needed, None)


def _clear_up(scratch: Location, new_parents: list[Location]) -> None:
    with contextlib.suppress(OpError):  # by name, for credentials that may not list
        fs.discard(scratch.child("0"))
    with contextlib.suppress(NotFoundError):
        fs.TreeRemoval().run(scratch)
    while new_parents:
        fs.remove_if_empty(new_parents.pop(0))


def check_store(directory: Location) -> Generator[Finding]:
    """Tries each guarantee, and yields a finding for it.

    Works in a new directory within `directory`, and removes that, with any parents that it has made.
    """
    scratch = directory.child(f"tensorenv-check-{new_token()}")
    first, *others = [*trials_for(directory), Trial("a checkpoint is saved and replaced", _save_and_replace, True)]

    def begin(file: Location) -> None:
        if directory.backend.guarantees.real_directories:
            fs.create_dirs(scratch)
        first.run(file)

    with reporting("check", directory):
        directory.require_intact_url()
        new_parents = fs.missing_directories(directory)  # a wrong address, bucket or option shows here
        if new_parents and new_parents[-1].is_root and directory.backend.guarantees.writable:
            raise NotFoundError("no such bucket")
        try:
            basics = _finding(first._replace(run=begin), scratch.child("0"))
            yield basics
            if basics.holds:
                for number, trial in enumerate(others, start=1):
                    yield _finding(trial, scratch.child(str(number)))
                yield _finding(
                    Trial("a directory is removed", lambda _: _clear_up(scratch, new_parents), True), scratch
                )
        finally:
            try:
                if directory.backend.guarantees.writable:
                    _clear_up(scratch, new_parents)
            except OpError as error:
                warn(f"{scratch} may be left behind: {error.strerror}")
