"""Names the Trainer's `checkpoint-N` folders, and tells which of their files this training has written."""

from __future__ import annotations

import re

from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from filesystems import internal as fs
from filesystems.internal import FileStat, Location, PathArg, locate_expanded

STATE_FILE = "trainer_state.json"  # which the Trainer writes last, and without which it cannot resume
_FOLDER = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)")


def folder_of(directory: PathArg | Location, step: int) -> Location:
    """Gives the Trainer's folder for a step, within its output directory."""
    return locate_expanded(directory).absolute().child(f"{PREFIX_CHECKPOINT_DIR}-{step}")


class Leftovers:
    """What the folders of the steps to come held when training began. The Trainer writes into them as they are."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, FileStat]] = {}  # by the folder's URL, and the name below that

    def note(self, directory: Location, first_step: int) -> None:
        """Remembers the files that the folders of `first_step` and later steps have now."""
        for name in fs.list_if_present(directory).directories:
            if (match := _FOLDER.fullmatch(name)) and int(match[1]) >= first_step:
                folder = directory.child(name)
                self._files[folder.url] = fs.scan(folder).files

    def is_written(self, folder: Location) -> bool:
        """Whether this training has finished a checkpoint there."""
        now = fs.find(folder.child(STATE_FILE))
        return now is not None and now != self._files.get(folder.url, {}).get(STATE_FILE)

    def written_in(self, folder: Location) -> dict[str, Location]:
        """Gives the files of a checkpoint that was just saved, by their relative names; none if the folder is missing.

        An earlier training's are left out. Its `optimizer.pt`, say, would be loaded with weights that it never saw.
        """
        files = fs.scan(folder).files if fs.is_directory(folder) else {}
        if old := self._files.get(folder.url):
            # Some mounts keep no times, and there a file that was written again looks as it did.
            last_old = max(stat.mtime_nsec for stat in old.values())
            if any(stat.mtime_nsec > last_old for stat in files.values()):
                files = {name: stat for name, stat in files.items() if stat != old.get(name)}
        return {name: folder.child(name) for name in sorted(files)}
