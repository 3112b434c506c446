"""Saves one checkpoint from all members of a group. Rank 0 hands out the work and commits.

A *piece* is the part of a tensor that one rank holds. Several ranks may hold the same one.

1. Each rank reports what it holds (`reports`). Rank 0 joins their states (`states`), checks that the pieces cover each
   tensor (`pieces`), takes the lock, writes the journal, and answers with who writes which files (`coordinator`).
2. The ranks write their files, and hash the pieces that others hold too. A bundle's files hold their writers' own
   pieces. A safetensors file holds whole tensors, whose pieces its writer is sent (`exchange`).
3. Rank 0 compares the hashes, checks that it can see every file, and commits.

`member` is each rank's side of the last two steps, and `shared_files` adds `dedupe`. The messages pass through a
`Meeting`. Only rank 0 takes the lock and writes the record, so a reader sees the old checkpoint until every file of the
new one is whole.

| if | then |
|---|---|
| a rank raises before the commit | all raise its error, and rank 0 deletes what was written |
| rank 0 raises after it, as in deleting the old shards | all raise its error, but the new checkpoint stands |
| a rank dies or is slow before its last report | the others give DEADLINE_EXCEEDED after the group's `timeout` |
| that happens while safetensors' pieces are exchanged | they give UNAVAILABLE, when torch's collective fails |
| another rank than 0 dies after its last report | the commit goes ahead |
| rank 0 dies while it commits | the others wait for a second `timeout`, and raise that it may have succeeded |
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from filesystems.internal import Location

from ...distributed.group import Group
from ...distributed.rendezvous import Meeting
from ..dedupe import Reuse
from ..plan import Plan
from .coordinator import Coordinator
from .member import Member
from .reports import Reporter


def write_together(
    plan: Plan,
    group: Group,
    meeting: Meeting,
    reuse: Reuse | None = None,
    find_base: Callable[[], Location | None] = lambda: None,
) -> None:
    """Does this rank's part of a group's save, and returns once the checkpoint is committed.

    With `reuse`, the checkpoint shares the unchanged files of the one that `find_base` gives on rank 0.
    """
    commit = plan.new_commit(group.timeout)  # which only rank 0 enters
    meeting.name = plan.location.name
    try:
        with contextlib.ExitStack() as stack:
            coordinator = Coordinator(plan, commit, stack, reuse, find_base)
            try:
                with meeting:
                    member = Member(plan, group, meeting, coordinator, has_digests=reuse is not None)
                    reporter = Reporter(plan, member.digests, meeting.memory)
                    orders_for_all, own_orders = _report(reporter, meeting, coordinator)
                    member.work(orders_for_all, own_orders)
            finally:
                if meeting.has_heard_everyone:  # so no shard can appear later, even if the save has failed
                    commit.writers_have_stopped()
    finally:
        commit.unlock()


def _report(reporter: Reporter, meeting: Meeting, coordinator: Coordinator) -> tuple[Any, Any]:
    """Sends this rank's report, and gives rank 0's answer: the orders for all, and this rank's own."""

    def hand_out(messages: list[Any]) -> tuple[Any, Any]:
        reports = reporter.read_all(messages)
        return (None, None) if reports is None else coordinator.hand_out(reports)

    orders = meeting.distribute(reporter.message(), hand_out)
    if orders[0] is None:  # rank 0 no longer has a layout that some rank has left out
        orders = meeting.distribute(reporter.message(in_full=True), hand_out)
    return orders
