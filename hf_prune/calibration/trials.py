"""Measuring what each layer's loss really costs, to put the estimates of all layers into one unit.

A gradient tells how small changes act. Removing units is no small change: it can cost a text its attention sink, or
send tokens to other experts. So each layer alone loses half of its units for a trial, on a sample of the data, and its
scores are scaled by the harm that was measured over the harm that they predicted.
"""

import collections
import contextlib
import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..structures.base import GRADIENT_STATISTICS, TargetSums
from ..structures.units import UnitTarget
from ..support.internals import replaced_forward
from .batches import Batch, Inputs, is_causal_lm, make_batches
from .blocks import Output, copy_of, find_stacks
from .blockwise import estimating
from .collect import accumulating
from .objective import prediction
from .processes import ProcessGroup
from .samples import shapes_of

_TOKENS = 1024
#: A language model is tried on many short windows, as what goes wrong at a text's first token spoils all the rest.
_WINDOW = 16
#: A classifier makes one prediction for each sample, so it needs many, unless they are long.
_FEWEST_SAMPLES, _MOST_TOKENS = 16, 3072
#: Samples of one shape run as one batch, which is much faster. They are drawn so many at a time.
_SAMPLES_OF_A_SHAPE, _TOKENS_OF_A_SHAPE = 8, 256
_ROWS = 64


class Trials:
    def __init__(self, model: nn.Module, batches: Sequence[Batch], seed: int, processes: ProcessGroup) -> None:
        self.model, self.processes = model, processes
        owners = {index: batch for batch in batches for index in batch.indices}
        rng = random.Random(seed)  # the sample does not depend on how the data was batched
        shuffled = [owners[index].only([index]) for index in rng.sample(sorted(owners), len(owners))]
        is_text = is_causal_lm(model) and all(batch.has_only_text for batch in batches)
        sample = make_batches(model, _windows(model, shuffled, rng) if is_text else _whole_samples(shuffled))
        self.can_hold_out = not is_text and len(shuffled) > 1
        self.blocks = [block for stack in find_stacks(model, sample[0]) for block in stack]
        self.batches = processes.share(sample)
        #: For each batch, what each block returned, and the prediction.
        self.outputs: list[dict[nn.Module, Output]] = []
        self.references: list[tuple[Tensor, bool]] = []
        with estimating(model), contextlib.ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(self._note_output))
            for batch in self.batches:
                self.outputs.append({})
                self.references.append(prediction(model, batch))

    def _note_output(self, block: nn.Module, args: object, output: Output) -> None:
        self.outputs[-1][block] = copy_of(output)

    def harm_scale(self, target: UnitTarget, scores: Tensor, sums: TargetSums) -> Tensor:
        """The factor that turns the target's scores into nats for each prediction. `sums` are those of its refit."""
        keep = torch.cat(
            [expert.argsort(stable=True).argsort() >= (len(expert) + 1) // 2 for expert in scores.split(target.widths)]
        )
        predicted = float(scores[~keep].sum())
        return torch.tensor([self._harm_without(target, keep, sums) / predicted if predicted > 0 else 1.0])

    def _harm_without(self, target: UnitTarget, keep: Tensor, sums: TargetSums) -> float:
        module = target.slots()[-1].module
        own = next((number for number, block in enumerate(self.blocks) if module in set(block.modules())), None)
        if self.can_hold_out and target.harm_inputs():
            sums = self._held_out(target, sums, [] if own is None else self.blocks[:own] + self.blocks[own + 1 :])
        totals = {"harm": torch.zeros(2, dtype=torch.float64)}
        with estimating(self.model), target.removed(keep, sums):
            for changed, (reference, is_logits) in zip(
                self._run(self.blocks[: own or 0]), self.references, strict=True
            ):
                totals["harm"] += _divergence(reference, changed, is_logits)
        self.processes.add_up(totals)
        return float((totals["harm"][0] / totals["harm"][1]).nan_to_num(nan=1e3, posinf=1e3).clamp(min=1e-12))

    def _held_out(self, target: UnitTarget, sums: TargetSums, other_blocks: Sequence[nn.Module]) -> TargetSums:
        """The sums without the sample's share. A refit looks far better on data that it was fitted to."""
        ((source, names),) = target.harm_inputs().items()
        wanted = {source: set(names) - GRADIENT_STATISTICS}
        with estimating(self.model), accumulating(wanted, self.processes) as own:
            list(self._run(other_blocks))
        rest = {name: sums[name] - total for name, total in own[source.name].items()}
        return rest if rest["tokens"].all() else sums

    def _run(self, replayed: Sequence[nn.Module]) -> Iterator[Tensor]:
        """Each batch's prediction. The blocks that are `replayed` only return what they did before."""
        for batch, outputs in zip(self.batches, self.outputs, strict=True):
            with contextlib.ExitStack() as replays:
                for block in outputs.keys() & replayed:
                    replays.enter_context(replaced_forward(block, functools.partial(copy_of, outputs[block])))
                changed, _ = prediction(self.model, batch)
            yield changed


def _divergence(reference: Tensor, changed: Tensor, is_logits: bool) -> Tensor:
    """The sum of the KL divergences, or else of half the squared errors, and the number of predictions."""
    before, after = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (reference, changed))
    total = 0.0
    for old, new in zip(before.split(_ROWS), after.split(_ROWS), strict=True):
        if is_logits:
            log_p, log_q = old.float().log_softmax(-1), new.float().log_softmax(-1)
            # Adding q - p, which sums to zero, cancels the rounding errors that would drown a small divergence.
            p, step = log_p.exp(), torch.where(log_p.isneginf(), 0, log_q - log_p)
            gain = torch.where((step < 1) & (p > 0), p * step.expm1(), log_q.exp() - p)
            total += float((gain - p * step).sum())
        else:
            total += float((old.float() - new.float()).square().sum()) / 2
    return torch.tensor([total, len(before)], dtype=torch.float64)


