"""Device, memory and precision settings. They do not affect the data, and may change on resume."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from ernie_mt.config.fields import Settings, declare_setting, wrap_in_list

Optimization = Literal["fused_rope", "fused_linear", "overlapped_all_reduce"]


class DeviceSettings(Settings):
    """The number of local ranks and their device type."""

    nproc: int | None = declare_setting(None, "number of ranks to launch on this node", ge=1)
    use_cuda: bool | None = declare_setting(None, "run on GPUs; default: if Paddle finds any")


class HardwareSettings(DeviceSettings):
    """Memory use, data loading and mixed precision."""

    shard_optimizer: bool | None = declare_setting(
        None, "shard the optimizer state and update across ranks; default: on GPUs"
    )
    use_recompute: bool = declare_setting(
        False, "activation checkpointing: recompute each block in the backward pass"
    )
    flash_attention: bool = declare_setting(
        True, "use flash attention on a GPU if it passes a numerical check"
    )
    disable_optimizations: Annotated[list[Optimization], BeforeValidator(wrap_in_list)] | None = (
        declare_setting(
            None,
            "fused_rope, fused_linear or overlapped_all_reduce, to use the plain operators instead",
            repeated=True,
        )
    )
    loader_workers: int | None = declare_setting(
        None, "data loader processes per rank, or 0 for a thread; default: by the GPU's speed", ge=0
    )

    use_amp: bool | None = declare_setting(
        None, "mixed precision, in the device's best 16-bit type; default: on a GPU"
    )
    precision: Literal["float32", "bfloat16", "float16"] | None = declare_setting(
        None, "dtype of the matrix multiplications and, on a GPU, activations; overrides --use_amp"
    )
    max_non_finite_steps: int = declare_setting(
        10,
        "steps with a non-finite loss or gradient to skip before the run stops; two in a row "
        "always stop it",
        ge=0,
    )
    use_dynamic_loss_scaling: bool | None = declare_setting(
        None, "adapt the loss scale, and skip steps that overflow; default: in float16"
    )
    init_loss_scaling: float = declare_setting(2.0**15, "initial loss scale", ge=1, le=3e38)
    incr_every_n_steps: int = declare_setting(
        1000, "consecutive finite steps after which the loss scale increases", ge=1
    )
    decr_every_n_nan_or_inf: int = declare_setting(
        2, "consecutive overflows after which the loss scale decreases", ge=1
    )
    incr_ratio: float = declare_setting(2.0, "factor by which the loss scale increases", gt=1)
    decr_ratio: float = declare_setting(0.8, "factor by which the loss scale decreases", gt=0, lt=1)
