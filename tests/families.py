"""Every family of mixtures of experts in the installed transformers, found from its source and built tiny."""

import copy
import functools
import importlib
import re
from pathlib import Path

import torch
import transformers as tf

from tests import tiny

_HAS_EXPERTS = re.compile(r"^@use_experts_implementation|self\.experts = |^class \w+MoE\(", re.MULTILINE)
_HEADS = (
    "ThinkerForConditionalGeneration",
    "ForConditionalGeneration",
    "ForCausalLM",
    "ForBlockDiffusion",
    "ForTokenClassification",
    "Backbone",
)
EXPERTS, WIDTH = 8, 24
#: A tiny value for every key whose whole name matches. The first match counts.
_SIZES = {
    r"(num_(local_|routed_)?|n_routed_|moe_num_)experts": EXPERTS,
    r"num_experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k|n_group|zero_expert_num": 2,
    r"topk_group": 1,
    r"moe_intermediate_size|expert_ffn_hidden_size|intermediate_size|d_ff|\w+coder_ffn_dim|ffn_hidden_size": WIDTH,
    r"\w*intermediate_size\w*|mlp_dim|share_expert_dim|(projector|merged|downsample)_hidden_size": 40,
    r"(out_|moe_|router_|text_)?hidden_size|d_model|embed_dim|moe_latent_size|\w+_(in|out)put_dim": 32,
    r"projection_dim|adapter_out_dim": 32,
    r"num_(hidden_|decoder_)?layers|n_layers|depth|\w+coder_layers": 2,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"(\w+_)?(num|n)_(\w+_)?heads|\w+_attention_heads": 2,
    r"qk_(no|ro)pe_head_dim": 8,
    r"\w*head_dim|d_kv|kv_channels|\w+_rank|\w+_d_state|ssm_state_size|\w*chunk_size": 16,
    r"\w*vocab_size\w*": tiny.VOCABULARY,
    r"num_position_embeddings|max_position_embeddings|max_seq_len": 64,
}
_DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_MROPE = {"rope_type": "default", "rope_theta": 1e4}
_SWIN = {"depths": [2, 2], "num_heads": [2, 4], "image_size": 32, "patch_size": 2, "window_size": 4}
#: What these rules get wrong, by the type of the config or sub-config.
_SETTINGS = {
    **dict.fromkeys(("swin", "swinv2", "donut-swin"), _SWIN),
    **{
        f"{family}_text": {"rope_parameters": {**_MROPE, "mrope_section": [2, 1, 1]}}
        for family in ("qwen2_vl", "qwen2_5_vl", "glm4v")
    },
    "bailing_hybrid": {"n_group": 2},
    "bamba": {"attn_layer_indices": [0]},
    "beam": _DENSE_THEN_SPARSE,
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_sam_vision_model": {"output_channels": 8, "downsample_channels": [8, 32]},
    "deepseek_ocr2_text": _DENSE_THEN_SPARSE,
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 32},
    "dots3_note_vision_encoder": {**_DENSE_THEN_SPARSE, "per_layer_config": {}, "adapter_in_dim": 32},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [WIDTH, 16],
        "rope_parameters": {**_MROPE, "mrope_section": [3, 3, 2]},
    },
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": {"enable_moe_block": True, "hidden_size_per_layer_input": 8},
    "esm": {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "mask_token_id": 3},
    "gemma3n_text": {"num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2},
    "glm4v_moe_text": {"rope_parameters": {**_MROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "glm5_next_text": _DENSE_THEN_SPARSE,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 16},
    "hy_v4_vl_text": {"rope_parameters": {**_MROPE, "mrope_section": [2, 1, 1]}},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "ministral": {"head_dim": 8},
    "mistral4": {"head_dim": 16},
    "muse_spark_audio": {"num_hidden_layers": 1, "patch_sizes": [4], "hidden_sizes": [8], "depths": [1]},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"n_groups": 1, "moe_latent_size": 16},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "step3p5": {**_DENSE_THEN_SPARSE, "sliding_window": 8},
    "switch_transformers": {
        "decoder_start_token_id": 0,
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
    },
    "unlimited_ocr_sam_vision_model": {"output_channels": 8, "downsample_channels": [8, 32]},
    "vitpose_backbone": {"part_features": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def family_names():
    files = Path(tf.__file__).parent.glob("models/*/modeling_*.py")
    return sorted({file.parent.name for file in files if _HAS_EXPERTS.search(file.read_text(encoding="utf-8"))})


def installed(*names):
    """Those of the families that this version of transformers has."""
    return [name for name in names if hasattr(tf.models, name)]


def model_class(family):
    """The family's largest model: the multimodal one, if it has one."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return next(getattr(module, name) for head in _HEADS for name in sorted(module.__all__) if name.endswith(head))


def tiny_settings(default, more_sizes=None):
    """Only what is set here reaches the config, so it derives its lists for each layer afresh."""
    settings, sizes = {}, [*(more_sizes or {}).items(), *_SIZES.items()]
    for key, value in vars(default).items():
        if isinstance(value, tf.PreTrainedConfig):
            settings[key] = {"model_type": value.model_type, **tiny_settings(value, more_sizes)}
        elif re.search(r"token_(id|index)$", key) and type(value) is int and value >= tiny.VOCABULARY:
            settings[key] = 0 if key.startswith("pad") else 3
        elif (type(value) is int and value > 0) or (value is None and re.search("experts|moe_inter", key)):
            size = next((size for pattern, size in sizes if re.fullmatch(pattern, key)), None)
            settings |= {} if size is None else {key: size}
    if "qk_rope_head_dim" in settings:
        settings |= {key: size for key, size in (("head_dim", 8), ("qk_head_dim", 16)) if key in settings}
    return settings | copy.deepcopy(_SETTINGS.get(default.model_type, {}))


@functools.cache
def _config(family):
    config_class = model_class(family).config_class
    config = config_class(**tiny_settings(config_class()))
    with torch.device("meta"):
        assert model_class(family)(copy.deepcopy(config)).num_parameters() < 3e7, f"{family} does not come out tiny"
    return config


def build(family, dtype=torch.float32, **changes):
    """`changes` go to the text config."""
    config = copy.deepcopy(_config(family))
    config.get_text_config().update(changes)
    torch.manual_seed(0)
    model = model_class(family)(config)
    with torch.no_grad():  # large enough for a wrong slice to show
        for name, tensor in model.named_parameters():
            if re.search(r"experts\.|router\.|\.gate\.|latent", name) and not re.search("correction", name):
                tensor.normal_(0, 0.3)
    return (model if dtype == torch.float32 else model.to(dtype)).eval()


def check_builds(family):
    """Raise if the stock tiny model cannot be built, or cannot run on text although it reads text."""
    model = build(family)
    if model.main_input_name == "input_ids":
        model(**tiny.inputs(model, rows=1), use_cache=False)
