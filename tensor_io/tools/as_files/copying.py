"""Copies checkpoints, and trees that may hold some, byte for byte and by the commit rule.

`copy` is the public call. A checkpoint with shards of ours goes through a commit, in `_copy_shards`. Other files and
whole trees go through `_copy_all`, which first makes the refusals of `copy_checks`.
"""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence

from filesystems import internal as fs
from filesystems.errors import (
    AlreadyExistsError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    IsDirectoryError,
    ReplacedError,
)
from filesystems.internal import (
    FileCopy,
    Location,
    Meter,
    PathArg,
    Progress,
    described,
    layouts,
    parallel,
    reporting,
    require_meant,
    rereading,
)

from ... import formats
from ...formats.bundle.patch import NEEDS_ITS_CHAIN, PatchReader
from ...formats.shared import shard_names
from ...formats.shared.reader import Reader
from ...storage import pins, records
from ...storage.commit import Commit, prune
from ...storage.resolve import open_reader
from ...write.copies import unless_replaced, write_copies
from .copy_checks import Source, Superseded, open_ours, refuse_in_way

_TREE_TRIES = 4
WOULD_SHARE = (
    "its other files keep their names, so the next save of the first would change the second too: "
    "give another directory, or convert it"
)


def copy_checkpoint(
    reader: Reader, target: Location, overwrite: bool, progress: Progress, *, may_link: bool = False
) -> None:
    """Copies an open checkpoint's files to the name `target`.

    It refuses a patch, and a pinned target. With `may_link`, as for a move, its shards may be hard-linked instead.
    """
    if isinstance(reader, PatchReader):
        raise described(FailedPreconditionError(NEEDS_ITS_CHAIN), "copy", reader.location, target)
    _require_shards_name(reader, target)
    files, is_ours = reader.files(), reader.format in formats.WRITABLE
    with unless_replaced([reader]):
        stats = parallel.mapped(fs.stat, files, parallel.for_requests(reader.location))
    if len(files) > 1 and not is_ours:  # or those might be the next version's
        reader.require_unchanged()
    target = target.sibling(records.checkpoint_name(target.name) or target.name) if is_ours else target
    pins.require_unpinned([target], "replace")
    with Meter(progress, sum(each.length for each in stats), "copying") as meter:
        if is_ours and files[-1].path != reader.location.path:  # its record is an index, and not the file of its name
            return _copy_shards(reader, target, overwrite, meter, may_link)
        if is_ours:
            _require_fitting_name(reader, target)
        sources = dict(zip(_names_in_copy(reader, files, target.name), map(Source, files, stats), strict=True))
        is_beside = len(files) > 1 and fs.is_same(target.parent, files[-1].parent)
        staying = [file for file in files if is_beside and file.name in sources and sources[file.name].location == file]
        if staying and files[-1] not in staying:  # both records would list the same shards
            if is_ours and not layouts.kind_of(target.name):
                return _copy_shards(reader, target, overwrite, meter, may_link)
            raise described(InvalidArgumentError(WOULD_SHARE), "copy", reader.location, target)
        for file in staying[:-1]:  # onto itself
            meter.add(sources.pop(file.name).listed.length)
        _copy_into(target.parent, sources, overwrite, meter)


def _names_in_copy(reader: Reader, files: list[Location], name: str) -> list[str]:
    """Gives the new name of each file, for a checkpoint that is copied as it is under the name `name`."""
    if [file.path for file in files] == [reader.location.path]:
        return [name]
    if reader.format not in formats.WRITABLE:
        return [reader.name_for_copy(file, name) for file in files]
    *shards, index = (file.name for file in files)  # of a variant such as fp16, whose index has its shards' names
    if name != layouts.checkpoint_of(index):
        index = name if layouts.kind_of(name) else f"{name}.index.json"
    return [*shards, index]


def _require_shards_name(reader: Reader, target: Location) -> None:
    """Refuses to give one shard of a set a name that looks whole, since only its name tells what it is."""
    if not reader.part_of or target.name == reader.location.name or shard_names.keras_index_of(target.name):
        return
    whole = shard_names.set_of(target.name)
    if not (whole and shard_names.belongs_to(target, whole[0])):
        cause = f"it is only one shard of {reader.part_of}, and would look whole under that name"
        error = FailedPreconditionError(f"{cause}: keep a shard's name, or give the path of the whole set")
        raise described(error, "copy", reader.location, target)


