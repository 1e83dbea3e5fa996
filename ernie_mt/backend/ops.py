"""Every use of a private Paddle name. Each has a test, and says why no public API serves."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from threading import Lock
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base import core, libpaddle
from paddle.base.framework import convert_np_dtype_to_proto_type
from paddle.distributed import ReduceOp
from paddle.distributed.collective import _init_parallel_env
from paddle.nn.initializer.normal import NormalInitializer

type Value = paddle.pir.Value

_LOWERING_LOCK = Lock()  # Lowering adds operators at an insertion point that all threads share.


def set_threads(count: int) -> None:
    """Set the operators' thread count. OMP_NUM_THREADS is read only at import, and warns."""
    core.set_num_threads(count)


def create_caching_executor(device: Any) -> paddle.static.Executor:
    """Return an executor on `device` that caches lowered programs by identity.

    Each program must therefore stay alive, unchanged and in one scope. Paddle's cache key is the
    program's text, and printing that on every run takes 5% of a tiny model's step.
    """
    executor = paddle.static.Executor(device)
    lower_program = executor._executor_cache.get_pir_program_and_executor
    lowered: dict[tuple[Any, ...], Any] = {}

    def get_lowered(program: Any, feed: dict[str, Any], fetches: list[Value], *args: Any) -> Any:
        key = id(program), *feed, *(value.id for value in fetches)
        if key not in lowered:
            with _LOWERING_LOCK:
                lowered[key] = lower_program(program, feed, fetches, *args)
        return lowered[key]

    executor._executor_cache.get_pir_program_and_executor = get_lowered
    return executor


def release_scope(scope: Any) -> None:
    """Destroy `scope` and its variables, which Paddle otherwise keeps until the process ends."""
    scope._remove_from_pool()


def create_seeded_normal(std: float, seed: int) -> NormalInitializer:
    """Return a zero-mean initializer with its own `seed`. `Normal` uses the global generator."""
    return NormalInitializer(0.0, std, seed)


def declare_variable(name: str, shape: list[int], fill: float = 0.0) -> Value:
    """Declare a persistent float32 variable, which the startup program sets to `fill`.

    Programs share it by `name`. The public `create_global_var` belongs to the old IR.
    """
    return paddle.pir.core.create_persistable_value(
        dtype="float32", shape=shape, name=name, initializer=paddle.nn.initializer.Constant(fill)
    )


def declare_host_feed(name: str, shape: list[int], dtype: str) -> Value:
    """Declare a feed that stays on the host. The public `data` moves every feed to the device."""
    data_type = paddle.pir.core.convert_np_dtype_to_dtype_(dtype)
    return _C_ops.data(name, shape, data_type, paddle.CPUPlace())


def create_view(buffer: Any, offset: int, shape: Sequence[int], dtype: str, device: Any) -> Any:
    """Return a tensor that aliases the uint8 `buffer` from byte `offset`. Public slices copy."""
    view = buffer._slice(offset, offset + 1)
    view._set_dims(list(shape))
    # It only sets the type, as the allocation is large enough.
    view._mutable_data(device, convert_np_dtype_to_proto_type(dtype))
    return view


def share_memory(tensor: Any, source: Any) -> None:
    """Make `tensor` an alias of `source`. The public `set` copies."""
    tensor._share_data_with(source)


def create_alias(x: Value) -> Value:
    """Return a second value with the memory of `x`, whose shape can change separately."""
    return _C_ops.share_data(x)


def apply_dropout(x: Value, seed: Value, rate: float) -> Value:
    """Return dropout of `x` for a [1] int32 `seed`. The public `dropout` takes no fed seed."""
    return _C_ops.dropout(x, seed, rate, False, "upscale_in_train", 0, False)


def take_rows(matrix: Value, indices: Value) -> Value:
    """Return [*indices.shape, n] rows of [rows, n] `matrix`.

    The public `embedding` rejects a dynamic row count. `gather` is slower and needs 1-D indices.
    """
    return _C_ops.embedding(indices, matrix, -1, False)


def add_in_place(target: Value, increment: Value) -> None:
    """`target += increment`. In a static graph, the public in-place operators all copy."""
    _C_ops.add_(target, increment)


def add_to_rows_in_place(target: Value, rows: Value, increments: Value) -> None:
    """`target[rows] += increments`, where a repeated index receives all of its increments."""
    _C_ops.index_add_(target, rows, increments, 0)


def scale_in_place(target: Value, factor: Value | float) -> None:
    """`target *= factor`, for a number or a [1] `factor`."""
    _C_ops.scale_(target, factor, 0.0, True)


def multiply_in_place(target: Value, factor: Value) -> None:
    """`target *= factor`. Unlike `scale_in_place`, it does not copy `factor` to the host."""
    _C_ops.multiply_(target, factor)


def fill_in_place(target: Value, value: float) -> None:
    """`target[:] = value`. Unlike scaling by zero, it clears a NaN."""
    _C_ops.fill_(target, value)


