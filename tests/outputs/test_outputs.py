"""Every writing command against every kind of `--out`."""

import json
import shutil
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from helpers import ROOT, SMALL, make_documents, run_cli, write_json, write_jsonl
from labelled import create_class_rows, write_tsv

import ernie_mt
from ernie_mt.commands import demo
from ernie_mt.commands.apply import embed_file
from ernie_mt.utils.errors import OutputError, ResumeError

MODEL_CONFIG = SMALL | {"num_hidden_layers": 1, "layer_norm_eps": 1e-12}
STEPS = {"num_train_steps": 2, "max_seq_len": 32, "batch_size": 64, "threads": 1}
# By command: its kind of output, and the input that a user could give to --out by mistake.
COMMANDS = {
    "tokenizer": ("tokenizer", "text"),
    "prepare": ("corpus", "tokenizer"),
    "train": ("run", "model"),
    "finetune": ("run", "model"),
    "import": ("model", "export"),
    "vocab_add": ("model", "model"),
    "vocab_prune": ("model", "model"),
    "export_transformers": ("export", "model"),
    "export_paddlenlp": ("export", "model"),
    "export_inference": ("export", "model"),
    "embed": ("vectors", "text"),
    "vocab_suggest": ("word_list", "text"),
}
FILE_COMMANDS = ("embed", "vocab_suggest")
USER_FILE_NAMES = [
    *("config.json", "tokenizer.json", "model.safetensors", "checksums.json", "corpus.json"),
    *("run.yaml", "metrics.jsonl", "step_1/notes.txt", "step_2/config.json", "tokens.bin"),
    *("vocab.txt", "tokenizer_config.json", "inference.json", "1_Pooling/config.json", ".lock"),
    *("visualdl/notes.txt", "prepared/notes.txt"),
]


def run_command(command, inputs, out, overwrite=False):
    model, text = inputs.model, inputs.text
    if command.startswith("export"):
        function = partial(ernie_mt.export, model, to=command.partition("_")[2])
    else:
        continued = STEPS | {"task_group_json": "mlm", "save_steps": 1, "keep_checkpoints": 1}
        function = {
            "tokenizer": partial(ernie_mt.train_tokenizer, text, kind="wordpiece", vocab_size=90),
            "prepare": partial(ernie_mt.prepare, text, inputs.tokenizer),
            "train": partial(ernie_mt.train, corpus=text, init_checkpoint=model, **continued),
            "finetune": partial(ernie_mt.finetune, model, inputs.table, **STEPS),
            "import": partial(ernie_mt.import_model, inputs.export),
            "vocab_add": partial(ernie_mt.vocab_add, model, inputs.words),
            "vocab_prune": partial(ernie_mt.vocab_prune, model, text),
            "embed": partial(embed_file, model, text, threads=1),
            "vocab_suggest": partial(ernie_mt.vocab_suggest, model, text),
        }[command]
    return function(out=out, overwrite=overwrite)


def read_files(path):
    files = [path] if path.is_file() else filter(lambda file: file.is_file(), path.rglob("*"))
    return {file: file.read_bytes() for file in files}


def write_user_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text('{"written_by": "the user"}\n')
    return {directory / name: (directory / name).read_bytes() for name in names}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    paths = SimpleNamespace(**{name: root / name for name in ("tokenizer", "export", "model")})
    paths.root, paths.text = root, write_jsonl(root / "text.jsonl", make_documents(40))
    paths.table = write_tsv(root / "train.tsv", ["text", "label"], create_class_rows(60, 0))
    (words := root / "words.txt").write_text("kalomiren\n")
    paths.words = words
    run_command("tokenizer", paths, paths.tokenizer)
    settings = STEPS | {"ernie_config_path": write_json(root / "network.json", MODEL_CONFIG)}
    settings |= {"corpus": paths.text, "tokenizer": paths.tokenizer, "task_group_json": "mlm"}
    ernie_mt.train(**settings, out=root / "run")
    ernie_mt.export(root / "run", paths.export, to="transformers")
    ernie_mt.import_model(paths.export, paths.model)
    return paths


@pytest.fixture(scope="module")
def outputs(inputs, tmp_path_factory):
    """Each command's output, at `out` in a directory that is named after the command."""
    root = tmp_path_factory.mktemp("outputs")
    for command in COMMANDS:
        run_command(command, inputs, root / command / "out")
    shutil.copytree(root / "train/out/step_2", root / "checkpoint/out")
    return root


@pytest.fixture(autouse=True)
def check_inputs_unchanged(inputs):
    before = read_files(inputs.root)
    yield
    assert read_files(inputs.root) == before


