"""Opens a model, and writes a copy of it with another vocabulary."""

from pathlib import Path

import numpy as np

from ernie_mt.checkpoint.model_directory import write_model
from ernie_mt.checkpoint.parameters import VOCABULARY_PARAMETERS, WORD_EMBEDDING
from ernie_mt.convert.importing import open_any_model
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.files import PathLike


class VocabularyEditor:
    """Copies `model` to `output_directory`, on which the caller holds `claim_directory`.

    Attributes:
        vocab_tensors: The model's tensors of shape [vocab_size, ...], by parameter name.
    """

    def __init__(self, model: PathLike, output_directory: Path) -> None:
        self.model, self._output_directory = open_any_model(model), output_directory
        self._tensors = self.model.read_tensors()
        names = (name for name in VOCABULARY_PARAMETERS if name in self._tensors)
        self.vocab_tensors = {name: self._tensors[name] for name in names}

    def save_model(
        self, tokenizer: Tokenizer, vocab_tensors: dict[str, np.ndarray], new_tokens: list[int]
    ) -> None:
        """Write the copy. `new_tokens` are the ids whose rows `--new_rows_steps` trains."""
        info, vocab_size = self.model.info, len(vocab_tensors[WORD_EMBEDDING])
        updates = {
            "network": info.network.model_copy(update={"vocab_size": vocab_size}),
            "vocabulary_digest": tokenizer.vocabulary_digest,
            "new_tokens": new_tokens,
        }
        tensors = self._tensors | vocab_tensors
        write_model(self._output_directory, info.model_copy(update=updates), tokenizer, tensors)
