"""After each fault the error names its cause, and the model and earlier files are as they were."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_prune import (
    FisherConfig,
    HealConfig,
    MagnitudeConfig,
    PruningConfig,
    PruningError,
    SparseGPTConfig,
    Statistics,
    TextSource,
    apply_pruning,
    calibrate,
    pruning_report,
)
from hf_prune.cli.main import main
from hf_prune.evaluation import Baseline, Evaluation, Results, Task
from hf_prune.hub import push, write_card
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")
CONFIGS = {
    "compact": FisherConfig(sparsity=0.5, group_size=8),
    "portable": FisherConfig(sparsity=0.3, group_size=8, layout="portable", keep_experts=True),
    "masked": MagnitudeConfig(sparsity=0.5),
}
every_layout = pytest.mark.parametrize("layout", CONFIGS)


def pruned(layout="compact", seed=0):
    return apply_pruning(tiny.build("qwen3_moe", seed), CONFIGS[layout], tiny.token_ids())


def contents(folder):
    """All but the hidden leftovers of a kill."""
    files = (file for file in folder.rglob("*") if file.is_file() and "partial-" not in str(file))
    return {file: file.read_bytes() for file in files}


def everything(model):
    modules = [
        (type(m), m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]
    tensors = [(p.detach().numpy().tobytes(), p.requires_grad, p.grad) for p in model.parameters()]
    return modules, tensors, model.config.to_dict()


@contextlib.contextmanager
def no_room_beyond(size):
    """The system refuses to let a file grow, as it does on a full disk."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@posix_only
@every_layout
def test_a_full_disk_leaves_the_earlier_checkpoint(layout, tmp_path):
    pruned(layout, seed=1).save_pretrained(tmp_path, max_shard_size="40KB")
    model, files = pruned(layout), contents(tmp_path)
    state = tiny.snapshot(model)
    with pytest.raises(OSError, match=r"Cannot write.*too large"), no_room_beyond(20_000):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == files and not list(tmp_path.glob(".*"))
    assert tiny.same_state(model, state)


@posix_only
@pytest.mark.parametrize("kind", ["config", "statistics", "results", "card"])
def test_a_full_disk_leaves_every_other_earlier_file(kind, tmp_path):
    model = tiny.build("qwen3_moe")
    baseline = Baseline(model, Evaluation(speed=False))
    statistics = calibrate(model, CONFIGS["compact"], tiny.token_ids())
    results = baseline.compare(apply_pruning(model, CONFIGS["compact"], statistics))
    (tmp_path / "README.md").write_text("The author's own words.")
    savers = {"config": CONFIGS["compact"], "statistics": statistics, "results": results}
    save = savers[kind].save_pretrained if kind in savers else lambda folder: write_card(model, folder)
    save(tmp_path)
    files = contents(tmp_path)
    with pytest.raises(OSError, match="too large"), no_room_beyond(100):
        save(tmp_path)
    assert contents(tmp_path) == files


@posix_only
def test_a_full_disk_is_one_message_on_the_command_line(tmp_path, capsys):
    tiny.build("qwen3_moe").save_pretrained(tmp_path / "model")
    command = ["prune", str(tmp_path / "model"), "--method=magnitude", "--output", str(tmp_path / "out"), "--overwrite"]
    assert main([*command, "--sparsity=0.5"]) == 0
    files = contents(tmp_path)
    with no_room_beyond(20_000):
        assert main([*command, "--sparsity=0.6"]) == 1
    assert "hf-prune: error: Cannot write" in capsys.readouterr().err
    assert contents(tmp_path) == files and not list(tmp_path.glob(".*"))


_KILLED = """
import os, signal, sys
import transformers
from hf_prune import MagnitudeConfig, apply_pruning
from hf_prune.cli.main import main

write = transformers.modeling_utils.safe_save_file
def write_half(tensors, file, **options):
    write(tensors, file, **options)
    os.truncate(file, os.path.getsize(file) // 2)
    os.kill(os.getpid(), signal.SIGKILL)
transformers.modeling_utils.safe_save_file = write_half
if sys.argv[1] == "command":
    main(["prune", "model", "--method=magnitude", "--sparsity=0.7", "--output=out", "--overwrite"])
model = transformers.AutoModelForCausalLM.from_pretrained("model")
apply_pruning(model, MagnitudeConfig(sparsity=0.7)).save_pretrained("out")
"""


