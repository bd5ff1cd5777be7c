"""Texts that may be too long for the model, in as many samples as they need."""

from transformers import BatchEncoding

from ...calibration.batches import Inputs
from ...data.encoding import Encoder
from ...data.processors import takes
from ...support.errors import PruningError


def windows(encoder: Encoder, *texts: str, **options: object) -> tuple[BatchEncoding, list[Inputs]]:
    """The tokenizer's output, with each token's place in its text, and the model's inputs for each window."""
    tokenizer = encoder.tokenizer
    if not tokenizer.is_fast:
        raise PruningError(f"A {type(tokenizer).__name__} cannot say where in a text its tokens lie, which this needs.")
    options = {"truncation": True, "max_length": encoder.length, **options}
    encoded = tokenizer(*texts, **options, return_overflowing_tokens=True, return_offsets_mapping=True)
    names = [name for name in tokenizer.model_input_names if name in encoded and takes(encoder.model, name)]
    return encoded, [{name: encoded[name][window] for name in names} for window in range(len(encoded["input_ids"]))]
