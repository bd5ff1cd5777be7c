"""The harm of weight and unit pruning on a dense language model, with Torch-Pruning as the peer for units."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from reference_setting import calibration_mix, evaluation_chunks, machine, parser
from transformers import AutoModelForCausalLM

from hf_prune import FisherConfig, MagnitudeConfig, PruningConfig, SparseGPTConfig, WandaConfig, apply_pruning
from hf_prune.evaluation import Reference, compare_speed, text_chunks
from hf_prune.support.tables import format_table


def torch_pruning(model: Any, ids: torch.Tensor, taylor: bool, everywhere: bool) -> None:
    """Remove a quarter of the MLP units with Torch-Pruning (`pip install torch-pruning`)."""
    import torch_pruning as tp

    roots = {layer.mlp.gate_proj for layer in model.model.layers} | {layer.mlp.up_proj for layer in model.model.layers}
    pruner = tp.pruner.BasePruner(
        model,
        example_inputs=ids[:1, :8],
        importance=tp.importance.GroupTaylorImportance() if taylor else tp.importance.GroupMagnitudeImportance(),
        pruning_ratio=0.25,
        global_pruning=everywhere,
        ignored_layers=[
            m for m in model.modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding) and m not in roots
        ],
        output_transform=lambda output: output.logits,
    )
    if taylor:
        for batch in ids.split(2):
            model(batch, labels=batch).loss.backward()
    pruner.step()
    model.zero_grad()


def main() -> None:
    arguments = parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments.add_argument("part", choices=["weights", "units"])
    arguments.add_argument("--samples", type=int, default=16, help="calibration chunks of 512 tokens")
    arguments.add_argument("--only", nargs="+", help="the names of the rows to run")
    args = arguments.parse_args()
    print(machine())
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    ids = torch.stack(text_chunks(original, calibration_mix(args.data), samples=args.samples))
    chunks = {name: texts[: len(texts) // 4] for name, texts in evaluation_chunks(original, args.data).items()}
    references = {name: Reference(original, texts) for name, texts in chunks.items()}

    def ours(config: PruningConfig) -> Callable[[Any], Any]:
        return partial(apply_pruning, config=config, calibration=ids)

    contenders: dict[str, Callable[[Any], Any]] = {}
    if args.part == "weights":
        for structure in ("weight", "2:4"):
            for method in (MagnitudeConfig, WandaConfig, SparseGPTConfig):
                config = method(sparsity=0.5, structure=structure)
                contenders[f"{config.method}, {structure}"] = ours(config)
        contenders["magnitude, weight, per layer"] = ours(MagnitudeConfig(sparsity=0.5, scope="layer"))
    else:
        contenders["fisher"] = ours(FisherConfig(sparsity=0.25))
        contenders["fisher, no refit"] = ours(FisherConfig(sparsity=0.25, refit=False))
        for name, taylor, everywhere in (
            ("magnitude", False, False),
            ("Taylor", True, False),
            ("Taylor, global", True, True),
        ):
            contenders[f"Torch-Pruning {name}"] = partial(torch_pruning, ids=ids, taylor=taylor, everywhere=everywhere)

    rows = [["unpruned", "", f"{references['WikiText'].perplexity:.1f}", f"{original.num_parameters():,}", ""]]
    timed = {"unpruned": original}
    for name, prune in contenders.items():
        if args.only and name not in args.only:
            continue
        model, start = copy.deepcopy(original), time.perf_counter()
        prune(model)
        seconds = time.perf_counter() - start
        results = {domain: reference.compare(model) for domain, reference in references.items()}
        kl, perplexity = statistics.mean(r.kl for r in results.values()), results["WikiText"].perplexity_after
        rows.append([name, f"{kl:.3f}", f"{perplexity:.1f}", f"{model.num_parameters():,}", f"{seconds:.0f}"])
        print(rows[-1], flush=True)
        if name == "fisher":
            timed[name] = model
    print(format_table(["", "mean KL", "WikiText perplexity", "parameters", "seconds"], rows))
    if len(timed) > 1 and not args.only:
        for name, speed in compare_speed(timed, ids[:1], rounds=5).items():
            print(f"{name}: decode {speed.decode:.1f} tokens/s, prefill {speed.prefill:.0f} tokens/s")


if __name__ == "__main__":
    main()
