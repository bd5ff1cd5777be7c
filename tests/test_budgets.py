"""`flops`, `size` and `speedup` hold by a measure from outside, or are refused with the best that is possible."""

import copy
import math
import re

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from hf_prune import FisherConfig, MagnitudeConfig, PruningError, apply_pruning, pruning_report
from hf_prune.engine import costs, limits
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")


def prune(model, method=MagnitudeConfig, **settings):
    return apply_pruning(copy.deepcopy(model), method(**settings), [tiny.inputs(model, rows=4)])


def flops(model):
    """Of one sample. The counter sees every product only in eager attention."""
    model, batch = copy.deepcopy(model), {name: value[:1] for name, value in tiny.inputs(model).items()}
    for module in model.modules():
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(**batch)
    return counter.get_total_flops()


def bytes_on_disk(model, folder):
    model.save_pretrained(folder)
    return (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("family", "method", "share"),
    [
        *((family, FisherConfig, 0.5) for family in ("llama", "bert", "t5")),
        *((family, MagnitudeConfig, 0.8) for family in ("llama", "gpt2", "vit", "whisper")),
        ("resnet", MagnitudeConfig, 0.9),
    ],
)
def test_flops_hold_by_torchs_counter(family, method, share):
    original = tiny.build(family)
    model = prune(original, method, flops=share, group_size=1)
    before, after, report = flops(original), flops(model), pruning_report(model)
    assert share - 0.05 < after / before <= share
    assert (report.flops_before, report.flops_after) == pytest.approx((before, after))


def test_a_second_flops_budget_counts_from_the_original():
    original = tiny.build("llama")
    model = prune(prune(original, flops=0.8), flops=0.6)
    assert 0.55 < flops(model) / flops(original) <= 0.6


@pytest.mark.parametrize("family", ["llama", "bert", "qwen3_moe"])
def test_size_holds_on_disk(family, tmp_path):
    original = tiny.build(family)
    before = bytes_on_disk(original, tmp_path / "original")
    header = before - pruning_report(original).bytes_before
    by_share = bytes_on_disk(prune(original, size=0.75, group_size=1), tmp_path / "share")
    assert 0.7 * (before - header) < by_share <= 0.75 * (before - header) + header
    kilobytes = int(0.8 * before / 1000)
    by_bytes = bytes_on_disk(prune(original, size=f"{kilobytes}kB", group_size=1), tmp_path / "bytes")
    assert 0.9 * kilobytes < by_bytes / 1000 <= kilobytes


@pytest.fixture
def work_clock(monkeypatch):
    """A clock that advances with each linear layer's products and with each call, and with nothing else."""
    now, linear = [0.0], nn.functional.linear

    def ticking_linear(x, weight, bias=None):
        now[0] += 1e-9 * (x.numel() * len(weight) + 1000)
        return linear(x, weight, bias)

    monkeypatch.setattr(nn.functional, "linear", ticking_linear)
    for module in (costs, limits):
        monkeypatch.setattr(module, "clock", lambda: now[0])

    def time_of(model):
        start = now[0]
        model(**tiny.inputs(model, rows=4))
        return now[0] - start

    return time_of


@pytest.mark.parametrize(("family", "speedup"), [("bert", 1.5), ("bert", 3), ("llama", 2)])
def test_speedup_holds_by_the_clock(family, speedup, work_clock):
    original = tiny.build(family)
    model = prune(original, speedup=speedup)
    assert speedup <= work_clock(original) / work_clock(model) < 1.3 * speedup


@pytest.mark.parametrize(
    ("name", "amount", "step"), [("flops", 0.01, -0.002), ("size", 0.01, -0.002), ("speedup", 100, 0.2)]
)
def test_a_refusal_names_the_best_possible_and_changes_nothing(name, amount, step, work_clock):
    model = tiny.build("llama")
    state, logits, config = tiny.snapshot(model), tiny.logits(model), model.config.to_dict()
    with pytest.raises(PruningError, match=f"{name}={amount} is out of reach") as refusal:
        apply_pruning(model, FisherConfig(**{name: amount}), [tiny.inputs(model, rows=4)])
    assert tiny.same_state(model, state) and torch.equal(tiny.logits(model), logits)
    assert model.config.to_dict() == config
    best = float(re.search(r"possible \D*(\d+(\.\d+)?)", str(refusal.value))[1])
    assert tiny.logits(prune(model, **{name: best})).isfinite().all()
    with pytest.raises(PruningError, match="out of reach"):
        prune(model, **{name: best + step})


@pytest.mark.parametrize("amount", [{"flops": 1}, {"size": 1}, {"size": "1GB"}, {"speedup": 1}])
def test_a_budget_that_is_met_removes_nothing(amount, work_clock):
    model = tiny.build("llama")
    assert tiny.same_state(prune(model, FisherConfig, **amount), model.state_dict())


@pytest.mark.parametrize(
    ("name", "amounts"),
    [
        ("flops", [0, -0.5, 1.5, 50, "half", "300MB", True, math.nan, math.inf, [0.5]]),
        ("size", [0, -1, 300e6, "300", "0MB", "-3MB", "MB", "300 parsecs", "", True, math.nan]),
        ("speedup", [0, 0.5, -2, "2x", True, math.nan, math.inf]),
    ],
)
def test_a_bad_amount_is_refused_by_name(name, amounts):
    for amount in amounts:
        with pytest.raises(PruningError, match=name):
            FisherConfig(**{name: amount})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"flops": 0.5, "sparsity": 0.5}, "not both sparsity and flops"),
        ({"size": 0.5, "speedup": 2}, "not both size and speedup"),
        ({"flops": 0.5, "structure": "weight"}, "changes shapes"),
        ({"size": 0.5, "layout": "masked"}, "saves no bytes"),
        ({"speedup": 2, "layout": "masked"}, "no time"),
        ({"flops": 0.5, "structure": ["head", "expert"]}, "cannot share a budget"),
    ],
)
def test_a_contradictory_budget_is_refused(settings, message):
    with pytest.raises(PruningError, match=message):
        FisherConfig(**settings)
