"""Prune, heal, evaluate and save a pretrained model: the path that commands and recipes share."""

from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from ..calibration.processes import process_group
from ..checkpoint.companions import companions_of, save_companions
from ..checkpoint.pretrained import load_processor
from ..config import PruningConfig
from ..engine.job import PruningJob
from ..engine.quantizing import check_quantizable, quantize_in_place
from ..engine.sharing import calibrate_for_all
from ..engine.trimming import TrimmingJob
from ..evaluation import Baseline, Evaluation, Results
from ..evaluation.baseline import check_comparable_after_trimming
from ..hub import write_card
from ..offloading.paging import is_paged
from ..support.cache import Cache
from ..support.errors import PruningError
from ..training import HealConfig, Teacher, heal
from ..training.healing import check_in_memory


@dataclass
class Healing:
    config: HealConfig
    data: object


class Workflow:
    """Prunes `model` in place, and quantises it to any `precision`.

    The files that will be saved with it are found now, so that a fault shows early.
    """

    def __init__(
        self, model: PreTrainedModel, config: PruningConfig, cache: str | bool = True, precision: str | None = None
    ) -> None:
        self.model, self.config, self.cache, self.precision = model, config, cache, precision
        if precision is not None:
            check_quantizable(model, precision)
        self.processor = load_processor(model.config.name_or_path)
        self.companions = companions_of(model, with_processor=True)

    def run(
        self,
        calibration: object,
        healing: Healing | None,
        evaluation: Evaluation | None,
        cache_statistics: bool = False,
        distributed: bool = False,
    ) -> Results | None:
        """With `cache_statistics`, runs on the same model and data calibrate only once."""
        model, processor = self.model, self.processor
        trimming, config = self.config.in_two_steps()
        if healing:
            if config is None:
                raise PruningError("Trimming the vocabulary changes no weight that stays, so there is nothing to heal.")
            check_in_memory(model)
        baseline = self._trim(trimming, calibration, evaluation) if trimming else None
        if config is None:
            return self._finish(baseline)
        if cache_statistics:
            statistics = calibrate_for_all(model, [config], calibration, processor)
        else:
            job = PruningJob(model, config, calibration, processor, process_group(model, distributed))
            job.check_data()
        if evaluation and not baseline:
            baseline = Baseline(model, evaluation, processor)
        teacher = Teacher(model, healing.data, healing.config, processor, self.cache) if healing else None
        # Healing is judged on these. On samples that it was refitted to, the unhealed model would look too good.
        held_out = teacher.held_out_batches if teacher else []
        if cache_statistics:
            job = PruningJob(model, config, statistics(Cache(self.cache), held_out), processor)
        job.leave_out(held_out)
        job.prune()
        if not trimming:
            self.config = job.request.config  # with the defaults that depend on the model
        if teacher:
            heal(model, teacher)
        return self._finish(baseline)

    def _finish(self, baseline: Baseline | None) -> Results | None:
        if self.precision:
            quantize_in_place(self.model, self.precision)
        return baseline.compare(self.model) if baseline else None

    def _trim(self, config: PruningConfig, calibration: object, evaluation: Evaluation | None) -> Baseline | None:
        """Trim the vocabulary, after measuring the whole model. A teacher comes later, and so has the new ids."""
        if evaluation:
            check_comparable_after_trimming(evaluation)
        job = TrimmingJob(self.model, config, calibration, self.processor)
        baseline = Baseline(self.model, evaluation, self.processor) if evaluation else None
        with job.applied():
            self.companions = companions_of(self.model, with_processor=False)
        return baseline

    def save(self, folder: Path, results: Results | None, name: str) -> None:
        """`name` is what the card's snippet loads."""
        self.config.save_pretrained(folder)
        save_companions(self.companions, self.processor, folder)
        is_on_disk = any(map(is_paged, self.model.parameters()))
        self.model.save_pretrained(folder, max_shard_size="500MB" if is_on_disk else "50GB")
        write_card(self.model, folder, results, name)