def set_rows(target: Value, rows: Value, values: Value) -> None:
    """`target[rows] = values`."""
    _C_ops.scatter_(target, rows, values, True)


def start_all_reduce(target: Value, stream: str) -> None:
    """Sum `target` over the ranks on `stream`, after the operators before it on the default stream.

    `wait_for_value` must follow. The public `all_reduce` runs on the default stream.
    """
    wait_for_value(target)
    _C_ops.all_reduce_(target, 0, ReduceOp.SUM).get_defining_op().set_execution_stream(stream)


def wait_for_value(target: Value) -> None:
    """Access `target` on the default stream, which the executor orders with other accesses."""
    _C_ops.nop_(target)


@cache
def connect_gpus() -> None:
    """Create the communicator that `start_all_reduce` uses, which `fleet.init` does not."""
    _init_parallel_env("nccl")


def use_dynamic_mode(device: Any = None) -> AbstractContextManager[None]:
    """Enter dynamic mode, which object collectives need. `disable_static` resets the device.

    Tensors are created on `device`. A GPU build's default is a GPU, even after gloo is set up.
    """
    return paddle.base.dygraph.guard(device)


def has_cpu_bfloat16() -> bool:
    """Whether the CPU has native bfloat16. `is_bfloat16_supported` counts slow emulation too."""
    return core.supports_bfloat16_fast_performance()


def compute_squared_norm(x: Value) -> Value:
    """Return the [1] sum of squares of `x` in one pass. The public `norm` takes three."""
    return _C_ops.squared_l2_norm(x)


def apply_flashmask_attention(
    queries: Value, keys: Value, values: Value, indices: Value, seed: Value, dropout_rate: float
) -> Value:
    """Call FlashMask 2. A global flag makes the public function call version 3, without dropout."""
    flags = (False, False, False)  # Causal, return the softmax, inference.
    arguments = (queries, keys, values, indices, seed, dropout_rate, *flags, "")
    return _C_ops.flashmask_attention(*arguments)[0]


def apply_fused_rope(x: Value, sin: Value, cos: Value) -> Value:
    """Rotate [1, rows, heads, size] `x` by [rows, size] angles; i is paired with i + size / 2.

    That pairing is `use_neox_rotary_style=False`. The public function is in `incubate`.
    """
    arguments = (x, None, None, sin, cos, None, False, False, 0.0)
    return _C_ops.fused_rotary_position_embedding(*arguments)[0]


def apply_fused_linear(x: Value, weight: Value, bias: Value, transpose_weight: bool) -> Value:
    """Return `x @ weight + bias` from one kernel. The public function is in `incubate`."""
    return _C_ops.fused_gemm_epilogue(x, weight, bias, False, transpose_weight, "none")[0]


def apply_adamw_in_place(
    parameter: Value,
    gradient: Value,
    moments: tuple[Value, Value],
    beta_powers: tuple[Value, Value],
    learning_rate: Value,
    *,
    betas: tuple[float, float],
    epsilon: float,
    weight_decay: float,
    on_gpu: bool,
) -> None:
    """Update `parameter` and its first and second `moments` from `gradient`, all of one shape.

    `beta_powers` (each beta to the power of the step) and `learning_rate` are [1], and are only
    read. The public `AdamW` accepts neither a fed learning rate nor names for its state.
    """
    max_moment = master_weight = skip_update = None
    lr_ratio, with_decay, min_rows = 1.0, weight_decay > 0, 1000
    lazy_mode = multi_precision = False
    global_powers, amsgrad = True, False  # The operator does not update global powers.
    if on_gpu:
        _C_ops.adamw_(
            *(
                parameter,
                gradient,
                learning_rate,
                *moments,
                max_moment,
                *beta_powers,
                master_weight,
                skip_update,
            ),
            *(*betas, epsilon, lr_ratio, weight_decay, with_decay, lazy_mode, min_rows),
            *(multi_precision, global_powers, amsgrad),
        )
        return
    # With AVX2, the multi-tensor operator is four times as fast. It has no weight decay.
    if with_decay:
        scale_in_place(parameter, 1 - learning_rate * weight_decay)
    _C_ops.merged_adam_(
        *([value] for value in (parameter, gradient, learning_rate, *moments)),
        *(max_moment, *([value] for value in beta_powers), master_weight),
        *(*betas, epsilon, multi_precision, global_powers, amsgrad),
    )


@contextmanager
def show_paddle_log(enabled: bool) -> Iterator[None]:
    """Print Paddle's C++ log inside, if `enabled`. GLOG_minloglevel is read only at import."""
    level = ctypes.c_int.in_dll(ctypes.CDLL(libpaddle.__file__), "_ZN3fLI17FLAGS_minloglevelE")
    previous_level = level.value
    level.value = 0 if enabled else previous_level
    try:
        yield
    finally:
        level.value = previous_level
