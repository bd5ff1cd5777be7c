"""Speed on a GPU beside stock transformers: random weights, no network, contenders in turns."""

import argparse
import copy
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
import triton
from torch import Tensor, nn

from hf_prune import FisherConfig, MagnitudeConfig, Teacher, apply_pruning, heal
from hf_prune.evaluation.speed import median_seconds
from hf_prune.kernels.dispatch import GPU_SWITCH
from hf_prune.runtime.experts import is_experts
from hf_prune.runtime.semi_structured import to_semi_structured
from hf_prune.structures.experts import ExpertAtoms
from hf_prune.support.tables import format_table

Runs = Mapping[str, Callable[[], object]]
TOP_K, WIDTH, GROUP = 8, 512, 64
SHAPES: dict[str, dict[str, Any]] = {
    "granitemoe": {
        **{"hidden_size": 1024, "num_local_experts": 32, "intermediate_size": WIDTH, "num_experts_per_tok": TOP_K},
        **{"num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 49155},
    },
    "laguna": {"num_hidden_layers": 5},  # its defaults are Laguna-XS.2, whose first layer is dense
}
SPARSITIES = {"ours 0%": 0.0, "ours 25%": 0.25, "ours 50%": 0.5}
TOKENS = (1, 8, 32, 128, 500, 1500, 4096)
#: Calls in one timing. They cycle through more weights than the GPU's cache holds.
CALLS = 12
NEW_TOKENS = 16


def build(family: str, dtype: torch.dtype, **changes: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SHAPES[family], **changes})
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def pruned(stock: Any, sparsity: float) -> Any:
    """A copy without this share of each layer's atoms, in groups. Some experts lose far more than others."""
    model = copy.deepcopy(stock)
    for name in [name for name, module in model.named_modules() if is_experts(module)]:
        target = ExpertAtoms(name, model.get_submodule(name))
        scores = torch.rand(len(target.widths), WIDTH // GROUP) + torch.rand(len(target.widths), 1)
        scores[:, 0] = torch.inf
        keep = scores.flatten().argsort().argsort() >= sparsity * scores.numel()
        target.compact(model, keep.repeat_interleave(GROUP))
    return model


def routed(layer: Any, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs for a stock layer. The busiest experts get several times the average share of the tokens."""
    experts, hidden, _ = layer.down_proj.shape
    logits, index = (torch.randn(tokens, experts) + torch.randn(experts) / 2).cuda().topk(TOP_K)
    return torch.randn(tokens, hidden).to(layer.down_proj), index, logits.softmax(-1).to(layer.down_proj)


def graphed(run: Callable[[], object]) -> Callable[[], object]:
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def compare(runs: Runs, rounds: int, scale: float) -> dict[str, str]:
    """The first contender's seconds times `scale`, and how many times as fast each of the others is."""
    median_seconds(runs, 2)
    (first, base), *others = median_seconds(runs, rounds).items()
    return {first: f"{base * scale:.1f}", **{name: f"{base / seconds:.2f}x" for name, seconds in others}}


def show(title: str, rows: Mapping[str, Mapping[str, str]]) -> None:
    names = list(next(iter(rows.values())))
    cells = [[label, *(row.get(name, "-") for name in names)] for label, row in rows.items()]
    print(f"\n{title}\n{format_table(['', *names], cells)}", flush=True)


def call_each(layers: list[Any], inputs: list[Any], implementation: str | None = None) -> None:
    if implementation:
        layers[0].config._experts_implementation = implementation
    for call, arguments in enumerate(inputs):
        layers[call % len(layers)](*arguments)


def expert_layers(family: str, dtype: torch.dtype, rounds: int) -> None:
    model = build(family, dtype, num_hidden_layers=min(CALLS, SHAPES[family]["num_hidden_layers"]))
    stock = list(filter(is_experts, model.modules()))
    ours = {name: list(filter(is_experts, pruned(model, share).modules())) for name, share in SPARSITIES.items()}
    eager, replayed = {}, {}
    for tokens in TOKENS:
        inputs = [routed(stock[0], tokens) for _ in range(CALLS)]
        # batched_mm copies an expert for each choice of each token.
        implementations = ["grouped_mm", "batched_mm"] if tokens <= 32 else ["grouped_mm"]
        runs = {name: partial(call_each, stock, inputs, name) for name in implementations}
        runs |= {name: partial(call_each, layers, inputs) for name, layers in ours.items()}
        eager[f"{tokens} tokens"] = compare(runs, rounds, 1e6 / CALLS)
        if dtype == torch.bfloat16:  # in other dtypes grouped_mm waits for the device, and cannot be captured
            replayed[f"{tokens} tokens"] = compare({n: graphed(run) for n, run in runs.items()}, rounds, 1e6 / CALLS)
    show(f"{family}, a layer of experts, eager: microseconds, and speed-ups", eager)
    if replayed:
        show(f"{family}, a layer of experts, CUDA graph: microseconds, and speed-ups", replayed)


def decoding(models: Mapping[str, Any], batch: int, rounds: int, **options: Any) -> dict[str, str]:
    options |= {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    ids = torch.randint(1, 40000, (batch, 1), device="cuda")
    return compare({name: partial(model.generate, ids, **options) for name, model in models.items()}, rounds, 1e3)


def whole_models(family: str, dtype: torch.dtype, rounds: int) -> None:
    stock = build(family, dtype)
    models = {"stock": stock} | {name: pruned(stock, share) for name, share in SPARSITIES.items()}
    rows = {f"{NEW_TOKENS} new tokens, batch {batch}": decoding(models, batch, min(rounds, 3)) for batch in (1, 8, 32)}
    for tokens in TOKENS[3:]:
        ids = torch.randint(1, 40000, (1, tokens), device="cuda")
        runs = {name: partial(model, ids, logits_to_keep=1) for name, model in models.items()}
        rows[f"prefill of {tokens}"] = compare(runs, rounds, 1e3)
    show(f"{family}, {stock.config.num_hidden_layers} layers, eager: milliseconds, and speed-ups", rows)


def static_cache(family: str, dtype: torch.dtype, rounds: int) -> None:
    stock = build(family, dtype)
    models = {"stock": stock, "ours 25%": pruned(stock, 0.25)}
    row = decoding(models, 1, rounds, cache_implementation="static")
    title = f"{family}, {stock.config.num_hidden_layers} layers, compiled: milliseconds, and speed-ups"
    show(title, {f"{NEW_TOKENS} new tokens, batch 1": row})


def pruning(family: str, dtype: torch.dtype, rounds: int) -> None:
    """The defaults, once each, on random tokens."""
    model, rows = build(family, dtype), {}

    def timed(name: str, run: Callable[[], Any]) -> Any:
        torch.cuda.reset_peak_memory_stats()
        start, result = time.perf_counter(), run()
        peak = torch.cuda.max_memory_allocated() / 1e9
        rows[name] = {"seconds": f"{time.perf_counter() - start:.0f}", "peak GB": f"{peak:.1f}"}
        return result

    teacher = timed("the teacher, 64k tokens", lambda: Teacher(model, torch.randint(40000, (256, 256))))
    ids = torch.randint(40000, (64, 512))
    timed("Fisher, 32k tokens", lambda: apply_pruning(model, FisherConfig(sparsity=0.25), ids))
    timed("healing, 64k tokens", lambda: heal(model, teacher))
    show(f"{family}, {model.config.num_hidden_layers} layers", rows)


def semi_structured(dtype: torch.dtype, rounds: int) -> None:
    rows = {}
    for inputs, outputs in ((1024, 1024), (4096, 14336), (8192, 28672)):
        dense = nn.Sequential(nn.Linear(inputs, outputs, bias=False, device="cuda", dtype=dtype))
        apply_pruning(dense, MagnitudeConfig(structure="2:4", target_modules=["0"]))
        layers = {"dense": dense, "2:4": to_semi_structured(copy.deepcopy(dense))}
        for tokens in (1, 32, 512, 4096):
            calls = [(torch.randn(tokens, inputs, device="cuda", dtype=dtype),)] * CALLS
            runs = {name: partial(call_each, [layer], calls) for name, layer in layers.items()}
            replays = {f"{name}, graph": graphed(run) for name, run in runs.items()}
            label = f"{inputs} to {outputs}, {tokens} tokens"
            rows[label] = compare(runs, rounds, 1e6 / CALLS) | compare(replays, rounds, 1e6 / CALLS)
    show("a linear layer: microseconds, and speed-ups", rows)


@torch.no_grad()
def main() -> None:
    by_family = {"layers": expert_layers, "models": whole_models, "static": static_cache, "pruning": pruning}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--parts", nargs="+", choices=[*by_family, "2:4"], default=["layers", "models", "2:4"])
    arguments.add_argument("--families", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    arguments.add_argument("--rounds", type=int, default=9)
    args = arguments.parse_args()
    os.environ[GPU_SWITCH] = "1"
    dtype = getattr(torch, args.dtype)
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, triton, transformers))
    print(f"{torch.cuda.get_device_name()}; {args.dtype}; {versions}")
    for part in args.parts:
        if part == "2:4":
            semi_structured(dtype, args.rounds)
        else:
            for family in args.families:
                by_family[part](family, dtype, args.rounds)


if __name__ == "__main__":
    main()