def assert_rejected(command, inputs, out, overwrite):
    before = read_files(out.parent)
    with pytest.raises((OutputError, ResumeError), match="--out"):
        run_command(command, inputs, out, overwrite)
    assert read_files(out.parent) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("target", ["absent", "empty"])
@pytest.mark.parametrize("command", COMMANDS)
def test_absent_or_empty_output_is_written(command, target, overwrite, inputs, outputs, tmp_path):
    out = tmp_path / "out"
    if target == "empty":
        out.mkdir()
        if command in FILE_COMMANDS:
            return assert_rejected(command, inputs, out, overwrite)
    run_command(command, inputs, out, overwrite)
    expected = {path.relative_to(outputs / command) for path in read_files(outputs / command)}
    assert {path.relative_to(tmp_path) for path in read_files(tmp_path)} == expected


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("command", COMMANDS)
def test_user_file_as_output_is_rejected(command, overwrite, inputs, tmp_path):
    write_user_files(tmp_path, ["out"])
    assert_rejected(command, inputs, tmp_path / "out", overwrite)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("command", COMMANDS)
def test_user_files_in_output_are_preserved(command, overwrite, inputs, tmp_path):
    """A run is slow, so the names that it accepts are tried together."""
    is_run = COMMANDS[command][0] == "run"
    shared = [".lock", "visualdl/notes.txt", "prepared/notes.txt", "vocab.txt", "tokens.bin"]
    shared += ["corpus.json", "tokenizer_config.json", "inference.json", "1_Pooling/config.json"]
    groups = [[name] for name in USER_FILE_NAMES if not (is_run and name in shared)]
    written = 0
    for index, names in enumerate([*groups, shared if is_run else ["notes.txt"]]):
        out = tmp_path / str(index)
        user_files = write_user_files(out, names)
        try:
            run_command(command, inputs, out, overwrite)
            written += 1
        except OutputError:
            assert read_files(out) == user_files
        assert {path: path.read_bytes() for path in user_files} == user_files
    assert written or command in FILE_COMMANDS or not overwrite


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("command", COMMANDS)
def test_other_kinds_of_output_are_rejected(command, overwrite, inputs, outputs, tmp_path):
    others = [other for other in COMMANDS if COMMANDS[other][0] != COMMANDS[command][0]]
    for other in [*others, "checkpoint"]:
        copy = shutil.copytree(outputs / other, tmp_path / other)
        assert_rejected(command, inputs, copy / "out", overwrite)


@pytest.mark.parametrize(
    ("command", "earlier"),
    [(new, old) for new in COMMANDS for old in COMMANDS if COMMANDS[new][0] == COMMANDS[old][0]],
)
def test_same_kind_is_replaced_only_with_overwrite(command, earlier, inputs, outputs, tmp_path):
    root = shutil.copytree(outputs / earlier, tmp_path / "copy")
    is_directory = command not in FILE_COMMANDS
    user_files = write_user_files(root / "out", ["notes.txt"] * is_directory)
    if not (command == earlier and COMMANDS[command][0] == "run"):  # That would resume.
        assert_rejected(command, inputs, root / "out", overwrite=False)
    run_command(command, inputs, root / "out", overwrite=True)
    expected = {
        root / path.relative_to(outputs / command) for path in read_files(outputs / command)
    }
    assert read_files(root).keys() == expected | user_files.keys()
    assert {path: path.read_bytes() for path in user_files} == user_files


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("command", COMMANDS)
def test_own_input_as_output_is_rejected(command, overwrite, inputs, tmp_path):
    path = getattr(inputs, COMMANDS[command][1])
    (tmp_path / "link").symlink_to(path)
    for out in (path, tmp_path / "link"):
        assert_rejected(command, inputs, out, overwrite)


def test_earlier_word_list_given_as_input_is_not_replaced(inputs, outputs, tmp_path):
    out = shutil.copytree(outputs / "vocab_suggest", tmp_path / "copy") / "out"
    assert_rejected("vocab_suggest", SimpleNamespace(**vars(inputs) | {"text": out}), out, True)


@pytest.mark.parametrize(
    ("command", "name"),
    [("vocab_suggest", "out"), ("export_transformers", "out/model.safetensors")],
)
def test_output_modified_by_the_user_is_not_replaced(command, name, inputs, outputs, tmp_path):
    root = shutil.copytree(outputs / command, tmp_path / "copy")
    write_user_files(root, [name])
    assert_rejected(command, inputs, root / "out", overwrite=True)


