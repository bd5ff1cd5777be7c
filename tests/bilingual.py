"""Small tokenizers of each kind, for two made-up languages: one in Latin letters and one in Cyrillic."""

import functools
import random

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests import tiny

KINDS = ("unigram", "wordpiece", "byte_level", "byte_fallback")
_LATIN, _CYRILLIC = ("bdklmnprst", "aeiou"), ("бгджзлмпфш", "аиуыя")
LETTERS = "".join(_LATIN + _CYRILLIC)


def _words(alphabet):
    rng = random.Random(0)
    return ["".join(rng.choice(part) for part in alphabet * rng.randint(1, 3)) for _ in range(150)]


def sentences(alphabet, count, seed):
    rng, words = random.Random(seed), _words(alphabet)
    weights = [1 / (rank + 3) for rank in range(len(words))]
    return [" ".join(rng.choices(words, weights, k=8)) + "." for _ in range(count)]


LATIN, MORE_LATIN, CYRILLIC = sentences(_LATIN, 120, 1), sentences(_LATIN, 100, 2), sentences(_CYRILLIC, 30, 3)


@functools.cache
def _merged(byte_level):
    """A vocabulary and its merges. The library's trainers break ties at random, so this one is spelt out."""
    split = pre_tokenizers.ByteLevel(add_prefix_space=False) if byte_level else pre_tokenizers.Metaspace()
    pairs = zip(_words(_LATIN), _words(_CYRILLIC), strict=True)
    words = [piece for pair in pairs for piece, _ in split.pre_tokenize_str(" " + " ".join(pair))]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) if byte_level else list("▁." + LETTERS)
    merges = {}
    for word in words:
        chunks = [word[0], *(word[start : start + 2] for start in range(1, len(word), 2))]
        merges |= dict.fromkeys(tuple(chunk) for chunk in chunks if len(chunk) == 2)
        merges |= dict.fromkeys(("".join(chunks[:end]), chunks[end]) for end in range(1, len(chunks)))
    return list(dict.fromkeys([*pieces, *map("".join, merges)])), list(merges)


def tokenizer(kind):
    """Special tokens lie at the start, in the middle and at the end, so that ids must move."""
    pieces, merges = _merged(kind == "byte_level")
    if kind == "unigram":
        scored = [(piece, -3 - index / 100) for index, piece in enumerate(pieces)]
        return tf.XLMRobertaTokenizer([*((name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")), *scored])
    if kind == "wordpiece":
        words = [piece[1:] if piece[0] == "▁" else f"##{piece}" for piece in pieces[1:]]
        names = ["[PAD]", "[unused0]", "[UNK]", ".", *LETTERS, *words[:200], "[CLS]", "[SEP]", *words[200:], "[MASK]"]
        return tf.BertTokenizer({name: index for index, name in enumerate(dict.fromkeys(names))}, do_lower_case=False)
    if kind == "byte_level":
        names = [*pieces, "<|endoftext|>"]
        result = tf.GPT2Tokenizer({name: index for index, name in enumerate(names)}, merges, pad_token="<|endoftext|>")
        result.add_tokens(["<tool>"])
        return result
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), *pieces, "<unk>"]
    core = Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, merges, unk_token="<unk>", byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    core.add_special_tokens(["<s>", "</s>", "<pad>"])
    start = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", core.token_to_id("<s>"))])
    core.post_processor = processors.Sequence([start])
    core.enable_padding(pad_id=core.token_to_id("<pad>"), pad_token="<pad>")
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>")


def pair(family, kind, auto=None, **changes):
    """A model and its tokenizer. The model has a few spare rows, as many real ones do."""
    own = tokenizer(kind)
    ids = {f"{name}_token_id": getattr(own, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    model = tiny.build(family, **{"vocab_size": len(own) + 5, **ids, **changes})
    if auto:
        model = auto.from_config(model.config).eval()
        for tensor in model.state_dict().values():
            tensor.add_(0.1 * torch.rand_like(tensor))  # zero biases would hide a wrong slice
    return model, own
