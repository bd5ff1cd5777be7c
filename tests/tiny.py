"""Tiny real architectures with random weights, and inputs for them."""

import copy

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 260
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "intermediate_size": 40}
_T5 = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
_TWO_STACKS = {
    **{"vocab_size": VOCABULARY, "d_model": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 40},
    **{f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")},
}
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LARGE_WEIGHTS = {"initializer_range": 0.1}
_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1], "num_labels": 5}
FAMILIES = {
    "granitemoe": (
        tf.AutoModelForCausalLM,
        {**_DECODER, "intermediate_size": 24, "num_local_experts": 4, "tie_word_embeddings": True},
    ),
    "qwen3_moe": (tf.AutoModelForCausalLM, {**_DECODER, **_EXPERTS, "head_dim": 16}),
    "laguna": (
        tf.AutoModelForCausalLM,
        {**_DECODER, **_EXPERTS, "num_hidden_layers": 3, "head_dim": 16, "shared_expert_intermediate_size": 16},
    ),
    "llama": (tf.AutoModelForCausalLM, {**_DECODER, "intermediate_size": 48, "tie_word_embeddings": True}),
    "qwen2": (tf.AutoModelForCausalLM, {**_DECODER, "intermediate_size": 48}),
    "qwen3": (tf.AutoModelForCausalLM, {**_DECODER, "intermediate_size": 48, "head_dim": 16}),
    "phi3": (tf.AutoModelForCausalLM, {**_DECODER, "intermediate_size": 48, "pad_token_id": 0, "eos_token_id": 1}),
    "gpt2": (
        tf.AutoModelForCausalLM,
        {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0},
    ),
    "bert": (tf.AutoModelForSequenceClassification, {**_ENCODER, "vocab_size": VOCABULARY, "initializer_range": 0.1}),
    "roberta": (tf.AutoModelForSequenceClassification, {**_ENCODER, "vocab_size": VOCABULARY, **_LARGE_WEIGHTS}),
    "modernbert": (
        tf.AutoModelForSequenceClassification,
        {
            **_ENCODER,
            **_SPECIAL_TOKENS,
            "vocab_size": VOCABULARY,
            "cls_token_id": 1,
            "sep_token_id": 2,
            **_LARGE_WEIGHTS,
        },
    ),
    "distilbert": (
        tf.AutoModelForSequenceClassification,
        {"vocab_size": VOCABULARY, "dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48},
    ),
    "vit": (tf.AutoModelForImageClassification, {**_ENCODER, "image_size": 16, "patch_size": 4}),
    "dinov2": (tf.AutoModelForImageClassification, {**_ENCODER, "image_size": 16, "patch_size": 4, **_LARGE_WEIGHTS}),
    "t5": (tf.AutoModelForSeq2SeqLM, {**_T5, "decoder_start_token_id": 0}),
    "mt5": (tf.AutoModelForSeq2SeqLM, {**_T5, "decoder_start_token_id": 0}),
    "bart": (tf.AutoModelForSeq2SeqLM, {**_TWO_STACKS, "max_position_embeddings": 64, "init_std": 0.1}),
    "whisper": (
        tf.AutoModelForSpeechSeq2Seq,
        {
            **_TWO_STACKS,
            **_SPECIAL_TOKENS,
            **{"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 12, "decoder_start_token_id": 3},
            **{"begin_suppress_tokens": None},
        },
    ),
    "resnet": (tf.AutoModelForImageClassification, _RESNET),
}
MOES = ("granitemoe", "qwen3_moe", "laguna")


def build(family, seed=0, dtype=torch.float32, **changes):
    auto, settings = FAMILIES[family]
    torch.manual_seed(seed)
    model = auto.from_config(tf.AutoConfig.for_model(family, **{**copy.deepcopy(settings), **changes}))
    with torch.no_grad():  # zero biases and routers, and unit norms, would hide a wrong slice
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and (tensor.ndim == 1 or not tensor.any()) and "correction" not in name:
                tensor.add_(torch.rand_like(tensor) * 0.2)
    return model.to(dtype).eval()


def load(family, folder, **options):
    return FAMILIES[family][0].from_pretrained(folder, **options)


def token_ids(rows=8, length=24, seed=0):
    return torch.randint(4, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def inputs(model, rows=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    config = model.config
    if model.main_input_name == "pixel_values":
        side, channels = getattr(config, "image_size", 16), config.num_channels
        batch = {"pixel_values": torch.randn(5 * rows, channels, side, side, generator=generator).to(model.dtype)}
    elif model.main_input_name == "input_features":
        batch = {"input_features": torch.randn(rows, 8, 20, generator=generator).to(model.dtype)}
    else:
        batch = {"input_ids": token_ids(rows, seed=seed)}
    if config.is_encoder_decoder:
        batch["decoder_input_ids"] = token_ids(rows, 10, seed + 1)
    return batch


@torch.no_grad()
def logits(model, rows=2):
    return model(**inputs(model, rows, seed=7)).logits


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def same_state(model, state):
    now = model.state_dict()
    return now.keys() == state.keys() and all(torch.equal(now[name], state[name]) for name in state)


def tokenizer():
    """One token for each byte, so that any text can be read back."""
    vocabulary = {piece: index for index, piece in enumerate(["<pad>", "<s>", "</s>", "<unk>"])}
    vocabulary |= {piece: 4 + index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    result = tf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")
    result.chat_template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    return result
