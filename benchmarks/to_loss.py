"""Validation masked-LM loss by training time, against Transformers' BERT and ModernBERT.

    python benchmarks/to_loss.py CORPUS VALID_CORPUS OUT [--size tiny] [--seconds 60 600]

Both corpora must be prepared. Each point is a separate run, with its schedule scaled to its length.
ernie-mt uses its defaults and the `mlm` group. A peer gets the steps that fit in the time at its
speed on these cores. It tries each learning rate at its first duration, and uses the best for the
others. All are scored on the same masks.

The peers take hours. Their losses are cached in OUT, and `--plan` only writes their jobs there, so
that `peers/learning.py` can run several in parallel. Because a machine's speed drifts, a peer's
seconds are its step count times its median step time, measured before and after each ernie-mt run.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from masked_examples import iterate_validation_examples
from measuring import (
    ALL_CORES,
    IGNORE_INDEX,
    PEERS_DIRECTORY,
    MetricRecord,
    compute_throughput,
    run_python,
    run_training,
)

from ernie_mt.config.presets import SIZES
from ernie_mt.config.schema import VALID_TOKENS
from ernie_mt.corpus.store.corpus import Corpus

MAX_SEQ_LEN, PEER_BATCH_TOKENS, CALIBRATION_STEPS = 128, 2048, 30
PEER_SCRIPT = PEERS_DIRECTORY / "learning.py"

LossCurve = dict[float, float]  # Loss by seconds of training.


class Peer(NamedTuple):
    title: str
    mask_rate: float  # As published.
    default_learning_rates: list[float]
    default_seconds: list[float]


PEERS = {
    "bert": Peer("Transformers' BERT", 0.15, [5e-4, 1e-3, 2e-3], [1200, 60, 300]),
    "modernbert": Peer("Transformers' ModernBERT", 0.3, [1e-3, 2e-3, 4e-3], [300, 60, 600]),
}


def build_padded_examples(corpus: Corpus, max_tokens: float) -> np.ndarray:
    """Return the masked input ids and the labels, as [2, examples, MAX_SEQ_LEN]."""
    examples = [
        np.pad(
            example[:2], [(0, 0), (0, MAX_SEQ_LEN - example.shape[1])], constant_values=IGNORE_INDEX
        )
        for example in iterate_validation_examples(corpus, MAX_SEQ_LEN, max_tokens)
    ]
    return np.stack(examples, axis=1).astype(np.int32)


def write_peer_data(corpus: Corpus, valid_corpus: Corpus, path: Path) -> None:
    train_ids, train_labels = build_padded_examples(corpus, np.inf)
    valid_ids, valid_labels = build_padded_examples(valid_corpus, VALID_TOKENS)
    np.savez_compressed(
        path,
        train=np.where(train_labels >= 0, train_labels, train_ids),  # Unmasked.
        valid_ids=valid_ids,
        valid_labels=valid_labels,
        is_ordinary=corpus.tokenizer.is_ordinary,
        mask_id=corpus.tokenizer.mask_id,
    )


def build_peer_config(peer: str, size_name: str, corpus: Corpus) -> dict[str, Any]:
    """Return the overrides of Transformers' defaults that give the size of ernie-mt's preset."""
    size, tokenizer = SIZES[size_name], corpus.tokenizer
    config = {
        "model_type": peer,
        "vocab_size": tokenizer.vocab_size,
        "hidden_size": size.hidden_size,
    }
    config |= {"num_attention_heads": size.head_count, "num_hidden_layers": size.modern_layers}
    config |= {"pad_token_id": tokenizer.pad_id}
    if peer == "bert":
        return config | {"intermediate_size": 4 * size.hidden_size}
    config |= dict.fromkeys(["bos_token_id", "cls_token_id"], tokenizer.cls_id)
    config |= dict.fromkeys(["eos_token_id", "sep_token_id"], tokenizer.sep_id)
    return config | {"intermediate_size": size.modern_feed_forward, "sparse_prediction": True}


def get_job_path(directory: Path, peer: str, seconds: float, learning_rate: float) -> Path:
    return directory / f"{peer}_{seconds:g}_{learning_rate}.json"


def get_peer_sweep(peer: str, arguments: argparse.Namespace) -> tuple[list[float], list[float]]:
    """Return the requested durations and learning rates."""
    return getattr(arguments, f"{peer}_seconds"), getattr(arguments, f"{peer}_learning_rates")


def measure_step_seconds(peer: str, arguments: argparse.Namespace) -> float:
    job_path, cores = arguments.out / f"{peer}.timing", ALL_CORES[: arguments.cores]
    return float(run_python(PEER_SCRIPT, job_path, "--time", cores=cores).stdout)


def write_peer_jobs(arguments: argparse.Namespace) -> None:
    corpus, directory = Corpus(arguments.corpus), arguments.out
    directory.mkdir(parents=True, exist_ok=True)
    write_peer_data(corpus, Corpus(arguments.valid), directory / "data.npz")
    for name, peer in PEERS.items():
        job = {"config": build_peer_config(name, arguments.size, corpus), "steps": 1000}
        job |= {"batch_tokens": PEER_BATCH_TOKENS, "mask_rate": peer.mask_rate}
        job["learning_rate"] = peer.default_learning_rates[0]
        (directory / f"{name}.timing").write_text(json.dumps(job))
        step_seconds = measure_step_seconds(name, arguments)
        durations, learning_rates = get_peer_sweep(name, arguments)
        for seconds in durations:
            for learning_rate in learning_rates:
                job |= {"learning_rate": learning_rate, "steps": round(seconds / step_seconds)}
                get_job_path(directory, name, seconds, learning_rate).write_text(json.dumps(job))


def run_peer_jobs(peer: str, arguments: argparse.Namespace) -> dict[int, float]:
    """Return the loss by step count, at the best learning rate."""

    def run_job(seconds: float, learning_rate: float) -> tuple[int, float]:
        job_path = get_job_path(arguments.out, peer, seconds, learning_rate)
        loss_path = job_path.with_suffix(".loss")
        if not loss_path.exists():
            run_python(PEER_SCRIPT, job_path)
        return json.loads(job_path.read_text())["steps"], float(loss_path.read_text())

    durations, learning_rates = get_peer_sweep(peer, arguments)
    best = min(learning_rates, key=lambda learning_rate: run_job(durations[0], learning_rate))
    return dict(sorted(run_job(seconds, best) for seconds in durations))


def iterate_ernie_mt_runs(model: str, arguments: argparse.Namespace) -> Iterator[MetricRecord]:
    """Train for each requested duration and step count, and yield the final validation."""
    settings = {"corpus": arguments.corpus, "valid_corpus": arguments.valid, "model": model}
    settings |= {"task_group_json": "mlm", "validation_steps": 10**9}

    def train_model(step_count: int, **overrides: int) -> list[MetricRecord]:
        run, cores = arguments.out / "run", ALL_CORES[: arguments.cores]
        return run_training(run, cores, **settings, num_train_steps=step_count, **overrides)[0]

    for seconds in arguments.seconds:
        calibration = train_model(CALIBRATION_STEPS, valid_tokens=1)
        tokens_per_step = calibration[-1]["tokens"] / CALIBRATION_STEPS
        yield train_model(round(seconds * compute_throughput(calibration) / tokens_per_step))[-1]
    for step_count in arguments.steps:
        yield train_model(step_count)[-1]


def measure_curves(
    model: str, arguments: argparse.Namespace
) -> tuple[LossCurve, dict[str, LossCurve]]:
    """Return ernie-mt's curve, and each peer's by its title."""
    peer_losses = {name: run_peer_jobs(name, arguments) for name in PEERS}
    curve, step_times = {}, {name: [measure_step_seconds(name, arguments)] for name in PEERS}
    for record in iterate_ernie_mt_runs(model, arguments):
        curve[record["seconds"]] = record["lm_loss"]
        print(f"{model}: {record['lm_loss']:.2f} in {record['step']:,} steps", flush=True)
        for name in PEERS:
            step_times[name].append(measure_step_seconds(name, arguments))
    peer_curves = {}
    for name, times in step_times.items():
        title, median = PEERS[name].title, np.median(times)
        peer_curves[title] = {steps * median: loss for steps, loss in peer_losses[name].items()}
        print(f"{title}: steps of {median:.3f} s ({min(times):.3f} to {max(times):.3f})")
    return dict(sorted(curve.items())), peer_curves


def format_time_ratio(curve: LossCurve, loss: float, seconds: float) -> str:
    """Return the time in which `curve` reaches `loss`, as a multiple of `seconds`.

    It is interpolated in log time. Beyond either end of the curve, it is a bound.
    """
    best_losses = np.minimum.accumulate(list(curve.values()))
    if loss < best_losses[-1]:
        return f"over {max(curve) / seconds:.1f}"
    peer_seconds = np.exp(np.interp(-loss, -best_losses, np.log(list(curve))))
    return f"{'under ' if loss > best_losses[0] else ''}{peer_seconds / seconds:.1f}"


def save_plot(curves: dict[str, LossCurve], title: str, path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    _, axes = pyplot.subplots(figsize=(7, 3.8), layout="tight")
    for name, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", label=name)
    axes.set(xscale="log", xlabel="seconds of training", ylabel="held-out masked-LM loss")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_title(title, fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend()
    pyplot.savefig(path, metadata={"Date": None, "Creator": None})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("corpus", "valid", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--seconds", nargs="*", type=float, default=[20, 60, 600])
    parser.add_argument("--steps", nargs="*", type=int, default=[], help="of further ernie-mt runs")
    for name, peer in PEERS.items():
        defaults = {"seconds": peer.default_seconds, "learning_rates": peer.default_learning_rates}
        for suffix, default in defaults.items():
            parser.add_argument(f"--{name}_{suffix}", nargs="+", type=float, default=default)
    parser.add_argument("--cores", type=int, default=len(ALL_CORES))
    parser.add_argument("--plan", action="store_true")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if not any(arguments.out.glob("*.json")):
        write_peer_jobs(arguments)
    if arguments.plan:
        return
    model, size = f"modern-{arguments.size}", SIZES[arguments.size]
    curve, peer_curves = measure_curves(model, arguments)
    for name, peer_curve in peer_curves.items():
        points = (f"{loss:.2f} in {seconds:,.0f} s" for seconds, loss in peer_curve.items())
        print(f"{name}: {', '.join(points)}")
    for seconds, loss in curve.items():
        print(f"{model}: {loss:.2f} in {seconds:.0f} s")
        for name, peer_curve in peer_curves.items():
            print(f"  {name} needs {format_time_ratio(peer_curve, loss, seconds)} times as long")
    title = f"{size.modern_layers} layers × {size.hidden_size}, on {arguments.cores} CPU core(s)"
    curves = {f"ernie-mt, {model}": curve} | peer_curves
    save_plot(curves, title, arguments.out / "loss_against_time.svg")


if __name__ == "__main__":
    main()
