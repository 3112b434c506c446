"""Encodes and decodes a function: as a FunctionDef for TensorFlow, and as a GraphDef for optimizers."""

from __future__ import annotations

import contextlib
import heapq
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from filesystems.errors import DataLossError, InvalidArgumentError, OpError, ResourceExhaustedError
from filesystems.internal import Message, protobuf

from ..core.datatypes import TF_DataType, from_enum, to_enum
from ..core.declarations import Attr
from ..core.values import as_buffer
from . import operations
from .context import CPU_PREFIX, full_device_name
from .functions import Edge, Function, Node, Parameter
from .protos import Decoder, encode_attrs, text_field, text_in
from .tensors import ANONYMOUS, Dense

MOST_BYTES = 256 << 20
_GRAPH_VERSION = 1000  # of GraphDef; TensorFlow gives earlier ones other meanings for a few shapes


class Graph(NamedTuple):
    """A function's parameters and nodes, without its name and outputs."""

    parameters: Sequence[Parameter]
    nodes: Sequence[Node]

    def names(self) -> set[str]:
        """Gives the names of all its parameters and nodes."""
        return {each.name for each in self.parameters} | {each.name for each in self.nodes}


def _output_names(node: Node) -> list[str]:
    """A FunctionDef names an output where a GraphDef numbers it."""
    return [f"{output.name}:{number}" for output, number in node.call.outputs()]


class NodeDef(NamedTuple):
    """A node as it is stored: by names, and not yet checked against its operation."""

    name: str
    op: str
    inputs: list[str]
    device: str
    attrs: dict[str, Attr]

    @classmethod
    def of(cls, message: Message, decoder: Decoder) -> NodeDef:
        """Decodes a NodeDef message."""
        inputs = [bytes(each).decode(errors="surrogateescape") for each in message.all(3)]
        return cls(text_in(message, 1), text_in(message, 2), inputs, text_in(message, 4), decoder.attrs(message, 5))

    def encode(self) -> bytes:
        """Gives the serialized NodeDef message."""
        texts = [(1, self.name), (2, self.op), *((3, each) for each in self.inputs)]
        if self.device:
            texts.append((4, self.device))
        return b"".join(text_field(*each) for each in texts) + encode_attrs(5, self.attrs)


def _node_def(node: Node, name_of: Callable[[Edge], str]) -> NodeDef:
    definition = node.call.definition
    attrs = {name: _as_stored(kind, node.call.attrs[name]) for name, kind in definition.kinds.items()}
    if definition.name == "VarHandleOp" and not node.call.attrs["shared_name"]:  # or TensorFlow would share them all
        attrs["shared_name"] = Attr("string", ANONYMOUS)
    inputs = [*map(name_of, node.inputs), *(f"^{each}" for each in node.after)]
    return NodeDef(node.name, definition.name, inputs, node.device, attrs)


def _as_stored(kind: str, value: Any) -> Attr:
    """The default of a user's attribute may be a str for a string, or an array for a tensor."""
    if kind.startswith("list("):
        return Attr(kind, [_as_stored(kind.removeprefix("list(").removesuffix(")"), each).value for each in value])
    if kind == "tensor" and not isinstance(value, Dense):
        return Attr(kind, Dense.of(value))
    return Attr(kind, bytes(as_buffer(value)) if kind == "string" else value)


def node_defs(graph: Graph) -> list[NodeDef]:
    """Gives the nodes as a GraphDef has them, after a Placeholder for each parameter."""

    def name_of(edge: Edge) -> str:
        return f"{edge.node}:{edge.output}" if edge.output else edge.node

    placeholders = [
        NodeDef(name, "Placeholder", [], "", {"dtype": Attr("type", dtype), "shape": Attr("shape", shape)})
        for name, dtype, shape in graph.parameters
    ]
    return placeholders + [_node_def(node, name_of) for node in graph.nodes]


def encode_graph(graph: Graph) -> bytes:
    """Serializes a graph as a GraphDef."""
    versions = protobuf.bytes_field(4, protobuf.number_field(1, _GRAPH_VERSION))
    return b"".join(protobuf.bytes_field(1, each.encode()) for each in node_defs(graph)) + versions


