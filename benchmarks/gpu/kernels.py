"""Paddle's GPU kernels in PyTorch. Each takes the operator, its device and its inputs.

A large kernel of Paddle's is one kernel here too, where PyTorch has one, and copies where Paddle's
copies. An operator that runs in place, but has no entry of its own, uses the one without the _.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu import flash
from gpu.lowered_ir import Operator

aten = torch.ops.aten
KERNELS: dict[str, Callable[..., Any]] = {
    "flashmask_attention": flash.run_forward,
    "flashmask_attention_grad": flash.run_backward,
}


def register_kernel(function: Callable[..., Any]) -> None:
    """Register `run_<name>` as the kernel `name`."""
    KERNELS[function.__name__.removeprefix("run_")] = function


def _get_dtype(op: Operator) -> torch.dtype:
    return getattr(torch, op.attributes["dtype"])


def _to_list(x: Any) -> list[int]:
    """A host tensor, or a list of them, as integers."""
    return [int(item) for item in x] if isinstance(x, list) else x.reshape(-1).tolist()


def _to_scalar(x: Tensor) -> Any:
    return x.item()


def _read_scalar(x: Tensor) -> Any:
    """Of an input that the kernel copies to the host, which `CostModel` counts."""
    return 1 if x.is_meta else x.item()


def _transpose_if(x: Tensor, flag: bool) -> Tensor:
    return x.mT if flag else x


def _multiply_matrices(x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.is_cpu and x.element_size() == 2:  # As a GPU rounds, but without a slow emulation.
        product = x.float() @ y.float()
        return (product if bias is None else product + bias).to(x.dtype)
    return x @ y if bias is None else torch.addmm(bias, x, y)


def _reduce_gradients(op: Operator, inputs: Any, *terms: Callable[[], Tensor]) -> tuple[Any, ...]:
    """Compute each term whose result `op` has, summed to the shape of its input."""
    triples = zip(op.outputs, inputs, terms, strict=True)
    return tuple(name and term().sum_to_size(x.shape) for name, x, term in triples)


# Operators without attributes, by the PyTorch function that takes the same inputs.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name)
        for name in (
            *("add", "subtract", "multiply", "divide", "fmax", "cos", "sin", "exp", "log", "sqrt"),
            *(
                "rsqrt",
                "square",
                "tanh",
                "relu",
                "sigmoid",
                "isfinite",
                "greater_equal",
                "less_equal",
            ),
        )
    },
    **dict.fromkeys(["shadow_feed", "share_data", "nop_"], lambda x: x),
    **dict.fromkeys(["all_reduce_", "broadcast_"], lambda x: x),  # There is one rank.
    "add_": Tensor.add_,
    "multiply_": Tensor.mul_,
    "assign_raw": torch.clone,
    "assign_": lambda x, target=None: x if target is None else target.copy_(x),
    "fill_": lambda x, value: x.fill_(_to_scalar(value)),
    "equal": torch.eq,
    "greater_than": torch.gt,
    "elementwise_pow": torch.pow,
    "combine": lambda *tensors: list(tensors),
    "unpack": tuple,
    "add_n": partial(reduce, torch.add),
    "reshape": lambda x, shape: x.reshape(_to_list(shape)).clone(),
    "reshape_": lambda x, shape: x.reshape(_to_list(shape)),
    "expand": lambda x, shape: x.expand(_to_list(shape)).contiguous(),
    "unsqueeze": lambda x, axes: x.unsqueeze(_to_scalar(axes)).clone(),
    "flatten": lambda x: x.flatten().clone(),
    "reshape_grad": lambda x, gradient: gradient.reshape(x.shape).clone(),
    "reshape_grad_": lambda x, gradient: gradient.reshape(x.shape),
    "unsqueeze_grad": lambda x, gradient, axes: gradient.reshape(x.shape).clone(),
    "shape64": lambda x: torch.tensor(x.shape),
    "concat": lambda tensors, axis: torch.cat(tensors, int(_to_scalar(axis))),
    "gather": lambda x, indices, axis: x.index_select(int(_to_scalar(axis)), indices),
    "index_sample": lambda x, indices: x.gather(1, indices),
    "index_add_": lambda x, rows, values: x.index_add_(0, rows, values),
    "scatter_": lambda x, rows, values: x.index_copy_(0, rows, values),
    "cumsum": lambda x, axis: x.flatten().cumsum(0),
    "argmax": lambda x, axis: x.argmax(int(_to_scalar(axis))),
    "clip": lambda x, low, high: x.clamp(_to_scalar(low), _to_scalar(high)),
    "softmax": lambda x: x.softmax(-1),
    "softmax_grad": lambda y, gradient: aten._softmax_backward_data(gradient, y, -1, y.dtype),
    "tanh_grad": lambda y, gradient: aten.tanh_backward(gradient, y),
    "relu_grad": lambda y, gradient: aten.threshold_backward(gradient, y, 0),
    "exp_grad": torch.multiply,
    "log_grad": lambda x, gradient: gradient / x,
    "square_grad": lambda x, gradient: 2 * x * gradient,
    "rsqrt_grad": lambda y, gradient: -0.5 * y**3 * gradient,
    "squared_l2_norm": lambda x: torch.dot(x.flatten(), x.flatten()).reshape(1),
    "memcpy_d2h": Tensor.cpu,
}
KERNELS |= {
    name: lambda op, device, *inputs, function=function: function(*inputs)
    for name, function in _FUNCTIONS.items()
}


@register_kernel
def run_full(op: Operator, device: str) -> Tensor:
    value = op.attributes["value"]
    return torch.full(op.attributes["shape"], float(value), dtype=_get_dtype(op), device=device)


@register_kernel
def run_full_int_array(op: Operator, device: str) -> Tensor:
    return torch.tensor(op.attributes["value"], dtype=torch.int64)


@register_kernel
def run_full_like(op: Operator, device: str, x: Tensor, value: Tensor) -> Tensor:
    return torch.full(x.shape, _to_scalar(value), dtype=_get_dtype(op), device=device)


@register_kernel
def run_assign_value_(op: Operator, device: str, x: Tensor) -> Tensor:
    return x.copy_(torch.tensor(op.attributes["values"], dtype=x.dtype).reshape(x.shape))


@register_kernel
def run_gaussian(op: Operator, device: str, shape: Tensor) -> Tensor:
    torch.manual_seed(op.attributes["seed"])
    return torch.randn(_to_list(shape), device=device) * op.attributes["std"]


@register_kernel
def run_arange(op: Operator, device: str, *bounds: Tensor) -> Tensor:
    return torch.arange(*map(_to_scalar, bounds), dtype=_get_dtype(op), device=device)


@register_kernel
def run_eye(op: Operator, device: str, rows: Tensor, columns: Tensor) -> Tensor:
    return torch.eye(int(rows), int(columns), device=device)


@register_kernel
def run_numel(op: Operator, device: str, x: Tensor) -> Tensor:
    return torch.tensor(x.numel(), device=device)


@register_kernel
def run_memcpy_h2d(op: Operator, device: str, x: Tensor) -> Tensor:
    return x.to(device)


@register_kernel
def run_cast(op: Operator, device: str, x: Tensor) -> Tensor:
    return x.to(_get_dtype(op), copy=True)


@register_kernel
def run_scale(op: Operator, device: str, x: Tensor, factor: Tensor) -> Tensor:
    factor, bias = _read_scalar(factor), op.attributes["bias"]
    if not x.is_floating_point():
        factor, bias = int(factor), int(bias)
    if not bias:
        return x * factor
    return x * factor + bias if op.attributes["bias_after_scale"] else (x + bias) * factor


@register_kernel
def run_sum(op: Operator, device: str, x: Tensor, axes: Tensor) -> Tensor:
    return x.sum(_to_list(axes), keepdim=op.attributes["keepdim"])


@register_kernel
def run_sum_grad(op: Operator, device: str, x: Tensor, gradient: Tensor, axes: Tensor) -> Tensor:
    reduced = {axis % x.ndim for axis in _to_list(axes)} or range(x.ndim)
    shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    return gradient.reshape(shape).expand(x.shape).clone()


@register_kernel
def run_roll(op: Operator, device: str, x: Tensor, shifts: Tensor) -> Tensor:
    return x.roll(_to_list(shifts), op.attributes["axis"])


@register_kernel
def run_stack(op: Operator, device: str, tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors, op.attributes["axis"])


@register_kernel
def run_unbind(op: Operator, device: str, x: Tensor) -> list[Tensor]:
    return list(x.clone().unbind(op.attributes["axis"]))


@register_kernel
def run_split(op: Operator, device: str, x: Tensor, sections: Tensor, axis: Tensor) -> list[Tensor]:
    return [part.clone() for part in x.split(_to_list(sections), int(_to_scalar(axis)))]


@register_kernel
def run_split_with_num(op: Operator, device: str, x: Tensor, axis: Tensor) -> list[Tensor]:
    return [part.clone() for part in x.chunk(op.attributes["num"], int(_to_scalar(axis)))]


@register_kernel
def run_concat_grad(
    op: Operator, device: str, tensors: list[Tensor], gradient: Tensor, axis: Tensor
) -> list[Tensor]:
    axis = int(_to_scalar(axis))
    return [part.clone() for part in gradient.split([x.shape[axis] for x in tensors], axis)]


def _get_slices(op: Operator, x: Tensor, starts: Tensor, stops: Tensor) -> tuple[slice, ...]:
    bounds = zip(_to_list(starts), _to_list(stops), strict=True)
    by_axis = dict(zip(op.attributes["axes"], bounds, strict=True))
    return tuple(slice(*by_axis.get(axis, [None])) for axis in range(x.ndim))


@register_kernel
def run_slice(op: Operator, device: str, x: Tensor, *bounds: Tensor) -> Tensor:
    return x[_get_slices(op, x, *bounds)].squeeze(op.attributes["decrease_axis"]).clone()


@register_kernel
def run_slice_grad(
    op: Operator, device: str, x: Tensor, gradient: Tensor, *bounds: Tensor
) -> Tensor:
    result = torch.zeros_like(x)
    part = result[_get_slices(op, x, *bounds)]
    part.copy_(gradient.reshape(part.shape))
    return result


@register_kernel
def run_sequence_mask_scalar(op: Operator, device: str, lengths: Tensor, width: Tensor) -> Tensor:
    return (torch.arange(_to_scalar(width), device=device) < lengths[:, None]).float()


@register_kernel
def run_embedding(op: Operator, device: str, rows: Tensor, table: Tensor) -> Tensor:
    return F.embedding(rows, table)


@register_kernel
def run_embedding_grad(
    op: Operator, device: str, rows: Tensor, table: Tensor, gradient: Tensor
) -> Tensor:
    return torch.zeros_like(table).index_add_(0, rows.flatten(), gradient.flatten(0, -2))


@register_kernel
def run_gather_grad(
    op: Operator, device: str, x: Tensor, rows: Tensor, gradient: Tensor, axis: Tensor
) -> Tensor:
    return torch.zeros_like(x).index_add_(int(_to_scalar(axis)), rows, gradient)


@register_kernel
def run_add_grad(op: Operator, device: str, x: Tensor, y: Tensor, gradient: Tensor) -> Any:
    return _reduce_gradients(op, (x, y), gradient.clone, gradient.clone)


@register_kernel
def run_subtract_grad(op: Operator, device: str, x: Tensor, y: Tensor, gradient: Tensor) -> Any:
    return _reduce_gradients(op, (x, y), gradient.clone, gradient.neg)


@register_kernel
def run_multiply_grad(op: Operator, device: str, x: Tensor, y: Tensor, gradient: Tensor) -> Any:
    return _reduce_gradients(op, (x, y), lambda: gradient * y, lambda: gradient * x)


@register_kernel
def run_divide_grad(
    op: Operator, device: str, x: Tensor, y: Tensor, _: Tensor, gradient: Tensor
) -> Any:
    return _reduce_gradients(op, (x, y), lambda: gradient / y, lambda: -gradient * x / y**2)


@register_kernel
def run_matmul(op: Operator, device: str, x: Tensor, y: Tensor) -> Tensor:
    x = _transpose_if(x, op.attributes["transpose_x"])
    return _multiply_matrices(x, _transpose_if(y, op.attributes["transpose_y"]))


def _compute_product_gradients(
    op: Operator, x: Tensor, y: Tensor, gradient: Tensor, transpose_y: bool
) -> tuple[Any, Any]:
    y_factors = (gradient.mT, x) if transpose_y else (x.mT, gradient)
    return (
        op.outputs[0] and _multiply_matrices(gradient, _transpose_if(y, not transpose_y)),
        op.outputs[1] and _multiply_matrices(*y_factors),
    )


@register_kernel
def run_matmul_grad(op: Operator, device: str, x: Tensor, y: Tensor, gradient: Tensor) -> Any:
    assert not op.attributes["transpose_x"]
    return _compute_product_gradients(op, x, y, gradient, op.attributes["transpose_y"])


@register_kernel
def run_fused_gemm_epilogue(
    op: Operator, device: str, x: Tensor, y: Tensor, bias: Tensor
) -> Tensor:
    assert op.attributes["activation"] == "none" and not op.attributes["trans_x"]
    return _multiply_matrices(x, _transpose_if(y, op.attributes["trans_y"]), bias)


@register_kernel
def run_fused_gemm_epilogue_grad(
    op: Operator, device: str, x: Tensor, y: Tensor, _: None, gradient: Tensor
) -> Any:
    products = _compute_product_gradients(op, x, y, gradient, op.attributes["trans_y"])
    return *products, gradient.sum(0)


@register_kernel
def run_baddbmm(op: Operator, device: str, total: Tensor, x: Tensor, y: Tensor) -> Tensor:
    factors = {name: op.attributes[name] for name in ("beta", "alpha")}
    operands = [operand.float() if device == "cpu" else operand for operand in (total, x, y)]
    return torch.baddbmm(*operands, **factors).to(x.dtype)


@register_kernel
def run_gelu(op: Operator, device: str, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh" if op.attributes["approximate"] else "none")


@register_kernel
def run_gelu_grad(op: Operator, device: str, x: Tensor, gradient: Tensor) -> Tensor:
    approximate = "tanh" if op.attributes["approximate"] else "none"
    return aten.gelu_backward(gradient, x, approximate=approximate)


@register_kernel
def run_layer_norm(op: Operator, device: str, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    # PyTorch's GPU kernel takes only parameters of the input's type; Paddle's reads float32.
    dtype = torch.float32 if device == "cpu" else x.dtype
    operands = (weight.to(dtype), bias.to(dtype), op.attributes["epsilon"])
    y, *statistics = aten.native_layer_norm(x.to(dtype), weight.shape, *operands)
    return y.to(x.dtype), *statistics


@register_kernel
def run_layer_norm_grad(op: Operator, device: str, x: Tensor, *inputs: Tensor) -> Any:
    weight, bias, mean, inverse_std, gradient = inputs
    dtype = torch.float32 if device == "cpu" else x.dtype
    operands = (weight.shape, mean, inverse_std, weight.to(dtype), bias.to(dtype), [True] * 3)
    first, *others = aten.native_layer_norm_backward(gradient.to(dtype), x.to(dtype), *operands)
    return first.to(x.dtype), *(other.float() for other in others)


@register_kernel
def run_dropout(op: Operator, device: str, x: Tensor, seed: Tensor, rate: Tensor) -> Any:
    torch.manual_seed(_read_scalar(seed))
    return aten.native_dropout(x, _to_scalar(rate), True)


@register_kernel
def run_dropout_grad(
    op: Operator, device: str, mask: Tensor, gradient: Tensor, rate: Tensor
) -> Any:
    return aten.native_dropout_backward(gradient, mask, 1 / (1 - _to_scalar(rate)))


@register_kernel
def run_cross_entropy_with_softmax(op: Operator, device: str, x: Tensor, labels: Tensor) -> Any:
    return x.softmax(-1), -x.log_softmax(-1).gather(1, labels)


@register_kernel
def run_cross_entropy_with_softmax_grad(
    op: Operator, device: str, labels: Tensor, probabilities: Tensor, gradient: Tensor
) -> Tensor:
    return (probabilities * gradient).scatter_add_(1, labels, -gradient)


def _rotate_halves(x: Tensor, sin: Tensor, cos: Tensor, sign: int) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    rotated = torch.cat([-second, first], dim=-1) * sign
    return (x.float() * cos[:, None] + rotated * sin[:, None]).to(x.dtype)


@cache
def _get_rotation(device: str) -> Callable[..., Tensor]:
    """PyTorch has no such kernel, so on a GPU it compiles one."""
    return torch.compile(_rotate_halves, dynamic=False) if device == "cuda" else _rotate_halves


@register_kernel
def run_fused_rotary_position_embedding(op: Operator, device: str, x: Tensor, *inputs: Any) -> Any:
    _, _, sin, cos, _ = inputs
    assert not op.attributes["use_neox_rotary_style"] and not op.attributes["time_major"]
    assert sin.shape == cos.shape == (x.shape[1], x.shape[3]) and sin.dtype == x.dtype
    return _get_rotation(device)(x, sin, cos, 1)


@register_kernel
def run_fused_rotary_position_embedding_grad(op: Operator, device: str, *inputs: Any) -> Tensor:
    sin, cos, _, gradient, _, _ = inputs
    return _get_rotation(device)(gradient, sin, cos, -1)


@register_kernel
def run_adamw_(op: Operator, device: str, weights: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    gradient, learning_rate, first, second, _, beta1_power, _, _, _, *scalars = inputs
    beta1, beta2, epsilon = map(_to_scalar, scalars)
    if device != "meta":
        beta2_power = inputs[6]  # PyTorch's kernel takes the step, rather than the powers.
        step = (beta2_power.log() / torch.tensor(beta2).log()).round().reshape([])
        assert not weights.is_cpu or torch.allclose(beta1_power, beta1**step)
        decay = op.attributes["coeff"] if op.attributes["with_decay"] else 0.0
        aten._fused_adamw_(
            *([weights], [gradient], [first], [second], [], [step]),
            **{"lr": learning_rate.reshape([]), "beta1": beta1, "beta2": beta2, "eps": epsilon},
            **{"weight_decay": decay, "amsgrad": False, "maximize": False},
        )
    return weights, first, second
