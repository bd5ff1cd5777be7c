"""Models that lost heads or whole sublayers run, generate and train as their masked twins do, with less work."""

import copy
import functools
from dataclasses import dataclass

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin

from hf_prune import FisherConfig, PruningConfig, PruningError, apply_pruning, pruning_report, register_method
from hf_prune.structures.structure import STRUCTURES
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
GENERATORS = ("gpt2", "llama", "qwen3", "phi3", "t5", "bart", "whisper", "qwen3_moe")
FAMILIES = ("bert", "distilbert", "roberta", "modernbert", "vit", "dinov2", *GENERATORS)
#: Which attentions go, by their block's number. With "heads", each one loses a head instead.
CUTS = {"heads": (), "first": (".0.",), "all": (".0.", ".1.")}
_GROUPED = {"num_attention_heads": 8, "num_key_value_heads": 4}
_MORE_HEADS = {
    **dict.fromkeys(("llama", "qwen3", "phi3", "qwen3_moe"), _GROUPED),
    **{"gpt2": {"n_head": 4}, "distilbert": {"n_heads": 4}, "t5": {"num_heads": 4}},
    **{family: {"encoder_attention_heads": 4, "decoder_attention_heads": 4} for family in ("bart", "whisper")},
}
every_family = pytest.mark.parametrize("family", FAMILIES)
every_cut = pytest.mark.parametrize("cut", CUTS)


@dataclass
class ChosenConfig(PruningConfig):
    gone: tuple[str, ...] = ()


@register_method("chosen", ChosenConfig)
def chosen_score(target, statistics, config):
    """Neighbouring blocks lose different heads."""
    if target.kind == "layer":
        return torch.tensor([float(target.name not in config.gone)])
    return torch.arange(float(target.size)).roll(1 if ".0." in target.name else 2)


def build(family):
    return tiny.build(family, **_MORE_HEADS.get(family, {"num_attention_heads": 4}))


@functools.cache
def _pruned(family, cut, layout):
    """Where sublayers go, the others have lost a head before, and the last MLP goes too."""
    model = build(family)
    data = [tiny.inputs(model, rows=1)]
    apply_pruning(model, ChosenConfig(structure="head", sparsity=0.25, scope="layer", layout=layout), data)
    if CUTS[cut]:
        attentions = [f"{target.name}.*" for target in STRUCTURES["head"].find(model)]
        names = [target.name for target in STRUCTURES["layer"].find(model) if target.default]
        gone = [name for name in attentions if any(_block(name) == block for block in CUTS[cut])]
        gone += [name for name in names if name not in attentions][-1:]
        if len(gone) == len(names):
            gone.pop()
        config = ChosenConfig(structure="layer", sparsity=len(gone) / len(names), gone=tuple(gone), layout=layout)
        apply_pruning(model, config, data)
        assert {row.name for row in pruning_report(model).layers if not row.kept and row.kind == "layer"} == set(gone)
    return model


def _block(name):
    return next(f".{part}." for part in name.split(".") if part.isdigit())


def pruned(family, cut, layout="compact", attention=None):
    model = copy.deepcopy(_pruned(family, cut, layout))
    if attention:
        for module in model.modules():  # T5's stacks have configs of their own
            if hasattr(module, "set_attn_implementation"):
                module.set_attn_implementation(attention)
    return model


def padded_inputs(model):
    batch = tiny.inputs(model, rows=3, seed=5)
    if "input_ids" in batch:
        mask = torch.arange(24) < torch.tensor([[24], [15], [7]])
        is_decoder = model.can_generate() and not model.config.is_encoder_decoder
        batch["attention_mask"] = (mask.flip(1) if is_decoder else mask).long()
    return batch


@every_cut
@every_family
@torch.no_grad()
def test_compact_equals_masked_with_padding_under_eager_and_sdpa(family, cut):
    for attention in ("eager", "sdpa"):
        compact, masked = (pruned(family, cut, layout, attention) for layout in ("compact", "masked"))
        batch = padded_inputs(compact)
        torch.testing.assert_close(compact(**batch).logits, masked(**batch).logits)
    assert not torch.allclose(compact(**batch).logits, build(family)(**batch).logits)


@pytest.mark.parametrize(
    ("cut", "attention"), [("heads", "sdpa"), ("first", "eager"), ("first", "sdpa"), ("all", "sdpa")]
)
@pytest.mark.parametrize("family", GENERATORS)
def test_generation_with_any_cache_equals_that_of_the_masked_twin_without(family, cut, attention):
    compact, masked = (pruned(family, cut, layout, attention) for layout in ("compact", "masked"))
    batch = {name: value for name, value in padded_inputs(compact).items() if name != "decoder_input_ids"}

    def logits(model, **options):
        options |= {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
        generate = functools.partial(GenerationMixin.generate, model)  # Whisper's own drops the logits of beams
        return torch.stack(generate(**batch, **options, pad_token_id=0).logits)

    expected = logits(masked, use_cache=False)
    torch.testing.assert_close(logits(compact), expected)
    torch.testing.assert_close(logits(compact, cache_implementation="static"), expected)
    torch.testing.assert_close(logits(compact, num_beams=2), logits(masked, num_beams=2, use_cache=False))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_static_cache_is_filled_in_chunks(family):
    for cut in ("heads", "first"):
        model, options = pruned(family, cut), {"max_new_tokens": 3, "pad_token_id": 0}
        expected = model.generate(tiny.token_ids(2), **options, use_cache=False)
        chunked = model.generate(tiny.token_ids(2), **options, cache_implementation="static", prefill_chunk_size=8)
        assert torch.equal(chunked, expected)


@every_family
def test_attention_maps_and_hidden_states_can_be_asked_for(family):
    model = pruned(family, "first", attention="eager")
    output = model(**padded_inputs(model), output_attentions=True, output_hidden_states=True)
    maps = output.decoder_attentions if model.config.is_encoder_decoder else output.attentions
    assert maps[-1].shape[1] == (6 if _MORE_HEADS.get(family) == _GROUPED else 3)


@torch.no_grad()
def test_a_model_without_its_first_attention_compiles_into_one_graph():
    model = pruned("phi3", "first")
    batch = padded_inputs(model)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(**batch).logits, model(**batch).logits)


