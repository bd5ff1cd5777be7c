"""Pruning, saving, loading, generating and training with the model on a GPU."""

import copy

import pytest
import torch
from transformers import CompileConfig

from hf_prune import (
    FisherConfig,
    GateConfig,
    GradualConfig,
    HealConfig,
    HeaprConfig,
    IMPConfig,
    MagnitudeConfig,
    RandomConfig,
    ReapConfig,
    SparseGPTConfig,
    WandaConfig,
    apply_pruning,
    calibrate,
    heal,
    load_on_disk,
    pruning_report,
)
from hf_prune.evaluation import Baseline, Evaluation, Reference
from hf_prune.runtime.semi_structured import SemiStructuredLinear, to_semi_structured
from tests import tiny
from tests.gpu.layers import needs_cuda
from tests.training import trainers

pytestmark = [needs_cuda, pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")]
UNITS = {"sparsity": 0.5, "structure": "unit", "group_size": 2}
ONE_SHOT = {
    "fisher": FisherConfig(**UNITS),
    "heapr masked": HeaprConfig(**UNITS, layout="masked"),
    "magnitude units": MagnitudeConfig(**UNITS),
    "magnitude bitmask": MagnitudeConfig(sparsity=0.5, layout="compact"),
    "wanda": WandaConfig(sparsity=0.5),
    "sparsegpt 2:4": SparseGPTConfig(structure="2:4"),
}
IN_TRAINING = {
    "gate": GateConfig(sparsity=0.5),
    "gate units": GateConfig(**UNITS),
    "gradual": GradualConfig(sparsity=0.5, layout="compact"),
    "imp": IMPConfig(sparsity=0.5, rounds=2, rewind=1),
    "masked": MagnitudeConfig(sparsity=0.5),
    "compact": FisherConfig(**UNITS),
}
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}


@torch.no_grad()
def logits(model):
    return model(tiny.token_ids(2, seed=7).to(model.device)).logits.float().cpu()


@pytest.mark.parametrize("family", ["qwen3_moe", "llama"])
@pytest.mark.parametrize("name", ONE_SHOT)
def test_pruning_gives_what_it_gives_on_a_cpu_and_reloads(family, name, tmp_path):
    on_cpu, model = (apply_pruning(tiny.build(family).to(d), ONE_SHOT[name], tiny.token_ids()) for d in ("cpu", "cuda"))
    assert all(parameter.is_cuda for parameter in model.parameters())
    assert pruning_report(model) == pruning_report(on_cpu)
    torch.testing.assert_close(logits(model), logits(on_cpu), atol=2e-3, rtol=0)
    model.save_pretrained(tmp_path)
    loaded = tiny.load(family, tmp_path, device_map="cuda")
    assert tiny.same_state(loaded, model.state_dict())
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize(
    "config",
    [
        ReapConfig(sparsity=0.25),
        FisherConfig(sparsity=0.25, structure="expert", scope="global"),
        FisherConfig(sparsity=0.5, group_size=8, layout="portable"),
        FisherConfig(**UNITS, routing="child"),
        FisherConfig(**UNITS, budget="active"),
    ],
)
def test_statistics_from_a_gpu_serve_every_layout_of_experts_on_either_device(config):
    statistics = calibrate(tiny.build("qwen3_moe").cuda(), FisherConfig(**UNITS), tiny.token_ids())
    on_cpu, model = (apply_pruning(tiny.build("qwen3_moe").to(d), config, statistics) for d in ("cpu", "cuda"))
    assert pruning_report(model) == pruning_report(on_cpu)
    torch.testing.assert_close(logits(model), logits(on_cpu), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("name", "dtype"), [("fisher", torch.bfloat16), ("wanda", torch.float16)])
def test_healing_lowers_kl_and_leaves_the_model_on_the_card(name, dtype):
    teacher, ids = tiny.build("qwen3_moe", dtype=dtype).cuda(), tiny.token_ids(108) % 6 + 4
    model, reference = apply_pruning(copy.deepcopy(teacher), ONE_SHOT[name], ids), Reference(teacher, ids[100:])
    kl = reference.compare(model).kl
    heal(model, teacher, ids[:100], HealConfig(batch_size=8, rank=4, learning_rate=2e-3))
    assert reference.compare(model).kl < kl
    assert all(parameter.is_cuda for parameter in model.parameters())


def test_evaluation_gives_what_it_gives_on_a_cpu():
    results = []
    for device in ("cpu", "cuda"):
        model = tiny.build("qwen3_moe").to(device)
        baseline = Baseline(model, Evaluation(texts={"ids": tiny.token_ids(seed=3)}, timed_tokens=8, cache=False))
        results.append(baseline.compare(apply_pruning(model, ONE_SHOT["fisher"], tiny.token_ids())))
    assert results[1]["ids", "kl"].after == pytest.approx(results[0]["ids", "kl"].after, rel=0.01)
    assert torch.cuda.get_device_name() in results[1].timing


