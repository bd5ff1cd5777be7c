import copy
import dataclasses
import gc
import itertools
import random
import types
import weakref

import peft
import pytest
import torch
import transformers

from hf_prune import (
    FisherConfig,
    GradualConfig,
    HealConfig,
    MagnitudeConfig,
    PruningError,
    RandomConfig,
    Teacher,
    TextSource,
    apply_pruning,
    calibrate,
    heal,
    load_on_disk,
    pruning_report,
)
from hf_prune.calibration.batches import Batch, for_at_most
from hf_prune.evaluation import Reference
from hf_prune.runtime.running import measuring
from hf_prune.training import augmenting, distilling, students
from tests import embedders, families, tiny

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
QUICK = HealConfig(samples=48, length=24, batch_size=8, rank=4, learning_rate=2e-3)
ALL_WEIGHTS = dataclasses.replace(QUICK, rank=None, learning_rate=5e-4)
BOTH_KINDS = pytest.mark.parametrize("healing", [QUICK, ALL_WEIGHTS], ids=["adapters", "all weights"])
ATOMS = RandomConfig(sparsity=0.5, structure="unit", group_size=8)


def few_tokens(rows, seed=0):
    """A small vocabulary, so that a few steps can learn something."""
    return tiny.token_ids(rows, seed=seed) % 6 + 4


def describe(model):
    modules = [(name, type(m), m.training, sorted(vars(m))) for name, m in model.named_modules()]
    config = {key: value for key, value in model.config.to_dict().items() if key != "hf_prune"}
    return modules, config, [(name, p.shape, p.dtype, p.requires_grad, p.grad) for name, p in model.named_parameters()]


@pytest.mark.parametrize(
    ("family", "config", "dtype"),
    [
        ("granitemoe", ATOMS, torch.bfloat16),
        ("laguna", dataclasses.replace(ATOMS, layout="masked"), torch.float32),
        ("qwen3_moe", FisherConfig(sparsity=0.5, group_size=8, layout="portable"), torch.float32),
        ("llama", MagnitudeConfig(sparsity=0.3, structure="unit", layout="masked"), torch.float32),
        ("llama", MagnitudeConfig(sparsity=0.5, layout="compact"), torch.bfloat16),
        ("gpt2", MagnitudeConfig(structure="2:4"), torch.float32),
        ("llama", FisherConfig(sparsity=0.5), torch.float16),
        ("llama", FisherConfig(sparsity=0.5), torch.float64),
    ],
)
@BOTH_KINDS
def test_it_lowers_kl_and_keeps_shapes_zeros_and_all_else(family, config, dtype, healing, tmp_path):
    teacher = tiny.build(family, dtype=dtype)
    apply_pruning(copy.deepcopy(teacher), config, tiny.token_ids()).save_pretrained(tmp_path / "pruned")
    model, reference = tiny.load(family, tmp_path / "pruned"), Reference(teacher, few_tokens(8, seed=5))
    kl, state, states = reference.compare(model).kl, tiny.snapshot(model), (torch.get_rng_state(), random.getstate())
    assert heal(model, teacher, few_tokens(100), healing) is model
    assert reference.compare(model).kl < 0.9 * kl
    assert all(torch.equal(tensor == 0, state[name] == 0) for name, tensor in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    model.save_pretrained(tmp_path / "healed")
    loaded = tiny.load(family, tmp_path / "healed")
    assert tiny.same_state(loaded, model.state_dict())
    assert "healed by distillation" in str(pruning_report(loaded))


@pytest.mark.parametrize("family", ["bert", "t5", "resnet"])
@BOTH_KINDS
def test_other_models_with_logits_learn_too(family, healing):
    teacher = tiny.build(family)
    model = apply_pruning(copy.deepcopy(teacher), MagnitudeConfig(sparsity=0.6, scope="layer")).train()
    data = {key: value % 6 + 4 if "ids" in key else value for key, value in tiny.inputs(model, 40).items()}
    before, statistics = describe(model), {name: buffer.clone() for name, buffer in model.named_buffers()}
    [entry] = heal(model, teacher, [data], dataclasses.replace(healing, epochs=2)).config.hf_prune["healing"]
    assert entry["held_out"][0]["after"] < entry["held_out"][0]["before"]
    assert describe(model) == before
    assert all(torch.equal(buffer, statistics[name]) for name, buffer in model.named_buffers())


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "mixtral", "nemotron_h", "qwen2_moe"])
@BOTH_KINDS
def test_other_families_heal(family, healing):
    teacher, gentle = families.build(family), dataclasses.replace(healing, learning_rate=healing.learning_rate / 7)
    model = heal(apply_pruning(copy.deepcopy(teacher), ATOMS), teacher, few_tokens(200), gentle)
    assert model.config.hf_prune["healing"][0]["strength"] > 0


