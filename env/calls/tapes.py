"""Records operations on tapes, and computes gradients from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from filesystems.errors import InvalidArgumentError
from filesystems.internal import require_type

from ..core.values import as_str
from .eager import TFE_Context, TFE_TensorHandle, context_of, handle_for, handles_of, tensor_of, tensors_of
from .handles import Handle, delete, live, require_functions
from .lazy import runtime
from .status import TF_Status, sets_status

Gradients: TypeAlias = Sequence[TFE_TensorHandle | None]
GradientFunction: TypeAlias = Callable[[TFE_Context, Gradients], Gradients]


class TFE_Tape(Handle):
    """A record of the operations that depend on watched tensors, from which gradients are computed."""

    def __init__(self, tape: runtime.Tape) -> None:
        self._tape = tape

    def _release(self) -> None:
        self._tape.clear()
        super()._release()


class TFE_ForwardOperation(NamedTuple):
    """What a gradient's factory is given. The tape keeps only what the factory's result holds on to."""

    op_name: str
    inputs: list[TFE_TensorHandle]
    outputs: list[TFE_TensorHandle]
    attrs: dict[str, Any]


def _optional_tensors(handles: Gradients, role: str) -> list[runtime.Tensor | None]:
    require_type(role, handles, list | tuple, "a list of handles and Nones")
    return [None if each is None else tensor_of(each, f"each of {role}") for each in handles]


def _gradient(name: str, inputs: list[runtime.Tensor], function: GradientFunction) -> runtime.Gradient:
    def gradient(context: runtime.Context, given: Sequence[runtime.Tensor | None], needed: Sequence[bool]) -> Any:
        return _optional_tensors(function(handle_for(context), handles_of(given)), f"the gradients of {name}")

    require_functions(gradient_function=function)
    return runtime.tape.checked(name, inputs, gradient)


def TFE_NewTape(persistent: bool = False) -> TFE_Tape:
    """Makes an empty tape. Unless it is persistent it gives gradients once, and frees each value as it passes it."""
    return TFE_Tape(runtime.Tape(bool(persistent)))


def TFE_DeleteTape(tape: TFE_Tape | None) -> None:
    """Frees the tape, and lets go of the values that it has kept."""
    delete(tape, TFE_Tape)


@sets_status
def TFE_NewTapeContext(ctx: TFE_Context, tape: TFE_Tape, status: TF_Status) -> TFE_Context:
    """Makes a context whose operations run on `ctx`, and are recorded if they depend on a watched tensor."""
    return handle_for(runtime.TapeContext(context_of(ctx), live(tape, TFE_Tape, "the tape")._tape))


@sets_status
def TFE_TapeWatch(tape: TFE_Tape, x: TFE_TensorHandle, status: TF_Status) -> None:
    """Has the tape record what depends on `x`, which is a tensor or a variable's handle."""
    live(tape, TFE_Tape, "the tape")._tape.watch(tensor_of(x))


@sets_status
def TFE_TapeComputeGradient(
    tape: TFE_Tape,
    ctx: TFE_Context,
    targets: Sequence[TFE_TensorHandle],
    sources: Sequence[TFE_TensorHandle],
    output_gradients: Gradients | None,
    status: TF_Status,
) -> list[TFE_TensorHandle | None]:
    """Gives the gradient of the targets' sum by each source, or None where no target depends on it. They are computed
    on `ctx`, which may be taped.
    """
    ends, starts = tensors_of(targets, "targets"), tensors_of(sources, "sources")
    seeds = _optional_tensors(output_gradients or [None] * len(ends), "output_gradients")
    if len(seeds) != len(ends):
        raise InvalidArgumentError(f"there are {len(seeds)} output gradients for {len(ends)} targets")
    return handles_of(live(tape, TFE_Tape, "the tape")._tape.gradients(context_of(ctx), ends, starts, seeds))


@sets_status
def TFE_TapeRecordOperation(
    tape: TFE_Tape,
    inputs: Sequence[TFE_TensorHandle],
    outputs: Sequence[TFE_TensorHandle],
    gradient_function: GradientFunction,
    status: TF_Status,
) -> None:
    """Records a custom gradient: `gradient_function(ctx, grad_outputs)` gives those of the inputs. Either list may hold
    Nones.
    """
    given, made = tensors_of(inputs, "inputs"), tensors_of(outputs, "outputs")
    if not set(given).isdisjoint(made):
        raise InvalidArgumentError("an output is one of the inputs: pass it through Identity first")
    live(tape, TFE_Tape, "the tape")._tape.record(
        given, made, _gradient("a custom operation", given, gradient_function)
    )


@sets_status
def TFE_RegisterGradient(
    op_name: str | bytes, factory: Callable[[TFE_ForwardOperation], GradientFunction | None], status: TF_Status
) -> None:
    """Registers the gradient of an operation or a function. `factory` gives its gradient function, or None if nothing
    flows back.
    """

    def make(op: runtime.Forward) -> runtime.Gradient | None:
        attrs = {name: runtime.own_operations.as_shown(value) for name, value in op.attrs.items()}
        function = factory(TFE_ForwardOperation(op.name, handles_of(op.inputs), handles_of(op.outputs), attrs))
        return None if function is None else _gradient(op.name, op.inputs, function)

    require_functions(factory=factory)
    runtime.tape.register_gradient(as_str(op_name), make)


@sets_status
def TFE_NumericalGradient(
    ctx: TFE_Context,
    forward: Callable[[TFE_Context, list[TFE_TensorHandle]], Sequence[TFE_TensorHandle]],
    inputs: Sequence[TFE_TensorHandle],
    input_index: int,
    use_function: bool,
    status: TF_Status,
) -> TFE_TensorHandle:
    """Estimates, by central differences, the gradient by one input of the sum of `forward(ctx, inputs)[0]`.
    `use_function` traces `forward` first.
    """

    def model(context: runtime.Context, tensors: list[runtime.Tensor]) -> list[runtime.Tensor]:
        return tensors_of(forward(handle_for(context), handles_of(tensors)), "forward's outputs")

    tensors = tensors_of(inputs, "inputs")
    return TFE_TensorHandle(runtime.numerical_gradient(context_of(ctx), model, tensors, input_index, use_function))
