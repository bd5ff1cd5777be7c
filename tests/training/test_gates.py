import copy

import pytest
import torch
import transformers

from hf_prune import (
    GateConfig,
    PruningCallback,
    PruningError,
    apply_pruning,
    finalize_pruning,
    gate_penalty,
    pruning_report,
)
from hf_prune.structures.gates import gates_of
from tests import tiny
from tests.training import trainers

structures = pytest.mark.parametrize("structure", ["weight", "unit"])


class OwnLoss(transformers.Trainer):
    with_penalty = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = model(inputs["input_ids"]).logits.square().mean()
        if self.with_penalty:
            gates = torch.cat([p.flatten() for name, p in model.named_parameters() if "pruning_gate" in name]).sigmoid()
            torch.testing.assert_close(gate_penalty(model), 50 * gates.mean())
            loss = loss + gate_penalty(model)
        return loss / self.args.gradient_accumulation_steps


@structures
@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_callbacks_penalty_equals_one_in_the_loss(structure, accumulation, tmp_path):
    config = GateConfig(l1=50, structure=structure, own_group=False)
    settings = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "gradient_accumulation_steps": accumulation}
    by_callback, by_loss, state = (
        apply_pruning(tiny.build("llama"), config),
        apply_pruning(tiny.build("llama"), config),
        {},
    )
    probe = trainers.on(on_step_end=lambda _, model, **others: state.update(tiny.snapshot(model)))
    with pytest.warns(UserWarning, match="No gate closed"):
        trainers.train(
            by_callback, tmp_path, steps=3, trainer_class=OwnLoss, callbacks=[PruningCallback(), probe], **settings
        )
    in_loss = type("InLoss", (OwnLoss,), {"with_penalty": True})
    trainers.train(by_loss, tmp_path, steps=3, trainer_class=in_loss, callbacks=[], **settings)
    torch.testing.assert_close(state, by_loss.state_dict(), atol=1e-6, rtol=1e-5)
    assert all(gate.parameter.mean() < -5e-5 for gate in gates_of(by_loss))


@structures
@pytest.mark.parametrize("family", ["laguna", "gpt2", "resnet"])
def test_attaching_changes_no_output_and_folding_keeps_it(family, structure):
    model = tiny.build(family)
    before, names = tiny.logits(model), set(model.state_dict())
    apply_pruning(model, GateConfig(l1=1, structure=structure))
    assert torch.equal(tiny.logits(model), before)
    model = copy.deepcopy(model)
    with torch.no_grad():
        for gate in gates_of(model):
            gate.parameter.uniform_(-1, 1).flatten()[::4] = -40
    gated = tiny.logits(model)
    assert not torch.allclose(gated, before)
    torch.testing.assert_close(tiny.logits(finalize_pruning(model)), gated)
    assert set(model.state_dict()) == names
    report = pruning_report(model)
    assert report.sparsity == 0.25
    assert (report.parameters_after < report.parameters_before) == (structure == "unit")


def test_gate_gradients_follow_the_formula():
    layer, x = apply_pruning(torch.nn.Linear(4, 3), GateConfig(l1=1)), torch.randn(5, 4)
    torch.nn.init.normal_(layer.weight_pruning_gate)
    plain = torch.nn.functional.linear(x, 2 * layer.weight * layer.weight_pruning_gate.sigmoid(), layer.bias)
    ours, theirs = (torch.autograd.grad(y.square().sum(), list(layer.parameters())) for y in (layer(x), plain))
    torch.testing.assert_close(ours, theirs)


def test_gates_have_their_own_rate_and_no_decay(tmp_path):
    """Adam's first step moves a parameter by its learning rate, however small its gradient."""
    model, moved = apply_pruning(tiny.build("llama"), GateConfig(l1=1e3, gate_learning_rate=0.5)), []
    with torch.no_grad():
        for gate in gates_of(model):
            gate.parameter.fill_(-5)
    probe = trainers.on(
        on_step_end=lambda _, model, **others: moved.extend((g.parameter + 5).abs().median() for g in gates_of(model))
    )
    trainer = trainers.train(model, tmp_path, steps=1, callbacks=[PruningCallback(), probe], weight_decay=5)
    torch.testing.assert_close(torch.stack(moved), torch.full((14,), 0.5), atol=1e-3, rtol=0)
    assert len(trainer.optimizer.param_groups) == 2


@structures
@pytest.mark.parametrize("target", [0.3, 0.8])
def test_the_penalty_is_steered_to_the_target(structure, target, tmp_path):
    model = apply_pruning(tiny.build("llama"), GateConfig(sparsity=target, structure=structure))
    highest = []

    def note(state, model, **_):
        if state.global_step == 104:  # the last step before the mask is fixed
            gates = torch.cat([gate.scores().flatten() for gate in gates_of(model)]).sigmoid()
            highest.append(gates.kthvalue(round(target * len(gates))).values)

    trainers.train(
        model, tmp_path, steps=150, callbacks=[PruningCallback(), trainers.on(on_step_end=note)], logging_steps=50
    )
    assert 0.003 < highest[0] < 0.03
    assert pruning_report(model).sparsity == pytest.approx(target, abs=0.006)


def test_a_run_that_closed_no_gate_says_why(tmp_path):
    model = apply_pruning(tiny.build("llama"), GateConfig(l1=5e-3, own_group=False))
    with pytest.warns(UserWarning, match="No gate closed.*decay"):
        trainers.train(model, tmp_path)
    assert "No gate closed" in str(pruning_report(model))


def test_the_best_model_under_a_fixed_penalty_is_not_a_dense_one(tmp_path):
    model, scores = apply_pruning(tiny.build("llama"), GateConfig(l1=1e3)), iter(range(99, 0, -1))
    best = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 5, "metric_for_best_model": "score"}
    options = {"compute_metrics": lambda _: {"score": next(scores)}}
    trainers.train(
        model, tmp_path, steps=30, trainer_options=options, load_best_model_at_end=True, logging_steps=5, **best
    )
    assert pruning_report(model).sparsity > 0.2


def test_a_weight_that_is_read_past_its_gate_is_refused(tmp_path):
    model = apply_pruning(tiny.build("llama"), GateConfig(l1=1))
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: x @ mlp.up_proj.weight.T @ mlp.down_proj.weight.T
    with pytest.raises(PruningError, match=r"layers\.0\.mlp\.up_proj"):
        trainers.train(model, tmp_path)
