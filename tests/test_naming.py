"""Identifiers use the field's terms. Run this file with paths to list what it would reject."""

import ast
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Rejected anywhere in an identifier.
EVERYDAY_WORDS = """
    it folder folders figure figures wanted asked fault faults mend refusal refused say notice
    notices brief settle learner tally meter judge verdict excused leads led everywhere confer
    dealt hands team member members upcoming supply unfed rider riders shelf borrowed survey
    surveyed gist fate fates asking ours theirs afresh lane partner partners truth answers
    mix mixes
"""
# Rejected as a complete identifier.
EVERYDAY_NAMES = """
    place places found each own given damage whole validated pinned chance reporter scorer share
    shares cluster ranks pack apart again turn speeds original waiting drawn trimmed shown
"""
# Documented or stored under these names, so they may be members of a class, but not variables.
STORED_NAMES = "network lanes idle layout fresh room"
VERBS = """
    accumulate acquire adapt add append apply assert assign attend augment batch begin broadcast
    build cache call capture cast check claim classify clean clip close collate collect compare
    compute concatenate configure convert copy corrupt count create declare decode define derive
    describe detect discard download draw drop dump embed emit enable encode end ensure enter
    escape estimate evaluate exclude execute exit expand export extend extract fill filter find
    finish fit flatten flush format freeze gather generate get group grow guard handle hash import
    infer initialize insert install iterate join keep launch leave limit list load lock log make
    map mark mask match measure merge move normalize open optimize pad parse partition permute
    place pool predict prepare prepend print probe prune publish raise read receive record reduce
    register reject remove rename render repeat replace report request require reset resolve
    restart restore retain rewrite run sample save scale scan score search select serialize set
    share shift show shuffle simplify skip slice sort split stage start store strip suggest
    summarize swap sync take test tokenize train translate transpose truncate try unescape unpack
    unset unwrap update use validate verify wait warn wrap write zero is has can are should needs
    uses supports contains matches
"""


def list_files(*directories):
    return sorted(path for name in directories for path in (ROOT / name).rglob("*.py"))


def split_words(identifier):
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", identifier).lower())


def iterate_definitions(path):
    """Yield each identifier that the file binds, its line, and whether it is an attribute."""
    tree = ast.parse(path.read_bytes())
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    attributes = {getattr(item, "target", item) for node in classes for item in node.body}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node.lineno, node in attributes
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr, node.lineno, True
        elif isinstance(node, ast.arg):
            yield node.arg, node.lineno, False
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node.lineno, node in attributes


def find_everyday_identifiers(paths):
    words, names, stored = (
        set(text.split()) for text in (EVERYDAY_WORDS, EVERYDAY_NAMES, STORED_NAMES)
    )
    return [
        f"{path.relative_to(ROOT)}:{line} {identifier}"
        for path in paths
        for identifier, line, is_attribute in iterate_definitions(path)
        if words & set(split_words(identifier))
        or identifier.strip("_").lower() in (names if is_attribute else names | stored)
    ]


def list_function_names(paths):
    """Properties and Python's special methods are named by their own conventions."""
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    return [
        node.name
        for node in nodes
        if isinstance(node, ast.FunctionDef)
        and not node.name.endswith("__")
        and not any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
    ]


def is_verb_and_noun(name):
    words = split_words(name)
    return len(words) > 1 and words[0] in VERBS.split()


def test_no_identifier_is_an_everyday_word():
    assert not find_everyday_identifiers(list_files("ernie_mt", "tests", "benchmarks", "examples"))


def test_most_functions_are_a_verb_and_a_noun():
    names = list_function_names(list_files("ernie_mt"))
    assert sum(map(is_verb_and_noun, names)) >= 0.6 * len(names)


if __name__ == "__main__":
    files = [Path(argument).resolve() for argument in sys.argv[1:]]
    print("\n".join(find_everyday_identifiers(files)))
    print(
        "Not a verb and a noun:",
        *(name for name in list_function_names(files) if not is_verb_and_noun(name)),
    )
