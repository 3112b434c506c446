"""The results as Markdown, and as a chart."""

from .harness import Row

ROW_HEADING = "| work | tensorenv (s) | others (s), fastest first | ratio | target |\n|---|---|---|---|---|"
FIGURE_HEADING = "| what | measured | target |\n|---|---|---|"


def _verdict(value, limit):
    return "" if limit is None else f"{limit:g}" + " **missed**" * (value > limit)


def line(result):
    if not isinstance(result, Row):
        return f"| {result.what} | {result.value:.3g} {result.unit} | {_verdict(result.value, result.limit)} |"
    ratios = [value / result.seconds[result.best_peer] for value in result.ours.values()]
    others = sorted(
        result.seconds.keys() - result.ours.keys(), key=lambda name: (name == "limit", result.seconds[name])
    )
    cells = [
        result.work,
        " / ".join(f"{value:.3g}" for value in result.ours.values()),
        ", ".join(f"{name} {result.seconds[name]:.3g}" for name in others),
        " / ".join(f"{ratio:.2g}" if ratio < 0.1 else f"{ratio:.2f}" for ratio in ratios),
        _verdict(max(ratios), result.target),
    ]
    return f"| {' | '.join(cells)} |"


def tables(results):
    rows = [line(each) for each in results if isinstance(each, Row)]
    figures = [line(each) for each in results if not isinstance(each, Row)]
    return "\n".join([ROW_HEADING, *rows, "", FIGURE_HEADING, *figures, ""])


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
