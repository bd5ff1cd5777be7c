"""What holds for every method in training."""

import shutil

import pytest
import torch
import transformers

from hf_prune import (
    FisherConfig,
    GateConfig,
    GradualConfig,
    IMPConfig,
    MagnitudeConfig,
    PruningCallback,
    PruningError,
    apply_pruning,
    finalize_pruning,
    pruning_report,
)
from tests import tiny
from tests.training import trainers, two_processes

ATOMS = {"structure": "unit", "group_size": 2}
CONFIGS = {
    "gate": GateConfig(sparsity=0.5),
    "gate atoms": GateConfig(sparsity=0.5, **ATOMS),
    "gradual": GradualConfig(sparsity=0.5, layout="compact"),
    "gradual atoms": GradualConfig(sparsity=0.5, **ATOMS),
    "imp": IMPConfig(sparsity=0.5, rounds=2, rewind=1),
    "imp atoms": IMPConfig(sparsity=0.5, rounds=2, layout="masked", **ATOMS),
    "masked": MagnitudeConfig(sparsity=0.5),
    "bitmask": MagnitudeConfig(sparsity=0.5, layout="compact"),
    "compact": FisherConfig(sparsity=0.5, **ATOMS),
}
every_method = pytest.mark.parametrize("name", CONFIGS)


def prepared(name):
    return apply_pruning(tiny.build("qwen3_moe"), CONFIGS[name], tiny.token_ids())


@every_method
def test_ten_steps_equal_some_steps_a_resume_and_the_rest(name, tmp_path):
    whole = trainers.train(prepared(name), tmp_path / "run", save_strategy="steps", save_steps=1)
    assert pruning_report(whole.model).sparsity == pytest.approx(0.5, abs=1e-3)
    for step in (3, 5, 8):
        moved = shutil.move(tmp_path / "run" / f"checkpoint-{step}", tmp_path / f"moved-{step}")
        model = tiny.load("qwen3_moe", moved) if step == 5 else prepared(name)
        resumed = trainers.train(
            model, tmp_path / "other", str(moved), restore_callback_states_from_checkpoint=step == 8
        )
        assert tiny.same_state(resumed.model, whole.model.state_dict())
        for key in ("loss", "sparsity", "gate_l1", "imp_round"):
            assert trainers.logged(resumed, key) == trainers.logged(whole, key)


@every_method
def test_checkpoints_from_the_middle_and_the_end_load_exactly(name, tmp_path):
    seen = {}
    probe = trainers.on(on_save=lambda state, model, **_: seen.update({state.global_step: tiny.logits(model)}))
    trainer = trainers.train(
        prepared(name), tmp_path, callbacks=[PruningCallback(), probe], save_strategy="steps", save_steps=5
    )
    assert torch.equal(tiny.logits(tiny.load("qwen3_moe", tmp_path / "checkpoint-5")), seen[5])
    trainer.save_model(tmp_path / "final")
    final = tiny.load("qwen3_moe", tmp_path / "final")
    assert tiny.same_state(final, trainer.model.state_dict())
    assert hasattr(final.config, "quantization_config") == (CONFIGS[name].layout == "compact")
    assert tiny.same_state(finalize_pruning(final), trainer.model.state_dict())


