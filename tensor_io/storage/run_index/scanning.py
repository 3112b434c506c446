"""Looks at a run: one listing, the `checkpoint` file, its metadata, and as few records as the order needs."""

from __future__ import annotations

import contextlib

from filesystems import internal as fs
from filesystems.errors import DataLossError, InvalidArgumentError, MissingBucketError, OpError, UnimplementedError
from filesystems.internal import Listing, Location, parallel, reporting

from ... import formats
from ...core.limits import LimitError
from .. import records
from . import run_metadata, state_file
from .ordering import in_commit_order
from .steps import STEM, Details, Run, Step, is_step_name, number_in, open_details, record_of, stem_of

RECENT_STEPS = 8


class RunIndex:
    """Scans one run. Its only state is the last scan, which saves the next from reading the same records again."""

    def __init__(self, directory: Location) -> None:
        self.directory = directory
        self._last = Run(directory, Listing((), ()))

    @property
    def has_seen_files(self) -> bool:
        """Whether the last scan found any file, which shows that the directory exists."""
        return bool(self._last.listing.files)

    @property
    def last_listing(self) -> Listing:
        return self._last.listing

    def scan(self, *, thorough: bool = False, coming: str | None = None) -> Run:
        """The run as it is now. It has no steps if the directory has yet to be made.

        Unless `thorough`, it reads only the recent steps' records, provided that those bear out the `checkpoint`
        file. `coming` is the name of a step that was just saved, whose record is then read along with the listing.
        """
        while True:
            last = self._last
            run, early = _look(last, coming)
            before = dict(last.known)  # what need not be read again if its record has not changed
            if early and coming in run.candidates:
                before[run.candidates[coming]] = early
            if thorough or last.is_refuted or not _order_by_file(run, before, last):
                run.known = run.read(list(run.candidates.values()), before | run.known)
                run.recent = in_commit_order(run)
                run.steps = list(run.recent)
            self._last = run
            # A listing is no snapshot, and a step that went while we looked may have made way for a newer one. So
            # only what is absent twice in a row counts as absent.
            newly_absent = _absent(run) - _absent(last)
            if not newly_absent:
                return run


def run_at(location: Location, *, even_if_only_begun: bool = False) -> Run | None:
    """Scans a run thoroughly, or gives None if this is not the directory of one.

    With `even_if_only_begun`, a directory that has no step but has a first save's lock counts too.
    """
    if not fs.is_directory(location):
        return None
    run = RunIndex(location).scan(thorough=True)
    is_begun = not run.steps and any(is_step_name(fs.claimed_name(file) or "") for file in run.listing.files)
    return run if run.is_a_run or (even_if_only_begun and is_begun) else None


def list_run(directory: Location) -> Listing:
    """Lists a run's directory. That is empty if it has yet to save, but a place where it never could is an error."""
    with reporting("list", directory):
        try:
            return directory.backend.list_dir(directory.path)
        except MissingBucketError:
            raise
        except FileNotFoundError:
            fs.explain_link(directory)
            return Listing((), ())


def _look(last: Run, coming: str | None) -> tuple[Run, Details | None]:
    """A run whose steps have yet to be read and ordered, and the details of the `coming` one if they came at no cost.

    On a remote store, the files that the last scan leads us to expect share the listing's round trip.
    """
    directory = last.directory
    expected = last.listing.files if directory.is_remote else ()

    def read_state() -> state_file.State | state_file.Unreadable | None:
        with contextlib.suppress(PermissionError):  # some credentials get that for a file which is missing
            return state_file.read(directory)
        return None

    def read_coming(name: str) -> Details | None:
        with contextlib.suppress(DataLossError, InvalidArgumentError, LimitError, FileNotFoundError):
            return open_details(directory.child(name))
        return None

    listing, state, noted, early = parallel.together(
        directory,
        lambda: list_run(directory),
        lambda: read_state() if expected else None,
        lambda: read_metadata(directory) if run_metadata.NAME in expected else None,
        lambda: read_coming(coming) if coming and directory.is_remote else None,
    )
    run = Run(directory, listing)
    if state_file.NAME in listing.files:
        state = state or state_file.read(directory)
        if isinstance(state, state_file.Unreadable):
            run.unreadable = state
        else:
            run.state = state
    if run_metadata.NAME in listing.files:
        noted = noted or read_metadata(directory)
        if isinstance(noted, OpError):
            run.metadata_fault = noted
        else:
            run.metadata = noted
    run.candidates = _steps_in(run)
    return run, early


def read_metadata(directory: Location) -> run_metadata.RunMetadata | OpError:
    """The run's metadata, or what is wrong with it. An outage or a denial raises."""
    try:
        return run_metadata.read(directory)
    except (DataLossError, LimitError, UnimplementedError) as error:
        return error


def _absent(run: Run) -> set[tuple[str, str]]:
    """The names that are no step's, each with the reason to expect that it would be."""
    present = {step.name for step in (*run.steps, *run.known)}
    expected = {"record": list(run.candidates), "shards": list(run.orphans), "latest": run.in_state_file[-1:]}
    return {(reason, name) for reason, names in expected.items() for name in names if name not in present}


def _steps_in(run: Run) -> dict[str, Step]:
    """The checkpoints in the listing that count as steps, by name."""
    files = set(run.listing.files)
    names = {records.checkpoint_name(name) for name in files}
    stems = {STEM, "model.ckpt", *map(stem_of, run.in_state_file)} - {None}
    chosen = {name for name in names if stem_of(name) in stems} | set(run.in_state_file)
    if not chosen:  # TensorFlow's run under a name of its own, without its state file
        chosen = {name for name in names if stem_of(name) and f"{name}{formats.DEFAULT.record_suffix}" in files}
        chosen = chosen if len(set(map(stem_of, chosen))) == 1 else set()
    found = ((name, record_of(name, files)) for name in chosen)
    return {name: Step(name, record, number_in(name), run.directory) for name, record in found if record}


def _order_by_file(run: Run, before: dict[Step, Details], last: Run) -> bool:
    """Gives a long run its steps without reading the early ones. False if the `checkpoint` file cannot be trusted.

    It can if the last steps that it lists have sequences in its order, and all that it lacks came after them.
    """
    listed = [run.candidates[name] for name in dict.fromkeys(run.listed) if name in run.candidates]
    early, checked = listed[:-RECENT_STEPS], listed[-RECENT_STEPS:]
    if not early or run.named != checked[-1].name:
        return False
    later = list(set(run.candidates.values()).difference(early))
    run.known = run.read(later, before)
    run.recent = in_commit_order(run)
    is_complete = len(run.known) == len(later) and all(each.sequence is not None for each in run.recent.values())
    run.known = _unchanged(run, listed, last) | run.known
    run.steps = [*early, *run.recent]
    return is_complete and list(run.recent)[:RECENT_STEPS] == checked and run.is_borne_out()


def _unchanged(run: Run, listed: list[Step], last: Run) -> dict[Step, Details]:
    """What the last scan knew of the listed steps, and still holds."""
    known = [(step, last.known[step]) for step in listed if step in last.known]
    if run.listing.stats is not None:
        return {step: details for step, details in known if details.version == run.listing.stats.get(step.record)}
    # Here each version costs a call. But a step that is saved again moves to the end of the list, so all that precede
    # an unchanged one are unchanged too, unless no manager replaced them. `Run.confirm` is for that.
    while known and known[-1][1].version != fs.find(run.directory.child(known[-1][0].record)):
        known.pop()
    return dict(known)
