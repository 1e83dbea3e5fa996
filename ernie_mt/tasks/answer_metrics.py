"""Exact match and F1 of answers: as SQuAD 2.0 defines them and, for Chinese, as MLQA does."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

_HAN = re.compile("[\u4e00-\u9fa5]")
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_MIN_HAN_FRACTION = 0.2


def is_chinese(passage: str) -> bool:
    """Whether the answers in `passage` are scored by character."""
    return len(_HAN.findall(passage)) > _MIN_HAN_FRACTION * len(passage)


def split_answer(text: str, by_character: bool) -> list[str]:
    """Return the normalized words of `text`; with `by_character`, each Han character is one."""
    text = "".join(character for character in text.lower() if character not in string.punctuation)
    if not by_character:
        return _ARTICLES.sub(" ", text).split()
    text = "".join(character for character in text if unicodedata.category(character)[0] != "P")
    return _HAN.sub(r" \g<0> ", text).split()


def score_answer(prediction: str, targets: Sequence[str], passage: str) -> tuple[float, float]:
    """Return the best exact match and F1 over `targets`. Without any, "" is the correct answer."""
    by_character = is_chinese(passage)
    actual = split_answer(prediction, by_character)
    references = list(filter(None, (split_answer(target, by_character) for target in targets)))
    if not references:
        return float(not actual), float(not actual)
    f1 = max(
        2 * (Counter(actual) & Counter(expected)).total() / (len(actual) + len(expected))
        for expected in references
    )
    return float(actual in references), f1
