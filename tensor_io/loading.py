"""`load`."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from filesystems.errors import AbortedError
from filesystems.location import Location
from filesystems.paths import PathArg

from . import checkpoint, structure
from .checkpoint import Checkpoint, Names
from .flattening import restore_text
from .progress import Progress
from .structure import Ref

_TRIES = 5  # for a checkpoint that is replaced while it is read


class CheckpointWarning(UserWarning):
    """Something was left out, passed over or changed, and the call went on."""


def warn(message: str) -> None:
    """Blames the first caller outside this package."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tensor_io."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)


def some(names: list[str], most: int = 10) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def loadable(ckpt: Checkpoint, names: list[str]) -> list[str]:
    """Leaves out, with a warning, what has no array form."""
    specs, stored = ckpt._reader.specs, ckpt._stored
    if left_out := [name for name in names if name in stored and not specs[stored[name]][0].has_values]:
        kinds = ", ".join(sorted({specs[stored[name]].dtype.name for name in left_out}))
        warn(f"{ckpt.path}: left out {some(left_out)}, since {kinds} tensors have no array form")
        return [name for name in names if name not in stored or specs[stored[name]].dtype.has_values]
    return names


def _load_new(ckpt: Checkpoint, names: Names, progress: Progress) -> Any:
    if names is None and ckpt._tree is None:
        chosen = loadable(ckpt, list(ckpt))
        return dict(zip(chosen, ckpt._load(list(map(ckpt._stored.__getitem__, chosen)), progress), strict=True))
    if names is None and ckpt._tree:
        tree = ckpt._tree[0]
    else:
        values = ckpt._plain_values()
        refs = {leaf.name: leaf for _, leaf in structure.leaves(ckpt._tree) if isinstance(leaf, Ref)}
        chosen = loadable(ckpt, ckpt._select(names, values))
        tree = {n: refs.get(ckpt._stored[n], Ref(ckpt._stored[n])) if n in ckpt else values[n] for n in chosen}
    wanted = list({leaf.name: None for _, leaf in structure.leaves(tree) if isinstance(leaf, Ref)})
    loaded = dict(zip(wanted, ckpt._load(wanted, progress), strict=True))
    return structure.put_together(tree, lambda ref: restore_text(loaded[ref.name], ref.text))


def load(
    path: PathArg | Location,
    *,
    names: Names = None,
    into: Any = None,
    strict: bool = True,
    framework: str = "numpy",
    verify: bool = True,
    mmap: bool = False,
    plain_names: bool = False,
    optimizer_slots: bool = True,
    progress: Progress = None,
) -> Any:
    """Loads a checkpoint of any format: nested if it was saved nested, and otherwise a flat dict.

    Args:
        names: a name, a compiled pattern, a function of the name, or a list of these. The result is then a flat dict.
        into: a state whose arrays are filled in place. Use the result: it has the plain values and immutable arrays.
            After DATA_LOSS the arrays' contents are undefined.
        strict: False loads what fits `into`, and warns of the rest.
        framework: "numpy", "torch", "jax", "tensorflow", or "dask" for lazy arrays.
        verify: False skips the tensors' checksums.
        mmap: maps a local file instead of reading it. NumPy arrays are then read-only.
        plain_names: turns TensorFlow's `layer/kernel/.ATTRIBUTES/VARIABLE_VALUE` into `layer/kernel`.
        optimizer_slots: False leaves the optimizer's slot variables out of the plain names.
        progress: True for a bar on stderr, or a function of (bytes done, bytes in all).
    """
    options = {"verify": verify, "mmap": mmap, "plain_names": plain_names, "optimizer_slots": optimizer_slots}
    for tries_left in reversed(range(_TRIES)):
        try:
            with checkpoint.open(path, framework=framework, **options) as ckpt:
                if into is None:
                    return _load_new(ckpt, names, progress)
                from .filling import load_into

                return load_into(ckpt, into, names, strict, progress)
        except AbortedError:
            if not tries_left or (into is not None and not strict):  # the other version may not overwrite it all
                raise
