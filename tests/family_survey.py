"""Prune each family in every way, check the results, and write docs/families.md: `python -m tests.family_survey`."""

import copy
import re
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import transformers

from hf_prune import FisherConfig, PruningError, ReapConfig, apply_pruning, calibrate, pruning_report, restore_shapes
from hf_prune.runtime import stock
from hf_prune.structures.routed import routed_layers
from tests import families, tiny

PAGE = Path(__file__).parent.parent / "docs" / "families.md"
VERSION = f"transformers {transformers.__version__}"
SUBLAYERS_HEADING = "\n## Heads and sublayers\n"
_UNITS = {"sparsity": 1 / 3, "group_size": 4}
_FEATURES = {
    "has_gate": "ungated",
    "has_bias": "biased",
    "is_transposed": "transposed",
    "is_concatenated": "interleaved",
    "has_post_expert_norm": "normed",
}
_INTRODUCTION = """# Families of models

## Mixtures of experts

Experts are recognised by the flags that transformers gives them, not by name, so a family that is newer than this page
is either pruned or refused with a reason, before calibration. This page covers {version}: {pruned} of its
{total} families prune. `python -m tests.family_survey` writes it, and the tests check each row on a tiny random model
of the family's largest class, calibrated on text.

"yes" means:

- **Atoms:** the compact model has the logits of its masked twin and reloads exactly. Its config raises without
  hf_prune, and `restore_shapes` keeps its logits.
- **Fewer experts:** after `ReapConfig`, the first router makes its old choices wherever they are left, and the stock
  checkpoint reloads exactly.
- **One width:** with `layout="portable"` and `keep_experts=True`, the stock checkpoint reloads exactly. "no" means that
  the config has no key for the routed experts' width alone, mostly because it sizes a shared expert too.
  [Portable checkpoints](portable.md) gives the ways round that.

A refused module can be spared with `exclude_modules`, and the rest of its model pruned.

| Family | Experts | Atoms | Fewer experts | One width |
|---|---|---|---|---|
"""


@torch.no_grad()
def _logits(model, length=12):
    """Twelve tokens in two rows take the reference loop, and one takes the decoding kernel."""
    return model(**{key: ids[:2, :length] for key, ids in tiny.inputs(model, seed=7).items()}, use_cache=False).logits


def assert_reloads(model, needs_plugin):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        assert ("quantization_config" in Path(folder, "config.json").read_text()) == needs_plugin
        loaded = type(model).from_pretrained(folder)
        assert tiny.same_state(loaded, model.state_dict())
        for parameter in loaded.parameters():  # BLAS rounds otherwise on weights at a file's unaligned offsets
            parameter.data = parameter.data.clone()
        assert torch.equal(_logits(loaded), _logits(model))
        if needs_plugin:
            config = type(model.config).from_pretrained(folder)
            with pytest.raises(ValueError, match='experts_implementation="hf_prune"'):
                type(model)(config)
    return loaded


def _attempt(original, config, statistics):
    """The pruned copy or, if it is refused with the model unchanged and before any data is read, the reason."""
    model = copy.deepcopy(original)
    if not isinstance(statistics, str):  # text does not reach a vision tower's experts
        unreached = [layer.name for layer in routed_layers(model) if not statistics[layer.name]["tokens"].any()]
        config.exclude_modules = unreached or None
    try:
        return apply_pruning(model, config, statistics)
    except PruningError as error:
        with pytest.raises(PruningError, match=re.escape(str(error))):
            apply_pruning(model, config, "no such file.txt")
        assert tiny.same_state(model, original.state_dict())
        return "no: " + re.sub(r"^Cannot .*?: |\. (exclude_modules|Use layout).*", "", str(error))


