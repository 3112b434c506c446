"""Suggests what to do about a checkpoint that does not fit `into=`. Each suggestion is tried before it is given."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from filesystems.errors import InvalidArgumentError, OpError

from ...core import structure
from ...core.notices import some
from .. import views
from ..catalog import Catalog
from ..options import LoadOptions
from ..views import Rename
from .match import match
from .outcome import Match, Misfit

_COMPILED = "_orig_mod."
_SAMPLES = 30
_MOST_GUESSES = 4
_MOST_BRANCHES = 12


class _Score(NamedTuple):
    """How badly a match fits: lower is better. A mismatch counts for less, since it at least has the right name."""

    missing: int
    mismatched: int
    extra: int

    @classmethod
    def of(cls, found: Match) -> _Score:
        missing = found.of_kind(Misfit.MISSING_ARRAY, Misfit.MISSING_VALUE)
        return cls(len(missing), len(found.of_kind(Misfit.MISMATCHED)), len(found.of_kind(Misfit.EXTRA)))


def _prefixes(stored: str, wanted: str) -> tuple[str, str]:
    """What is left of each before their common ending, which starts at a name's part."""
    pairs = zip(*(reversed(re.split(r"(?<=[./])", name)) for name in (stored, wanted)), strict=False)
    ending = "".join(reversed([one for one, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]))
    return stored.removesuffix(ending), wanted.removesuffix(ending)


