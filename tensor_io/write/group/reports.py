"""Makes and reads the reports in which each rank tells rank 0 of its state.

Most of it is the *layout*, which is the same from one step to the next: the tensors, and the tree without its plain
values. A rank sends that once, and afterwards only its hash.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import zlib
from collections.abc import Iterator
from typing import Any

from filesystems.errors import InvalidArgumentError

from ...core import structure
from ...core.structure import Ref, Tree
from ...formats.shared.extras import Extras, with_types
from ..plan import Plan
from .pieces import Offer


@dataclasses.dataclass
class Report:
    """One rank's state, as rank 0 has it.

    Attributes:
        buffers, objects, ties, unheld: as in `flattening.GroupNotes`.
        digests: of each offer, if the save may reuse files; None for one that has none.
    """

    tree: Tree
    extras: Extras
    offers: list[Offer]
    buffers: set[str]
    objects: dict[str, bool]
    ties: dict[str, str]
    unheld: list[str]
    digests: list[str | None]


def _with_values(tree: Tree, values: Iterator[Any]) -> Tree:
    """A tree without types, with these in place of its plain values."""
    if isinstance(tree, dict):
        return {key: _with_values(node, values) for key, node in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(_with_values(node, values) for node in tree)
    return tree if isinstance(tree, Ref) else next(values)


class Reporter:
    """Makes one rank's message, and on rank 0 reads everyone's. `memory` lasts from one save to the next."""

    def __init__(self, plan: Plan, digests: list[str | None], memory: dict[str, Any]) -> None:
        self._memory = memory
        extras = {key: value for key, value in plan.extras.items() if key != "metadata"}
        values = []
        if "structure" in extras:
            tree = structure.decode(extras["structure"])
            values = [leaf for _, leaf in structure.leaves(tree) if not isinstance(leaf, Ref)]
            extras["structure"] = structure.encode(_with_values(tree, iter([None] * len(values))))
        notes = plan.notes
        offers = list(map(Offer.of, plan.tensors))
        self._layout = json.dumps([offers, extras, sorted(notes.buffers), notes.objects, notes.ties, notes.unheld])
        self._message = {
            "hash": hashlib.sha256(self._layout.encode()).hexdigest()[:32],
            "values": structure.encode(values),
            "metadata": plan.extras.get("metadata"),
            "options": {"format": plan.format.name, "max_shard_size": plan.options.shard_bytes}
            | {name: bool(getattr(plan.options, name)) for name in ("dedupe", "overwrite", "durable")},
            "digests": digests,
        }

    def message(self, *, in_full: bool = False) -> dict[str, Any]:
        """This rank's report. Unless `in_full`, it leaves out a layout that is the same as the one sent last."""
        is_known = self._memory.get("sent") == self._message["hash"] and not in_full
        self._memory["sent"] = self._message["hash"]
        return self._message if is_known else self._message | {"layout": self._layout}

    def read_all(self, messages: list[dict[str, Any]]) -> list[Report] | None:
        """Reads all ranks' messages, whose options must agree. None if one leaves out a layout that is unknown here."""
        for rank, message in enumerate(messages):
            for option, value in message["options"].items():
                if value != (first := messages[0]["options"][option]):
                    raise InvalidArgumentError(f"rank {rank} has {option}={value!r}, and rank 0 {first!r}")
        known = self._memory.get("layouts", {})
        given = {each["hash"]: each["layout"] for each in messages if "layout" in each}
        known = known | {key: zlib.compress(text.encode(), 1) for key, text in given.items()}
        if any(each["hash"] not in known for each in messages):
            return None
        self._memory["layouts"] = {each["hash"]: known[each["hash"]] for each in messages}
        return [_read(each, json.loads(zlib.decompress(known[each["hash"]]))) for each in messages]


def _read(message: dict[str, Any], layout: list[Any]) -> Report:
    listed, extras, buffers, objects, ties, unheld = layout
    offers = list(map(Offer.from_json, listed))
    if "structure" in extras:
        tree = _with_values(structure.decode(extras["structure"]), iter(structure.decode(message["values"])))
    else:
        files = set(extras.get("files", {}).values())
        tree = {offer.name: Ref(offer.name) for offer in offers if offer.name not in files}
    if message["metadata"]:
        extras["metadata"] = message["metadata"]
    return Report(with_types(tree, extras), extras, offers, set(buffers), objects, ties, unheld, message["digests"])
