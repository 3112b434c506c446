"""Runs an operation's shape rule by itself, for inputs that do not exist and whose types may be unknown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from filesystems.errors import InvalidArgumentError, NotFoundError

from .operations import Call, Definition, keywords_of, length_of, with_attrs
from .tensors import Dense, Shape, Tensor, name_of


class _OnlyShape(Tensor):
    """It has no type, which no shape rule asks an input for."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape


def _with_lengths(definition: Definition, lengths: tuple[int, ...], given: dict[str, Any]) -> dict[str, Any]:
    """The attributes, with those that give the lengths of its input lists."""
    attrs = dict(given)
    for declared, length in zip(definition.inputs, lengths, strict=True):
        if length_of(declared, attrs) not in (None, length) or not (length or definition.body):
            raise definition.wrong_inputs(sum(lengths))
        if declared.number_attr:
            attrs[declared.number_attr] = length
        elif declared.is_list and declared.type_attr:
            attrs.setdefault(declared.type_attr, [None] * length)
    return attrs


def _with_defaults(definition: Definition, given: dict[str, Any]) -> dict[str, Any]:
    """A type that is not set is None. Any other attribute may be missing only if the shapes do not depend on it."""
    attrs = {each.name: each.default for each in definition.attrs if each.default is not None or each.kind == "type"}
    attrs |= given
    read = keywords_of(definition.shapes) if definition.shapes else frozenset()
    counts = {each.number_attr or each.type_attr for each in definition.outputs or () if each.is_list}
    for name in definition.kinds:
        if name not in attrs and (read is None or name in read or name in counts):
            raise NotFoundError(f"{definition.name}: attribute {name!r} is not set")
    return attrs


def _require_usable_values(call: Call, inputs: list[Tensor]) -> None:
    """A rule would take floats for sizes or axes."""
    definition = call.definition
    allowed = {each.name: each.allowed for each in definition.attrs}
    for declared, given in zip(definition.inputs, call.grouped(inputs), strict=True):
        types = [declared.dtype] if declared.dtype else allowed.get(declared.type_attr or "")
        for tensor in given if declared.is_list else [given]:
            if isinstance(tensor, Dense) and types is not None and tensor.dtype not in types:
                cause = f"input {declared.name!r} cannot be of type {name_of(tensor.dtype)}"
                raise InvalidArgumentError(f"{definition.name}: {cause}")


def output_shapes(definition: Definition, attrs: dict[str, Any], inputs: Sequence[Dense | Shape]) -> list[Shape]:
    """Infers the shapes of an operation's outputs. Each of `inputs` is its values, if known, or else its shape."""
    if definition.outputs is None:
        raise InvalidArgumentError(f"{definition.name}: it has no shapes, as it was registered without outputs")
    lengths = definition.lengths_for(len(inputs), attrs)
    attrs = _with_defaults(definition, _with_lengths(definition, lengths, attrs))
    call = Call(definition, attrs, lengths, None, None, with_attrs(definition.shapes, attrs))
    tensors: list[Tensor] = [each if isinstance(each, Dense) else _OnlyShape(each) for each in inputs]
    _require_usable_values(call, tensors)
    return call.shapes(tensors)
