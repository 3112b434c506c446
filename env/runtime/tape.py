"""Implements the tape, which records what depends on watched tensors, and walks that backwards for gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from filesystems.errors import AlreadyExistsError, FailedPreconditionError, InvalidArgumentError, NotFoundError

from . import shapes
from .context import Context
from .devices import CustomTensor
from .operations import Call
from .tensors import COMPLEX, FLOATS, RESOURCE, Shape, Tensor, name_of

Gradients: TypeAlias = Sequence[Tensor | None]
# From the gradients of the outputs to those of the inputs, of which only the needed ones are looked at.
Gradient: TypeAlias = Callable[[Context, Gradients, Sequence[bool]], Gradients]

_DIFFERENTIABLE = FLOATS | COMPLEX | {RESOURCE}


class Forward(NamedTuple):
    """An operation that has just run. The tape keeps none of its tensors: the gradient keeps those that it needs."""

    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    attrs: dict[str, Any]


# None in place of a gradient says that nothing flows back, which is no error.
_factories: dict[str, Callable[[Forward], Gradient | None]] = {}


def register_gradient(name: str, factory: Callable[[Forward], Gradient | None]) -> None:
    """Registers the factory that makes an operation's gradient from each forward run. A name can have one."""
    if name in _factories:
        raise AlreadyExistsError(f"register the gradient of {name}: it has one")
    _factories[name] = factory


def has_gradient(name: str) -> bool:
    """Tells whether a gradient is registered under that name."""
    return name in _factories


def missing_gradient(name: str) -> Gradient:
    """Gives a gradient that raises NOT_FOUND, so that the lack is an error only if a walk reaches it."""

    def refuse(*_: object) -> Gradients:
        raise NotFoundError(f"{name} has no gradient here: register or record one, or put StopGradient after it")

    return refuse


class _Entry(NamedTuple):
    """Tensors are known by slots, which are numbered in the order of their making; None is one that is not tracked."""

    inputs: list[int | None]
    outputs: list[int]
    gradient: Gradient


class Tape:
    """A record of operations for reverse-mode differentiation. Unless it is persistent, it gives gradients once."""

    def __init__(self, is_persistent: bool) -> None:
        self._is_persistent = is_persistent
        self._is_spent = False
        self._numbers = itertools.count()
        self._slots: dict[int, int] = {}  # by the tensor's id
        self._makers: dict[int | None, _Entry] = {}  # by slot

    def watch(self, tensor: Tensor) -> None:
        """Starts to track a tensor, if its type is differentiable."""
        if tensor.dtype in _DIFFERENTIABLE and not self._is_spent:
            self._slots.setdefault(tensor.id, next(self._numbers))

    def clear(self) -> None:
        """Drops all that was recorded. The tape then records nothing more."""
        self._is_spent, self._slots, self._makers = True, {}, {}

    def follows(self, inputs: list[Tensor]) -> bool:
        """Tells whether any of these tensors is tracked."""
        return any(each.id in self._slots for each in inputs)

    def record(self, inputs: list[Tensor], outputs: list[Tensor], gradient: Gradient) -> None:
        """Records an operation, if an input is tracked. That replaces whatever its outputs were recorded as."""
        if outputs and self.follows(inputs):
            slots = [next(self._numbers) for _ in outputs]
            entry = _Entry([self._slots.get(each.id) for each in inputs], slots, gradient)
            for tensor, slot in zip(outputs, slots, strict=True):
                if tensor.dtype in _DIFFERENTIABLE:
                    self._slots[tensor.id], self._makers[slot] = slot, entry

    def _between(self, sources: set[int | None], targets: list[int | None]) -> tuple[list[_Entry], set[int | None]]:
        """The entries on a path from a source to a target, oldest first, and the slots that depend on a source."""
        reached: dict[int, _Entry] = {}
        pending = list(targets)
        while pending:
            if (entry := self._makers.get(pending.pop())) and entry.outputs[0] not in reached:
                reached[entry.outputs[0]] = entry
                pending += entry.inputs
        needed, path = sources - {None}, []
        for _, entry in sorted(reached.items()):
            if not needed.isdisjoint(entry.inputs):
                needed.update(entry.outputs)
                path.append(entry)
        return path, needed

    def gradients(self, context: Context, targets: list[Tensor], sources: list[Tensor], seeds: Gradients) -> Gradients:
        """Gives, for each source, the gradient of the targets' sum, or None if none depends on it.

        Each target is weighted by its seed, or by ones. The gradients are computed by operations on `context`.
        """
        if self._is_spent:
            raise FailedPreconditionError("the tape has given its gradients: make it persistent to ask again")
        for target, seed in zip(targets, seeds, strict=True):
            _require_like(target.dtype, target.shape, seed, "an output gradient")
        target_slots, source_slots = ([self._slots.get(each.id) for each in tensors] for tensors in (targets, sources))
        kept = set(source_slots)
        path, needed = self._between(kept, target_slots)
        if not self._is_persistent:  # so that each entry, and all that it holds, goes once it has been walked
            self.clear()
        sums: dict[int | None, Tensor] = {}

        def add(slot: int | None, gradient: Tensor) -> None:
            sums[slot] = context.run("AddV2", sums[slot], gradient) if slot in sums else gradient

        for slot, target, seed in zip(target_slots, targets, seeds, strict=True):
            if slot in needed:
                add(slot, seed or context.run("OnesLike", target))
        while path:
            inputs, outputs, gradient = path.pop()
            incoming = [sums.get(slot) if slot in kept else sums.pop(slot, None) for slot in outputs]
            if any(incoming):
                outgoing = gradient(context, incoming, [slot in needed for slot in inputs])
                for slot, each in zip(inputs, outgoing, strict=True):
                    if each and slot in needed:
                        add(slot, each)
        return [sums.get(slot) for slot in source_slots]


