"""Builds the multi-task graph: the feeds, the shared encoder, each head and the total loss."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle

from ernie_mt.backend.ops import Value, declare_host_feed
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.config.model_config import ModelConfig, load_model_config
from ernie_mt.config.presets import LEGACY_ERNIE_RECIPE
from ernie_mt.nn.dropout import Dropout
from ernie_mt.nn.encoder import Encoder
from ernie_mt.nn.heads import HeadContext
from ernie_mt.nn.layers import ComputeConfig, GraphBuilder
from ernie_mt.tasks import TaskGroup, load_task_group
from ernie_mt.tasks.heads.base import compute_total_loss, get_task_feed_names
from ernie_mt.utils.errors import ConfigError
from ernie_mt.utils.files import PathLike


@dataclass
class Model:
    """The values of a built graph. It unpacks as `feeds, graph_vars, checkpoints`."""

    feeds: dict[str, Value]
    # LM loss, LM weight, each task's accuracy and weight, contrastive loss, total loss.
    graph_vars: list[Value]
    checkpoints: list[Value]  # Each block's output.
    metrics: dict[str, Value]  # Scalars by name, each head's loss included.
    outputs: dict[str, Value]  # By task name, its head's [rows, width] outputs.
    builder: GraphBuilder
    layout: FeedSchema
    # The values above are valid only while it is referenced.
    program: paddle.static.Program = field(default_factory=paddle.static.default_main_program)

    @property
    def parameters(self) -> dict[str, Value]:
        return self.builder.parameters

    def __iter__(self) -> Iterator[Any]:
        return iter((self.feeds, self.graph_vars, self.checkpoints))


def create_model(
    ernie_config: PathLike | ModelConfig | Mapping[str, Any],
    task_group: PathLike | TaskGroup | Sequence[Any],
    *,
    fixed_shapes: bool = False,
    max_seq_len: int | None = None,
    batch_size: int = LEGACY_ERNIE_RECIPE["batch_size"],
    mask_rate: float = LEGACY_ERNIE_RECIPE["mask_rate"],
    dropout: bool = True,
    seed: int = 0,
) -> Model:
    """Build the multi-task graph in the current `paddle.static.Program`, reading no data.

    `batching.feed_dicts(corpus, model.layout)` yields its feeds.

    Args:
        ernie_config: A model config's path, its keys, or the loaded config.
        task_group: A built-in group's name, a path, the entries, or the loaded group.
        fixed_shapes: Whether every feed is padded to the largest shape that `batch_size` allows.
        max_seq_len: Default: 512, or the model's `max_position_embeddings` if that is less.
        batch_size: The tokens in a micro-batch.
        seed: For the initial weights.
    """
    if paddle.in_dynamic_mode():
        raise ConfigError("create_model builds a static graph; call paddle.enable_static() first")
    group = load_task_group(task_group)
    config = load_model_config(ernie_config).grow_embeddings(group.max_segments, len(group))
    max_seq_len = max_seq_len or min(
        LEGACY_ERNIE_RECIPE["max_seq_len"], config.max_position_embeddings
    )
    feed_schema = FeedSchema.from_config(
        config, group, max_seq_len, batch_size, mask_rate, fixed_shapes
    )
    return build_model(config, feed_schema, dropout, seed)


def build_model(
    config: ModelConfig,
    feed_schema: FeedSchema,
    dropout: bool,
    seed: int = 0,
    compute: ComputeConfig | None = None,
    fed_masks: bool = False,
    loss_factors: Mapping[str, Value] | None = None,
    host_seed: bool = False,
    frozen_parts: Sequence[str] = (),
) -> Model:
    """Build the encoder, the heads and the total loss in the current program.

    Args:
        fed_masks: Whether the dropout masks are feeds.
        loss_factors: By `Head.term`, scalars that multiply the terms of the total loss.
        host_seed: Whether `dropout_seed` stays on the host, where a GPU's kernels read it.
        frozen_parts: The values of `--freeze`.
    """
    feeds = declare_feeds(feed_schema, ["dropout_seed"] * host_seed)
    group = feed_schema.task_group
    masks = Dropout(feeds["dropout_seed"] if dropout else None, fed_masks)
    builder = GraphBuilder(
        config, seed, masks, compute or ComputeConfig(), frozen_parts=frozen_parts
    )
    states, checkpoints = build_encoder(builder, feeds, feed_schema)

    graph = HeadContext(builder, feeds, states)
    results = {head: head.build_graph(graph) for head in group.shared_heads}
    if any(head.uses_pooler(config) for head in group.heads):
        _ = graph.pooler  # Its parameters precede all task heads' in the gradient norm's sum.
    results |= {head: head.build_graph(graph) for head in group.task_heads.values()}
    outputs = {group.names[i]: results[head][0] for i, head in group.task_heads.items()}
    metrics = {
        head.prefix + name: value
        for head in group.heads
        for name, value in results[head][1].items()
    }
    weights = {name: feeds[name].sum() for head in group.heads if (name := head.weight_feed)}
    total_loss, terms = compute_total_loss(group.heads, metrics, weights, loss_factors)
    metrics |= {"weighted_lm_loss": terms["lm_loss"], "loss": total_loss}

    graph_vars = [metrics["lm_loss"], feeds["lm_weight"]]
    for task_id, name in enumerate(group.names):
        _, weight_feed = get_task_feed_names(task_id)
        graph_vars += [metrics.get(f"{name}/acc", graph.zero), feeds[weight_feed]]
    graph_vars += [metrics["contrastive_loss"], total_loss]
    return Model(feeds, graph_vars, checkpoints, metrics, outputs, builder, feed_schema)


def declare_feeds(feed_schema: FeedSchema, host_names: Collection[str] = ()) -> dict[str, Value]:
    """Declare all feeds in the current program, and return them by name."""
    return {
        name: (declare_host_feed if name in host_names else paddle.static.data)(
            name, list(spec.shape), spec.dtype
        )
        for name, spec in feed_schema.feeds.items()
    }


def build_encoder(
    builder: GraphBuilder, feeds: Mapping[str, Value], feed_schema: FeedSchema
) -> tuple[dict[str, Value], list[Value]]:
    """Return the [rows, hidden] final states at each position feed, and each block's output."""
    rows = paddle.concat([feeds[name] for name in feed_schema.position_feeds])
    final_states, block_outputs = Encoder(builder)(feeds, feed_schema.tile_plans, rows)
    states, start = {}, 0
    for name in feed_schema.position_feeds:
        stop = start + paddle.shape(feeds[name])[0]
        states[name], start = final_states[start:stop], stop
    return states, block_outputs
