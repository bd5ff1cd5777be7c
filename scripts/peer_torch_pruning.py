"""Torch-Pruning's side of benchmark_flops.py: whole heads and MLP units go, and the hidden size stays.

It gets three things that hf_prune does not: the calibration data's labels, a search of its settings that is scored on
the validation data, and up to `TOLERANCE` more FLOPs.
"""

import copy
import dataclasses
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch_pruning as tp
from flops_cases import Case, batches, count_flops, mlp_flops, mlp_inputs
from torch import Tensor, nn
from transformers import PreTrainedModel

TOLERANCE = 0.004
_TRIES = 6
_QKV = {"query", "key", "value", "q_lin", "k_lin", "v_lin", "q_proj", "k_proj", "v_proj"}
#: With the hidden size kept, "global" and "isomorphic" rank the same groups together. So the first has the library's
#: default, which divides each layer's scores by their mean, and the second has raw scores.
_SCOPES = ("isomorphic", "global", "local")
#: "taylor" uses the gradient of the whole loss, as the library's examples do. The other adds up each batch's scores.
_IMPORTANCES = ("taylor by batch", "taylor", "magnitude")


@dataclass(frozen=True)
class Setting:
    importance: str
    scope: str
    #: How many heads a layer loses, on average. MLP units make up the rest.
    heads: int


