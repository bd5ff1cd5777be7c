"""Keeping a model whose vocabulary was trimmed together with its tokenizer."""

from transformers import PreTrainedTokenizerBase

from .errors import PruningError
from .state import Field

#: The name of the structure, and the `kind` of its target in a record.
VOCABULARY = "vocabulary"
#: Set on a model that was trimmed in memory. The files where it was loaded from hold the old tokenizer.
TRIMMED_TOKENIZER = Field[PreTrainedTokenizerBase]("trimmed_tokenizer")
#: The key, in a tokenizer's config and in the record's calibration, of a digest that tells one trimming from another.
DIGEST_KEY = "trimmed_vocabulary"


def trimming_digest(model_or_config: object) -> str | None:
    """Models with the same one have the same token ids. None if the vocabulary was never trimmed."""
    record = getattr(getattr(model_or_config, "config", model_or_config), "hf_prune", None) or {}
    return next((step[DIGEST_KEY] for step in reversed(record.get("calibration", ())) if DIGEST_KEY in step), None)


def trimmed_size(model: object) -> int | None:
    """The number of tokens that the model has left. None if its vocabulary was never trimmed."""
    return len(model.get_input_embeddings().weight) if trimming_digest(model) else None  # type: ignore[attr-defined]


def check_tokenizer(model: object, tokenizer: object) -> None:
    """Refuse a tokenizer whose ids are not the model's, because only one was trimmed, or each in its own way."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase) or not hasattr(model, "config"):
        return
    size, digest = trimmed_size(model), tokenizer.init_kwargs.get(DIGEST_KEY)
    if size and (digest != trimming_digest(model) if digest else len(tokenizer) > size):
        raise PruningError(
            f"This model's vocabulary was trimmed to {size:,} tokens, and this tokenizer of "
            f"{len(tokenizer):,} has other ids. Use the tokenizer that was trimmed with it."
        )
    if digest and not size and getattr(model.config, "vocab_size", None) != len(tokenizer):
        raise PruningError(
            "This tokenizer was trimmed, in place, with another model, and this model has the original ids. Load its "
            "own tokenizer again."
        )
