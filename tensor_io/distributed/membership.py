"""Keeps track of which job a process belongs to, and how many calls it has made.

Before their first meeting, the ranks shake hands:

1. Rank 0 draws an id for the job, and puts it under a key that all can work out, the *door*.
2. Each rank that finds it there answers with a random token.
3. Rank 0 deletes the door, and publishes the tokens. A rank that finds its own among them is a member.

A door that a dead job has left gets no third step, so nobody joins that job. A member never looks at a door again, so
the survivor of one job cannot join the next. Every later key begins with the job's id.
"""

from __future__ import annotations

import collections
import dataclasses
import numbers
import os
import secrets
import threading
import time
from typing import Any

from filesystems.errors import AbortedError, InvalidArgumentError
from filesystems.internal import require_type

from .channel import Channel
from .gathering import Gathering

DEFAULT_TIMEOUT = 600.0

_this_thread = threading.local()


@dataclasses.dataclass(frozen=True)
class Seat:
    """The part of a `Group` that a meeting needs."""

    rank: int
    size: int
    store: Any  # a KeyValueStore, whose own barrier is a meeting
    _: dataclasses.KW_ONLY
    timeout: float = DEFAULT_TIMEOUT
    attempt: str = ""

    def __post_init__(self) -> None:
        if not (isinstance(self.rank, int) and isinstance(self.size, int) and 0 <= self.rank < self.size):
            raise InvalidArgumentError(f"rank {self.rank!r} is not an integer within a group of {self.size!r}")
        require_type("timeout", self.timeout, numbers.Real, "a number of seconds")
        if not self.timeout > 0:
            raise InvalidArgumentError(f"timeout must be positive, not {self.timeout!r}")

    def __getstate__(self) -> dict[str, Any]:
        """A copy has met nobody."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def membership_of(seat: Seat, given: Membership | None = None) -> Membership:
    """A seat's membership: the one that it has, or else the `given` one, or else a new one.

    A program may make a new `Group` for each call. If some rank was late for this thread's last one, the count of
    calls must survive that, or the late rank's call would meet the others' next. So an equal seat goes on from there.
    """
    if (own := vars(seat).get("_membership")) and own.pid != os.getpid():  # a forked child has met nobody
        del vars(seat)["_membership"]
    if "_membership" not in vars(seat):
        place = (os.getpid(), seat.rank, seat.size, seat.attempt, seat.store)
        last_place, last = getattr(_this_thread, "last", (None, None))
        if given is None:
            given = last if last and last_place == place and not last.has_met else Membership(seat)
            _this_thread.last = place, given
        vars(seat).setdefault("_membership", given)
    found: Membership = vars(seat)["_membership"]
    return found


class Membership:
    """One rank's place in one job. Any of its threads may use it.

    Attributes:
        job: the job's id; empty until the ranks have shaken hands.
        has_met: all ranks have been at one of its meetings.
        memory: what one meeting keeps for the next.
    """

    def __init__(self, seat: Seat) -> None:
        self.channel = Channel(seat.store, seat.rank, seat.size)
        self.job = ""
        self.has_met = False
        self.pid = os.getpid()
        self.memory: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._token = secrets.token_hex(8)
        self._calls = collections.Counter[str]()
        self._unsent: list[tuple[str, Any]] = []
        # Each topic that was tried during the handshake is a door, so ranks still meet if one has missed a call.
        self._behind_doors: dict[str, str | None] = {}
        self._answers: dict[str, Gathering] = {}  # for each job that was found behind one
        self._looked_at: dict[str, float] = {}
        self._has_welcome = False

    def next_call(self, topic: str) -> int:
        """Counts a call about this topic, and gives its number."""
        with self._lock:
            if not self.job:
                self._behind_doors.setdefault(topic, None)
            self._calls[topic] += 1
            return self._calls[topic]

    def put_when_joined(self, key: str, value: Any) -> None:
        """Keeps a key, within the job, for `try_to_join` to set once this rank is a member. So a call is given up."""
        with self._lock:
            self._unsent.append((key, value))

    def try_to_join(self) -> str | None:
        """Takes the handshake as far as it can without waiting. Gives the job's id once this rank is a member."""
        with self._lock:
            if not self.job:
                if self.channel.rank == 0:
                    self._invite()
                else:
                    self._answer()
            while self.job and self._unsent:
                key, value = self._unsent[-1]
                self.channel.put(f"{self.job}.{key}", value)
                self._unsent.pop()
            return self.job or None

    def _gathering(self, job: str) -> Gathering:
        return self._answers.setdefault(job, Gathering(self.channel, f"{job}.member", self._token))

    def _invite(self) -> None:
        """Does rank 0's side of the handshake: steps 1 and 3."""
        channel, job = self.channel, self._token
        for door in [door for door, behind in self._behind_doors.items() if behind is None]:
            channel.delete(door)
            self._behind_doors[door] = channel.put(door, job)
        tokens = self._gathering(job)
        if not tokens.advance():
            return
        if any(channel.look(door) not in (job, None) for door in self._behind_doors):
            raise AbortedError("another job's rank 0 has begun on this store since; give each job its own attempt=")
        for door in self._behind_doors:
            channel.delete(door)
        channel.put(f"{job}.welcome", tokens.values())
        self.job, self._has_welcome = job, True

    def _answer(self) -> None:
        """Does any other rank's side of the handshake: step 2, and the look for its own token."""
        channel = self.channel
        for door, behind in self._behind_doors.items():
            # It looks again now and then, since a new job's door takes the place of a dead one's.
            if behind is None or time.monotonic() > self._looked_at[door] + channel.seldom:
                self._behind_doors[door], self._looked_at[door] = channel.look(door) or behind, time.monotonic()
        for job in set(filter(None, self._behind_doors.values())):
            had_answered = job in self._answers
            # The welcome cannot be there just as a rank has answered.
            tokens = self._gathering(job).advance() and had_answered and channel.look(f"{job}.welcome")
            if tokens and tokens[channel.rank] == self._token:
                self.job = job
                return self._answers[job].withdraw()

    def missing(self) -> list[int]:
        """The ranks that hold the handshake up."""
        with self._lock:
            jobs = [job for job in self._behind_doors.values() if job in self._answers]
            return self._answers[jobs[-1]].missing() if jobs else [0]

    def tidy(self) -> None:
        """Deletes the handshake's last key. For rank 0, once it has heard from all as members."""
        if self._has_welcome:
            self._has_welcome = False
            self.channel.delete(f"{self.job}.welcome")
