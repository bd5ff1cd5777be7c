import gc

import pytest
import torch

from hf_prune import IMPConfig, PruningCallback, PruningError, apply_pruning, control_ticket, pruning_report
from tests import tiny
from tests.training import trainers


def search(config, folder, scores=None, **settings):
    """Run IMP. Return the trainer, the weights after each step, and the weights, state and rate before each."""
    model = apply_pruning(tiny.build("llama"), config)
    weights = lambda: {name: parameter.detach().clone() for name, parameter in model.named_parameters()}  # noqa: E731
    after, before = {0: weights()}, {}
    probe = trainers.on(
        on_step_end=lambda state, **_: after.update({state.global_step: weights()}),
        on_step_begin=lambda state, optimizer, **_: before.update(
            {state.global_step: (weights(), len(optimizer.state), optimizer.param_groups[0]["lr"])}
        ),
    )
    if scores is not None:
        scores = iter(scores)
        settings |= {
            "eval_strategy": "steps",
            "trainer_options": {"compute_metrics": lambda _: {"error": next(scores)}},
        }
    return trainers.train(model, folder, steps=12, callbacks=[probe, PruningCallback()], **settings), after, before


def assert_rewound(weights, point, trained):
    for name, weight in weights.items():
        assert torch.equal(weight, point[name] * (weight != 0))
    gone = torch.cat([trained[name][weight == 0] for name, weight in weights.items() if "proj" in name])
    kept = torch.cat([trained[name][weight != 0] for name, weight in weights.items() if "proj" in name])
    assert gone.abs().max() <= kept.abs().min()


@pytest.mark.parametrize("rewind", ["init", 2, "lr"])
def test_survivors_equal_the_rewind_point_and_the_optimizer_is_fresh(rewind, tmp_path):
    trainer, after, before = search(IMPConfig(rounds=2, rate=0.5, rewind=rewind), tmp_path)
    for step in (4, 8):
        weights, optimizer_state, rate = before[step]
        assert_rewound(weights, after[{"init": 0, 2: 2, "lr": step}[rewind]], after[step])
        assert optimizer_state == 0
        assert rate == before[2 if rewind == 2 else 0][2]
    assert before[3][2] == pytest.approx(before[0][2] / 4)
    assert [entry["sparsity"] for entry in pruning_report(trainer.model).rounds] == [0, 0.5, 0.75]
    assert tiny.same_state(
        tiny.load("llama", tmp_path / "_rounds" / "round-1").model.layers[0],
        {k.removeprefix("model.layers.0."): v for k, v in after[8].items() if "layers.0" in k},
    )


def test_two_thresholds_set_the_rewind_point_and_end_the_rounds(tmp_path):
    config = IMPConfig(rounds=2, rate=0.3, metric="error", rewind_threshold=0.5, prune_threshold=0.1)
    with pytest.warns(UserWarning, match="Round 2 missed prune_threshold.*ticket of round 1"):
        trainer, after, before = search(config, tmp_path, [0.9, 0.4, 0.05, 0.3, 0.1, 0.3, 0.3, 0.2, 0.2])
    for step in (3, 5):
        assert_rewound(before[step][0], after[2], after[step])
    report = pruning_report(trainer.model)
    assert [(entry["steps"], entry["passed"]) for entry in report.rounds] == [(3, True), (2, True), (4, False)]
    assert all(torch.equal(parameter, after[5][name]) for name, parameter in trainer.model.named_parameters())
    assert report.sparsity == pytest.approx(0.3, abs=1e-4)


def test_a_fall_in_quality_returns_the_last_good_ticket(tmp_path):
    config = IMPConfig(rounds=3, rate=0.5, structure="unit", metric="error", max_drop=0.05)
    with pytest.warns(UserWarning, match="max_drop"):
        trainer, after, _ = search(config, tmp_path, [0.10, 0.14, 0.16], eval_steps=3)
    assert trainer.state.global_step == 9
    assert trainer.model.config.intermediate_size == 24
    assert torch.equal(trainer.model.lm_head.weight, after[6]["model.embed_tokens.weight"])


def test_a_layers_last_unit_stays(tmp_path):
    trainer, _, _ = search(IMPConfig(rounds=5, rate=0.9, structure="unit"), tmp_path)
    assert [row.kept for row in pruning_report(trainer.model).layers] == [1, 1]


def test_memory_stays_flat_over_ten_rounds(tmp_path):
    sizes = []

    def measure(state, **_):
        gc.collect()
        sizes.append(sum(item.numel() for item in gc.get_objects() if type(item) is torch.Tensor))

    model = apply_pruning(tiny.build("llama"), IMPConfig(rounds=10, save_rounds=False))
    trainers.train(model, tmp_path, steps=11, callbacks=[PruningCallback(), trainers.on(on_step_end=measure)])
    assert max(sizes[2:]) - sizes[2] < 1000


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (IMPConfig(rounds=20), "at least as many steps"),
        (IMPConfig(rounds=2, rewind=9), "first round"),
        (IMPConfig(rounds=2, max_drop=1), "eval_dataset"),
    ],
)
def test_a_search_that_cannot_work_is_refused(config, message, tmp_path):
    with pytest.raises(PruningError, match=message):
        search(config, tmp_path)


def test_controls_have_fresh_weights_and_the_same_or_a_random_mask(tmp_path):
    ticket = search(IMPConfig(rounds=1, rate=0.5), tmp_path)[0].model
    weight = lambda model: model.model.layers[0].mlp.up_proj.weight  # noqa: E731
    reinit, random = (control_ticket(ticket, control) for control in ("reinit", "random"))
    assert not torch.equal(weight(reinit), weight(ticket))
    for model in (reinit, random):
        trainers.train(model, tmp_path, steps=2, callbacks=[])
    assert torch.equal(weight(reinit) == 0, weight(ticket) == 0)
    assert not torch.equal(weight(random) == 0, weight(ticket) == 0)
    assert [row.kept for row in pruning_report(random).layers] == [row.kept for row in pruning_report(ticket).layers]