def encode_function(function: Function) -> bytes:
    """Serializes a function as a FunctionDef, of any size."""
    names = {node.name: _output_names(node) for node in function.nodes}

    def name_of(edge: Edge) -> str:
        return f"{edge.node}:{names[edge.node][edge.output]}" if edge.node in names else edge.node

    definition, stateful = function.definition(), function.stateful_nodes()
    signature = [text_field(1, function.name), protobuf.number_field(17, bool(stateful))]
    for field, arguments in ((2, definition.inputs), (3, definition.outputs or ())):
        signature += [
            protobuf.bytes_field(field, text_field(1, a.name) + protobuf.number_field(3, a.dtype or 0))
            for a in arguments
        ]
    signature += [text_field(20, name) for name in stateful]
    fields = [(1, b"".join(signature)), *((3, _node_def(node, name_of).encode()) for node in function.nodes)]
    for output, edge in zip(definition.outputs or (), function.outputs, strict=True):
        fields.append((4, text_field(1, output.name) + text_field(2, name_of(edge))))
    fields += [(6, text_field(1, name) + text_field(2, name)) for name in stateful]  # or TensorFlow would prune them
    for number, each in enumerate(function.parameters):
        notes = encode_attrs(1, {"_output_shapes": Attr("list(shape)", [each.shape])})
        fields.append((7, protobuf.number_field(1, number) + protobuf.bytes_field(2, notes)))
    return b"".join(protobuf.bytes_field(*each) for each in fields)


def _without_python_gradients(messages: list[Message], decoder: Decoder) -> Iterator[NodeDef]:
    """Gives the nodes, with PreventGradient before each that had a custom gradient.

    A `tf.custom_gradient` stays behind in Python, and the ordinary gradient must not pass for it.
    """
    for message in messages:
        node, notes = NodeDef.of(message, decoder), {text_in(entry, 1) for entry in message.messages(5)}
        if "_gradient_op_type" in notes and not node.op.endswith("PartitionedCall"):
            why = {"message": Attr("string", f"the custom gradient's node {node.name!r}".encode(errors="replace"))}
            for number, source in enumerate(node.inputs):
                if not source.startswith("^"):
                    guard = f"{node.name}/guard_{number}"
                    yield NodeDef(guard, "PreventGradient", [source], "", why)
                    node.inputs[number] = guard
        yield node


def _in_running_order(nodes: list[NodeDef]) -> Iterator[NodeDef]:
    """Sorts the nodes topologically, as near to the stored order as the edges allow. It refuses a cycle."""
    places = {node.name: place for place, node in enumerate(nodes)}
    readers: list[list[int]] = [[] for _ in nodes]
    waits = [0] * len(nodes)
    for place, node in enumerate(nodes):
        for source in {each.removeprefix("^").partition(":")[0] for each in node.inputs} & places.keys():
            readers[places[source]].append(place)
            waits[place] += 1
    ready = [place for place, count in enumerate(waits) if not count]
    while ready:
        place = heapq.heappop(ready)
        yield nodes[place]
        for reader in readers[place]:
            waits[reader] -= 1
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if any(waits):
        raise InvalidArgumentError(f"the node {nodes[waits.index(max(waits))].name!r:.200} waits for a cycle")