def test_the_recorded_kl_is_that_of_the_merged_model_and_near_the_true_one():
    original = tiny.build("granitemoe", dtype=torch.bfloat16, vocab_size=132)
    teacher = Teacher(original, few_tokens(60), QUICK)
    [(_, batches)] = teacher.held_out
    assert not {tuple(row.tolist()) for b in batches for row in b.inputs["input_ids"]} & {
        tuple(row.tolist()) for b in teacher.training for row in b.inputs["input_ids"]
    }
    reference = Reference(original, batches[0].inputs["input_ids"])
    model = heal(apply_pruning(original, ATOMS), teacher)
    recorded = model.config.hf_prune["healing"][0]["held_out"][0]["after"]
    with measuring(model):
        assert recorded == teacher.divergence(model, batches)
    assert recorded == pytest.approx(reference.compare(model).kl, rel=0.1)


def test_a_teacher_of_adapters_holds_no_model_and_a_name_gives_the_same_result(tmp_path):
    original = tiny.build("granitemoe")
    original.save_pretrained(tmp_path)
    teacher, alive = Teacher(original, few_tokens(40), QUICK), weakref.ref(original)
    first, second = (apply_pruning(copy.deepcopy(original), ATOMS) for _ in range(2))
    del original
    gc.collect()
    assert alive() is None
    assert tiny.same_state(heal(first, teacher), heal(second, tmp_path, few_tokens(40), QUICK).state_dict())


@pytest.mark.parametrize("learning_rate", [1.0, 1e30])
@BOTH_KINDS
def test_a_run_that_does_harm_is_left_out(learning_rate, healing):
    model = apply_pruning(tiny.build("granitemoe"), ATOMS)
    state = tiny.snapshot(model)
    with pytest.warns(UserWarning, match="left out"):
        heal(model, tiny.build("granitemoe"), few_tokens(40), dataclasses.replace(healing, learning_rate=learning_rate))
    assert tiny.same_state(model, state)


def test_one_worse_domain_is_enough_to_leave_it_out(monkeypatch):
    mix = [TextSource(["abcab cabba " * 200]), TextSource(["01102 2010 " * 200])]
    teacher = Teacher(tiny.build("granitemoe"), mix, QUICK, tiny.tokenizer())
    healed = heal(apply_pruning(tiny.build("granitemoe"), ATOMS), teacher)
    assert [row["after"] < row["before"] for row in healed.config.hf_prune["healing"][0]["held_out"]] == [True, True]
    model, divergence, calls = apply_pruning(tiny.build("granitemoe"), ATOMS), teacher.divergence, []

    def perfect_at_first_in_the_second_domain(model, batches):
        calls.append(batches)
        return 0.0 if len(calls) == 2 else divergence(model, batches)

    monkeypatch.setattr(teacher, "divergence", perfect_at_first_in_the_second_domain)
    state = tiny.snapshot(model)
    with pytest.warns(UserWarning, match="left out"):
        assert tiny.same_state(heal(model, teacher), state)


@BOTH_KINDS
def test_ctrl_c_leaves_the_model_as_it_was(monkeypatch, healing):
    model, steps, step = apply_pruning(tiny.build("laguna", dtype=torch.bfloat16), ATOMS), [], Teacher.losses
    before, state = describe(model), tiny.snapshot(model)

    def interrupted(*args, **kwargs):
        steps.append(1)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return step(*args, **kwargs)

    monkeypatch.setattr(Teacher, "losses", interrupted)
    with pytest.raises(KeyboardInterrupt):
        heal(model, tiny.build("laguna"), few_tokens(60), healing)
    assert describe(model) == before and tiny.same_state(model, state)


