"""Splits plain text into documents, and undoes hard wrapping."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ernie_mt.tokenization.spans import HAN
from ernie_mt.utils.errors import DataError
from ernie_mt.utils.files import MAX_DOCUMENT_CHARACTERS, Lines

_UNSPACED = f"[{HAN}\u3000-\u30ff\uff00-\uffef]"
_WRAP_WITHOUT_SPACE = re.compile(f"\n(?:(?<={_UNSPACED}\n)(?=[^\n])|(?<=[^\n]\n)(?={_UNSPACED}))")
_WRAP = re.compile("\n(?<!\n\n)(?!\n)")

END_OF_TEXT = "<|endoftext|>"
# In quotation marks, it is a word of a text about tokenizers.
_SEPARATOR = re.compile(r"""<\|endoftext\|>(?!(?<=["'`].{13})["'`])""")


def split_plain_text(lines: Lines, rule: str, path: Path, unwrap: bool) -> Iterator[str]:
    """Yield the text of each document in `lines`, which are those of `path`.

    Args:
        rule: A value of `--documents`. `<|endoftext|>` ends a document under every rule.
        unwrap: Whether to join the lines of a paragraph.
    """
    buffer: list[str] = []
    size = 0
    for number, raw_line in lines:
        for line, is_terminated in _split_at_separators(raw_line):
            line = line.strip()
            if line or (buffer and buffer[-1]):
                buffer.append(line)
                check_document_size(size := size + len(line), path, number)
            if buffer and (is_terminated or rule == "line" or (rule == "blank_line" and not line)):
                yield _join_lines(buffer, unwrap)
                size = 0
    if buffer:
        yield _join_lines(buffer, unwrap)


def has_separators(head: Sequence[str]) -> bool:
    """Whether `<|endoftext|>` occurs between two texts in the lines `head`."""
    if not any(END_OF_TEXT in line for line in head):
        return False
    pieces = (piece for line in head for piece in _split_at_separators(line))
    has_text = is_terminated = False
    for text, has_separator in pieces:
        if text.strip():
            if is_terminated:
                return True
            has_text = True
        is_terminated |= has_text and has_separator
    return False


def check_document_size(size: int, path: Path, line_number: int) -> None:
    """Raise DataError if a document's `size`, in characters, is over the limit."""
    if size > MAX_DOCUMENT_CHARACTERS:
        raise DataError(
            f"{path}, line {line_number}: a document exceeds {MAX_DOCUMENT_CHARACTERS:,} "
            "characters; split the file with --documents blank_line or --documents line"
        )


def _split_at_separators(line: str) -> Iterator[tuple[str, bool]]:
    """Yield each piece of `line`, and whether a separator follows it."""
    start = 0
    if END_OF_TEXT in line:
        for separator in _SEPARATOR.finditer(line):
            yield line[start : separator.start()], True
            start = separator.end()
    yield line[start:], False


def _join_lines(lines: list[str], unwrap: bool) -> str:
    """Join and clear `lines`, so that a long document is not in memory twice."""
    text = "\n".join(lines if lines[-1] else lines[:-1])
    lines.clear()
    if not unwrap:
        return text
    # Chinese was wrapped where there was no space.
    text = _WRAP_WITHOUT_SPACE.sub("", text)
    return _WRAP.sub(" ", text)
