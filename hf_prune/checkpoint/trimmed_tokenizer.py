"""Making a tokenizer with fewer tokens, and telling the files that it outdates."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..structures.tokenizer_rules import TokenizerRules
from ..support.cache import digest
from ..support.errors import PruningError
from ..support.trimmed import DIGEST_KEY

#: Files that list tokens or ids, and that a fast tokenizer's own save does not replace.
_VOCABULARY_FILES = (
    *("vocab.txt", "vocab.json", "merges.txt", "unigram.json", "added_tokens.json", "special_tokens_map.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", "tekken.json"),
)


def with_tokens(tokenizer: PreTrainedTokenizerBase, kept: Sequence[int]) -> PreTrainedTokenizerBase:
    """A new tokenizer with only these tokens. It is saved and loaded, to see that its class fixes no id in code."""
    rules = TokenizerRules(tokenizer)
    problem = f"Cannot trim the vocabulary of a {type(tokenizer).__name__}"
    with tempfile.TemporaryDirectory() as folder:
        try:
            tokenizer.save_pretrained(folder)
            for file in stale_files(Path(folder), tokenizer):
                file.unlink()
            Path(folder, "tokenizer.json").write_text(rules.trimmed(kept), encoding="utf-8")
            trimmed = type(tokenizer).from_pretrained(folder)
        except Exception as error:  # each class raises what it likes, and the tokenizers library a bare Exception
            raise PruningError(f"{problem}: it does not load with fewer tokens ({error}).") from error
    settings = {key: value for key, value in vars(tokenizer).items() if isinstance(value, str | bool)}
    vars(trimmed).update({key: value for key, value in settings.items() if key not in tokenizer.vocab_files_names})
    new_ids = {old: new for new, old in enumerate(kept)}
    vocabulary = {piece: new_ids[old] for piece, old in tokenizer.get_vocab().items() if old in new_ids}
    texts = [tokenizer.decode(kept[start : start + 2]) for start in range(0, len(kept), len(kept) // 256 + 1)]
    texts += ["", "\U0010fffd"]  # the special tokens alone, and a character that no vocabulary has
    old, new = (one(texts, texts, verbose=False)["input_ids"] for one in (tokenizer, trimmed))
    expected = ([new_ids.get(index) for index in ids] for ids in old)
    if trimmed.get_vocab() != vocabulary or any(None not in a and a != b for a, b in zip(expected, new, strict=True)):
        raise PruningError(f"{problem}: once saved and loaded, it would give other ids than the model expects.")
    trimmed.init_kwargs[DIGEST_KEY] = digest(sorted(vocabulary, key=vocabulary.__getitem__))
    return trimmed


def stale_files(folder: Path, tokenizer: PreTrainedTokenizerBase) -> list[Path]:
    """The files in the folder that would contradict a trimmed tokenizer.json."""
    names = {*_VOCABULARY_FILES, *tokenizer.vocab_files_names.values()} - {"tokenizer.json", "tokenizer_config.json"}
    return [folder / name for name in sorted(names) if (folder / name).is_file()]
