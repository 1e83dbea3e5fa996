"""Renders `inspect`'s result. Brackets and subscripts convey the same without colour."""

from typing import Any

from rich.text import Text

from ernie_mt.utils.console import escape_control_characters

LABEL_COLOURS = ["cyan", "green", "magenta", "blue", "red"]
MAX_LISTED_LABELS = 12
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_FRACTION_CAPTIONS = {
    "share": "of the micro-batches",
    "padding": "padding",
    "masked": "of the tokens masked",
    "skipped": "of the passages skipped",
    "trimmed": "of the examples truncated",
}
_LEGEND = "⟦masked⟧ ⟦replaced→by this⟧ ⟦=kept⟧ are predicted; a subscript is a token's label\n"


def render_inspection(result: dict[str, Any]) -> Text:
    """Return each task's statistics, class balance and examples from `inspect`'s `result`."""
    text = Text()
    for name, task in result["tasks"].items():
        fractions = [
            f"{task[key]:.1%} {caption}"
            for key, caption in _FRACTION_CAPTIONS.items()
            if task.get(key) or (key == "padding" and key in task)
        ]
        text.append(name, "bold").append(f"  {', '.join(fractions) or 'auxiliary task'}\n")
        if labels := list(task["labels"].items()):
            text.append("  labels")
            for label, fraction in labels[:MAX_LISTED_LABELS]:
                text.append(f"  {escape_control_characters(label)}", _get_colour(label))
                text.append(f" {fraction:.1%}")
            omitted_count = len(labels) - MAX_LISTED_LABELS
            text.append(f"  and {omitted_count} more\n" if omitted_count > 0 else "\n")
        for example in task["examples"]:
            text.append("  • ")
            if label := example.get("label", ""):
                text.append(f"{escape_control_characters(label)}: ", f"bold {_get_colour(label)}")
            for piece in example["pieces"]:
                _append_piece(text, piece)
            text.append("\n")
        text.append("\n")
    return text.append(f"{_LEGEND}{result['padding']:.1%} of batch_size is padding")


def _append_piece(text: Text, piece: dict[str, Any]) -> None:
    escaped = escape_control_characters(piece["text"]).replace("\n", "\\n")
    content = escaped.lstrip()
    text.append(escaped.removesuffix(content))
    style = _get_colour(str(piece["label"])) if "label" in piece else ""
    if "masking" in piece:
        marker = "=" * (piece["masking"] == "kept")
        replacement = f"→{escape_control_characters(piece['shown'])}" if "shown" in piece else ""
        text.append(f"⟦{marker}{content}{replacement}⟧", style or "yellow")
    else:
        text.append(content, style)
    text.append(str(piece.get("label", "")).translate(_SUBSCRIPTS), style)


def _get_colour(label: str) -> str:
    """A class's label starts with its index. Any other label gets the first colour."""
    index = label.partition(" ")[0]
    return LABEL_COLOURS[int(index) % len(LABEL_COLOURS) if index.isdecimal() else 0]