def _require_like(dtype: int, shape: Shape, gradient: Tensor | None, what: str) -> None:
    if gradient and dtype != RESOURCE and (gradient.dtype != dtype or not shapes.agree(shape, gradient.shape)):
        found, wanted = f"{name_of(gradient.dtype)}{shapes.shown(gradient.shape)}", name_of(dtype) + shapes.shown(shape)
        raise InvalidArgumentError(f"{what} is {found}, not {wanted}")


def checked(name: str, inputs: list[Tensor], gradient: Gradient) -> Gradient:
    """Wraps a user's gradient to check its results, since a wrong shape would silently be broadcast into the sums."""
    wanted = [(each.dtype, each.shape) for each in inputs]

    def check(context: Context, given: Gradients, needed: Sequence[bool]) -> Gradients:
        if len(found := gradient(context, given, needed)) != len(wanted):
            raise InvalidArgumentError(f"the gradient of {name} gave {len(found)} for {len(wanted)} inputs")
        for number, ((dtype, shape), each) in enumerate(zip(wanted, found, strict=True)):
            _require_like(dtype, shape, each, f"the gradient of {name} for input {number}")
        return found

    return check


class TapeContext(Context):
    """Hands each operation on to the context that it wraps, and records it. Nest them for higher orders."""

    def __init__(self, inner: Context, tape: Tape) -> None:
        self.inner = inner
        self.tape = tape
        self.functions = inner.functions

    @property
    def root(self) -> Context:
        return self.inner.root

    def device_named(self, name: str) -> str:
        return self.inner.device_named(name)

    def execute(self, call: Call, inputs: list[Tensor], device: str = "") -> list[Tensor]:
        if not self.tape.follows(inputs):
            return self.inner.execute(call, inputs, device)
        name = call.definition.name
        factory = _factories.get(name)
        if call.definition.body and not factory:  # node by node, on the device that the whole would have gone to
            home = next((each.device for each in inputs if isinstance(each, CustomTensor)), "")
            return call.definition.body(self, call, inputs, device or home)
        outputs = self.inner.execute(call, inputs, device)
        if gradient := factory(Forward(name, inputs, outputs, call.attrs)) if factory else missing_gradient(name):
            self.tape.record(inputs, outputs, gradient)
        return outputs

    def copy(self, tensor: Tensor, device: str) -> Tensor:
        made = self.inner.copy(tensor, device)
        self.tape.record([tensor], [made], lambda _, given, __: given)
        return made

    def note_packed(self, inputs: list[Tensor], packed: Tensor) -> None:
        self.inner.note_packed(inputs, packed)
        self.tape.record(inputs, [packed], missing_gradient("packing"))
