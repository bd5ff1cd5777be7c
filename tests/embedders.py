"""A tiny sentence-transformers model."""

import torch

from tests import tiny

SENTENCES = [f"Sentence {n} is about {'a fox, ' * (n % 5)}and {n * n} dogs." for n in range(24)]


def build(folder, pooling="mean", dense=True, include_prompt=True, layers=2, **options):
    """Saves the inner model in the folder, and returns the whole one."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    for part in (tiny.build("bert", num_attention_heads=4, num_hidden_layers=layers).base_model, tokenizer):
        part.save_pretrained(folder)
    torch.manual_seed(0)
    parts = [modules.Transformer(str(folder), max_seq_length=30), modules.Pooling(32, pooling, include_prompt)]
    parts += [modules.Dense(32, 12), modules.Dropout(0.5), modules.Normalize()] if dense else []
    return SentenceTransformer(modules=parts, device="cpu", **options)
