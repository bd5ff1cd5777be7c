"""Decode and prefill of a mixture of experts: stock transformers, our runtime, and pruned models, in turns."""

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from reference_setting import GRANITE, calibration_mix, machine, parser

from hf_prune import FisherConfig, ReapConfig, Statistics, apply_pruning, calibrate
from hf_prune.evaluation import text_chunks
from hf_prune.evaluation.speed import decode, median_seconds
from hf_prune.runtime.experts import CompactExperts
from hf_prune.structures.experts import ExpertAtoms
from hf_prune.structures.routed import routed_layers
from hf_prune.support.tables import format_table

#: Stock transformers' implementation of experts (None: its default), and whether torch may use oneDNN.
SETTINGS = [(None, True), (None, False), ("eager", True), ("eager", False)]
FISHER = FisherConfig(sparsity=0.25, refit=False)  # a refit changes no shape
Shape = tuple[str, int]


def laguna_shaped(dtype: torch.dtype) -> Any:
    """One layer of Laguna-XS.2's experts, with random weights and a small vocabulary."""
    sizes = {"hidden_size": 2048, "num_experts": 256, "moe_intermediate_size": 512, "num_experts_per_tok": 8}
    rest = {"vocab_size": 4096, "num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "num_attention_heads": 16}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LagunaConfig(**sizes, **rest), dtype=dtype)
    model.to_empty(device="cpu")
    noise = (torch.randn(1 << 22, generator=torch.Generator().manual_seed(0)) * 0.02).to(dtype)
    for tensor in (*model.parameters(), *model.buffers()):
        for part in tensor.detach().view(-1).split(len(noise)):
            part.copy_(noise.roll(tensor.numel() % 9973)[: len(part)] + (tensor.ndim == 1))
    return model.eval()


def contenders(stock: Any, statistics: Statistics, layers: int | None) -> dict[str, Any]:
    """All are pruned whole, and then cut to `layers` evenly spaced ones. They share what pruning leaves alone."""

    def twin() -> Any:
        shared = {id(p): p for name, p in stock.named_parameters() if "router" not in name and ".gate." not in name}
        return copy.deepcopy(stock, shared)

    def cut(model: Any) -> Any:
        if layers:
            step = len(model.model.layers) // layers
            model.model.layers, model.config.num_hidden_layers = model.model.layers[step // 2 :: step][:layers], layers
            for index, layer in enumerate(model.model.layers):
                layer.self_attn.layer_idx = index
        return model

    models = {"stock": stock, "ours, 0%": cut(twin())}
    for target in routed_layers(models["ours, 0%"]):
        if isinstance(target, ExpertAtoms):
            target.compact(models["ours, 0%"], torch.ones(target.shape, dtype=torch.bool))
    configs = {
        "ours, 25%": FISHER,
        "ours, 50%": dataclasses.replace(FISHER, sparsity=0.5),
        "REAP, 25%": ReapConfig(sparsity=0.25),  # a stock model with fewer experts, as llm-compressor makes
    }
    models |= {name: cut(apply_pruning(twin(), config, statistics)) for name, config in configs.items()}
    cut(stock)
    return models


@contextlib.contextmanager
def stock_setting(model: Any, implementation: str | None, onednn: bool) -> Iterator[None]:
    default = model.get_experts_implementation()
    model.set_experts_implementation(implementation or default)
    with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None, fp32_precision=None):
        yield
    model.set_experts_implementation(default)


@torch.no_grad()
def run(model: Any, shape: Shape, ids: torch.Tensor, steps: int, setting: Any = SETTINGS[0]) -> None:
    with contextlib.nullcontext() if setting == SETTINGS[0] else stock_setting(model, *setting):
        if shape[0] == "decode":
            decode(model, ids[: shape[1], None], steps)
        else:
            model(ids[None, : shape[1]], logits_to_keep=1)


def timed(runs: Mapping[Any, Callable[[], object]], seconds: float) -> dict[Any, float]:
    """Medians of as many rounds as fit in the time. If one round uses it up, that is the result."""
    first = median_seconds(runs, 1)
    rounds = int(seconds / sum(first.values()))
    return median_seconds(runs, rounds) if rounds > 1 else first


def compare(models: dict[str, Any], shapes: list[Shape], ids: torch.Tensor, seconds: float) -> str:
    for model in models.values():  # compile the kernels, and touch every weight
        run(model, ("prefill", 8), ids, 0)
        run(model, ("decode", 1), ids, 2)
        sum(parameter.view(-1)[::1024].sum() for parameter in model.parameters())
    run(models["ours, 50%"], ("prefill", 100), ids, 0)
    rows, best = [], {}
    for shape in shapes:
        kind, size = shape
        steps = max(32 // size, 3)
        if kind not in best:  # chosen on the first shape of its kind
            trial, short = (kind, min(size, 32)), min(steps, 8)
            trials = timed(
                {s: functools.partial(run, models["stock"], trial, ids, short, s) for s in SETTINGS}, seconds / 2
            )
            best[kind] = min(trials, key=trials.__getitem__)
        runs = {name: functools.partial(run, model, shape, ids, steps) for name, model in models.items()}
        if best[kind] != SETTINGS[0]:
            runs["stock, best"] = functools.partial(runs["stock"], best[kind])
        times = timed(runs, seconds)
        times["stock, best"] = min(times["stock"], times.get("stock, best", times["stock"]))
        rate = size * (steps if kind == "decode" else 1) / times["stock"]
        names = ["stock, best", *list(models)[1:]]
        rows.append([f"{kind} {size}", f"{rate:.1f}", *(f"{times['stock'] / times[name]:.2f}" for name in names)])
        print(rows[-1], flush=True)
    return f"{format_table(['', 'stock, tokens/s', *names], rows)}\nBest (experts, oneDNN): {best}"


@torch.no_grad()
def bandwidth(model: Any) -> str:
    """The expert layers alone, one token at a time, beside a sum over 1 GB."""
    layers = [module for module in model.modules() if isinstance(module, CompactExperts)]
    x, memory, rates = layers[0].down_proj[:1].clone(), torch.ones(1 << 28), []
    for _ in range(9):
        calls = [(layer, *torch.rand(1, layer.num_experts).topk(8)) for layer in layers * (96 // len(layers))]
        read = sum(3 * x.nbytes * layer.widths[expert] for layer, _, index in calls for expert in index[0].tolist())
        start = time.perf_counter()
        for layer, weights, index in calls:
            layer(x, index, weights)
        middle = time.perf_counter()
        memory.sum()
        rates.append((read / (middle - start), memory.nbytes / (time.perf_counter() - middle)))
    ours, most = torch.tensor(rates).median(0).values.tolist()
    return f"Expert decode reads {ours / 1e9:.1f} GB/s: {ours / most:.0%} of memory's {most / 1e9:.1f} GB/s."


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--models", nargs="+", default=[GRANITE, "laguna-shaped"])
    arguments.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    arguments.add_argument("--decode", nargs="*", type=int, default=[1, 8, 32], help="batch sizes")
    arguments.add_argument("--prefill", nargs="*", type=int, default=[128, 1021, 4096], help="lengths")
    arguments.add_argument("--layers", type=int, help="time only this many of a pretrained model's layers")
    arguments.add_argument("--seconds", type=float, default=20, help="for the rounds of each shape")
    arguments.add_argument("--statistics", type=Path, help="of the pretrained model, in place of a calibration")
    args = arguments.parse_args()
    print(machine())
    shapes = [(kind, size) for kind in ("decode", "prefill") for size in getattr(args, kind)]
    for name in args.models:
        statistics = (
            Statistics.from_pretrained(args.statistics) if args.statistics and name != "laguna-shaped" else None
        )
        for dtype in (getattr(torch, dtype) for dtype in args.dtypes):
            if name == "laguna-shaped":
                stock, layers = laguna_shaped(dtype), None
                ids = torch.randint(4096, (32, 512), generator=torch.Generator().manual_seed(0))
                statistics = calibrate(stock, FISHER, ids[:2])
            else:
                stock, layers = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), args.layers
                ids = torch.stack(text_chunks(stock, calibration_mix(args.data), samples=64))
                statistics = statistics or calibrate(stock, FISHER, ids)
            models = contenders(stock, statistics, layers)
            print(f"\n{name}, {dtype}, {len(stock.model.layers)} layers; speed as a multiple of stock's")
            print(compare(models, shapes, ids.flatten(), args.seconds), bandwidth(models["ours, 25%"]), sep="\n")
            del models, stock


if __name__ == "__main__":
    main()
