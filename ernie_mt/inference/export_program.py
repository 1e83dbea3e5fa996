"""Exports a program for Paddle Inference, which takes padded rows and plans its own tiles."""

from pathlib import Path

import numpy as np
import paddle

from ernie_mt.backend.ops import Value
from ernie_mt.backend.session import Session, use_static_mode
from ernie_mt.batching.tiles import TilePlan
from ernie_mt.checkpoint.model_directory import PretrainedModel
from ernie_mt.checkpoint.parameters import LM_BIAS
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.convert.exporting import save_tokenizer
from ernie_mt.convert.task_rows import get_default_task_id
from ernie_mt.inference.forward import EncodedText, OutputFunction
from ernie_mt.inference.trained_model import TrainedModel, build_lm_logits, get_states
from ernie_mt.nn.dropout import Dropout
from ernie_mt.nn.encoder import Encoder
from ernie_mt.nn.heads import HeadContext
from ernie_mt.nn.layers import ComputeConfig, GraphBuilder
from ernie_mt.utils.errors import ModelError

PREFIX = "inference"
_CHECKED_TOKENS, _TOLERANCE = 24, 1e-2


def export_to_inference(model: PretrainedModel, directory: Path, head_name: str | None) -> None:
    """Write the program, its parameters and the tokenizer to `directory`, and verify its outputs.

    The inputs are [rows, length]. The outputs are the [rows, length, hidden] states and those of
    `head_name`, by default of masked LM or else of the fine-tuned head.
    """
    config, trained, tensors = model.info.network, TrainedModel(model), model.read_tensors()
    names = ["input_ids", "attention_mask", *["token_type_ids"] * bool(config.type_vocab_size)]
    build_outputs: OutputFunction = build_lm_logits if LM_BIAS in tensors else get_states
    task_id, is_token_level = get_default_task_id(model.info, None), True
    if head_name or (build_outputs is get_states and trained.heads):
        head = trained.get_head(head_name)
        build_outputs = head.build_inference_outputs
        is_token_level = head.prediction_level != "example"
        task_id = get_default_task_id(model.info, head.task.spec.task_name)
    with use_static_mode():
        session = Session()
        with session.build_program() as (program, _):
            inputs = {name: paddle.static.data(name, [-1, -1], "int64") for name in names}
            # Paddle Inference can fuse only native operators.
            builder = GraphBuilder(config, 0, Dropout(), ComputeConfig(native_operators=True))
            feeds, plans = _build_feeds(inputs, config, task_id)
            states, _ = Encoder(builder)(feeds, plans, feeds["rows"])
            rows, length = (paddle.shape(inputs["input_ids"])[axis] for axis in range(2))
            outputs = [states.reshape([rows, length, config.hidden_size])]
            if not is_token_level:
                outputs.append(build_outputs(HeadContext(builder), outputs[0][:, 0]))
            elif build_outputs is not get_states:
                logits = build_outputs(HeadContext(builder), states)
                outputs.append(logits.reshape([rows, length, logits.shape[-1]]))
            session.write_variables(builder.parameters, tensors, model.path)
            path = str(directory / PREFIX)
            session.save_for_inference(path, program, [*inputs.values()], outputs)
    save_tokenizer(model, directory)

    length = min(_CHECKED_TOKENS, config.max_position_embeddings)
    ids = np.random.default_rng(0).choice(model.tokenizer.ordinary_ids, length).tolist()
    text = EncodedText(ids, [0] * length, range(length if is_token_level else 1))
    _verify_outputs(path, ids, trained.runner(build_outputs, [text], task_id, np.asarray)[0])


def _verify_outputs(path: str, token_ids: list[int], expected: np.ndarray) -> None:
    """Paddle Inference rewrites a program as it loads it, and not always correctly."""
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    predictor, ids = paddle.inference.create_predictor(config), np.array([token_ids])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(inputs[name])
    predictor.run()
    actual = predictor.get_output_handle(predictor.get_output_names()[-1]).copy_to_cpu()[0]
    if not (error := np.abs(actual - expected).max()) < _TOLERANCE + 1e-5 * np.abs(expected).max():
        raise ModelError(
            f"Paddle Inference's outputs differ from this model's by {error:.2g}; export it "
            "--to transformers instead"
        )


def _build_feeds(
    inputs: dict[str, Value], config: ModelConfig, task_id: int
) -> tuple[dict[str, Value], list[TilePlan]]:
    """Return the encoder's feeds and plans, with one tile for each right-padded input row."""
    ids = inputs["input_ids"]
    positions = paddle.cumsum(paddle.ones_like(ids), axis=1) - 1
    rows = paddle.cumsum(paddle.ones_like(ids).reshape([-1])) - 1
    lengths = inputs["attention_mask"].sum(axis=1, keepdim=True) + paddle.zeros_like(ids)
    feeds = {
        "rows": rows,
        "src_ids": ids.reshape([-1]),
        "pos_ids": positions.reshape([-1]),
        "sent_ids": inputs.get("token_type_ids", ids).reshape([-1]),
        "task_ids": paddle.full_like(rows, task_id),
    }
    tiles = rows.reshape(paddle.shape(ids))
    windows = [window or config.max_position_embeddings for window in config.windows]
    plans = [TilePlan(f"window{window}", window, False) for window in windows]
    for window in set(windows):
        name = f"window{window}"
        feeds |= {
            f"{name}_queries_0": tiles,
            f"{name}_keys_0": tiles,
            f"{name}_from_0": paddle.minimum(paddle.clip(positions - window, min=0), lengths),
            f"{name}_to_0": paddle.minimum(positions + window + 1, lengths),
            f"{name}_slots": rows,
        }
    return feeds, plans
