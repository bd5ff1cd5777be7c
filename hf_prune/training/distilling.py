"""The training loop of healing. Its schedule follows the clock or the data, whichever runs out first."""

import collections
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from ..runtime.running import keeping_random_state
from .heal_config import HealConfig
from .students import Student
from .teacher import Teacher

_WARM_UP = 0.04
#: Each loss counts against its mean over so many batches.
_RECENT = 32
#: Hidden states say far more about an input than a prediction does.
_HIDDEN_WEIGHT = 4
#: In effect every step is normalised, for a few tokens have huge gradients.
_MOST_GRADIENT_NORM = 0.01


@dataclass
class Work:
    """What was trained on. A sample counts once for each pass."""

    samples: int = 0
    tokens: int = 0


def distil(model: PreTrainedModel, student: Student, teacher: Teacher, config: HealConfig, seconds: float) -> Work:
    """Train the student for at most so many seconds, and at least one step. The model stays as it was."""
    peak = student.default_learning_rate if config.learning_rate is None else config.learning_rate
    most_samples = config.most_epochs * sum(len(batch.indices) for batch in teacher.training)
    start, work, progress = time.monotonic(), Work(), 0.0
    recent: collections.deque[Tensor] = collections.deque(maxlen=_RECENT)
    with keeping_random_state():
        torch.manual_seed(config.seed)
        with student.learning() as trained, torch.enable_grad():
            groups = [
                {"params": [parameter for parameter, own in trained.items() if own == factor], "factor": factor}
                for factor in dict.fromkeys(trained.values())
            ]
            optimizer = torch.optim.Adam(groups, betas=(0.8, 0.98), eps=1e-12, fused=True)
            bar = logging.tqdm(total=100, desc="Healing", unit="%")
            for step in teacher.steps():
                for batch in step:
                    loss = _balanced(teacher.losses(model, batch), recent)
                    (loss * (batch.tokens or len(batch.indices))).backward()
                    work.samples, work.tokens = work.samples + len(batch.indices), work.tokens + batch.tokens
                earlier = progress
                progress = min(max(work.samples / most_samples, (time.monotonic() - start) / seconds), 1)
                for group in optimizer.param_groups:
                    group["lr"] = peak * group["factor"] * min(progress / _WARM_UP, 1 - earlier)
                nn.utils.clip_grad_norm_(list(trained), _MOST_GRADIENT_NORM)
                optimizer.step()
                optimizer.zero_grad()
                student.after_step()
                bar.update(int(100 * progress) - int(100 * earlier))
                if progress == 1:
                    break
            bar.close()
    return work


def _balanced(losses: Tensor, recent: collections.deque[Tensor]) -> Tensor:
    """The prediction's loss plus any on hidden states, each over its recent mean, so that their units do not matter."""
    recent.append(losses.detach())
    relative = losses / torch.stack(list(recent)).mean(0).clamp(min=1e-12)
    return relative[0] + _HIDDEN_WEIGHT * relative[1:].sum()
