"""An export's README.md."""

import pytest
import yaml
from huggingface_hub import ModelCard
from labelled import create_class_rows, write_tsv

import ernie_mt
from ernie_mt import InputError


def read_sections(directory):
    _, *sections = (directory / "README.md").read_text().split("\n## ")
    return {
        title: yaml.safe_load(body) for title, body in (text.split("\n", 1) for text in sections)
    }


def test_card_has_the_data_settings_and_best_metrics(trained_run, tmp_path):
    rows = [
        (text, f"{label}\n## <b>".replace("\n", " ")) for text, label in create_class_rows(90, 0)
    ]
    table = write_tsv(tmp_path / "reviews.tsv", ["text", "label"], rows)
    result = ernie_mt.finetune(trained_run, table, tmp_path / "run", num_train_steps=4, seed=5)
    ernie_mt.export(tmp_path / "run", tmp_path / "out", to="transformers")
    card, sections = ModelCard.load(tmp_path / "out/README.md"), read_sections(tmp_path / "out")
    assert card.data.pipeline_tag == "text-classification"
    [task] = sections["Data"]["tasks"]
    assert task["table"] == "reviews.tsv"
    assert set(task["options"]["labels"]) == {label for _, label in rows}
    assert sections["Settings"]["seed"] == 5
    metrics = sections["Validation metrics"]
    assert (metrics["step"], metrics["classification/acc"]) == (
        result["best_step"],
        result["accuracy"],
    )
    assert str(tmp_path.parent) not in card.content


def test_card_of_a_checkpoint_has_its_last_validation(trained_run, tmp_path):
    ernie_mt.export(trained_run, tmp_path, to="transformers")
    sections = read_sections(tmp_path)
    assert (sections["Data"]["corpus"], sections["Validation metrics"]["step"]) == (["corpus"], 6)


def test_edited_card_is_kept(trained_run, tmp_path):
    ernie_mt.export(trained_run, tmp_path, to="transformers")
    (tmp_path / "README.md").write_text("edited")
    ernie_mt.export(trained_run, tmp_path, to="transformers", overwrite=True)
    assert (tmp_path / "README.md").read_text() == "edited"


def test_export_never_replaces_its_source(trained_run, tmp_path):
    ernie_mt.export(trained_run, tmp_path, to="transformers")
    with pytest.raises(InputError, match="input of this command"):
        ernie_mt.export(tmp_path, tmp_path, to="inference", overwrite=True)
