"""Copies a retrieval task directory, with a hard negative for each training query.

    python benchmarks/mine_negatives.py MODEL TASK_DIRECTORY OUTPUT_DIRECTORY

The negative is the other training passage that MODEL scores highest.
"""

import argparse
import csv
import shutil
from pathlib import Path

import ernie_mt


def mine_negatives(model_name: str, source: Path, target: Path) -> None:
    with (source / "train.tsv").open() as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        pairs = [(row["query"], row["passage"]) for row in rows]
    model, passages = ernie_mt.load(model_name), sorted({passage for _, passage in pairs})
    scores = model.embed([query for query, _ in pairs]) @ model.embed(passages).T
    lines = ["query\tpassage\tnegative\n"]
    for (query, passage), order in zip(pairs, (-scores).argsort(axis=1), strict=True):
        negative = next(passages[index] for index in order if (query, passages[index]) not in pairs)
        lines.append(f"{query}\t{passage}\t{negative}\n")
    target.mkdir(parents=True)
    (target / "train.tsv").write_text("".join(lines))
    shutil.copyfile(source / "dev.tsv", target / "dev.tsv")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("directories", nargs=2, type=Path)
    arguments = parser.parse_args()
    mine_negatives(arguments.model, *arguments.directories)
