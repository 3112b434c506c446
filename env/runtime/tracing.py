"""Implements the context that executes an operation by adding it to a function."""

from __future__ import annotations

import itertools
import re

from filesystems.errors import FailedPreconditionError, InvalidArgumentError

from ..core.datatypes import TF_DataType
from .context import Context
from .functions import Edge, Function, Node, Parameter
from .operations import Call
from .tape import has_gradient
from .tensors import RESOURCE, Dense, Shape, Tensor

_FUNCTION_NAME = re.compile(r"[A-Za-z0-9_.][A-Za-z0-9_./>-]*")


class Symbol(Tensor):
    """Stands for the values that a run of the function will have."""

    def __init__(self, trace: TracingContext, edge: Edge, dtype: TF_DataType, shape: Shape, device: str = "") -> None:
        super().__init__(dtype, device)
        self.trace = trace
        self.edge = edge
        self.shape = shape


class TracingContext(Context):
    """Builds a function from the operations that are executed on it. Its tensors are `Symbol`s."""

    def __init__(self, name: str) -> None:
        if not _FUNCTION_NAME.fullmatch(name):
            raise InvalidArgumentError(f"{name!r} is not a function's name: use letters, digits and underscores")
        self.name = name
        self.functions = {}
        self._parameters: list[Parameter] = []
        self._nodes: list[Node] = []
        self._numbers = itertools.count()
        self._captured: dict[int, Edge] = {}
        self._last_stateful: list[str] = []
        self._is_finalized = False

    def _require_open(self) -> None:
        if self._is_finalized:
            raise FailedPreconditionError(f"the function {self.name} has been finalized")

    def add_parameter(self, dtype: TF_DataType, shape: Shape) -> Tensor:
        """Adds a parameter to the function, and gives the symbol for it."""
        self._require_open()
        name = f"input_{len(self._parameters)}"
        self._parameters.append(Parameter(name, dtype, shape))
        return Symbol(self, Edge(name), dtype, shape)

    def _edge(self, tensor: Tensor) -> Edge:
        """Gives the edge that carries a tensor. An eager tensor becomes a constant."""
        if isinstance(tensor, Symbol) and tensor.trace is self:
            return tensor.edge
        if not isinstance(tensor, Dense) or tensor.dtype == RESOURCE:
            cause = "a variable, or a tensor of a custom device or of another trace, must come in as a parameter"
            raise InvalidArgumentError(f"{self.name}: {cause}")
        if tensor.id not in self._captured:
            value = Dense(tensor.array.copy(), tensor.dtype)
            self._captured[tensor.id] = self._edge(self.run("Const", value=value, dtype=value.dtype))
        return self._captured[tensor.id]

    def execute(self, call: Call, inputs: list[Tensor], device: str = "") -> list[Tensor]:
        self._require_open()
        definition = call.definition
        if definition.body:
            results = definition.body(self, call, inputs, device)
            if not has_gradient(definition.name):
                return results
            # Its name is gone from here on, and its body's gradient must not pass for its own.
            why = f"the function {definition.name}, within another,".encode()
            return [self.run("PreventGradient", each, message=why) for each in results]
        if call.types is None:
            raise InvalidArgumentError(f"{definition.name}: it cannot be traced, as it was registered without outputs")
        shapes, edges = call.shapes(inputs), list(map(self._edge, inputs))
        # Edges alone order a graph, so each stateful operation gets one from the last.
        name = f"{re.sub(r'[^A-Za-z0-9]', '', definition.name)}_{next(self._numbers)}"
        self._nodes.append(Node(name, call, edges, self._last_stateful if definition.is_stateful else (), device))
        if definition.is_stateful:
            self._last_stateful = [name]
        pairs = enumerate(zip(call.types, shapes, strict=True))
        outputs = [Symbol(self, Edge(name, number), dtype, shape, device) for number, (dtype, shape) in pairs]
        if definition.name == "Const":
            outputs[0].constant = call.attrs["value"].array
        return list(outputs)

    def finalize(self, outputs: list[Tensor]) -> Function:
        """Ends the trace, and gives the function with these outputs."""
        self._require_open()
        edges = list(map(self._edge, outputs))
        self._is_finalized = True
        return Function(self.name, self._parameters, self._nodes, edges)