def _likely_prefixes(catalog: Catalog, found: Match) -> list[tuple[str, str]]:
    """Pairs of a stored prefix and the template's that may stand for each other, such as ("module.", "").

    A sample of the missing arrays votes, each for the stored names that end as it does. After those come pairs of a
    stored branch that has no place and an object that is missing.
    """
    by_ending: dict[tuple[str, ...], list[str]] = {}
    for name in catalog.keys:
        parts = re.split(r"[./]", name)
        for count in {min(each, len(parts)) for each in (1, 2, 4)}:
            by_ending.setdefault(tuple(parts[-count:]), []).append(name)
    votes: collections.Counter[tuple[str, str]] = collections.Counter()
    missing = found.of_kind(Misfit.MISSING_ARRAY)
    for wanted in missing[:: len(missing) // _SAMPLES + 1]:
        parts = re.split(r"[./]", wanted)
        alike = next(filter(None, (by_ending.get(tuple(parts[-count:])) for count in (4, 2, 1))), [])
        votes.update(_prefixes(name, wanted) for name in alike[:_SAMPLES])
    spare = list({name.partition("/")[0]: None for name in found.of_kind(Misfit.EXTRA) if "/" in name})
    objects = [name for name in found.of_kind(Misfit.MISSING_VALUE) if "/" not in name]
    moves = [(f"{old}/", f"{new}/") for old in spare[:_MOST_GUESSES] for new in objects[:2]]
    return [pair for pair, _ in votes.most_common(_MOST_GUESSES) if any(pair)] + moves


def _renaming(old: str, new: str) -> tuple[str, Rename]:
    """The `rename=` that swaps one prefix for another, as a user would type it and as a function."""
    if not old:
        text = f"{new!r} + name"
    else:
        text = f"name.removeprefix({old!r})"
        text = f"{new!r} + {text} if name.startswith({old!r}) else name" if new else text
    return f"rename=lambda name: {text}", lambda name: new + name.removeprefix(old) if name.startswith(old) else name


def _compile_renamings(catalog: Catalog, found: Match) -> Iterator[tuple[str, Rename]]:
    """For the part that `torch.compile` adds to names, which stands within them if blocks are compiled one by one."""
    is_stored_compiled = any(_COMPILED in name for name in catalog.keys)
    plain = f"name.replace({_COMPILED!r}, '')" if is_stored_compiled else "name"
    wanted = (catalog.keys.keys() - set(found.of_kind(Misfit.EXTRA))).union(found.of_kind(Misfit.MISSING_ARRAY))
    blocks = {name.partition(_COMPILED)[0] for name in wanted if _COMPILED in name}
    if not blocks:
        if is_stored_compiled:
            yield f"rename=lambda name: {plain}", lambda name: name.replace(_COMPILED, "")
        return
    # First for whole lists, such as `layers.`, and then for just the blocks that are compiled.
    for starts in ({block: re.sub(r"\d+\.$", "", block) for block in blocks}, {block: block for block in blocks}):
        by_depth = collections.defaultdict[int, set[str]](set)
        for block, start in starts.items():
            by_depth[block.count(".")].add(start)
        rules = [(depth, tuple(sorted(by_depth[depth]))) for depth in sorted(by_depth, reverse=True) if depth]
        choices = [
            f"{'{}.' * depth + _COMPILED + '{}'!r}.format(*{plain}.split('.', {depth})) if {plain}.startswith({each!r})"
            for depth, each in rules
        ]
        if rules:
            yield f"rename=lambda name: {' else '.join([*choices, plain])}", functools.partial(_compiled, rules)


def _compiled(rules: list[tuple[int, tuple[str, ...]]], name: str) -> str:
    """What the text from `_compile_renamings` does."""
    name = name.replace(_COMPILED, "")
    for depth, starts in rules:
        if name.startswith(starts):
            parts = name.split(".", depth)
            if len(parts) <= depth:
                raise InvalidArgumentError(f"{name!r} is in no block")
            return ".".join([*parts[:depth], _COMPILED + parts[depth]])
    return name


def _guesses(whole: Catalog, options: LoadOptions, found: Match) -> Iterator[tuple[str, LoadOptions]]:
    """Options that might fit better, each with its text. Those with a subtree come first, as the plainer."""
    # Without a device, so that a trial takes no memory there.
    changed = functools.partial(dataclasses.replace, options, rename=None, device=None)
    catalog = views.below(whole, options.subtree)
    pairs = _likely_prefixes(catalog, found)
    branches = [
        str(key)
        for key, node in structure.children(structure.bare(catalog.tree)) or ()
        if structure.children(structure.bare(node))
    ]
    subtrees = [old[:-1] for old, new in pairs if not new] + branches[:_MOST_BRANCHES]
    subtrees.sort(key=lambda name: name not in views.USUAL_SUBTREES)  # "model" before an "ema" that fits as well
    for inner, outer in itertools.product(dict.fromkeys(subtrees), ["/", "."] if options.subtree else [""]):
        subtree = f"{options.subtree or ''}{outer}{inner}"
        yield f"subtree={subtree!r}", changed(subtree=subtree)
    for old, new in pairs:
        branch, slash, rest = old.rpartition("/")
        if slash and new and "/" not in new and not options.subtree:
            text, rename = _renaming(rest, new)
            yield f"subtree={branch!r}, {text}", changed(subtree=branch, rename=rename)
        text, rename = _renaming(old, new)
        yield text, changed(rename=rename)
    for text, rename in _compile_renamings(catalog, found):
        yield text, changed(rename=rename)
    is_compiled = any(_COMPILED in name for name in (*catalog.keys, *found.of_kind(Misfit.MISSING_ARRAY)))
    if options.subtree or not is_compiled:
        return
    for inner in branches[:_MOST_BRANCHES]:
        view = views.below(whole, inner)
        tried = _tried(whole, changed(subtree=inner)) or found
        for text, rename in _compile_renamings(view, tried):
            yield f"subtree={inner!r}, {text}", changed(subtree=inner, rename=rename)


def _tried(whole: Catalog, options: LoadOptions) -> Match | None:
    """The match that these options would give, or None if they are refused."""
    try:
        return match(whole, options)
    except OpError:
        return None


def _why_no_part_will_do(found: Match) -> str:
    """What to do where `strict=False` would seem to work, and give a wrong model. Empty if it is a way on."""
    spare = {
        (re.split(r"[./]", name)[-1], found.catalog.spec(name).shape): name for name in found.of_kind(Misfit.EXTRA)
    }
    for name, framework, value, _ in found.unfilled:
        with contextlib.suppress(InvalidArgumentError):  # it could not be filled anyway
            if framework.with_memory(value, None) is not value:
                return f"tie {name!r} to a stored array, or give it values, since it has none and none are stored"
            if other := spare.get((re.split(r"[./]", name)[-1], framework.describe(value)[1])):
                return f"give a rename= for what may only have another name, such as {other!r} for {name!r}"
    return ""


def advice_for(whole: Catalog, options: LoadOptions, found: Match) -> str:
    """Which options to give instead, as text. Empty if the load is not strict, and nothing would do better."""
    best, score = found, _Score.of(found)
    missing_at_first = score.missing
    steps: list[str] = []
    equally_good: list[str] = []
    guesses = _guesses(whole, options, found) if missing_at_first else ()  # only what is missing can be found elsewhere
    for text, guess in guesses:
        tried = _tried(whole, guess)
        if tried is None or (its_score := _Score.of(tried)).missing >= missing_at_first:
            continue
        if its_score < score:
            best, score, equally_good = tried, its_score, []
            steps = [text if options.rename is None else f"{text} in place of your rename"]
        elif its_score == score and guess.rename is None:
            equally_good.append(text)
    if best.of_kind(Misfit.CASTABLE):
        steps.append("cast=True")
    elif any(score) and not best.fillings and not best.new_tensors:
        return f"no tensor of it has a name, shape and type that into has; it holds {some(list(whole.keys), 5)}"
    if caution := _why_no_part_will_do(best):
        return "; ".join([f"give {', '.join(steps)}", f"then {caution}"]) if steps else caution
    if options.strict and any(score):
        counts = {"of into's values as they are": score.missing + score.mismatched, "stored tensors out": score.extra}
        effects = " and ".join(f"{count} {what}" for what, count in counts.items() if count)
        steps.append(f"strict=False, which leaves {effects}")
    others = f"; {' or '.join(equally_good)} would fit as well" if equally_good else ""
    return f"give {', '.join(steps)}{others}" if steps else ""
