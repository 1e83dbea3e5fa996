"""Determines a corpus file's format from its name and first lines, and reads its documents."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from ernie_mt.config.schema import TextSettings
from ernie_mt.corpus.tables.formats import DELIMITED_SUFFIXES, JSON_SUFFIXES, open_table
from ernie_mt.corpus.tables.json_lines import is_json, iterate_json_objects
from ernie_mt.corpus.tables.parquet import PARQUET_SUFFIX, iterate_parquet_records
from ernie_mt.corpus.text.diagnostics import find_warnings, has_columns, reject_non_prose
from ernie_mt.corpus.text.plain_text import END_OF_TEXT, has_separators, split_plain_text
from ernie_mt.corpus.text.record_documents import (
    LocatedRecord,
    convert_records,
    find_text_field,
    get_text,
    list_unused_fields,
    reject_word_lists,
)
from ernie_mt.corpus.text.wiki import (
    DOC_START_TAG,
    WIKITEXT_TITLE,
    Article,
    read_wikiextractor,
    read_wikitext,
)
from ernie_mt.tokenization.document import Document
from ernie_mt.utils.files import Lines, get_suffix, read_lines
from ernie_mt.utils.iteration import batch_by_size

# The first lines or records of a file, from which its format is determined.
_HEAD_LENGTH, _HEAD_CHARACTERS = 1000, 100_000
_MAX_TRACKED_FIELDS = 100


class FormatReader:
    """Reads files of the built-in formats, and accumulates what `prepare` reports about them.

    Args:
        keep: The fields of a record to store in its document, as for `--keep`.
    """

    def __init__(self, settings: TextSettings, keep: Sequence[str]) -> None:
        self.settings, self.keep = settings, keep
        self.rules: set[str] = set()
        self.text_fields: set[str] = set()
        self.unused_fields: set[str] = set()
        self.warnings: dict[str, tuple[str, int]] = {}  # The first file, and the file count.

    def get_summary(self) -> dict[str, Any]:
        """Return the document rules, fields and warnings of the files read so far."""
        return {
            "rules": sorted(self.rules),
            "text_fields": sorted(self.text_fields),
            "unused_fields": sorted(self.unused_fields),
            "warnings": self.warnings,
        }

    def read_file(
        self, path: Path, rule: str, on_position: Callable[[int], None]
    ) -> Iterable[Document]:
        """Return the documents of `path`, as a stream.

        Args:
            rule: A value of `--documents`.
            on_position: Called with the number of bytes read so far.
        """
        if get_suffix(path) == PARQUET_SUFFIX:
            rows = ((f"{path}, row {number}", row) for number, row in iterate_parquet_records(path))
            return self._read_records(rows, path, rule)
        lines = read_lines(path, self.settings.encoding, on_position)
        lines = dropwhile(lambda line: not line[1] or line[1].isspace(), lines)
        numbered_head, lines = _read_head(lines, lambda line: len(line[1]))
        if not (head := [line for _, line in numbered_head]):
            self._record_warnings(["empty"], path)
            return []
        if get_suffix(path) in JSON_SUFFIXES or is_json(head[0]):
            objects = iterate_json_objects(lines, path)
            records = ((f"{path}, line {number}", record) for number, record in objects)
            return self._read_records(records, path, rule)
        if get_suffix(path) in DELIMITED_SUFFIXES:
            return self._read_records(self._read_table(path), path, rule)
        if DOC_START_TAG.match(head[0]):
            return self._convert_articles(read_wikiextractor(lines, path), path, rule)
        if WIKITEXT_TITLE.fullmatch(head[0]):
            return self._convert_articles(read_wikitext(lines, path), path, rule)
        return self._read_plain_text(lines, head, path, rule)

    def _read_table(self, path: Path) -> Iterator[LocatedRecord]:
        table = open_table(path, self.settings.encoding)
        names = [name for name in table.header if table.header.count(name) == 1]
        self.unused_fields |= set(table.header) - set(names)
        for number, cells in table.read_rows(names):
            yield table.format_location(number), dict(zip(names, cells, strict=True))

    def _read_plain_text(
        self, lines: Lines, head: list[str], path: Path, rule: str
    ) -> Iterable[Document]:
        if not self.settings.documents:
            reject_non_prose(head, path)
        rule = self._select_rule(rule, "separator" if has_separators(head) else rule, path)
        if has_columns(head):
            self._record_warnings(["columns"], path)
        if rule != "line":
            default_rule = None if self.settings.documents else rule
            self._record_warnings(find_warnings(head, self.settings.sentences, default_rule), path)
        return map(Document, split_plain_text(lines, rule, path, self.settings.sentences != "line"))

    def _read_records(
        self, records: Iterator[LocatedRecord], path: Path, rule: str
    ) -> Iterable[Document]:
        head, records = _read_head(records, lambda record: _count_characters(record[1]))
        if not head:
            self._record_warnings(["empty"], path)
            return []
        self.text_fields.add(field := find_text_field(head, self.settings.text_field))
        reject_word_lists(head, field)
        records = self._record_unused_fields(records, field)
        texts = [get_text(record, field, location) for location, record in head]
        # Hugging Face's copy of WikiText has a record for each line.
        if head[0][1].keys() == {field} and WIKITEXT_TITLE.fullmatch(next(filter(None, texts), "")):
            lines = enumerate(
                (get_text(record, field, location) for location, record in records), 1
            )
            return self._convert_articles(read_wikitext(lines, path), path, rule)
        self.rules.add("record")
        sample = "\n\n".join(text[:_HEAD_CHARACTERS] for text in texts)
        if END_OF_TEXT in sample:
            self._record_warnings(["separator"], path)
        self._record_warnings(find_warnings(sample.split("\n"), self.settings.sentences), path)
        return convert_records(
            records, field, self.keep, is_requested=bool(self.settings.text_field)
        )

    def _convert_articles(
        self, articles: Iterable[Article], path: Path, rule: str
    ) -> Iterable[Document]:
        if self._select_rule(rule, "article", path) == "line":
            return (Document(text, title) for title, paragraphs in articles for text in paragraphs)
        return map(Article.build_document, articles)

    def _select_rule(self, rule: str, format_rule: str, path: Path) -> str:
        """The format's own delimiters override every `rule` but "line".

        A cached corpus is keyed by `rule`, so the result must be the same for a default.
        """
        selected = rule if rule == "line" else format_rule
        if self.settings.documents and selected != rule:
            self._record_warnings(["overridden_rule"], path)
        self.rules.add(selected)
        return selected

    def _record_unused_fields(
        self, records: Iterator[LocatedRecord], text_field: str
    ) -> Iterator[LocatedRecord]:
        seen: set[str] = set()
        for location, record in records:
            if not seen.issuperset(record) and len(seen) < _MAX_TRACKED_FIELDS:
                seen.update(record)
                self.unused_fields.update(list_unused_fields(record, text_field, self.keep))
            yield location, record

    def _record_warnings(self, kinds: Iterable[str], path: Path) -> None:
        for kind in kinds:
            first_path, file_count = self.warnings.get(kind, (str(path), 0))
            self.warnings[kind] = first_path, file_count + 1


def _read_head[Item](
    items: Iterator[Item], get_size: Callable[[Item], int]
) -> tuple[list[Item], Iterator[Item]]:
    """Return the first items, and an iterator over all of them that releases each in turn."""

    def get_capped_size(item: Item) -> int:
        return min(get_size(item), _HEAD_CHARACTERS // 2)  # So that the head has two items.

    head = next(batch_by_size(islice(items, _HEAD_LENGTH), get_capped_size, _HEAD_CHARACTERS), [])
    pending = deque(head)
    return head, chain((pending.popleft() for _ in range(len(head))), items)


def _count_characters(record: dict[str, Any]) -> int:
    """Count the characters of strings, also within lists; any other value counts as one."""
    values = (
        item
        for field in record.values()
        for item in (field if isinstance(field, list) else [field])
    )
    return sum(len(item) if isinstance(item, str) else 1 for item in values)
