"""Defines `CollectiveReduce`, between threads or processes that share the context's key-value store.

Members have no ranks. Each takes the first free seat, under a token that is new for each try. Seat 0 leads: it asks
every token for its value, frees the seats, and sends each the result. A seat that a dead member left never answers, so
its round ends in a deadline, and not in a wrong sum. Whoever meets one frees all seats; the living sit down again.
"""

from __future__ import annotations

import contextlib
import functools
import json
import time
from collections.abc import Callable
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
_MOST_MEMBERS = 10_000
_TRY_AGAIN = b""
_LOOK_SECONDS = 0.05  # how soon a cancellation, or a lost seat, is noticed
_MERGES: dict[bytes, Any] = {b"Add": np.add, b"Mul": np.multiply, b"Min": np.minimum, b"Max": np.maximum}


class _Unseated(Exception):
    """The seating has changed, so this try is over."""


class _Round:
    """One member's part in one reduction."""

    def __init__(self, store: KeyValueStore, name: str, size: int, seconds: float) -> None:
        self._store, self._name, self._size, self._seconds = store, name, size, seconds
        self._deadline = time.monotonic() + seconds
        self._seats = [f"collective/{name}/seat {number}" for number in range(size)]
        self._watched: dict[str, bytes] = {}  # the seats that this try counts on, and the tokens in them

    def _require_time(self) -> None:
        require_not_cancelled()
        if time.monotonic() > self._deadline:
            self._free_seats()
            cause = f"not all {self._size} members of {self._name} came within {self._seconds:g} s"
            raise DeadlineExceededError(f"CollectiveReduce: {cause}")

    def _free_seats(self) -> None:
        for seat in reversed(self._seats):
            self._store.delete(seat)

    def _wait_for(self, key: str) -> bytes:
        while True:
            with contextlib.suppress(DeadlineExceededError):
                return self._store.get(key, _LOOK_SECONDS)
            self._require_time()
            if any(self._store.peek(seat) != token for seat, token in self._watched.items()):
                raise _Unseated

    def _receive(self, token: bytes, subject: str) -> bytes:
        key = _mailbox(token, subject)
        data = self._wait_for(key)
        self._store.delete(key)
        return data

    def _sit_down(self, token: bytes) -> str:
        while True:
            for seat in self._seats:
                with contextlib.suppress(AlreadyExistsError):
                    self._store.insert(seat, token)
                    self._watched = {seat: token}
                    return seat
            self._require_time()
            time.sleep(0.001)

    def _lead(self, own: bytes, combine: Callable[[list[bytes]], bytes]) -> bytes:
        for seat in self._seats[1:]:
            self._watched[seat] = self._wait_for(seat)
        tokens, result = list(self._watched.values())[1:], _TRY_AGAIN
        try:
            for token in tokens:
                self._store.insert(_mailbox(token, "question"), b"")
            # In the order of their bytes, so that the rounding does not depend on who came first.
            merged = combine(sorted([own, *(self._receive(token, "value") for token in tokens)]))
            self._free_seats()
            result = merged  # only now, so that after any failure the others are told to try again
            return result
        finally:
            for token in tokens:
                self._store.insert(_mailbox(token, "result"), result)

    def _follow(self, token: bytes, own: bytes) -> bytes:
        self._receive(token, "question")
        self._watched = {}  # from here on, only the leader can call the try off
        self._store.insert(_mailbox(token, "value"), own)
        if (result := self._receive(token, "result")) == _TRY_AGAIN:
            raise _Unseated
        return result

    def exchange(self, own: bytes, combine: Callable[[list[bytes]], bytes]) -> bytes:
        """Contributes `own`, and gives what the leader's `combine` makes of all the members' values."""
        while True:
            token = new_token().encode()
            seat = self._sit_down(token)
            try:
                return self._lead(own, combine) if seat == self._seats[0] else self._follow(token, own)
            except BaseException as error:
                if self._store.peek(seat) == token:
                    self._store.delete(seat)
                for subject in ("question", "value", "result"):
                    self._store.delete(_mailbox(token, subject))
                if not isinstance(error, _Unseated):
                    raise
            self._require_time()


def _mailbox(token: bytes, subject: str) -> str:
    return f"collective/{token.decode()}/{subject}"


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
    if not 0 < group_size <= _MOST_MEMBERS or not timeout_seconds >= 0:
        raise InvalidArgumentError(f"CollectiveReduce: it takes 1 to {_MOST_MEMBERS} members, and no negative timeout")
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
