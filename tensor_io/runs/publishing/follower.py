"""Implements `Follower`, which keeps a live model at a run's newest version."""

from __future__ import annotations

import threading
from collections.abc import Hashable, MutableMapping
from typing import Any, SupportsIndex, Unpack

from filesystems.errors import DataLossError, InvalidArgumentError, NotFoundError, ReplacedError
from filesystems.internal import PathArg, described, locate_expanded, reporting, require_meant, rereading

from ...core import structure
from ...formats.bundle.patch import Link, sequence_in
from ...frameworks import adapters, objects
from ...read.catalog import Catalog
from ...read.into.filling import load_into
from ...read.options import LoadKeywords, LoadOptions
from ...storage.run_index import latest
from ...storage.run_index.scanning import RunIndex
from ...storage.run_index.steps import Step
from .. import tiers
from .catching_up import CatchUp, Mark


class Follower:
    """Keeps a live model at the newest version that a `Publisher` has published, or at a run's newest step.

    `load_options` are those of `load`: `into` is the model, and `subtree` its place in a training state. Creating a
    follower touches nothing.

    Attributes:
        step: the one that the model has; None before the first, and after a poll that was interrupted in its change.
    """

    def __init__(self, url: PathArg, **load_options: Unpack[LoadKeywords]) -> None:
        self._directory = locate_expanded(url).absolute()
        with reporting("follow", self._directory):
            require_meant(url)
            self._options = LoadOptions.of(load_options)
            if not self._options.verify:
                raise InvalidArgumentError("a follower always verifies")
            if not _changes_in_place(self._options.into):
                cause = f"into is {type(self._options.into).__name__}, which cannot be changed in place"
                raise InvalidArgumentError(f"{cause}: give a module, or a dict or a list that holds the arrays")
        self._index = RunIndex(self._directory)
        self._polling = threading.Lock()
        self._forget()

    def _forget(self) -> None:
        self.step: int | None = None
        self._held: Link | None = None
        self._record: object = None  # the version of that step's record
        self._marks: dict[Hashable, Mark] = {}

    def poll(self, step: SupportsIndex | None = None) -> int | None:
        """Brings the model to the newest version, or to that `step`. Gives its number, or None if nothing is new.

        It verifies all that it needs before it changes anything. So after DATA_LOSS or an outage, which it raises, the
        model is still wholly the version that `self.step` names.
        """
        with self._polling:
            return rereading(lambda: self._poll(step))

    def _poll(self, number: SupportsIndex | None) -> int | None:
        step, record = self._find(number)
        if step is None or record == self._record:
            return None
        try:
            self._load(step)
        except (DataLossError, NotFoundError) as error:
            if self._find(number)[1] == record:
                raise
            raise described(
                ReplacedError("a newer version came while it was read"), "follow", self._directory
            ) from error
        self.step, self._record = step.number, record
        return step.number

    def _find(self, number: SupportsIndex | None) -> tuple[Step | None, object]:
        """The step to go to, and a value that differs whenever its record does."""
        run = self._index.scan()
        with reporting("follow", self._directory):
            if number is not None:
                step = run.find(number)
            elif steps := tiers.resumable(run):
                step = steps[-1]
                latest.require_latest(run, step)
            else:
                return None, None
        details = run.details([step])[step]
        return step, (step.name, details.sequence, details.version)

    def _load(self, step: Step) -> None:
        options = self._options
        names = {"plain_names": options.plain_names, "optimizer_slots": options.optimizer_slots}
        with Catalog(step.directory.child(step.record), framework=options.framework, **names) as catalog:
            catalog.reader.take_versions(self._index.last_listing.stats or {})
            catch_up = CatchUp(catalog.reader, self._held, self._marks)

            def begin_change() -> None:
                self._forget()
                catch_up.apply()

            state = load_into(catalog, options, set(), begin_change, catch_up.leave_out_proved)
            catch_up.finish()
            sequence = sequence_in(catalog.reader.extras) or 0
        _moved_into(options.into, state)
        self._held, self._marks = Link(step.name, sequence), catch_up.marks

    def __repr__(self) -> str:
        return f"Follower({str(self._directory)!r})"


def _changes_in_place(value: Any) -> bool:
    """Whether a load into it leaves the result where its owner sees it, with the help of `_moved_into`."""
    if isinstance(value, MutableMapping | list):
        return True
    if holder := objects.holder_of(value):
        return holder.order is not None
    if framework := adapters.of(value):
        return framework.identity(value) is not None
    items = [] if structure.is_plain(value) else list(structure.children(value) or ())
    return bool(items) and all(_changes_in_place(item) for _, item in items)


def _moved_into(old: Any, new: Any) -> Any:
    """Puts what a load has made anew, such as plain values and JAX's arrays, into the caller's own dicts and lists."""
    if old is new or type(old) is not type(new) or (items := structure.children(new)) is None:
        return new
    own = dict(structure.children(old) or ())
    moved = {key: _moved_into(own[key], item) if key in own else item for key, item in items}
    if isinstance(old, MutableMapping):
        old.update(moved)
    elif isinstance(old, list):
        old[:] = moved.values()
    elif moved.keys() != own.keys() or any(moved[key] is not own[key] for key in own):
        return structure.rebuilt(new, moved)
    return old
