"""Tokens per second, with the contenders taking turns so that drift in the machine hits all alike."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import BatchFeature, PreTrainedModel
from transformers.utils import logging

from ..calibration.batches import Batch
from ..runtime.running import eval_mode, input_device

_LONGEST_PROMPT = 4


@dataclass
class Speed:
    """Tokens per second."""

    decode: float
    prefill: float


class Written(Batch):
    """One sample for an encoder-decoder, whose `decoder_input_ids` are what the model wrote for it."""


def median_seconds(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Time each function `rounds` times, in turns. Warm them up first."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def most_new_tokens(model: PreTrainedModel, wanted: int) -> int:
    """As many of them as an encoder-decoder's positions hold, after a prompt such as Whisper's."""
    config = model.config.get_text_config(decoder=True)
    positions = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    return min(wanted, positions - _LONGEST_PROMPT) if positions else wanted


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """On each call, `generate` would warn of settings in the model's own generation config."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def write(model: PreTrainedModel, inputs: Mapping[str, object], **options: object) -> Tensor:
    """What an encoder-decoder writes for these inputs, without sampling."""
    moved = BatchFeature(dict(inputs)).to(device=input_device(model), dtype=model.dtype)
    with eval_mode(model), _quiet():
        return model.generate(
            **moved, **options, do_sample=False, num_return_sequences=1, return_dict_in_generate=False
        )


def decode(model: PreTrainedModel, prompt: Tensor, count: int) -> None:
    ids = prompt.to(input_device(model))
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "num_beams": 1}
    with eval_mode(model):
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)


def compare_speed(
    models: Mapping[str, PreTrainedModel], prompts: Tensor, new_tokens: int = 32, rounds: int = 3
) -> dict[str, Speed]:
    """Time a plain forward pass over `prompts`, and greedy `generate` at batch 1 from a prompt of one token."""

    @torch.no_grad()
    def prefill(model: PreTrainedModel, ids: Tensor) -> None:
        with eval_mode(model):
            model(ids.to(input_device(model)))

    for model in models.values():
        decode(model, prompts[:1, :1], new_tokens)
        prefill(model, prompts[:1, :32])
    decoding = median_seconds(
        {name: partial(decode, model, prompts[:1, :1], new_tokens) for name, model in models.items()}, rounds
    )
    prefilling = median_seconds({name: partial(prefill, model, prompts) for name, model in models.items()}, rounds)
    return {name: Speed(new_tokens / decoding[name], prompts.numel() / prefilling[name]) for name in models}
