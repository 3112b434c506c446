"""Shows an open checkpoint to the rest of the package: its names, its structure and its tensors."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from filesystems.errors import DataLossError, InvalidArgumentError, NotFoundError
from filesystems.internal import Closing, Location, Meter, PathArg, Progress, described, reporting

from ..core import structure
from ..core.columns import columns
from ..core.dtypes import DType
from ..core.notices import some, warn
from ..core.structure import Ref, Tree, Typed
from ..formats.bundle import object_graph
from ..formats.shared.extras import with_types
from ..formats.shared.reader import MAY_BE_LEFT_OUT, Reader, Spec
from ..frameworks import adapters, hugging_face
from ..frameworks.base import Framework
from ..storage.resolve import open_reader, warn_of_notes
from . import assembly
from .side_files import SideFiles

_MOST_COMPARED = 2000  # names, for a hint
_EVERY_NAME = re.compile("")

Selector: TypeAlias = str | re.Pattern[str] | Callable[[str], object]
Names: TypeAlias = Selector | Iterable[Selector] | None


class UnknownNameError(NotFoundError, KeyError):
    """The checkpoint has nothing of that name. It is a `KeyError` too, as a mapping's callers expect."""


class TensorInfo(NamedTuple):
    """What the index says of a tensor: its name, type, shape and size in bytes."""

    name: str
    dtype: str  # TensorFlow's name, such as "float32"; for a packed or quantized tensor, its format's
    shape: tuple[int, ...]
    nbytes: int


def _selectors(names: Any) -> list[Selector]:
    selectors = list(names) if isinstance(names, Iterable) and not isinstance(names, str | bytes) else [names]
    for each in selectors:
        if not (isinstance(each, str | re.Pattern) or callable(each)):
            raise InvalidArgumentError(f"names takes strings, compiled patterns and functions, not {each!r}")
    return selectors


def listed(names: Names) -> Names:
    """Checks `names=`, and makes it a list, which unlike a generator can be gone through more than once."""
    return None if names is None else _selectors(names)


def _matching(selector: Selector, names: Mapping[str, Any]) -> Iterable[str]:
    if isinstance(selector, str):
        return [selector] if selector in names else []
    return filter(selector.search if isinstance(selector, re.Pattern) else selector, names)


