"""Each command's settings, from which its flags, YAML keys and keyword arguments derive."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from ernie_mt.config.fields import (
    AbsolutePath,
    ModelSource,
    ModuleOrPath,
    NameOrPath,
    Paths,
    Settings,
    Weights,
    declare_setting,
    wrap_in_list,
)
from ernie_mt.config.hardware import DeviceSettings, HardwareSettings
from ernie_mt.config.legacy_ernie import LegacyErnieSettings
from ernie_mt.config.stages import MAX_SEQ_LEN, MIN_SEQ_LEN, StageSettings
from ernie_mt.utils.files import DEFAULT_ENCODING

MAX_BATCH_SIZE, MAX_MICRO_BATCHES = 4_194_304, 65_536
VALID_TOKENS = 262_144
ALIASES = {"vocab_path": "tokenizer", "checkpoints": "out", "use_fp16": "use_amp"}


def _split_field_names(value: Any) -> Any:
    names = wrap_in_list(value)
    if isinstance(names, list) and all(isinstance(entry, str) for entry in names):
        return sorted({name.strip() for entry in names for name in entry.split(",")})
    return names


def _validate_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"encoding {name} is unknown; try utf-8, gbk or utf-16") from None
    # Excel and Notepad start UTF-8 files with a byte-order mark.
    return DEFAULT_ENCODING if name.lower() in ("utf-8", "utf8", "utf_8") else name


def _validate_shard(text: str) -> str:
    match = re.fullmatch(r"(\d{1,6})/([1-9]\d{0,5})", text)
    if not match or int(match[1]) > int(match[2]):
        raise ValueError(f"shard is {text!r}; write I/N, such as 1/4 for the first of four jobs")
    return text


Encoding = Annotated[str, AfterValidator(_validate_encoding)]


class TextSettings(Settings):
    """How files are split into documents and sentences, and on how many threads."""

    documents: Literal["file", "blank_line", "line"] | None = declare_setting(
        None,
        "the document boundary in plain text; default: file if a directory is given, otherwise "
        "blank_line",
        immutable_on_resume=True,
    )
    sentences: Literal["punctuation", "line"] | None = declare_setting(
        None,
        "the sentence boundary; default: punctuation, with wrapped lines joined",
        immutable_on_resume=True,
    )
    encoding: Encoding = declare_setting(
        DEFAULT_ENCODING, "encoding of the text files", immutable_on_resume=True
    )
    text_field: str | None = declare_setting(
        None,
        "the field or column of a record that holds its text; default: text, or the only candidate",
        immutable_on_resume=True,
    )
    threads: int | None = declare_setting(
        None, "number of compute threads; default: the physical cores per local rank", ge=1
    )
    plugin: Annotated[list[ModuleOrPath], BeforeValidator(wrap_in_list)] | None = declare_setting(
        None, "a Python file or module that registers tasks or readers", repeated=True
    )
    reader: str | None = declare_setting(
        None, "a plugin's reader, instead of the built-in file formats", immutable_on_resume=True
    )


class CorpusSettings(TextSettings):
    """What a corpus stores in addition to its tokens."""

    lexicon: AbsolutePath | None = declare_setting(
        None,
        "a file of phrases to mask as units, one per line; default: capitalised runs and "
        "Chinese names",
    )
    keep: Annotated[list[str], BeforeValidator(_split_field_names)] | None = declare_setting(
        None,
        "a JSON Lines field to store for a custom task",
        immutable_on_resume=True,
        repeated=True,
    )
    hack_old_data: bool = declare_setting(
        False, "ERNIE's records lack seg_labels", immutable_on_resume=True
    )


class CaseSettings(Settings):
    """The tokenizer's lower-casing."""

    lowercase: bool | None = declare_setting(
        None,
        "override the tokenizer's casing; default: a newly trained tokenizer lower-cases, as does "
        "a vocab.txt without capitals",
        immutable_on_resume=True,
    )


class OutputSettings(Settings):
    """For a command that writes to `--out`."""

    overwrite: bool = declare_setting(False, "replace ernie-mt's earlier output in --out")


