"""`inspect` reports the examples that the model receives, and their statistics."""

import re
import subprocess
import sys

import pytest
from helpers import make_documents, run_cli, write_json, write_jsonl

import ernie_mt


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("inspection") / "run"


@pytest.fixture(scope="module")
def report(fast_settings, output_directory):
    return ernie_mt.inspect(**fast_settings, out=output_directory, examples=20)


@pytest.fixture(scope="module")
def labelled_pairs(report):
    examples = report["tasks"]["sentence_distance"]["examples"]
    return [
        (*example["text"].removeprefix("[CLS]").split("[SEP]")[:2], example["label"])
        for example in examples
    ]


def test_inspect_segments_are_corpus_text(labelled_pairs):
    text = " ".join(make_documents(400)).lower()
    for first, second, _ in labelled_pairs:
        assert first.strip() in text
        assert second.strip() in text


def test_inspect_labels_match_the_segments_documents(labelled_pairs):
    for first, second, label in labelled_pairs:
        assert (first.split()[1] != second.split()[1]) == (label == "2 other document")


def test_inspect_pieces_have_every_mask_action(report):
    examples = report["tasks"]["sentence_distance"]["examples"]
    actions = {piece.get("masking") for example in examples for piece in example["pieces"]}
    assert actions == {None, "hidden", "replaced", "kept"}


def test_inspect_example_task_reports_balanced_classes(report):
    fractions = report["tasks"]["sentence_distance"]["labels"].values()
    assert list(fractions) == pytest.approx([1 / 3] * 3, abs=0.05)


def test_inspect_auxiliary_task_reports_both_classes(report):
    assert len(report["tasks"]["token_overlap"]["labels"]) == 2


def test_inspect_masked_fraction_matches_mask_rate(report):
    assert report["tasks"]["mlm"]["masked"] == pytest.approx(0.15, abs=0.015)


def test_inspect_padding_is_small(report):
    assert 0 < report["padding"] < 0.05


def test_inspect_with_out_writes_nothing(report, output_directory):
    assert not output_directory.exists()


def test_inspect_in_new_process_does_not_import_paddle(corpus):
    code = f"import sys, ernie_mt; ernie_mt.inspect(corpus={str(corpus.directory)!r})"
    code += "; print('paddle' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "False\n"


@pytest.fixture(scope="module", params=["NO_COLOR", "FORCE_COLOR"])
def terminal_output(request, tmp_path_factory):
    """The command's output for texts with an escape sequence and markup, and whether in colour."""
    directory = tmp_path_factory.mktemp("terminal")
    texts = [f"{text} \x1b[2J [bold]" for text in make_documents(30, sentences=(1, 2))]
    flags = ["--corpus", write_jsonl(directory / "a.jsonl", texts), "--mask_rate", 0.05]
    flags += ["--task_group_json", write_json(directory / "group.json", [{"task_name": "mlm"}])]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(request.param, "1")
        monkeypatch.setenv("TERM", "xterm")
        result = run_cli("inspect", *flags, "--examples", 9, cwd=directory)
    return result.stdout, request.param == "FORCE_COLOR"


def test_inspect_command_with_or_without_colour_brackets_masked_tokens(terminal_output):
    output, has_colour = terminal_output
    assert "⟦" in output
    assert ("\x1b[33m⟦" in output) == has_colour


def test_inspect_command_with_control_characters_escapes_them(terminal_output):
    output, _ = terminal_output
    assert "\\x1b[2j [bold]" in output
    assert "\x1b" not in re.sub(r"\x1b\[[0-9;]*m", "", output)