class Catalog(Closing):
    """An open checkpoint, with the options by which its tensors are named and read.

    A tensor has a *name*, which users see, and a *key*, under which it is stored; `keys` maps one to the other. They
    differ with `plain_names`, and in a view from `views`. Side files have keys, and are not among the tensors, though
    the weights in them may be.
    """

    is_narrowed = False

    def __init__(
        self,
        source: PathArg | Location | Reader,
        *,
        framework: str = "numpy",
        verify: bool = True,
        mmap: bool = False,
        plain_names: bool = False,
        optimizer_slots: bool = True,
        lazy: bool = False,
    ) -> None:
        """Opens `source`. With `lazy`, the reader's tables may lack what has not been through `key` or `loadable`."""
        self.framework = adapters.named(framework)
        self.verify, self._is_lazy = verify, lazy
        self.reader = source if isinstance(source, Reader) else open_reader(source, lazy=lazy)
        self.path = str(self.reader.location)
        self.is_nested = "structure" in self.reader.extras
        self.files = self._side_files()
        self._unlisted_at_open = set(self.reader.unlisted)
        hidden = set(self.files.values())
        stored = self.reader.names() if lazy else self.reader.specs
        keys = [key for key in stored if key not in hidden] if hidden else stored
        self.keys = (
            object_graph.plain_names(keys, optimizer_slots) if plain_names else dict(zip(keys, keys, strict=True))
        )
        self._maps: dict[int, memoryview | None] | None = {} if mmap else None

    def _side_files(self) -> SideFiles:
        try:
            files = SideFiles(self.reader)
            files.show_weights()
        except BaseException:
            self.reader.close()
            raise
        return files

    def giving(self, framework: Framework) -> Catalog:
        """A view of the same open checkpoint that gives another framework's arrays."""
        view = copy.copy(self)
        view.framework = framework
        return view

    def model_records(self, subtree: str | None) -> dict[str, hugging_face.Record]:
        """What was noted of the transformers and PEFT models in a subtree, by the save or by an earlier export."""
        extras = self.reader.extras if hugging_face.KEY in self.reader.extras else self.files.extras_of_adapter()
        return hugging_face.records_within(extras, subtree)

    def describe(self, keys: Iterable[str]) -> None:
        """Makes sure that a lazy reader's tables have these keys, and raises the error of any that is broken."""
        if self._is_lazy:
            with reporting("open", self.path):
                keys = list(keys)
                self.reader.describe(keys)
            warn_of_notes(self.reader)
            if self.reader.broken:
                for key in keys:
                    if key in self.reader.broken:
                        raise self.reader.broken[key]

    def key(self, name: str) -> str:
        """The stored key of a name. Gives NOT_FOUND, with the nearest names, if there is no such tensor."""
        self._require(name)
        self.describe([self.keys[name]])
        return self.keys[name]

    def _require(self, name: str) -> None:
        if name in self.keys:
            return
        import difflib

        text = str(name)
        near = [each for each in self.keys if text in each][:3]
        if not near:
            names = sorted(self.keys)
            first = max(0, min(bisect.bisect(names, text) - _MOST_COMPARED // 2, len(names) - _MOST_COMPARED))
            near = difflib.get_close_matches(text[:200], [each[:200] for each in names[first:][:_MOST_COMPARED]], 3)
        hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise described(UnknownNameError(f"no tensor is named {name!r}{hint}"), "read", self.path)

    def spec(self, name: str) -> Spec:
        """The stored type, shape and size of the tensor of this name."""
        key = self.key(name)
        return self.reader.specs[key]

    def info(self, name: str) -> TensorInfo:
        """As `spec`, but as a user is shown it: a packed tensor has its format's own type and size."""
        dtype, shape, nbytes = self.spec(name)
        shown, nbytes = self.reader.listed.get(self.keys[name]) or (dtype.name, nbytes)
        return TensorInfo(name, shown, shape, nbytes)

    def select(self, names: Names, others: Container[str] = ()) -> list[str]:
        """The names that `names=` picks out, each once. A literal one must be a tensor's, or among `others`.

        A pattern or a function also gets the shards that could not be listed, so that reading the selection fails.
        """
        if names is None:
            return list(self.keys)
        selected: dict[str, None] = {}
        for each in _selectors(names):
            if isinstance(each, str) and each not in others:
                self._require(each)
            if isinstance(each, str):
                selected[each] = None
            else:  # which might match a tensor of such a shard
                shards = filter(self.keys.__contains__, self.reader.unlisted_shards())
                selected |= dict.fromkeys([*_matching(each, self.keys), *shards])
        return list(selected)

    def select_plain(self, names: Names) -> set[str]:
        """Which plain values these names pick out, by the same rules as tensors."""
        plain = self.plain_values()
        return {name for each in _selectors(names) for name in _matching(each, plain)}

    def loadable(self, names: list[str], selectors: Names = None) -> list[str]:
        """Leaves out, with a warning, TensorFlow's variants and an archive's other files, unless `selectors` name them.

        Any other tensor that cannot be read stays, and is in `reader.unreadable`, so that reading it fails.
        """
        self.describe(self.keys[name] for name in names if name in self.keys)
        self.require_listed(selectors)
        specs = self.reader.specs
        if set(map(itemgetter(0), specs.values())).isdisjoint(MAY_BE_LEFT_OUT):
            return names
        named = {each for each in _selectors(selectors or ()) if isinstance(each, str)}
        types = {name: specs[self.keys[name]].dtype for name in names if name in self.keys and name not in named}
        if left_out := {name: dtype.name for name, dtype in types.items() if dtype in MAY_BE_LEFT_OUT}:
            kinds = ", ".join(sorted(set(left_out.values())))
            warn(f"{self.path}: left out {some(list(left_out))}, since {kinds} tensors have no array form")
        return [name for name in names if name not in left_out]

    def require_listed(self, selectors: Names = None) -> None:
        """Fails if the selectors match a tensor that the index omits, and that a shard opened since has shown."""
        late = {name: why for name, why in self.reader.unlisted.items() if name not in self._unlisted_at_open}
        if not late:
            return
        for selector in _selectors(_EVERY_NAME if selectors is None else selectors):
            name = next(iter(_matching(selector, late)), None)
            if name is not None:
                raise late[name]

    def metadata(self) -> dict[Any, Any]:
        """The dict that was saved as `metadata=`."""
        with reporting("read", self.path):
            return structure.decode_plain(self.reader.stored_metadata())

    @functools.cached_property
    def tree(self) -> Tree:
        """The stored structure, with its types."""
        with reporting("read", self.path):
            if not self.is_nested:
                return with_types({name: Ref(key) for name, key in self.keys.items()}, self.reader.extras)
            tree = with_types(structure.decode(self.reader.extras["structure"]), self.reader.extras)
            stored = self.reader.names()
            for ref in structure.refs(tree):
                if ref.name not in stored:
                    raise DataLossError(f"its structure has the tensor {ref.name!r}, which is not stored")
        return tree

    def typed_as_root(self, content: dict[str, Any]) -> Tree:
        """Gives `content` the stored type of a flat checkpoint's one dict, if that has any."""
        is_typed = "types" in self.reader.extras and isinstance(self.tree, Typed)
        return self.tree.holding(content) if is_typed else content

    def plain_values(self, *, typed: bool = False) -> dict[str, Any]:
        """The leaves that are not tensors, by the names that they would have."""
        leaves = structure.leaves(self.tree) if self.is_nested else ()
        return {
            structure.join(path): functools.reduce(structure.child, path, self.tree) if typed else leaf
            for path, leaf in leaves
            if not isinstance(leaf, Ref)
        }

    def require_types(self, keys: Sequence[str], types: Sequence[DType]) -> None:
        """Refuses a tensor whose type neither the framework nor the installed NumPy can hold.

        Unlike a variant, such a tensor has values, and so is never just left out.
        """
        if lacking := [dtype for dtype in set(types) if not self.framework.can_wrap(dtype)]:
            first = min(map(types.index, lacking))
            with reporting("read", self.path):
                types[first].require_in_numpy(keys[first])

    def load(self, keys: Sequence[str], progress: Progress = None) -> list[Any]:
        """Reads whole tensors as the framework's arrays. It works in columns, so that many small ones stay quick."""
        reader, framework = self.reader, self.framework
        types, shapes, sizes = columns(list(map(reader.specs.__getitem__, keys)), 0, 1, 2)
        self.require_types(keys, types)
        if framework.name == "dask":
            from .dask import lazy_array

            return [lazy_array(reader, key, self.verify) for key in keys]
        assembly.require_whole(reader, keys, types)
        if self._maps is None:
            arrays = unread = framework.empty_all(shapes, types)
        else:
            views = [assembly.mapped(reader, key, self.verify, self._maps, framework.name == "torch") for key in keys]
            arrays = [framework.empty(shapes[n], types[n]) if view is None else view for n, view in enumerate(views)]
            unmapped = [view is None for view in views]
            keys, unread = list(itertools.compress(keys, unmapped)), list(itertools.compress(arrays, unmapped))
        with Meter(progress, sum(sizes), f"loading {reader.location.name}") as meter:
            assembly.fill_new(reader, keys, unread, self.verify, meter)
        return framework.wrap_all(arrays, types)

    def close(self) -> None:
        self._maps = None
        self.reader.close()
