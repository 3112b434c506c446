"""Matches a template with what is stored. It reads no tensor and changes no target, so a match can be a mere trial.

The two trees are walked side by side, and each place is matched by its path. For example, in the template
`{"w": array, "step": 0, "optimizer": adam}`:

- "w" is an array. It needs a stored tensor of its shape and type, and is filled with that.
- "step" is a plain value, which gives way to whatever is stored.
- "optimizer" is an object. A *holder* (`core/holders.py`) adapts each class of objects: it gives a template for the
  state, and hands the object that state at the end. `frameworks/torch/optimizers.py` pairs the state with parameters.
- A stored tensor for which the walk finds no place is extra.

Start at `match`, and then read `walk`, which chooses the rule for each place.
"""

from __future__ import annotations

from collections.abc import Set

from ..catalog import Catalog
from ..options import LoadOptions
from ..views import narrowed
from .outcome import Match, Misfit
from .stored import Stored
from .walk import Walk


def match(whole: Catalog, options: LoadOptions, elsewhere: Set[str] = frozenset()) -> Match:
    """Matches `options.into` with a checkpoint.

    What does not fit is listed in the result. Only a template that no checkpoint could fill gives INVALID_ARGUMENT.
    It passes over what is `elsewhere`: those of an earlier match's `unplaced` that other ranks load.
    """
    catalog, names = narrowed(whole, options.subtree, options.rename, options.names)
    stored = Stored(catalog, names)
    walk = Walk(stored, options, elsewhere)
    build = walk.visit(options.into, stored.root, ())
    walk.visit_borrowers()
    unfilled = walk.arrays.unfilled()
    missing = [(Misfit.MISSING_ARRAY, each.name) for each in unfilled]
    unplaced = stored.selected_keys() - walk.placed - elsewhere
    extra = [(Misfit.EXTRA, name) for name, key in catalog.keys.items() if key in unplaced]

    def placed_among(labels: set[str]) -> set[str]:
        values = walk.labels_of_values(stored.selection(stored.root, ()), ()) - walk.further_values
        placed = (walk.placed | values) - walk.passed_over
        return labels & placed

    return Match(
        catalog=catalog,
        fillings=tuple(walk.arrays.fillings),
        new_tensors=tuple({ref.name: ref for ref in walk.new_tensors}.values()),
        for_objects=frozenset(walk.for_objects),
        frameworks=frozenset(walk.arrays.frameworks),
        unfilled=unfilled,
        unplaced=unplaced | walk.further_values,
        placed_among=placed_among,
        misfits=(*missing, *extra, *walk.misfits),
        build=build,
    )
