"""Reports how a corpus's text was read."""

import logging
import textwrap
from typing import Any

import numpy as np

from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.corpus.text.diagnostics import WARNINGS

logger = logging.getLogger(__name__)

_RULE_DESCRIPTIONS = {
    "record": "a record",
    "reader": "what the reader yields",
    "file": "a file",
    "blank_line": "what blank lines separate",
    "line": "a line",
    "article": "a wiki article",
    "separator": "what <|endoftext|> separates",
}
_MEDIAN_SAMPLE_SIZE = 1_000_000

Statistics = dict[str, Any]  # Entries of `prepare`'s result.


def report_statistics(corpus: Corpus, summaries: list[dict[str, Any]]) -> Statistics:
    """Log and return how the text was read, from the `summaries` of its readers."""
    # A sample of evenly spaced documents bounds the memory that the median takes.
    sample = np.arange(0, len(corpus), len(corpus) // _MEDIAN_SAMPLE_SIZE + 1)
    median = float(np.median(corpus.documents[sample + 1] - corpus.documents[sample]))
    rules, text_fields, unused_fields = (
        sorted({name for summary in summaries for name in summary[key]})
        for key in ("rules", "text_fields", "unused_fields")
    )
    if set(text_fields) - {"text"}:
        logger.info(f"A record's text is its {' or '.join(text_fields)}")
    if unused_fields:
        names = textwrap.shorten(", ".join(name or '""' for name in unused_fields), 300)
        logger.info(
            f"Unused field(s): {names}; --text_field selects the text, --keep stores others"
        )
    logger.info(
        f"A document is {' or '.join(_RULE_DESCRIPTIONS[rule] for rule in rules)}; the median one "
        f"has {median:g} sentence(s); {compute_unknown_rate(corpus):.3%} of the tokens are unknown"
    )
    warning_kinds = _report_warnings(summaries)
    is_undivided = len(corpus) == 1 and set(rules) <= {"file", "blank_line"}
    if is_undivided and "document_lines" not in warning_kinds:
        logger.warning("All the text is one document; --documents line reads one from each line")
    if blank_count := sum(summary["blank_records"] for summary in summaries):
        logger.warning(f"Skipped {blank_count:,} record(s) with blank, null or missing text")
    return {
        "document_rules": rules,
        "median_sentences": median,
        "blank_records": blank_count,
        "unused_fields": unused_fields,
    }


def _report_warnings(summaries: list[dict[str, Any]]) -> list[str]:
    """Log each kind of warning in the readers' `summaries` once, and return the kinds."""
    kinds = []
    for kind, message in WARNINGS.items():
        if entries := [entry for summary in summaries if (entry := summary["warnings"].get(kind))]:
            other_count = sum(file_count for _, file_count in entries) - 1
            others = f" and {other_count:,} more file(s)" if other_count else ""
            logger.warning(f"{entries[0][0]}{others}: {message}")
            kinds.append(kind)
    return kinds


def compute_unknown_rate(corpus: Corpus) -> float:
    """Return the fraction of the text's tokens that are [UNK]."""
    return float(corpus.counts[corpus.tokenizer.unk_id] / corpus.text_token_count)
