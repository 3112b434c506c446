"""Which cases run. `--full` runs all; CI runs those whose turn it is; `make test` runs a sample of those.

Each choice is seeded by the cases' names and by `TENSORENV_SAMPLE`, so every environment can draw its own.
"""

import collections
import hashlib
import math
import os

_SEED = os.environ.get("TENSORENV_SAMPLE", "")
_ONE_IN = 20  # of a test's cases on stores that need a server
_SLOW_ONE_IN = 5  # of all cases with the mark `slow` that are left


def _shuffled(cases):
    return sorted(cases, key=lambda case: hashlib.sha256((_SEED + case.nodeid).encode()).digest())


def _by_test(cases):
    grouped = collections.defaultdict(list)
    for case in cases:
        grouped[case.nodeid.partition("[")[0]].append(case)
    return grouped.values()


def needs_no_server(case):
    return not hasattr(case, "callspec") or case.callspec.params.get("store", "local") in ("local", "memory")


def _taking_turns(cases, name, *teams, along_with=None, unless=lambda **params: False):
    """The mark `turns`. Of cases that differ only in the parameter `name`, it keeps one for each team of its values.

    Without teams all values are one team. A value in no team always runs, as does a case for which `unless` is true.
    `along_with` names another parameter in which they may differ.
    """
    kept, rivals = [], collections.defaultdict(list)
    for case in _shuffled(cases):
        params = case.callspec.params
        team = next((team for team in teams if params[name] in team), None) if teams else "all"
        if team is None or unless(**params):
            kept.append(case)
        else:
            rivals[team, repr([value for key, value in params.items() if key not in (name, along_with)])].append(case)
    turns_had = collections.Counter()
    for alike in rivals.values():
        kept.append(chosen := min(alike, key=lambda case: turns_had[repr(case.callspec.params[name])]))
        turns_had[repr(chosen.callspec.params[name])] += 1
    return kept


def in_turn(cases):
    """Those that CI runs."""
    chosen = set()
    for same_test in _by_test(cases):
        for mark in same_test[0].iter_markers("turns"):
            same_test = _taking_turns(same_test, *mark.args, **mark.kwargs)
        chosen.update(same_test)
    return chosen


def quick(cases, *, with_every_slow_test):
    """Those that `make test` runs."""
    chosen = set()
    light = [case for case in cases if not (case.get_closest_marker("full") or case.nodeid.startswith("tests/judges/"))]
    for same_test in _by_test(light):
        served = [case for case in same_test if not needs_no_server(case)]
        drawn = [*filter(needs_no_server, same_test), *_shuffled(served)[: math.ceil(len(served) / _ONE_IN)]]
        sweep = same_test[0].get_closest_marker("sweep")
        chosen.update(_shuffled(drawn)[: sweep.args[0] if sweep else None])
    if with_every_slow_test:
        return chosen
    slow = _shuffled(case for case in chosen if case.get_closest_marker("slow"))
    return chosen.difference(slow[math.ceil(len(slow) / _SLOW_ONE_IN) :])
