"""One-shot pruning, step by step: targets, statistics, scores, a plan, the refit, and the commit."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..allocation.plan import Plan
from ..calibration import coverage
from ..calibration.collect import Sums, Wanted, united
from ..calibration.processes import ALONE, ProcessGroup
from ..calibration.source import FromData, FromStatistics
from ..calibration.statistics import Statistics, as_statistics
from ..checkpoint.fingerprints import fingerprint
from ..config import PruningConfig, Request
from ..offloading.borrowing import is_offloaded, take_over_offloaded
from ..offloading.paging import return_freed_memory, stored_like
from ..record.history import Record, new_record, read_record
from ..runtime.undo import undone_on_error
from ..structures.base import GRADIENT_STATISTICS, Target
from ..structures.units import UnitTarget
from ..support.errors import PruningError
from .budget import Tokens
from .commit import commit, start_record
from .preparing import checked_budget, requested_targets
from .scoring import make_scorer, run_method
from .steps import note_active_shares, with_step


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
                self._set_targets(requested_targets(model, self.request))
            take_over_offloaded(model)
        self._set_targets(requested_targets(model, self.request))
        #: For each target that is refitted, the one whose covariance that needs.
        self.refit_sources = {t: source for t in self.targets if config.refit and (source := t.refit_source())}
        self.source: FromData | FromStatistics
        if saved := self.wanted and as_statistics(calibration):
            self.source = FromStatistics(self._completed(saved))
        else:
            processes.check_same(configs=config.to_dict())
            self.source = FromData(model, calibration, tokenizer, self.request.sampling, processes)

    def _set_targets(self, targets: list[Target]) -> None:
        self.targets, self.budget = targets, checked_budget(self.model, targets, self.request)

    @property
    def for_scores(self) -> Wanted:
        return {target: names for target in self.targets if (names := self.request.config.statistics_for(target))}

    @property
    def for_refit(self) -> Wanted:
        return {self.refit_sources[target]: ("covariance",) for target in self.targets if target in self.refit_sources}

    @property
    def wanted(self) -> Wanted:
        return united(self.for_scores, self.for_refit)

    def _completed(self, saved: Statistics) -> Statistics:
        """Older statistics may lack the probe's gradients, which are estimated, and the experts' covariances."""
        saved, is_estimated = saved.with_estimates(self.for_scores)
        lacking = [
            t for t, s in self.refit_sources.items() if s is t and "covariance" not in saved.sums.get(t.name, {})
        ]
        self.refit_sources = {target: s for target, s in self.refit_sources.items() if target not in lacking}
        saved.check(self.model, self.wanted)
        if is_estimated or lacking:
            self.notes.append("The saved statistics lacked some of this config's. Fresh ones would do less harm.")
        return saved

    def check_data(self) -> None:
        """Read the calibration data now, if it will be needed, so that a fault in it shows before other long work."""
        if self.wanted:
            self.source.describe()

    def statistics(self) -> Statistics:
        """All that this config needs and, if that takes gradients, what the other methods need too."""
        with_gradients = [target for target, names in self.for_scores.items() if GRADIENT_STATISTICS & set(names)]
        sums = self.source.sums(united(self.wanted, *(target.also_measured(self.model) for target in with_gradients)))
        coverage.warn_of_poor_coverage(self._tokens(sums))
        return Statistics(sums, fingerprint(self.model), self.source.describe() if self.wanted else {})

    def prune(self) -> None:
        if self.budget.is_empty:
            start_record(self.model, with_step(self.model, self.targets, self.request))
        elif self.request.method.solves:
            with undone_on_error(self.model):
                self._solve()
        else:
            self._score_and_commit()

    def _score_and_commit(self) -> None:
        in_one_pass = bool(self.for_refit) and self.source.has_room_for(self.for_refit)
        sums = self.source.sums(self.wanted if in_one_pass else self.for_scores)
        tokens = self._leave_unreached_whole(self._tokens(sums))
        plan = self._plan(sums, tokens)
        refitted = self._refit(plan, [sums] if in_one_pass else self.source.sums_by_block(self.for_refit))
        del sums
        return_freed_memory()
        record = self._described(with_step(self.model, self.targets, self.request))
        if self.request.layout.removes_items:
            note_active_shares(record, self.targets, self._active_shares(plan, tokens))

        def put_refitted() -> None:
            while refitted:  # each is freed once its layer is cut
                parameter, values = refitted.pop()
                parameter.data = values.to(parameter.device)

        commit(self.model, record, self.targets, plan, self.request, put_refitted)

    def _tokens(self, sums: Sums) -> Tokens:
        return {target.name: coverage.tokens_by_part(target, sums[target.name]) for target in self.for_scores}

    def _leave_unreached_whole(self, tokens: Tokens) -> Tokens:
        """Drop the targets that got no token, as a vision tower gets none of text. Return the others' tokens."""
        if unreached := [name for name, counts in tokens.items() if not any(counts)]:
            if len(unreached) == len(self.targets):
                raise PruningError(f"The calibration data reached none of the targets, such as {unreached[0]}.")
            self._set_targets([target for target in self.targets if target.name not in unreached])
            self.notes.append(f"Left whole, because the calibration data never reached them: {', '.join(unreached)}.")
        tokens = {name: counts for name, counts in tokens.items() if name not in unreached}
        if tokens and (note := coverage.unseen_inputs_note(self.model, self.source.describe())):
            self.notes.append(note)
        coverage.warn_of_poor_coverage(tokens)
        return tokens

    def _plan(self, sums: Sums, tokens: Tokens) -> Plan:
        spare_unseen = bool(tokens and coverage.unseen_inputs_note(self.model, self.source.describe()))
        scorer = make_scorer(self.request.config, self.targets, new_record(self.model), sums, tokens, spare_unseen)
        scores = {target.name: scorer(target) for target in self.targets if self.request.layout.needs_scores}
        return Plan(self.budget.select(scorer, tokens), scores)

    def _refit(self, plan: Plan, blocks: Iterable[Sums]) -> list[tuple[Tensor, Tensor]]:
        """Parameters and their new values, which wait on the CPU.

        Fits see the unpruned model, so saved statistics serve as data does.
        """
        refitted = []
        for sums in blocks:
            for target, source in self.refit_sources.items():
                if source.name in sums and target.name in plan.keep and not plan.keep[target.name].all():
                    old = target.slots()[-1].tensor
                    refitted.append(
                        (old, stored_like(old, target.refitted(sums[source.name], plan.keep[target.name]).cpu()))
                    )
        return refitted

    def _solve(self) -> None:
        """Let the method rewrite each block's weights, so that later blocks see the effect."""
        by_name, before = (
            {target.name: target for target in self.targets},
            with_step(self.model, self.targets, self.request),
        )
        tokens = {}
        for sums in self.source.sums_by_block(self.for_scores, changes=True):
            for name, target_sums in sums.items():
                tokens[name] = coverage.tokens_by_part(by_name[name], target_sums)
                if any(tokens[name]):
                    by_name[name].assign(run_method(self.request.config, by_name[name], target_sums))
        self._leave_unreached_whole(tokens)
        record = self._described(with_step(self.model, self.targets, self.request))
        record.base_fingerprint = before.base_fingerprint
        commit(self.model, record, self.targets, Plan({t.name: t.alive() for t in self.targets}), self.request)

    def _described(self, record: Record) -> Record:
        record.add_notes(*self.budget.notes, *self.notes)
        if self.wanted and (data := self.source.describe()):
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
