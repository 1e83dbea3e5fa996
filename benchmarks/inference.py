"""`embed`, `predict` and `evaluate` against Transformers, on the same variable-length texts.

    python benchmarks/inference.py MODEL LABELLED.tsv TEXTS.txt...

MODEL is a Hugging Face name. It gets a classification head from one step on the labelled file, and
a masked-LM head from one step on the texts. The peer takes batches of 32 texts: in file order, and
sorted by length as Sentence Transformers does. The Python timings exclude loading the model, except
for `evaluate`, which always loads it. The command timings cover the whole process.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from measuring import ERNIE_MT, measure_seconds, run_python

import ernie_mt

BATCH_SIZE, ROUND_COUNT, MAX_SEQ_LEN = 32, 3, 256
AUTO_CLASS_BY_COMMAND = {
    "embed": "AutoModel",
    "predict": "AutoModelForSequenceClassification",
    "evaluate": "AutoModelForMaskedLM",
}


def load_peer(command: str, directory: Path) -> Callable[[list[str], bool], list[Any]]:
    """Return Transformers' equivalent of `command`, a function of `texts` and `sort_by_length`."""
    model = getattr(transformers, AUTO_CLASS_BY_COMMAND[command]).from_pretrained(directory).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)

    def run_batch(texts: list[str]) -> Any:
        options = {"padding": True, "truncation": True, "max_length": MAX_SEQ_LEN}
        inputs = tokenizer(texts, return_tensors="pt", **options)
        if command == "evaluate":
            inputs["input_ids"], inputs["labels"] = collator.torch_mask_tokens(inputs["input_ids"])
            return model(**inputs).loss
        outputs, mask = model(**inputs)[0], inputs["attention_mask"][..., None]
        return outputs.argmax(1) if command == "predict" else (outputs * mask).sum(1) / mask.sum(1)

    @torch.inference_mode()
    def run_texts(texts: list[str], sort_by_length: bool) -> list[Any]:
        ordered = sorted(texts, key=len) if sort_by_length else texts
        starts = range(0, len(texts), BATCH_SIZE)
        return [run_batch(ordered[start : start + BATCH_SIZE]) for start in starts]

    return run_texts


def compare_command(command: str, model: Path, exported: Path, text_file: Path) -> str:
    texts, run_peer = text_file.read_text().splitlines(), load_peer(command, exported)
    if command == "evaluate":
        flags = ["--corpus", text_file, "--documents", "line", "--valid_tokens", 10**9]
        run = partial(ernie_mt.evaluate, model, text_file, documents="line", valid_tokens=10**9)
    else:
        flags = [text_file]
        if command == "embed":
            flags += ["--out", model.with_suffix(".npy"), "--overwrite"]
        method = getattr(ernie_mt.load(model), command)
        method(texts[: 8 * BATCH_SIZE])  # A warmup, as the peer has below.
        run = partial(method, texts)
    run_peer(texts[:BATCH_SIZE], False)
    functions = [run, partial(run_peer, texts, False), partial(run_peer, texts, True)]
    round_count = 1 if command == "evaluate" else ROUND_COUNT
    timings = [list(map(measure_seconds, functions)) for _ in range(round_count)]
    seconds, unsorted_seconds, sorted_seconds = map(statistics.median, zip(*timings, strict=True))
    process = run_python(*ERNIE_MT, command, model, *flags)
    peer_process = run_python(__file__, "--peer", command, exported, text_file)
    return (
        f"{len(texts) / seconds:,.0f} texts/s; {unsorted_seconds / seconds:.2f}x Transformers, "
        f"{sorted_seconds / seconds:.2f}x with sorting; as a command {process.seconds:.1f} s "
        f"against {peer_process.seconds:.1f} s with sorting"
    )


def build_models(model_name: str, labelled_file: str, text_file: str, directory: Path) -> None:
    """Write a model for each command, in the subdirectory of that name."""
    settings = {"num_train_steps": 1, "max_seq_len": MAX_SEQ_LEN}
    ernie_mt.import_model(model_name, directory / "embed")
    ernie_mt.finetune(model_name, labelled_file, directory / "predict", **settings)
    # On the model's training corpus, `evaluate` would score only the held-out documents.
    excerpt, text = directory / "excerpt.txt", Path(text_file).read_text()
    excerpt.write_text(text[: min(5000, len(text) // 2)])
    settings |= {"task_group_json": "mlm", "documents": "line", "batch_size": MAX_SEQ_LEN}
    ernie_mt.train(
        init_checkpoint=model_name, corpus=excerpt, out=directory / "evaluate", **settings
    )


def main() -> None:
    if sys.argv[1] == "--peer":
        command, exported, text_file = sys.argv[2:]
        load_peer(command, Path(exported))(Path(text_file).read_text().splitlines(), True)
        return
    model_name, labelled_file, *text_files = sys.argv[1:]
    with TemporaryDirectory() as scratch:
        build_models(model_name, labelled_file, text_files[0], Path(scratch))
        for command in AUTO_CLASS_BY_COMMAND:
            model, exported = Path(scratch, command), Path(scratch, f"{command}_exported")
            ernie_mt.export(model, exported, to="transformers")
            for path in map(Path, text_files):
                comparison = compare_command(command, model, exported, path)
                print(f"{command}, {path.name}: {comparison}", flush=True)


if __name__ == "__main__":
    main()
