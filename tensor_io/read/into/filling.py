"""Carries out `load(into=...)`: it matches, reads, fills the targets, and gives objects their state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from filesystems.errors import AbortedError, InvalidArgumentError, OpError
from filesystems.internal import described

from ...core import casting, quantized, ranks
from ...core.holders import UnfitError
from ...core.notices import some, warn
from ...frameworks import adapters
from ...frameworks.base import Framework
from ..catalog import Catalog
from ..destinations import Filling, fill_destinations
from ..new_tensors import load_converted
from ..options import LoadOptions
from . import first_pass, ties
from .advice import advice_for
from .match import match
from .outcome import Building, Match, Misfit, Restoring


def load_into(
    whole: Catalog,
    options: LoadOptions,
    begun: set[str],
    when_verified: Callable[[], object] | None,
    to_read: Callable[[Sequence[Filling]], Sequence[Filling]] = list,
) -> Any:
    """Loads into `options.into`, and gives the result.

    Args:
        begun: the keys whose targets were begun from an earlier version of the checkpoint. It gains this version's.
        when_verified: is called when all has been read and verified once, and no target has changed yet.
        to_read: chooses among the fillings. Its caller fills the others, when they are verified.
    """
    # 1. Match, and refuse or warn of what does not fit.
    found = _accepted_match(whole, options, begun)
    catalog, fillings = found.catalog, to_read(found.fillings)

    # 2. Read the tensors that have no target.
    building = Building(_load_new_tensors(found, options.device), restorings=[])

    # 3. Find what would fail, and only then fill the targets.
    if when_verified and first_pass.may_vanish(catalog.reader):
        with first_pass.LocalCopy() as copy:
            copy.fetch(catalog, fillings, options.progress)
            when_verified()
            copy.fill_targets()
    else:
        first_pass.check(catalog, fillings if when_verified else first_pass.may_not_fit(fillings))
        if when_verified:
            when_verified()
        begun.update([filling.key for filling in fillings])
        fill_destinations(catalog, fillings, options.progress)

    # 4. Make the result, and give its objects their state.
    ranks.current_load().when_read()
    state = found.build(building)
    _restore(building.restorings, options, catalog.path)
    return state


def _accepted_match(whole: Catalog, options: LoadOptions, begun: set[str]) -> Match:
    """Matches the template, and refuses what does not fit, or only warns of it if the load is not strict."""
    try:
        found = match(whole, options)
        if elsewhere := ranks.current_load().placed_elsewhere(found.unplaced, found.placed_among):
            found = match(whole, options, elsewhere)  # in a group, what other ranks load is not extra
        found = ties.settled(found)
        problems = found.problems()
        if problems and options.strict:
            raise InvalidArgumentError(f"it does not fit into; {advice_for(whole, options, found)}{problems}")
        _require_castable(found)
        if half_loaded := begun - {filling.key for filling in found.fillings}:
            raise AbortedError(f"it was replaced by one without {some(sorted(half_loaded))}, which are half loaded")
    except OpError as error:  # any other comes from the user's own containers
        raise described(error, "load", whole.path)  # noqa: B904
    if problems:
        advice = advice_for(whole, options, found)
        warn(f"{whole.path} was loaded only in part{'; ' + advice if advice else ''}{problems}")
    if dropped := found.of_kind(Misfit.DROPPED):
        warn(f"{whole.path}: left out {some(dropped)}, for which into has no place")
    return found


def _require_castable(found: Match) -> None:
    """Refuses casts that would spoil quantized weights, or that the installed ml_dtypes cannot make.

    Codes that are cast without their scales would pass for the weights, and neither may be rounded.
    """
    specs = found.catalog.reader.specs
    casts = {each.key: each.cast_to for each in found.fillings if each.cast_to}
    if not casts:
        return
    for key, new in casts.items():
        specs[key].dtype.require_in_numpy(key)
        new.require_in_numpy(key)
    filled = {each.key for each in found.fillings}
    rounded = {key for key, new in casts.items() if new.is_float and not casting.is_exact(specs[key].dtype, new)}
    for codes, scales in quantized.groups(specs):
        if scales and filled.isdisjoint(scales) and (keys := [key for key in codes if key in casts]):
            cause = f"{some(keys, 3)} are quantized codes, and into has no place for {some(scales, 3)}"
            raise InvalidArgumentError(f"{cause}: load into a model that is quantized alike")
        if keys := [key for key in (*codes, *scales) if key in rounded]:
            cause = f"{some(keys, 3)} are part of quantized weights, and their targets' types would round them"
            raise InvalidArgumentError(f"{cause}: give them targets of their stored types, or of wider ones")


def _load_new_tensors(found: Match, device: Any) -> dict[str, Any]:
    """Reads the tensors that have no target, each as the kind of array that its receiver expects.

    A new optimizer's state should come as its model's kind, without anyone having to say so. So a tensor comes as what
    it was saved from, or else as the template's other arrays are. `framework=` and `device=` overrule that, except
    for a tensor that goes to an object.
    """
    catalog, asked = found.catalog, found.catalog.framework

    def if_in_use(name: object) -> Framework | None:
        return None if name == "dask" else adapters.in_use(name)

    in_template = found.frameworks - {"numpy"}
    usual = if_in_use(min(in_template) if len(in_template) == 1 else catalog.reader.extras.get("framework"))
    groups: dict[tuple[Framework, bool], list[str]] = {}
    for ref in found.new_tensors:
        is_for_object = ref.name in found.for_objects
        inferred = (if_in_use(ref.origin) or usual) if asked.name == "numpy" or is_for_object else None
        groups.setdefault((inferred or asked, is_for_object), []).append(ref.name)
    loaded: dict[str, Any] = {}
    for (framework, is_for_object), keys in groups.items():
        values = load_converted(catalog.giving(framework), keys, None, None if is_for_object else device)
        loaded |= zip(keys, values, strict=True)
    return loaded


def _restore(restorings: Sequence[Restoring], options: LoadOptions, path: str) -> None:
    """Gives each object its state, in the order that their holders ask for."""
    for name, holder, value, state, stored in sorted(restorings, key=lambda each: each.holder.order or 0):
        try:
            holder.restore(value, state, stored)
        except (MemoryError, Warning):
            raise
        except Exception as error:
            where = "into" if name == "value" else f"{name!r} in into"
            why = error if isinstance(error, UnfitError) else f"{type(error).__name__}: {error}"
            cause = f"{where}, a {type(value).__name__}, refused its state: {why}"
            if options.strict or not isinstance(error, UnfitError):
                raise described(InvalidArgumentError(cause), "load", path) from error
            warn(f"{path} was loaded only in part; {cause}")
        if options.device is not None:
            holder.move(value, options.device)
