"""Defines `Group`, the processes that save or load together, and makes one from torch's or JAX's."""

from __future__ import annotations

import dataclasses
import sys
import weakref
from typing import Any, Protocol, Self, TypeAlias

from filesystems.errors import InvalidArgumentError

from ..core.ranks import Place
from ..frameworks import adapters
from .key_value import JaxStore, KeyValueStore, TorchStore
from .membership import DEFAULT_TIMEOUT, Membership, Seat, membership_of

# All groups that are made from one of a framework's are one member of one job.
_of_torch: weakref.WeakKeyDictionary[Any, Membership] = weakref.WeakKeyDictionary()
_of_jax: dict[Any, Membership] = {}


class ProcessGroup(Protocol):
    """torch's, for a type checker, which then need not read torch."""

    def rank(self) -> int: ...
    def size(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class Group(Seat):
    """This process's place among `size` that share `store`. Make it once, and use it for all calls of a job.

    `timeout` is the longest that a member waits for the others, in seconds, at each point where they meet. It must be
    longer than the slowest rank takes to write its files. `attempt` keeps apart two jobs that start on one store at the
    same time, before either's ranks have met.
    """

    store: KeyValueStore

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.store, KeyValueStore):
            raise InvalidArgumentError(
                f"store must be a KeyValueStore, such as DirectoryStore(path), not {self.store!r}"
            )

    @classmethod
    def from_torch(cls, process_group: ProcessGroup | int | None = None, *, timeout: float = DEFAULT_TIMEOUT) -> Self:
        """The group of a torch process group, by default the world. Only a save of safetensors runs collectives."""
        torch_distributed = sys.modules.get("torch.distributed")
        group: Any = process_group or (torch_distributed and torch_distributed.group.WORLD)
        if not torch_distributed or not isinstance(group, torch_distributed.ProcessGroup):
            raise InvalidArgumentError(f"group must be a Group or an initialized torch process group, not {group!r}")
        adapters.named("torch")  # which refuses one that is too old
        if hasattr(group, "get_group_store"):
            store = group.get_group_store()
        else:  # torch 2.5
            store = torch_distributed.distributed_c10d._get_process_group_store(group)
        made = cls(group.rank(), group.size(), TorchStore(store, timeout=timeout), timeout=timeout)
        membership_of(made, _of_torch.setdefault(group, Membership(made)))
        vars(made)["_process_group"] = group
        return made

    @classmethod
    def from_jax(cls, *, timeout: float = DEFAULT_TIMEOUT) -> Self:
        """The group of all processes of a JAX job, on JAX's own coordination service. It runs no collective."""
        # JAX has no public name for its client. Orbax reaches it this way too.
        job = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
        if job is None or job.client is None:
            raise InvalidArgumentError("Group.from_jax needs a job: call jax.distributed.initialize() first")
        adapters.named("jax")
        made = cls(job.process_id, job.num_processes, JaxStore(job.client), timeout=timeout)
        if job.client not in _of_jax:
            _of_jax.clear()
        membership_of(made, _of_jax.setdefault(job.client, Membership(made)))
        return made


# torch's `new_group` gives an int to a rank that is no member, so to a type checker any of its results may be one.
GroupArg: TypeAlias = Group | ProcessGroup | int | None


def as_group(group: GroupArg) -> Group | None:
    """Turns a user's `group=` into a `Group`, or None if none was given."""
    return group if group is None or isinstance(group, Group) else Group.from_torch(group)


def process_group_of(group: Group) -> Any:
    """The torch process group that it was made from, or None."""
    return vars(group).get("_process_group")


def place_in(group: Group | None) -> Place | None:
    """This process's rank and the group's size, as `core.ranks` takes them. None without a group."""
    return Place(group.rank, group.size, is_torchs=process_group_of(group) is not None) if group else None