def _atoms(original, statistics):
    compact = _attempt(original, FisherConfig(**_UNITS), statistics)
    if isinstance(compact, str):
        return compact
    masked = apply_pruning(copy.deepcopy(original), FisherConfig(**_UNITS, layout="masked"), statistics)
    expected = _logits(masked)
    assert not torch.allclose(expected, _logits(original), atol=1e-4, rtol=0)
    torch.testing.assert_close(_logits(compact), expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(_logits(compact, 1), _logits(masked, 1), atol=1e-5, rtol=1e-4)
    report = pruning_report(compact)
    reached = [layer.name for layer in routed_layers(original) if statistics[layer.name]["tokens"].any()]
    assert [row.name for row in report.layers] == reached
    assert report.sparsity == pytest.approx(1 / 3, abs=0.02)
    assert report.active_parameters_after < report.active_parameters_before < report.parameters_before
    restored = restore_shapes(assert_reloads(compact, needs_plugin=True))
    assert restored.num_parameters() == original.num_parameters()
    torch.testing.assert_close(_logits(restored), expected, atol=1e-5, rtol=1e-4)
    return "yes"


def first_choices(model):
    """For each token, which of the first layer's experts it takes: [tokens, experts]."""
    experts, calls = next(layer.module for layer in routed_layers(model) if "vision" not in layer.name), []
    with experts.register_forward_pre_hook(lambda module, args: calls.append(args)):
        _logits(model)
    rows, *routes = calls[0]
    if not routes:
        return experts, rows.unflatten(0, (experts.num_experts, -1)).any(2).T
    return experts, ((routes[0][..., None] == torch.arange(experts.num_experts)) & (routes[1][..., None] != 0)).any(1)


def assert_same_choices(original, model):
    (old, before), (new, after) = first_choices(original), first_choices(model)
    kept = (old.down_proj[:, None] == new.down_proj).flatten(2).all(2).any(1)
    unaffected = ~before[:, ~kept].any(1)
    assert unaffected.any() and kept.sum() == new.num_experts
    assert torch.equal(after[unaffected], before[unaffected][:, kept])


def _fewer_experts(original, statistics):
    model = _attempt(original, ReapConfig(sparsity=0.25, layout="portable"), statistics)
    if isinstance(model, str):
        return model
    assert pruning_report(model).sparsity == 0.25
    assert_same_choices(original, model)
    assert_reloads(model, needs_plugin=False)
    return "yes"


def _one_width(original, statistics):
    model = _attempt(original, FisherConfig(**_UNITS, layout="portable", keep_experts=True), statistics)
    if isinstance(model, str):
        assert "cannot describe" in model
        return "no"
    assert {width for row in pruning_report(model).layers for width in row.widths} == {16}
    assert_reloads(model, needs_plugin=False)
    return "yes"


def _layout(model):
    layer = routed_layers(model)[-1]
    if not stock.is_stock(layer.module):
        return "a list of MLPs"
    features = [word for flag, word in _FEATURES.items() if vars(layer.flags)[flag] != vars(stock.Flags())[flag]]
    return ", ".join(["fused", *features])


def row(family):
    """The family's line of the table. It raises if anything goes wrong other than a timely refusal."""
    model = families.build(family)
    try:
        statistics = calibrate(model, FisherConfig(**_UNITS), map(tiny.inputs, [model]))
    except PruningError:
        cells = ["", _atoms(model, "no such file.txt"), "no", "no"]
    else:
        cells = [_layout(model), *(check(model, statistics) for check in (_atoms, _fewer_experts, _one_width))]
    return f"| {' | '.join([family, *cells])} |"


def split_page():
    """The page's part on experts, and the one that tests/sublayer_survey.py writes."""
    of_experts, _, of_sublayers = PAGE.read_text(encoding="utf-8").partition(SUBLAYERS_HEADING)
    return of_experts, of_sublayers


def page(rows):
    pruned = sum(line.split(" | ")[2] == "yes" for line in rows)
    return _INTRODUCTION.format(version=VERSION, pruned=pruned, total=len(rows)) + "\n".join(rows) + "\n"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    of_experts = page([row(family) for family in families.family_names()])
    PAGE.write_text(of_experts + SUBLAYERS_HEADING + split_page()[1], encoding="utf-8")
