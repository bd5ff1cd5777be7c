"""One-shot pruning, step by step: statistics, scores, a plan, repair, and the change itself."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..calibration import coverage
from ..calibration.batches import Batch, describe_batches, load_batches
from ..calibration.blockwise import collect_by_block
from ..calibration.collect import Sums, Wanted, collect, statistic_shapes, united
from ..calibration.objective import add_decoder_inputs, check_loss, interleaved_parts
from ..calibration.statistics import Statistics, as_statistics
from ..calibration.team import ALONE, Team
from ..checkpoint.fingerprints import fingerprint
from ..checkpoint.record import original_sizes, read_record
from ..config import GRADIENT_STATISTICS, PruningConfig, method_of
from ..offloading.borrowing import is_offloaded, take_over_offloaded, was_offloaded
from ..offloading.paging import return_freed_memory, stored_like
from ..runtime.running import input_device, measuring
from ..structures.base import Target
from ..structures.experts import ExpertAtoms
from ..structures.find import find_targets
from ..structures.refit import refit_input, refitted_weights
from ..structures.whole import WholeExperts
from ..support.cache import digest
from ..support.interrupts import uninterrupted
from .applying import apply_child_routing, apply_plan, check_layout, check_stock, note_pruning
from .mixing import MixedBudget
from .planning import Budget, Plan, Scorer, run_method


class OneShot:
    """One config on one model. Building it refuses whatever can be refused without data."""

    def __init__(
        self, model: nn.Module, config: PruningConfig, calibration: Any, tokenizer: Any, team: Team = ALONE
    ) -> None:
        self.model, self.config, self.method, self.team = model, config, method_of(config), team
        if any(map(is_offloaded, model.modules())):
            if read_record(model) is None:  # shapes are enough to refuse it, before a long copy
                self._find_targets()
            take_over_offloaded(model)
        self._find_targets()
        names = config.wanted_statistics()
        self.for_scores: Wanted = dict.fromkeys(self.targets, names) if names else {}
        #: For each target whose covariance a refit needs, the units that are refitted.
        self.refitted = {source: t for t in self.targets if config.refit and (source := refit_input(t))}
        self.calibration, self.tokenizer = calibration, tokenizer
        self.saved = as_statistics(calibration) if self.wanted else None
        if self.saved:
            self._use_saved(self.saved)

    @property
    def for_refit(self) -> Wanted:
        return dict.fromkeys(self.refitted, ("covariance",))

    @property
    def wanted(self) -> Wanted:
        return united(self.for_scores, self.for_refit)

    def _use_saved(self, saved: Statistics) -> None:
        """Statistics of the loss's gradients alone, as HEAPr's and format 1's may be, serve Fisher less well."""
        self.saved, estimated = saved.with_estimates(self.for_scores)
        lacking = [t for t in self.refitted if t.kind == "unit" and "covariance" not in saved.sums.get(t.name, {})]
        self.refitted = {source: target for source, target in self.refitted.items() if source not in lacking}
        self.saved.check(self.model, self.wanted)
        if estimated or lacking:
            self.budget.notes.append(
                "The saved statistics lacked some of this config's. Fresh ones would do less harm."
            )

    def _find_targets(self) -> None:
        self.targets = find_targets(self.model, self.config)
        self.budget = self._budget()
        check_layout(self.model, self.targets, self.budget)

    def _budget(self) -> Budget:
        config, sizes = self.config, original_sizes(self.model, self.targets)
        if config.one_width and not config.keep_experts and all(isinstance(t, ExpertAtoms) for t in self.targets):
            check_stock(self.model, config)
            return MixedBudget(self.model, self.targets, config, sizes)
        return Budget(self.targets, config, sizes)

    @functools.cached_property
    def batches(self) -> list[Batch]:
        batches = load_batches(self.model, self.config, self.calibration, self.tokenizer)
        with measuring(self.model):
            add_decoder_inputs(self.model, batches)
            check_loss(self.model, batches)
        if self.team.size > 1:
            data = digest([batch.inputs for batch in batches])
            self.team.check_same(models=fingerprint(self.model), configs=self.config.to_dict(), data=data)
        return batches

    def check_data(self) -> None:
        """Read the calibration data now, if it will be needed, so that a fault in it shows before other long work."""
        if self.wanted and not self.saved:
            _ = self.batches

    def statistics(self) -> Statistics:
        """All that this config needs, and for units what the other methods need too."""
        wanted = self.wanted
        if self.config.structure == "unit" and GRADIENT_STATISTICS & set(self.config.wanted_statistics()):
            wholes = [WholeExperts(self.model, target) for target in self.targets if isinstance(target, ExpertAtoms)]
            of_units = dict.fromkeys(self.targets, ("activation", "gradient", "fisher"))
            wanted = united(wanted, of_units, dict.fromkeys(wholes, ("fisher", "routed_norm")))
        sums = self.gather(wanted)
        self._tokens(sums)
        return Statistics(sums, fingerprint(self.model), self._data())

    def gather(self, wanted: Wanted) -> Sums:
        """All these sums at once, on the CPU. An accelerator holds the experts' covariances of one block at a time."""
        by_block = [t for t in wanted if t.kind == "unit" and "covariance" in wanted[t] and _on_accelerator(self.model)]
        rest = {
            target: set(names) - {"covariance"} if target in by_block else names for target, names in wanted.items()
        }
        sums = dict(self._collect(rest))
        for block in self._collect_by_block(dict.fromkeys(by_block, ("covariance",)), changes=False):
            sums |= {name: sums[name] | values for name, values in block.items()}
        return sums

    def prune(self) -> None:
        if self.budget.is_empty:
            note_pruning(self.model, self.targets, self.config)
            return
        fits, scores, origin = [], {}, fingerprint(self.model)
        with _undone_on_error() as old_values:
            if self.method.solves:
                plan, shares = self._solve(old_values), {}
            else:
                at_once = self._refits_in_one_pass()
                sums = self._collect(self.wanted if at_once else self.for_scores)
                tokens = self._tokens(sums)
                scorer = self._scorer(sums, tokens)
                plan = self.budget.select(scorer, tokens)
                if self.config.routing == "child":
                    scores = {target.name: self.budget.scores(scorer, target) for target in self.targets}
                shares = self._active_shares(plan, tokens)
                fits = self._refit(plan, [sums] if at_once else self._collect_by_block(self.for_refit, changes=False))
                del sums, scorer
        return_freed_memory()
        with uninterrupted():
            while fits:
                parameter, values = fits.pop()  # so that each is freed once its layer is compact
                parameter.data = values.to(parameter.device)
            note_pruning(self.model, self.targets, self.config, shares, self._data(), self.budget.notes, origin)
            if scores:
                apply_child_routing(self.model, self.targets, plan, scores, self.budget.group_size(self.targets[0]))
            else:
                apply_plan(self.model, self.targets, plan, self.config.layout)

    def _data(self) -> dict[str, Any]:
        if self.saved or not self.wanted:
            return self.saved.data if self.saved else {}
        return describe_batches(self.batches, self.calibration)

    def _collect(self, wanted: Wanted) -> Sums:
        if self.saved or not wanted:
            return self.saved.sums if self.saved else {}
        return collect(self.model, wanted, self.batches, self.config.seed, self.team)

    def _collect_by_block(self, wanted: Wanted, changes: bool) -> Iterator[Sums]:
        if self.saved or not wanted:
            yield {target.name: self.saved[target.name] for target in wanted if self.saved}
        else:
            yield from collect_by_block(self.model, wanted, self.batches, changes, self.team)

    def _tokens(self, sums: Sums) -> dict[str, list[int]]:
        tokens = {target.name: coverage.expert_tokens(target, sums[target.name]) for target in self.for_scores}
        coverage.warn_of_poor_coverage(tokens)
        return tokens

    def _scorer(self, sums: Sums, tokens: Mapping[str, Sequence[int]]) -> Scorer:
        def raw(target: Target) -> Tensor:
            return run_method(self.method.score, target, sums.get(target.name, {}), self.config)

        if all(all(counts) for counts in tokens.values()):
            scorer = raw
        else:
            seen = [coverage.seen_profile(t, raw(t), tokens[t.name]) for t in self.targets if any(tokens[t.name])]
            typical = torch.stack(seen).mean(0) if seen else torch.linspace(0, 1, 256)

            def scorer(target: Target) -> Tensor:
                return coverage.fill_unseen(target, raw(target), tokens[target.name], typical)

        # Selection asks three times. One layer's scores are worth keeping; the whole model's would be too large.
        return functools.lru_cache(maxsize=1)(scorer)

    def _solve(self, old_values: list[tuple[Tensor, Tensor]]) -> Plan:
        by_name = {target.name: target for target in self.targets}
        all_tokens: Sums = {}
        for sums in self._collect_by_block(self.for_scores, changes=True):
            for name, statistics in sums.items():
                target = by_name[name]
                solved = run_method(self.method.score, target, statistics, self.config)
                old_values.append((target.slot.tensor, target.assign(solved)))
                all_tokens[name] = {"tokens": statistics["tokens"]}
        self._tokens(all_tokens)
        return {target.name: target.alive() for target in self.targets}

    def _refits_in_one_pass(self) -> bool:
        """Whether a second pass over the data would be long, and all the covariances together are small."""
        if (
            self.saved
            or not self.wanted
            or _on_accelerator(self.model)
            or any(map(was_offloaded, self.model.modules()))
        ):
            return False
        values = sum(math.prod(statistic_shapes(source, ["covariance"])["covariance"]) for source in self.refitted)
        is_small = values * torch.float32.itemsize <= sum(tensor.nbytes for tensor in self.model.parameters()) / 2
        return is_small and len(interleaved_parts(self.batches)) > 1

    def _refit(self, plan: Plan, blocks: Iterable[Sums]) -> list[tuple[Tensor, Tensor]]:
        """Parameters and their new values, which wait on the CPU.

        Fits see the unpruned model, so saved statistics serve as data does.
        """
        by_source = {source.name: target for source, target in self.refitted.items()}
        return [
            (
                old := target.slots()[-1].tensor,
                stored_like(old, refitted_weights(target, sums[name], plan[target.name]).cpu()),
            )
            for sums in blocks
            for name, target in by_source.items()
            if name in sums and not plan[target.name].all()
        ]

    def _active_shares(self, plan: Plan, tokens: Mapping[str, Sequence[int]]) -> dict[str, float]:
        """For each compact layer of experts, the share of its work per token that is left, under the seen routing."""
        shares = {}
        for target in self.targets if (self.config.layout, self.config.routing) == ("compact", "native") else ():
            if getattr(target, "routed", False) and any(tokens.get(target.name, ())):
                usage = torch.tensor(tokens[target.name]).repeat_interleave(torch.tensor(target.widths))
                shares[target.name] = float(usage[plan[target.name]].sum() / usage.sum())
        return shares


def _on_accelerator(model: nn.Module) -> bool:
    return input_device(model).type != "cpu"


@contextlib.contextmanager
def _undone_on_error() -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Yield a list for (parameter, old values) pairs, which are put back after an error or Ctrl-C."""
    old_values: list[tuple[Tensor, Tensor]] = []
    try:
        yield old_values
    except BaseException:
        for parameter, values in old_values:
            parameter.data = values
        raise
    finally:
        old_values.clear()
