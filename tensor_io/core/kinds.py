"""Defines the types that come back as themselves: the standard library's, and those that the user registers.

A file only names a kind. What that name makes is decided here, or by the running program.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import datetime
import enum
import pathlib
import types
import zoneinfo
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from filesystems.errors import AlreadyExistsError, InvalidArgumentError
from filesystems.internal import require_type

from . import dtypes, structure
from .boxes import Shape
from .dtypes import DType
from .holders import Fit, Holder
from .notices import warn
from .structure import Tree, Typed

ORDERED_DICT = "OrderedDict"  # its notes are the `_metadata` of torch's state dict
COUNTER = "Counter"
STATE_DICT = "state_dict"  # on a container that was saved through that method, and on an optimizer with its notes
ATTRIBUTES = "attributes"  # on a container that has some beside its items. They are one more item, under this key:
ATTRIBUTES_KEY = "__dict__"
PER_RANK = "PerRank"  # on a dict from each rank to its own value. Its notes are the number of ranks
STAGES = "stages"  # on a dict of the optimizers of a pipeline's stages
ENUM = "Enum"
PLAIN_ENUM = "PlainEnum"  # one that is an int or a str too
HARMLESS_TO_IGNORE = (ORDERED_DICT, COUNTER, STATE_DICT, PLAIN_ENUM)  # a reader of version 1 gives their content
USERS = "user:"


class Kind(Holder):
    """A holder whose name is stored with the state, so that a load can make the object again without `into=`."""

    def __init__(self, name: str, to_state: Callable[[Any], Any], from_state: Callable[[Any], Any]) -> None:
        self.name = name
        self._to_state = to_state
        self._from_state = from_state

    def state(self, value: Any) -> Typed:
        return Typed(self.name, self._to_state(value), self.notes(value))

    def notes(self, value: Any) -> Tree:
        """Gives the plain values that are stored beside the state, such as a deque's `maxlen`; or None."""
        return None

    def revive(self, state: Any, notes: Tree) -> Any:
        """Makes an object from its loaded state and its notes."""
        return self._from_state(state)

    def template(self, value: Any, stored: Tree) -> Any:
        return self._to_state(value)

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        """Gives `state`, which the stored kind has already made an object. An empty set or deque is filled in place."""
        if type(value) is type(state) and isinstance(value, set | collections.deque) and not value:
            fill = value.update if isinstance(value, set) else value.extend
            fill(state)
            return value
        return state


def versions_in(stored: Tree) -> dict[Any, Any]:
    """Gives a stored state dict's `_metadata`; empty if it has none."""
    has_some = isinstance(stored, Typed) and stored.kind == ORDERED_DICT and isinstance(stored.notes, dict)
    return {name: each for name, each in stored.notes.items() if isinstance(each, dict)} if has_some else {}


def is_per_rank(stored: Tree) -> bool:
    """Tells whether a stored node was saved from a `PerRank`."""
    return isinstance(stored, Typed) and stored.kind == PER_RANK


class Borrowed(NamedTuple):
    """What a save notes of an array that an object works on. `keys` are its stored tensors, if it has any."""

    keys: list[str]
    dtype: DType
    shape: Shape

    def as_note(self) -> Tree:
        """Gives it as the plain values that `borrowed_in` reads."""
        return [self.keys, self.dtype.name, list(self.shape)]


def borrowed_in(stored: Tree) -> list[Borrowed | None]:
    """Reads the notes on an object's `borrowed` arrays; empty if it has none."""

    def read(note: Tree) -> Borrowed | None:
        match note:
            case [list(keys), str(dtype), list(shape)] if dtype in dtypes.BY_NAME:
                return Borrowed(list(map(str, keys)), dtypes.BY_NAME[dtype], tuple(shape))
        return None

    has_some = isinstance(stored, Typed) and stored.kind == STATE_DICT and isinstance(stored.notes, list)
    return list(map(read, stored.notes)) if has_some else []


def following(stored: Typed, new_keys: Mapping[str, str]) -> Typed:
    """Gives the node with its notes on borrowed arrays changed to `new_keys`.

    A key that is not among those is dropped, since its tensor has been left out.
    """
    notes = [
        note and note._replace(keys=[new_keys[key] for key in note.keys if key in new_keys]).as_note()
        for note in borrowed_in(stored)
    ]
    return Typed(stored.kind, stored.content, notes or stored.notes)


class DictWithAttributes(dict[Any, Any]):
    """What a container with attributes comes back as, without `into=`."""


def with_attributes(container: Any, attributes: dict[str, Any]) -> Any:
    """Sets attributes on a container, and gives it. A plain dict first becomes a `DictWithAttributes`."""
    container = DictWithAttributes(container) if type(container) is dict else container
    for name, value in attributes.items():
        if not name.startswith("__"):  # which no save stores, and by which a file could change the object's class
            object.__setattr__(container, name, value)
    return container


