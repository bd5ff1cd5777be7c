"""Export for llama.cpp, through its own converter and tools."""

import math
import tempfile
from pathlib import Path

import torch
from transformers import PreTrainedModel

from ...data.naming import name_data
from ...data.sources import DEFAULT_MIX
from ...record.history import new_record
from ...support.errors import PruningError
from ..agreement import Agreement
from ..samples import SENTENCES
from .conversion import Conversion, checked_types, load_convertible, needs_importance, uses_importance
from .running import Predictions, continuation
from .texts import ChunkedText
from .tools import LlamaCpp

FILE_NAME = "model.gguf"
#: The chunks of text for an importance matrix.
IMPORTANCE_SAMPLES = 64
_CHECK_SAMPLES, _CHECK_LENGTH = 4, 96
#: The share of the probability that may move in the 16-bit file. Rounding moves about a fiftieth.
_MOST_MOVED = 0.1
_PROMPT = "The capital of France is"


@torch.no_grad()
def export(name: str, folder: Path, quantize: str | None, check_data: object, calibration: object) -> str:
    tools = LlamaCpp()
    kind = checked_types(tools, [quantize])[0] if quantize else None
    model, tokenizer = load_convertible(name)
    calibration = _importance_data(model, kind, calibration)
    importance = ChunkedText.drawn(model, tokenizer, calibration, IMPORTANCE_SAMPLES) if calibration else None
    made_up = [" ".join(SENTENCES[start:] + SENTENCES[:start]) for start in range(_CHECK_SAMPLES)]
    text = ChunkedText.drawn(model, tokenizer, check_data or made_up, _CHECK_SAMPLES, _CHECK_LENGTH)
    findings = [f"Checked in llama.cpp against the model, on {'the check data' if check_data else 'made-up text'}."]
    with tempfile.TemporaryDirectory(dir=folder) as work:
        conversion = Conversion(tools, name, Path(work), importance)
        file = conversion.file
        ids, found = Predictions(tools, file, text, "converted").read()
        expected = _log_probabilities(model, ids, tokenizer("").input_ids[:1] == [tokenizer.bos_token_id])
        del model
        if not (agreement := _agreement(expected, found)).is_within(_MOST_MOVED, 0):
            raise PruningError(
                f"llama.cpp does not run this model as transformers does. In 16 bits it gave {agreement}."
            )
        findings.append(f"16 bits: {agreement}.")
        if kind:
            file = conversion.quantized(kind)
            agreement = _agreement(expected, Predictions(tools, file, text, "quantized").read()[1])
            if not math.isfinite(agreement.moved_probability):
                raise PruningError(f"In {kind} the model predicts NaN. Try a type with more bits.")
            findings += [f"{kind}: {agreement}.", *_notes(conversion, kind)]
        findings.append(f"It continues {_PROMPT!r} with {continuation(tools, file, _PROMPT, text.length)!r}.")
        file.rename(folder / FILE_NAME)
    return "\n".join(findings)


def _importance_data(model: PreTrainedModel, kind: str | None, given: object) -> object:
    """A checkpoint holds none of its calibration data, so only the default mix can be found again."""
    if kind is None or not uses_importance(kind):
        if given:
            raise PruningError(f"{kind or 'A 16-bit file'} takes no importance matrix, so --calibration has no use.")
        return None
    steps = new_record(model).calibration
    if not given and steps and steps[-1]["sources"] == name_data(DEFAULT_MIX):
        return DEFAULT_MIX
    if not given and needs_importance(kind):
        raise PruningError(f"{kind} needs an importance matrix. Give text like the model's own as --calibration.")
    return given


def _log_probabilities(model: PreTrainedModel, ids: torch.Tensor, has_start_token: bool) -> torch.Tensor:
    """On the chunks and at the places of `Predictions`. llama.cpp puts any start token in each chunk's first place."""
    if has_start_token:
        ids[:, 0] = ids[0, 0]
    return model(ids).logits[:, ids.shape[1] // 2 : -1].float().log_softmax(-1)


def _agreement(expected: torch.Tensor, found: torch.Tensor) -> Agreement:
    agreement, classes = Agreement(), min(expected.shape[-1], found.shape[-1])  # either may pad its vocabulary
    agreement.add(expected[..., :classes], found[..., :classes], is_logits=True)
    return agreement


def _notes(conversion: Conversion, kind: str) -> list[str]:
    notes = []
    if uses_importance(kind) and conversion.calibration is None:
        notes.append("It has no importance matrix. With --calibration it would have one, and do less harm.")
    if conversion.fallbacks:
        notes.append(
            f"Tensors that took a larger type, because their rows are not whole blocks: {conversion.fallbacks}. "
            "With --quantizer gguf, pruning adds none to those of the original."
        )
    return notes
