"""Gives short ways to declare the built-in operations."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from ...core.datatypes import TF_DataType
from ...core.declarations import TFE_AttrDef, TFE_InputDef
from ..operations import Definition, define
from ..tensors import INDICES, types_named

QUANTIZED = types_named("qint8", "quint8", "qint16", "quint16", "qint32")  # which most definitions allow, in vain


def typed(allowed: Collection[int] | None = None, name: str = "T", default: int | None = None) -> TFE_AttrDef:
    """Declares a type attribute, which may be any of `allowed`."""
    return TFE_AttrDef(name, "type", default, allowed)


def index_type(name: str, default: TF_DataType = TF_DataType.TF_INT32) -> TFE_AttrDef:
    """Declares a type attribute that is int32 or int64."""
    return typed(INDICES, name, default)


def flag(name: str) -> TFE_AttrDef:
    """Declares a boolean attribute that is false by default."""
    return TFE_AttrDef(name, "bool", False)


def _argument(text: str) -> TFE_InputDef:
    name, _, kind = text.partition(":")
    if kind == "resource":
        return TFE_InputDef(name, TF_DataType.TF_RESOURCE)
    number, star, type_attr = (kind or "T").rpartition("*")
    return TFE_InputDef(name, is_list=bool(star), type_attr=type_attr, number_attr=number or None)


def operation(
    signature: str,
    attrs: list[TFE_AttrDef],
    kernel: Callable[..., Any],
    shapes: Callable[..., Any] | None,
    **options: Any,
) -> None:
    """Registers a built-in operation.

    `signature` is as "Name x y:Tidx -> z". An argument's type attribute is T unless it names another.
    "xs:N*T" is a list of N tensors of one type, and "xs:*T" a list of the types T.
    """
    (name, *inputs), outputs = map(str.split, signature.split("->"))
    takes, gives = list(map(_argument, inputs)), list(map(_argument, outputs))
    define(Definition(name, takes, gives, attrs, kernel, shapes, is_quiet=True, **options))