@pytest.mark.parametrize("name", ["fisher", "magnitude bitmask"])
def test_a_checkpoint_runs_split_between_the_gpu_and_the_cpu(name, tmp_path):
    model = apply_pruning(tiny.build("qwen3_moe", dtype=torch.bfloat16).cuda(), ONE_SHOT[name], tiny.token_ids())
    model.save_pretrained(tmp_path)
    places = {f"model.{part}": 0 for part in ("embed_tokens", "rotary_emb", "layers.0", "norm")}
    loaded = tiny.load("qwen3_moe", tmp_path, device_map={**places, "model.layers.1": "cpu", "lm_head": 0})
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("family", tiny.MOES)
def test_generation_with_a_static_cache_compiles_whole_and_gives_the_text_of_masked(family, tmp_path):
    torch.compiler.reset()
    masked, compact = (
        apply_pruning(tiny.build(family).cuda(), RandomConfig(**UNITS, layout=layout))
        for layout in ("masked", "compact")
    )
    compact.save_pretrained(tmp_path)
    loaded, ids = tiny.load(family, tmp_path, device_map="cuda"), tiny.token_ids(2, 4).cuda()
    expected = masked.generate(ids, **GREEDY)
    assert torch.equal(compact.generate(ids, **GREEDY), expected)
    counters = torch._dynamo.utils.counters
    counters.clear()
    for _ in range(2):
        static = {"cache_implementation": "static", "compile_config": CompileConfig(fullgraph=True)}
        assert torch.equal(loaded.generate(ids, **GREEDY, **static), expected)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", IN_TRAINING)
def test_training_reaches_the_sparsity_and_reloads(name, bf16, tmp_path):
    model = apply_pruning(tiny.build("qwen3_moe"), IN_TRAINING[name], tiny.token_ids())
    trainer = trainers.train(model, tmp_path, use_cpu=False, bf16=bf16, eval_strategy="steps", eval_steps=5)
    assert model.device.type == "cuda"
    assert pruning_report(model).sparsity == pytest.approx(0.5, abs=1e-3)
    assert torch.tensor(trainers.logged(trainer, "eval_loss")).max().isfinite()
    trainer.save_model(tmp_path / "final")
    assert tiny.same_state(tiny.load("qwen3_moe", tmp_path / "final", device_map="cuda"), model.state_dict())


def two_four(dtype=torch.bfloat16, layout="masked", width=128):
    model = tiny.build("qwen2", dtype=dtype, hidden_size=64, intermediate_size=width).cuda()
    return apply_pruning(model, MagnitudeConfig(structure="2:4", layout=layout))


@pytest.mark.parametrize(
    ("dtype", "layout", "width", "converted"),
    [(torch.bfloat16, "masked", 128, 14), (torch.float16, "compact", 48, 14), (torch.float16, "masked", 40, 8)],
)
def test_semi_structured_layers_give_the_same_logits_and_checkpoint(dtype, layout, width, converted, tmp_path):
    model = two_four(dtype, layout, width)
    expected = logits(model)
    model.save_pretrained(tmp_path / "before")
    to_semi_structured(to_semi_structured(model))
    assert sum(isinstance(module, SemiStructuredLinear) for module in model.modules()) == converted
    assert (logits(model) - expected).norm() < 0.02 * expected.norm()
    assert model.generate(tiny.token_ids(1, 3).cuda(), **GREEDY).shape == (1, 11)
    model.save_pretrained(tmp_path / "after")
    before, after = (tiny.load("qwen2", tmp_path / folder) for folder in ("before", "after"))
    assert tiny.same_state(after, before.state_dict())


def test_a_move_makes_semi_structured_layers_dense_again():
    model = two_four()
    state = tiny.snapshot(model)
    weight = to_semi_structured(model).cuda().get_parameter("model.layers.0.mlp.up_proj.weight")
    assert isinstance(weight, torch.sparse.SparseSemiStructuredTensor)
    assert tiny.same_state(model.cpu().float().cuda().bfloat16(), state)


def test_semi_structured_layers_free_the_dense_weights():
    model = two_four(width=4096)
    dense = sum(parameter.nbytes for name, parameter in model.named_parameters() if ".mlp." in name)
    before = torch.cuda.memory_allocated()
    to_semi_structured(model)
    assert before - torch.cuda.memory_allocated() > 0.3 * dense


@pytest.mark.parametrize("route", ["cpu", "disk", "load_on_disk"])
def test_an_offloaded_model_is_pruned_as_one_on_the_card_and_stays_off_it(route, tmp_path):
    tiny.build("qwen3_moe", num_hidden_layers=8, num_experts=16, moe_intermediate_size=2048).save_pretrained(tmp_path)
    config, ids = FisherConfig(sparsity=0.25), tiny.token_ids(1, 8)
    expected = apply_pruning(tiny.load("qwen3_moe", tmp_path, device_map="cuda"), config, ids)
    if route == "load_on_disk":
        model = load_on_disk(tmp_path, "cuda")
    else:
        places = dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"), 0)
        model = tiny.load(
            "qwen3_moe", tmp_path, device_map=places | {"model.layers": route}, offload_folder=tmp_path / "w"
        )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    apply_pruning(model, config, ids)
    assert torch.cuda.max_memory_allocated() - before < pruning_report(model).bytes_before / 2
    assert pruning_report(model).layers == pruning_report(expected).layers
    with torch.no_grad():
        torch.testing.assert_close(model(ids.cuda()).logits.cuda(), expected(ids.cuda()).logits, atol=1e-4, rtol=1e-4)
