"""Adds and removes a context's functions, which it then executes by name as it does any operation."""

from __future__ import annotations

from filesystems.errors import InvalidArgumentError

from .context import Context
from .eager import EagerContext
from .functions import Function
from .graph_defs import encode_function
from .operations import DEFINITIONS


def add(context: Context, function: Function) -> None:
    """Adds a function to the context. Adding the same one again does nothing, and another of its name is refused."""
    root, name = context.root, function.name
    if name in DEFINITIONS:
        raise InvalidArgumentError(f"add the function {name}: an operation has that name")
    definition = root.define_function(function) if isinstance(root, EagerContext) else function.definition()
    present = root.functions.setdefault(name, definition).function
    if present is not function and encode_function(present) != encode_function(function):
        raise InvalidArgumentError(f"add the function {name}: the context has another of that name")


def remove(context: Context, name: str) -> None:
    """Removes the context's function of that name, which must exist."""
    if context.functions.pop(name, None) is None:
        raise InvalidArgumentError(f"remove the function {name}: the context has none of that name")
