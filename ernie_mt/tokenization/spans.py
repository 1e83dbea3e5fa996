"""Finds the phrases and entities that knowledge masking masks as a unit."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from ahocorasick_rs import AhoCorasick

from ernie_mt.tokenization.document import normalize_text
from ernie_mt.utils.errors import DataError
from ernie_mt.utils.files import read_lines

HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
# Scripts without spaces, and with no segmenter here: Thai, Lao, Burmese, Khmer, Tai and kana.
UNSEGMENTED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u3040-\u30ff\uff66-\uff9d"
)
CharacterSpan = tuple[int, int]

# Text in capitals would otherwise be one unbounded name.
MAX_NAME_WORDS = 8
# Capitalised only because they start a sentence.
_SENTENCE_STARTERS = (
    "The|A|An|In|On|At|By|For|From|To|Of|With|As|After|Before|During|Since|Under|When|While|If|"
    "Although|And|But|This|That|These|Those|His|Her|Its|Their|Both|Many|Most|Some|Like"
)
_NAME_TAGS = {"nr", "nrt", "nrfg", "ns", "nt", "nz"}  # People, locations, organizations, others.
_NAME_JOINERS = {"", "·", "•", "‧", "・"}
_LETTER_OF_SPACED_SCRIPT = re.compile(f"[^\\W_{HAN}{UNSEGMENTED}]")
_SPACES = re.compile(r"\s+")
_REPEATED_SPACES = re.compile(r"\s{2,}")


def find_capitalised_runs(text: str) -> list[CharacterSpan]:
    """Return the span of each run of two or more capitalised words, such as "Bank of Japan"."""
    return [match.span() for match in _build_capitalised_run_pattern().finditer(text)]


def find_chinese_names(text: str, words: Iterable[tuple[int, int, str]]) -> list[CharacterSpan]:
    """Return the spans of the names in the segmenter's `words`, and of each adjacent pair."""
    # Its dictionary is in simplified characters, so it tags many single traditional ones as names.
    names = [(start, stop) for start, stop, tag in words if tag in _NAME_TAGS and stop - start > 1]
    return names + [
        (first[0], second[1])
        for first, second in pairwise(names)
        if second[0] - first[1] < 2 and text[first[1] : second[0]] in _NAME_JOINERS
    ]


class Lexicon:
    """Phrases that match in any case and spacing; in scripts with spaces, only as whole words."""

    def __init__(self, phrases: list[str]) -> None:
        self.phrases = phrases

    def __reduce__(self) -> tuple[Any, ...]:
        return Lexicon, (self.phrases,)

    def find_phrases(self, text: str) -> Iterator[CharacterSpan]:
        """Yield the span in `text` of every match, overlapping ones included."""
        normalized = _normalize_phrase(text)
        is_kept = np.ones(len(text), bool)
        for gap in _REPEATED_SPACES.finditer(text):
            is_kept[gap.start() + 1 : gap.end()] = False
        offsets = np.flatnonzero(is_kept)  # In `text`, of each character of `normalized`.
        for _, start, stop in self._matcher.find_matches_as_indexes(normalized, overlapping=True):
            if not (_is_inside_word(normalized, start) or _is_inside_word(normalized, stop)):
                yield offsets.item(start), offsets.item(stop - 1) + 1

    @cached_property
    def _matcher(self) -> AhoCorasick:
        return AhoCorasick(self.phrases)


def read_lexicon(path: Path) -> Lexicon:
    """Read one phrase per line. What follows a tab, such as a count or a type, is ignored."""
    lines = (line.strip().partition("\t")[0].strip() for _, line in read_lines(path))
    phrases = sorted({_normalize_phrase(normalize_text(line)) for line in lines if line})
    if not phrases:
        raise DataError(f"{path} is empty; a lexicon has one phrase per line")
    return Lexicon(phrases)


def _normalize_phrase(text: str) -> str:
    # İ is the only character whose length changes in lower case.
    return _SPACES.sub(" ", text.replace("İ", "i").lower().replace("’", "'").replace("ς", "σ"))


def _is_inside_word(text: str, offset: int) -> bool:
    is_letter = _LETTER_OF_SPACED_SCRIPT.match
    return offset > 0 and bool(is_letter(text, offset - 1) and is_letter(text, offset))


@cache
def _build_capitalised_run_pattern() -> re.Pattern[str]:
    capitals = "".join(filter(str.isupper, map(chr, range(0x2000))))
    letter = _LETTER_OF_SPACED_SCRIPT.pattern
    word = f"[{capitals}]{letter}*"
    first = f"(?=[{capitals}])(?<!{letter})(?!(?:{_SENTENCE_STARTERS})\\b){word}"
    return re.compile(f"{first}(?:(?:[ -]| of ){word}){{1,{MAX_NAME_WORDS - 1}}}")
