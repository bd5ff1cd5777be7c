import json

import pytest
import torch
from safetensors.torch import load_file

from hf_prune import (
    FisherConfig,
    GateConfig,
    PruningError,
    ReapConfig,
    SparseGPTConfig,
    WandaConfig,
    apply_pruning,
    calibrate,
    load_on_disk,
    pruning_report,
)
from hf_prune.calibration import collect, progress
from hf_prune.cli.main import main
from hf_prune.offloading import paging
from hf_prune.support.files import default_folder
from tests import tiny
from tests.calibration.two_processes import CASES

ATOMS = FisherConfig(sparsity=0.4, group_size=1, calibration_batch_size=2)


def saved(family, folder, **options):
    tiny.build(family).save_pretrained(folder, **options)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def command(tmp_path, output):
    data = ["--calibration", "python", "--set", "calibration_samples=6", "--group-size", "4", "--device", "cpu"]
    return ["prune", str(tmp_path / "model"), "--sparsity", "0.25", *data, "--output", str(tmp_path / output)]


def test_two_processes_share_the_batches_and_make_the_plan_of_one(tmp_path, run_python):
    saved("qwen3_moe", tmp_path / "model")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = ["--local-addr=127.0.0.1", "-m", "tests.calibration.two_processes", tmp_path]
    run_python(*launch, *script, *command(tmp_path, "two"), CUDA_VISIBLE_DEVICES="")
    notes = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert [note["batches"] for note in notes] == [3, 2]
    assert all("differ in their data" in note["error"] for note in notes)
    for family, config in CASES.items():
        first, second = (load_file(tmp_path / f"{family}-{rank}.safetensors") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        alone = apply_pruning(tiny.build(family), config, tiny.token_ids(10))
        torch.testing.assert_close(
            first, dict(alone.state_dict()), rtol=0, atol=1e-6 if family == "granitemoe" else 1e-4
        )
    assert main(command(tmp_path, "one")) == 0
    two, one = (tiny.snapshot(tiny.load("qwen3_moe", tmp_path / name)) for name in ("two", "one"))
    torch.testing.assert_close(two, one, rtol=0, atol=1e-6)  # the refit's sums are in fp32


@pytest.mark.parametrize("route", ["device_map", "load_on_disk"])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("granitemoe", ATOMS),
        ("laguna", FisherConfig(sparsity=0.4, group_size=4, layout="masked")),
        ("qwen3_moe", FisherConfig(sparsity=0.5, group_size=8, layout="portable")),
        ("qwen3_moe", ReapConfig(sparsity=0.25)),
        ("llama", FisherConfig(sparsity=0.4)),
        ("llama", SparseGPTConfig(sparsity=0.5, layout="compact")),
        ("qwen2", WandaConfig(structure="2:4")),
    ],
)
def test_a_model_on_disk_is_pruned_as_one_in_memory(family, config, route, tmp_path):
    folder = saved(family, tmp_path / "model", max_shard_size="40KB")
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    if route == "device_map":
        places = {"model.layers.0": "cpu", **dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm"), "disk")}
        places |= {"model.rotary_emb": "cpu"} | {
            f"model.layers.{n}": "disk" for n in range(1, 2 + (family == "laguna"))
        }
        model = tiny.load(family, folder, device_map=places, offload_folder=tmp_path / "work")
        tiny.logits(model)
    else:
        model = load_on_disk(folder, folder=tmp_path / "work")
    expected = apply_pruning(tiny.load(family, folder), config, tiny.token_ids())
    apply_pruning(model, config, tiny.token_ids())
    paging._trim()
    assert tiny.same_state(model, expected.state_dict())
    assert pruning_report(model) == pruning_report(expected)
    assert all(paging.is_paged(tensor) for tensor in model.model.layers[1].parameters() if tensor.ndim > 1)
    assert torch.equal(tiny.logits(model), tiny.logits(expected))
    model.save_pretrained(tmp_path / "out", max_shard_size="40KB")
    assert tiny.same_state(tiny.load(family, tmp_path / "out"), expected.state_dict())
    assert tiny.same_state(load_on_disk(tmp_path / "out"), expected.state_dict())
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_the_command_goes_from_checkpoint_to_checkpoint_and_leaves_no_working_copy(tmp_path):
    saved("qwen3_moe", tmp_path / "model")
    measure = ["--eval-text", "python:held-out", "--eval-samples", "2"]
    assert main([*command(tmp_path, "low"), *measure, "--low-memory", str(tmp_path / "work")]) == 0
    assert main([*command(tmp_path, "plain"), *measure]) == 0
    for file in ("model.safetensors", "config.json", "generation_config.json", "evaluation.json"):
        assert (tmp_path / "low" / file).read_bytes() == (tmp_path / "plain" / file).read_bytes(), file
    assert not list((tmp_path / "work").iterdir())


@pytest.mark.parametrize(
    ("config", "message"), [(FisherConfig(sparsity=0.99), "highest possible"), (GateConfig(l1=1), "cannot be trained")]
)
def test_an_offloaded_model_is_refused_before_it_is_copied(config, message, tmp_path):
    model = tiny.load(
        "granitemoe", saved("granitemoe", tmp_path), device_map={"": "disk"}, offload_folder=tmp_path / "w"
    )
    with pytest.raises(PruningError, match=message):
        apply_pruning(model, config, tiny.token_ids())
    assert all(parameter.is_meta for parameter in model.parameters())


def test_a_calibration_goes_on_from_its_last_save_but_only_for_the_same_weights(monkeypatch):
    ids, calls, backward = tiny.token_ids(10), [], collect.backward
    expected = calibrate(tiny.build("granitemoe"), ATOMS, ids)

    def dying(*arguments):
        calls.append(backward(*arguments))
        if len(calls) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(collect, "backward", dying)
    monkeypatch.setattr(progress, "_SECONDS", 0)
    monkeypatch.setattr(progress, "_SHARE", float("inf"))
    with pytest.raises(KeyboardInterrupt):
        calibrate(tiny.build("granitemoe"), ATOMS, ids)
    calibrate(tiny.build("granitemoe", seed=1), ATOMS, ids)
    assert len(calls) == 4 + 5
    resumed = calibrate(tiny.build("granitemoe"), ATOMS, ids)
    assert len(calls) == 4 + 5 + 2
    torch.testing.assert_close(resumed.sums, expected.sums, rtol=0, atol=0)
    assert not list(default_folder().glob("calibration-*"))
