"""Executes operations eagerly over NumPy, as plain Python objects that raise exceptions.

Start reading in `context`, then `operations` and `eager`. The built-in operations are in `kernels`. docs/runtime.md
explains the whole.

One idea carries it: a `Context` executes operations. The eager one runs kernels, a tracing one adds nodes to a
function, and a tape's records and hands on. So a model, a gradient or a function's body is written once, for any.
"""

from . import gradients, graph_defs, kernels, library, operations, own_operations, protos, tape
from .checker import numerical_gradient
from .context import Context
from .devices import CustomDevice, CustomTensor
from .eager import EagerContext
from .functions import Function
from .graph_defs import Graph, NodeDef
from .inference import output_shapes
from .operations import Call, Definition
from .optimizers import Item, Optimizer
from .parallel import ParallelDevice
from .tape import Forward, Gradient, Tape, TapeContext
from .tensors import HOST, Dense, Shape, Tensor
from .tracing import TracingContext

__all__ = [
    "HOST", "Call", "Context", "CustomDevice", "CustomTensor", "Definition", "Dense", "EagerContext", "Forward",
    "Function", "Gradient", "Graph", "Item", "NodeDef", "Optimizer", "ParallelDevice", "Shape", "Tape", "TapeContext",
    "Tensor", "TracingContext", "gradients", "graph_defs", "kernels", "library", "numerical_gradient", "operations",
    "output_shapes", "own_operations", "protos", "tape",
]  # fmt: skip
