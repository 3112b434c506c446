"""The results as Markdown, and as a chart."""

import itertools

from .harness import Row


def _verdict(value, limit):
    if limit is None:
        return ""
    return f"{limit:g} **missed**" if value > limit else f"{limit:g}"


def _heading(result):
    if isinstance(result, Row):
        return ["seconds to", *result.seconds, "our slowest / the fastest other", "target"]
    return ["what", "measured", "target"]


def _cells(result):
    if not isinstance(result, Row):
        return [result.what, f"{result.value:.3g} {result.unit}".strip(), _verdict(result.value, result.limit)]
    ratio = max(result.ours.values()) / result.seconds[result.best_peer]
    seconds = [f"{each:.3g}" for each in result.seconds.values()]
    return [result.work, *seconds, f"{ratio:.3f}", _verdict(ratio, result.target)]


def section(suite, results, seconds):
    """One suite's results. Those in a row with the same contenders share a table."""
    lines = [f"## {suite} ({seconds:.0f} s)", ""]
    for heading, alike in itertools.groupby(results, _heading):
        rows = [heading, ["---"] * len(heading), *map(_cells, alike)]
        lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    return "\n".join(lines)


def chart(results, path):
    """One panel for each race that has a limit."""
    import matplotlib.pyplot as plt

    rows = [each for each in results if isinstance(each, Row) and "limit" in each.seconds]
    if not rows:
        return
    figure, _ = plt.subplots(-(-len(rows) // 2), 2, figsize=(10, 1.25 * len(rows)), layout="constrained")
    for axes, row in zip(figure.axes, rows, strict=False):
        names = sorted(row.seconds, key=row.seconds.get, reverse=True)
        colours = ["#1f6fc4" if name in row.ours else "#ddd" if name == "limit" else "#999" for name in names]
        axes.bar_label(axes.barh(names, [row.seconds[name] for name in names], color=colours), fmt="%.3g s", padding=3)
        axes.set_title(row.work, fontsize="medium", loc="right")
        axes.set(xticks=[], xmargin=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)
