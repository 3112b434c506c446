"""Turns the paths and patterns on a command line into files, directories and whole checkpoints. Start at `select`."""

from __future__ import annotations

import enum
import fnmatch
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from filesystems import internal as fs
from filesystems.errors import InvalidArgumentError, NotFoundError, ReplacedError
from filesystems.internal import FileStat, Location, described, layouts, parallel, reporting, why_misplaced

from ... import formats
from ...storage import inventory, pins, records
from ...storage.run_index.steps import is_step_name


class Kind(enum.Enum):
    """What a selected item is, which decides how it is copied and removed."""

    FILE = enum.auto()
    DIRECTORY = enum.auto()
    CHECKPOINT = enum.auto()  # in a layout that tensorenv writes, so that its name has a lock
    FOREIGN = enum.auto()  # a checkpoint of several files, as another library lays them out


class Item(NamedTuple):
    """One file, directory or whole checkpoint that a command acts on."""

    kind: Kind
    location: Location
    parts: tuple[Location, ...] = ()  # of a checkpoint; a foreign one's record is last
    found: FileStat = FileStat(0, 0, False)  # of a file
    by_record: Location | None = None  # if only the path of its record has selected a checkpoint
    borrowed: tuple[Location, ...] = ()  # shards that it needs, and that may be another checkpoint's too
    content: bytes | None = None  # of a pointer, as it was when its steps were selected

    def files(self) -> list[tuple[Location, int]]:
        """Gives the item's files, with their sizes. No link is followed."""
        if self.kind is Kind.DIRECTORY:
            return [
                (self.location.child(n), found.length) for n, found in fs.scan(self.location, fs.never).files.items()
            ]
        if self.kind is Kind.FILE:
            return [(self.location, self.found.length)]
        stats = parallel.mapped(fs.find, self.parts, parallel.for_requests(self.location))
        return [(file, found.length) for file, found in zip(self.parts, stats, strict=True) if found]


def _may_be_ours(location: Location, found: FileStat | None) -> bool:
    """Tells whether a path may name a checkpoint in a layout of ours.

    A lone file needs no more care than any other, unless it may be a step of a run.
    """
    name = records.checkpoint_name(location.name) or location.name
    if not found or is_step_name(name):
        return True
    return name != location.name and layouts.is_record(location.name, layouts.opener_in(location.parent))


def _ours(location: Location, found: FileStat | None, whole: Location, files: list[Location]) -> Item | None:
    is_among_them = location.path in (file.path for file in files)
    is_more_than_a_file = len(files) > 1 or is_step_name(whole.name)
    if not files or (found and not (is_among_them and is_more_than_a_file)):
        return None
    item = Item(Kind.CHECKPOINT, whole, tuple(files), by_record=location if whole.name != location.name else None)
    return item._replace(found=found or item.found)


def foreign(location: Location, found: FileStat | None) -> Item | None:
    """Gives the checkpoint that a record lists, from the record's path or the checkpoint's name.

    None for a lone file.
    """
    candidates = [location] if found else layouts.records_named(location)
    record = next((each for each in candidates if layouts.kind_of(each.name) not in (None, layouts.Kind.BUNDLE)), None)
    if record is None or not (shards := layouts.shards_beside(record)):
        return None
    may_have_any_name = layouts.kind_of(record.name) is layouts.Kind.ONNX
    borrowed = {name for name in shards if not (may_have_any_name or record.name in layouts.records_of(name))}
    is_index = found and layouts.kind_of(record.name) is layouts.Kind.WEIGHT_MAP
    return Item(
        Kind.FOREIGN,
        location.sibling(layouts.checkpoint_of(record.name)),
        (*(record.sibling(name) for name in shards if name not in borrowed), record),
        found or fs.stat(record),
        by_record=record if is_index else None,
        borrowed=tuple(map(record.sibling, sorted(borrowed))),
    )


