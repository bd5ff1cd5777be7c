"""Running a GGUF file in llama.cpp: its predictions, its KL from another file's, and a sample of its text."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...support.errors import PruningError
from .texts import ChunkedText
from .tools import COMPLETION, PERPLEXITY, LlamaCpp

#: A file of predictions starts with "_logits_", and the numbers of tokens in a chunk, of classes and of chunks.
_MARK_BYTES, _HEADER_BYTES = 8, 20
_NEW_TOKENS = 16
#: On a busy machine, recent builds can end before they have printed their last lines.
_ATTEMPTS = 5


class Predictions:
    """What a file predicts on the second half of each chunk of a text. They are kept beside it, under `name`."""

    def __init__(self, tools: LlamaCpp, file: Path, text: ChunkedText, name: str) -> None:
        self.tools, self.text, self.path = tools, text, file.with_name(f"{name}.logits").resolve()
        if not self.path.exists():
            tools.run_model(PERPLEXITY, file, *text.arguments(file.parent), "--kl-divergence-base", self.path)

    def read(self) -> tuple[Tensor, Tensor]:
        """The token ids, [chunks, length], and the log-probabilities from the middle to the last but one."""
        length, classes, chunks = np.fromfile(self.path, np.int32, 3, offset=_MARK_BYTES).tolist()
        ids = np.fromfile(self.path, np.int32, chunks * length, offset=_HEADER_BYTES).reshape(chunks, length)
        row = [("scale", np.float32), ("lowest", np.float32), ("steps", np.uint16, classes + classes % 2)]
        rows = np.fromfile(self.path, row, offset=_HEADER_BYTES + ids.nbytes).reshape(chunks, -1)
        log_p = rows["lowest"][..., None] + rows["scale"][..., None] * rows["steps"][..., :classes]
        return torch.from_numpy(ids).long(), torch.from_numpy(log_p)

    def divergence(self, file: Path) -> tuple[float, float]:
        """By llama.cpp's own tool: the mean KL(these || the file's), in nats per token, and its standard error."""
        arguments = *self.text.arguments(file.parent), "--kl-divergence-base", self.path, "--kl-divergence"
        for _ in range(_ATTEMPTS):
            result = self.tools.run_model(PERPLEXITY, file, *arguments)
            if found := re.search(r"Mean +KLD: +(-?[\d.]+) ± +([\d.]+)", result.stdout + result.stderr):
                return float(found[1]), float(found[2])
        raise PruningError(f"llama.cpp gave no KL for {file.name}. It needs 100 predictions, and none of them NaN.")


def continuation(tools: LlamaCpp, file: Path, prompt: str, context: int) -> str:
    """The likeliest next few tokens."""
    options = "-n", _NEW_TOKENS, "-c", context, "--temp", 0, "-no-cnv", "--no-display-prompt"
    return tools.run_model(COMPLETION, file, "-p", prompt, *options).stdout.rstrip()
