"""Runs the graph optimizers, which rewrite a GraphDef before a function first runs, and has the built-in one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, Protocol

from filesystems.errors import InvalidArgumentError, OpError

from . import operations
from .context import Context
from .functions import Edge, Function, Node
from .graph_defs import Graph, decode_graph, encode_graph
from .tensors import Dense, Tensor

_MOST_FOLDED_VALUES = 1 << 18  # a larger constant costs more to carry than to compute


class Item(NamedTuple):
    """Which nodes an optimizer must keep, by name."""

    fetches: list[str]  # one for each output
    preserved: list[str]  # those, the parameters, and all that are stateful


class Optimizer(Protocol):
    """A rewriter of graphs, as `TP_Optimizer` is. Its three methods are called in turn for each function."""

    def create(self) -> Any:
        """Gives the state for one function's optimization."""
        return None

    def optimize(self, state: Any, graph: bytes, item: Item) -> bytes:
        """Gives a new serialized GraphDef for this one, with all the nodes that `item` preserves."""

    def destroy(self, state: Any) -> None:
        """Frees what `create` gave."""
        return None


def _unused_name(stem: str, taken: Container[str]) -> str:
    while stem in taken:
        stem += "_"
    return stem


def optimized(function: Function, optimizers: Sequence[Optimizer]) -> Function:
    """Gives the function as the optimizers rewrite it, one after another.

    It refuses a result that lacks a preserved node, has other parameters or output types, or reorders stateful
    operations.
    """
    names = Graph(function.parameters, function.nodes).names()
    fetches = [
        Node(_unused_name(f"output_{number}", names), operations.look_up("Identity").bind((dtype,), {}), [edge])
        for number, (edge, dtype) in enumerate(zip(function.outputs, function.output_types, strict=True))
    ]
    fetched, stateful = [each.name for each in fetches], function.stateful_nodes()
    item = Item(fetched, [*(each.name for each in function.parameters), *stateful, *fetched])
    # Only edges order a graph, and an imported one may have none between stateful nodes.
    before = {later: earlier for earlier, later in itertools.pairwise(stateful)}
    nodes = [
        node._replace(after=sorted({*node.after, before[node.name]})) if node.name in before else node
        for node in function.nodes
    ]
    data = encode_graph(Graph(function.parameters, [*nodes, *fetches]))
    for optimizer in optimizers:
        state = optimizer.create()
        try:
            data = optimizer.optimize(state, data, item)
        finally:
            optimizer.destroy(state)
    graph = decode_graph(data)
    result = Function(function.name, function.parameters, graph.nodes, list(map(Edge, fetched)))
    types = {each.name: (each.dtype,) for each in graph.parameters} | {
        each.name: each.call.types for each in graph.nodes
    }
    if lost := [name for name in item.preserved if name not in types]:
        raise InvalidArgumentError(f"{function.name}: an optimizer dropped {lost[0]!r}, which must be preserved")
    old_parameters = {(each.name, each.dtype) for each in function.parameters}
    new_parameters = {(each.name, each.dtype) for each in graph.parameters}
    if new_parameters != old_parameters or any(types[each.name] != each.call.types for each in fetches):
        raise InvalidArgumentError(f"{function.name}: an optimizer changed its parameters, or an output's type")
    was_stateful = set(stateful)
    if [name for name in result.stateful_nodes() if name in was_stateful] != stateful:
        raise InvalidArgumentError(f"{function.name}: an optimizer reordered its stateful operations")
    return result


class ConstantFolding(Optimizer):
    """Computes what depends on constants alone, and then drops the nodes that nothing preserved depends on."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def _values(self, node: Node, known: dict[Edge, Dense]) -> list[Tensor] | None:
        """Computes a node's outputs now, or gives None if it cannot or should not be folded."""
        definition = node.call.definition
        if definition.is_stateful or definition.body or node.after or not all(each in known for each in node.inputs):
            return None
        inputs: list[Tensor] = [known[each] for each in node.inputs]
        try:
            is_small = all(math.prod(each or ()) <= _MOST_FOLDED_VALUES for each in node.call.shapes(inputs))
            return self._context.execute(node.call, inputs) if is_small else None
        except OpError:  # which the run is to report
            return None

    def optimize(self, state: Any, graph: bytes, item: Item) -> bytes:
        parameters, nodes = decode_graph(graph)
        names = Graph(parameters, nodes).names()
        known: dict[Edge, Dense] = {}
        moved: dict[Edge, Edge] = {}
        folded: list[Node] = []
        for node in nodes:
            folded.append(node._replace(inputs=[moved.get(each, each) for each in node.inputs]))
            if node.call.definition.name == "Const" and not node.after:
                known[Edge(node.name)] = node.call.attrs["value"]
                continue
            for number, value in enumerate(self._values(node, known) or ()):
                assert isinstance(value, Dense)
                call = operations.look_up("Const").bind((), {"value": value, "dtype": value.dtype})
                name = _unused_name(f"{node.name}/folded_{number}", names)
                names.add(name)
                folded.append(Node(name, call, (), device=node.device))
                known[Edge(node.name, number)], moved[Edge(node.name, number)] = value, Edge(name)
        needed, kept = set(item.preserved), []
        for node in reversed(folded):
            if node.name in needed or node.call.definition.is_stateful:
                needed.update(node.after, (each.node for each in node.inputs))
                kept.append(node)
        return encode_graph(Graph(parameters, kept[::-1]))
