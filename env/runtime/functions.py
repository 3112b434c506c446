"""Represents a function: operations that were traced or imported, and can run again on any context."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from filesystems.errors import InvalidArgumentError, ResourceExhaustedError

from ..core.datatypes import TF_DataType
from ..core.declarations import TFE_AttrDef, TFE_InputDef
from . import shapes
from .context import Context
from .devices import require_not_cancelled
from .operations import Call, Definition, define
from .tensors import RESOURCE, Shape, Tensor


class Edge(NamedTuple):
    """One output of a node, or a parameter."""

    node: str
    output: int = 0


class Parameter(NamedTuple):
    """One of a function's inputs."""

    name: str
    dtype: TF_DataType
    shape: Shape


class Node(NamedTuple):
    """One operation in a function's body, with the edges that feed it."""

    name: str
    call: Call
    inputs: Sequence[Edge]
    after: Sequence[str] = ()  # nodes that must run first, though it uses nothing of theirs
    device: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """A graph of operations, from parameters to outputs."""

    name: str
    parameters: Sequence[Parameter]
    nodes: Sequence[Node]  # in an order in which they can run
    outputs: Sequence[Edge]

    @functools.cached_property
    def output_types(self) -> list[TF_DataType]:
        types = {each.name: (each.dtype,) for each in self.parameters} | {n.name: n.call.types for n in self.nodes}
        return [(types[node] or ())[output] for node, output in self.outputs]

    @functools.cached_property
    def _last_readers(self) -> dict[str, str | None]:
        """For each node, the last node that reads its values, or None if an output needs them."""
        readers: dict[str, str | None] = {edge.node: node.name for node in self.nodes for edge in node.inputs}
        return readers | dict.fromkeys(edge.node for edge in self.outputs)

    def stateful_nodes(self) -> list[str]:
        """Gives the names of the nodes whose operations are stateful, in running order."""
        return [node.name for node in self.nodes if node.call.definition.is_stateful]

    def definition(self) -> Definition:
        """Describes the function as an operation, which a context can execute."""
        inputs = [TFE_InputDef(each.name, each.dtype) for each in self.parameters]
        outputs = [TFE_InputDef(f"output_{number}", dtype) for number, dtype in enumerate(self.output_types)]
        return Definition(
            self.name, inputs, outputs, body=self.run, function=self, is_stateful=bool(self.stateful_nodes())
        )

    def run(self, context: Context, call: Call, inputs: list[Tensor], device: str) -> list[Tensor]:
        """Executes its nodes one by one. So a tape records them, and a trace takes them in, with no rule of its own."""
        values = {each.name: [tensor] for each, tensor in zip(self.parameters, inputs, strict=True)}
        for each, tensor in zip(self.parameters, inputs, strict=True):
            if each.dtype != RESOURCE and not shapes.agree(each.shape, tensor.shape):
                found, wanted = shapes.shown(tensor.shape), shapes.shown(each.shape)
                raise InvalidArgumentError(f"{self.name}: parameter {each.name!r} has the shape {wanted}, not {found}")
        last_readers = self._last_readers
        for node in self.nodes:
            require_not_cancelled()
            arguments = [values[name][output] for name, output in node.inputs]
            values[node.name] = context.execute(node.call, arguments, node.device or device)
            for name, _ in node.inputs:
                if last_readers[name] == node.name:
                    values.pop(name, None)
        # To a tape, an output must be another tensor than the parameter that it passes on.
        outputs = [values[name][output] for name, output in self.outputs]
        return [context.run("Identity", each) if each in inputs else each for each in outputs]


def _call_by_name(context: Context, call: Call, inputs: list[Tensor], device: str) -> list[Tensor]:
    name = call.attrs["f"].name
    inner = context.look_up(name).bind(tuple(each.dtype for each in inputs), {})
    if inner.types != call.types:
        raise InvalidArgumentError(f"{call.definition.name}: attribute 'Tout' differs from the outputs of {name}")
    try:
        return context.execute(inner, inputs, device)
    except RecursionError:
        raise ResourceExhaustedError(f"{name}: its calls are nested too deep, or it calls itself") from None


# How one `tf.function` calls another.
for _name in ("PartitionedCall", "StatefulPartitionedCall"):
    define(
        Definition(
            _name,
            [TFE_InputDef("args", is_list=True, type_attr="Tin")],
            [TFE_InputDef("output", is_list=True, type_attr="Tout")],
            [
                *(TFE_AttrDef(name, "list(type)") for name in ("Tin", "Tout")),
                TFE_AttrDef("f", "func"),
                *(TFE_AttrDef(name, "string", b"") for name in ("config", "config_proto", "executor_type")),
            ],
            body=_call_by_name,
            is_stateful=_name.startswith("Stateful"),
        )
    )
