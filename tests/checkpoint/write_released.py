"""Write tiny checkpoints of a format into a folder. Run it with the release that fixes that format: VERSION FOLDER."""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import hf_prune

IDS = torch.arange(96).view(4, 24) * 7 % 16
SIZES = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
HEADS = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
UNITS = {"method": "fisher", "sparsity": 0.4, "group_size": 1}
CASES = {
    1: {
        "experts": ("granitemoe", UNITS),
        "units": ("llama", UNITS),
        "bitmasks": ("llama", {"method": "magnitude", "sparsity": 0.6, "layout": "compact"}),
        "gates": ("llama", {"method": "gate", "sparsity": 0.5}),
    },
    2: {
        "counts": ("granitemoe", {"method": "reap", "sparsity": 0.25, "exclude_modules": ["layers.0"]}),
        "children": ("granitemoe", {**UNITS, "routing": "child"}),
    },
    3: {
        "sublayers": ("llama", {"method": "fisher", "flops": 0.5, "group_size": 1}),
        "counters": ("gpt2", {"method": "magnitude", "sparsity": 0.5, "structure": "head"}),
    },
    4: {"packed": ("granitemoe", UNITS)},
}


def build(family, **sizes):
    torch.manual_seed(0)
    experts = {"num_local_experts": 4} if family == "granitemoe" else {}
    sizes = SIZES | experts | sizes
    config = transformers.AutoConfig.for_model(family, intermediate_size=8, initializer_range=0.3, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def write(version, root):
    for name, (family, settings) in CASES[version].items():
        model = build(
            family, **{3: HEADS, 4: {"hidden_size": 32, "vocab_size": 32, "num_hidden_layers": 1}}.get(version, {})
        )
        config, folder = hf_prune.PruningConfig.from_dict(settings), root / name
        if name in ("experts", "sublayers"):
            model.save_pretrained(folder / "unpruned")
            hf_prune.calibrate(model, config, IDS).save_pretrained(folder)
        hf_prune.apply_pruning(model, config, IDS)
        (hf_prune.quantize(model, "int4") if version == 4 else model).save_pretrained(folder)
        config.save_pretrained(folder)
        save_file({"logits": model(IDS[:1]).logits.detach()}, folder / "expected.safetensors")
    for file in root.rglob("generation_config.json"):
        file.unlink()


if __name__ == "__main__":
    write(int(sys.argv[1]), Path(sys.argv[2]))
