"""Cut heads and sublayers from a tiny model of each family: `python -m tests.sublayer_survey [NAME...]`.

Without names it rewrites the last section of docs/families.md. It needs a system that can fork.
"""

import collections
import contextlib
import copy
import functools
import gc
import importlib
import inspect
import itertools
import multiprocessing
import re
import resource
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import transformers as tf

from hf_prune import PruningConfig, PruningError, apply_pruning, register_method
from hf_prune.structures.structure import STRUCTURES
from tests import families, tiny
from tests.family_survey import PAGE, SUBLAYERS_HEADING, VERSION, split_page

PRUNED, REFUSED, NONE_FOUND, NOT_BUILT, WRONG = "pruned", "refused", "none found", "not built", "wrong"
_MEANINGS = {
    PRUNED: "The compact model has the outputs of its masked twin, also in `generate`, and reloads exactly.",
    REFUSED: "A `PruningError` names the module and the reason, before calibration, and the model is unchanged.",
    NONE_FOUND: "The same error says that the model has no such part that hf_prune recognises.",
    NOT_BUILT: "The survey could not make a tiny stock model that runs and reloads. The family is untested.",
    WRONG: "Any other result or error.",
}
_INTRODUCTION = """
Heads and sublayers are found by their shapes, and each kind is cut on trial before calibration, to check that the cut
does what zeros would. `structure="head"` and `"layer"` refuse a module that fails, and `exclude_modules` spares it.
`flops`, `size` and `speedup` leave it whole and say so in the report.

`python -m tests.sublayer_survey` takes a tiny random model of each of the {total} families in
{version}. It removes half of each attention's heads, and separately the first half of the sublayers. Parts that
its inputs do not reach, such as a vision tower on text, are spared. Given names of families, it prints their reasons.

| Outcome | Heads | Sublayers | Meaning |
|---|---|---|---|"""
_SECONDS, _BYTES = 30, 3 << 30
_CLASSES = (
    "ForCausalLM",
    "LMHeadModel",
    "ForMaskedLM",
    "ForImageClassification",
    "ForConditionalGeneration",
    "Model",
    "Encoder",
)
_SIZES = {
    r"(\w+_)?(num|n)_(key_value|kv)_heads": 2,
    r"(\w+_)?(num|n)_(\w+_)?heads?|\w+_attention_heads": 4,
    r"\w*head_dim|d_head|d_kv": 8,
    r"n_embd|dim|emb_dim|embedding_size|word_embed_proj_dim|(cross_attention|encoder|pooler)_hidden_size": 32,
    r"hidden_dim|ffn_dim|d_inner|dff": 24,
    r"n_layer": 2,
    r"rotary_dim": 4,
    r"max_length": 20,
}
#: Latent attention needs as many key heads as query heads, and hybrids may have no attention in their first layers.
_ATTEMPTS = (_SIZES, {}, {"num_hidden_layers": 4})


@dataclass
class EarliestConfig(PruningConfig):
    """The first blocks' sublayers go, on which later ones may depend. Neighbouring blocks lose different heads."""


@register_method("earliest", EarliestConfig)
def earliest_score(target, statistics, config):
    block = int(re.findall(r"\.(\d+)\b", f".0.{target.name}")[-1])
    return torch.arange(float(target.size)).roll(block + 1) + block


def family_names():
    return sorted(_files().keys() - {"auto"})


@functools.cache
def _files():
    """For each family, its file of models. Of several, such as data2vec's, the first."""
    files = sorted(Path(tf.__file__).parent.glob("models/*/modeling_*.py"), reverse=True)
    return {file.parent.name: file.stem for file in files}


def _candidate_inputs(model):
    config, arguments = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or 32
    sides = [side, side] if isinstance(side, int) else side[-2:]
    text = {"input_ids": tiny.token_ids(2, 12)}
    if "attention_mask" in arguments:
        text["attention_mask"] = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    image = {"pixel_values": torch.randn(2, getattr(vision, "num_channels", 3), *sides)}
    audio = [{"input_values": torch.randn(2, *shape)} for shape in ([1600], [20, _features(config)], [1, 1600])]
    audio.append({"input_features": torch.randn(2, 20, _features(config))})
    decoder = {"decoder_input_ids": tiny.token_ids(2, 6, seed=1)} if "decoder_input_ids" in arguments else {}
    for batch in (text, image, text | image, *audio):
        if batch.keys() <= arguments.keys():
            yield batch | decoder


def _features(config):
    return getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)


@torch.no_grad()
def _output(model, batch):
    torch.manual_seed(0)
    output = model(**batch)
    values = output.values() if isinstance(output, dict) else output
    return next(value for value in values if torch.is_tensor(value) and value.is_floating_point() and value.ndim)


def _decoded(model, batch):
    """The logits of three steps with the default cache."""
    inputs = {name: value[:1] for name, value in batch.items() if name != "decoder_input_ids"}
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(model.generate(**inputs, **options).logits)


def _reloaded(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder)


def _build(model_class, sizes):
    config = model_class.config_class(**families.tiny_settings(model_class.config_class(), sizes))
    with torch.device("meta"):
        assert model_class(copy.deepcopy(config)).num_parameters() < 1e7
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():  # large enough for a wrong slice to show, and with no gate that starts closed
        for tensor in model.parameters():
            if tensor.is_floating_point():
                tensor.add_(torch.randn_like(tensor) * 0.1)
    return model