class PrepareSettings(CorpusSettings, CaseSettings, OutputSettings):
    """The settings of `prepare`."""

    filelist: bool = declare_setting(False, "FILE is an ERNIE file list, which names record files")
    shard: Annotated[str, AfterValidator(_validate_shard)] | None = declare_setting(
        None, "I/N: run as the I-th of N parallel jobs; the last to finish merges the shards"
    )


class VocabularySettings(TextSettings, CaseSettings, OutputSettings):
    """For a command that may train a tokenizer."""

    vocab_size: int | None = declare_setting(
        None,
        "vocabulary size of a newly trained tokenizer; default: by the size of the text",
        immutable_on_resume=True,
        ge=1,
    )


class TokenizerSettings(VocabularySettings):
    """The settings of `tokenizer train`."""

    kind: Literal["sentencepiece", "wordpiece", "char"] = declare_setting(
        "sentencepiece", "the tokenization algorithm"
    )


class ScoringSettings(Settings):
    """For a command that computes validation metrics."""

    valid_tokens: int = declare_setting(VALID_TOKENS, "maximum validation tokens per task", ge=1)
    verbose: bool = declare_setting(False, "show Paddle's own log")


class TrainSettings(
    LegacyErnieSettings,
    HardwareSettings,
    StageSettings,
    ScoringSettings,
    VocabularySettings,
    CorpusSettings,
):
    """The settings of `train`. None means unset; `run_config` resolves those."""

    corpus: Paths | None = declare_setting(None, "prepared corpora, or text files or directories")
    corpus_weights: Weights | None = declare_setting(
        None,
        "sampling weight of each --corpus; default: proportional to size",
        immutable_on_resume=True,
    )
    valid_corpus: Paths | None = declare_setting(
        None, "validation text; default: documents held out of the corpus by content hash"
    )
    tokenizer: AbsolutePath | None = declare_setting(
        None,
        "a tokenizer or model directory, vocab.txt, SentencePiece model or tokenizer.json; "
        "default: that of the initial checkpoint or the corpus, or one trained on the text",
    )
    out: AbsolutePath | None = declare_setting(
        None, "the run directory; default: runs/NAME, with the corpus's name"
    )
    task_group_json: NameOrPath | list[dict[str, Any]] | None = declare_setting(
        None,
        "a task group's path, or mlm, bert, continual or ernie2 (the default); in YAML and Python "
        "also the list itself",
    )

    model: str | None = declare_setting(
        None,
        "a preset: ernie- or modern-, then tiny, mini, small, base or large; default: a modern "
        "preset that fits the text and the machine",
        immutable_on_resume=True,
    )
    ernie_config_path: AbsolutePath | None = declare_setting(
        None, "a model config in JSON, instead of --model"
    )
    init_checkpoint: ModelSource | None = declare_setting(
        None,
        "a model, checkpoint or run directory to initialize from, or any source that `import` "
        "takes",
        immutable_on_resume=True,
    )
    dropout: float | None = declare_setting(
        None,
        "dropout probability of the hidden states and of attention; default: the model config's",
        immutable_on_resume=True,
        ge=0,
        lt=1,
    )
    rope_theta: float | None = declare_setting(
        None,
        "base of the rotary positions in global attention layers; default: the model config's, "
        "raised if a longer --max_seq_len needs it",
        immutable_on_resume=True,
        gt=1,
    )

    max_seq_len: int | None = declare_setting(
        None,
        "maximum sequence length, in tokens; it extends the context of a rotary --init_checkpoint",
        immutable_on_resume=True,
        ge=MIN_SEQ_LEN,
        le=MAX_SEQ_LEN,
    )
    batch_size: int | None = declare_setting(
        None,
        "tokens per micro-batch; default: the recipe's, or on a GPU what fits in its memory",
        immutable_on_resume=True,
        ge=1,
        le=MAX_BATCH_SIZE,
    )
    micro_batches: int | None = declare_setting(
        None,
        "micro-batches per step over all ranks (gradient accumulation); a multiple of the world "
        "size; default: the world size, or on GPUs what completes the recipe's step",
        immutable_on_resume=True,
        ge=1,
        le=MAX_MICRO_BATCHES,
    )
    batch_warmup_steps: int | None = declare_setting(
        None,
        "steps over which each micro-batch grows from an eighth of --batch_size to all of it",
        immutable_on_resume=True,
        ge=0,
    )
    mask_rate: float | None = declare_setting(
        None, "fraction of tokens masked", immutable_on_resume=True, gt=0, lt=1
    )
    fixed_shapes: bool = declare_setting(False, "pad every feed to a constant shape; slower")
    seed: int = declare_setting(
        0,
        "random seed of the weights, data order, masks and dropout",
        immutable_on_resume=True,
        ge=0,
    )

    num_train_steps: int | None = declare_setting(
        None,
        "number of training steps; default: 20 epochs, but at most an hour, or a day on GPUs",
        ge=1,
    )
    minutes: float | None = declare_setting(
        None,
        "time budget, instead of --num_train_steps; a short benchmark sets the step count",
        immutable_on_resume=True,
        gt=0,
    )
    optimizer: Literal["adamw", "muon"] | None = declare_setting(
        None,
        "muon updates the blocks' weight matrices, and uses AdamW for the other parameters",
        immutable_on_resume=True,
    )
    learning_rate: float | None = declare_setting(None, "peak learning rate", ge=0)
    momentum: float | None = declare_setting(
        None,
        "Muon's momentum and AdamW's β1; default: the preset's, or else 0.95 and 0.9",
        ge=0,
        lt=1,
    )
    head_rate_factor: float | None = declare_setting(
        None, "learning rate multiplier of the task heads; default: 10 in fine-tuning", ge=0
    )
    freeze: Annotated[list[str], BeforeValidator(wrap_in_list)] | None = declare_setting(
        None,
        "parts to leave untrained: encoder, embeddings, layers.N, layers.N-M, or any other start "
        "of tensor names",
        immutable_on_resume=True,
    )
    new_rows_steps: int = declare_setting(
        0,
        "initial steps that update only the embeddings from `vocab add`",
        immutable_on_resume=True,
        ge=0,
    )
    new_rows_rate: float = declare_setting(
        1e-3, "constant learning rate during --new_rows_steps", ge=0
    )
    lr_scheduler: Literal["linear_warmup_decay", "noam_decay", "warmup_stable_decay"] | None = (
        declare_setting(None, "learning rate schedule after the warm-up")
    )
    decay_share: float | None = declare_setting(
        None,
        "fraction of the steps over which warmup_stable_decay decays; default: the preset's, "
        "or 0.5",
        gt=0,
        le=1,
    )
    warmup_steps: int | None = declare_setting(
        None,
        "learning rate warm-up steps; 0 means a constant learning rate throughout; default: "
        "5% of the steps",
        ge=0,
    )
    weight_decay: float = declare_setting(
        0.01, "decoupled weight decay, not applied to biases and norms", ge=0
    )
    clip_norm: float = declare_setting(
        1.0, "gradient clipping threshold on the global norm; 0 disables it", ge=0
    )

    skip_steps: int = declare_setting(
        10, "logging interval: steps between lines of metrics.jsonl", ge=1
    )
    peak_tflops: float | None = declare_setting(
        None,
        "peak TFLOP/s of one rank's device, for the logged mfu and a GPU's defaults; default: "
        "from the GPU's name",
        gt=0,
    )
    validation_steps: int | None = declare_setting(
        None, "steps between validations; default: a quarter of the run, 500 to 10,000", ge=1
    )
    save_steps: int | None = declare_setting(
        None, "steps between checkpoints; default: a tenth of the run, 500 to 5,000", ge=1
    )
    save_minutes: float = declare_setting(30.0, "maximum minutes between checkpoints", gt=0)
    keep_checkpoints: int = declare_setting(
        5, "number of newest checkpoints to keep; 0 keeps all", ge=0
    )
    keep_best: str | None = declare_setting(
        None,
        "a validation metric, such as lm_loss or TASK/acc; the checkpoint with its best value is "
        "kept, and becomes the run directory's model",
        immutable_on_resume=True,
    )
    early_stopping: int | None = declare_setting(
        None,
        "stop after this many validations without improvement in --keep_best, which then defaults "
        "to loss",
        ge=1,
    )
    tensorboard: bool = declare_setting(
        False, "log to TensorBoard too; needs the tensorboard extra"
    )

    @model_validator(mode="after")
    def _check_model_source(self) -> Self:
        if self.model and (self.ernie_config_path or self.init_checkpoint):
            raise ValueError(
                "--model names a new model, so it cannot be combined with --ernie_config_path or "
                "--init_checkpoint; remove one"
            )
        return self

    @model_validator(mode="after")
    def _fill_stage_maxima(self) -> Self:
        """The graph is built for the largest values."""
        if self.stage_corpus_weights and self.corpus_weights:
            raise ValueError("stage_corpus_weights replaces corpus_weights; remove one")
        for name in ("max_seq_len", "mask_rate"):
            if values := getattr(self, f"stage_{name}"):
                if getattr(self, name) not in (None, max(values)):
                    raise ValueError(
                        f"{name} is {getattr(self, name)}, but the largest stage_{name} is "
                        f"{max(values)}; remove {name}"
                    )
                setattr(self, name, max(values))
        return self

    def fill_unset(self, defaults: dict[str, Any]) -> Self:
        """Return a copy in which each setting that is None has its value from `defaults`."""
        unset = {key: value for key, value in defaults.items() if getattr(self, key) is None}
        return self.model_copy(update=unset)

    @property
    def peak_flops(self) -> float | None:
        """`peak_tflops` in FLOP/s."""
        return self.peak_tflops and self.peak_tflops * 1e12

    @property
    def batch_tokens(self) -> int:
        """Tokens per micro-batch, once `batch_size` and `max_seq_len` are resolved."""
        assert self.batch_size and self.max_seq_len
        return self.batch_size * (1 if self.in_tokens else self.max_seq_len)

    @property
    def step_tokens(self) -> int:
        """Tokens per step, over all ranks."""
        return self.batch_tokens * (self.micro_batches or 1)


