"""The docs' code runs, and the settings page is current. Run this file to rewrite that page."""

import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, make_documents

from ernie_mt.cli.parser import describe_setting
from ernie_mt.config.schema import ALIASES, TrainSettings

EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in sorted((ROOT / "docs").glob("*.md"))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if page.stem != "plugins"  # Its example is run as a plugin, in cli/test_plugins.py.
}
INTRODUCTION = """# Settings of `train`

Each is a flag (with `_` or `-`), a YAML key and a keyword of `ernie_mt.train`. Boolean flags may
stand alone or take a value, and an empty string means unset. An immutable setting cannot change
on resume. [training.md](training.md#defaults) gives the remaining defaults.

| setting | immutable on resume | description |
|---|---|---|
"""


def format_settings_page():
    rows, immutable = [], TrainSettings.list_marked("immutable_on_resume")
    for name, field in sorted(TrainSettings.model_fields.items()):
        aliases = [alias for alias, target in ALIASES.items() if target == name]
        names = ", ".join(f"`{key}`" for key in [name, *aliases])
        mark = "yes" if name in immutable else ""
        rows.append(f"| {names} | {mark} | {describe_setting(field)} |\n")
    return INTRODUCTION + "".join(rows)


def test_settings_page_as_committed_matches_the_schema():
    assert (ROOT / "docs/settings.md").read_text() == format_settings_page()


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_python_example_in_docs_prints_finite_numbers(code, corpus, tmp_path):
    shutil.copytree(corpus.directory, tmp_path / "corpus")
    (tmp_path / "texts").mkdir()
    for number, text in enumerate(make_documents(40)):
        (tmp_path / "texts" / f"{number}.txt").write_text(text)
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert re.search(r"\d\.\d", process.stdout)
    assert "nan" not in process.stdout


if __name__ == "__main__":
    (ROOT / "docs/settings.md").write_text(format_settings_page())