def _checkpoint(location: Location, found: FileStat | None) -> Item | None:
    """Gives the checkpoint that a path names, ours or foreign, or None.

    A set of safetensors is ours, unless it names its files as another library does, such as for a variant.
    Where two checkpoints share a name, nothing tells which is meant, so each path is only its own file.
    """
    if found and found.is_directory:
        return None
    ours = None
    if _may_be_ours(location, found):
        whole = location.sibling(records.checkpoint_name(location.name) or location.name)
        there = inventory.without_lock(whole)
        if there.has_unrelated_layouts:
            if found:
                return None
            cause = f"{' and '.join(there.records)} are separate checkpoints of that name: give the files of one"
            raise described(InvalidArgumentError(cause), "select", location)
        ours = _ours(location, found, whole, there.files())
    theirs = foreign(location, found)
    if not (ours and theirs):
        return ours or theirs
    has_all_shards = {file.path for file in theirs.parts} <= {file.path for file in ours.parts}
    has_usual_index = theirs.parts[-1].name == f"{ours.location.name}.index.json"
    return ours._replace(borrowed=theirs.borrowed) if has_all_shards and has_usual_index else theirs


def _item(location: Location, follow_links: bool) -> Item | None:
    found = fs.find(location)
    if not follow_links and (not found or found.is_directory) and fs.is_link(location):
        return Item(Kind.FILE, location)
    if found and found.is_directory:
        return Item(Kind.DIRECTORY, location)
    if location.is_root:
        return None
    return _checkpoint(location, found) or (found and Item(Kind.FILE, location, found=found))


def matching(pattern: str, follow_links: bool, locate: Callable[[str], Location]) -> list[Item]:
    """Gives the items that a glob pattern matches. A checkpoint matches by its name, though no file has that."""

    def found(text: str) -> list[Location]:
        paths = fs.glob(text, True, fs.always if follow_links else fs.never, locate)
        return [locate(path).absolute() for path in paths]

    def items(work: Callable[[Location], Item | None], locations: list[Location]) -> list[Item]:
        if not locations:
            return []
        return list(filter(None, parallel.mapped(work, locations, parallel.for_requests(locations[0]))))

    suffixes = sorted(filter(None, (each.record_suffix for each in formats.WRITABLE.values())))
    indexes = [each for suffix in suffixes for each in found(pattern + suffix)]
    # A variant's index, such as `model.safetensors.index.fp16.json`, does not begin with its checkpoint's name.
    directory, slash, name = pattern.rpartition("/")
    variants = found(f"{directory}{slash}*.index.*.json") if name.strip("*") else []
    indexes += [each for each in variants if fnmatch.fnmatchcase(layouts.checkpoint_of(each.name), name)]
    wholes = items(lambda record: _checkpoint(record, fs.find(record)), indexes)
    taken = {file.url for item in wholes for file in item.parts}
    others = items(lambda each: _item(each, follow_links), [each for each in found(pattern) if each.url not in taken])
    return [item._replace(by_record=None) for item in wholes] + others


def _is_within(location: Location, directories: set[str]) -> bool:
    while not location.is_root:
        if (location := location.parent).url in directories:
            return True
    return False


def distinct(items: Iterable[Item]) -> list[Item]:
    """Gives each item once, and drops those that are part of another."""
    once = list({(item.kind, item.location.url): item for item in items}.values())
    parts = {file.url for item in once for file in item.parts}
    directories = {item.location.url for item in once if item.kind is Kind.DIRECTORY}

    def outside(files: tuple[Location, ...]) -> tuple[Location, ...]:
        """An ONNX model's data may lie in a directory that goes as a whole."""
        return tuple(file for file in files if not _is_within(file, directories)) if directories else files

    return [
        item._replace(parts=outside(item.parts), borrowed=outside(item.borrowed))
        for item in once
        if not (item.kind is Kind.FILE and item.location.url in parts) and not _is_within(item.location, directories)
    ]


def _settle_records(items: list[Item], verb: str, only_reads: bool) -> Iterator[Item]:
    """Keeps a checkpoint from being selected by its index alone, among several paths.

    Whoever types `*.json` does not mean the weights that one of those files lists. A command that only reads gets the
    index as a file, and any other is refused.
    """
    meant = {item.location.url for item in items if not item.by_record}
    for item in items:
        shards = (file for file in item.parts if layouts.records_of(file.name))
        if not item.by_record or item.location.url in meant or all(file.url in meant for file in shards):
            yield item
        elif only_reads:
            yield Item(Kind.FILE, item.by_record, found=item.found)
        else:
            cause = f"it is the index of {item.location.name}: name that to take all its files, or leave the index out"
            if item.location.path == item.by_record.path:
                cause = "it is an index: give it alone to take all its files, or leave it out"
            raise described(InvalidArgumentError(cause), verb, item.by_record)