def _windows(model: nn.Module, samples: Sequence[Batch], rng: random.Random) -> Iterator[Tensor]:
    for number in range(min(_TOKENS, sum(sample.tokens for sample in samples)) // _WINDOW or 1):
        ids = samples[number % len(samples)].inputs["input_ids"][0]
        start = rng.randrange(max(len(ids) - _WINDOW, 1))
        yield _with_start_token(model, ids, ids[start : start + _WINDOW])


def _whole_samples(samples: Sequence[Batch]) -> Iterator[Inputs]:
    """At most a quarter of them, so that the rest can stand for all."""
    tokens = 0
    for count, sample in enumerate(itertools.islice(_in_runs(samples), math.ceil(len(samples) / 4)), start=1):
        yield sample.inputs
        tokens += sample.tokens
        if tokens >= _MOST_TOKENS or (count >= _FEWEST_SAMPLES and (tokens >= _TOKENS or not tokens)):
            return


def _in_runs(samples: Sequence[Batch]) -> Iterator[Batch]:
    """The samples, each followed by a few others of its shape."""
    left = collections.defaultdict(list)
    for sample in reversed(samples):
        left[shapes_of(sample)].append(sample)
    for sample in samples:
        alike = left[shapes_of(sample)]
        count = min(_SAMPLES_OF_A_SHAPE, math.ceil(_TOKENS_OF_A_SHAPE / max(sample.tokens, 1)), len(alike))
        yield from (alike.pop() for _ in range(count))


def _with_start_token(model: nn.Module, text: Tensor, window: Tensor) -> Tensor:
    """A window starts as its text does, if that is with the model's BOS token."""
    config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
    starts_with_bos = int(text[0]) == getattr(config, "bos_token_id", None)
    return torch.cat([text[:1], window[1:]]) if starts_with_bos else window