class _Linker:
    """Turns stored nodes into checked ones. It takes an input's name in either form."""

    def __init__(self, parameters: list[Parameter], stored: list[NodeDef]) -> None:
        self._types: dict[str, tuple[TF_DataType, ...]] = {each.name: (each.dtype,) for each in parameters}
        self._edges = {f"{each.name}{ending}": Edge(each.name) for each in parameters for ending in ("", ":0")}
        if len({*self._types, *(node.name for node in stored)}) < len(parameters) + len(stored):
            raise InvalidArgumentError("two of its nodes or parameters have one name")
        self.nodes = list(map(self._link, _in_running_order(stored)))

    def edge(self, text: str) -> Edge:
        if text not in self._edges:
            raise InvalidArgumentError(f"nothing in it gives {text!r:.200}")
        return self._edges[text]

    def _link(self, stored: NodeDef) -> Node:
        name, definition = stored.name, operations.look_up(stored.op)
        edges = [self.edge(each) for each in stored.inputs if not each.startswith("^")]
        after = [each[1:] for each in stored.inputs if each.startswith("^")]
        call = definition.bind(tuple(self._types[node][n] for node, n in edges), definition.checked(stored.attrs))
        waits_for_unknown_node = any(each not in self._types for each in after)
        has_bad_name = not name or ":" in name or name[0] == "^"  # an edge's text gives both signs a meaning
        if call.types is None or waits_for_unknown_node or has_bad_name:
            raise InvalidArgumentError(f"the node {name!r:.200} has a bad name, control input or list of outputs")
        device = full_device_name(stored.device) if stored.device else ""
        node = Node(name, call, edges, after, device if device.startswith(CPU_PREFIX) else "")
        self._types[name] = call.types
        for number, output in enumerate(_output_names(node)):
            texts = [f"{name}:{output}", f"{name}:{number}"]
            if number == 0:  # a node's bare name means its first output
                texts.append(name)
            self._edges |= dict.fromkeys(texts, Edge(name, number))
        return node


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (DataLossError, struct.error) as error:
        raise InvalidArgumentError(f"{what} is malformed: {error}") from error
    except OpError as error:
        raise type(error)(f"{what}: {error.message}") from error


def decode_graph(data: bytes) -> Graph:
    """Parses a GraphDef, and checks each node against its operation."""
    with _reading("the GraphDef"):
        decoder = Decoder(math.inf)  # it comes from this process
        stored = [NodeDef.of(each, decoder) for each in Message(memoryview(data)).messages(1)]
        parameters = [
            Parameter(node.name, node.attrs["dtype"].value, node.attrs.get("shape", Attr("shape", None)).value)
            for node in stored
            if node.op == "Placeholder" and "dtype" in node.attrs
        ]
        return Graph(parameters, _Linker(parameters, [node for node in stored if node.op != "Placeholder"]).nodes)


def export_function(function: Function) -> bytes:
    """Serializes a function as a FunctionDef, and refuses one too large for `decode_function`."""
    data = encode_function(function)
    _require_small(data)
    return data


def _require_small(data: bytes | memoryview) -> None:
    if len(data) > MOST_BYTES:
        raise ResourceExhaustedError(f"the FunctionDef's {len(data)} bytes are above the limit of {MOST_BYTES}")


def decode_function(data: memoryview) -> Function:
    """Parses a FunctionDef, and checks each node against its operation. It refuses a template."""
    _require_small(data)
    with _reading("the FunctionDef"):
        message, decoder = Message(data), Decoder()
        signature = message.message(1)
        if not text_in(signature, 1) or signature.all(4):
            raise InvalidArgumentError("it has no name, or is a template with attributes of its own")
        shapes = {
            entry.number(1): decoder.attr(note.message(2))
            for entry in message.messages(7)
            for note in entry.message(2).messages(1)
            if text_in(note, 1) == "_output_shapes"
        }
        parameters = []
        for number, argument in enumerate(signature.messages(2)):
            kind, found = shapes.get(number, ("", []))
            shape = found[0] if kind == "list(shape)" else None
            parameters.append(Parameter(text_in(argument, 1), to_enum(from_enum(argument.number(3))), shape))
        linker = _Linker(parameters, list(_without_python_gradients(message.messages(3), decoder)))
        results = {text_in(entry, 1): text_in(entry, 2) for entry in message.messages(4)}
        output_names = (text_in(each, 1) for each in signature.messages(3))
        outputs = [linker.edge(results.get(name, f"output {name}")) for name in output_names]
        function = Function(text_in(signature, 1), parameters, linker.nodes, outputs)
        if function.output_types != [each.number(3) for each in signature.messages(3)]:
            raise InvalidArgumentError("its outputs are not of the types that it declares")
        return function
