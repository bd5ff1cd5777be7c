"""Peak memory and time of `hf-prune prune --low-memory` on a random mixture of experts of 8.6 GB."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from reference_setting import GRANITE, machine
from safetensors.torch import save_file

#: Laguna-XS.2's layer of experts, five times.
_SHAPE = {"hidden_size": 2048, "num_experts": 256, "moe_intermediate_size": 512, "num_experts_per_tok": 8}
_ATTENTION = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}


def write_random_model(folder: Path, layers: int) -> int:
    """A Qwen3-MoE as that family is published, with a tensor for each expert, written a few at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    settings = {"vocab_size": len(tokenizer), "num_hidden_layers": layers, "architectures": ["Qwen3MoeForCausalLM"]}
    config = transformers.Qwen3MoeConfig(**_SHAPE, **_ATTENTION, **settings, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in transformers.Qwen3MoeForCausalLM(config).state_dict().items()}
    noise = (torch.randn(2**27) * 0.02).bfloat16()

    def draw(shape: torch.Size) -> torch.Tensor:
        start = int(torch.randint(len(noise) - shape.numel(), ()))
        return noise[start : start + shape.numel()].view(shape).clone() if shape[1:] else torch.ones(shape).bfloat16()

    places: dict[str, str] = {}
    for number, (name, shape) in enumerate(shapes.items()):
        if ".experts." in name:
            block, _, kind = name.rpartition(".")
            parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            matrix = torch.Size((shape[1] // len(parts), shape[2]))
            tensors = {f"{block}.{e}.{part}.weight": draw(matrix) for e in range(shape[0]) for part in parts}
        else:
            tensors = {name: draw(shape)}
        save_file(tensors, folder / f"part-{number}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(tensors, f"part-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return sum(2 * shape.numel() for shape in shapes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="with room for four times the model; default: the temporary one")
    parser.add_argument("--layers", type=int, default=5)
    parser.add_argument("--samples", type=int, nargs="+", default=[2, 6], help="chunks of 512 tokens, for each run")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.folder) as work:
        size = write_random_model(Path(work), args.layers)
        for samples in args.samples:
            command = ["prune", work, "--sparsity", "0.25", "--calibration", "python", "--device", "cpu"]
            command += ["--set", "refit=false"]
            files = ["--low-memory", f"{work}/copy", "--output", f"{work}/out", "--overwrite"]
            entry = "import sys; from hf_prune.cli.main import main; sys.exit(main())"
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-c", entry, *command, *files, "--set", f"calibration_samples={samples}"], check=True
            )
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
            print(
                f"{size / 1e9:.2f} GB, {512 * samples} tokens: {time.perf_counter() - start:.0f} s, and a peak of "
                f"{peak / 1e9:.2f} GB resident so far, mapped files included",
                flush=True,
            )


if __name__ == "__main__":
    main()
