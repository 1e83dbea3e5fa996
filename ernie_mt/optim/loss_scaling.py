"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

import paddle

from ernie_mt.backend import ops
from ernie_mt.backend.ops import Value
from ernie_mt.run_config.configs import LossScalingConfig

LOSS_SCALE = "loss_scale"
_MAX_SCALE = 2.0**24


def declare_loss_scale(config: LossScalingConfig) -> Value:
    """Declare the [1] variable that holds the scale in the current program."""
    return ops.declare_variable(LOSS_SCALE, [1], config.initial_scale)


class LossScaler:
    """Declares the scale and its counters, as `state`, in the current program."""

    def __init__(self, config: LossScalingConfig) -> None:
        self.config = config
        self.scale = declare_loss_scale(config)
        counters = (f"{LOSS_SCALE}.good_steps", f"{LOSS_SCALE}.bad_steps")
        self.state = {LOSS_SCALE: self.scale}
        self.state |= {name: ops.declare_variable(name, [1]) for name in counters}

    def can_back_off(self) -> Value:
        """Return [1]: 1 if a lower scale could remove an overflow, else 0."""
        return (self.scale > 1).cast("float32") * float(self.config.is_dynamic)

    def update_scale(self, overflowed: Value) -> None:
        """Add the operators that adapt the scale. `overflowed` is [1], 0 or 1."""
        config, (scale, good_steps, bad_steps) = self.config, self.state.values()
        if not config.is_dynamic:
            return
        good_count, bad_count = (good_steps + 1) * (1 - overflowed), (bad_steps + 1) * overflowed
        grows = (good_count >= config.growth_interval).cast("float32")
        shrinks = (bad_count >= config.backoff_interval).cast("float32")
        factor = (
            grows * config.growth_factor + shrinks * config.backoff_factor + (1 - grows - shrinks)
        )
        paddle.assign(
            paddle.clip(scale * factor, 1.0, max(_MAX_SCALE, config.initial_scale)), scale
        )
        paddle.assign(good_count * (1 - grows), good_steps)
        paddle.assign(bad_count * (1 - shrinks), bad_steps)
