"""The docs' commands run in order, page by page, on small files with the names that they use."""

import re
import shlex
import shutil

import pytest
from helpers import (
    ROOT,
    SMALL,
    format_record,
    make_documents,
    write_json,
    write_records,
    write_vocab,
)
from labelled import create_class_rows, write_tsv

import ernie_mt
from ernie_mt.cli import main
from ernie_mt.cli.commands import build_parser

MANUAL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need several devices, a large corpus, or a plugin that cli/test_plugins.py runs.
PARSE_ONLY_PAGES = {"cluster", "gpu", "performance", "plugins"}
SHORT_RUN_FLAGS = "--num_train_steps 2 --batch_size 256 --max_seq_len 32 --threads 1"
EXTRA_FLAGS = {
    "train": f"{SHORT_RUN_FLAGS} --valid_tokens 256",
    "finetune": SHORT_RUN_FLAGS,
    "inspect": "--max_seq_len 32",
}


def extract_commands(page):
    """Return the arguments of each `ernie-mt` command, without a redirection."""
    code = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines())
    return [
        words[1 : words.index(">") if ">" in words else None]
        for words in lines
        if words[:1] == ["ernie-mt"]
    ]


def list_anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


COMMANDS_BY_PAGE = {
    page.stem: commands for page in MANUAL_PAGES if (commands := extract_commands(page))
}


def write_example_inputs(directory, model):
    documents = make_documents(60, seed=1)
    for name in ("texts", "FOLDER", "DIRECTORY", "abstracts", "config", "data"):
        (directory / name).mkdir()
        for index, text in enumerate(documents):
            (directory / name / f"{index}.txt").write_text(text)
    for name in ("held_out", "texts"):
        (directory / f"{name}.txt").write_text("\n\n".join(make_documents(20, seed=2)))
    for seed, split in enumerate(["train", "dev", "test"]):
        write_tsv(directory / f"{split}.tsv", ["text", "label"], create_class_rows(30, seed))
        records = [format_record([[5 + seed, 6 + index], [7, 8]], index % 2) for index in range(20)]
        write_records(directory / "data", split.replace("dev", "valid"), records)
    write_vocab(directory / "config/vocab.txt", map(str, range(50)))
    write_json(directory / "config/ernie_config.json", SMALL)
    # A local directory takes precedence over the Hub's model of that name.
    ernie_mt.export(model, directory / "google-bert/bert-base-uncased", to="transformers")


@pytest.mark.parametrize("page", sorted(COMMANDS_BY_PAGE.keys() - PARSE_ONLY_PAGES))
def test_page_commands_in_order_succeed(page, trained_run, corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_example_inputs(tmp_path, trained_run)
    if page == "training":
        shutil.copytree(corpus.directory, "corpus")
    elif page == "finetuning":
        shutil.copytree(trained_run, "run")
    for words in COMMANDS_BY_PAGE[page]:
        arguments = ["300" if word == "8192" else word for word in words]  # The vocabulary size.
        status = main([*arguments, *EXTRA_FLAGS.get(words[0], "").split()])
        output = capsys.readouterr()
        assert status == 0, f"{words}: {output.err}"
        assert output.out.strip(), words


@pytest.mark.parametrize("page", sorted(PARSE_ONLY_PAGES))
def test_page_commands_that_cannot_run_parse(page):
    assert all(build_parser().parse_args(words).run for words in COMMANDS_BY_PAGE[page])


def test_relative_links_have_existing_targets():
    for page in [*MANUAL_PAGES, *ROOT.glob("examples/*/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name}: {name}"
            if anchor:
                assert anchor in list_anchors(target), f"{page.name}: {name}#{anchor}"