def _require_fitting_name(reader: Reader, target: Location) -> None:
    """Refuses a target whose name implies another format than the checkpoint has."""
    with reporting("copy", reader.location, target):
        if (implied := formats.by_suffix(target.name)) and implied.name != reader.format:
            raise InvalidArgumentError(f"it is {reader.format}, and only `convert` can make it {implied.name}")
        formats.for_writing(target.name, reader.format)


def _copy_shards(
    reader: Reader,
    target: Location,
    overwrite: bool,
    meter: Meter,
    may_link: bool = False,
    guards: Sequence[Location] = (),
) -> None:
    """Copies a checkpoint through a commit, which names the shards anew and writes a record that lists them."""
    format = formats.WRITABLE[reader.format]
    _require_fitting_name(reader, target)
    with reporting("copy", reader.location, target):
        companions = {reader.location.plus(suffix): target.plus(suffix) for suffix in format.companions}
        companions = {old: new for old, new in companions.items() if fs.find(old)}
        if not overwrite and (taken := next(filter(fs.find, companions.values()), None)):
            raise AlreadyExistsError(f"{taken} exists")
    if guards:  # a checkpoint's new files are no more open than the record that they replace
        fs.limit_permissions(target.sibling(reader.record.location.name), guards)
    commit = Commit(target, overwrite=overwrite)

    def encode(generation: int) -> bytes:
        return reader.record_for_copy(commit.location.name, generation)

    write_copies(commit, format, [reader], encode, may_link=may_link, on_bytes=meter.add)
    for old, new in companions.items():
        fs.copy_file(old, new, overwrite=overwrite, durable=True, limits=guards)
        fs.sync_dir(target.parent)


def _replace_checkpoint(source: Location, target: Location, meter: Meter, guards: list[Location]) -> list[Location]:
    """Replaces one checkpoint within a tree, through a commit. Gives the files copied: none, if it is not ours."""
    with contextlib.suppress(DataLossError, InvalidArgumentError):
        if reader := open_ours(source):
            with reader:
                _copy_shards(reader, target.sibling(reader.location.name), True, meter, guards=guards)
            return reader.files()
    return []


def _sharing_shards(there: fs.Records, replaced: set[str]) -> set[str]:
    """The records among `replaced` whose shards another record lists too."""
    homes = {shard: record for record in replaced & there.names for shard in there.named_shards.get(record, ())}
    listing = there.listing(homes, but=set(homes.values())) if homes else {}
    return {homes[shard] for shards in listing.values() for shard in shards}


def _all_below(top: Location) -> set[str] | None:
    """Every file of a tree, by its name within it, where one listing gives them."""
    with contextlib.suppress(PermissionError):  # credentials may allow writing alone
        if (listings := fs.flat_listings(top)) is not None:
            return {posixpath.join(below, name) for below, listing in listings.items() for name in listing.files}
    return None


def _present_around(top: Location, names: list[str]) -> set[str]:
    """Gives those of `names` that exist below `top`, in whatever letter case, and the files beside them."""
    present, threads = set(), parallel.for_requests(top)
    for name, found in zip(names, parallel.mapped(fs.find_in_way, list(map(top.child, names)), threads), strict=True):
        if found and found.is_directory:
            raise described(IsDirectoryError("target path is a directory"), "copy to", top.child(name))
        if found:
            present.add(name)

    # One file has to do only with those of its own stem, unless it holds their pins.
    is_alone = len(names) == 1 and layouts.base_name(names[0]) != layouts.PIN_FILE
    prefix = layouts.base_name(names[0]).partition(".")[0] if is_alone else ""

    def add_listing(directory: str) -> None:
        with contextlib.suppress(PermissionError):  # credentials may allow writing alone
            listing = fs.list_if_present(top.child(directory) if directory else top, prefix)
            present.update([posixpath.join(directory, name) for name in listing.files])

    parallel.for_each(add_listing, list(set(map(posixpath.dirname, names))), threads)
    return present


@contextlib.contextmanager
def _noticing_what_goes(sources: Mapping[str, Source]) -> Iterator[None]:
    """Turns the loss of a source since it was listed into a ReplacedError, which is a reason to start again."""
    try:
        yield
    except FileNotFoundError as error:
        gone = next((each.location for each in sources.values() if str(each.location) == error.filename), None)
        if gone is None or fs.is_link(gone):  # which leads nowhere
            raise
        raise described(ReplacedError("it has gone since it was listed"), "copy", gone) from error