def flops_by_module(model):
    with FlopCounterMode(display=False) as counter:
        model(**tiny.inputs(model, rows=1))
    return {name.partition(".")[2]: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}


@every_family
def test_removed_work_is_not_done(family):
    whole, heads, first = (
        flops_by_module(pruned(family, cut, layout, "eager"))
        for cut, layout in (("heads", "masked"), ("heads", "compact"), ("first", "compact"))
    )
    names = [target.name for target in STRUCTURES["head"].find(build(family))]
    for name in names:
        assert heads[name] == 0.75 * whole[name] > 0
        assert first.get(name, 0) == (0 if _block(name) == ".0." else heads[name])
    assert whole[""] - heads[""] == sum(whole[name] - heads[name] for name in names)


@every_family
def test_a_reloaded_model_is_pruned_further(family, tmp_path):
    pruned(family, "first").save_pretrained(tmp_path / "first")
    model = tiny.load(family, tmp_path / "first")
    assert torch.equal(tiny.logits(model), tiny.logits(pruned(family, "first")))
    before, data = pruning_report(model), [tiny.inputs(model)]
    twin = copy.deepcopy(model)
    for pruning, layout in ((model, "compact"), (twin, "masked")):
        apply_pruning(pruning, FisherConfig(structure="head", sparsity=0.75, layout=layout), data)
    torch.testing.assert_close(tiny.logits(model), tiny.logits(twin))
    after = pruning_report(model)
    assert after.parameters_after < before.parameters_after < before.parameters_before == after.parameters_before
    model.save_pretrained(tmp_path / "second")
    assert torch.equal(tiny.logits(tiny.load(family, tmp_path / "second")), tiny.logits(model))


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_ever_tighter_budgets_reload_at_each_step(family, tmp_path):
    model = build(family)
    for share in (0.8, 0.6, 0.45):
        apply_pruning(model, FisherConfig(flops=share), [tiny.inputs(model)]).save_pretrained(tmp_path / str(share))
        expected, model = tiny.logits(model), tiny.load(family, tmp_path / str(share))
        assert torch.equal(tiny.logits(model), expected)
        report = pruning_report(model)
        assert report.flops_after <= share * report.flops_before


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize("structure", ["head", "unit"])
def test_uneven_layers_that_become_even_reload(family, structure, tmp_path):
    model = tiny.build(family, **_GROUPED, head_dim=4)
    for sparsity, spared in ((0.25, ["layers.0"]), (0.5, None)):
        config = ChosenConfig(structure=structure, sparsity=sparsity, scope="layer", exclude_modules=spared)
        apply_pruning(model, config, [tiny.inputs(model, rows=1)])
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(tiny.load(family, tmp_path)), tiny.logits(model))


@every_family
def test_training_with_checkpointing_lowers_the_loss(family):
    model = pruned(family, "first").train()
    model.gradient_checkpointing_enable()
    batch, optimizer, losses = padded_inputs(model), torch.optim.SGD(model.parameters(), 1e-2), []
    for _ in range(2):
        torch.manual_seed(0)
        losses.append(model(**batch).logits.square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0]
    survivors = STRUCTURES["head"].find(model)
    assert survivors and all(target.slots()[-1].tensor.grad.any() for target in survivors)


def test_heads_under_one_norm_are_refused_by_name_before_calibration():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("olmo2", **tiny.FAMILIES["qwen2"][1])).eval()
    state, data, rows = tiny.snapshot(model), [tiny.inputs(model)], []
    with (
        model.lm_head.register_forward_hook(lambda module, args, output: rows.append(len(output))),
        pytest.raises(PruningError, match=r"Cannot prune model\.layers\.0\.self_attn: .*Olmo2Attention"),
    ):
        apply_pruning(model, FisherConfig(structure="head", sparsity=0.5), data)
    assert set(rows) == {1}, "the probe alone ran"
    assert tiny.same_state(model, state)
    report = pruning_report(apply_pruning(model, FisherConfig(flops=0.7), data))
    assert any("Left whole" in note and "model.layers.0.self_attn" in note for note in report.notes)
    assert report.flops_after <= 0.7 * report.flops_before


def test_a_model_without_attention_is_refused_before_its_data_is_read():
    with pytest.raises(PruningError, match="left to prune with structure='head'"):
        apply_pruning(tiny.build("resnet"), FisherConfig(structure="head", sparsity=0.5), "no such file.txt")
