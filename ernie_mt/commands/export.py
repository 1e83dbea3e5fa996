"""`export`: converts a model to an external format."""

import logging
import os
from pathlib import Path
from typing import Any

from ernie_mt.config.schema import ExportSettings
from ernie_mt.convert.exporting import export_to_paddlenlp, export_to_transformers
from ernie_mt.convert.importing import open_any_model
from ernie_mt.convert.model_card import CARD_FILE, format_model_card
from ernie_mt.outputs import OutputKind, stage_output
from ernie_mt.outputs.ownership import list_owned_files
from ernie_mt.utils.errors import parse_config
from ernie_mt.utils.files import PathLike

logger = logging.getLogger(__name__)


def export(model: PathLike, out: PathLike, **settings: Any) -> dict[str, Any]:
    """Write `model` to the directory `out`. `settings` are the flags of `export`.

    Returns:
        `out` and, for Transformers and PaddleNLP, the `class` that loads it.
    """
    options = parse_config(ExportSettings, settings, "settings")
    source = open_any_model(model)
    with stage_output(out, OutputKind.EXPORT, options.overwrite, [model]) as staged:
        result = {}
        if options.to == "inference":
            from ernie_mt.inference.export_program import export_to_inference  # Imports Paddle.

            export_to_inference(source, staged, options.head)
        else:
            write = export_to_transformers if options.to == "transformers" else export_to_paddlenlp
            result["class"] = write(source, staged, options.head)
        card = Path(out, CARD_FILE)
        if os.path.lexists(card) and card not in list_owned_files(Path(out), OutputKind.EXPORT):
            logger.info(f"No model card is written, as {card} is not ernie-mt's, or was edited")
        else:
            library = "paddle" if options.to == "inference" else options.to
            text = format_model_card(source, library, result.get("class"))
            (staged / CARD_FILE).write_text(text, encoding="utf-8")
    return result | {"out": str(out)}
