"""Keeping a model whose vocabulary was trimmed together with its tokenizer."""

from transformers import PreTrainedTokenizerBase

from .errors import PruningError
from .state import Field

#: The name of the structure, and the `kind` of its target in a record.
VOCABULARY = "vocabulary"
#: Set on a model that was trimmed in memory. The files where it was loaded from hold the old tokenizer.
TRIMMED_TOKENIZER = Field[PreTrainedTokenizerBase]("trimmed_tokenizer")


def is_trimmed(config: object) -> bool:
    record = getattr(config, "hf_prune", None) or {}
    return any(target["kind"] == VOCABULARY for target in record.get("targets", {}).values())


def trimmed_size(model: object) -> int | None:
    """The number of tokens that the model has left. None if its vocabulary was never trimmed."""
    if is_trimmed(getattr(model, "config", None)):
        return len(model.get_input_embeddings().weight)  # type: ignore[attr-defined]
    return None


def check_tokenizer(model: object, tokenizer: object) -> None:
    """Refuse the tokenizer that a trimmed model had before."""
    if isinstance(tokenizer, PreTrainedTokenizerBase) and (size := trimmed_size(model)) and len(tokenizer) > size:
        raise PruningError(
            f"This model's vocabulary was trimmed to {size:,} tokens, and the tokenizer has {len(tokenizer):,}. "
            "Use the tokenizer that was trimmed with it."
        )