def _copy_all(
    top: Location,
    sources: Mapping[str, Source],
    present: set[str],
    directories: Mapping[str, Location | None],
    guards_of: Callable[[str], list[Location]],
    overwrite: bool,
    meter: Meter,
) -> None:
    """Copies files to their names within `top`. If it fails or is interrupted, what it created is removed again.

    `directories` are to be made, each no more open than the one that it is a copy of, if any.
    """
    to_copy, superseded = refuse_in_way(top, sources, present, overwrite)
    meter.add(sum(source.listed.length for name, source in sources.items() if name not in to_copy))
    sources = to_copy
    done: set[str] = set()
    committed: set[str] = set()  # records
    theirs = fs.Records(present, layouts.opener_in(top))
    # A commit gives shards other names, which a second index of theirs would not follow.
    shared = _sharing_shards(theirs, present.intersection(sources))
    for name, source in sources.items():
        is_index = records.checkpoint_name(source.location.name) != source.location.name
        if not (is_index and name in present) or name in shared:
            continue
        if files := _replace_checkpoint(source.location, top.child(name), meter, guards_of(name)):
            done.update(file.path for file in files)
            committed.add(name)
    # A shard that a crash has left unlisted in the source could take the name of one that the commit has made.
    done.update(sources[name].location.path for name in sources if committed.intersection(layouts.records_of(name)))

    def make_directory(name: str, directory: Location) -> bool:
        is_new = fs.find_in_way(directory) is None
        if is_new:
            original = directories[name]
            fs.create_dirs(directory, limits=[original, *guards_of(name)] if original else [])
        return is_new

    def copy_of(name: str) -> FileCopy:
        source, listed, may_link, content, follows_link = sources[name]
        copy = FileCopy(source, top.child(name), listed, limits=guards_of(name), may_link=may_link, content=content)
        if name not in present:
            return copy
        target = copy.target.following_links() if follows_link else copy.target
        return copy._replace(target=target, over=fs.ANY, like=target)

    with _noticing_what_goes(sources), fs.undoing(top, list(directories), make_directory) as copy_many:
        copies = {name: copy_of(name) for name, source in sources.items() if source.location.path not in done}
        # As a checkpoint, files arrive only if all are of one version. A move finds that out as it removes them.
        wholes = [name for name in copies if layouts.kind_of(name) and (name in present or not copies[name].may_link)]
        checkpoints = fs.checkpoints_among(copies, copies, wholes, top, present)
        # Onto itself, a plain copy of each file is harmless, where a replacement would take its own source away.
        checkpoints = [each for each in checkpoints if not fs.is_same(*copies[each.name][:2], must_know=False)]
        grouped = {name for each in checkpoints for name in each.files}
        copy_many({name: copy for name, copy in copies.items() if name not in grouped}, checkpoints, meter)
    staged = (name for name in present if layouts.beside(name, fs.staged_for(layouts.base_name(name)) or "") in sources)
    fs.clear_journals(top, staged, sources)
    remove_superseded(superseded)


def _copy_into(directory: Location, sources: Mapping[str, Source], overwrite: bool, meter: Meter) -> None:
    needed: dict[str, Location | None] = {}
    with reporting("copy to", directory):
        directory.require_writable()
        if directory.backend.guarantees.real_directories:
            needed = dict.fromkeys(["", *map(posixpath.dirname, sources)])
        else:
            fs.require_parent(directory.child("file"))
    present = _present_around(directory, list(sources))
    _copy_all(directory, sources, present, needed, lambda name: [], overwrite, meter)


def require_files_copyable(directory: Location, sources: Mapping[str, Source], overwrite: bool) -> list[Superseded]:
    """Makes the refusals of `copy_files` ahead of it, and gives the checkpoints that the files would supersede.

    A caller who renames the files instead must pass those to `remove_superseded`.
    """
    return refuse_in_way(directory, sources, _present_around(directory, list(sources)), overwrite)[1]


def remove_superseded(superseded: list[Superseded]) -> None:
    """Removes the checkpoints, of other formats, whose names the copied ones have taken."""
    for old in superseded:
        prune(old.location, layouts.base_name(old.record))


def copy_files(directory: Location, sources: Mapping[str, Source], overwrite: bool, progress: Progress) -> None:
    """Copies files to these names within one directory."""
    with Meter(progress, sum(each.listed.length for each in sources.values()), "copying") as meter:
        _copy_into(directory, sources, overwrite, meter)


