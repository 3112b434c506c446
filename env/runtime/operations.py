"""Defines what an operation is, keeps the registry of them, and checks a call against its definition."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from filesystems.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError

from ..core.datatypes import TF_DataType
from ..core.declarations import Attr, AttrKind, TFE_AttrDef, TFE_InputDef
from .shapes import with_rank
from .tensors import Shape, Tensor, name_of

_KINDS = list(get_args(AttrKind))
_CHEAP_TO_COMPARE = {"string", "int", "bool", "type"}


@dataclasses.dataclass(eq=False)
class Definition:
    """An operation: its inputs, outputs and attributes, and how it runs.

    `kernel` takes arrays and `shapes` takes tensors, one for each input, and then the attributes that they name.
    Both give a list, or the only output by itself. In place of a kernel, `body(context, call, inputs, device)` does the
    work by executing other operations on that context.
    """

    name: str
    inputs: Sequence[TFE_InputDef]
    outputs: Sequence[TFE_InputDef] | None  # None: only running it tells
    attrs: Sequence[TFE_AttrDef] = ()
    kernel: Callable[..., Any] | None = None
    shapes: Callable[..., Any] | None = None  # it raises for shapes that do not fit, and so a kernel need not check
    body: Callable[..., list[Tensor]] | None = None
    function: Any = None  # the one that it runs, if it is a function's
    is_stateful: bool = False  # so that no optimizer folds, drops or moves it
    is_quiet: bool = False  # it overflows or divides by zero without a warning
    needs_site: bool = False  # its kernel's first argument is where it runs
    lacks: Collection[int] = ()  # types that its definition allows, and for which TensorFlow has no CPU kernel either

    def __post_init__(self) -> None:
        self.kinds = {attr.name: attr.kind for attr in self.attrs}
        self.has_lists = any(each.is_list for each in self.inputs)
        self.has_one_output = self.outputs is not None and [each.is_list for each in self.outputs] == [False]
        self.has_ranks = any(each.rank is not None for each in self.inputs)
        self.is_cheap_to_remember = not self.body and _CHEAP_TO_COMPARE.issuperset(self.kinds.values())

    def kind_of(self, attr: str) -> str:
        """Gives the declared kind of an attribute, and refuses an unknown name."""
        if attr not in self.kinds:
            raise InvalidArgumentError(f"{self.name}: attribute {attr!r} is not among {list(self.kinds)}")
        return self.kinds[attr]

    def checked(self, attrs: Mapping[str, Attr]) -> dict[str, Any]:
        """Checks the attributes' kinds, and gives their values. An empty stored list fits any kind of list."""
        for name, (kind, _) in attrs.items():
            if kind != (declared := self.kind_of(name)) and not (kind == "list()" and declared.startswith("list")):
                raise InvalidArgumentError(f"{self.name}: attribute {name!r} is a {declared}, not a {kind}")
        return {name: attr.value for name, attr in attrs.items()}

    def lengths_for(self, count: int, attrs: Mapping[str, Any]) -> tuple[int, ...]:
        """How `count` tensors in a row divide among its inputs. One list may take what the others leave."""
        lengths = [length_of(each, attrs) for each in self.inputs]
        if lengths.count(None) == 1 or sum(each.is_list for each in self.inputs) == 1:
            at = lengths.index(None) if None in lengths else [each.is_list for each in self.inputs].index(True)
            lengths[at] = max(0, count - sum(filter(None, lengths[:at] + lengths[at + 1 :])))
        if None in lengths or sum(filter(None, lengths)) != count:
            raise self.wrong_inputs(count)
        return tuple(length or 0 for length in lengths)

    def wrong_inputs(self, count: int) -> InvalidArgumentError:
        """Gives the error for `count` inputs that do not match the declared ones."""
        names = ", ".join(f"{each.name} (a list)" if each.is_list else each.name for each in self.inputs) or "none"
        return InvalidArgumentError(f"{self.name}: its inputs are {names}, which the {count} given do not match")

    def bind(self, types: tuple[TF_DataType, ...], attrs: dict[str, Any], lengths: tuple[int, ...] = ()) -> Call:
        """Checks the input types and attributes, and gives the call. The result is cached where that is cheap."""
        if self.is_cheap_to_remember:
            return _bind_again(self, types, tuple(attrs.items()), lengths)
        return _bind(self, types, attrs.items(), lengths)