def _sparing_shared(items: list[Item]) -> Iterator[Item]:
    """Marks as borrowed each shard that a record outside the selection lists, so that it outlasts its checkpoint."""
    shared: set[str] = set()
    for directory, going in pins.by_directory(item.parts[-1] for item in items if item.kind is Kind.FOREIGN):
        listed = layouts.listed_by_others(directory, {record.name for record in going})
        shared.update(directory.child(name).url for name in listed)
    for item in items:
        kept = [file for file in item.parts if item.kind is Kind.FOREIGN and file.url in shared]
        own = tuple(file for file in item.parts if file not in kept)
        yield item._replace(parts=own, borrowed=(*item.borrowed, *kept))


def _require_pins_stay(pin_file: Location, verb: str) -> None:
    """Refuses to take away a run's pins. Whoever types `*.json` does not mean to unpin its steps."""
    with reporting(verb, pin_file):
        fs.require_pins_kept(pin_file.parent, fs.list_dir(pin_file.parent).files, (), {pin_file.name}, {})


class Selection(NamedTuple):
    """The items that a command's paths and patterns stand for."""

    items: list[Item]
    is_many: bool  # it came from several paths or a pattern, however many items there are


def select(texts: Iterable[str], verb: str, *, follow_links: bool = False, missing_ok: bool = False) -> Selection:
    """Gives the items that paths and patterns name. A text is a pattern only if nothing has that very name.

    `verb` names the command in errors. `follow_links` is for a command that only reads. Without it, the items are taken
    to be about to go, which brings more refusals.
    """
    items: list[Item] = []
    is_many, named = False, set[str]()
    locate = fs.one_commit_locator()  # what is selected together is of one commit
    for text in texts:
        if not text:  # most likely a variable that is not set
            raise InvalidArgumentError(f"{verb}: a path is empty")
        if not follow_links and text.rstrip("/").rpartition("/")[2] == "..":
            raise described(InvalidArgumentError("it ends in two dots; give the directory's name"), verb, text)
        if not follow_links and text.rstrip("/").endswith("/."):  # which POSIX refuses too
            raise described(InvalidArgumentError("it ends in a dot; give the directory's name"), verb, text)
        location = locate(text).absolute()
        literal = _item(location, follow_links)
        if literal:
            found = [literal]
        elif is_pattern(text):
            found = matching(text, follow_links, locate)
        else:
            found = []
        if not (found or missing_ok):
            cause = "nothing matches it" if is_pattern(text) else "no such file, directory or checkpoint"
            raise described(NotFoundError("; ".join(filter(None, [cause, why_misplaced(text)]))), verb, location)
        is_many = is_many or bool(items) or not literal
        items += found
        named.add(location.url)
    if is_many:
        items = list(_settle_records(items, verb, follow_links))
    if not follow_links:  # so they are about to go
        for kind, location, *_ in items:
            if kind is Kind.FILE and location.name == layouts.PIN_FILE and location.url not in named:
                _require_pins_stay(location, verb)
        items = list(_sparing_shared(items))
    return Selection(distinct(items) if is_many else items, is_many)


def _is_small_pointer(item: Item) -> bool:
    is_pointer = item.kind is Kind.FILE and layouts.stage(item.location.name) is layouts.Stage.POINTER
    return is_pointer and 0 < item.found.length <= layouts.LARGEST_POINTER and not fs.is_link(item.location)


def select_with_pointers(texts: Sequence[str], verb: str, *, follow_links: bool = False) -> Selection:
    """Does what `select` does, and reads the files that name a run's latest step, since the run may go on.

    Only a selection that begins after a pointer was read is sure to have all that it names.
    """

    def attempt() -> Selection:
        selection = select(texts, verb, follow_links=follow_links)
        if not selection.is_many:
            return selection
        pointers = filter(_is_small_pointer, selection.items)
        contents = {(item.location.url, item.found): fs.read_bytes(item.location) for item in pointers}
        if not contents:
            return selection
        selection = select(texts, verb, follow_links=follow_links)
        items = [item._replace(content=contents.get((item.location.url, item.found))) for item in selection.items]
        for item in items:
            if item.content is None and _is_small_pointer(item):
                raise described(ReplacedError("it has changed"), verb, item.location)
        return selection._replace(items=items)

    return fs.rereading(attempt)


def is_pattern(text: str) -> bool:
    """Tells whether a text has any of glob's special characters."""
    return any(sign in text for sign in "*?[")
