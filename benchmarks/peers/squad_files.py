"""Reads SQuAD's JSON without PyTorch, whose memory a child process's peak would include."""

import json
from pathlib import Path
from typing import Any


def read_questions(path: str) -> list[dict[str, Any]]:
    paragraphs = (
        p for article in json.loads(Path(path).read_text())["data"] for p in article["paragraphs"]
    )
    return [
        row | {"context": paragraph["context"]}
        for paragraph in paragraphs
        for row in paragraph["qas"]
    ]
