"""The inputs of a run on generated text, for checks and timings."""

import json
import random
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from ernie_mt.config.schema import TrainSettings
from ernie_mt.run_config.inputs import RunInputs, resolve_inputs

_DOCUMENT_COUNT, _WORD_COUNT = 60, 3000


def create_synthetic_inputs(
    settings: TrainSettings, directory: Path, vocab_size: int | None = None
) -> RunInputs:
    """Prepare long documents of Zipf-distributed words in `directory`, as the corpus of `settings`.

    Args:
        vocab_size: Of the model, if it is to be larger than the text's.
    """
    rng = random.Random(0)
    words = ["".join(rng.choices("aeiouklmnrst", k=rng.randint(2, 7))) for _ in range(_WORD_COUNT)]
    weights = list(accumulate(1 / rank for rank in range(1, _WORD_COUNT + 1)))

    def create_sentence() -> str:
        sentence = " ".join(rng.choices(words, cum_weights=weights, k=rng.randint(5, 20)))
        return f"{sentence.capitalize()}."

    path = directory / "text.jsonl"
    texts = (" ".join(create_sentence() for _ in range(400)) for _ in range(_DOCUMENT_COUNT))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    inputs = resolve_inputs(settings.model_copy(update={"corpus": [path]}), directory / "prepared")
    sizes = {"vocab_size": vocab_size or inputs.model_config.vocab_size}
    return replace(inputs, model_config=inputs.model_config.model_copy(update=sizes))