@posix_only
@pytest.mark.parametrize("route", ["python", "command"])
def test_a_kill_while_saving_leaves_the_earlier_checkpoint(route, tmp_path):
    tiny.build("qwen3_moe").save_pretrained(tmp_path / "model")
    pruned().save_pretrained(tmp_path / "out", max_shard_size="40KB")
    files = contents(tmp_path)
    assert subprocess.run([sys.executable, "-c", _KILLED, route], cwd=tmp_path).returncode == -signal.SIGKILL
    assert contents(tmp_path) == files


@pytest.mark.parametrize("sizes", [("1GB", "40KB"), ("40KB", "1GB"), ("20KB", "40KB")])
def test_a_save_leaves_no_earlier_weights_to_be_loaded_and_all_other_files(sizes, tmp_path):
    pruned("masked", seed=1).save_pretrained(tmp_path / "used", max_shard_size=sizes[0])
    (tmp_path / "used" / "model.bin").write_text("mine")
    model = pruned("masked")
    for folder in ("used", "fresh"):
        model.save_pretrained(tmp_path / folder, max_shard_size=sizes[1])
    assert {*os.listdir(tmp_path / "used")} == {*os.listdir(tmp_path / "fresh"), "model.bin"}
    assert tiny.same_state(tiny.load("qwen3_moe", tmp_path / "used"), model.state_dict())


@pytest.mark.parametrize("fault", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("config", [CONFIGS["compact"], SparseGPTConfig(sparsity=0.5)], ids=["fisher", "sparsegpt"])
def test_a_fault_in_any_pass_of_calibration_leaves_the_model(config, fault):
    model, calls, fails_at = tiny.build("qwen3_moe").train(), [], [0]
    model.lm_head.requires_grad_(False)

    def count(*_):
        calls.append(None)
        if len(calls) == fails_at[0]:
            raise fault

    model.model.embed_tokens.register_forward_hook(count)
    model.model.layers[-1].input_layernorm.register_forward_hook(count)  # blocks also run on their own
    before, expected = everything(model), apply_pruning(tiny.build("qwen3_moe"), config, tiny.token_ids())
    while True:
        calls.clear()
        fails_at[0] += 1
        try:
            apply_pruning(model, config, tiny.token_ids())
            break
        except fault:
            assert everything(model) == before
    assert fails_at[0] > 3
    assert tiny.same_state(model, expected.state_dict())


@pytest.mark.parametrize("name", ["model.layers.1.mlp.experts.down_proj", "model.layers.0.self_attn.q_proj.weight"])
def test_nan_in_a_weight_is_named_before_the_model_runs(name):
    model = tiny.build("qwen3_moe")
    model.get_parameter(name).data.view(-1)[5] = torch.nan
    model.register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    before = everything(model)
    with pytest.raises(PruningError, match=rf"{name.rpartition('.')[0]}.*NaN"):
        apply_pruning(model, CONFIGS["compact"], tiny.token_ids())
    assert everything(model) == before


def test_an_overflow_stops_calibration_at_its_first_batch():
    model, calls = tiny.build("llama", dtype=torch.float16), []
    model.model.layers[0].mlp.up_proj.weight.data.fill_(60000)
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    with pytest.raises(PruningError, match=r"NaN.*bfloat16"):
        apply_pruning(model, FisherConfig(sparsity=0.5, calibration_batch_size=1), tiny.token_ids())
    assert len(calls) == 1


@pytest.mark.parametrize(("fault", "message"), [("nan", "NaN"), ("cut", "Cannot read"), ("newer", "upgrade hf_prune")])
def test_damaged_statistics_are_refused(fault, message, tmp_path):
    model, file = tiny.build("qwen3_moe"), tmp_path / "statistics.safetensors"
    statistics, before = calibrate(model, CONFIGS["compact"], tiny.token_ids()), everything(model)
    if fault == "nan":
        statistics["model.layers.1.mlp.experts"]["covariance"][3, 3] = torch.nan
    statistics.save_pretrained(tmp_path)
    if fault == "cut":
        file.write_bytes(file.read_bytes()[:-9])
    elif fault == "newer":
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        save_file(tensors, file, {"format_version": "99", "hf_prune_model": statistics.model})
    with pytest.raises(PruningError, match=message):
        apply_pruning(model, CONFIGS["compact"], tmp_path)
    assert everything(model) == before
    assert fault != "nan" or Statistics.from_pretrained(file).model == statistics.model


@pytest.mark.parametrize(("kind", "name"), [(PruningConfig, "pruning_config.json"), (Results, "evaluation.json")])
@pytest.mark.parametrize(
    ("text", "message"), [('{"format_version": 99}', "upgrade hf_prune"), ('{"form', "not a JSON")]
)
def test_a_newer_or_damaged_json_file_is_refused(kind, name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(PruningError, match=message):
        kind.from_pretrained(tmp_path)


def _cut_a_shard(folder, config):
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])


