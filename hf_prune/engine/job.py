"""One-shot pruning, step by step: targets, statistics, scores, a plan, the refit, and the commit."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import nn

from ..allocation.plan import Plan
from ..calibration import coverage
from ..calibration.batches import Batch
from ..calibration.collect import Sums, Wanted, united
from ..calibration.processes import ALONE, ProcessGroup
from ..calibration.refitting import NewValues, refit_alone, refit_in_order, refit_needs
from ..calibration.samples import made_up_batch, typical_samples
from ..calibration.source import FromData, FromStatistics
from ..calibration.statistics import Statistics, as_statistics
from ..checkpoint.fingerprints import fingerprint
from ..config import PruningConfig, Request
from ..offloading.borrowing import is_offloaded, take_over_offloaded
from ..offloading.paging import return_freed_memory
from ..record.history import Record, new_record, read_record
from ..runtime.undo import undone_on_error
from ..structures.base import GRADIENT_STATISTICS, MEASURED_STATISTICS, Target
from ..structures.structure import by_structure
from ..structures.units import UnitTarget
from ..support.errors import PruningError
from .budget import Budget, Tokens
from .commit import commit, start_record
from .costs import flop_costs
from .preparing import checked_budget, leave_whole, probed_targets, requested_targets
from .scoring import make_scorer, run_method
from .steps import note_active_shares, note_flops, with_step


class PruningJob:
    """One config on one model. The constructor refuses whatever can be refused without reading data."""

    def __init__(
        self,
        model: nn.Module,
        config: PruningConfig,
        calibration: object,
        tokenizer: object,
        processes: ProcessGroup = ALONE,
    ) -> None:
        self.model, self.request = model, Request.of(config)
        self.notes: list[str] = []
        if any(map(is_offloaded, model.modules())):
            if read_record(model) is None:  # shapes are enough to refuse it, before a long copy
                self._find_targets()
            take_over_offloaded(model)
        self._find_targets()
        self.request = Request.of(config.suited_to(model, self.targets))
        if processes.size > 1 and self.request.goal.measure == "speedup":
            raise PruningError("speedup times one device, and each process would time another. Use one, or flops.")
        #: The targets that cannot be refitted, for the saved statistics lack what that needs.
        self.not_refitted: list[Target] = []
        self.source: FromData | FromStatistics
        self.has_data = bool(self.wanted) or (calibration is not None and self.budget is None)
        if saved := self.has_data and as_statistics(calibration):
            self.source = FromStatistics(self._completed(saved))
        else:
            processes.check_same(configs=config.to_dict())
            self.source = FromData(model, calibration, tokenizer, self.request.sampling, processes)

    def _find_targets(self) -> None:
        #: Among them are sublayers that are gone already, which count towards a sparsity.
        self.found = requested_targets(self.model, self.request, self.notes)
        needs_inputs = any(structure.needs_probe for structure in by_structure(self.found))
        needs_inputs |= self.request.goal.measure in ("flops", "speedup")
        #: None until the model's inputs are known, if it depends on them.
        self.budget: Budget | None = None if needs_inputs else checked_budget(self.model, self.found, self.request)

    @property
    def targets(self) -> list[Target]:
        return [target for target in self.found if target.size]

    @property
    def for_scores(self) -> Wanted:
        return {target: names for target in self.targets if (names := self.request.config.statistics_for(target))}

    @property
    def refitted(self) -> list[Target]:
        """Where a whole sublayer is a target, its heads or units are what is refitted."""
        parts = {(part := target.refitted_part()).name: part for target in reversed(self.targets)}
        return [part for part in parts.values() if self.request.config.refit and part not in self.not_refitted]

    @property
    def wanted(self) -> Wanted:
        return united(self.for_scores, refit_needs(self.refitted))

    def _completed(self, saved: Statistics) -> Statistics:
        saved, is_estimated = saved.with_estimates(self.wanted)
        needs = {t: refit_needs([t]) for t in self.refitted}
        self.not_refitted = [t for t in needs if t in needs[t] and "covariance" not in saved.sums.get(t.name, {})]
        saved.check(self.model, self.wanted)
        if is_estimated or self.not_refitted:
            self.notes.append("The saved statistics lacked some of this config's. Fresh ones would do less harm.")
        return saved

    def _inputs(self) -> Sequence[Batch]:
        """The calibration batches or, without any, a made-up sample of their mean length."""
        if self.has_data and self.source.batches:
            return self.source.batches
        data, length = self.source.describe() if self.has_data else {}, self.request.sampling.length
        if batch := made_up_batch(self.model, data["tokens"] // data["samples"] if data.get("tokens") else length):
            return [batch]
        raise PruningError(
            f"This config needs inputs for the {type(self.model).__name__}, and its own config does not give their "
            "shape. Pass data as calibration=."
        )

    def check_data(self) -> Budget:
        """Read the data, and refuse now all that depends on it, so that a fault shows before other long work."""
        if self.has_data:
            self.source.describe()
        if self.budget is None:
            self.found = probed_targets(self.model, self.found, self.request, self._inputs, self.notes)
            self.budget = checked_budget(self.model, self.found, self.request, self._inputs)
        return self.budget

    def leave_out(self, batches: Sequence[Batch]) -> None:
        if self.has_data and isinstance(self.source, FromData):
            self.source.leave_out(batches)

    def statistics(self) -> Statistics:
        """All that this config needs and, if that takes gradients, what the other methods need too."""
        self.check_data()
        of_gradients = GRADIENT_STATISTICS | MEASURED_STATISTICS
        with_gradients = [target for target, names in self.for_scores.items() if of_gradients & set(names)]
        sums = self.source.sums(united(self.wanted, *(target.also_measured(self.model) for target in with_gradients)))
        coverage.warn_of_poor_coverage(self._tokens(sums))
        if not self.has_data:
            return Statistics(sums, fingerprint(self.model))
        return Statistics(sums, fingerprint(self.model), self.source.describe(), self.source.batches)

    def prune(self) -> None:
        if (self.budget or self.check_data()).is_empty:
            start_record(self.model, with_step(self.model, self.targets, self.request))
        elif self.request.method.solves:
            with undone_on_error(self.model):
                self._solve()
        else:
            self._score_and_commit()

    def _score_and_commit(self) -> None:
        in_order = any(part.is_sublayer for part in self.refitted) and bool(self.source.batches)
        in_one_pass = not in_order and self.source.has_room_for(refit_needs(self.refitted))
        sums = self.source.sums(self.wanted if in_one_pass else self.for_scores)
        tokens = self._leave_unreached_whole(self._tokens(sums))
        plan = self._plan(sums, tokens)
        keeps = self._keeps_for_refit(plan)
        if in_order:
            new_values = refit_in_order(self.model, keeps, self.source.batches, self.source.processes)
        else:
            blocks = [sums] if in_one_pass else self.source.sums_by_block(refit_needs(self.refitted))
            new_values = [pair for block in blocks for pair in refit_alone(keeps, block)]
            del blocks
        del sums
        return_freed_memory()
        record = self._described(with_step(self.model, self.targets, self.request))
        self._note_work_left(record, plan, tokens)
        record.add_notes(*self.request.layout.notes_on(self.targets, plan))
        commit(self.model, record, self.targets, plan, self.request, lambda: _put_in_place(new_values))

    def _keeps_for_refit(self, plan: Plan) -> dict[Target, torch.Tensor]:
        """Heads or units that are no target themselves stay or go with their whole sublayer."""
        keeps = {target.refitted_part().name: plan.keep[target.name] for target in self.targets} | dict(plan.keep)
        return {part: keeps[part.name].expand(part.shape) for part in self.refitted}

    def _note_work_left(self, record: Record, plan: Plan, tokens: Tokens) -> None:
        """The active parameters, and the FLOPs where there are inputs to count them on."""
        if self.request.layout.removes_items:
            note_active_shares(record, self.targets, self._active_shares(plan, tokens))
        if units := [target for target in self.targets if isinstance(target, UnitTarget)]:
            can_count = self.request.goal.measure in ("flops", "speedup") or (self.has_data and self.source.batches)
            costs = flop_costs(self.model, units, typical_samples(self._inputs())) if can_count else None
            note_flops(self.model, record, costs, plan if self.request.layout.removes_items else None, tokens)

    def _tokens(self, sums: Sums) -> Tokens:
        return {target.name: coverage.tokens_by_part(target, sums[target.name]) for target in self.for_scores}

    def _leave_unreached_whole(self, tokens: Tokens) -> Tokens:
        """Drop the targets that got no token, as a vision tower gets none of text. Return the others' tokens."""
        if unreached := [target for target in self.targets if target.name in tokens and not any(tokens[target.name])]:
            if len(unreached) == len(self.targets):
                raise PruningError(f"The calibration data reached none of the targets, such as {unreached[0].name}.")
            self.found = [target for target in self.found if target not in unreached]
            self.budget = checked_budget(self.model, self.found, self.request, self._inputs)
            leave_whole(dict.fromkeys(unreached, "the calibration data never reached them"), self.notes)
        tokens = {name: counts for name, counts in tokens.items() if any(counts)}
        if tokens and (note := coverage.unseen_inputs_note(self.model, self.source.describe())):
            self.notes.append(note)
        coverage.warn_of_poor_coverage(tokens)
        return tokens

    def _plan(self, sums: Sums, tokens: Tokens) -> Plan:
        spare_unseen = bool(tokens and coverage.unseen_inputs_note(self.model, self.source.describe()))
        scorer = make_scorer(self.request.config, self.targets, new_record(self.model), sums, tokens, spare_unseen)
        scores = {target.name: scorer(target) for target in self.targets if self.request.layout.needs_scores}
        return Plan(self.check_data().select(scorer, tokens), scores)

    def _solve(self) -> None:
        """Let the method rewrite each block's weights, so that later blocks see the effect."""
        by_name = {target.name: target for target in self.targets}
        base_fingerprint, tokens = with_step(self.model, self.targets, self.request).base_fingerprint, {}
        for sums in self.source.sums_by_block(self.for_scores, changes=True):
            for name, target_sums in sums.items():
                tokens[name] = coverage.tokens_by_part(by_name[name], target_sums)
                if any(tokens[name]):
                    by_name[name].assign(run_method(self.request.config, by_name[name], target_sums))
        self._leave_unreached_whole(tokens)
        record = self._described(with_step(self.model, self.targets, self.request))
        plan = Plan({target.name: target.alive() for target in self.targets})
        commit(
            self.model, dataclasses.replace(record, base_fingerprint=base_fingerprint), self.targets, plan, self.request
        )

    def _described(self, record: Record) -> Record:
        record.add_notes(*self.check_data().notes, *self.notes)
        if self.has_data and (data := self.source.describe()):
            record.calibration.append({"step": len(record.configs) - 1, **data})
        return record

    def _active_shares(self, plan: Plan, tokens: Tokens) -> dict[str, float]:
        """For each layer of experts, the share of its work per token that is left, under the routing that was seen."""
        shares = {}
        for target in self.targets:
            is_routed = isinstance(target, UnitTarget) and target.routed
            if is_routed and self.request.layout.follows_routing and target.name in tokens:
                usage = torch.tensor(tokens[target.name]).repeat_interleave(torch.tensor(target.part_sizes))
                shares[target.name] = float(usage[plan.keep[target.name]].sum() / usage.sum())
        return shares


def _put_in_place(new_values: NewValues) -> None:
    while new_values:  # each is freed once its layer is cut
        parameter, values = new_values.pop()
        parameter.data = values.to(parameter.device)
