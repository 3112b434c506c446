"""Lists and writes the files that go with a model's weights: a checkpoint's side files, or those in its directory."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from filesystems import internal as fs
from filesystems.internal import Location, RandomAccessFile, StagedFile, as_bytes, if_allowed

from ...formats.shared import model_folder
from ...formats.shared.extras import why_no_file_names
from ...formats.shared.folder import Folder
from ...read.side_files import SideFiles

# Configurations, vocabularies, templates, a model's own code, and its card. A directory of the Hub's also has the same
# weights in other formats, and one of the user's may have anything.
_SUFFIXES = (".json", ".txt", ".model", ".spm", ".tiktoken", ".codes", ".bpe", ".vocab", ".jinja", ".py", ".md")
_LEGAL = ("LICENSE", "NOTICE")
_MODULES = "modules.json"  # in which sentence-transformers lists the subfolders of its further layers


class File(NamedTuple):
    """A file's size, and a function that streams its bytes."""

    size: int
    chunks: Callable[[], Iterable[Any]]

    @classmethod
    def holding(cls, data: bytes) -> File:
        """Makes a file of bytes that are in memory."""
        return cls(len(data), lambda: [data])

    def read(self) -> bytes:
        """Gives all of its bytes."""
        return b"".join(map(as_bytes, self.chunks()))


def of_checkpoint(files: SideFiles) -> dict[str, File]:
    """Gives a checkpoint's side files, by name."""
    return {name: File(files.size(name), lambda name=name: files.streams([name])[name]) for name in files}  # type: ignore[misc]


def _chunks(location: Location) -> Iterator[bytearray]:
    with RandomAccessFile(location) as file:
        yield from file.chunks()


def of_directory(directory: Location, folder: Folder) -> tuple[dict[str, File], list[str]]:
    """Gives a directory's files that belong to the model, and the others' names. No link may lead out of `folder`."""
    listing = fs.list_dir(directory)
    found = {name: stat for name, stat in fs.with_stats(directory, listing).items() if _belongs(name)}
    subfolders = {model_folder.TEMPLATES, *(_module_folders(directory) if _MODULES in found else ())}
    if model_folder.ADAPTER_CONFIG in found:  # PEFT gives each further adapter a subfolder
        subfolders |= {name for name in listing.directories if _is_an_adapters(directory.child(name))}
    subfolders |= {name for name in listing.directories if model_folder.is_training_state(f"{name}/")}
    for subfolder in sorted(subfolders.intersection(listing.directories)):
        folder.require_inside(directory.child(subfolder))
        found |= {f"{subfolder}/{name}": stat for name, stat in fs.scan(directory.child(subfolder)).files.items()}
    names = sorted(name for name in found if not why_no_file_names([name]))
    for name in names:
        folder.require_inside(below(directory, name))
    files = {name: File(found[name].length, functools.partial(_chunks, below(directory, name))) for name in names}
    others = {*listing.files, *listing.directories} - files.keys() - subfolders
    return files, sorted(name for name in others if not (name.startswith(".") or model_folder.is_own_weights(name)))


def _belongs(name: str) -> bool:
    if name.startswith(".") or name.endswith(model_folder.INDEX_SUFFIX):
        return False
    return name.endswith(_SUFFIXES) or name.startswith(_LEGAL) or model_folder.is_training_state(name)


def _is_an_adapters(subfolder: Location) -> bool:
    return not subfolder.name.startswith("checkpoint-") and bool(fs.find(subfolder.child(model_folder.ADAPTER_CONFIG)))


def _module_folders(directory: Location) -> list[str]:
    try:
        return [str(module["path"]) for module in json.loads(fs.read_bytes(directory.child(_MODULES)))]
    except (ValueError, TypeError, KeyError):  # it is some other file of that name
        return []


def below(directory: Location, name: str) -> Location:
    """Gives the location for a relative name, which may have slashes."""
    return functools.reduce(Location.child, name.split("/"), directory)


def write(files: Mapping[str, File], directory: Location, overwrite: bool = True) -> list[Location]:
    """Writes the files into a directory, and gives their locations. Each appears once it is whole and verified."""
    written = []
    for name, content in files.items():
        target = below(directory, name)
        fs.create_dirs(target.parent)
        with StagedFile(target, over=if_allowed(overwrite), size=content.size) as file:
            for chunk in content.chunks():
                file.append(as_bytes(chunk))
        written.append(target)
    for parent in {each.parent.path: each.parent for each in written}.values():
        fs.sync_dir(parent)
    return written