@every_method
def test_the_best_model_is_never_a_denser_one(name, tmp_path):
    """The metric worsens at every step, so the best checkpoint is the first at the final sparsity."""
    seen, scores = {}, iter(range(99, 0, -1))
    probe = trainers.on(
        on_save=lambda state, model, **_: seen.update({state.global_step: model.lm_head.weight.clone()})
    )
    trainer = trainers.train(
        prepared(name),
        tmp_path,
        callbacks=[PruningCallback(), probe],
        trainer_options={"compute_metrics": lambda _: {"score": next(scores)}},
        **{"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1},
        **{"load_best_model_at_end": True, "metric_for_best_model": "score"},
    )
    best = 7 if name.split()[0] in ("gate", "gradual", "imp") else 1
    assert torch.equal(trainer.model.lm_head.weight, seen[best])
    assert pruning_report(trainer.model).sparsity == pytest.approx(0.5, abs=1e-3)
    checkpoint = finalize_pruning(tiny.load("qwen3_moe", tmp_path / f"checkpoint-{best}"))
    assert tiny.same_state(trainer.model, checkpoint.state_dict())


@every_method
def test_accumulation_and_activation_checkpointing_change_nothing(name, tmp_path):
    settings = {"steps": 6, "optim": "sgd", "learning_rate": 0.1}
    plain = trainers.train(prepared(name), tmp_path, **settings)
    is_renamed = "activation_checkpointing" in transformers.TrainingArguments.__dataclass_fields__
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    split["activation_checkpointing" if is_renamed else "gradient_checkpointing"] = True
    torch.testing.assert_close(
        trainers.train(prepared(name), tmp_path, **settings, **split).model.state_dict(),
        plain.model.state_dict(),
        atol=1e-4,
        rtol=1e-3,
    )


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bf16_as_autocast_and_as_weights(name, dtype, tmp_path):
    model = apply_pruning(tiny.build("llama", dtype=dtype), CONFIGS[name], tiny.token_ids())
    trainer = trainers.train(model, tmp_path, bf16=dtype == torch.float32)
    assert pruning_report(model).sparsity == pytest.approx(0.5, abs=0.01)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert all(0 < loss < 10 for loss in trainers.logged(trainer, "loss"))


@pytest.mark.filterwarnings("ignore:No gate closed")
def test_two_processes_equal_one(tmp_path, run_python):
    local = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run_python("-m", "torch.distributed.run", *local, "-m", "tests.training.two_processes", tmp_path)
    for name, config in two_processes.CONFIGS.items():
        model = apply_pruning(tiny.build("llama"), config)
        trainers.train(model, tmp_path, per_device_train_batch_size=16, **two_processes.SETTINGS)
        first, second = (torch.load(tmp_path / f"{name}-{rank}.pt") for rank in (0, 1))
        assert all(torch.equal(first[key], second[key]) for key in first)
        torch.testing.assert_close(first, model.state_dict())


def test_sparsity_and_penalty_reach_loggers_that_come_first(tmp_path):
    seen = []
    logger = trainers.on(on_log=lambda state, logs, **_: seen.append(dict(logs)))
    trainer = trainers.train(prepared("gate"), tmp_path, callbacks=[logger, PruningCallback()])
    assert [logs["sparsity"] for logs in seen[:-1]] == trainers.logged(trainer, "sparsity")
    assert seen[0]["gate_penalty"] == trainer.state.log_history[0]["gate_penalty"] > 0


def test_gradual_follows_the_cubic_curve(tmp_path):
    model = apply_pruning(tiny.build("llama"), GradualConfig(sparsity=0.8, start=0.2, end=0.6, updates=4))
    expected = [0, 0, *(0.8 * (1 - (1 - part / 4) ** 3) for part in (1, 2, 3)), *[0.8] * 5]
    assert trainers.logged(trainers.train(model, tmp_path), "sparsity") == pytest.approx(expected, abs=1e-4)


def test_a_reloaded_masked_checkpoint_keeps_its_zeros(tmp_path):
    prepared("masked").save_pretrained(tmp_path / "model")
    model = tiny.load("qwen3_moe", tmp_path / "model")
    trainers.train(model, tmp_path)
    assert pruning_report(model).sparsity == 0.5


def test_a_touched_moe_resumes_without_the_callback(tmp_path):
    whole = trainers.train(prepared("masked"), tmp_path, callbacks=[], save_strategy="steps", save_steps=5)
    resumed = trainers.train(prepared("masked"), tmp_path, str(tmp_path / "checkpoint-5"), callbacks=[])
    assert tiny.same_state(resumed.model, whole.model.state_dict())


@pytest.mark.parametrize("name", ["gate", "imp", "gradual"])
def test_a_forgotten_callback_is_an_error(name, tmp_path):
    model = prepared(name)
    assert "not finished" in str(pruning_report(model))
    with pytest.raises(PruningError, match=r"callbacks=\[PruningCallback\(\)\]"):
        trainers.train(model, tmp_path, callbacks=[])


def test_a_forgotten_config_is_an_error(tmp_path):
    with pytest.raises(PruningError, match="apply_pruning"):
        trainers.train(tiny.build("llama"), tmp_path)


@pytest.mark.parametrize("name", ["FSDP", "DeepSpeed"])
def test_sharded_training_is_refused_before_it_begins(name, tmp_path, monkeypatch):
    trainer = trainers.make(prepared("gate"), tmp_path)
    monkeypatch.setattr(trainer.args, name.lower(), True)
    with pytest.raises(PruningError, match=name):
        PruningCallback().on_init_end(trainer.args, trainer.state, trainer.control, model=trainer.model)


def test_a_reloaded_gated_checkpoint_still_needs_the_callback(tmp_path):
    prepared("gate").save_pretrained(tmp_path)
    with pytest.raises(PruningError, match="nothing drives"):
        trainers.train(tiny.load("qwen3_moe", tmp_path), tmp_path, callbacks=[])


def test_a_trainer_whose_parameters_were_replaced_is_refused(tmp_path):
    trainer = trainers.train(prepared("gradual atoms"), tmp_path)
    with pytest.raises(PruningError, match="new Trainer"):
        trainer.train()


def test_finishing_early_says_that_there_was_no_recovery():
    with pytest.warns(UserWarning, match="no recovery"):
        assert pruning_report(finalize_pruning(prepared("gradual"))).sparsity == 0.5
