"""Reads an ONNX model's initializers and constants, from its graph, the graphs within that, and its functions."""

from __future__ import annotations

import collections
import re
from typing import NamedTuple

from filesystems.errors import DataLossError
from filesystems.internal import RandomAccessFile

from ....core import limits
from ....core.structure import Tree
from ...shared.file_types import NotACheckpointError
from ...shared.reader import Extent
from ...shared.region import Region
from ...shared.trees import Stored, TreeFormat, TreeReader, malformed_as_damage, stored_in
from .messages import LazyMessage, Span, fields
from .tensors import Tensors, holds_list, holds_tensors, name_of_dense, name_of_sparse

# The numbers of the fields that are read, in each message.
_MODEL_GRAPH, _MODEL_PROPERTIES, _MODEL_TRAINING, _MODEL_FUNCTION = 7, 14, 20, 25
_MODEL_TEXTS = {2: "producer_name", 3: "producer_version", 4: "domain", 6: "doc_string"}
_TRAINING_START, _TRAINING_STEP = 1, 2
_FUNCTION_NAME, _FUNCTION_NODE, _FUNCTION_DEFAULT = 1, 7, 11
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE = 1, 5, 15
_NODE_OUTPUT, _NODE_TYPE, _NODE_ATTRIBUTE, _NODE_DOMAIN = 2, 4, 5, 7
_ATTRIBUTE_NAME, _ATTRIBUTE_GRAPH, _ATTRIBUTE_GRAPHS, _ATTRIBUTE_REFERENCE = 1, 6, 11, 21
_STANDARD_DOMAINS = ("", "ai.onnx")
_CLASSICAL_DOMAIN = "ai.onnx.ml"  # its operators, such as trees and linear models, keep their weights in lists
_LARGE_CONSTANT = 1 << 16
# The version of the format, from 3 on, and then another field of a model. A SavedModel has 1 there.
_START = re.compile(rb"\x08[\x03-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")


class _Value(NamedTuple):
    name: str
    tree: Tree
    depth: int  # 0 in the main graph
    attribute: Span | None = None  # where a constant is; an initializer has none


class _Argument(NamedTuple):
    """An attribute that is a constant if a function makes one of it."""

    owner: str
    attribute: LazyMessage
    depth: int


def _distinct_names(values: list[_Value]) -> list[str]:
    """Graphs and functions may use one name. The outermost keeps it; the others are `NAME~2`, `NAME~3` and so on."""
    names = [value.name for value in values]
    taken = set(names)
    uses: collections.Counter[str] = collections.Counter()
    for place in sorted(range(len(values)), key=lambda place: values[place].depth):
        name = names[place]
        uses[name] += 1
        if uses[name] > 1:
            while f"{name}~{uses[name]}" in taken:
                uses[name] += 1
            names[place] = f"{name}~{uses[name]}"
    return names


