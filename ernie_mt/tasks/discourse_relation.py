"""Discourse relation: the class of the marker that was removed from the start of a sentence."""

import random
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ernie_mt.corpus.documents import Documents
from ernie_mt.tasks.base import Example, Passage, Task, TaskOptions, register
from ernie_mt.tasks.spec import TaskSpec
from ernie_mt.tokenization.boundaries import WORD_START
from ernie_mt.utils.errors import ConfigError
from ernie_mt.utils.files import read_lines

# One class per line. A trailing comma is required in the text, so "Instead of" does not match.
MARKERS = [
    "however,|but|yet,|nevertheless|nonetheless|但|但是|然而|不过|不過|可是",
    "for example|for instance|例如|比如|譬如|举例来说|舉例來說",
    "in addition,|additionally|furthermore|moreover|also,|besides,|此外|另外|而且|并且|並且",
    "therefore|thus,|hence|as a result,|consequently|accordingly|so,|因此|所以|因而|于是|於是",
    "later,|then,|subsequently|afterwards|eventually|finally|后来|後來|随后|隨後|之后|之後|此后|此後",
    "meanwhile|at the same time,|同时|同時|与此同时|與此同時",
    "instead,|on the other hand|in contrast,|by contrast|conversely|另一方面|相反,|反之",
    "in fact|indeed|in particular|in other words|事实上|事實上|实际上|實際上|也就是说|也就是說",
]


def _read_markers(markers: Any) -> Any:
    """Replace a path by the file's lines, so that a stored model does not depend on the file."""
    if not isinstance(markers, str):
        return markers
    return [line.strip() for _, line in read_lines(Path(markers).expanduser()) if line.strip()]


class MarkerOptions(TaskOptions):
    """`markers` has one line per class, with `|` between its markers, or is a path to the lines."""

    markers: Annotated[list[str], BeforeValidator(_read_markers), Field(min_length=2)] = MARKERS


@register("discourse_relation")
class DiscourseRelation(Task):
    """Builds an example from each sentence that begins with a marker, and the previous sentence."""

    max_segments = 2
    needs = 'sentences that begin with a discourse marker, such as "However," or "因此"'
    Options = MarkerOptions

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        classes = [re.split("[|\t]", line) for line in self.options.markers]
        self.num_labels = len(classes)
        self.label_names = [markers[0].strip(" ,，") for markers in classes]
        self._marker_labels: dict[str, int] = {}
        for label, markers in enumerate(classes):
            for marker in markers:
                key = _normalize_text(marker)
                for spelling in (key, key.removesuffix(",") + ","):
                    if not key or self._marker_labels.setdefault(spelling, label) != label:
                        raise ConfigError(f"the marker {marker!r} is blank, or in two classes")
        self._prefixes = {key[:size] for key in self._marker_labels for size in range(len(key) + 1)}
        self._normalized_spellings: dict[str, str] = {}

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> list[Example]:
        first_sentence = documents.sentences_of(passage.document).start
        examples = []
        for sentence in passage.sentences:
            start, stop = documents.offset(sentence), documents.offset(sentence + 1)
            if sentence > first_sentence and (match := self._match_marker(start, stop, documents)):
                label, marker_stop = match
                previous_span = documents.offset(sentence - 1), start
                examples.append(Example([previous_span, (marker_stop, stop)], label))
        return examples

    def _match_marker(self, start: int, stop: int, documents: Documents) -> tuple[int, int] | None:
        """Return the label and end offset of the longest whole-word marker at `start`, if any."""
        corpus = documents.corpus
        prefix, match = "", None
        for end in range(start + 1, stop):
            spelling = corpus.tokenizer.spellings[corpus.tokens.item(end - 1)]
            if spelling not in self._normalized_spellings:
                self._normalized_spellings[spelling] = _normalize_text(spelling)
            prefix += self._normalized_spellings[spelling]
            if prefix not in self._prefixes:
                break
            if prefix in self._marker_labels and corpus.flags.item(end) & WORD_START:
                match = self._marker_labels[prefix], end
        return match


def _normalize_text(text: str) -> str:
    """Remove case, whitespace and accents, which only some tokenizers preserve."""
    letters = unicodedata.normalize("NFKD", "".join(text.lower().split()))
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