def aliases_in(container: Any, attributes: dict[str, Any], notes: Tree) -> dict[str, Any]:
    """Gives the attributes that are only other names for a part of a container, found by the paths in its notes."""
    whole, found = dict(structure.children(container) or ()) | {ATTRIBUTES_KEY: attributes}, {}
    for name, path in structure.children(structure.child(notes, "aliases")) or ():
        part: Any = whole
        for _, key in structure.children(path) or ():
            items = part if isinstance(part, Mapping) else dict(structure.children(part) or ())
            part = items[key] if structure.is_plain(key) and key in items else structure.ABSENT
        if isinstance(name, str) and part is not structure.ABSENT and part is not whole:
            found[name] = part
    return found


class _Attributes(Kind):
    def revive(self, state: Any, notes: Tree) -> Any:
        """Gives the container with its attributes set. One that would hide a method stays under its key."""
        attributes = state.pop(ATTRIBUTES_KEY, {})
        aliases = aliases_in(state, attributes, notes)
        if hiding := {name: attributes.pop(name) for name in list(attributes) if hasattr(type(state), name)}:
            state[ATTRIBUTES_KEY] = hiding
        aliases = {name: each for name, each in aliases.items() if not hasattr(type(state), name)}
        return with_attributes(state, attributes | aliases)


class _OrderedDict(Kind):
    fit = Fit.OPEN
    goes_by_items = True

    def notes(self, value: Any) -> Tree:
        with contextlib.suppress(InvalidArgumentError):  # it is absent, or not torch's
            return structure.decode(structure.encode_plain(getattr(value, "_metadata", None)))  # type: ignore[arg-type]

    def revive(self, state: Any, notes: Tree) -> Any:
        made: Any = collections.OrderedDict(state)
        if notes is not None:
            made._metadata = collections.OrderedDict(notes)
        return made

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        if not isinstance(state, dict):
            return state
        made = copy.copy(value) if value else value  # an empty container is filled in place
        made.update(state)
        if versions := versions_in(stored):
            made._metadata = collections.OrderedDict(getattr(value, "_metadata", {})) | versions
        return made


class _Counter(Kind):
    fit = Fit.OPEN
    goes_by_items = True

    def template(self, value: Any, stored: Tree) -> Any:
        return value

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        return collections.Counter(state) if type(state) is dict else state


class _Deque(Kind):
    def notes(self, value: Any) -> Tree:
        return value.maxlen

    def revive(self, state: Any, notes: Tree) -> Any:
        return collections.deque(state, notes)


class _Namespace(Kind):
    fit = Fit.OPEN

    def template(self, value: Any, stored: Tree) -> Any:
        return dict(vars(value))

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        return type(value)(**state) if isinstance(state, dict) else state


class _Enums(Holder):
    """A member is stored as its value, and its notes name its class."""

    def __init__(self) -> None:
        self.names: dict[type, str] = {}
        self.classes: dict[str, type] = {}

    def state(self, value: Any) -> Typed:
        name = self.names.get(type(value), type(value).__qualname__)
        return Typed(PLAIN_ENUM if structure.is_plain(value) else ENUM, value.value, name)

    def template(self, value: Any, stored: Tree) -> Any:
        return None

    def state_in(self, stored: Tree) -> Tree:
        return stored.content if isinstance(stored, Typed) and stored.kind in (ENUM, PLAIN_ENUM) else stored

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        return None if stored is None else self.member(type(value), state)

    @staticmethod
    def member(cls: type, state: Any) -> Any:
        try:
            return cls(state)
        except ValueError:
            warn(f"{cls.__qualname__} has no member for the stored {state!r:.200}, so that was loaded as it is")
            return state


def _in_order(items: Any) -> list[Any]:
    """So that equal sets are stored alike. A NumPy scalar would come back as an array, which no set can hold."""
    return sorted(map(structure.plain_scalar, items), key=repr)


