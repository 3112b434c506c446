"""Answers small questions about a template, for a state that is taken as it is stored."""

from __future__ import annotations

import collections
import contextlib
import copy
import enum
from collections.abc import Mapping
from typing import Any

from filesystems.errors import InvalidArgumentError

from ...core import kinds, limits, structure
from ...core.holders import Fit
from ...core.structure import ABSENT, Tree, Typed, bare
from ...formats.shared.extras import types_in
from ...formats.shared.reader import Spec
from ...frameworks import adapters, attributes, objects
from ...frameworks.base import Framework
from ...frameworks.per_rank import PerRank


def twin_for(framework: Framework, template: Any, stored: Spec) -> Any:
    """A target of the stored type that is placed like `template`. None if that is no pattern for this tensor."""
    with contextlib.suppress(InvalidArgumentError):
        if stored.dtype.is_raw and framework.describe(template)[1] == stored.shape:
            return framework.twin(template, stored.dtype)


def is_parameter(array: Any) -> bool:
    """Whether an optimizer may hold this very array."""
    is_trained = getattr(array, "requires_grad", False) and getattr(array, "is_leaf", False)
    return is_trained or any(base.__name__ in ("Parameter", "Variable") for base in type(array).__mro__)


def holds_state(attribute: Any, depth: int = 0) -> bool:
    """Whether it has a parameter, or an object such as a module. Any other array may be a derived table."""
    holder = objects.holder_of(attribute)
    if depth > limits.NESTING or (holder and holder.order is not None):  # a match refuses the first
        return True
    if adapters.of(attribute):
        return is_parameter(attribute)
    parts = (*(structure.children(attribute) or ()), *attributes.of(attribute).items())
    return any(holds_state(part, depth + 1) for _, part in parts if not structure.is_plain(part))


def made_like(template: Any, loaded: Any) -> Any:
    """What was loaded, in the template's class of container."""
    if isinstance(template, Mapping) and type(loaded) is dict and type(template) is not dict:
        if not isinstance(template, dict):
            return type(template)(loaded)  # type: ignore[call-arg]
        emptied = copy.copy(template)
        for key in template.keys() - loaded.keys():
            del emptied[key]
        return structure.rebuilt(emptied, loaded)
    if isinstance(template, list | tuple) and type(loaded) in (list, tuple) and not structure.has_fields(template):
        return type(template)(loaded) if isinstance(template, type(loaded)) else loaded
    return loaded


def is_all_plain(value: Any) -> bool:
    """Whether it holds no array, and no container of a type that must be kept."""
    if type(value) in (dict, list, tuple, collections.Counter):
        return all(map(is_all_plain, value.values() if isinstance(value, dict) else value))
    if structure.is_plain(value):
        return True
    kind = kinds.of(value) or adapters.kind_of(value)
    return bool(kind and kind.fit is Fit.LOOSE and is_all_plain(kind.template(value, ABSENT)))


def classes_of(value: Any) -> Any:
    """A pattern for the further items of a list: without arrays or objects, which must not be loaded twice."""
    if isinstance(value, enum.Enum):
        return value
    if objects.holder_of(value) or adapters.of(value) or (items := structure.children(value)) is None:
        return None
    pattern = structure.rebuilt(value, {key: classes_of(item) for key, item in items})
    beside = {name: classes_of(each) for name, each in attributes.of(pattern).items()}
    return kinds.with_attributes(pattern, beside) if beside else pattern


def pattern_for(last: Any, stored: Tree) -> Any:
    """For an item beyond a list's length: the classes of its `last`, if the stored item has their fields."""
    return classes_of(last) if _has_form_of(last, stored) else None


def _has_form_of(value: Any, stored: Tree) -> bool:
    if isinstance(value, enum.Enum):
        return isinstance(stored, Typed) and stored.notes == kinds.ENUMS.state(value).notes
    if objects.holder_of(value) or (items := structure.children(value)) is None:
        return True
    own, theirs = dict(items), dict(structure.children(bare(stored)) or ())
    if structure.has_fields(value) and own.keys() != theirs.keys() - {kinds.ATTRIBUTES_KEY}:
        return False
    return all(_has_form_of(item, theirs[key]) for key, item in own.items() if theirs.get(key) is not None)


def is_anothers(template: Any, stored: Tree) -> bool:
    """Whether a stored dict is plainly not this object's state, as when `into=optimizer` meets a whole training state.

    Some objects would take it and not complain. Keys that are all numbers may rightly differ.
    """
    stored = bare(stored)
    if not (isinstance(template, dict) and isinstance(stored, dict) and template and stored):
        return False
    are_numbered = all(type(key) is int for key in (*stored, *template))
    return stored.keys().isdisjoint(template) and not are_numbered


def holds_per_rank(node: Tree) -> bool:
    """Whether a stored node is, or has within it, what `PerRank` has stored."""
    return any(typed.kind == kinds.PER_RANK for _, typed in types_in(node))


def takes_each_ranks(template: Any) -> bool:
    """Whether a template fits what `PerRank` has stored: it is one, or takes anything, or is a dict by rank."""
    is_by_rank = isinstance(template, dict) and bool(template) and all(type(key) is int for key in template)
    return template is None or isinstance(template, PerRank) or is_by_rank
