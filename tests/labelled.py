"""Synthetic labelled files, whose labels follow from single words."""

import csv
import random

import pandas as pd
from helpers import SYLLABLES

from ernie_mt.corpus.builder.labelled import read_rows
from ernie_mt.run_config.schema_inference import infer_task_name, infer_task_options
from ernie_mt.tasks import TaskSpec
from ernie_mt.tasks.group import build_task

CLASSES = {"ka": "Négatif", "lo": "01", "mi": "so so"}
ENTITIES = {"ka": "B-PER", "lo": "I-PER", "mi": "B-LOC"}
FILLERS = SYLLABLES[3:]
CONLLU = "".join(
    line + "\t_" * 6 * ("\t" in line) + "\n"
    for line in [
        *("# sent_id = 1", "# free comment", "1\tWe\twe\tPRON", "2-3\tdon't\t_\t_"),
        *("2\tdo\tdo\tAUX", "3\tn't\tnot\tPART", "4\tsleep\tsleep\tVERB", ""),
        *("1\tCats\tcat\tNOUN", "1.1\tdo\tdo\tAUX", "2\tsleep\tsleep\tVERB", ""),
    ]
)
CELL_PIECES = [
    *("ka", "lo mi", "tu sa vo", "text", "好", "1", "NA", " ", ",", ";", "|", "\t", '"', '""', "'"),
    *("\\", "#", "\n", "\n\n", "\r", "\r\n", "\u2028", "\x85", "\x0c", "{}", "["),
]


def insert_word(word, rng):
    words = [*rng.choices(FILLERS, k=rng.randint(2, 9)), word]
    rng.shuffle(words)
    return " ".join(words)


def create_class_rows(count, seed):
    """Sorted by label."""
    rng = random.Random(seed)
    return [
        (insert_word(word, rng), label)
        for word, label in CLASSES.items()
        for _ in range(count // 3)
    ]


def create_multi_label_rows(count, seed):
    """A tenth of the rows lack a label that their text implies."""
    rng = random.Random(seed)
    word_lists = [rng.sample(list(CLASSES), rng.randint(0, 3)) for _ in range(count)]
    return [
        {
            "text": insert_word(" ".join(words), rng),
            "labels": [CLASSES[word] for word in words[rng.random() < 0.1 :]],
        }
        for words in word_lists
    ]


def create_score_rows(count, seed):
    rng = random.Random(seed)
    levels = rng.choices(range(3), k=count)
    return [
        (insert_word("tu", rng), insert_word(SYLLABLES[level], rng), 5000.5 + 1000 * level)
        for level in levels
    ]


def create_tagged_sentences(count, seed):
    """The tokenizer maps "☃" to [UNK], and a zero-width space to no token."""
    rng = random.Random(seed)
    parts = [["ka"], ["ka", "lo"], ["mi"], ["☃"], ["\u200b"], ["renzetpelbu"], ["tu"], ["#"]]
    sentences = [
        [word for part in rng.choices(parts, k=rng.randint(2, 12)) for word in part]
        for _ in range(count)
    ]
    return [(words, [ENTITIES.get(word, "O") for word in words]) for words in sentences]


def create_search_rows(count, seed):
    """Three queries for each passage."""
    rng = random.Random(seed)
    keys = [rng.sample(SYLLABLES, 3) for _ in range(count // 3)]
    passages = [" ".join([*key, "at", str(number), *key]) for number, key in enumerate(keys)]
    return [
        (" ".join(rng.sample(key, 3)), passage)
        for key, passage in zip(keys, passages, strict=True)
        for _ in range(3)
    ]


def create_relevance_rows(query_count, seed):
    """Four passages for each query, shuffled. Most of those with "ka" are relevant."""
    rng = random.Random(seed)
    rows = [
        (f"at {seed} {query}", insert_word(word, rng), int((word == "ka") != (rng.random() < 0.15)))
        for query in range(query_count)
        for word in ("ka", "lo", "mi", "tu")
    ]
    return rng.sample(rows, len(rows))


def create_question_rows(count, seed):
    """The answer is "ka lo", which a quarter of the passages lack."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        prefix, suffix = (" ".join(rng.choices(FILLERS, k=rng.randint(1, 25))) for _ in range(2))
        texts = ["ka lo"] * (rng.random() < 0.75)
        row = {"question": insert_word("mi", rng), "context": " ".join([prefix, *texts, suffix])}
        rows.append(
            row | {"answers": {"text": texts, "answer_start": [len(prefix) + 1] * len(texts)}}
        )
    return rows


def write_tsv(path, header, rows):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in [header, *rows]))
    return path


def write_conll(path, sentences, separator="\t"):
    blocks = (
        "".join(f"{word}{separator}{tag}\n" for word, tag in zip(*sentence, strict=True))
        for sentence in sentences
    )
    path.write_text("\n".join(blocks))
    return path


def infer_task(path, valid=None, task=None, **options):
    """Build the task that `finetune` would, without a model."""
    name = task or infer_task_name(path, "utf-8-sig", options)
    spec = TaskSpec(task_name=name, table=path, valid_table=valid, options=options)
    return build_task(infer_task_options(spec, "utf-8-sig", None, False))


def read_examples(path, **options):
    table_format = infer_task(path, **options).table_format
    rows = read_rows(path, table_format, "utf-8-sig")
    return [(*row.texts, *row.labels) for row in rows if row.is_usable(table_format)]


def write_random_table(path, writer, rng, max_rows=12):
    """Write one to three columns of cells with special characters, and return the `text` column."""
    header = ["text", *rng.sample(["id", "note", "label"], rng.randrange(3))]
    rng.shuffle(header)
    pieces = rng.sample(CELL_PIECES, rng.randint(2, len(CELL_PIECES)))
    rows = [
        ["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in header]
        for _ in range(rng.randint(1, max_rows))
    ]
    delimiter = "\t" if path.suffix == ".tsv" else ","
    quoting = rng.choice([csv.QUOTE_MINIMAL] * 4 + [csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    if writer == "pandas":
        frame = pd.DataFrame(rows, columns=header)
        frame.to_csv(path, sep=delimiter, index=rng.random() < 0.3, quoting=quoting)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
    return [row[header.index("text")] for row in rows]