def test_settings_file_of_a_new_run_is_not_replaced(outputs, tmp_path):
    settings = shutil.copy(outputs / "train/out/run.yaml", tmp_path)
    with pytest.raises(OutputError, match="an input of this command"):
        ernie_mt.train(settings, out=tmp_path)


def test_demo_rejects_another_kind_of_output(outputs, tmp_path):
    out = shutil.copytree(outputs / "import/out", tmp_path / "model")
    before = read_files(out)
    with pytest.raises(OutputError, match="another kind of output"):
        demo.run_demo(out, minutes=0.01)
    assert read_files(out) == before


def test_pruning_preserves_user_files_and_step_directories(outputs, tmp_path):
    run = shutil.copytree(outputs / "train/out", tmp_path / "run")
    user_files = write_user_files(run, ["step_1/config.json", "step_2/notes.txt", "step_3/a.txt"])
    ernie_mt.train(out=run, num_train_steps=4, threads=1)
    assert {path: path.read_bytes() for path in user_files} == user_files
    assert [path.parent.name for path in run.glob("step_*/model.safetensors")] == ["step_4"]


def test_run_in_its_text_directory_does_not_read_its_own_files(inputs, tmp_path):
    shutil.copy(inputs.text, tmp_path)
    settings = STEPS | {"corpus": tmp_path, "init_checkpoint": inputs.model, "keep_best": "lm_loss"}
    ernie_mt.train(**settings, task_group_json="mlm", out=tmp_path)
    assert ernie_mt.train(out=tmp_path, num_train_steps=3, threads=1)["step"] == 3
    for source in (tmp_path, tmp_path / "*.json*"):
        out = tmp_path / "corpus"
        assert ernie_mt.prepare(source, inputs.model, out, overwrite=True)["documents"] == 40


@pytest.mark.parametrize("command", COMMANDS)
def test_output_is_locked_until_a_kill_and_then_cleaned_up(command, inputs, outputs, tmp_path):
    is_file = command in FILE_COMMANDS
    writer = "open_output_file" if is_file else "stage_output"
    code = (
        f"import sys, pathlib; from ernie_mt.outputs import OutputKind, {writer}\n"
        f"with {writer}(pathlib.Path(sys.argv[1]), OutputKind.MODEL, False):\n"
        "    print(flush=True); input()"
    )
    arguments = [sys.executable, "-c", code, tmp_path / "out"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(OutputError, match=f"is in use by process {process.pid} "):
            run_command(command, inputs, tmp_path / "out", overwrite=True)
        process.kill()
    assert list(tmp_path.rglob("*.partial"))
    run_command(command, inputs, tmp_path / "out")
    assert not [*tmp_path.rglob("*.partial"), *tmp_path.rglob("*.lock")]


@pytest.mark.parametrize(
    ("stored", "command"), [("corpus", "prepare"), ("adamw", "train"), ("model", "import")]
)
def test_format_version_1_output_is_recognised(stored, command, inputs, tmp_path):
    out = shutil.copytree(ROOT / "tests/stored/v1" / stored, tmp_path / "out")
    run_command(command, inputs, out, overwrite=True)
    markers = [*out.rglob("config.json"), *out.rglob("corpus.json")]
    assert {json.loads(path.read_text())["format_version"] for path in markers} == {2}


@pytest.mark.parametrize("earlier", ["transformers", "paddlenlp", "inference"])
def test_export_without_a_manifest_is_recognised(earlier, inputs, outputs, tmp_path):
    out = shutil.copytree(outputs / f"export_{earlier}/out", tmp_path / "out")
    (out / ".ernie-mt.json").unlink()
    run_command("export_paddlenlp", inputs, out, overwrite=True)
    expected = {path.name for path in (outputs / "export_paddlenlp/out").iterdir()}
    assert {path.name for path in out.iterdir()} == expected


def test_model_saved_by_transformers_is_not_taken_for_an_export(inputs, tmp_path):
    out = shutil.copytree(inputs.export, tmp_path / "out")
    (out / ".ernie-mt.json").unlink()
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    assert_rejected("export_transformers", inputs, out, overwrite=True)


def test_full_disk_in_prepare_names_the_output(inputs, tmp_path):
    code = (
        "import resource, sys; from ernie_mt.cli import main\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)); sys.exit(main())"
    )
    arguments = ["prepare", inputs.text, "--tokenizer", inputs.tokenizer, "--out", tmp_path / "out"]
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert f"error: cannot write {tmp_path / 'out'}" in result.stderr
    assert run_cli(*arguments).returncode == 0
