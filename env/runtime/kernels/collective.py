"""`CollectiveReduce`, through the context's key-value store: between threads, or between processes that share one.

Members have no ranks. Each takes the first free seat, under a token that is new for each call. Seat 0 leads: it asks
every token for its value, frees the seats, and sends each the result. A seat that a dead member left never answers, so
its round ends in a deadline, and not in a wrong sum.
"""

from __future__ import annotations

import contextlib
import functools
import json
import time
from typing import Any

import numpy as np

from filesystems.errors import AlreadyExistsError, DeadlineExceededError, InvalidArgumentError
from filesystems.internal import new_token
from tensor_io.distributed import KeyValueStore
from tensor_io.internal import Array

from ...core.declarations import TFE_AttrDef
from .. import shapes
from ..devices import require_not_cancelled
from ..eager import Site
from ..tensors import FLOATS, INDICES
from .arithmetic import divided
from .declaring import operation, typed

DEFAULT_SECONDS = 60.0
_LOOK_SECONDS = 0.05  # how soon a cancellation is noticed
_MERGES: dict[bytes, Any] = {b"Add": np.add, b"Mul": np.multiply, b"Min": np.minimum, b"Max": np.maximum}


class _Round:
    def __init__(self, store: KeyValueStore, name: str, size: int, seconds: float) -> None:
        self._store, self._name, self._size, self._seconds = store, name, size, seconds
        self._deadline = time.monotonic() + seconds
        self._token = new_token()
        self._keys: list[str] = []  # those to delete if the round fails

    def _require_time(self) -> None:
        require_not_cancelled()
        if time.monotonic() > self._deadline:
            self._keys += map(self._seat, range(self._size))  # a dead member's would stay for ever
            cause = f"not all {self._size} members of {self._name} came within {self._seconds:g} s"
            raise DeadlineExceededError(f"CollectiveReduce: {cause}")

    def _seat(self, number: int) -> str:
        return f"collective/{self._name}/seat {number}"

    def _wait_for(self, key: str) -> bytes:
        while True:
            with contextlib.suppress(DeadlineExceededError):
                return self._store.get(key, _LOOK_SECONDS)
            self._require_time()

    def _send(self, token: str, subject: str, data: bytes) -> None:
        self._keys.append(key := f"collective/{token}/{subject}")
        self._store.insert(key, data)

    def _receive(self, token: str, subject: str) -> bytes:
        data = self._wait_for(key := f"collective/{token}/{subject}")
        self._store.delete(key)
        return data

    def _sit_down(self) -> int:
        while True:
            for number in range(self._size):
                with contextlib.suppress(AlreadyExistsError):
                    self._store.insert(self._seat(number), self._token.encode())
                    self._keys.append(self._seat(number))
                    return number
            self._require_time()
            time.sleep(0.001)

    def _lead(self, own: bytes, combine: Any) -> bytes:
        tokens = [self._wait_for(self._seat(number)).decode() for number in range(1, self._size)]
        for token in tokens:
            self._send(token, "question", b"")
        # In the order of their bytes, so that the rounding does not depend on who came first.
        result: bytes = combine(sorted([own, *(self._receive(token, "value") for token in tokens)]))
        for number in reversed(range(self._size)):
            self._store.delete(self._seat(number))
        self._keys.clear()
        for token in tokens:
            self._send(token, "result", result)
        return result

    def exchange(self, own: bytes, combine: Any) -> bytes:
        try:
            if self._sit_down() == 0:
                return self._lead(own, combine)
            self._receive(self._token, "question")
            self._send(self._token, "value", own)
            return self._receive(self._token, "result")
        except BaseException:
            for key in self._keys:
                self._store.delete(key)
            raise


def _reduce(
    site: Site,
    x: Array,
    group_size: int,
    group_key: int,
    instance_key: int,
    merge_op: bytes,
    final_op: bytes,
    timeout_seconds: float,
) -> Array:
    if group_size < 1 or not timeout_seconds >= 0:
        raise InvalidArgumentError("CollectiveReduce: it needs a positive group_size, and a timeout of 0 or more")
    terms = json.dumps([x.dtype.name, x.shape, group_size, merge_op.decode(), final_op.decode()]).encode() + b"\n"

    def combine(values: list[bytes]) -> bytes:
        """The result after its terms; or, if those differ, all of them."""
        if not all(value.startswith(terms) for value in values):
            return b" and ".join(sorted({value[: value.index(b"\n")] for value in values}))
        arrays = (np.frombuffer(value, x.dtype, offset=len(terms)) for value in values)
        merged: Array = functools.reduce(_MERGES[merge_op], arrays)
        return terms + (divided(merged, group_size) if final_op == b"Div" else merged).tobytes()

    name = f"group {group_key}, instance {instance_key}"
    meeting = _Round(site.context.store, name, group_size, timeout_seconds or DEFAULT_SECONDS)
    if not (result := meeting.exchange(terms + x.tobytes(), combine)).startswith(terms):
        raise InvalidArgumentError(f"CollectiveReduce: the members of {name} disagree: {result.decode()}")
    return np.frombuffer(result, x.dtype, offset=len(terms)).reshape(x.shape).copy()


_ATTRS = [
    typed(FLOATS | INDICES),
    *(TFE_AttrDef(name, "int") for name in ("group_size", "group_key", "instance_key")),
    TFE_AttrDef("merge_op", "string", allowed=_MERGES),
    TFE_AttrDef("final_op", "string", allowed=(b"Id", b"Div")),
    *(TFE_AttrDef(name, "list(int)", []) for name in ("subdiv_offsets", "wait_for")),
    TFE_AttrDef("communication_hint", "string", b"auto"),
    TFE_AttrDef("timeout_seconds", "float", 0.0),
]
operation("CollectiveReduce input -> data", _ATTRS, _reduce, shapes.unchanged, is_stateful=True, needs_site=True)
