"""Declares the subcommands. Each imports its implementation when it runs, to keep --help fast."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import ernie_mt
from ernie_mt.cli import views
from ernie_mt.cli.comparison_view import format_comparison
from ernie_mt.cli.parser import Parser
from ernie_mt.config import downstream, schema
from ernie_mt.utils.errors import parse_config

TOKENIZER_HELP = "a tokenizer or model directory, vocab.txt, SentencePiece model or tokenizer.json"
MODEL_HELP = "a model, checkpoint or run directory, or any source that `import` takes"
FILES_HELP = "plain text, JSON Lines, Parquet, CSV or TSV files; or directories or glob patterns"
OUT_HELP = "the output directory"

Command = Callable[..., views.Result]


def build_parser() -> Parser:
    """Return the parser of `ernie-mt`. Its result holds the subcommand's function as `run`."""
    parser = Parser(prog="ernie-mt", description=ernie_mt.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    summary = "train and try a small model on a built-in corpus"
    demo = _add_command(commands, "demo", summary, _run_demo, views.format_demo)
    demo.add_argument("--out", default="runs/demo", metavar="DIR", help="default: %(default)s")
    demo.add_argument("--minutes", default=2.0, metavar="X", help="default: %(default)s")

    _add_tokenizer_commands(commands)
    _add_pretraining_commands(commands)
    _add_downstream_commands(commands)
    _add_vocab_commands(commands)
    _add_conversion_commands(commands)

    summary = "check this machine's fast paths against the reference path, and time them"
    doctor = _add_command(commands, "doctor", summary, _import_lazily("doctor"))
    doctor.add_settings(schema.DoctorSettings)
    return parser


def _add_tokenizer_commands(commands: Any) -> None:
    tokenizer = commands.add_parser("tokenizer", help="train a tokenizer, or encode a text")
    actions = tokenizer.add_subparsers(required=True, metavar="ACTION")
    train = _add_command(actions, "train", "train a tokenizer", _import_lazily("train_tokenizer"))
    train.add_argument("files", nargs="+", metavar="FILE", help=FILES_HELP)
    train.add_argument("--out", required=True, metavar="DIR", help=OUT_HELP)
    train.add_settings(schema.TokenizerSettings)
    encode = _add_command(
        actions, "encode", "show a text's tokens", _encode_text, views.format_tokens
    )
    encode.add_argument("tokenizer", metavar="TOKENIZER", help=TOKENIZER_HELP)
    encode.add_argument("text", metavar="TEXT")
    encode.add_settings(schema.CaseSettings)


def _add_pretraining_commands(commands: Any) -> None:
    prepare = _add_command(commands, "prepare", "tokenize a corpus", _import_lazily("prepare"))
    prepare.add_argument("files", nargs="+", metavar="FILE", help=FILES_HELP)
    prepare.add_argument("--tokenizer", "--vocab_path", required=True, help=TOKENIZER_HELP)
    prepare.add_argument("--out", required=True, metavar="DIR", help=OUT_HELP)
    prepare.add_settings(schema.PrepareSettings)

    train = _add_command(commands, "train", "train a model, or resume", _import_lazily("train"))
    summary = "show training examples, label balance and padding"
    inspect = _add_command(
        commands, "inspect", summary, _import_lazily("inspect"), _render_inspection
    )
    inspect.add_settings(schema.InspectSettings)
    for command in (train, inspect):
        command.add_argument("run_file", nargs="?", metavar="RUN.yaml", help="flags override it")
        command.add_settings(schema.TrainSettings)

    summary = "compute metrics on held-out text or labelled rows"
    evaluate = _add_command(commands, "evaluate", summary, _import_lazily("evaluate"))
    evaluate.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    evaluate.add_settings(downstream.EvaluateSettings)

    summary = "predict the top five tokens for each [MASK]"
    fill = _add_command(commands, "fill", summary, _fill_masks, views.format_masks)
    fill.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    fill.add_argument("text", metavar="TEXT")


def _add_downstream_commands(commands: Any) -> None:
    summary = "fine-tune on labelled rows, such as classes, scores, tags, answers or passages"
    finetune = _add_command(commands, "finetune", summary, _import_lazily("finetune"))
    finetune.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    finetune.add_settings(downstream.FinetuneSettings)
    finetune.add_settings(schema.TrainSettings, downstream.FINETUNE_FLAGS)

    summary = "fine-tune several models on the same tasks and seeds, and tabulate their metrics"
    run = _import_lazily("compare")
    compare = _add_command(commands, "compare", summary, run, format_comparison)
    compare.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    compare.add_settings(downstream.CompareSettings)
    compare.add_settings(schema.TrainSettings, downstream.COMPARE_FLAGS)

    summary = "predict labels with a fine-tuned model"
    predict = _add_command(commands, "predict", summary, _print_predictions, None)
    run = _import_lazily("embed_file", "ernie_mt.commands.apply")
    embed = _add_command(commands, "embed", "compute an embedding for each text", run)
    for command, settings in (
        (predict, downstream.PredictSettings),
        (embed, downstream.EmbedSettings),
    ):
        command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
        command.add_argument("file", metavar="FILE", help="one text per line, or a table")
        command.add_settings(settings)
    embed.add_argument("--out", required=True, metavar="X.npy", help="the output array")


def _add_vocab_commands(commands: Any) -> None:
    vocab = commands.add_parser("vocab", help="change a model's vocabulary")
    actions = vocab.add_subparsers(required=True, metavar="ACTION")
    for name, summary, settings, metavar in (
        ("add", "add tokens to a model", schema.VocabAddSettings, "DIR"),
        ("suggest", "list the words that save most tokens", schema.VocabSuggestSettings, "FILE"),
        ("prune", "remove the tokens that a corpus never uses", schema.VocabPruneSettings, "DIR"),
    ):
        action = _add_command(actions, name, summary, _import_lazily(f"vocab_{name}"))
        action.add_argument("model", metavar="MODEL", help=MODEL_HELP)
        if name == "add":
            action.add_argument("--tokens", required=True, metavar="FILE", help="one per line")
        action.add_argument("--out", required=True, metavar=metavar, help="the output path")
        action.add_settings(settings)


def _add_conversion_commands(commands: Any) -> None:
    summary = "convert a Transformers, PaddleNLP or legacy ERNIE model"
    import_ = _add_command(commands, "import", summary, _import_lazily("import_model"))
    import_.add_argument("source", metavar="SOURCE", help="a directory, or a Hugging Face name")
    summary = "convert a model for Transformers, PaddleNLP or Paddle Inference"
    export = _add_command(commands, "export", summary, _import_lazily("export"))
    export.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    for command, settings in ((import_, schema.ImportSettings), (export, schema.ExportSettings)):
        command.add_argument("--out", required=True, metavar="DIR", help=OUT_HELP)
        command.add_settings(settings)


def _add_command(
    commands: Any,
    name: str,
    summary: str,
    run: Command,
    format_result: Callable[[views.Result], Any] | None = views.format_table,
) -> Parser:
    """Without `format_result`, `run` prints its output: lines to the argument `write`, or JSON."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.set_defaults(run=run, format_result=format_result, json=False)
    return parser


def _import_lazily(function: str, module: str = "ernie_mt") -> Command:
    return lambda **arguments: getattr(import_module(module), function)(**arguments)


def _render_inspection(result: views.Result) -> Any:
    from ernie_mt.cli.inspection_view import render_inspection

    return render_inspection(result)


def _run_demo(out: str, minutes: float) -> views.Result:
    from ernie_mt.commands.demo import run_demo

    return run_demo(out, minutes)


def _print_predictions(**arguments: Any) -> views.Result:
    from ernie_mt.commands.apply import dump_predictions, predict_file

    if "write" in arguments:
        return predict_file(**arguments)
    dump_predictions(output=sys.stdout, **arguments)
    return {}


def _encode_text(tokenizer: str, text: str, **settings: Any) -> views.Result:
    from ernie_mt.tokenization.loading import load_tokenizer

    options = parse_config(schema.CaseSettings, settings, "settings")
    loaded = load_tokenizer(tokenizer, options.lowercase)
    ids = loaded.encode(text)
    return {"ids": ids, "tokens": [loaded.get_token(token_id) for token_id in ids]}


def _fill_masks(model: str, text: str) -> views.Result:
    return {"masks": ernie_mt.load(model).fill(text)}
