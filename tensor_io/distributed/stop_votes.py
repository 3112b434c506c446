"""Lets ranks agree on when to stop, at two calls to the store for each question, and without waiting for each other.

The ranks ask at the same points of their loops, and number the questions. The first rank to reach a question answers
it for all, by setting its key. A rank that wants to stop says yes to the first question that nobody has answered yet.
"""

from __future__ import annotations

import contextlib
import secrets

from filesystems.errors import OpError
from filesystems.internal import parallel, reporting

from .membership import Seat, membership_of
from .rendezvous import FAREWELL_SECONDS, Meeting

# An answer is deleted this many questions later, unless its number is a multiple of this: a *milestone*.
_KEPT = 100


class StopVotes:
    """One rank's side of the votes. Only `reserve` may be called from another thread."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._id = ""  # which begins every key; known once the ranks have met
        self._asked = self._answered = 0
        self._has_reserved = self._has_stopped = False

    def ask(self, wants_to_stop: bool) -> bool:
        """Whether all ranks stop here. Only the first question is a meeting, and waits for the others."""
        if not self._id:
            with Meeting(self._seat, "stop", "the signal") as meeting:
                self._has_stopped, self._id = meeting.agree(wants_to_stop, lambda all: (any(all), secrets.token_hex(8)))
        elif not self._has_stopped:
            self._asked += 1
            with reporting("stop", "the signal"):
                while self._answered < self._asked and not self._has_stopped:  # several, if the store has failed
                    self._has_stopped = self._answer(self._answered + 1, wants_to_stop)
                    self._answered += 1
                if wants_to_stop and not self._has_stopped:
                    self.reserve()
        return self._has_stopped

    def reserve(self) -> None:
        """Says yes to the first question that is still open."""
        number = max(self._asked, 1)
        while self._id and not (self._has_stopped or self._has_reserved):
            self._has_reserved = self._answer(number, True)
            number += 1

    def _answer(self, number: int, proposal: bool) -> bool:
        """The answer to a question, which is `proposal` if this rank is the first."""
        channel = membership_of(self._seat).channel
        is_yes, answerer = channel.put(self._key(number), (proposal, channel.rank))
        if not is_yes:
            if answerer == channel.rank and number > _KEPT and number % _KEPT:
                channel.delete(self._key(number - _KEPT))
            return False
        # A rank that is far behind may have said yes where a no had been deleted. Then the next milestone is a no.
        milestone = channel.look(self._key(number - number % _KEPT + _KEPT))
        return milestone is None or bool(milestone[0])

    def _key(self, number: int) -> str:
        return f"{self._id}.stop-{number}"

    def close(self, error: BaseException | None) -> None:
        """Waits for the other ranks, since rank 0 may host the store, and then deletes the answers.

        It waits only briefly after a stop, when some may have been killed, and not at all after an `error`.
        """
        if not self._id:
            return
        timeout = min(self._seat.timeout, FAREWELL_SECONDS) if self._has_stopped else None
        meeting = Meeting(self._seat, "stop", self._id, timeout=timeout)
        try:
            if error:
                meeting.call_off(error)
            else:
                self._tidy(meeting)
        finally:
            self._id, self._asked, self._answered, self._has_reserved = "", 0, 0, False

    def _tidy(self, meeting: Meeting) -> None:
        with contextlib.suppress(OpError):
            with meeting:
                last = meeting.agree(self._asked, max) + 1  # which may be reserved
            if meeting.is_leader:
                numbers = {*range(_KEPT, last, _KEPT), *range(max(1, last - _KEPT - 1), last + 1)}
                parallel.for_each(membership_of(self._seat).channel.delete, list(map(self._key, numbers)), 16)
