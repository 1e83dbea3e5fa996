"""The initial weights of a run: newly initialized, or loaded from a model."""

import logging
from collections.abc import Mapping

import numpy as np

from ernie_mt.backend.ops import Value
from ernie_mt.checkpoint.model_directory import PretrainedModel
from ernie_mt.checkpoint.parameters import (
    HEAD_PREFIXES,
    LM_BIAS,
    SEGMENT_EMBEDDING,
    TASK_EMBEDDING,
    has_trained_lm_head,
)
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.corpus.documents import Documents
from ernie_mt.nn.mimetic_init import apply_mimetic_init
from ernie_mt.tasks import TaskGroup
from ernie_mt.training.engine import TrainEngine

logger = logging.getLogger(__name__)


def initialize_weights(engine: TrainEngine, config: ModelConfig, corpora: list[Documents]) -> None:
    """Apply `config.initializer` to the engine's random weights, given the training `corpora`."""
    if config.initializer == "primed":
        weights = engine.session.read_variables(engine.parameters)
        apply_mimetic_init(weights, config)
        engine.session.write_variables(engine.parameters, weights, "the mimetic initialization")
    if config.initializer != "normal" and LM_BIAS in engine.parameters:
        # With log frequencies as the output bias, the first steps need not learn them.
        counts = np.ones(engine.parameters[LM_BIAS].shape)
        for documents in corpora:
            counts[: len(documents.corpus.counts)] += documents.count_tokens()
        engine.session.set_variable(LM_BIAS, np.log(counts / counts.sum()))


def adapt_tensors(
    model: PretrainedModel, parameters: Mapping[str, Value], group: TaskGroup
) -> dict[str, np.ndarray]:
    """Return `model`'s tensors, with segment and task embeddings for `parameters` and `group`.

    A new segment's row copies the last one, and a new task's row copies that of plain text or of
    `embed`. A head that was trained on other labels is omitted; one with the same labels is put in
    their new order.
    """
    tensors, previous_tasks = model.read_tensors(), model.info.labelled_tasks
    if LM_BIAS in parameters and not has_trained_lm_head(tensors):
        logger.warning(
            f"The masked-LM head of {model.path} was never trained: lm_loss starts high, and does "
            "not measure the encoder until the head has been trained"
        )
    for task_id, task in group.labelled.items():
        previous = previous_tasks.get(task.spec.task_name)
        prefix, labels = f"{group.task_heads[task_id].layer_name}.", task.label_names
        head_tensors = {
            name: tensors.pop(name) for name in list(tensors) if name.startswith(prefix)
        }
        if not previous or previous.kind != task.kind:
            continue
        if len(labels) < 2:
            tensors |= head_tensors
        elif sorted(previous.label_names) == sorted(labels):
            indices = {label: index for index, label in enumerate(previous.label_names)}
            order = [indices[label] for label in labels]
            tensors |= {name: tensor.take(order, -1) for name, tensor in head_tensors.items()}
    for name in {SEGMENT_EMBEDDING, TASK_EMBEDDING} & tensors.keys() & parameters.keys():
        rows = np.minimum(np.arange(parameters[name].shape[0]), len(tensors[name]) - 1)
        if name == TASK_EMBEDDING:
            task_ids = {task_name: row for row, task_name in enumerate(model.info.task_names)}
            for row, task_name in enumerate(group.names):
                is_pair = row in group.pair_tasks
                default = model.info.vector_task_id if is_pair else model.info.task_id
                rows[row] = task_ids.get(task_name, default)
        tensors[name] = tensors[name][rows]
    return tensors


def load_initial_weights(engine: TrainEngine, model: PretrainedModel, group: TaskGroup) -> None:
    """Write `model`'s tensors to `engine`, and log each that is new, grown or unused."""
    parameters, info = engine.parameters, model.info
    tensors = adapt_tensors(model, parameters, group)
    missing = [name for name in parameters if name not in tensors]
    # A fine-tuned model has no masked-LM head.
    optional_prefixes = (*HEAD_PREFIXES, "pooler.", *["lm_head."] * (LM_BIAS not in tensors))
    new_layers = [name for name in missing if name.startswith(optional_prefixes)]
    sizes = {
        SEGMENT_EMBEDDING: info.network.type_vocab_size,
        TASK_EMBEDDING: info.network.task_type_vocab_size,
    }
    # A new embedding starts at zero, so that the model's outputs do not change.
    new_embeddings = [name for name in sizes if name in missing]
    tensors |= {name: np.zeros(parameters[name].shape) for name in new_embeddings}
    loaded = {name: value for name, value in parameters.items() if name not in new_layers}
    engine.session.write_variables(loaded, tensors, model.path)
    for head in group.task_heads.values():
        if head.initial_bias and (name := f"{head.layer_name}.bias") in new_layers:
            engine.session.set_variable(name, np.full(parameters[name].shape, head.initial_bias))

    reports = {
        "Newly initialized tensors": new_embeddings + new_layers,
        "Grown tensors": [
            name for name in sizes if name in loaded and loaded[name].shape[0] > sizes[name] > 0
        ],
        "Unused tensors": [name for name in tensors if name not in parameters],
    }
    if TASK_EMBEDDING in parameters:
        old_names, new_names = info.task_names, group.names
        reports["New task embeddings"] = [name for name in new_names if name not in old_names]
        reports["Unused task embeddings"] = [name for name in old_names if name not in new_names]
    for title, names in reports.items():
        if names:
            logger.info(f"{title}: {', '.join(names)}")
