import pytest

from hf_prune import GateConfig, GradualConfig, IMPConfig, PruningError, apply_pruning
from tests import tiny
from tests.training import trainers

CONFIGS = {
    "gradual": GradualConfig(sparsity=0.5),
    "imp": IMPConfig(sparsity=0.5, rounds=2),
    "gate": GateConfig(sparsity=0.5),
}
SAVING = {"save_strategy": "steps", "save_steps": 3}


def prepared(name):
    return apply_pruning(tiny.build("llama"), CONFIGS[name])


@pytest.mark.parametrize("name", ["gradual", "imp"])
def test_a_checkpoint_resumed_without_the_callback_is_an_error(name, tmp_path):
    trainers.train(prepared(name), tmp_path, **SAVING)
    checkpoint = str(tmp_path / "checkpoint-6")
    with pytest.raises(PruningError, match="nothing drives"):
        trainers.train(tiny.load("llama", checkpoint), tmp_path, checkpoint, callbacks=[])


def test_so_is_an_interrupted_run_that_is_resumed_without_it(tmp_path):
    def interrupt(state, **_):
        raise KeyboardInterrupt

    trainer = trainers.make(prepared("gradual"), tmp_path, **SAVING)
    trainer.add_callback(trainers.on(on_save=interrupt))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    with pytest.raises(PruningError, match="nothing drives"):
        trainers.train(trainer.model, tmp_path, True, callbacks=[])


@pytest.mark.parametrize("name", CONFIGS)
def test_a_finalised_model_refuses_an_earlier_checkpoint_and_stays_as_it_is(name, tmp_path):
    trainer = trainers.train(prepared(name), tmp_path, **SAVING)
    before = tiny.snapshot(trainer.model)
    with pytest.raises(PruningError, match="middle of pruning"):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert tiny.same_state(trainer.model, before)


@pytest.mark.filterwarnings("ignore:Unfinished models are not pushed")
@pytest.mark.parametrize("during_training", [False, True])
def test_a_push_after_imp_publishes_the_final_model_alone(during_training, hub, tmp_path):
    options = {"push_to_hub": during_training, "hub_model_id": "user/ticket", **SAVING}
    trainer = trainers.train(prepared("imp"), tmp_path / "run", **options)
    assert not any(repo.files for repo in hub.repos.values())
    trainer.push_to_hub()
    assert [name for name in hub.repos["user/ticket"].files if "safetensors" in name] == ["model.safetensors"]
    assert tiny.same_state(tiny.load("llama", "user/ticket"), trainer.model.state_dict())
    assert trainer.args.hub_strategy == "every_save"


def test_an_unfinished_model_is_not_pushed(hub, tmp_path):
    with pytest.raises(PruningError, match="unfinished"):
        trainers.make(prepared("imp"), tmp_path / "run", hub_model_id="user/ticket").push_to_hub()
    assert not hub.repos
