"""The settings of healing."""

import math
from dataclasses import dataclass

from ..support.checks import Settings, check_integer, check_number
from ..support.errors import PruningError

_SAMPLES = 256
#: With `minutes`, so many samples are drawn for each minute, and at most so many in all.
_CHUNKS_A_MINUTE, _MOST_CHUNKS = 256, 8192
_MEDIA_A_MINUTE, _MOST_MEDIA = 64, 2048


@dataclass(kw_only=True)
class HealConfig(Settings):
    """Settings for `heal`.

    Args:
        minutes: How long to heal, the teacher's work included. Default: as long as `epochs` take.
        samples: How many chunks of text, images or clips to draw. A few of each source are held out. Default: 256,
            or more for many `minutes`.
        length: Tokens in each chunk.
        batch_size: Samples in each step. Default: about 512 tokens, 4 images or one clip.
        epochs: Passes over the samples. Default: one, or as many as fit in `minutes`.
        rank: Train LoRA adapters of this rank. Default: all kept weights where they fit in memory, else rank 16.
        learning_rate: The peak, for weights with a deviation of 0.02. Each layer's is scaled to its own. Default:
            5e-4 for adapters, and 0.03 over the hidden size for all weights.
        seed: Same seed, same result, unless `minutes` ends the training.
    """

    minutes: float | None = None
    samples: int | None = None
    length: int = 256
    batch_size: int | None = None
    epochs: int | None = None
    rank: int | None = None
    learning_rate: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self.length, self.seed = check_integer("length", self.length, 2), check_integer("seed", self.seed, 0)
        for name, minimum in (("samples", 2), ("batch_size", 1), ("epochs", 1), ("rank", 1)):
            if getattr(self, name) is not None:
                setattr(self, name, check_integer(name, getattr(self, name), minimum))
        for name in ("minutes", "learning_rate"):
            if getattr(self, name) is not None:
                setattr(self, name, check_number(name, getattr(self, name), 0))
        if self.minutes == 0:
            raise PruningError("minutes must be more than 0.")

    def samples_to_draw(self, is_media: bool) -> int:
        rate, most = (_MEDIA_A_MINUTE, _MOST_MEDIA) if is_media else (_CHUNKS_A_MINUTE, _MOST_CHUNKS)
        return self.samples or min(max(round(rate * (self.minutes or 0)), _SAMPLES), most)

    @property
    def seconds(self) -> float:
        return 60 * self.minutes if self.minutes else math.inf

    @property
    def most_epochs(self) -> float:
        return self.epochs or (math.inf if self.minutes else 1)
