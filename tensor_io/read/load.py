"""Implements `load`: it checks the options, opens the checkpoint, and reads into new arrays or into the user's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from filesystems.internal import Location, PathArg, Progress, described, locate_expanded, reporting, rereading

from ..core import ranks, structure
from ..core.dtypes import STRING
from ..core.structure import Ref, Tree, restore_text
from ..distributed.group import GroupArg, as_group
from ..distributed.rendezvous import Meeting
from ..frameworks import objects
from ..frameworks.adapters import FrameworkName
from .catalog import Catalog, Names
from .into.filling import load_into
from .new_tensors import load_converted
from .options import LoadOptions
from .together import MOST_TRIES, GroupLoad, OtherVersionsError, first_fault, other_versions_error, version_of
from .views import Rename, narrowed


def _selected(catalog: Catalog, names: Names) -> Tree:
    """What `names` selects, as a flat dict.

    The structure may be huge, so it is gone through only for a plain value or a string tensor.
    """
    literal = [name for name in names if isinstance(name, str)] if isinstance(names, list) else []
    values = {} if all(name in catalog.keys for name in literal) else catalog.plain_values(typed=True)
    keys = {name: catalog.keys.get(name) for name in catalog.loadable(catalog.select(names, values), names)}
    has_text = any(key is not None and catalog.spec(name).dtype is STRING for name, key in keys.items())
    refs = {ref.name: ref for ref in structure.refs(catalog.tree)} if catalog.is_nested and has_text else {}
    return {name: values[name] if key is None else refs.get(key, Ref(key)) for name, key in keys.items()}


def _load_new(whole: Catalog, options: LoadOptions) -> Any:
    """A load without `into`."""
    catalog, names = narrowed(whole, options.subtree, options.rename, options.names)

    def read(keys: list[str]) -> list[Any]:
        return load_converted(catalog, keys, options.cast_to, options.device, options.progress)

    if names is None:
        loadable = catalog.loadable(list(catalog.keys))  # which warns of what it leaves out
        if not catalog.is_nested:  # there is no tree to build, which for many small tensors is most of the work
            values = read(list(map(catalog.keys.__getitem__, loadable)))
            return objects.revived(catalog.typed_as_root({}), dict(zip(loadable, values, strict=True)))
    tree = catalog.tree if names is None else _selected(catalog, names)
    wanted = list({ref.name: None for ref in structure.refs(tree)})
    loaded = dict(zip(wanted, read(wanted), strict=True))
    return structure.put_together(tree, lambda ref: restore_text(loaded[ref.name], ref.text), objects.revive)


def load(
    path: PathArg | Location,
    *,
    names: Names = None,
    subtree: str | None = None,
    rename: Rename = None,
    into: Any = None,
    strict: bool = True,
    cast: Any = False,
    device: Any = None,
    framework: FrameworkName = "numpy",
    verify: bool = True,
    mmap: bool = False,
    plain_names: bool = False,
    optimizer_slots: bool = True,
    progress: Progress = None,
    group: GroupArg = None,
) -> Any:
    """Loads a checkpoint of any format: nested if it was saved nested, and otherwise a flat dict.

    Args:
        names: a name, a compiled pattern, a function of the name, or a list of these. The result is then a flat dict.
        subtree: loads only this branch, such as "model" or "model/encoder", as if it were the whole checkpoint.
        rename: stored name to new name, as a dict or a function, which may give None to leave a value out. It and
            `names` see the names within the `subtree`.
        into: a state whose arrays, modules, optimizers and the like are loaded in place. Use the result: it has the
            plain values and immutable arrays. After DATA_LOSS the arrays' contents are undefined.
        strict: False loads what fits `into`, and warns of the rest.
        cast: with `into`, True casts floats and integers to their targets' types. Without, the type for all floats
            but counts, such as Adam's step. A value that does not fit is an error, and then no target has changed.
        device: where new tensors and the modules of `into` go, such as "cuda". Any other array of `into` stays put.
        framework: "numpy", "torch", "jax", "tensorflow", or "dask" for lazy arrays.
        verify: False skips the tensors' checksums.
        mmap: maps a local file instead of reading it. NumPy arrays are then read-only.
        plain_names: turns TensorFlow's `layer/kernel/.ATTRIBUTES/VARIABLE_VALUE` into `layer/kernel`.
        optimizer_slots: False leaves the optimizer's slot variables out of the plain names.
        progress: True for a bar on stderr, or a function of (bytes done, bytes in all).
        group: as for `save`. All its members make this call, and may each load a part, as a pipeline's stages do.
    """
    # Taken from `locals`, so that no option is forgotten.
    keywords = {name: value for name, value in locals().items() if name not in ("path", "group")}
    location = locate_expanded(path)
    members = as_group(group)
    meeting = Meeting(members, "load", location.absolute()) if members else None
    with meeting or contextlib.nullcontext():
        with reporting("load", location):
            options = LoadOptions(**keywords)
        if meeting is None:
            return load_with(path, options)
        for _ in range(MOST_TRIES):  # a save may come between two ranks' looks
            together = GroupLoad(members, meeting.agree)
            try:
                with together.running():
                    state = load_with(path, options)
                together.settle()
            except OtherVersionsError:
                continue
            if not meeting.agree((None, together.version), first_fault):
                return state
            break  # one has started again by itself, and the others' targets have changed
        raise described(other_versions_error(), "load", location)


def load_with(path: PathArg | Location, options: LoadOptions, when_verified: Callable[[], object] | None = None) -> Any:
    """`load`, for options that are already checked. If a writer replaces the checkpoint meanwhile, it starts again.

    With `when_verified`, no target of `into` changes until all that is needed has been verified, in one version. Then
    it calls `when_verified`, which can still call the load off by raising. That reads no other bytes than `load` does:
    a local checkpoint is read twice; a remote one once, and waits in `$TMPDIR`.
    """
    is_partial = options.into is None and (options.names is not None or options.subtree is not None)
    begun: set[str] = set()

    def attempt() -> Any:
        with Catalog(
            path,
            framework=options.framework,
            verify=options.verify,
            mmap=options.mmap,
            plain_names=options.plain_names,
            optimizer_slots=options.optimizer_slots,
            lazy=is_partial,
        ) as catalog:
            together = ranks.current_load()
            if together.is_shared:
                together.version = version_of(catalog.reader)
            if options.into is None:
                return _load_new(catalog, options)
            return load_into(catalog, options, begun, when_verified)

    return rereading(attempt)