class Call(NamedTuple):
    """An operation with all its attributes settled, for inputs of certain types."""

    definition: Definition
    attrs: dict[str, Any]
    lengths: tuple[int, ...]  # how many tensors each input has
    types: tuple[TF_DataType, ...] | None  # of the outputs
    kernel: Any  # None if it has a body, or is only for shapes
    infer: Callable[..., Any] | None

    def grouped(self, items: list[Any]) -> list[Any]:
        """Groups a flat list as the kernel takes it, with a list for each input that is one."""
        if not self.definition.has_lists:
            return items
        rest = iter(items)
        groups = [list(itertools.islice(rest, length)) for length in self.lengths]
        return [group if each.is_list else group[0] for each, group in zip(self.definition.inputs, groups, strict=True)]

    def outputs(self) -> list[tuple[TFE_InputDef, int]]:
        """For each tensor that it gives: the output that it is of, and its place in that."""
        return [(each, n) for each in self.definition.outputs or () for n in range(length_of(each, self.attrs) or 0)]

    def _require_ranks(self, inputs: list[Tensor]) -> None:
        for declared, given in zip(self.definition.inputs, self.grouped(inputs), strict=True):
            if declared.rank is not None:
                for tensor in given if declared.is_list else [given]:
                    with_rank(tensor, declared.rank, declared.name)

    def shapes(self, inputs: list[Tensor]) -> list[Shape]:
        """Checks the inputs' shapes, and gives those of the outputs as far as they tell."""
        definition = self.definition
        try:
            if definition.has_ranks:
                self._require_ranks(inputs)
            if self.infer is None:
                return [None if each.rank is None else (-1,) * each.rank for each, _ in self.outputs()]
            found = self.infer(*self.grouped(inputs))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self.definition.name}: {error}") from error
        return [found] if self.definition.has_one_output else list(found)


def length_of(declared: TFE_InputDef, attrs: Mapping[str, Any]) -> int | None:
    """How many tensors an input or an output has; None for a list whose attribute is not set."""
    if not declared.is_list:
        return 1
    if declared.number_attr:
        return attrs.get(declared.number_attr)
    return len(attrs[declared.type_attr]) if declared.type_attr and declared.type_attr in attrs else None


def attrs_from(declared: TFE_InputDef, types: Sequence[TF_DataType]) -> Iterable[tuple[str, Any]]:
    """What an input's tensors say of the attributes."""
    if declared.number_attr:
        yield declared.number_attr, len(types)
    if declared.type_attr and declared.is_list and not declared.number_attr:
        yield declared.type_attr, list(types)
    elif declared.type_attr:
        yield from ((declared.type_attr, each) for each in types)


def _shown(value: Any) -> str:
    return name_of(value) if isinstance(value, TF_DataType) else repr(value)


def _settle(definition: Definition, groups: list[list[TF_DataType]], attrs: dict[str, Any]) -> dict[str, Any]:
    """Completes the attributes from the inputs' types and the defaults, and checks that all of them agree."""
    for declared, types in zip(definition.inputs, groups, strict=True):
        if not types and not definition.body:
            raise InvalidArgumentError(f"input {declared.name!r} needs at least one tensor")
        if declared.dtype is not None and (wrong := [each for each in types if each != declared.dtype]):
            cause = f"input {declared.name!r} must be of type {name_of(declared.dtype)}, not {name_of(wrong[0])}"
            raise InvalidArgumentError(cause)
        for name, value in attrs_from(declared, types):
            if attrs.setdefault(name, value) != value:
                cause = (
                    f"attribute {name!r} is {_shown(attrs[name])}, but input {declared.name!r} gives {_shown(value)}"
                )
                raise InvalidArgumentError(cause)
    for name, kind, default, allowed in definition.attrs:
        if name not in attrs and default is None:
            raise InvalidArgumentError(f"attribute {name!r} is not set")
        value = attrs.setdefault(name, default)
        if allowed is None:
            continue
        for each in value if kind.startswith("list") else [value]:
            if each not in allowed:
                choices = ", ".join(sorted(map(_shown, allowed)))
                raise InvalidArgumentError(f"attribute {name!r} cannot be {_shown(each)}, only {choices}")
    return attrs