@every_layout
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_cut_a_shard, "model-00002"),
        (lambda folder, config: sorted(folder.glob("*.safetensors"))[1].unlink(), "model-00002"),
        (lambda folder, config: config.update(moe_intermediate_size=8), "config"),
        (lambda folder, config: config.update(moe_intermediate_size=10**9), "config"),
        (lambda folder, config: config.update(num_experts=10**9, num_local_experts=10**9), "config"),
        (lambda folder, config: config.update(num_hidden_layers=10**6), "layers"),
        (lambda folder, config: config.update(vocab_size=10**9), "config"),
        (lambda folder, config: config["hf_prune"].update(format_version=99), "upgrade hf_prune"),
    ],
    ids=["cut", "missing", "narrow", "wide", "many", "deep", "vocabulary", "newer"],
)
def test_a_damaged_checkpoint_is_refused_by_its_cause(layout, damage, message, tmp_path, capsys):
    pruned(layout).save_pretrained(tmp_path, max_shard_size="40KB")
    config = json.loads((tmp_path / "config.json").read_text())
    damage(tmp_path, config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["inspect", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err.rpartition("hf-prune: error:")[2]
    if layout == "compact":
        with pytest.raises(PruningError, match=message):
            tiny.load("qwen3_moe", tmp_path)


def test_an_upload_that_is_cut_off_leaves_the_repository_and_can_be_repeated(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    push(pruned(seed=1), "user/model")
    model, remote = pruned(), dict(hub.repos["user/model"].files)
    model.save_pretrained(tmp_path / "model")
    files, hub.cut_uploads = contents(tmp_path / "model"), True
    with pytest.raises(PruningError, match=r"push to user/model failed.*model\.safetensors"):
        push(tmp_path / "model", "user/model")
    assert hub.repos["user/model"].files == remote and contents(tmp_path / "model") == files
    hub.cut_uploads = False
    push(tmp_path / "model", "user/model")
    assert pruning_report(tiny.load("qwen3_moe", "user/model")) == pruning_report(model)


def test_a_request_past_the_limit_reads_nothing():
    with pytest.raises(PruningError, match="over the limit of 16,777,216 tokens"):
        config = FisherConfig(sparsity=0.5, calibration_samples=10**9)
        apply_pruning(tiny.build("llama"), config, iter(lambda: "endless", None), tiny.tokenizer())


@pytest.mark.parametrize(
    ("kind", "wrong", "right"),
    [
        (FisherConfig, "sparsty", "sparsity"),
        (HealConfig, "LEARNING_RATE", "learning_rate"),
        (Evaluation, "text", "texts"),
        (Task, "limits", "limit"),
        (TextSource, "colum", "column"),
    ],
)
def test_a_misspelt_keyword_suggests_the_right_one(kind, wrong, right):
    with pytest.raises(PruningError, match=f"Did you mean '{right}'"):
        kind(**{wrong: 1})
