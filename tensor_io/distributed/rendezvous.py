"""Carries out one collective call, a *meeting*: rounds in which every rank reports to rank 0, and rank 0 answers.

A meeting's keys name the job, the topic (such as saves to one run) and the number of the call about that topic. So a
rank's third call can meet only the third call of the others, however late it is.

A meeting fails in one of two ways:

- A rank that raises between rounds sends the error as its report. Rank 0 answers all with it, and the keys are deleted.
- A rank that times out, or cannot report, *gives up*: it sets the meeting's *fate* to its error. That key can be set
  only once, and rank 0 sets it just before it commits, so whichever is first holds for all. The keys then stay, so
  that a rank which comes late fails at once, and catches up.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import time
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar

from filesystems.errors import CancelledError, Code, InvalidArgumentError, OpError, error_for_code
from filesystems.internal import classify, described, parallel

from .gathering import Gathering
from .membership import Seat, membership_of

T = TypeVar("T")
Hear = Callable[[], list[Any]]

FAREWELL_SECONDS = 10.0  # how long a rank that is on its way out waits for the others
_OUTAGE_SECONDS = 5.0  # how long a rank whose store has failed goes on trying to say so
_OUTAGE_SECONDS_AT_COMMIT = 30.0  # and to learn or tell whether a save is committed, on which ranks must not differ
_RANKS_TO_A_PAGE = 32  # ranks whose own answers share a key
_PAGES_AT_ONCE = 32
_COMMITTING = {"committing": True}
_NO_ANSWER = "the key-value store has failed, so ranks may differ on the outcome; a save may have succeeded"


class _MissedCallError(Exception):
    """The others have given up on a call that this rank never made."""


def _ranks(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    more = ", ..." if len(ranks) > 32 else ""
    return f"{noun} {', '.join(map(str, ranks[:32]))}{more}"


class Meeting:
    """One rank's part in a collective call.

    Every rank enters it with the same operation and subject, and makes the same calls. Values are JSON.

    Making it counts the call, so do that before anything that can fail. An exception that leaves the `with` block on
    one rank fails the next call of all the others.

    Args:
        timeout: in place of the seat's.

    Attributes:
        name: what this call is about within its subject, such as a step of a run. All ranks must set the same.
    """

    def __init__(self, seat: Seat, operation: str, subject: object, timeout: float | None = None) -> None:
        self._membership = membership_of(seat)
        self._channel = self._membership.channel
        self._channel.store = seat.store  # seats that share a membership may give one store different timeouts
        self._operation, self._subject = operation, subject
        self.name: str | None = None
        self._has_left = False
        self._patience = _OUTAGE_SECONDS
        self._timeout = timeout or seat.timeout
        topic = json.dumps([seat.attempt, seat.size, operation, str(subject)])
        self._topic = hashlib.sha256(topic.encode()).hexdigest()[:24]
        self._call = self._membership.next_call(self._topic)
        self._rounds: list[Gathering] = []
        self._answer_keys: list[str] = []
        self._is_in_round = False  # from this rank's report until the answer
        self._failure: OpError | None = None  # one that all ranks learn of
        self.is_leader = seat.rank == 0
        self.has_heard_everyone = False  # on rank 0: all have reported in this round, and so are only waiting
        self.memory = self._membership.memory

    # The calls

    def agree(self, mine: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Rank 0 calls `decide` with every rank's value, and all get its result."""
        return self.distribute(mine, lambda values: (decide(values), None))[0]

    def distribute(self, mine: Any, decide: Callable[[list[Any]], tuple[Any, list[Any] | None]]) -> tuple[Any, Any]:
        """Like `agree`, but `decide` gives an answer for all, and a list with one for each. A rank gets its two."""
        if not self.is_leader:
            return self._follow({"value": mine})
        for_all, for_each = decide(self._hear({"value": mine}))
        starts = range(0, len(for_each), _RANKS_TO_A_PAGE) if for_each else ()
        pages = {self._page_key(start): (for_each or [])[start : start + _RANKS_TO_A_PAGE] for start in starts}
        self._answer_keys += pages
        parallel.for_each(lambda key: self._channel.put(key, pages[key]), list(pages), _PAGES_AT_ONCE)
        self.has_heard_everyone = False  # they go back to work
        self._answer({"all": for_all, "has_pages": bool(pages)})
        return for_all, for_each and for_each[0]

    def conclude(self, mine: Any, act: Callable[[Hear], object]) -> None:
        """The last round. Rank 0 does what cannot be taken back, and all learn whether it worked.

        Rank 0 calls `act(hear)`, which must call `hear()` before it commits. That waits for every rank's value, gives
        them, and sets the fate to "committing", after which no rank can give up.
        """

        def hear() -> list[Any]:
            values = self._hear({"value": mine})
            self._obey(self._channel.put(self._fate_key, _COMMITTING))
            return values

        self._patience = _OUTAGE_SECONDS_AT_COMMIT
        if self.is_leader:
            act(hear)
            self._answer({"all": None, "has_pages": False})
        else:
            self._follow({"value": mine})

    # A round

    def _key(self, name: object) -> str:
        return f"{self._membership.job}.{self._topic}.{self._call}.{name}"

    @property
    def _fate_key(self) -> str:
        return self._key("fate")

    def _page_key(self, rank: int) -> str:
        return self._key(f"{len(self._rounds)}.page-{rank // _RANKS_TO_A_PAGE}")

    def _hear(self, report: dict[str, Any]) -> list[Any]:
        """Rank 0's half of a round, up to its answer. Gives every rank's value."""
        self.has_heard_everyone = False
        self._report(report, lambda deadline: self._obey(self._channel.look(self._fate_key)))
        reports = self._rounds[-1].values()
        self.has_heard_everyone = True
        if failed := next((each for each in reports if "error" in each), None):
            self._answer(failed)
            self._fail(failed["error"])
        for rank, each in enumerate(reports):
            if each["name"] != self.name:
                cause = f"rank {rank} is at {each['name']}, and rank 0 at {self.name}; all must make the same calls"
                raise described(InvalidArgumentError(cause), self._operation, self._subject)
        return [each["value"] for each in reports]

    def _answer(self, answer: dict[str, Any]) -> None:
        """Publishes rank 0's answer, which ends the round."""
        key = self._key(f"{len(self._rounds)}.answer")
        self._answer_keys.append(key)
        if not self._despite_outage(lambda: self._channel.put(key, answer)):
            self._fail((Code.UNAVAILABLE, _NO_ANSWER))
        self._is_in_round, self._membership.has_met = False, True

    def _follow(self, report: dict[str, Any]) -> tuple[Any, Any]:
        """Any other rank's half of a round. Gives the answer for all, and its own."""

        def wait_for_answer(deadline: float) -> Any:
            time.sleep(self._channel.pause())  # it cannot be there yet
            look = functools.partial(self._channel.look, self._key(f"{len(self._rounds)}.answer"))
            try:
                return self._wait(look, deadline)
            except OpError as error:
                if self._failure:
                    raise
                failure = self._as_failure(error)

            # The store has failed after this rank's report, on which the others may have acted already.
            def answer_or_give_up() -> Any:
                if not (found := look()):
                    self._obey(self._channel.put(self._fate_key, failure))
                return found

            return self._despite_outage(answer_or_give_up) or self._fail((Code.UNAVAILABLE, _NO_ANSWER))

        answer = self._report(report, wait_for_answer)
        self._is_in_round, self._membership.has_met = False, True
        if "error" in answer:
            self._fail(answer["error"])
        page = self._channel.look(self._page_key(self._channel.rank)) if answer["has_pages"] else None
        return answer["all"], page and page[self._channel.rank % _RANKS_TO_A_PAGE]

    def _report(self, report: dict[str, Any], then: Callable[[float], T]) -> T:
        """Begins a round, takes part in its gathering, and calls `then` with the round's deadline."""
        if self._failure:
            raise self._failure
        self._is_in_round = True
        deadline = time.monotonic() + self._timeout
        self._join(deadline)
        while True:
            gathering = Gathering(self._channel, self._key(len(self._rounds) + 1), report | {"name": self.name})
            self._rounds.append(gathering)
            try:
                self._wait(lambda: gathering.advance() or None, deadline, is_relaying=True)  # noqa: B023
                return then(deadline)
            except _MissedCallError:
                self._call, self._rounds = self._membership.next_call(self._topic), []

    def _join(self, deadline: float) -> None:
        """Waits for the job's handshake, if that is not done yet, and fails the meeting at the deadline."""
        is_relaying = bool(self._channel.children_of(self._channel.rank))
        if not self._channel.poll(self._membership.try_to_join, deadline, is_relaying=is_relaying):
            fate = self._timed_out(self._membership.missing())
            self._membership.put_when_joined(f"{self._topic}.{self._call}.fate", fate)
            self._fail(fate["error"])

    def _wait(self, attempt: Callable[[], T | None], deadline: float, *, is_relaying: bool = False) -> T:
        """Polls until `attempt` gives something. It fails if another rank gives up, and gives up at the deadline."""
        looked_at = time.monotonic()

        def attempt_or_obey() -> T | None:
            nonlocal looked_at
            if (result := attempt()) is None and time.monotonic() > looked_at + self._channel.seldom:
                looked_at = time.monotonic()
                self._obey(self._channel.look(self._fate_key))
            return result

        if (result := self._channel.poll(attempt_or_obey, deadline, is_relaying=is_relaying)) is None:
            self._obey(self._channel.put(self._fate_key, self._timed_out(self._rounds[-1].missing())))
            # It was too late to give up, since rank 0 is committing.
            if (result := self._channel.poll(attempt, time.monotonic() + self._timeout)) is None:
                self._fail((Code.DEADLINE_EXCEEDED, "rank 0 went silent while committing; it may have succeeded"))
        return result

    # Failing

    def _timed_out(self, missing: list[int]) -> dict[str, Any]:
        cause = f"{_ranks(missing)} did not report within {self._timeout:g} s"
        advice = "every rank of this job must make the same calls, with the same path"
        return {"error": (Code.DEADLINE_EXCEEDED, f"{cause}; {advice}"), "name": self.name}

    def _obey(self, fate: dict[str, Any] | None) -> None:
        """Raises the fate's error, if the meeting has been given up.

        If the others gave up on a call that this rank has skipped, such as a save of step 5 while it saves step 6, it
        raises `_MissedCallError`. `_report` then moves on to their next call.
        """
        if not fate or fate == _COMMITTING:
            return
        is_about_another_call = self.name and fate.get("name") not in (None, self.name)
        if len(self._rounds) == 1 and is_about_another_call:
            raise _MissedCallError
        self._fail(fate["error"])

    def _fail(self, error: tuple[int, str]) -> NoReturn:
        self._failure = described(error_for_code(*error), self._operation, self._subject)
        raise self._failure

    def _as_failure(self, error: BaseException) -> dict[str, Any]:
        ours = classify(error) if isinstance(error, Exception) else CancelledError(f"{type(error).__name__} stopped it")
        return {"error": (ours.error_code, f"rank {self._channel.rank} failed: {ours.message}")}

    def _tell_of(self, error: BaseException) -> None:
        """Lets the others know that this rank has failed, so that they need not wait out their timeout."""
        failure = self._as_failure(error)
        if self._is_in_round and self.has_heard_everyone:
            return self._answer(failure)
        if not self._is_in_round and (isinstance(error, Exception) or not self._rounds):
            # As a report, so that rank 0 learns when all have stopped writing. An interrupted process is in a hurry.
            self._timeout = self._timeout if isinstance(error, Exception) else min(self._timeout, FAREWELL_SECONDS)
            with contextlib.suppress(OpError):
                if self.is_leader:
                    self._hear(failure)
                else:
                    self._follow(failure)
        if not self._failure:
            self.call_off(error, patience=_OUTAGE_SECONDS if isinstance(error, Exception) else 0.0)

    def call_off(self, error: BaseException, patience: float = 0.0) -> None:
        """Fails the meeting for all, without waiting for them. It tries for `patience`, or else at the next call."""
        self._is_in_round = self._has_left = True
        self._membership.put_when_joined(f"{self._topic}.{self._call}.fate", self._as_failure(error))
        self._patience = patience
        self._despite_outage(self._membership.try_to_join)

    def _despite_outage(self, attempt: Callable[[], T | None]) -> T | None:
        """Polls for a while, whether the store fails or not."""

        def quietly() -> T | None:
            try:
                return attempt()
            except OpError as error:
                if error is self._failure:
                    raise
                return None

        return self._channel.poll(quietly, time.monotonic() + min(self._timeout, self._patience))

    # Entering and leaving

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._has_left:
            return
        self._has_left = True
        if error is not None and not self._failure:
            with contextlib.suppress(OpError):
                self._tell_of(error)
        if self._rounds and not self._is_in_round:
            with contextlib.suppress(OpError):
                self._part()

    def _part(self) -> None:
        """Deletes the meeting's keys. Rank 0 leaves last, since it may host the store.

        A rank takes its last report back once the ranks below it have, which shows that all of them have the answer.
        """
        *earlier, last = self._rounds
        for gathering in earlier:
            gathering.withdraw()
        deadline = time.monotonic() + min(self._timeout, FAREWELL_SECONDS)
        if self._channel.poll(lambda: last.have_children_withdrawn() or None, deadline, is_relaying=True):
            last.withdraw()
            if self.is_leader:
                parallel.for_each(self._channel.delete, [*self._answer_keys, self._fate_key], _PAGES_AT_ONCE)
                self._membership.tidy()