def types_of(declared: TFE_InputDef, attrs: dict[str, Any]) -> list[TF_DataType]:
    """Gives the type of each tensor of an input or an output, under these attributes."""
    given: Any = attrs[declared.type_attr] if declared.type_attr else declared.dtype
    return list(map(TF_DataType, given if isinstance(given, list) else [given] * (length_of(declared, attrs) or 0)))


@functools.cache
def keywords_of(function: Callable[..., Any]) -> frozenset[str] | None:
    """The names of its parameters; None if it takes any."""
    parameters = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return frozenset(each.name for each in parameters)


def with_attrs(function: Any, attrs: dict[str, Any]) -> Any:
    """A kernel or a shape rule, bound to the attributes that it names."""
    wanted = keywords_of(function) if function else frozenset()
    chosen = {name: value for name, value in attrs.items() if wanted is None or name in wanted}
    return functools.partial(function, **chosen) if chosen else function


def _bind(
    definition: Definition, types: tuple[TF_DataType, ...], given: Iterable[tuple[str, Any]], lengths: tuple[int, ...]
) -> Call:
    attrs, rest = dict(given), iter(types)
    lengths = lengths or definition.lengths_for(len(types), attrs)
    try:
        attrs = _settle(definition, [list(itertools.islice(rest, length)) for length in lengths], attrs)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{definition.name}: {error}") from error
    if definition.lacks and attrs["T"] in definition.lacks:
        raise NotFoundError(f"{definition.name}: it has no kernel for {name_of(attrs['T'])}")
    outputs = definition.outputs
    results = None if outputs is None else tuple(dtype for each in outputs for dtype in types_of(each, attrs))
    kernel, infer = (with_attrs(function, attrs) for function in (definition.kernel, definition.shapes))
    return Call(definition, attrs, lengths, results, kernel, infer)


_bind_again = functools.lru_cache(maxsize=4096)(_bind)
DEFINITIONS: dict[str, Definition] = {}


def _why_malformed(definition: Definition) -> str | None:
    if not all(isinstance(each, TFE_InputDef) for each in (*definition.inputs, *(definition.outputs or ()))):
        return "its inputs and outputs must be lists of TFE_InputDef"
    if not all(each.kind in _KINDS for each in definition.attrs):
        return f"each attribute must be of a kind in {_KINDS}"
    known = {*definition.kinds, *(name for each in definition.inputs for name in (each.type_attr, each.number_attr))}
    for each in definition.outputs or ():
        has_type = each.type_attr in known - {None} or (each.dtype and not each.type_attr)
        if (
            not has_type
            or each.number_attr not in known | {None}
            or (each.is_list and not (each.type_attr or each.number_attr))
        ):
            return f"its attributes do not give the type and the length of output {each.name!r}"
    return None


def define(definition: Definition) -> None:
    """Registers an operation for all contexts. It refuses a malformed one, and a name that is taken."""
    if why := _why_malformed(definition):
        raise InvalidArgumentError(f"register {definition.name}: {why}")
    if DEFINITIONS.setdefault(definition.name, definition) is not definition:
        raise AlreadyExistsError(f"register {definition.name}: an operation of that name exists")


def look_up(name: str) -> Definition:
    """Gives the registered operation of that name, or raises NOT_FOUND."""
    if name not in DEFINITIONS:
        raise NotFoundError(f"there is no operation {name!r:.200}, only {', '.join(sorted(DEFINITIONS))}")
    return DEFINITIONS[name]
