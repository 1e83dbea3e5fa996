"""A reference implementation: padded batches, no strided layer, float64, dynamic mode.

It shares no code with the package, and reads none of the attention feeds.
"""

import numpy as np
import paddle
import paddle.nn.functional as F
from helpers import get_labelled_rows


def get_padded_indices(feeds):
    """Return [examples, max length] indices into the packed tokens, and the non-padding mask."""
    starts = np.flatnonzero(feeds["pos_ids"] == 0)
    lengths = np.diff(starts, append=len(feeds["pos_ids"]))
    is_token = np.arange(lengths.max()) < lengths[:, None]
    return (starts[:, None] + np.arange(lengths.max())) * is_token, is_token


class Reference:
    """The model of `config` with `weights`, which are arrays by parameter name."""

    def __init__(self, config, weights):
        self.config = config
        self.weights = {
            name: paddle.to_tensor(value.astype("float64"), stop_gradient=False)
            for name, value in weights.items()
        }

    def apply_linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def apply_norm(self, x, name):
        variance = x.var(axis=-1, unbiased=False, keepdim=True)
        x = (x - x.mean(-1, keepdim=True)) / paddle.sqrt(variance + self.config.layer_norm_eps)
        return x * self.weights[f"{name}.weight"] + self.weights.get(f"{name}.bias", 0.0)

    def apply_activation(self, x):
        name = self.config.hidden_act
        return F.gelu(x, approximate=True) if name == "gelu_tanh" else getattr(F, name)(x)

    def apply_rope(self, x, theta):
        length, size = x.shape[-2:]
        angle = np.outer(np.arange(length), theta ** (-np.arange(0, size, 2) / size))
        cos, sin = paddle.to_tensor(np.cos(angle)), paddle.to_tensor(np.sin(angle))
        first, second = x.chunk(2, axis=-1)
        return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def apply_attention(self, x, name, is_token, window):
        config = self.config
        example_count, length, hidden_size = x.shape
        queries, keys, values = (
            self.apply_linear(x, f"{name}.{part}")
            .reshape([example_count, length, config.num_attention_heads, -1])
            .transpose([0, 2, 1, 3])
            for part in ("query", "key", "value")
        )
        if config.positions == "rotary":
            theta = config.local_rope_theta if window else config.rope_theta
            queries, keys = self.apply_rope(queries, theta), self.apply_rope(keys, theta)
        distance = np.abs(np.arange(length)[:, None] - np.arange(length))
        mask = is_token[:, None, None, :] & (distance <= (window or length))
        scores = queries @ keys.transpose([0, 1, 3, 2]) / queries.shape[-1] ** 0.5
        head_outputs = F.softmax(scores + paddle.to_tensor(np.where(mask, 0.0, -1e30))) @ values
        output = head_outputs.transpose([0, 2, 1, 3]).reshape([example_count, length, hidden_size])
        return self.apply_linear(output, f"{name}.output")

    def apply_feed_forward(self, x, name):
        inner = self.apply_activation(self.apply_linear(x, f"{name}.up"))
        if self.config.feed_forward == "gated":
            inner = inner * self.apply_linear(x, f"{name}.gate")
        return self.apply_linear(inner, f"{name}.down")

    def compute_states(self, feeds):
        """Return the [examples, max length, hidden] final states."""
        rows, is_token = get_padded_indices(feeds)
        feed_prefixes = {"word": "src", "position": "pos", "segment": "sent", "task": "task"}
        x = sum(
            F.embedding(paddle.to_tensor(feeds[f"{feed}_ids"][rows]), self.weights[name])
            for embedding, feed in feed_prefixes.items()
            if (name := f"embeddings.{embedding}.weight") in self.weights
        )
        x = self.apply_norm(x, "embeddings.norm")
        for layer, window in enumerate(self.config.windows):
            attention, feed_forward = f"layers.{layer}.attention", f"layers.{layer}.feed_forward"
            if self.config.block == "post_norm":
                x = self.apply_norm(
                    x + self.apply_attention(x, attention, is_token, window), f"{attention}_norm"
                )
                x = self.apply_norm(
                    x + self.apply_feed_forward(x, feed_forward), f"{feed_forward}_norm"
                )
            elif self.config.block == "pre_norm":
                normed = self.apply_norm(x, f"{attention}_norm") if layer else x
                x = x + self.apply_attention(normed, attention, is_token, window)
                x = x + self.apply_feed_forward(
                    self.apply_norm(x, f"{feed_forward}_norm"), feed_forward
                )
            else:
                x = x + self.weights[f"{attention}_gain"] * self.apply_attention(
                    x, attention, is_token, window
                )
                x = x + self.weights[f"{feed_forward}_gain"] * self.apply_feed_forward(
                    x, feed_forward
                )
        return self.apply_norm(x, "final_norm") if self.config.block == "pre_norm" else x

    def apply_transform(self, x, name):
        return self.apply_norm(
            self.apply_activation(self.apply_linear(x, f"{name}.dense")), f"{name}.norm"
        )

    def compute_lm_logits(self, states):
        words = self.weights.get("lm_head.decoder.weight", self.weights["embeddings.word.weight"])
        return self.apply_transform(states, "lm_head") @ words.T + self.weights["lm_head.bias"]

    def pool_states(self, states):
        if self.config.pooler == "tanh":
            return paddle.tanh(self.apply_linear(states[:, 0], "pooler.dense"))
        return self.apply_transform(states[:, 0], "pooler")

    def compute_losses(self, batch):
        """Return the non-zero metrics of a micro-batch of `helpers.ALL_TASKS`."""
        feeds, spec, count = batch.feeds, batch.spec, len(batch.examples)
        states = self.compute_states(feeds)
        rows, is_token = get_padded_indices(feeds)
        labels = np.full(len(feeds["src_ids"]), -100)
        labels[feeds["mask_pos"]] = feeds["mask_label"]
        labels = paddle.to_tensor(np.where(is_token, labels[rows], -100))
        loss_sum = F.cross_entropy(self.compute_lm_logits(states), labels, reduction="sum")
        losses = {"lm_loss": loss_sum / len(feeds["mask_pos"])}
        total = spec.lm_weight * losses["lm_loss"]

        pooled = self.pool_states(states)
        if spec.num_labels:
            logits = self.apply_linear(pooled[:count], f"heads.{spec.task_name}")
            labels = paddle.to_tensor([example.label for example in batch.examples])
            losses[f"{spec.task_name}/loss"] = F.cross_entropy(logits, labels)
            losses[f"{spec.task_name}/acc"] = (logits.argmax(1) == labels).cast("float64").mean()
            total = total + spec.loss_weight * losses[f"{spec.task_name}/loss"]
        if len(labels := batch.token_labels["token_overlap"]):
            packed_states = states.reshape([is_token.size, -1])[
                paddle.to_tensor(np.flatnonzero(is_token))
            ]
            labelled_states = packed_states[paddle.to_tensor(get_labelled_rows(feeds, 3))]
            logits = self.apply_linear(labelled_states, "token_heads.token_overlap")
            labels = paddle.to_tensor(labels)
            losses["token_overlap/loss"] = F.cross_entropy(logits, labels)
            losses["token_overlap/acc"] = (logits.argmax(1) == labels).cast("float64").mean()
            total = total + 3.0 * losses["token_overlap/loss"]
        if spec.contrastive:
            normalized = F.normalize(pooled)
            scores = normalized @ normalized.T / 0.05 - 1e30 * paddle.eye(
                2 * count, dtype="float64"
            )
            positives = paddle.to_tensor((np.arange(2 * count) + count) % (2 * count))
            losses["contrastive_loss"] = F.cross_entropy(scores, positives)
            total = total + losses["contrastive_loss"]
        return losses | {"loss": total}

    def compute_gradients(self, loss):
        """Return the gradient of `loss` by parameter name, with zeros for unused parameters."""
        gradients = paddle.grad([loss], list(self.weights.values()), allow_unused=True)
        return {
            name: np.zeros(weight.shape) if gradient is None else gradient.numpy()
            for (name, weight), gradient in zip(self.weights.items(), gradients, strict=True)
        }