class ImportSettings(CaseSettings, OutputSettings):
    """The settings of `import`."""

    tokenizer: AbsolutePath | None = declare_setting(
        None, "a tokenizer to use; default: the one in SOURCE"
    )
    ernie_config_path: AbsolutePath | None = declare_setting(
        None, "the model config of a legacy ERNIE checkpoint; default: its ernie_config.json"
    )


class ExportSettings(OutputSettings):
    """The settings of `export`."""

    to: Literal["transformers", "paddlenlp", "inference"] = declare_setting(
        ..., "the target format"
    )
    head: str | None = declare_setting(
        None, "export this task's head; default: masked LM, or the fine-tuned head"
    )


class VocabAddSettings(OutputSettings):
    """The settings of `vocab add`."""

    init: Literal["mean", "distribution"] = declare_setting(
        "mean",
        "a new embedding is the mean of the token's previous subwords, or is sampled from the "
        "distribution of the existing embeddings",
    )
    vectors: AbsolutePath | None = declare_setting(
        None, "new embeddings: a .npy with a row for each token listed, or word2vec's text format"
    )
    special: bool = declare_setting(
        False, "the tokens are never split, masked or sampled as replacements"
    )
    fill_unused: bool = declare_setting(False, "reuse [unusedN] ids before growing the vocabulary")
    seed: int = declare_setting(0, "random seed for --init distribution", ge=0)
    encoding: Encoding = declare_setting(DEFAULT_ENCODING, "encoding of the files")


class VocabSuggestSettings(TextSettings, OutputSettings):
    """The settings of `vocab suggest`."""

    corpus: Paths = declare_setting(..., "text files or directories")
    valid_corpus: Paths | None = declare_setting(
        None, "text on which to measure the token reduction; default: --corpus"
    )
    count: int = declare_setting(500, "maximum number of words to suggest", ge=1)


class VocabPruneSettings(CorpusSettings, OutputSettings):
    """The settings of `vocab prune`."""

    corpus: Paths = declare_setting(..., "prepared corpora, or text files or directories")


class DoctorSettings(DeviceSettings):
    """The settings of `doctor`."""

    compare_with: str | None = declare_setting(
        None, "a Python with PyTorch and Transformers, whose training speed to compare with ours"
    )
    verbose: bool = declare_setting(False, "show Paddle's own log")


class InspectSettings(Settings):
    """The settings that `inspect` has in addition to `TrainSettings`."""

    examples: int = declare_setting(3, "examples to show for each task", ge=0)