def test_a_failure_inside_peft_leaves_the_model_as_it_was(monkeypatch):
    model, inject = apply_pruning(tiny.build("laguna"), ATOMS), peft.get_peft_model
    before = describe(model)
    monkeypatch.setattr(peft, "get_peft_model", lambda *args: inject(*args) and int("half way"))
    with pytest.raises(PruningError, match="peft cannot adapt"):
        heal(model, tiny.build("laguna"), few_tokens(8), QUICK)
    assert describe(model) == before


def test_a_model_on_disk_is_refused(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path)
    with pytest.raises(PruningError, match="offloaded"):
        heal(apply_pruning(load_on_disk(tmp_path), ATOMS), tmp_path, few_tokens(8))


def test_refusals_name_the_cause():
    teacher, ids = tiny.build("llama"), few_tokens(8)
    model = apply_pruning(tiny.build("llama"), MagnitudeConfig(sparsity=0.5))
    for arguments, message in (
        ((teacher, model, ids), "Pass that first"),
        ((apply_pruning(tiny.build("llama"), GradualConfig(sparsity=0.5)), teacher, ids), "finished"),
        ((model, model, ids), "works in place"),
        ((model, "./nowhere", ids), "no folder"),
        ((model, None, ids), "transformers model or the name"),
        ((model, teacher, ids[:1]), "two samples"),
        ((model, teacher, ids, {"rank": 2}), "HealConfig"),
        ((model, teacher, calibrate(teacher, FisherConfig(sparsity=0.5), ids)), "Statistics are not enough"),
        ((model, Teacher(teacher, ids), ids), "has its data"),
        ((model, tiny.build("llama", vocab_size=300), ids), "pruned copy"),
        ((model, teacher.model, ids), "pruned copy"),
        ((model, tiny.build("llama", num_hidden_layers=3), ids), "pruned copy"),
    ):
        with pytest.raises(PruningError, match=message):
            heal(*arguments)
    for name, value in (("rank", 0), ("minutes", 0), ("minutes", "long"), ("epochs", 0.5)):
        with pytest.raises(PruningError, match=name):
            HealConfig(**{name: value})


def test_all_weights_are_trained_where_they_fit_and_else_adapters(monkeypatch):
    def healed():
        model = apply_pruning(tiny.build("llama"), MagnitudeConfig(sparsity=0.5))
        state = tiny.snapshot(model)
        heal(model, tiny.build("llama"), few_tokens(100), HealConfig(batch_size=8))
        changed = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, state[name])}
        assert "model.embed_tokens.weight" not in changed
        return model.config.hf_prune["healing"][0]["trained"], "model.norm.weight" in changed

    assert healed() == ("all kept weights", True)
    monkeypatch.setattr(students, "free_bytes", lambda device: 1000)
    assert healed() == ("adapters of rank 16", False)


@BOTH_KINDS
def test_an_embedders_vectors_come_nearer_to_the_originals(healing, tmp_path):
    model = embedders.build(tmp_path)
    texts = [f"{first} {second}" for first, second in itertools.permutations(embedders.SENTENCES[:9], 2)]
    original, teacher = (
        model.encode(embedders.SENTENCES[9:]),
        Teacher(model, texts, dataclasses.replace(healing, epochs=4)),
    )
    apply_pruning(model, MagnitudeConfig(sparsity=0.5, structure="unit"))
    before = ((model.encode(embedders.SENTENCES[9:]) - original) ** 2).sum()
    assert heal(model, teacher) is model
    assert ((model.encode(embedders.SENTENCES[9:]) - original) ** 2).sum() < 0.8 * before


