"""Implements the parallel device. It is an ordinary `CustomDevice`: the eager context knows nothing of it."""

from __future__ import annotations

import functools
import os
import queue
import threading
from collections.abc import Callable

from filesystems.errors import CancelledError, InvalidArgumentError, UnimplementedError

from .context import Context
from .devices import CustomTensor, cancellation
from .operations import Call
from .tensors import RESOURCE, Shape, Tensor, name_of


class _Workers:
    """A thread for each job that is running. An executor's futures would cost more than most operations do."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Callable[[], None] | None]] = []

    def start(self, job: Callable[[], None], finished: queue.SimpleQueue[None]) -> None:
        def work() -> None:
            job()
            self._idle.append(jobs)
            finished.put(None)

        try:
            jobs = self._idle.pop()
        except IndexError:
            jobs = queue.SimpleQueue()
            threading.Thread(target=_serve, args=[jobs], name="tensorenv-parallel", daemon=True).start()
        jobs.put(work)

    def __del__(self) -> None:
        for jobs in self._idle:
            jobs.put(None)


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job  # and with it the tensors


def _common_shape(components: list[Tensor]) -> Shape:
    shapes = [each.shape for each in components if each.shape is not None]
    if len(shapes) < len(components) or len(set(map(len, shapes))) > 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True))


class ParallelDevice:
    """A tensor here is one on each component, and an operation runs on all of them at once."""

    def __init__(self, context: Context, name: str, components: list[str]) -> None:
        self.name = name
        self._context = context
        self._components = [context.device_named(each or "CPU") for each in components]
        if not components:
            raise InvalidArgumentError(f"{name} needs at least one underlying device")
        self._workers: dict[int, _Workers] = {}  # by process: a forked child has no threads

    def _tensor(self, components: list[Tensor]) -> Tensor:
        if len(types := {each.dtype for each in components}) > 1:
            raise InvalidArgumentError(f"{self.name}: its components differ in type: {sorted(map(name_of, types))}")
        return CustomTensor(self, types.pop(), components, lambda: _common_shape(components))

    def _is_here(self, tensor: Tensor) -> bool:
        return isinstance(tensor, CustomTensor) and tensor.home is self

    def _require_no_shared_variable(self, tensors: list[Tensor]) -> None:
        if any(each.dtype == RESOURCE and not self._is_here(each) for each in tensors):
            raise InvalidArgumentError(
                f"all components of {self.name} would change one variable: make it on that device"
            )

    def pack(self, tensors: list[Tensor]) -> Tensor:
        if len(tensors) != len(self._components) or any(map(self._is_here, tensors)):
            raise InvalidArgumentError(f"{self.name} packs {len(self._components)} tensors, none of them its own")
        pairs = zip(tensors, self._components, strict=True)
        return self._tensor([each if each.device == home else self._context.copy(each, home) for each, home in pairs])

    def copy_to(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, CustomTensor) and tensor.home is self:
            return self._tensor(tensor.data)
        self._require_no_shared_variable([tensor])
        return self.pack([tensor] * len(self._components))

    def copy_from(self, tensor: CustomTensor, target: str) -> Tensor:
        raise UnimplementedError(f"a tensor on {self.name} has several values: unpack it")

    def execute(self, call: Call, inputs: list[Tensor], device: str) -> list[Tensor]:
        """Executes the call on all components at once. An input from elsewhere goes to every one."""
        self._require_no_shared_variable(inputs)
        cancelled = cancellation.get() or threading.Event()
        results: list[list[Tensor]] = [[] for _ in self._components]
        errors: list[BaseException] = []

        def run(number: int) -> None:
            token = cancellation.set(cancelled)
            try:
                own = [each.data[number] if self._is_here(each) else each for each in inputs]  # type: ignore[attr-defined]
                results[number] = self._context.execute(call, own, self._components[number])
            except BaseException as error:
                errors.append(error)
                cancelled.set()
            finally:
                cancellation.reset(token)

        pid = os.getpid()
        workers = self._workers.get(pid) or self._workers.setdefault(pid, _Workers())
        finished: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            for number in range(1, len(results)):
                workers.start(functools.partial(run, number), finished)
            run(0)
            for _ in results[1:]:
                finished.get()
        except BaseException:  # Ctrl-C
            cancelled.set()
            raise
        if errors:  # Ctrl-C before a failure, and that before the cancellations which it caused
            raise min(errors, key=lambda error: (isinstance(error, Exception), isinstance(error, CancelledError)))
        return [self._tensor(list(components)) for components in zip(*results, strict=True)]

    def shall_pin(self, call: Call, inputs: list[Tensor], device: str) -> None:
        return None

    def delete(self) -> None:
        self._workers.clear()
