"""The demo's corpus: the prose in the running Python's help topics and docstrings."""

import ast
import re
import sysconfig
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics

_EXCLUDED_NAMES = {"site-packages", "dist-packages", "test", "tests", "idle_test", "pydoc_data"}
_DOCUMENTED_NODES = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_WORD = re.compile(r"[(\"'*]*[A-Za-z][a-z'’-]*[)\"*.,;:]*")
_MIN_WORDS, _MIN_WORD_FRACTION = 4, 0.65


def iterate_python_documents() -> Iterator[str]:
    """Yield one document per help topic or docstring, without duplicate paragraphs."""
    seen: set[str] = set()
    for text in chain(topics.values(), *map(_read_docstrings, _iterate_module_paths())):
        paragraphs = [prose for prose in dict.fromkeys(_iterate_prose(text)) if prose not in seen]
        seen.update(paragraphs)
        if paragraphs:
            yield "\n\n".join(paragraphs)


def _iterate_module_paths() -> Iterator[Path]:
    for entry in sorted(Path(sysconfig.get_path("stdlib")).iterdir()):
        if entry.name not in _EXCLUDED_NAMES:
            for path in [entry, *sorted(entry.rglob("*.py"))]:
                components = path.relative_to(entry).parts
                if path.suffix == ".py" and not _EXCLUDED_NAMES.intersection(components):
                    yield path


def _read_docstrings(module: Path) -> list[str]:
    """Parse `module` rather than import it, which would run its code."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(module.read_bytes())
    return list(_iterate_docstrings(tree))


def _iterate_docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DOCUMENTED_NODES) and (docstring := ast.get_docstring(node)):
        yield docstring
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield from _iterate_docstrings(child)


def _iterate_prose(text: str) -> Iterator[str]:
    for paragraph in re.split(r"\n\s*\n", text):
        words = paragraph.split()
        prose_word_count = sum(bool(_WORD.fullmatch(word)) for word in words)
        min_count = max(_MIN_WORDS, _MIN_WORD_FRACTION * len(words))
        # An escape such as \0 in a docstring is a control character, which a corpus rejects.
        if prose_word_count >= min_count and ">>>" not in words and "".join(words).isprintable():
            yield " ".join(words)