def runnable(family):
    """The first of the family's classes that comes out tiny and runs, and its inputs."""
    with contextlib.suppress(Exception):  # a family can need a library that is not installed
        module = importlib.import_module(f"transformers.models.{family}.{_files()[family]}")
        names = [n for end in _CLASSES for n in sorted(module.__all__, key=len) if n.endswith(end)]
        for name, sizes in itertools.product([name for name in names if "PreTrained" not in name][:3], _ATTEMPTS):
            with contextlib.suppress(Exception):
                model = _build(getattr(module, name), sizes)
                for batch in _candidate_inputs(model):
                    with contextlib.suppress(Exception):
                        assert _output(model, batch).isfinite().all()
                        return model, batch
    return None


def _unreached(model, batch, structure):
    """The parts that these inputs do not run, as text does not run a vision tower."""
    reached = set()
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: reached.add(f"{name}.")))
        _output(model, batch)
    names = {candidate.name.removesuffix(".*") for candidate in STRUCTURES[structure].find(model)}
    return [name for name in names if not any(other.startswith(f"{name}.") for other in reached)]


def _assert_agree(observe, model, twin, original):
    """A failure that the stock model shares is not ours."""
    try:
        torch.testing.assert_close(observe(model), observe(twin), atol=1e-4, rtol=1e-3)
    except Exception as error:
        try:
            torch.testing.assert_close(observe(original), observe(copy.deepcopy(original)))
        except Exception:
            return
        raise error from None


def outcome(original, batch, structure):
    """PRUNED, or the refusal. It raises if anything else happens."""
    settings = {"structure": structure, "sparsity": 0.51, "scope": "layer" if structure == "head" else "global"}
    settings["exclude_modules"] = _unreached(original, batch, structure) or None
    compact, masked = copy.deepcopy(original), copy.deepcopy(original)
    try:
        apply_pruning(compact, EarliestConfig(**settings), [batch])
    except PruningError as error:
        assert tiny.same_state(compact, original.state_dict())
        return f"{REFUSED}: {error}"
    apply_pruning(masked, EarliestConfig(**settings, layout="masked"), [batch])
    assert compact.num_parameters() < original.num_parameters()
    torch.testing.assert_close(_output(compact, batch), _output(masked, batch), atol=1e-4, rtol=1e-3)
    if original.can_generate():
        _assert_agree(lambda model: _decoded(model, batch), compact, masked, original)
    try:
        loaded = _reloaded(compact)
        assert tiny.same_state(loaded, compact.state_dict())
        torch.testing.assert_close(_output(loaded, batch), _output(compact, batch), atol=1e-4, rtol=1e-3)
    except Exception as error:
        with contextlib.suppress(Exception):
            stock = _reloaded(original)
            if tiny.same_state(stock, original.state_dict()):
                torch.testing.assert_close(_output(stock, batch), _output(original, batch), atol=1e-4, rtol=1e-3)
                return f"{WRONG}: on reloading, {error!r}"
        return f"{NOT_BUILT}: the stock model does not reload"
    return PRUNED


def _work(family, pipe):
    limit = psutil.Process().memory_info().vms + _BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    built = runnable(family)
    pipe.send(built is not None)
    for structure in ("head", "layer") if built else ():
        try:
            pipe.send(outcome(*built, structure))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            pipe.send(f"{WRONG}: {error!r} at {Path(place.filename).name}:{place.lineno}")


def guarded_outcomes(family):
    """The outcomes for heads and for sublayers, from a process with limits on its time and memory."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_work, args=(family, sender))
    process.start()
    sender.close()

    def receive(default):
        with contextlib.suppress(EOFError):
            return receiver.recv() if receiver.poll(_SECONDS) else default
        return default

    outcomes = [receive(f"{WRONG}: no answer") for _ in range(2)] if receive(False) else [NOT_BUILT] * 2
    process.kill()
    process.join()
    return outcomes


def _kind(text):
    if "Nothing in this model" in text and "cannot be pruned" not in text:
        return NONE_FOUND
    return text.partition(":")[0]


def section(results):
    """The counts, and the names of all families by outcome."""
    kinds = {family: tuple(map(_kind, outcomes)) for family, outcomes in results.items()}
    counts = [collections.Counter(column) for column in zip(*kinds.values(), strict=True)]
    lines = [_INTRODUCTION.format(version=VERSION, total=len(results))]
    lines += [f"| {kind} | {counts[0][kind]} | {counts[1][kind]} | {meaning} |" for kind, meaning in _MEANINGS.items()]
    lines += ["", "| Heads | Sublayers | Families |", "|---|---|---|"]
    for pair in itertools.product(_MEANINGS, repeat=2):
        if names := [family for family in kinds if kinds[family] == pair]:
            lines.append(f"| {pair[0]} | {pair[1]} | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tf.logging.disable_progress_bar()
    tf.logging.set_verbosity(tf.logging.CRITICAL)
    torch.set_num_threads(1)
    outcome(*runnable("llama"), "head")  # so that each process finds all that is imported on first use
    gc.freeze()  # or each process would copy the pages of all objects to collect them
    results = {}
    for family in sys.argv[1:] or family_names():
        results[family] = guarded_outcomes(family)
        print(family, *(f"{text:.300}" for text in results[family]), sep=" | ", flush=True)
    gc.unfreeze()
    if not sys.argv[1:]:
        of_experts, _ = split_page()
        PAGE.write_text(of_experts + SUBLAYERS_HEADING + section(results), encoding="utf-8")
