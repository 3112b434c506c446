"""Defines what an operation declares about its inputs, outputs and attributes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Literal, NamedTuple, TypeAlias

AttrKind: TypeAlias = Literal[
    "string", "int", "float", "bool", "type", "shape", "tensor", "func",
    "list(string)", "list(int)", "list(float)", "list(bool)", "list(type)", "list(shape)", "list(tensor)", "list(func)",
]  # fmt: skip


class TFE_InputDef(NamedTuple):
    """An input or an output. Its type is `dtype`, or that of `type_attr`, which all who name it must share.

    A list's `type_attr` has a type for each item. With `number_attr`, which is its length, it has one for all.
    """

    name: str
    dtype: int | None = None  # None allows any
    rank: int | None = None  # None allows any
    is_list: bool = False
    type_attr: str | None = None
    number_attr: str | None = None


TFE_OutputDef = TFE_InputDef


class TFE_AttrDef(NamedTuple):
    """An attribute that an operation declares.

    `kind` is "string", "int", "float", "bool", "type", "shape", "tensor" or "func", or such as "list(int)".
    """

    name: str
    kind: AttrKind
    default: Any = None  # None makes it required
    allowed: Collection[Any] | None = None  # the types, or the strings, that it may be; None allows any


class Attr(NamedTuple):
    """A value as it was set or stored, before its kind is checked against the declared one."""

    kind: str
    value: Any


class Func(NamedTuple):
    """The value of a "func" attribute."""

    name: str
    attrs: dict[str, Attr]


KINDS = ("string", "int", "float", "bool", "type", "shape", "tensor", "placeholder", "func")  # as TF_AttrType counts
