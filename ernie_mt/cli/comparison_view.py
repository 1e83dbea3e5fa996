"""Formats `compare`'s result as a table and a plot."""

from ernie_mt.cli.views import Result

_PLOT_WIDTH = 72
_MAX_LABEL_CHARACTERS = 30


def format_comparison(result: Result) -> str:
    """Return a row of means and spreads for each model, in percent, and a plot of their means."""
    headings = [f"{task} ({metric})" for task, metric in result["metrics"].items()]
    rows = [["model", *headings, "mean"]]
    for model, means in result["models"].items():
        rows.append([model, *map(_format_cell, means.values(), result["spreads"][model].values())])
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows
    ]
    seed_count = len(result["seeds"])
    spread = f"mean ± standard deviation of {seed_count} seeds" if seed_count > 1 else "one seed"
    return "\n".join(
        [*lines, f"Validation metrics in percent: {spread}", "", _render_means(result)]
    )


def _format_cell(mean: float, spread: float | None) -> str:
    return f"{100 * mean:.1f}" + ("" if spread is None else f" ± {100 * spread:.1f}")


def _render_means(result: Result) -> str:
    """Draw each model's mean over the tasks as a dot, on a line of one spread to each side."""
    import plotext

    plot, names = plotext.figure, list(result["models"])
    plot.clear()
    plot.plot_size(_PLOT_WIDTH, len(names) + 4)
    plot.title("Mean over tasks")
    rows = list(range(len(names), 0, -1))
    for row, name in zip(rows, names, strict=True):
        mean, spread = (100 * (result[key][name]["mean"] or 0) for key in ("models", "spreads"))
        plot.draw(plot.signal([mean - spread, mean + spread], [row, row], marker="─").lines())
        plot.draw(plot.signal([mean], [row], marker="●"))
    plot.ruler("y").ticks(rows, [name[-_MAX_LABEL_CHARACTERS:] for name in names])
    return plot.build().string(colorless=True)