class Search:
    def __init__(self, case: Case, model: PreTrainedModel, bfloat16: bool) -> None:
        self.case, self.model = case, model
        self.precision = torch.autocast("cpu", torch.bfloat16, enabled=bfloat16)
        self.heads = model.config.num_attention_heads
        self.total = count_flops(model, case.calibration)
        self.mlp_share = mlp_flops(model, case.calibration) / self.total
        self.scores = self._importances()

    def _pruner(self, model: PreTrainedModel, importance: Any, **options: Any) -> Any:
        qkv = [module for name, module in model.named_modules() if name.rpartition(".")[2] in _QKV]
        prunable = {*qkv, *mlp_inputs(model)}
        with warnings.catch_warnings(action="ignore"):  # about ViT's class token and positions, which stay whole
            return tp.pruner.BasePruner(
                model,
                self.case.calibration[:1],
                importance,
                forward_fn=lambda model, batch: self.case.outputs(model, batch)[0],
                ignored_layers=[
                    m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d) and m not in prunable
                ],
                num_heads=dict.fromkeys(qkv, self.heads),
                out_channel_groups={},  # its default is shared between pruners, and would keep every model alive
                prune_num_heads=True,
                prune_head_dims=False,
                **options,
            )

    def _importances(self) -> dict[str, dict[str, Tensor]]:
        """For each importance, each group's scores. One pass over the data serves all settings."""
        model = copy.deepcopy(self.model)
        pruner = self._pruner(model, None)
        found = pruner.DG.get_all_groups(ignored_layers=pruner.ignored_layers, root_module_types=[nn.Linear])
        groups = {_group_name(model, group): group for group in found}
        weights = list({dep.layer.weight for g in groups.values() for dep, _ in g if isinstance(dep.layer, nn.Linear)})
        model.requires_grad_(False)
        totals = [torch.zeros_like(weight.requires_grad_()) for weight in weights]
        by_batch = dict.fromkeys(groups, torch.zeros(()))
        taylor = tp.importance.TaylorImportance(normalizer=None, multivariable=True)
        for batch in batches(self.case.calibration):
            model.zero_grad()
            with self.precision:
                outputs = self.case.outputs(model, batch)
            losses = [self.case.loss(out.float(), example.label) for out, example in zip(outputs, batch, strict=True)]
            torch.stack(losses).sum().backward()
            by_batch = {name: by_batch[name] + taylor(group) for name, group in groups.items()}
            for total, weight in zip(totals, weights, strict=True):
                assert weight.grad is not None
                total += weight.grad
        for total, weight in zip(totals, weights, strict=True):
            weight.grad = total
        others = {"taylor": tp.importance.TaylorImportance, "magnitude": tp.importance.MagnitudeImportance}
        scores = {key: {name: kind(normalizer=None)(g) for name, g in groups.items()} for key, kind in others.items()}
        return {"taylor by batch": by_batch, **scores}

    def _cut(self, setting: Setting, unit_ratio: float) -> PreTrainedModel:
        model = copy.deepcopy(self.model)

        def importance(group: Any) -> Tensor:
            scores = self.scores[setting.importance][_group_name(model, group)]
            scores = scores / scores.mean() if setting.scope == "global" else scores.clone()
            # The library leaves a layer whole if all of it should go. Keeping its best head or unit serves it better.
            parts = scores.view(self.heads if len(scores) == model.config.hidden_size else len(scores), -1)
            parts[parts.mean(1).argmax()] = torch.inf
            return scores

        self._pruner(
            model,
            importance,
            pruning_ratio=unit_ratio,
            head_pruning_ratio=max(setting.heads / self.heads - 1e-6, 0),  # it rounds up
            global_pruning=setting.scope != "local",
            isomorphic=setting.scope == "isomorphic",
        ).step()
        return model

    def _unit_ratio(self, heads: int) -> float:
        """A first guess, which takes all FLOPs outside the MLPs for attention."""
        to_remove = 1 - self.case.flops - TOLERANCE / 2
        return (to_remove - (1 - self.mlp_share) * heads / self.heads) / self.mlp_share

    def prune(self, setting: Setting) -> PreTrainedModel:
        """Correct the ratio of units until the counter finds the budget met."""
        ratio = self._unit_ratio(setting.heads)
        for _ in range(_TRIES):
            model = self._cut(setting, ratio)
            excess = count_flops(model, self.case.calibration) / self.total - self.case.flops
            if 0 <= excess <= TOLERANCE:
                return model
            ratio += (excess - TOLERANCE / 2) / self.mlp_share
        raise RuntimeError(f"No ratio brings {setting} to {self.case.flops} of the FLOPs.")

    def rank(self, samples: int) -> dict[Setting, float]:
        """The settings tried, best first. One choice is varied at a time, with the others at their best so far."""
        tried: dict[Setting, float] = {}

        def best_of(start: Setting, **choices: Any) -> Setting:
            ((field, values),) = choices.items()
            for setting in (dataclasses.replace(start, **{field: value}) for value in values):
                if setting not in tried and setting.heads < self.heads and 0 < self._unit_ratio(setting.heads) < 0.97:
                    model = self.prune(setting)
                    with self.precision:
                        tried[setting] = self.case.evaluate(model, self.case.validation[:samples])
                    print(f"{setting}: {tried[setting]:.4f}", file=sys.stderr)
            return max(tried, key=tried.__getitem__)

        even = round((1 - self.case.flops) * self.heads)
        best = best_of(Setting(_IMPORTANCES[0], _SCOPES[0], even), importance=_IMPORTANCES)
        best = best_of(best, scope=_SCOPES)
        start = None
        while best != start:
            start, best = best, best_of(best, heads=[heads for heads in (best.heads - 2, best.heads + 2) if heads >= 0])
        return dict(sorted(tried.items(), key=lambda item: -item[1]))


def _group_name(model: nn.Module, group: Any) -> str:
    """The name of the layer that loses inputs."""
    (reader,) = {
        dep.layer
        for dep, _ in group
        if isinstance(dep.layer, nn.Linear) and dep.handler.__name__ == "prune_in_channels"
    }
    return next(name for name, module in model.named_modules() if module is reader)


def best_model(case: Case, model: PreTrainedModel, bfloat16: bool) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Rank settings on part of the validation data, score the best two on all of it, and return the better."""
    search = Search(case, model, bfloat16)
    tried = search.rank(samples=300 if case.reads_text else 100)
    finalists = {setting: search.prune(setting) for setting in list(tried)[:2]}
    scores = {setting: case.evaluate(pruned, case.validation) for setting, pruned in finalists.items()}
    best = max(scores, key=scores.__getitem__)
    return finalists[best], {
        "score": scores[best],
        "setting": dataclasses.asdict(best),
        "tried": [dataclasses.asdict(s) | {"on_part": score, "on_all": scores.get(s)} for s, score in tried.items()],
    }