class _Parser:
    def __init__(self, reader: TreeReader, number: int) -> None:
        self._reader, self._number = reader, number
        self._region = Region(reader.file(number))
        self._tensors = Tensors(reader, number)
        self.has_graph = False
        self._initializers: list[_Value] = []
        self._constants: list[_Value] = []
        self._arguments: list[_Argument] = []
        self._referenced: set[str] = set()  # the attributes that functions make constants of, or pass on

    def tree(self) -> Tree:
        self._model()
        if not self.has_graph:
            raise DataLossError("it has no graph")
        for owner, attribute, depth in self._arguments:
            if (name := attribute.text(_ATTRIBUTE_NAME)) in self._referenced:
                self._constant(f"{owner}.{name}", attribute, depth)
        self._tensors.check_external()
        # Beside initializers, a small constant is an operator's argument, such as a shape; a large one is a weight.
        least = _LARGE_CONSTANT if self._initializers else 0
        values, tree = [*self._initializers, *self._constants], {}
        for name, value in zip(_distinct_names(values), values, strict=True):
            tensors = stored_in(value.tree)
            if value.attribute is None or sum(tensor.spec.nbytes for tensor in tensors) >= least:
                tree[name] = value.tree
            else:
                self._leave_in_graph(name, value.attribute, tensors)
        return tree

    def _leave_in_graph(self, name: str, attribute: Span, tensors: list[Stored]) -> None:
        extents = [piece.extent for tensor in tensors for piece in tensor.pieces if piece.extent]
        external = [extent for extent in extents if extent.file != self._number]
        self._reader.left_out[name] = "a small Constant node is a part of the graph"
        self._reader.graph_constants[name] = [Extent(self._number, attribute.start, attribute.size), *external]

    def _model(self) -> None:
        region = self._region
        for field, span in fields(region, Span(0, region.size)):
            if field == _MODEL_GRAPH:
                self._graph(span, 0)
            elif field == _MODEL_FUNCTION:
                self._function(span)
            elif field == _MODEL_TRAINING:
                training = LazyMessage(region, span)
                for graph in training.spans(_TRAINING_START) + training.spans(_TRAINING_STEP):
                    self._graph(graph, 1)
            elif field == _MODEL_PROPERTIES:
                entry = LazyMessage(region, span)
                self._reader.metadata[entry.text(1)] = entry.text(2)
            elif field in _MODEL_TEXTS and span.size:
                region.seek(span.start)
                self._reader.metadata[_MODEL_TEXTS[field]] = region.take(span.size).decode(errors="replace")

    def _function(self, function: Span) -> None:
        name, defaults = "", []
        for field, span in fields(self._region, function):
            if field == _FUNCTION_NAME:
                self._region.seek(span.start)
                name = self._region.take(span.size).decode(errors="surrogateescape")
            elif field == _FUNCTION_NODE:
                self._node(LazyMessage(self._region, span), 1)
            elif field == _FUNCTION_DEFAULT:
                defaults.append(LazyMessage(self._region, span))
        self._arguments += [_Argument(name, attribute, 1) for attribute in defaults]

    def _graph(self, graph: Span, depth: int) -> None:
        if depth > limits.NESTING:
            raise limits.LimitError(f"its graphs are nested over {limits.NESTING} deep")
        for field, span in fields(self._region, graph):
            self.has_graph = True
            if field == _GRAPH_INITIALIZER:
                tensor = LazyMessage(self._region, span)
                self._initializers.append(_Value(name_of_dense(tensor), self._tensors.dense(tensor), depth))
            elif field == _GRAPH_SPARSE:
                sparse = LazyMessage(self._region, span)
                self._initializers.append(_Value(name_of_sparse(sparse), self._tensors.sparse(sparse), depth))
            elif field == _GRAPH_NODE:
                self._node(LazyMessage(self._region, span), depth)

    def _node(self, node: LazyMessage, depth: int) -> None:
        output = next(iter(node.texts(_NODE_OUTPUT)), "")
        domain, is_constant = node.text(_NODE_DOMAIN), node.text(_NODE_TYPE) == "Constant"
        for attribute in node.messages(_NODE_ATTRIBUTE):
            for graph in attribute.spans(_ATTRIBUTE_GRAPH) + attribute.spans(_ATTRIBUTE_GRAPHS):
                self._graph(graph, depth + 1)
            if domain in _STANDARD_DOMAINS and not is_constant:  # its attributes are settings
                continue
            if reference := attribute.text(_ATTRIBUTE_REFERENCE):  # the value is with the function's caller
                self._referenced.add(reference)
            elif is_constant:
                self._constant(output, attribute, depth)
            elif holds_tensors(attribute) or (domain == _CLASSICAL_DOMAIN and holds_list(attribute)):
                self._constant(f"{output}.{attribute.text(_ATTRIBUTE_NAME)}", attribute, depth)
            else:
                self._arguments.append(_Argument(output, attribute, depth))

    def _constant(self, name: str, attribute: LazyMessage, depth: int) -> None:
        if (tree := self._tensors.of_attribute(attribute)) is not None:
            self._constants.append(_Value(name, tree, depth, attribute.span))


class OnnxFormat(TreeFormat):
    """An ONNX model, whose tensors may lie in other files below its directory."""

    name = "onnx"
    usual_names = ("model.onnx",)
    usual_suffixes = (".onnx",)

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        return _START.match(start) is not None

    def parse(self, reader: TreeReader, number: int) -> Tree:
        parser = _Parser(reader, number)
        try:
            with malformed_as_damage("its protobuf"):
                return parser.tree()
        except DataLossError:
            if parser.has_graph or reader.location.name.lower().endswith(self.usual_suffixes):
                raise
            raise NotACheckpointError() from None  # three bytes prove little


FORMAT = OnnxFormat()
