"""Export for ONNX Runtime."""

import copy
import re
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ...checkpoint.companions import companions_of, save_companions
from ...checkpoint.pretrained import load_config, load_model, load_processor, with_pipeline
from ...data.processors import media_of, takes
from ...support.errors import PruningError
from ...support.sentence import embedder_of
from .. import samples
from ..plain import check_plain

_EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(\w+_)?experts")


@torch.no_grad()
def export(name: str, folder: Path, quantize: str | None, check_data: object, calibration: object) -> str:
    if calibration is not None:
        raise PruningError("ONNX needs no calibration. --check-data takes real inputs to check it on.")
    if quantize not in (None, "int8"):
        raise PruningError(f"ONNX takes --quantize int8, not {quantize!r}.")
    _check_config(load_config(name))
    try:
        from . import writing
        from .int8 import Scales
    except ImportError as error:
        raise PruningError(
            f'ONNX needs hf_prune\'s "onnx" extra: pip install ".[onnx]" in its folder. {error}'
        ) from error
    model = with_pipeline(load_model(name, dtype=torch.float32, attn_implementation="eager"))
    _check_model(model, quantize)
    embedder = embedder_of(model)  # its own tokenizer cuts text at its max_seq_length
    processor = embedder.first.processor if embedder else load_processor(name)
    companions = companions_of(model, with_processor=True, with_pipeline=False)  # the graph holds those modules
    tracing, made_up = samples.tracing_batches(model, processor), samples.made_up_batches(model, processor)
    given = [] if check_data is None else samples.batches_from(model, processor, check_data, like=tracing[0])

    graphs = writing.traced_graphs(model, tracing)
    findings = [writing.write_float(model, graphs, made_up if quantize else made_up + given, folder)]
    if quantize:
        # Made-up images and audio cannot show that the faster kind is safe, and in generation its errors add up.
        can_tell = bool(given) or (processor is not None and not media_of(model))
        kinds = list(Scales) if can_tell and not model.can_generate() else [Scales.PER_BLOCK]
        findings.append(writing.write_int8(model, graphs, given or made_up, folder, kinds))
    save_companions(companions, processor, folder)
    _save_configs(model, folder)
    data = "the check data" if given else "made-up inputs"
    return "\n".join([f"Checked in ONNX Runtime against the model, on {data}.", *findings])


def _check_config(config: PreTrainedConfig) -> None:
    for part in (config, config.get_text_config(), getattr(config, "ffn_config", config)):
        counts = [value for key, value in part.to_dict().items() if _EXPERT_COUNT.fullmatch(key)]
        if any(count not in (None, 0, 1) for count in counts):
            raise PruningError(f"{config.model_type} is a mixture of experts. Only dense models export to ONNX.")
    check_plain(config)


def _check_model(model: PreTrainedModel, quantize: str | None) -> None:
    if media_of(model) and takes(model, "input_ids"):
        raise PruningError(f"{type(model).__name__} cannot be exported to ONNX: it reads both text and other media.")
    convolutions = sum(m.weight.numel() for m in model.modules() if isinstance(m, nn.Conv1d | nn.Conv2d))
    if quantize and convolutions > model.num_parameters() / 2:
        raise PruningError(
            f"{type(model).__name__} is mostly convolutions, which int8 leaves as they are. Leave --quantize out."
        )


def _save_configs(model: PreTrainedModel, folder: Path) -> None:
    """For the labels and the special tokens. The entries that only hf_prune's loader understands are left out."""
    config = copy.deepcopy(model.config)
    for key in ("quantization_config", "experts_implementation"):
        vars(config).pop(key, None)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