def _scan_with_pointers(top: Location) -> tuple[fs.Tree, dict[str, bytes]]:
    """Lists a tree, and reads the small files that name a run's steps, which a live run may change during the copy.

    Only a listing that begins after a pointer was read is sure to show all that it names.
    """
    tree = fs.scan(top)
    pointers = {name: stat for name, stat in tree.files.items() if layouts.stage(name) is layouts.Stage.POINTER}
    if not (names := [name for name, stat in pointers.items() if 0 < stat.length <= layouts.LARGEST_POINTER]):
        return tree, {}
    contents = parallel.mapped(fs.read_bytes, list(map(top.child, names)), parallel.for_requests(top))
    tree = fs.scan(top)
    for name in filter(lambda name: layouts.stage(name) is layouts.Stage.POINTER, tree.files):
        if tree.files[name] != pointers.get(name):
            raise described(ReplacedError("it has changed"), "copy", top.child(name))
    return tree, dict(zip(names, contents, strict=True))


def _look_at_tree(source: Location, target: Location) -> tuple[dict[str, Source], set[str], dict[str, Location]]:
    """Gives the source's files, the target's, and the directories that the copy needs."""
    if fs.may_overlap(source, target) and fs.is_inside(target, source):
        raise described(InvalidArgumentError("a directory cannot be copied into itself"), "copy", source, target)
    (tree, pointers), present = _scan_with_pointers(source), _all_below(target)
    directories = {"": source} | {name: source.child(name) for name in tree.directories}
    if present is None:
        present = _present_around(target, list(tree.files))
    else:  # of prefixes, only an empty one needs making
        filled = set(map(posixpath.dirname, (*tree.files, *tree.directories)))
        directories = {name: original for name, original in directories.items() if name not in filled}
        _require_no_clash(target, tree, present)
    files = {name: Source(source.child(name), found, content=pointers.get(name)) for name, found in tree.files.items()}
    return files, present, directories


def require_tree_copyable(source: Location, target: Location, overwrite: bool) -> None:
    """Makes the refusals of `copy_tree`, for a caller who has other things to copy before it."""
    sources, present, _ = _look_at_tree(source, target)
    refuse_in_way(target, sources, present, overwrite)


def copy_tree(source: Location, target: Location, overwrite: bool, progress: Progress) -> None:
    """Copies a directory's contents into `target`.

    It starts again if a checkpoint is replaced meanwhile, or a file goes.
    """

    def attempt() -> None:
        sources, present, directories = _look_at_tree(source.at_one_commit(), target)
        with Meter(progress, sum(each.listed.length for each in sources.values()), "copying") as meter:
            _copy_all(target, sources, present, directories, fs.Guards(source, target).of, overwrite, meter)

    rereading(attempt, _TREE_TRIES)


def _require_no_clash(target: Location, tree: fs.Tree, present: set[str]) -> None:
    """Refuses a name that is a file on one side and a directory on the other. An object store would take both."""
    with reporting("copy", target):
        if not present:
            fs.require_parent(target.child("file"))
        above = {name[:end] for name in present for end, sign in enumerate(name) if sign == "/"}
        if clashes := above.intersection(tree.files) | present.intersection(tree.directories):
            raise FailedPreconditionError(f"{min(clashes)} is a file on one side, and a directory on the other")


def destination(name: str, target: PathArg) -> Location:
    """Gives where a source called `name` goes: `target`, or inside it if that is a directory or ends in a slash."""
    location = fs.locate_expanded(target).absolute()
    found = fs.find_in_way(location)
    is_directory = fs.as_text(target).endswith(location.syntax.separators) or (found and found.is_directory)
    return location.child(name) if is_directory else location


def copy(source: PathArg, target: PathArg, overwrite: bool = False, *, progress: Progress = None) -> None:
    """Copies all of a checkpoint's files, byte for byte, between any two stores. The copy appears whole or not at all.

    If `target` is a directory or ends in a slash, the copy goes inside it.
    """

    def attempt() -> None:
        with open_reader(source) as reader:
            name, is_directory = reader.location.name, reader.is_directory()
            place = fs.locate_expanded(target).absolute().child(name) if is_directory else destination(name, target)
            copy_checkpoint(reader, place, overwrite, progress)

    with reporting("copy", fs.locate_expanded(source), fs.locate_expanded(target)):
        require_meant(target)
        fs.require_progress(progress)
    rereading(attempt)