@pytest.mark.parametrize(
    ("config", "passes"), [({"minutes": 1}, 6), ({"minutes": 2}, 12), ({"minutes": 2, "epochs": 3}, 3)]
)
def test_training_ends_with_the_minutes_or_the_epochs(config, passes, monkeypatch):
    clock = itertools.count(step=10)  # each step takes ten seconds, and is one pass
    monkeypatch.setattr(distilling, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    model = apply_pruning(tiny.build("llama"), MagnitudeConfig(sparsity=0.5))
    heal(model, tiny.build("llama"), few_tokens(12), HealConfig(**config))
    assert model.config.hf_prune["healing"][0]["samples"] == 8 * passes


@pytest.mark.parametrize("seed", range(5))
def test_varied_inputs_are_new_and_still_valid(seed):
    torch.manual_seed(seed)
    images = torch.rand(4, 3, 8, 12)
    varied = augmenting.varied_images(Batch({"pixel_values": images}, [0, 1, 2, 3])).inputs["pixel_values"]
    assert varied.shape == images.shape and not torch.allclose(varied, images)
    assert images.min() <= varied.min() and varied.max() <= images.max()
    ids = torch.cat([torch.ones(8, 1, dtype=torch.int64), tiny.token_ids()], dim=1)
    varied = augmenting.varied_tokens(Batch({"input_ids": ids}, list(range(8))), torch.arange(4, 260)).inputs[
        "input_ids"
    ]
    assert (varied[:, 0] == 1).all() and (varied[:, 1:] >= 4).all() and 0 < (varied != ids).float().mean() < 0.3


def test_slow_preparation_ends_with_a_few_samples():
    assert list(for_at_most(-1, range(100))) == list(range(8)) and len(list(for_at_most(60, range(100)))) == 100
    model = tiny.build("whisper")
    teacher = Teacher(model, [{"input_features": torch.randn(100, 8, 20)}], HealConfig(minutes=1e-9))
    assert len(teacher.training) == 8 and all("decoder_input_ids" in batch.inputs for batch in teacher.training)


@pytest.mark.parametrize(
    ("auto", "settings", "bias", "change"),
    [
        ("QuestionAnswering", {}, "qa_outputs.weight", torch.stack([torch.zeros(32), torch.arange(32.0)])),
        ("SequenceClassification", {"problem_type": "multi_label_classification"}, "classifier.bias", torch.ones(2)),
    ],
)
def test_the_check_sees_the_ends_of_answers_and_each_of_several_labels(auto, settings, bias, change):
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(tiny.build("bert", **settings).config).eval()
    teacher = Teacher(model, tiny.token_ids())
    model.get_parameter(bias).data += change
    assert teacher.divergence(model, teacher.held_out[0][1]) > 0.1


def test_gradients_from_earlier_training_stay():
    model = apply_pruning(tiny.build("llama", dtype=torch.bfloat16), MagnitudeConfig(sparsity=0.5))
    model(few_tokens(2)).logits.sum().backward()
    gradients = [parameter.grad.clone() for parameter in model.parameters()]
    heal(model, tiny.build("llama", dtype=torch.bfloat16), few_tokens(40), ALL_WEIGHTS)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], gradients, rtol=0, atol=0)


@BOTH_KINDS
def test_inference_mode_matters_only_if_weights_were_made_in_it(healing):
    config = MagnitudeConfig(sparsity=0.5, structure="unit")
    teacher, outside, inside = tiny.build("llama"), apply_pruning(tiny.build("llama"), config), tiny.build("llama")
    with torch.inference_mode():
        assert heal(outside, teacher, few_tokens(100), healing).config.hf_prune["healing"][0]["strength"]
        with pytest.raises(PruningError, match="inference_mode"):
            heal(apply_pruning(inside, config), teacher, few_tokens(8), healing)


@pytest.mark.parametrize("layout", ["compact", "portable", "masked"])
@pytest.mark.parametrize("family", families.installed("granitemoe", "gpt_oss", "nemotron_h"))
def test_adapters_train_the_experts_and_merge_as_they_were_tried(family, layout):
    model = apply_pruning(families.build(family), dataclasses.replace(ATOMS, layout=layout))
    student, before = students.Adapters(model, rank=2), tiny.snapshot(model)
    with measuring(model), torch.no_grad():
        with student.learning() as trained:
            for parameter in trained:
                parameter.normal_(std=0.03)
            adapted = tiny.logits(model)
        with student.as_if_merged(1):
            tried = tiny.logits(model)
        assert tiny.same_state(model, before)
        student.merge(1)
    torch.testing.assert_close(tried, adapted, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(tiny.logits(model), tried, atol=1e-4, rtol=1e-4)
    name = next(name for name in before if name.endswith("experts.down_proj"))
    assert torch.equal(model.state_dict()[name], before[name]) == (layout == "masked")