class _Time(Kind):
    """Its state is ISO text, which has only the offset. Its notes have the zone, and which of a repeated hour it is."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls.__name__, cls.isoformat, cls.fromisoformat)

    def notes(self, value: Any) -> Tree:
        zone, notes = value.tzinfo, {"fold": 1} if value.fold else {}
        if isinstance(zone, zoneinfo.ZoneInfo) and zone.key:
            return notes | {"zone": zone.key}
        if zone is not None and zone.utcoffset(None) is None:  # so its offset changes
            cause = f"has the time zone {zone!r:.100}, which cannot be stored"
            raise InvalidArgumentError(f"{cause}: give it a zoneinfo.ZoneInfo by name, or a fixed offset")
        is_named = zone is not None and zone.tzname(None) != datetime.timezone(zone.utcoffset(None)).tzname(None)
        return notes | ({"name": zone.tzname(None)} if is_named and zone.tzname(None) else {}) or None

    def revive(self, state: Any, notes: Tree) -> Any:
        notes = dict(notes or {})
        made = self._from_state(state).replace(fold=notes.get("fold", 0))
        if "name" in notes:
            return made.replace(tzinfo=datetime.timezone(made.utcoffset(), notes["name"]))
        if "zone" not in notes:
            return made
        zoned = made.replace(tzinfo=zoneinfo.ZoneInfo(notes["zone"]))
        # If the zone's rules have changed since, it is the instant that stays.
        has_moved = isinstance(made, datetime.datetime) and zoned.utcoffset() != made.utcoffset()
        return made.astimezone(zoned.tzinfo) if has_moved else zoned


ENUMS = _Enums()
_PATH = Kind("Path", pathlib.PurePath.as_posix, pathlib.Path)
_BY_CLASS: dict[type, Kind] = {
    collections.OrderedDict: _OrderedDict(ORDERED_DICT, dict, collections.OrderedDict),
    collections.Counter: _Counter(COUNTER, dict, collections.Counter),
    collections.deque: _Deque("deque", list, collections.deque),
    set: Kind("set", _in_order, set),
    frozenset: Kind("frozenset", _in_order, frozenset),
    bytearray: Kind("bytearray", bytes, lambda data: bytearray(memoryview(data))),
    complex: Kind("complex", repr, complex),
    range: Kind("range", lambda each: (each.start, each.stop, each.step), lambda bounds: range(*bounds)),
    argparse.Namespace: _Namespace("Namespace", vars, lambda fields: argparse.Namespace(**fields)),
    types.SimpleNamespace: _Namespace("SimpleNamespace", vars, lambda fields: types.SimpleNamespace(**fields)),
    pathlib.PosixPath: _PATH,
    pathlib.WindowsPath: _PATH,
    pathlib.PurePosixPath: Kind("PurePosixPath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: Kind("PureWindowsPath", str, pathlib.PureWindowsPath),
    datetime.date: Kind("date", datetime.date.isoformat, datetime.date.fromisoformat),
    **{cls: _Time(cls) for cls in (datetime.time, datetime.datetime)},
    datetime.timedelta: Kind(
        "timedelta", lambda span: (span.days, span.seconds, span.microseconds), lambda parts: datetime.timedelta(*parts)
    ),
}
_OF_NO_CLASS = (
    *(Kind(name, dict, lambda state: state) for name in (STATE_DICT, PER_RANK, STAGES)),
    _Attributes(ATTRIBUTES, dict, dict),
)
_BY_NAME = {kind.name: kind for kind in (*_BY_CLASS.values(), *_OF_NO_CLASS)}
_registered: dict[str, str] = {}  # each name's class, by its own name: a notebook may define it anew


def of(value: Any) -> Holder | None:
    """Gives the holder for an enum, or for a value of a standard or registered class; None for any other."""
    return _BY_CLASS.get(type(value)) or (ENUMS if isinstance(value, enum.Enum) else None)


def named(name: str) -> Kind | None:
    """Gives the kind that is stored under this name; None if this program has none."""
    return _BY_NAME.get(name)


def register_type(
    cls: type,
    name: str,
    to_state: Callable[[Any], Any] | None = None,
    from_state: Callable[[Any], Any] | None = None,
) -> None:
    """Lets a state hold objects of exactly this class. The program that loads them registers the same `name`.

    `to_state(object)` gives anything that can be saved, and `from_state(that)` makes the object again. An enum needs
    neither.
    """
    require_type("cls", cls, type, "a class")
    require_type("name", name, str, "text such as 'myproject.Vocabulary'")
    if not name or cls in (*structure.PLAIN_TYPES, dict, list, tuple):
        raise InvalidArgumentError(f"register {name!r}: it needs a name, and a class that is not already plain")
    if _registered.get(name, cls.__qualname__) != cls.__qualname__:
        raise AlreadyExistsError(f"register {name!r}: that is the name of {_registered[name]}; choose another")
    if to_state is from_state is None and issubclass(cls, enum.Enum):
        ENUMS.names[cls] = name
        ENUMS.classes[name] = ENUMS.classes[cls.__qualname__] = cls
    elif callable(to_state) and callable(from_state):
        _BY_CLASS[cls] = _BY_NAME[USERS + name] = Kind(USERS + name, to_state, from_state)
    else:
        raise InvalidArgumentError(f"register {name!r}: to_state and from_state must both be functions")
    _registered[name] = cls.__qualname__
