"""Formats commands' results as text."""

import shlex
from typing import Any

Result = dict[str, Any]


def format_table(result: Result) -> str:
    """Return one aligned line for each key of `result`."""
    width = max(map(len, result))
    return "\n".join(f"{name:{width}}  {_format_value(value)}" for name, value in result.items())


def format_tokens(result: Result) -> str:
    """Return the id and text of each token in the result of `tokenizer encode`."""
    pairs = zip(result["ids"], result["tokens"], strict=True)
    return "\n".join(f"{token_id:>7}  {token}" for token_id, token in pairs)


def format_masks(result: Result) -> str:
    """Return one line of candidates for each mask in the result of `fill`."""
    lines = enumerate(map(_format_candidates, result["masks"]), 1)
    return "\n".join(f"[MASK] {number}: {candidates}" for number, candidates in lines)


def format_demo(result: Result) -> str:
    """Return the loss curve, accuracies and filled masks in the result of `demo`."""
    tasks = [name.removesuffix("/acc") for name in result if name.endswith("/acc")]
    scores = [
        f"  {task:22}{result[f'{task}/acc']:8.1%}{result[f'{task}/chance']:8.1%}" for task in tasks
    ]
    fills = [
        f"  {text}\n      {_format_candidates(mask[:3])}" for text, mask in result["fills"].items()
    ]
    return "\n".join(
        [
            _render_loss_curve(result["curve"]),
            f"\n{'On held-out text':24}accuracy  chance",
            *scores,
            "\nFilled masks",
            *fills,
            "\nTry the model",
            f"  ernie-mt fill {shlex.quote(result['out'])} 'Return a [MASK] of strings.'",
            "Train on your own text",
            "  ernie-mt train --corpus DIRECTORY",
        ]
    )


def _render_loss_curve(points: list[list[float]]) -> str:
    import plotext

    plot = plotext.figure
    plot.clear()
    plot.plot_size(72, 16)
    plot.title("Masked-LM loss by step")
    steps, losses = zip(*points, strict=True)
    plot.draw(plot.signal(steps, losses).lines())
    ticks = sorted({steps[i * (len(steps) - 1) // 4] for i in range(5)})
    plot.ruler("x").ticks(ticks, [f"{tick:,}" for tick in ticks])
    return plot.build().string(colorless=True)


def _format_candidates(candidates: list[Result]) -> str:
    return ", ".join(f"{entry['token']} {entry['score']:.0%}" for entry in candidates)


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(value)
    return f"{value:.6g}" if isinstance(value, float) else str(value)
