"""The flags that only ERNIE's own launch scripts pass."""

from typing import Any

from ernie_mt.config.fields import AbsolutePath, Settings, declare_setting


def _declare_ignored(reason: str = "Paddle 3 has no equivalent") -> Any:
    return declare_setting(None, f"no effect: {reason}", ignored=True)


class LegacyErnieSettings(Settings):
    """The part of `TrainSettings` that exists for compatibility with those scripts."""

    train_filelist: AbsolutePath | None = declare_setting(
        None, "without a task group: a list of record files, for masked LM and one two-class task"
    )
    valid_filelist: AbsolutePath | None = declare_setting(
        None, "a list of record files for validation"
    )
    test_filelist: AbsolutePath | None = declare_setting(
        None, "a list of record files for --do_test"
    )
    do_test: bool = declare_setting(False, "only evaluate --init_checkpoint; nothing is written")
    generate_neg_sample: bool = declare_setting(
        False,
        "in two-class record tasks, generate label-0 pairs by swapping segments of label-1 pairs",
        immutable_on_resume=True,
    )
    in_tokens: bool = declare_setting(
        True, "if false, --batch_size counts rows of --max_seq_len", immutable_on_resume=True
    )
    epoch: float | None = declare_setting(None, "maximum number of epochs", gt=0)
    weight_sharing: bool | None = declare_setting(
        None,
        "tie the decoder to the word embeddings; default: the model config's",
        immutable_on_resume=True,
    )

    is_distributed: bool | None = _declare_ignored("the launcher sets the world size")
    use_fuse: bool | None = _declare_ignored("gradients are always all-reduced in buckets")
    use_fast_executor: bool | None = _declare_ignored()
    nccl_comm_num: int | None = _declare_ignored()
    use_hierarchical_allreduce: bool | None = _declare_ignored()
    hierarchical_allreduce_inter_nranks: int | None = _declare_ignored()


IGNORED_SETTINGS = LegacyErnieSettings.list_marked("ignored")
