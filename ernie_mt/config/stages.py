"""The settings that divide a run into stages, and those that have a value for each stage."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ernie_mt.config.fields import Settings, declare_setting, wrap_in_list

MIN_SEQ_LEN, MAX_SEQ_LEN = 8, 8192
_STAGE_LISTS = ("stage_fractions", "stage_max_seq_len", "stage_mask_rate", "stage_corpus_weights")


def _split_weights(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else wrap_in_list(value)


Fraction = Annotated[float, Field(gt=0, lt=1)]
Length = Annotated[int, Field(ge=MIN_SEQ_LEN, le=MAX_SEQ_LEN)]
StageWeights = Annotated[list[Annotated[float, Field(ge=0)]], BeforeValidator(_split_weights)]


def _declare_by_stage(description: str) -> Any:
    return declare_setting(None, description, immutable_on_resume=True, min_length=2)


class StageSettings(Settings):
    """The part of `TrainSettings` that describes stages."""

    stage_ends: Annotated[list[int], BeforeValidator(wrap_in_list)] | None = declare_setting(
        None,
        "the last step of every stage but the last; default: --stage_fractions or the task "
        "group's stages, scaled to the run",
        immutable_on_resume=True,
    )
    stage_fractions: list[Fraction] | None = _declare_by_stage(
        "each stage's fraction of the steps, instead of --stage_ends"
    )
    stage_max_seq_len: list[Length] | None = _declare_by_stage(
        "each stage's maximum sequence length; --max_seq_len is then the largest"
    )
    stage_mask_rate: list[Fraction] | None = _declare_by_stage(
        "each stage's fraction of tokens masked; --mask_rate is then the largest"
    )
    stage_corpus_weights: list[StageWeights] | None = _declare_by_stage(
        "each stage's sampling weights of the --corpus paths, such as 1,0 3,1; instead of "
        "--corpus_weights"
    )

    @model_validator(mode="after")
    def _check_stage_lists(self) -> Self:
        counts = {name: len(values) for name in _STAGE_LISTS if (values := getattr(self, name))}
        if len(set(counts.values())) > 1:
            sizes = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise ValueError(f"each stage needs one value, but {sizes}")
        if self.stage_fractions and abs(sum(self.stage_fractions) - 1) > 0.02:
            raise ValueError(f"stage_fractions sum to {sum(self.stage_fractions):g}, not to 1")
        if rows := self.stage_corpus_weights:
            if len(set(map(len, rows))) > 1:
                raise ValueError("stage_corpus_weights needs as many weights in every stage")
            if not all(map(any, [*rows, *zip(*rows, strict=True)])):
                raise ValueError(
                    "stage_corpus_weights needs a weight above 0 for every stage and every corpus"
                )
        return self

    @property
    def stage_count(self) -> int:
        """The number of values in each of the lists, or 0 if none is set."""
        return max(len(getattr(self, name) or []) for name in _STAGE_LISTS)
